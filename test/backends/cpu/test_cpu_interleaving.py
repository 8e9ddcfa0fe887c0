"""Loads and stores of every second, third or fourth element, against NumPy."""

import itertools

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced


@tegula.jit
def pick(x, out, SPREAD: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out + at, tl.load(x + at * SPREAD))


@pytest.mark.parametrize(
    ("dtype", "spread", "count"),
    [(np.float32, 2, 32), (np.int8, 3, 48), (np.int16, 4, 37), (np.float64, 3, 2), (np.float16, 2, 4)],
)
def test_a_load_reads_nothing_beyond_its_ends(level, rng, dtype, spread, count):
    x, out = rng.integers(-99, 99, (count - 1) * spread + 1).astype(dtype), np.zeros(count, dtype)
    for at_end in False, True:
        pick[(1,)](fenced(x, at_end), out, spread, count)
        np.testing.assert_array_equal(out, x[::spread])


@tegula.jit(do_not_specialize=["pitch", "step", "limit"])
def spread_out(out, pitch, step, limit, SPREAD: tl.constexpr):
    rows, cols = tl.arange(0, 3)[:, None], tl.arange(0, 21)
    for n in tl.static_range(SPREAD):
        within = cols * SPREAD + n * step
        tl.store(out + 200 + rows * pitch + within, rows * pitch + within + n * 7, within < limit)


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 2), (np.int16, 3), (np.int64, 4)])
def test_later_stores_win_whether_or_not_they_fill_the_gaps(level, dtype, spread):
    rows, cols = np.ogrid[:3, :21]
    for pitch, step, limit in itertools.product((96, 85, 1, 12, 0, -96), (1, 0, 2, -1), (999, 25)):
        out, expected = np.full((2, 600), -1, dtype)
        spread_out[(1,)](out, pitch, step, limit, spread)
        for n in range(spread):
            within = cols * spread + n * step
            places = (rows * pitch + within)[:, within[0] < limit]
            expected[200 + places] = places + n * 7
        np.testing.assert_array_equal(out, expected, f"{pitch=} {step=} {limit=}")


@tegula.jit
def swap_pairs(x, view, REREAD: tl.constexpr):
    even = 2 * tl.arange(0, 40)
    a, b = tl.load(x + even), tl.load(x + even + 1)
    tl.store(x + even, b)
    tl.store(x + even + 1, a + tl.load(view + even + 2) if REREAD else a)


@pytest.mark.parametrize("rereads", [False, True])
def test_pairs_that_are_updated_in_place(rereads):
    x = np.arange(82, dtype=np.int32)
    expected = x.copy()
    expected[:80:2], expected[1:80:2] = x[1:80:2], x[:80:2]
    expected[1:80:2] += expected[2::2] * rereads
    swap_pairs[(1,)](x, x[:], rereads)
    np.testing.assert_array_equal(x, expected)
