"""Every rule against finite differences."""

import numpy as np
import pytest

import tegula
from kernel_tools import cells, define, kernel_of
from kernel_tools.differences import STEP, check_gradient, on_target
from tegula import ir
from tegula.dialects import tilegpu
from tegula.gradients.reverse import activity, library, rules
from tegula.language.extra import libdevice
from tegula.language.extra.catalogue import BY_SYMBOL

LANES = 16
OPERATORS = [
    *("a + b", "a - b", "a * b", "a / b", "-a", "(7 * a) % b", "a ** 3", "a ** b", "tl.fma(a, b, c)"),
    *(
        "tl.abs(a - b)",
        "tl.maximum(a, b)",
        "tl.minimum(a, b)",
        "tl.clamp(a, b / 2, c)",
        "tl.where(a > b, c, d)",
    ),
    *("tl.maximum(a, b, tl.PropagateNan.ALL)", "tl.minimum(a, b, tl.PropagateNan.ALL)", "tl.sigmoid(a)"),
    *(
        f"tl.{name}(a)"
        for name in ["exp", "exp2", "log", "log2", "sin", "cos", "erf", "sqrt", "rsqrt", "sqrt_rn"]
    ),
    *("tl.div_rn(a, b)", "tl.floor(9 * a) * b", "tl.ceil(9 * a) * b", "(9 * a).to(tl.int32) * b"),
]
SPECIAL_ARGUMENTS = {
    "acosh": "1 + a",
    "copysign": "a - 0.5, b - 0.5",
    "lgamma": "9 * a - 4",
    **dict.fromkeys(["fmod", "remainder"], "4 * a, 0.5 + b"),
    **dict.fromkeys(["jn", "yn"], "i % 4, 2 + a"),
    **dict.fromkeys(["ldexp", "scalbn"], "a, i - 8"),
}


def library_calls():
    in_fp64 = {
        each.operation: each
        for each in BY_SYMBOL.values()
        if each.parameters[-1:] != ("f32",) and each.result == "f64"
    }
    for operation in sorted({*library.SLOPES, "div"} & in_fp64.keys() - {"convert", "rcp"}):
        name, count = in_fp64[operation].name, len(in_fp64[operation].parameters)
        yield f"libdevice.{name}({SPECIAL_ARGUMENTS.get(name, ', '.join('abcd'[:count]))})"
    yield from ("libdevice.pow(a, i - 8)", "libdevice.rcp_rn(a)")


def check_elementwise(expressions, rng):
    """Each has four operands of its own."""
    lines = [f"i = tl.arange(0, {LANES})"]
    for row, expression in enumerate(expressions):
        loads = (
            f"{name} = tl.load(x + {(place * len(expressions) + row) * LANES} + i)"
            for place, name in enumerate("abcd")
        )
        lines += [*loads, f"tl.store(out + {row * LANES} + i, {expression})"]
    kernel = kernel_of("x, out", "\n".join(lines), libdevice=libdevice)
    x, dout = (
        rng.uniform(0.1, 0.9, (4, len(expressions), LANES)),
        rng.standard_normal((len(expressions), LANES)),
    )
    tegula.grad(kernel)[(1,)](x, np.empty_like(dout), grads={"x": (dx := np.zeros_like(x)), "out": dout})

    def forward(place, step):
        with on_target("interpret"):
            kernel[(1,)](x + step * np.eye(4)[place, :, None, None], out := np.empty_like(dout))
        return out

    for place in range(4):
        expected = dout * (forward(place, STEP) - forward(place, -STEP)) / (2 * STEP)
        for row, expression in enumerate(expressions):
            np.testing.assert_allclose(dx[place, row], expected[row], 1e-5, 1e-7, err_msg=expression)


def test_operators_and_math(target, rng):
    check_elementwise(OPERATORS, rng)


def test_the_math_library(rng):
    with on_target("interpret"):
        check_elementwise(list(library_calls()), rng)


def test_functions_and_casts_that_fp64_lacks(target, rng):
    kernel = kernel_of(
        "x, out",
        """
        i = tl.arange(0, 16)
        a = tl.load(x + i)
        narrow = a.to(tl.float16).to(tl.bfloat16) * 2 + a.to(tl.float16, fp_downcast_rounding="rtz")
        narrow += libdevice.double2float_rz(a.to(tl.float64)) * 16
        tl.store(out + i, narrow + libdevice.saturatef(a) * 8)
        tl.store(out + 16 + i, libdevice.rsqrt_rn(a * a) + a.to(tl.float8e5).to(tl.float32))
        """,
        libdevice=libdevice,
    )
    x, dx = rng.uniform(-1, 2, 16).astype(np.float32), np.zeros(16, np.float32)
    tegula.grad(kernel)[(1,)](x, np.empty(32, np.float32), grads={"x": dx, "out": np.ones(32, np.float32)})
    np.testing.assert_allclose(dx, 20 + 8 * ((x > 0) & (x < 1)) - np.sign(x) / x**2, 1e-5, 1e-4)


