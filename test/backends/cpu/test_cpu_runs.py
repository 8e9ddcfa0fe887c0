"""Flat indices that kernels take apart with `//` and `%`, against NumPy."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from bench.ordinary_kernels import depthwise_kernel
from kernel_tools.fences import fenced


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_depthwise_convolution_reads_only_its_image(level, rng, dtype):
    for height, width, at_end in [(5, 37, True), (9, 7, False), (3, 70, False), (6, 3, True)]:
        x, weight = rng.integers(-4, 5, (2, 3, height, width)), rng.integers(-4, 5, (3, 3, 3))
        out, padded = fenced(np.zeros(x.shape, dtype)), np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        arrays = fenced(x.astype(dtype), at_end), fenced(weight.astype(dtype), at_end), out
        depthwise_kernel[(tegula.cdiv(x.size, 100),)](*arrays, x.size, 3, height, width, 3, 100)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        np.testing.assert_array_equal(out, np.einsum("nchwij,cij->nchw", windows, weight))


@tegula.jit(do_not_specialize=["start", "width", "low", "high"])
def bounded(table, out, start, width, low, high, TYPE: tl.constexpr, STRICT: tl.constexpr):
    at = tl.arange(0, 150)
    flat, width, low, high = (start + at).to(TYPE), width.to(TYPE), low.to(TYPE), high.to(TYPE)
    rest = flat % width
    inside = (low < rest + low // 2) & (high > rest) if STRICT else (rest + low // 2 >= low) & (rest <= high)
    picked = tl.load(table + 100 + rest, inside, -1)
    tl.store(out + at, picked + 1000 * tl.load(table + (flat // width & 63)))


@pytest.mark.parametrize(
    ("name", "strict"), [("int32", True), ("int32", False), ("uint32", True), ("int64", False)]
)
def test_bounds_and_quotients_at_the_ends_of_their_types(name, strict):
    table, out, top = np.arange(200, dtype=np.int32), np.zeros(150, np.int32), 2**31 - 1
    for start in 0, 11, -70, top - 300, top - 60, -top:
        for width, low, high in (40, 6, 33), (97, 0, 97), (8, 2, top), (3, 1, 2), (64, 80, 0), (50, top, top):
            bounded[(1,)](table, out, start, width, low, high, getattr(tl, name), strict)
            flat = (np.arange(150) + start).astype(np.int32).astype(name)
            rest = np.fmod(flat, width)
            moved = rest + low // 2
            inside = (low < moved) & (high > rest) if strict else (moved >= low) & (rest <= high)
            expected = np.where(inside, 100 + rest.astype(int), -1) + 1000 * ((flat - rest) // width & 63)
            np.testing.assert_array_equal(out, expected, f"{start, width, low, high}")


def test_runs_in_a_tile_that_a_loop_updates(level, rng):
    @tegula.jit
    def kernel(x, rows, out, count, steps):
        row, flat = tl.arange(0, 3)[:, None], tl.arange(0, 90)[None, :]
        first = tl.load(rows + row, row < count, 0)
        total = tl.zeros((3, 90), tl.int32)
        for step in range(steps):
            at = flat + row + step
            total += tl.load(
                x + first + (at >> 4) * 20 + (at & 15) + flat % 13, (row < count) & (flat < 85), 7
            )
        tl.store(out + flat // 9 * 30 + row * 10 + flat % 9, total, flat % 9 < 8)

    x, rows, out = rng.integers(0, 99, 200, np.int32), np.int32([5, 2]), np.zeros((10, 3, 10), np.int32)
    kernel[(1,)](x, fenced(rows), out, 2, 3)
    flat, total = np.arange(90), np.full((3, 90), 21)
    for row, first in enumerate(rows):
        at = flat + row + np.arange(3)[:, None]
        total[row, :85] = x[first + at // 16 * 20 + at % 16 + flat % 13].sum(0)[:85]
    expected = np.pad(total.reshape(3, 10, 9)[..., :8], [(0, 0), (0, 0), (0, 2)]).swapaxes(0, 1)
    np.testing.assert_array_equal(out, expected)


def test_constant_divisors_leave_no_gather():
    @tegula.jit
    def kernel(x, out):
        at = tl.program_id(0) * 512 + tl.arange(0, 512)
        tl.store(out + at, tl.load(x + at // 56 * 64 + at % 56))

    source = tegula.compiler.ASTSource(
        kernel, {"x": "*fp32", "out": "*fp32"}, attrs={(0,): [["tile.noalias", 1]]}
    )
    assert "masked.gather" not in tegula.compile(source, "cpu:avx2").asm["llvm"]


@tegula.jit
def convolve(x, weight, out, count, C, H, W, N: tl.constexpr):
    pixels, filters = tl.program_id(0) * 48 + tl.arange(0, 48)[:, None], tl.arange(0, N)[None, :]
    w, h, image, total = pixels % W, pixels // W % H, pixels // (W * H), tl.zeros([48, N], tl.float32)
    for first in range(0, 9 * C, 16):
        k = first + tl.arange(0, 16)
        row, col = h + k // 3 % 3 - 1, w + k % 3 - 1
        inside = (pixels < count) & (k < 9 * C) & (row >= 0) & (row < H) & (col >= 0) & (col < W)
        patches = tl.load(x + ((image * C + k // 9) * H + row) * W + col, inside, 0.0)
        total += tl.dot(patches, tl.load(weight + filters * 9 * C + k[:, None], k[:, None] < 9 * C, 0.0))
    tl.store(out + ((image * N + filters) * H + h) * W + w, total, pixels < count)


def test_a_convolution_by_dots_whose_pixels_run_down_the_rows(rng):
    for height, width in (5, 37), (9, 3):
        x, weight = (
            rng.integers(-4, 5, s).astype(np.float32) for s in ((2, 3, height, width), (20, 3, 3, 3))
        )
        out, count = fenced(np.zeros((2, 20, height, width), np.float32)), 2 * height * width
        convolve[(tegula.cdiv(count, 48),)](fenced(x), weight, out, count, 3, height, width, 20)
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        np.testing.assert_array_equal(out, np.einsum("bchwij,ncij->bnhw", windows, weight))


@tegula.jit
def blur(x, out, H, W, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols, total = tl.program_id(1) * COLS + tl.arange(0, COLS), tl.zeros([ROWS, COLS], x.dtype.element_ty)
    for i in range(-1, 2):
        for j in range(-2, 3):
            inside = (rows + i >= 0) & (rows + i < H) & (cols + j >= 0) & (cols + j < W)
            total += tl.load(x + (rows + i) * W + cols + j, inside, 1) * (5 * i + j)
    tl.store(out + rows * W + cols, total, (rows < H) & (cols < W))


@pytest.mark.parametrize(("dtype", "tile"), [(np.float32, (4, 64)), (np.int16, (3, 20))])
def test_a_window_over_a_tile_of_rows(level, rng, dtype, tile):
    for shape, at_end in ((14, 200), True), ((5, 37), False), ((2, 1), True):
        x, out = rng.integers(-4, 5, shape).astype(dtype), fenced(np.zeros(shape, dtype))
        blur[tuple(map(tegula.cdiv, shape, tile))](fenced(x, at_end), out, *shape, *tile)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, [(1, 1), (2, 2)], constant_values=1), (3, 5)
        )
        np.testing.assert_array_equal(out, windows.reshape(*shape, 15) @ np.arange(-7, 8))
