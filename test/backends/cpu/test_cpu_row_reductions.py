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
