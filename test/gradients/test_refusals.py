"""What has no gradient is an error that names the way out, and the ways out work."""

import numpy as np
import pytest

import tegula
from kernel_tools import define, kernel_of
from kernel_tools.differences import check_gradient, on_target

START = "i = tl.arange(0, 8)\na = tl.load(x + i)\n"
ASSEMBLY = 'tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [a], tl.float32, True, 1)'
FOREIGN = "tl.load(table).to(tl.pointer_type(tl.float32))"
REFUSED = [
    (f"tl.store(out + i, {ASSEMBLY})", "inline assembly.*derivative_of.*stop_gradient"),
    (
        "tl.store(out + i, (a.to(tl.int32, bitcast=True) & -256).to(tl.float32, bitcast=True))",
        "bits of a float",
    ),
    (
        "while tl.load(table) == 0: tl.store(table + i, a.to(tl.int32, bitcast=True))\n"
        "tl.store(out + i, tl.load(table + i).to(tl.int32).to(tl.float32, bitcast=True))",
        "bits of a float",
    ),
    ("tl.atomic_max(out + i, a)", "only tl.atomic_add has a gradient"),
    ("tl.store(out + tl.atomic_add(table, 8) + i, a)", "may differ from one launch to the next"),
    ("tl.store(out + i, tl.atomic_add(x + 8 + i, a))", "result of an atomic|may wait"),
    (f"tl.store(out + i, a * tl.load({FOREIGN} + i))", "made from an integer.*tuple"),
    (
        f"tl.store({FOREIGN} + i, a); tl.store(out + i, a)",
        "store to an address that was made from an integer",
    ),
    ("tl.store(out + i, tl.load(x.to(tl.pointer_type(tl.float16)) + i))", "pointer that was cast"),
    (
        "while tl.atomic_cas(table, 0, 1) == 1: pass\ntl.store(out + i, tl.load(out + i) + "
        "a)\ntl.atomic_xchg(table, 0)",
        "wait for each other's stores.*tl.atomic_add",
    ),
]


@pytest.mark.parametrize(("line", "message"), REFUSED)
def test_an_error_at_the_line(line, message):
    kernel = kernel_of("x, table, out", START + line)
    x, out, dx, dout = (np.ones(16, np.float32) for _ in range(4))
    with on_target("sim:sm_90"), pytest.raises(tegula.CompilationError, match=message) as error:
        tegula.grad(kernel)[(1,)](x, np.zeros(8, np.int64), out, grads={"x": dx, "out": dout})
    assert any(each in str(error.value) for each in line.splitlines()) and (dx == 1).all()


def test_bad_arguments():
    kernel = kernel_of("x, table, out, n", START + "tl.store(out + i * n, a)")
    x, table, out = np.ones((2, 4), np.float32), np.zeros(1, np.int32), np.ones(16, np.float32)
    for grads, message in [
        (None, "needs `grads=`"),
        ({"y": x}, "`grads` has `y`, but the arrays of kernel are x, table, out"),
        ({"n": x}, "`grads` has `n`"),
        ({"table": x}, "`table` of kernel does not exist, since its elements are i32"),
        ({"x": 1.0}, "must be an array of floats"),
        ({"x": np.ones((4, 2), np.float32).T}, r"strides \(1, 2\), but its array has .* \(4, 1\)"),
        ({"x": x.copy()}, "no incoming gradient, so every other would be zero: add that of one of `out`"),
        (
            {"x": x.copy(), "out": out[:8].copy()},
            "from 0 to 14 of `out`, and not all of them lie in the gradient",
        ),
    ]:
        with pytest.raises(tegula.ArgumentError, match=message):
            tegula.grad(kernel)[(1,)](x, table, out[:8], 2, grads=grads)
    with pytest.raises(tegula.ArgumentError, match=r"takes a @tegula\.jit function"):
        tegula.grad(np.exp)
    with pytest.raises(tegula.ArgumentError, match="no second derivatives"):
        tegula.grad(tegula.grad(kernel))


def test_a_log_that_overflows_is_a_fault():
    kernel = kernel_of("x", "while tl.load(x) < 1e9:\n    tl.store(x, tl.load(x) * 2)")
    with pytest.raises(tegula.KernelFault, match="more `scratch_bytes`"):
        tegula.grad(kernel, scratch_bytes=128)[(1,)](np.ones(1), grads={"x": np.ones(1)})


HELPERS = f"""
@tegula.jit
def power_of_two(a):
    return {ASSEMBLY}

@tegula.derivative_of(power_of_two)
@tegula.jit
def _(gradient, a):
    return gradient * power_of_two(a) * 0.6931471805599453

@tegula.jit
def both(pair, scale, MODE: tl.constexpr):
    return tl.stop_gradient(pair[0] * pair[1]), tl.sum(tl.stop_gradient(tl.log(pair[0]) * scale))

@tegula.derivative_of(both)
@tegula.jit
def _(gradients, pair, scale, MODE: tl.constexpr):
    product, total = gradients
    return (product * pair[1] + total * scale / pair[0], product * pair[0]), total * tl.sum(tl.log(pair[0]))

@tegula.jit
def root(a, b):
    return tl.sqrt(a * a + b * b)

@tegula.derivative_of(root)
@tegula.jit
def _(gradient, a, b):
    return gradient * a / root(a, b), gradient * b / root(a, b)
"""


def test_helpers_with_their_own_derivatives(target, rng):
    body = """
total = tl.sum(a)
for k in range(2):
    a, total = both((tl.abs(a), tl.load(x + 8 + i)), tl.load(x), "fast")
half = tl.where(i < 4, a, 0.0)
tl.store(out + i, a + total + tl.reduce(a, 0, root) + tl.where(i < 4, root(half, half), 0.0))"""
    kernel = kernel_of("x, out", START + body, **define(HELPERS))
    check_gradient(kernel, (1,), x=rng.standard_normal(16), out=np.full(8, np.nan))


def test_assembly_with_a_derivative(gpu, rng):
    kernel = kernel_of("x, out", START + "tl.store(out + i, power_of_two(a))", **define(HELPERS))
    x, dx = rng.standard_normal(8).astype(np.float32), tegula.cuda.to_device(np.zeros(8, np.float32))
    on_gpu = tegula.cuda.to_device(x)
    tegula.grad(kernel)[(1,)](on_gpu, tegula.cuda.to_device(x), grads={"x": dx, "out": on_gpu})
    np.testing.assert_allclose(dx.copy_to_host(), x * 2**x * np.log(2), 1e-5)


def test_a_new_derivative_is_seen_and_a_wrong_one_refused():
    names = define(
        """
        @tegula.jit
        def rounded(a):
            return tl.floor(a)

        @tegula.jit
        def straight(gradient, a):
            return gradient

        @tegula.jit
        def misshapen(gradient, a):
            return gradient[:4]
        """
    )
    kernel = kernel_of("x, out", START + "tl.store(out + i, rounded(a) * tl.stop_gradient(a))", **names)

    def gradient():
        with on_target("cpu"):
            tegula.grad(kernel)[(1,)](
                np.full(8, 2.5), np.ones(8), grads={"x": (dx := np.zeros(8)), "out": np.ones(8)}
            )
        return dx.tolist()

    assert gradient() == [0] * 8
    tegula.derivative_of(names["rounded"])(names["straight"])
    assert gradient() == [2.5] * 8
    tegula.derivative_of(names["rounded"])(names["misshapen"])
    with pytest.raises(tegula.CompilationError, match=r"must return the shape \[8\], not \[4\], for `a`"):
        gradient()
