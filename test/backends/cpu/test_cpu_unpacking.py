"""Indices and conversions of kernels that unpack narrow numbers, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced


@tegula.jit(do_not_specialize=["block", "offset"])
def split_bits(out, block, offset, TYPE: tl.constexpr, FIRST: tl.constexpr):
    at = tl.arange(0, 70)
    flat = (block * 32 + (FIRST if FIRST is not None else offset) + at).to(TYPE) - (FIRST == 3) * 3
    for n in tl.static_range(3):
        shift: tl.constexpr = (1, 3, 5)[n]
        size: tl.constexpr = 1 << shift
        for m in tl.static_range(4):
            part = (flat // size, flat % size, flat >> shift, flat & size - 1)[m]
            tl.store(out + (4 * n + m) * 70 + at, (part * 3 + 1).to(tl.int64))


@pytest.mark.parametrize(
    ("name", "first"),
    [("int32", 0), ("int32", 4), ("int32", None), ("uint32", 0), ("int64", -32), ("int64", 3)],
)
def test_divisions_by_powers_of_two(level, name, first):
    for block in 0, 5, -1, -9, 2**26 - 1:
        out = np.zeros((3, 4, 70), np.int64)
        split_bits[(1,)](out, block, 3, getattr(tl, name), first)
        flat = (block * 32 + (3 if first is None else first) + np.arange(70)).astype(np.int32).astype(name)
        flat -= (first == 3) * 3
        for shift, found in zip((1, 3, 5), out, strict=True):
            rest = np.fmod(flat, size := 1 << shift)
            parts = np.stack([(flat - rest) // size, rest, flat >> shift, flat & size - 1])
            np.testing.assert_array_equal(found, parts * 3 + 1)


@tegula.jit(do_not_specialize=["count"])
def unpack(packed, out, count, BITS: tl.constexpr, SHARE: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    words = tl.load(packed + at // SHARE, at < count)
    tl.store(out + at, words >> at % SHARE * BITS & (1 << BITS) - 1, at < count)


@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 1), (np.uint16, 4), (np.uint32, 2)])
def test_words_that_several_lanes_share(level, rng, dtype, bits):
    share = np.iinfo(dtype).bits // bits
    for count, at_end in itertools.product((128, 150), (False, True)):
        packed, out = rng.integers(0, np.iinfo(dtype).max, -(-count // share), dtype), np.zeros(count, dtype)
        unpack[(3,)](fenced(packed, at_end), out, count, bits, share)
        at = np.arange(count)
        np.testing.assert_array_equal(out, packed[at // share] >> at % share * bits & (1 << bits) - 1)


@tegula.jit(do_not_specialize=["block"])
def neighbours(x, out, block, FIRST: tl.constexpr):
    at = tl.arange(0, 48)
    flat = block * 16 + FIRST + at
    near = (flat ^ 1, flat ^ 5, flat + (flat + 1) % 2 * 2 - 1, flat // 2 * 3 - flat % 4, (99 - flat) >> 1)
    for n in tl.static_range(5):
        tl.store(out + n * 96 + at, near[n])
        tl.store(out + n * 96 + 48 + at, tl.load(x + 300 + near[n]))


@pytest.mark.parametrize("first", [0, 3, -8])
def test_indices_that_swap_and_repeat_neighbours(level, first):
    x, out = np.arange(600, dtype=np.int32) * 7, np.zeros((5, 2, 48), np.int32)
    for block in -6, -1, 0, 5:
        neighbours[(1,)](x, out, block, first)
        flat = block * 16 + first + np.arange(48)
        swapped, half = flat + np.fmod(flat + 1, 2) * 2 - 1, (flat - np.fmod(flat, 2)) // 2
        near = np.stack([flat ^ 1, flat ^ 5, swapped, half * 3 - np.fmod(flat, 4), (99 - flat) >> 1])
        np.testing.assert_array_equal(out, np.stack([near, x[300 + near]], 1))


@tegula.jit
def decode(codes, table, out):
    at = tl.arange(0, 50)
    pairs = tl.load(codes + at)
    tl.store(out + 2 * at, tl.load(table + (pairs >> 4)))
    tl.store(out + 2 * at + 1, tl.load(table + (pairs & 15)))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float16])
def test_a_table_of_up_to_sixteen_values(level, rng, dtype):
    for size, at_end in itertools.product((16, 11), (False, True)):
        table, codes = rng.integers(-99, 99, size).astype(dtype), rng.integers(0, size, (50, 2), np.uint8)
        decode[(1,)](codes[:, 0] << 4 | codes[:, 1], fenced(table, at_end), out := np.zeros((50, 2), dtype))
        np.testing.assert_array_equal(out, table[codes])


@tegula.jit
def dequantise(codes, scales, out, wide, MASK: tl.constexpr):
    at = tl.arange(0, 256)
    numbers = ((tl.load(codes + at) & MASK) - 8).to(scales.dtype.element_ty)
    tl.store(out + at, numbers * tl.load(scales + at))
    tl.store(wide + at, numbers.to(tl.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("mask", [15, 255, 511, 8191])
def test_codes_are_rounded_wherever_that_changes_them(rng, dtype, mask):
    codes, scales = rng.integers(0, 1 << 20, 256, np.int32), rng.standard_normal(256).astype(dtype)
    dequantise[(1,)](codes, scales, out := np.empty_like(scales), wide := np.empty(256, np.float32), mask)
    numbers = ((codes & mask) - 8).astype(np.float32).astype(dtype)
    np.testing.assert_array_equal(out, numbers * scales)
    np.testing.assert_array_equal(wide, numbers.astype(np.float32))


@tegula.jit
def divide(a, b, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, x // y)
    tl.store(out + 65536 + at, x % y)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_quotients_next_to_a_multiple(level, rng, dtype):
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 65536))
    b = (b >> rng.integers(0, 32, 65536)).astype(dtype)
    b[b == 0] = limits.max
    a = (a - np.fmod(a, b) + rng.integers(-1, 2, 65536)).astype(dtype).astype(np.int64)
    divide[(64,)](a.astype(dtype), b, out := np.empty((2, 65536), dtype))
    np.testing.assert_array_equal(out, np.stack([(a - np.fmod(a, b)) // b, np.fmod(a, b)]).astype(dtype))


@tegula.jit
def padded_rows(a, b, out, M: tl.constexpr):
    rows, ks, cols = tl.arange(0, 32)[:, None], tl.arange(0, 16), tl.arange(0, 150)
    left = tl.load(a + rows * 16 + ks, rows < M, 0.0)
    tl.store(out + rows * 150 + cols, tl.dot(left, tl.load(b + ks[:, None] * 150 + cols)), rows < M)


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_dot_with_few_rows_that_are_known_to_be_live(level, rng, rows):
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((rows, 16), (16, 150)))
    padded_rows[(1,)](fenced(a), b, out := fenced(np.zeros((rows, 150), np.float32)), rows)
    np.testing.assert_array_equal(out, a @ b)
