"""Operators and elementwise functions, against NumPy and Python's own integers."""

import math

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import FLOATS, INTEGERS, NUMPY_TYPES, check, sample


def exact(function, dtype, *arrays):
    """`function` on unbounded integers, wrapped to `dtype`."""
    results = [function(*map(int, items)) % (1 << 64) for items in zip(*arrays, strict=True)]
    return np.array(results, np.uint64).astype(dtype)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def comparisons(a, b):
    return {
        "a < b": a < b,
        "a <= b": a <= b,
        "a > b": a > b,
        "a >= b": a >= b,
        "a == b": a == b,
        "a != b": a != b,
    }


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(target, rng, name):
    a, b = sample(rng, name, 45), sample(rng, name, 45)
    b[:5] = a[:5]
    dtype, bits = a.dtype, 8 * a.itemsize
    d = np.where((b == 0) | (b.astype(np.int64) == -1), 7, b).astype(dtype)
    n = rng.integers(0, bits, 45).astype(dtype)
    expected = {
        "a + b": a + b,
        "a - b": a - b,
        "a * b": a * b,
        "(a & b) ^ (a | n)": (a & b) ^ (a | n),
        "-a": -a,
        "~a": ~a,
        "not a": a == 0,
        "a << n": a << n,
        "a >> n": a >> n,
        "a // d": exact(truncated, dtype, a, d),
        "a % d": np.fmod(a, d),
        "a // 7 + a % 4": exact(lambda x: truncated(x, 7) + x - 4 * truncated(x, 4), dtype, a),
        "tl.floor_div(a, d)": a // d,
        "tl.floor_mod(a, d)": a % d,
        "tl.cdiv(a, d)": exact(lambda x, y: -(-x // y), dtype, a, d),
        "tl.cdiv(a, 5)": exact(lambda x: -(-x // 5), dtype, a),
        "tl.maximum(a, b)": np.maximum(a, b),
        "min(a, b, 100)": np.minimum(np.minimum(a, b), 100),
        "tl.clamp(a, 3, 90)": np.clip(a, 3, 90),
        "tl.abs(a)": np.abs(a),
        "a ** 3": a * a * a,
        "tl.where(a < b, a, 5)": np.where(a < b, a, 5),
        "tl.add(a, b) * tl.sub(a, 1, sanitize_overflow=False) + tl.mul(2, b)": (a + b) * (a - 1) + 2 * b,
        "n < a <= d": (n < a) & (a <= d),
        **comparisons(a, b),
    }
    if bits >= 32:
        unsigned = (x.view(f"u{a.itemsize}") for x in (a, b))
        expected["tl.umulhi(a, b)"] = exact(lambda x, y: x * y >> bits, dtype, *unsigned)
    check(expected, {"a": a, "b": b, "d": d, "n": n})


def test_integer_powers(target):
    base, exponent = (
        x.ravel().astype(np.int32) for x in np.meshgrid([-3, -1, 1, 2, 7], [-3, -2, 0, 1, 5, 40])
    )
    powers = exact(lambda x, n: x**n if n >= 0 else int(x**n), np.int32, base, exponent)
    check({"x ** n": powers, "2 ** tl.abs(n % 9)": 2 ** (abs(exponent) % 9)}, {"x": base, "n": exponent})


def test_booleans(target):
    a, b = np.array([0, 0, 1, 1, 1], bool), np.array([0, 1, 0, 1, 1], bool)
    expected = {
        "a + b": a | b,
        "a * b": a & b,
        "a - b": a ^ b,
        "a & b | ~a": a & b | ~a,
        "a ^ b": a ^ b,
        "a and b": a & b,
        "a or not b": a | ~b,
        "a.logical_and(b).logical_or(~b)": a & b | ~b,
        "tl.maximum(a, b)": a | b,
        "tl.minimum(a, b)": a & b,
        "a + 1": a + np.int32(1),
        "a * 0.5": a * np.float32(0.5),
        "tl.where(a, b, True)": np.where(a, b, True),
        **comparisons(a, b),
    }
    check(expected, {"a": a, "b": b})


def with_specials(rng, name):
    specials = np.array([0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan])
    grids = np.meshgrid(specials, specials)
    return [np.concatenate([grid.ravel().astype(NUMPY_TYPES[name]), sample(rng, name, 30)]) for grid in grids]


@pytest.mark.parametrize("name", FLOATS)
def test_exact_float_operations(target, rng, name):
    a, b = with_specials(rng, name)
    wide = np.promote_types(a.dtype, np.float32)
    with np.errstate(all="ignore"):
        expected = {
            "a + b": a + b,
            "a - b": a - b,
            "a * b": a * b,
            "a ** 2": a * a,
            "-a": -a,
            "1 / tl.where(a == 0, -a, 0) < 0": (a == 0) & ~np.signbit(a),
            "tl.abs(a)": np.abs(a),
            "tl.floor(a)": np.floor(a),
            "tl.ceil(a)": np.ceil(a),
            "tl.maximum(a, b)": np.fmax(a, b),
            "tl.minimum(a, b)": np.fmin(a, b),
            "tl.maximum(a, b, tl.PropagateNan.ALL)": np.maximum(a, b),
            "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)": np.minimum(a, b),
            "tl.clamp(a, -1, 1.5)": np.fmin(np.fmax(a, -1), 1.5).astype(a.dtype),
            "tl.clamp(a, -1, 1.5, tl.PropagateNan.ALL)": np.clip(a.astype(wide), -1, 1.5).astype(a.dtype),
            "a % b": np.fmod(a.astype(wide), b.astype(wide)),
            "tl.div_rn(a, b)": (a.astype(wide) / b.astype(wide)).astype(a.dtype),
            "tl.fdiv(a, b, ieee_rounding=True)": a.astype(wide) / b.astype(wide),
            "tl.sqrt_rn(a)": np.sqrt(a.astype(wide)).astype(a.dtype),
            **comparisons(a, b),
        }
    check(expected, {"a": a, "b": b})


@pytest.mark.parametrize(("name", "rtol"), list(zip(FLOATS, [1e-3, 8e-3, 4e-6, 1e-13], strict=True)))
def test_approximate_float_operations(target, rng, name, rtol):
    a, b = (rng.uniform(low, 3, 50).astype(NUMPY_TYPES[name]) for low in (-3, 0.1))
    x, y = a.astype(np.float64), b.astype(np.float64)
    same_type = {
        "tl.exp(a)": np.exp(x),
        "a.exp2()": np.exp2(x),
        "tl.log(b)": np.log(y),
        "tl.math.log2(b)": np.log2(y),
        "tl.sin(a)": np.sin(x),
        "tl.cos(a)": np.cos(x),
        "tl.erf(a)": np.vectorize(math.erf)(x),
        "tl.sqrt(b)": np.sqrt(y),
        "tl.rsqrt(b)": y**-0.5,
        "tl.sigmoid(a)": 1 / (1 + np.exp(-x)),
        "tl.fma(a, b, 0.5)": x * y + 0.5,
        "b ** a": y**x,
        "a ** 3": x**3,
    }
    widened = {
        "a / b": x / y,
        "tl.fdiv(a, b)": x / y,
        "tl.floor_div(a, b)": x // y,
        "tl.floor_mod(a, b)": x % y,
    }
    expected = {text: value.astype(a.dtype) for text, value in same_type.items()}
    expected |= {text: value.astype(np.promote_types(a.dtype, np.float32)) for text, value in widened.items()}
    check(expected, {"a": a, "b": b}, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("name", ["float8e4nv", "float8e5"])
def test_fp8_arithmetic_rounds_each_result(target, rng, name):
    a, b = sample(rng, name, 40), sample(rng, name, 40)
    x, y = a.astype(np.float32), b.astype(np.float32)
    results = {
        "a + b": x + y,
        "a * 0.5": x / 2,
        "-a": -x,
        "tl.abs(a)": abs(x),
        "tl.maximum(a, b)": np.maximum(x, y),
    }
    expected = {text: value.astype(a.dtype) for text, value in results.items()}
    check(expected | {"a < b": x < y, "tl.where(a > 1, a, b)": np.where(x > 1, a, b)}, {"a": a, "b": b})


def test_the_sign_of_an_fp8_infinity(target):
    x = np.array([np.inf, -np.inf, -2], NUMPY_TYPES["float8e5"])
    check({"-x": -x, "tl.abs(x)": abs(x)}, {"x": x})


def test_mixed_types_and_literals(target, rng):
    names = {
        "i": "int8",
        "u": "uint8",
        "w": "uint32",
        "q": "int64",
        "h": "float16",
        "g": "bfloat16",
        "d": "float64",
    }
    inputs = {variable: sample(rng, name, 20) for variable, name in names.items()}
    inputs["h"][0] = 0.1
    i, u, w, q, h, g, d = inputs.values()
    expected = {
        "i + u": i.astype(np.uint8) + u,
        "i * w": i.astype(np.uint32) * w,
        "w - q": w.astype(np.int64) - q,
        "i < w": i.astype(np.uint32) < w,
        "i >> (w & 7)": (i >> (w & 7).astype(np.int8)).astype(np.uint32),
        "u + 200": u + np.uint8(200),
        "i + h": i.astype(np.float16) + h,
        "i + g": i.astype(np.float32) + g.astype(np.float32),
        "h * 0.1": h * np.float16(0.1),
        "h == 0.1": h == np.float16(0.1),
        "h * s": h.astype(np.float32) * np.float32(0.1),
        "d * 0.1": d * 0.1,
        "i * 0.5": i * np.float32(0.5),
        "i / 4": i / np.float32(4),
        "tl.maximum(h, 0)": np.maximum(h, 0),
        "tl.where(i < 0, 1, 2.5)": np.where(i < 0, 1, 2.5).astype(np.float32),
        "q + 2**40": q + 2**40,
        "tl.full((), -7 // 2 * 10 + -7 % 2, tl.int32)": np.int32(-39),
        "minus_seven // 2 * 10 + minus_seven % 2": np.int32(-31),
    }
    check(expected, inputs, setup="s = 0.1\nminus_seven = -7")


def test_undefined_integer_results_never_raise_a_signal(target):
    inputs = {"a": np.full(19, -(2**31), np.int32), "b": np.resize(np.array([0, -1, 99], np.int32), 19)}
    setup = """
        noise = a // b + a % b + (a << b) + (a >> b) + a[0] // b[1] + 1 % b[0]
        noise += a.to(tl.uint64) // b.to(tl.uint64)
    """
    check({"(noise | 1) != 0": np.ones(19, bool), "tl.sum(noise | 1) & 1": np.uint64(1)}, inputs, setup=setup)


def test_scalars_and_broadcasting(target, rng):
    a, b, c = (rng.integers(-9, 9, shape, np.int32) for shape in ((5, 1, 3), (7, 1), ()))
    expected = {
        "a * b + c": a * b + c,
        "c * c - 1": c * c - 1,
        "tl.where(c > 0, a, b)": np.where(c > 0, a, b),
    }
    check(expected, {"a": a, "b": b, "c": c})


def test_swizzle2d_walks_each_group_of_rows_by_column(target):
    order = [(i, j) for top in range(0, 7, 3) for j in range(5) for i in range(top, min(top + 3, 7))]
    rows, columns = np.array(order, np.int32).T.reshape(2, 7, 5)
    setup = "i, j = tl.swizzle2d(tl.arange(0, 7)[:, None], tl.arange(0, 5)[None, :], 7, 5, 3)"
    check({"i": rows, "j": columns}, {}, setup=setup)


@tegula.jit
def compare_with_run(out, bounds, block, WIDEN: tl.constexpr):
    run = block * 128 + tl.arange(0, 128)
    x, n = (run.to(tl.int64) if WIDEN else run)[None, :], tl.load(bounds + tl.arange(0, 32))[:, None]
    bits = (x < n) + 2 * (x <= n) + 4 * (x > n) + 8 * (x >= n) + 16 * (n < x) + 32 * (n >= x)
    tl.store(out + tl.arange(0, 128)[None, :] * 32 + tl.arange(0, 32)[:, None], bits)


@pytest.mark.parametrize(
    ("counted", "bounded"), [(np.int32, np.int32), (np.int64, np.int64), (np.int32, np.int64)]
)
def test_comparisons_with_a_run_at_the_ends_of_its_type(target, counted, bounded):
    ends, limits = np.iinfo(counted), np.iinfo(bounded)
    for first in 0, -128, ends.min, ends.max - 127:
        near = [min(max(first + step, limits.min), limits.max) for step in (-2, -1, 0, 1, 64, 126, 127, 128)]
        bounds = np.resize(np.array([*near, limits.min, limits.max, 0, 1 << 30], bounded), 32)
        out = np.zeros((128, 32), np.int32)
        compare_with_run[(1,)](out, bounds, counted(first // 128), counted != bounded, num_warps=1)
        x, n = (first + np.arange(128))[:, None], bounds[None, :]
        np.testing.assert_array_equal(
            out, (x < n) + 2 * (x <= n) + 20 * (x > n) + 8 * (x >= n) + 32 * (n >= x)
        )
