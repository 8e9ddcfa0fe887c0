"""Reductions of several rows at once, and sums of narrow products."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl


@tegula.jit
def rows_kernel(x, sums, places, count, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * COLS + tl.arange(0, COLS), rows[:, None] < count, 0.0)
    tl.store(sums + rows, tl.sum(tile, 1), rows < count)
    tl.store(places + rows, tl.argmax(tile, 1), rows < count)


@pytest.mark.parametrize("rows, cols", [(4, 4), (12, 19), (8, 64), (32, 264)])
def test_a_row_gives_the_same_bits_in_a_whole_tile_and_at_an_edge(rows, cols):
    x = np.random.default_rng(0).standard_normal((rows - 1, cols), np.float32).round(1)
    x = np.concatenate([x, x[:1], x])
    sums, places = np.empty(len(x), np.float32), np.empty(len(x), np.int32)
    rows_kernel[(2,)](x, sums, places, len(x), rows, cols)
    np.testing.assert_allclose(sums, x.sum(1, np.float64), atol=1e-4)
    np.testing.assert_array_equal(places, x.argmax(1))
    np.testing.assert_array_equal(sums[: rows - 1], sums[rows:])


FORMS = {
    "plain": lambda w, x: w * x,
    "nibbles": lambda w, x: (w & 15) * x + x * (w >> 4),
    "centred": lambda w, x: ((w >> 2 & 15) - 8) * x,
    "seven bits": lambda w, x: (w & 127) * x,
    "saturating": lambda w, x: (w & 127) * x + (w >> 1 & 127) * x,
    "wide": lambda w, x: (w + 32700) * x,
}


@tegula.jit
def products_kernel(w_ptr, x_ptr, out, count, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    for form in tl.static_range(6):
        # A load for each, which would else be held.
        w = tl.load(w_ptr + (form * count + rows[:, None]) * COLS + cols, rows[:, None] < count, 0).to(
            tl.int32
        )
        x = tl.load(x_ptr + cols).to(tl.int32)
        forms = (
            w * x,
            (w & 15) * x + x * (w >> 4),
            ((w >> 2 & 15) - 8) * x,
            (w & 127) * x,
            (w & 127) * x + (w >> 1 & 127) * x,
            (w + 32700) * x,
        )
        tl.store(out + form * count + rows, tl.sum(forms[form], 1), rows < count)


@pytest.mark.parametrize(
    "left, right, rows, cols",
    [
        ("u1", "i1", 8, 128),
        ("i1", "i1", 4, 16),
        ("i1", "u1", 3, 96),
        ("u2", "i2", 4, 24),
        ("i2", "i2", 1, 160),
    ],
)
def test_sums_of_integer_products_are_exact_at_the_extremes(left, right, rows, cols):
    rng, count = np.random.default_rng(0), 2 * rows + 1

    def numbers(dtype, *shape):
        limits = np.iinfo(dtype)
        return (
            rng.integers(limits.min - 99, limits.max + 99, shape).clip(limits.min, limits.max).astype(dtype)
        )

    w, x, out = numbers(left, 6, count, cols), numbers(right, cols), np.empty((6, count), np.int32)
    w[:, 0], w[:, 1], x[:4] = np.iinfo(left).max, np.iinfo(left).min, np.iinfo(right).min
    kernel = products_kernel[(3,)](w, x, out, count, rows, cols)
    expected = [form(each.astype(np.int64), x).sum(1) for form, each in zip(FORMS.values(), w, strict=True)]
    np.testing.assert_array_equal(out, np.array(expected).astype(np.int32))
    if "x86_64" in kernel.metadata.cpu.triple and (left, right) == ("u1", "i1"):
        assert "pmadd.ub.sw" in kernel.asm["llvm"] or "pmaddubs" in kernel.asm["llvm"]


@tegula.jit
def matrix_vector_kernel(w, x, out, count, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    tile = tl.load(w + rows[:, None] * COLS + cols, rows[:, None] < count, 0.0)
    tl.store(out + rows, tl.sum(tile.to(tl.float32) * tl.load(x + cols).to(tl.float32), 1), rows < count)


@pytest.mark.parametrize(
    "rows, cols, dtype", [(1, 352, np.float32), (32, 288, ml_dtypes.bfloat16), (8, 40, np.float32)]
)
def test_bf16_weights_meet_their_own_elements(level, rows, cols, dtype):
    rng, count = np.random.default_rng(0), 2 * rows + 1
    w, x = rng.integers(-99, 99, (count, cols)), rng.integers(-99, 99, cols)
    out = np.empty(count, np.float32)
    matrix_vector_kernel[(3,)](w.astype(ml_dtypes.bfloat16), x.astype(dtype), out, count, rows, cols)
    np.testing.assert_array_equal(out, w @ x)


@tegula.jit
def crossed_kernel(x, y, out, sums, count, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)
    across, along, inside = y + cols * count + rows, x + rows * COLS + cols, rows < count
    tl.store(out + rows * COLS + cols, tl.load(across, inside, 0) - tl.load(along, inside, 0), inside)
    products = tl.load(across + 1, inside, 0) * tl.load(x + rows * COLS + cols % 5, inside, 0)
    products += tl.load(x + rows * COLS + cols // 2, inside, 0)
    tl.store(sums + rows, tl.sum(products, 1, keep_dims=True), inside)


@pytest.mark.parametrize("rows, cols, dtype", [(16, 32, np.float32), (20, 17, np.int16)])
def test_loads_may_run_along_different_axes(rows, cols, dtype):
    rng, count = np.random.default_rng(0), rows + 3
    x, y = (
        rng.integers(-9, 9, (count, cols)).astype(dtype),
        rng.integers(-9, 9, cols * count + 1).astype(dtype),
    )
    out, sums, at = np.empty_like(x), np.empty(count, dtype), np.arange(cols)
    crossed_kernel[(2,)](x, y, out, sums, count, rows, cols)
    np.testing.assert_array_equal(out, y[:-1].reshape(cols, count).T - x)
    np.testing.assert_array_equal(sums, (y[1:].reshape(cols, count).T * x[:, at % 5] + x[:, at // 2]).sum(1))


@tegula.jit
def stored_products_kernel(w, x, products, sums, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    terms = tl.load(w + at).to(tl.int32) * tl.load(x + at).to(tl.int32)
    tl.store(products + at, terms)
    tl.store(sums, tl.sum(terms))


def test_products_that_are_summed_may_be_stored_too():
    w, x = np.random.default_rng(0).integers(-128, 128, (2, 256), np.int8)
    products, sums = np.zeros(256, np.int32), np.zeros(1, np.int32)
    stored_products_kernel[(1,)](w, x, products, sums, 256)
    np.testing.assert_array_equal(products, w.astype(np.int32) * x)
    assert sums[0] == products.sum()


@tegula.jit
def extremes_kernel(x, out, ROWS: tl.constexpr, N: tl.constexpr, AXIS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, N)
    height = tl.num_programs(0) * ROWS
    tile = tl.load(x + rows[:, None] * N + cols) if AXIS else tl.load(x + cols[:, None] * height + rows)
    tl.store(out + rows, tl.max(tile, AXIS))
    tl.store(out + height + rows, tl.min(tile, AXIS))


@pytest.mark.parametrize(("rows", "size", "axis"), [(1, 3, 1), (8, 40, 1), (1, 200, 1), (16, 5, 0)])
def test_extremes_skip_every_nan_and_order_zeros(level, rows, size, axis, rng):
    magnitudes = [0, 1, 0x3F800000, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF]
    specials = np.array([sign | bits for sign in (0, 1 << 31) for bits in magnitudes], np.uint32)
    few = rng.choice(specials, (1024, 3))
    x = np.take_along_axis(few, rng.integers(3, size=(1024, size)), 1).view(np.float32)
    out = np.empty((2, 1024), np.float32)
    extremes_kernel[(1024 // rows,)](x if axis else x.T.copy(), out, rows, size, axis)
    for row, *found in zip(x, *out, strict=True):
        numbers = sorted(row[~np.isnan(row)], key=lambda value: (value, ~np.signbit(value))) or [np.nan]
        assert list(map(str, found)) == [str(numbers[-1]), str(numbers[0])]


@tegula.jit(do_not_specialize=["n"])
def running_tiles(x, out, n, AXIS: tl.constexpr):
    rows, cols = tl.arange(0, 4)[:, None], tl.arange(0, 128)[None, :]
    if AXIS == 0:
        rows, cols = rows.T, cols.T
    total = tl.zeros_like(rows + cols).to(tl.float32)
    chosen, seen, counted, highest = total, total, total + 1, total - 5
    for first in range(0, n, 128):
        inside = first + cols < n
        part = tl.load(x + rows * n + first + cols, inside, 0.0)
        total += part
        chosen = tl.where(inside, chosen + (part + 1), chosen)
        seen += seen * 0.5 + 1
        counted += part
        highest = tl.where(inside, tl.maximum(highest, part - 20), highest)
    sums = [tl.sum(total, AXIS), tl.sum(chosen, AXIS), tl.sum(seen, AXIS), tl.sum(counted, AXIS)]
    for place in tl.static_range(4):
        tl.store(out + place * 4 + tl.arange(0, 4), sums[place])
    tl.store(out + 16 + tl.arange(0, 4), tl.max(highest, AXIS))


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_of_running_results(rng, axis):
    for n in 0, 100, 128, 300:
        x, out = rng.integers(-9, 19, (4, n)).astype(np.float32), np.empty((5, 4), np.float32)
        running_tiles[(1,)](x, out, n, axis)
        total, seen = x.sum(1), np.full(4, 256 * (1.5 ** -(-n // 128) - 1))
        np.testing.assert_array_equal(out, [total, total + n, seen, total + 128, (x - 20).max(1, initial=-5)])