def test_every_operation_on_floats_has_a_rule():
    integers = (
        ir.Wrapping,
        ir.Bitwise,
        ir.Division,
        ir.Shift,
        ir.IntegerExtreme,
        ir.Resize,
        ir.MulHiOp,
        ir.AbsIOp,
    )
    no_operands = ir.ConstantOp, ir.PoisonOp, ir.ArangeOp, ir.GridQuery, ir.ClockOp
    in_the_sweep = ir.PointerAccess, ir.ControlFlow, ir.Terminator, ir.InlineAsmOp
    gone_before = ir.MakeViewOp, ir.ViewAccess, ir.DotScaledOp, ir.PrintOp, ir.AssertOp, ir.BarrierOp
    gone_before += (ir.AwaitPreviousOp, ir.AllowNextOp)  # They have no results, so pruning drops them.
    not_in_kernels = (
        ir.ModuleOp,
        ir.FuncOp,
        ir.ExecuteRegionOp,
        ir.FPToSIOp,
        ir.FPToUIOp,
        ir.CountTrailingZerosOp,
    )
    exempt = *integers, *no_operands, *in_the_sweep, *gone_before, *not_in_kernels, *activity.FLAT
    kinds = [kind for kind in ir.OPERATIONS.values() if kind.__module__ != tilegpu.__name__]
    assert [kind.NAME for kind in kinds if (kind in rules.RULES) == issubclass(kind, exempt)] == []

    on_floats = {each.operation for each in BY_SYMBOL.values() if {"f32", "f64"} & set(each.parameters)}
    on_bits = {"bitcast", "double2hiint", "double2loint"}
    assert on_floats - library.STEPS - on_bits == {*library.SLOPES, "div"}


COMBINERS = define(
    """
    @tegula.jit
    def multiply(a, b):
        return a * b

    @tegula.jit
    def log_add(peak, total, other_peak, other_total):
        top = tl.maximum(peak, other_peak)
        return top, total * tl.exp(peak - top) + other_total * tl.exp(other_peak - top)

    @tegula.jit
    def larger(a, i, b, j):
        if a > b:
            return a, i
        return b, j

    @tegula.jit
    def recur(gate, value, next_gate, next_value):
        return gate * next_gate, value * next_gate + next_value
    """
)
ACROSS_LANES = {
    "shapes": [
        *("a.T", "a.reshape(4, 2, 6).permute(1, 2, 0)", "a[1:5, ::3]", "a[::-2, 6:0:-1]", "tl.flip(a, 0)"),
        *("tl.cat(a, b[:3])", "tl.interleave(a, b)", "tl.split(a.reshape(24, 2))[1]", "a[2, 3] * b"),
        *("a[0][None, :] * b[:, 1][:, None]", "a[n]", "a[n, n + 1] + b", "tl.multiple_of(a, [1, 1])"),
    ],
    "reductions": [
        *("tl.sum(a, 0)", "tl.sum(a * b)", "tl.max(a, 1)", "tl.min(a)", "tl.softmax(a, 1)"),
        *("tl.max(a, 1, return_indices=True)[0]", "tl.reduce(a, 0, multiply)"),
        *("tl.reduce((a, b), 1, log_add)[1]", "tl.reduce((a, i), 1, larger)[0]"),
    ],
    "scans": [
        *("tl.cumsum(a, 1)", "tl.cumsum(a, 0, reverse=True)", "tl.cumprod(a, 0)"),
        *(
            "tl.associative_scan((a, b), 1, recur)[1]",
            "tl.associative_scan((a, b), 0, recur, reverse=True)[1]",
        ),
    ],
    "sorts": ["tl.sort(a, 1)", "tl.topk(b.ravel(), 3)", "tl.bitonic_merge(a, 1, descending=True)"],
    "gathers": ["tl.gather(a, i * i % 8, 1)", "tl.gather(a.ravel(), i.ravel() * i.ravel() % 48, 0)"],
    "dots": [
        "tl.dot(a, b.T)",
        "tl.dot(a.T, b, a[:1] * b[:1].T)",
        "tl.dot(a.reshape(2, 3, 8), b.reshape(2, 8, 3))",
    ],
}


@pytest.mark.parametrize("kind", ACROSS_LANES)
def test_operations_across_lanes(target, kind, rng):
    lines = ["i = cells(0, (6, 8))", "a, b = tl.load(x + i), tl.load(y + i)"]
    for row, expression in enumerate(ACROSS_LANES[kind]):
        lines += [f"r = tl.ravel({expression})", f"tl.store(out + {row * 96} + tl.arange(0, r.numel), r)"]
    kernel = kernel_of("x, y, out, n", "\n".join(lines), cells=cells, **COMBINERS)
    x, y = rng.standard_normal((2, 6, 8))
    check_gradient(kernel, (1,), x=x, y=y, out=np.full((len(ACROSS_LANES[kind]), 96), np.nan), n=2)


def test_equal_elements_share_a_gradient_and_lose_none(target):
    kernel = kernel_of(
        "x, out",
        """
        i = tl.arange(0, 8)
        a = tl.load(x + i)
        tl.store(out, tl.max(a))
        b = tl.load(x + 8 + i)
        tl.store(out + 1, tl.reduce((b, b * 0 + 1), 0, log_add)[0])
        tl.store(out + 2 + tl.arange(0, 2), tl.topk(tl.load(x + 16 + i), 2))
        """,
        **COMBINERS,
    )
    x, dx = np.tile(np.float32([1, 3, 3, 0, 3, -1, 2, 3]), (3, 1)), np.zeros((3, 8), np.float32)
    tegula.grad(kernel)[(1,)](x, np.empty(4, np.float32), grads={"x": dx, "out": np.float32([1, 1, 10, 20])})
    assert dx[0].tolist() == [0, 0.25, 0.25, 0, 0.25, 0, 0, 0.25]
    assert dx[1].sum() == 1 and not dx[1][x[1] < 3].any()
    assert dx[2].tolist() == [0, 10, 20, 0, 0, 0, 0, 0]
