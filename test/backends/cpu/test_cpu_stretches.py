"""Long rows, whose masks are true on one stretch and false on another."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced

LARGEST = 2**31 - 1
ENDS = [-3, 0, 1, 15, 16, 17, 127, 128, 200, 298, 299, 300, 301, LARGEST]


@tegula.jit(do_not_specialize=["first", "n", "m", "height"])
def masked_rows(x, out, sums, peaks, columns, first, n, m, height, ROWS: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, N)
    cells, at = rows * N + cols, first + cols
    values = tl.load(x + cells, (at < n) & (rows < height), 3.0) + tl.load(x + cols, m >= at, -1.0)
    grown = tl.exp2(values)
    tl.store(sums + tl.arange(0, ROWS), tl.sum(grown, 1))
    tl.store(peaks + tl.arange(0, ROWS), tl.max(tl.where(at + rows < m, values, -9.0), 1))
    tl.store(columns + cols, tl.sum(values, 0), n > at)
    tl.store(out + cells, grown, at <= m)


@pytest.mark.parametrize("rows", [1, 4])
def test_each_place_of_the_cuts(level, rows, rng):
    size = 300
    x, r = rng.integers(0, 4, (rows, size)).astype(np.float32), np.arange(rows, dtype=np.int32)[:, None]
    for first in [0, -20, LARGEST - 100] * 20:  # The last wraps around.
        n, m, height = *map(int, rng.choice(ENDS, 2)), int(rng.integers(rows + 2))
        out, sums, peaks, columns = (np.zeros(shape, np.float32) for shape in (x.shape, rows, rows, size))
        masked_rows[(1,)](x, out, sums, peaks, columns, first, n, m, height, rows, size)
        at = np.int32(first) + np.arange(size, dtype=np.int32)
        values = np.where((at < n) & (r < height), x, 3) + np.where(m >= at, x[0], -1)
        np.testing.assert_array_equal(sums, (2**values).sum(1))
        np.testing.assert_array_equal(peaks, np.where(at + r < m, values, -9).max(1))
        np.testing.assert_array_equal(columns, np.where(n > at, values.sum(0), 0))
        np.testing.assert_array_equal(out, np.where(at <= m, 2**values, 0))


@tegula.jit(do_not_specialize=["first", "seam", "gap"])
def concatenate(x, y, out, first, seam, gap, N: tl.constexpr):
    cells = tl.arange(0, 3)[:, None] * N + tl.arange(0, N)
    at = first + tl.arange(0, N)
    left, right = tl.load(x + cells, at < seam, 100), tl.load(y + cells, at >= seam + gap, 200)
    tl.store(out + cells, left + right + tl.load(x + cells, seam < at, 400), at > seam - 40)


@pytest.mark.parametrize("size", [64, 150])
def test_loads_that_start_within_a_row(level, size, rng):
    x, y = rng.integers(0, 50, (2, 3, size), np.int32)
    for first in [0, -20, LARGEST - 30] * 20:
        seam, gap, out = int(rng.integers(-2, size + 2)), int(rng.choice([0, 1, -5, 33])), np.zeros_like(x)
        concatenate[(1,)](x, y, out, first, seam, gap, size)
        at = np.int32(first) + np.arange(size, dtype=np.int32)
        total = np.where(at < seam, x, 100) + np.where(at >= seam + gap, y, 200) + np.where(seam < at, x, 400)
        np.testing.assert_array_equal(out, np.where(at > seam - 40, total, 0))


@tegula.jit
def both_roles(x, out, n, N: tl.constexpr):
    at = tl.arange(0, N)
    inside, cells = at < n, at[:, None] * N + at
    tl.store(out + cells, tl.load(x + cells, inside[None, :], 1) + tl.load(x + cells, inside[:, None], 2))


@pytest.mark.parametrize("n", [0, 33, 100])
def test_one_mask_along_both_axes(level, n):
    x, inside = np.arange(128 * 128, dtype=np.int32).reshape(128, 128), np.arange(128) < n
    both_roles[(1,)](x, out := np.zeros_like(x), n, 128)
    np.testing.assert_array_equal(out, np.where(inside, x, 1) + np.where(inside[:, None], x, 2))


@tegula.jit
def embed(table, picks, out, count, width, ROWS: tl.constexpr, N: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, N)
    inside = (rows < count) & (cols < width)
    found = tl.load(table + tl.load(picks + rows, rows < count) * width + cols, inside)
    tl.store(out + rows * width + cols, found, inside)


@pytest.mark.parametrize(("count", "width"), [(8, 128), (7, 128), (5, 100)])
def test_looking_a_row_ahead_reads_no_index_past_the_last(level, count, width, rng):
    table, picks = rng.random((9, width), np.float32), rng.integers(9, size=count)
    embed[(2,)](
        fenced(table), fenced(picks), out := np.zeros((count, width), np.float32), count, width, 4, 128
    )
    np.testing.assert_array_equal(out, table[picks])
