"""Python's syntax in kernels: tuples, records, compile-time code and values that widen."""

import enum
from typing import NamedTuple

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import check, kernel_of

X = np.arange(6, dtype=np.float32) - 2


@tegula.aggregate
class Running:
    total: tl.tensor
    count: tl.tensor
    weight: tl.constexpr = 2

    @tegula.jit
    def including(self, x):
        return tl.aggregate_replace(self, total=self.total + x * self.weight, count=self.count + 1)

    @tegula.jit
    def __add__(self, other):
        return Running(self.total + other.total, self.count + other.count)

    @property
    @tegula.jit
    def mean(self):
        return self.total / self.count

    @staticmethod
    @tegula.jit
    def empty():
        return Running(0, count=0)


@tegula.aggregate
class Scaled(Running):
    size: tl.constexpr

    @tegula.constexpr_function
    def __init__(self, x, size):
        self.total, self.count, self.weight, self.size = x, 1, tl.constexpr(3), size * 2


@tegula.aggregate
class Doubled:
    x: tl.tensor

    @tegula.jit
    def __init__(self, x):
        self.x = x * 2


def test_aggregates(target):
    setup = """
        running = Running.empty()
        for i in range(n):
            if i != 1:
                running = running.including(x + i)
        scaled = Scaled(x, 2).including(x)
    """
    expected = {
        "running.mean": 2 * X + 2,
        "(running + running).count": np.int32(4),
        "scaled.total": 4 * X,
        "tl.arange(0, scaled.size)": np.arange(4, dtype=np.int32),
        "Doubled(x).x": 2 * X,
    }
    names = {"Running": Running, "Scaled": Scaled, "Doubled": Doubled}
    check(expected, {"x": X, "n": np.int32(3)}, setup=setup, names=names, rtol=1e-6)


class Pair(NamedTuple):
    low: object
    high: object


class Mode(enum.Enum):
    ADD = 1
    DROP = 2


@tegula.jit(noinline=True)
def gather_arguments(first, *rest, scale=2, **named):
    for item in rest:
        first += item
    return first * scale + extra(**named)


@tegula.jit
def extra(bonus=0):
    return bonus


@tegula.jit
def factorial(n: tl.constexpr):
    return 1 if n < 2 else n * factorial(n - 1)


@tegula.constexpr_function
def widest(*types):
    return sorted(types, key=lambda dtype: dtype.primitive_bitwidth)[-1]


def test_tuples_calls_and_compile_time_code(target):
    setup = """
        pair = Pair(x, high=0)
        for _ in range(n):
            pair = Pair(pair.high, pair.low + pair.high)
        first, *middle, last = [x + i for i in range(5) if i != 2]
        items = tl.tuple([1, x, "text"])
        items[0] = x * 3
        SIZE: tl.constexpr = 2 ** len(middle) + x.shape[0].value
        tl.static_assert(isinstance(items, tl.tuple) and isinstance(SIZE, tl.constexpr))
        tl.static_assert(x.type == tl.block_type(tl.float32, [6]) and x.dtype != tl.dtype("fp16"))
        tl.static_assert(tl.str_to_ty("*fp32") == x_pointer.dtype and isinstance(x, tl.tensor))
        if Mode.ADD is Mode.DROP:
            never_defined()
        tl.static_assert(x.dtype is tl.float32)
        max = max(x, 0)
        steps = 0
        while tl.condition(steps < n, disable_licm=True):
            steps += 2
    """
    expected = {
        "pair.high": 2 * X,
        "first + middle[1] + last": 3 * X + 7,
        "items[0][tl.slice(1, None, 2)]": 3 * X[1::2],
        "tl.zeros([SIZE], widest(tl.int8, x.dtype, tl.float16))": np.zeros(10, np.float32),
        "gather_arguments(x, *middle, 1, bonus=x)": 7 * X + 10,
        "factorial(5) + tegula.next_power_of_2(5) + tegula.cdiv(7, 2)": np.int32(132),
        "sum(a * b for a, b in zip(middle, (1, 2)))": 3 * X + 7,
        "(y := x + 1) * y": (X + 1) ** 2,
        "max": np.maximum(X, 0),
        "steps": np.int32(4),
    }
    names = {each.__name__: each for each in (Pair, Mode, gather_arguments, factorial, widest)}
    check(expected, {"x": X, "n": np.int32(3)}, setup=setup, names=names)
    assert widest(tl.int8, tl.int64) == tl.int64
    assert tl.constexpr(4).type == tl.constexpr_type(4)


