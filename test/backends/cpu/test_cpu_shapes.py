"""Shape operations at each vector width: interleaving, short last axes and transposes."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from bench.ordinary_kernels import transpose_kernel
from kernel_tools import check
from kernel_tools.fences import fenced
from tegula.backends.cpu.machine import host_caches


@pytest.mark.parametrize(
    ("dtype", "size"), [(np.float32, 37), (np.int8, 64), (np.float64, 11), (np.bool_, 20)]
)
def test_joining_and_splitting(level, rng, dtype, size):
    a, b, c = rng.integers(0, 2 if dtype == np.bool_ else 99, (3, 3, size)).astype(dtype)
    pairs, triples = np.stack([a, b], -1), np.stack([a, b, c], -1)
    expected = {
        "tl.interleave(a, b)": pairs.reshape(3, -1),
        "tl.join(tl.join(a, b), tl.join(c, a))": np.stack([pairs, np.stack([c, a], -1)], -1),
        "tl.cat(pairs, c[:, :, None], dim=2)": triples,
        "tl.cat(triples, pairs, dim=2)": np.concatenate([triples, pairs], 2),
        "tl.cat(pairs, pairs, dim=1)": np.concatenate([pairs, pairs], 1),
        "tl.join(*pairs.split()[::-1])": pairs[..., ::-1],
        f"a[:, :, None].broadcast_to(3, {size}, 2).reshape({6 * size})": a.repeat(2),
        "tl.where(pairs > a[:, :, None], pairs, c[:, :, None]).ravel()": np.where(
            pairs > a[..., None], pairs, c[..., None]
        ).ravel(),
        "triples.permute(0, 2, 1).ravel()": triples.transpose(0, 2, 1).ravel(),
    }
    check(expected, {"a": a, "b": b, "c": c, "pairs": pairs, "triples": triples})


@pytest.mark.parametrize("group", [2, 3])
def test_short_rows_that_lie_end_to_end(level, rng, group):
    @tegula.jit
    def kernel(x, scales, out, numbered, count, G: tl.constexpr):
        rows, cols = tl.program_id(0) * 21 + tl.arange(0, 21)[:, None], tl.arange(0, G)[None, :]
        tile = tl.load(x + rows * G + cols, rows < count)
        tl.store(out + rows * G + cols, tile * 2 + rows * G + cols, rows < count)
        tl.store(numbered + rows * G + cols, tile * tl.load(scales + cols) + rows, rows < count)

    x, scales = rng.integers(-9, 9, (50, group), np.int32), np.arange(group, dtype=np.int32)
    out, numbered = fenced(0 * x), fenced(0 * x)
    kernel[(3,)](fenced(x), fenced(scales), out, numbered, 50, group)
    np.testing.assert_array_equal(out, x * 2 + np.arange(x.size).reshape(x.shape))
    np.testing.assert_array_equal(numbered, x * scales + np.arange(50)[:, None])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.float64])
def test_transposes_in_the_interior_and_at_the_edges(level, rng, dtype):
    x = rng.integers(-99, 99, (75, 90)).astype(dtype)
    transpose_kernel[3, 2](fenced(x), out := fenced(np.zeros((90, 75), dtype)), 75, 90, 35, 52)
    np.testing.assert_array_equal(out, x.T)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_streamed_short_rows_are_right_at_any_alignment(offset):
    rows, cols = 1000, host_caches().last // 4000
    x, memory = (
        np.arange(rows * cols, dtype=np.int32).reshape(rows, cols),
        np.zeros(rows * cols + 32, np.int32),
    )
    start = -memory.ctypes.data % 64 // 4 + offset
    out = memory[start : start + x.size].reshape(cols, rows)
    transpose_kernel[16, tegula.cdiv(cols, 64)](x, out, rows, cols, 64, 64)
    assert np.array_equal(out, x.T) and not memory[:start].any() and not memory[start + x.size :].any()


def test_a_dot_may_take_its_accumulator_transposed(rng):
    @tegula.jit
    def kernel(x, out):
        cells = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
        acc = tl.load(x + cells)
        for _ in range(2):
            acc = tl.dot(tl.trans(acc), tl.load(x + cells), acc)
        tl.store(out + cells, acc)

    expected = x = rng.integers(-3, 3, (32, 32)).astype(np.float32)
    kernel[(1,)](x, out := np.zeros_like(x))
    for _ in range(2):
        expected = expected + expected.T @ x
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("gap", [0, 4])
def test_a_streamed_transpose_within_one_storage(gap):
    rows, cols = 1000, host_caches().last // 4000
    memory = np.arange(2 * rows * cols + gap, dtype=np.int32)
    x, out = memory[: rows * cols].reshape(rows, cols), memory[rows * cols + gap :].reshape(cols, rows)
    kernel = transpose_kernel[16, tegula.cdiv(cols, 64)](x, out, rows, cols, 64, 64)
    assert np.array_equal(out, np.arange(x.size).reshape(x.shape).T)
    assert kernel.metadata.cpu.scratch_bytes < 3 * 64 * 64 * 4, "the tile is held already transposed"
