"""Reductions, scans and histograms."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import NUMPY_TYPES, check, define, evaluate, kernel_of, sample


def small(rng, name, shape):
    """Whole numbers, so that a sum is exact in any order."""
    return rng.integers(0 if name[0] == "u" else -6, 7, shape).astype(NUMPY_TYPES[name])


@pytest.mark.parametrize("shape", [(1,), (1000,), (32, 64), (7, 45), (130, 3), (4, 1, 16), (3, 10, 6)])
def test_every_axis(target, rng, shape):
    x, expected = small(rng, "float32", shape), {}
    for axis in (None, *range(len(shape))):
        expected[f"tl.sum(x, {axis})"] = x.sum(axis)
        expected[f"tl.max(x - 9, {axis}, keep_dims=True)"] = (x - 9).max(axis, keepdims=True)
        expected[f"tl.argmin(x + 9, {axis})"] = x.argmin(axis).astype(np.int32)
    expected["x - x.min(-1, keep_dims=True)"] = x - x.min(-1, keepdims=True)
    check(expected, {"x": x})


@pytest.mark.parametrize("name", ["int1", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_reductions(target, rng, name):
    x = sample(rng, name, (6, 37))
    total = x.dtype if x.itemsize >= 4 else np.int32 if x.dtype.kind == "i" else np.uint32
    extreme = x.dtype if x.itemsize >= 4 else np.int32
    expected = {
        "tl.sum(x, 1)": x.sum(1, total),
        "tl.sum(x, 0, dtype=tl.int16)": x.sum(0, np.int16),
        "tl.max(x, 1)": x.max(1).astype(extreme),
        "tl.min(x, 0)": x.min(0).astype(extreme),
        "tl.argmax(x, 1, keep_dims=True)": x.argmax(1, keepdims=True).astype(np.int32),
        "tl.min(x, 1, return_indices=True)[0]": x.min(1),
        "tl.xor_sum(x, 1)": np.bitwise_xor.reduce(x, 1),
        "tl.reduce_or(x, 0)": np.bitwise_or.reduce(x, 0),
        "tl.cumsum(x, 1)": x.cumsum(1, total),
        "tl.cumprod(x)": x.cumprod(0, total),
    }
    check(expected, {"x": x})


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_float_reductions_skip_nan_and_take_the_first_of_ties(target, rng, name):
    x = small(rng, name, (5, 21))
    holes = x.copy()
    holes[rng.random(x.shape) < 0.3] = np.nan
    holes[0], holes[1, :20], holes[1, 20] = np.nan, np.nan, -np.inf
    wide = holes.astype(np.promote_types(x.dtype, np.float32))
    highest, lowest = np.fmax.reduce(wide, 1), np.fmin.reduce(wide, 1)
    expected = {
        "tl.sum(x, 1)": x.astype(float).sum(1).astype(x.dtype),
        "tl.cumsum(x, 1)": x.astype(float).cumsum(1).astype(x.dtype),
        "tl.sum(holes, 0)": np.full(21, np.nan, x.dtype),
        "tl.max(holes, 1)": highest,
        "tl.min(holes, 1)": lowest,
        "tl.argmax(holes, 1)": (wide == highest[:, None]).argmax(1).astype(np.int32),
        "tl.max(holes, 1, True)[0]": highest.astype(x.dtype),
        "tl.min(holes, 1, True, False)[1]": (wide == lowest[:, None]).argmax(1).astype(np.int32),
    }
    check(expected, {"x": x, "holes": holes})


def test_softmax(target, rng):
    x = sample(rng, "float16", (9, 50))
    weights = np.exp(x.astype(np.float32))
    along = [weights / weights.sum(axis, keepdims=True) for axis in (0, 1)]
    check({"tl.softmax(x)": along[0], "x.softmax(1, ieee_rounding=True)": along[1]}, {"x": x}, rtol=2e-5)


@tegula.jit
def merge_moments(mean_a, square_a, count_a, mean_b, square_b, count_b):
    count, delta = count_a + count_b, mean_b - mean_a
    share = count_b / count
    return mean_a + delta * share, square_a + square_b + delta * delta * count_a * share, count


@tegula.jit
def larger_in_size(a, b):
    tl.static_assert((a + tl.zeros((1,), tl.int1)).dtype.is_floating())
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@pytest.mark.parametrize("shape", [(8, 64), (5, 77)])
def test_custom_reductions(target, rng, shape):
    x = sample(rng, "float32", shape)
    expected = {
        "mean": x.mean(1),
        "square / count": x.var(1),
        "count": np.full(shape[0], shape[1], np.int32),
        "x.reduce(0, larger_in_size)": np.take_along_axis(x, abs(x).argmax(0)[None], 0)[0],
        "tl.reduce(x, None, larger_in_size, keep_dims=True)": x.flat[abs(x).argmax()].reshape(1, 1),
    }
    setup = "mean, square, count = tl.reduce((x, tl.zeros_like(x), 1), 1, merge_moments)"
    names = {"merge_moments": merge_moments, "larger_in_size": larger_in_size}
    check(expected, {"x": x}, setup=setup, names=names, rtol=1e-4, atol=1e-5)


@tegula.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


def recurrence(scales, shifts, axis):
    scales, states = np.moveaxis(scales, axis, 0), np.moveaxis(shifts, axis, 0).copy()
    for step in range(1, len(states)):
        states[step : step + 1] += states[step - 1 : step] * scales[step : step + 1]
    return np.moveaxis(states, 0, axis)


@pytest.mark.parametrize("shape", [(1,), (300,), (16, 32), (9, 21), (3, 5, 4)])
def test_scans_keep_their_order(target, rng, shape):
    a, b, expected = sample(rng, "uint32", shape) | 1, sample(rng, "uint32", shape), {}
    for axis in range(len(shape)):
        backward = recurrence(np.flip(a, axis), np.flip(b, axis), axis)
        expected[f"tl.associative_scan((a, b), {axis}, compose)[1]"] = recurrence(a, b, axis)
        expected[f"tl.associative_scan((a, b), {axis}, compose, reverse=True)[1]"] = np.flip(backward, axis)
    expected["a.cumsum(-1, reverse=True, dtype=tl.int64)"] = a[..., ::-1].cumsum(-1, np.int64)[..., ::-1]
    check(expected, {"a": a, "b": b}, names={"compose": compose})


@pytest.mark.parametrize(("size", "bins"), [(256, 16), (77, 5), (3, 100)])
def test_histogram(target, rng, size, bins):
    x = rng.integers(-2, bins + 2, size, np.int32)

    def counts(values):
        return np.array([(values == value).sum() for value in range(bins)], np.int32)

    expected = {
        f"tl.histogram(x, {bins})": counts(x),
        f"x.histogram({bins}, x % 3 == 0)": counts(x[x % 3 == 0]),
        f"tl.histogram(tl.join(x.to(tl.int64), 2**32), {bins})": counts(x),
    }
    check(expected, {"x": x})


@tegula.jit
def collatz_steps(n, table):
    if n < 1:
        return tl.load(table - n), 0.5
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    for _ in range(steps % 3):
        steps += 100
    return steps, 1.5


@tegula.jit
def add_pairs(a0, a1, b0, b1):
    return a0 + b0, a1 + b1


def test_map_elementwise_lets_each_lane_take_its_own_path(target, rng):
    n, table = rng.integers(-3, 30, (3, 10), np.int32), np.arange(4, dtype=np.int32) - 50

    def steps(value):
        count = 0
        while value > 1:
            value, count = 3 * value + 1 if value % 2 else value // 2, count + 1
        return count + count % 3 * 100 if value > 0 else table[-value]

    expected = {
        "steps": np.vectorize(steps)(n).astype(np.int32),
        "path": np.where(n < 1, 0.5, 1.5).astype(np.float32),
        "tl.map_elementwise(add_pairs, n, n[0], pack=2)": n + n[0],
    }
    setup = "steps, path = tl.map_elementwise(collatz_steps, n, table_pointer)"
    check(
        expected,
        {"n": n, "table": table},
        setup=setup,
        names={"collatz_steps": collatz_steps, "add_pairs": add_pairs},
    )


@pytest.mark.slow
def test_a_row_far_beyond_the_registers_of_a_gpu(monkeypatch, rng):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    body = """
        at = tl.arange(0, 12288)
        row = tl.load(x + at, at < n)
        tl.store(out + at, tl.extra.libdevice.cbrt(tl.sum(row)) + tl.exp(row) / (row + 2), at < n)
    """
    x, out = rng.random(12000, np.float32), np.zeros(12000, np.float32)
    compiled = kernel_of("x, out, n", body)[(1,)](x, out, x.size, num_warps=1)
    np.testing.assert_allclose(out, np.cbrt(x.sum()) + np.exp(x) / (x + 2), rtol=1e-5)
    assert "$tegula_cut" in compiled.asm["ptx"]


@pytest.mark.parametrize("shape", [(4, 8), (3, 50), (2, 700)])
def test_every_copy_of_a_result_has_the_same_bits(target, rng, shape):
    """This mean depends on the order, so threads that each took their own would disagree."""
    names = define("@tegula.jit\ndef lopsided(a, b):\n    return a * 0.25 + b * 0.75")
    x, text = sample(rng, "float32", shape), "tl.zeros_like(x) + tl.reduce(x, 1, lopsided, keep_dims=True)"
    (spread,) = evaluate({text: x}, {"x": x}, names={"lopsided": names["lopsided"]}).values()
    np.testing.assert_array_equal(spread, np.broadcast_to(spread[:, :1], shape))
    np.testing.assert_array_equal(spread[:, 0], spread[:, 0].clip(x.min(1), x.max(1)))


@pytest.mark.parametrize(("shape", "warps"), [((64, 32), 4), ((16, 256), 4), ((128, 8), 1), ((24, 40), 2)])
def test_threads_share_out_rows(target, rng, shape, warps):
    x, expected = small(rng, "float32", shape), {}
    for axis in (0, 1):
        expected[f"tl.sum(x * (x + 1), {axis})"] = (x * (x + 1)).sum(axis)
        expected[f"x - tl.max(x, {axis}, keep_dims=True)"] = x - x.max(axis, keepdims=True)
        expected[f"tl.argmax(x, {axis})"] = x.argmax(axis).astype(np.int32)
        expected[f"tl.cumsum(x, {axis})"] = x.cumsum(axis)
    check(expected, {"x": x}, num_warps=warps)


@pytest.mark.parametrize("name", ["int8", "uint16", "int64"])
def test_a_whole_warp_combines_integers_of_any_width(target, rng, name):
    x = sample(rng, name, (4, 64))
    expected = {
        f"tl.sum(x, 1, dtype=tl.{name})": x.sum(1, x.dtype),
        "tl.sum((x > 0).to(tl.int64), 1)": (x > 0).sum(1),
        "tl.xor_sum(x, 1)": np.bitwise_xor.reduce(x, 1),
        f"tl.min(x, 1).to(tl.{name})": x.min(1),
    }
    check(expected, {"x": x})


GATHERING = """
r, c = tl.arange(0, 32)[:, None], tl.arange(0, 128)[None, :]
sums, seen = (r + c).to(tl.float32), tl.zeros([32, 128], tl.float32)
highest = seen - 99
for start in range(0, n, 32):
    on = start + r < n
    v = tl.load(x + (start + r) * 128 + c, on, 50)
    sums = tl.where(on, sums + v * v, sums) + 1
    highest = tl.where(on, tl.maximum(v, highest), highest)
    seen += v
    tl.store(out + 384 + r * 128 + c, seen)
tl.store(out + c, tl.sum(sums, 0, keep_dims=True))
tl.store(out + 128 + c, tl.max(highest, 0, keep_dims=True))
tl.store(out + 256 + c, tl.sum(seen, 0, keep_dims=True))
"""


@pytest.mark.parametrize("rows", [0, 70])
def test_tiles_that_a_loop_gathers_for_a_reduction(target, rng, rows):
    x, out = small(rng, "float32", (96, 128)), np.zeros((35, 128), np.float32)
    kernel_of("x, out, n", GATHERING)[(1,)](x, out, rows)
    trips = -(-rows // 32)
    x[rows:] = 50
    seen = x[: 32 * trips].reshape(-1, 32, 128).sum(0)
    start = np.add.outer(np.arange(32), np.arange(128)) + trips
    np.testing.assert_array_equal(out[0], start.sum(0) + (x[:rows] ** 2).sum(0))
    np.testing.assert_array_equal(out[1], x[:rows].max(0, initial=-99))
    np.testing.assert_array_equal(out[2:], [seen.sum(0), *seen])