@pytest.mark.parametrize("n", [0, 3])
def test_values_widen_in_loops_and_branches(target, n):
    setup = """
        acc, wide, grid = 0, 1, x
        for i in tl.range(n, num_stages=2, loop_unroll_factor=2, flatten=True, disable_licm=True):
            acc += x
            wide *= i.to(tl.int64) + 2**20
            grid = grid + x[:, None]
        half = x.to(tl.float16) if n > 0 else tl.full((), 2.0**40, tl.bfloat16)
        chosen = 1
        if n > 0:
            chosen = x.to(tl.float16)
    """
    expected = {
        "acc": n * X,
        "half": X if n else np.full(6, 2**40, np.float32),
        "wide": np.prod(np.arange(n) + 2**20, dtype=np.int64),
        "grid": X + n * X[:, None],
        "chosen": (X if n else np.ones(6)).astype(np.float16),
    }
    check(expected, {"x": X, "n": np.int32(n)}, setup=setup)


def test_arguments_get_their_types_from_their_values(target):
    body = """
        tl.static_assert(small.dtype == tl.int32 and big.dtype == tl.int64 and huge.dtype == tl.uint64)
        tl.static_assert(real.dtype == tl.float32 and exact.dtype == tl.float64 and flag.dtype == tl.int1)
        tl.static_assert(nothing is None and nested[1][0] == "text" and kind == tl.int8)
        tl.store(out + tl.arange(0, one), (one - 4) // 2)
        tl.store(out + 1, exact + nested[0] + (huge - big).to(tl.int8) + helper(flag))
    """
    parameters = "out, small, big, huge, real, exact: tl.float64, flag, nothing, nested, kind, one, helper"
    out = np.zeros(2)
    kernel_of(parameters, body)[(1,)](
        out, 5, 2**31, 2**63, 0.5, 0.1, True, None, (2, ("text",)), tl.int8, 1, extra
    )
    assert out.tolist() == [-1, 0.1 + 2 + 1]


def test_a_kernel_knows_its_target(target):
    on_gpu = "sm_" in target
    setup = """
        if tl.target_info.is_cuda():
            text, types = "add.f32 $0, $2, $3; cvt.rzi.s32.f32 $1, $2;", (tl.float32, tl.int32)
            y, z = tl.inline_asm_elementwise(text, "=f,=r,f,f", [x, 1.5], types, is_pure=True, pack=1)
            h = x.to(tl.float16)
            h = tl.inline_asm_elementwise("neg.f16x2 $0, $1;", "=r,r", [h], tl.float16, True, 2)
        else:
            y, z, h = x + 1.5, x.to(tl.int32), -x.to(tl.float16)
    """
    expected = {
        "y": X + 1.5,
        "z": X.astype(np.int32),
        "h": -X.astype(np.float16),
        "tl.target_info.is_cuda()": np.bool_(on_gpu),
        "tl.target_info.cuda_capability_geq(9)": np.bool_(target.endswith(("sm_90", "sm_100", "sm_120"))),
    }
    check(expected, {"x": X}, setup=setup)


def test_stopping_a_gradient_changes_no_value(interpreter):
    check({"tl.stop_gradient(x)": X, "tl.stop_gradient((x, -x))[1]": -X}, {"x": X})


def test_compile_time_functions_written_for_triton(interpreter):
    def doubled(n, *, _semantic):
        return tl.constexpr(n.value * 2)

    doubled.__triton_builtin__ = True
    check({"tl.arange(0, doubled(2))": np.arange(4, dtype=np.int32)}, {}, names={"doubled": doubled})


def test_a_kernel_may_assign_to_the_name_of_a_global_constant(interpreter):
    setup = "for _ in range(n):\n    SIZE *= 2"
    check({"SIZE": np.int32(24)}, {"n": np.int32(3)}, setup=setup, names={"SIZE": tl.constexpr(3)})


def test_a_hint_that_stands_as_a_statement_applies_to_its_variable(interpreter):
    compiled = kernel_of("out, n", "tl.multiple_of(n, 8)\ntl.store(out + n, 1)")[(1,)](np.zeros(9), 8)
    assert '"divisibility" [8]' in compiled.asm["tile"]
