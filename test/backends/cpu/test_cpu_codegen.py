"""The CPU back end's own hazards, at every vector width that this machine can run."""

import re

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from bench import ordinary_kernels
from examples import add, attention, layer_norm, matmul, softmax
from kernel_tools.fences import fenced
from tegula.backends.cpu.machine import host_caches


@tegula.jit
def shifted_copy(x, out, n, shift, STEP: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK) * STEP + shift
    inside = (offsets >= 0) & (offsets < n)
    tl.store(out + offsets, tl.load(x + offsets, mask=inside) + 1, mask=inside)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize(("step", "shift"), [(1, -5), (-1, 44), (2, -6)])
def test_masked_lanes_touch_no_memory(level, dtype, step, shift):
    for at_end in (True, False):
        x, out = fenced(np.arange(37).astype(dtype), at_end), fenced(np.zeros(37, dtype), at_end)
        shifted_copy[(1,)](x, out, 37, shift, step, 53)
        np.testing.assert_array_equal(out[:: abs(step)], x[:: abs(step)] + 1)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_matmul_interior_and_edges(level, rng, dtype, order):
    @tegula.jit
    def kernel(a, b, c, M, N, K, am, ak, bk, bn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
        acc = tl.zeros((BM, BN), c.dtype.element_ty)
        for first in range(0, K, BK):
            ks = first + tl.arange(0, BK)
            left = tl.load(a + rows[:, None] * am + ks * ak, (rows[:, None] < M) & (ks < K))
            acc += tl.dot(left, tl.load(b + ks[:, None] * bk + cols % N * bn, ks[:, None] < K))
        tl.store(c + rows[:, None] * N + cols, acc, (rows[:, None] < M) & (cols < N))

    m, n, k = 61, 170, 90
    a, b = (
        fenced(rng.integers(-9, 9, shape).astype(dtype))
        if o == "C"
        else fenced(rng.integers(-9, 9, shape[::-1]).astype(dtype)).T
        for shape, o in zip(((m, k), (k, n)), order, strict=True)
    )
    c = fenced(np.zeros((m, n), np.int32 if dtype == np.int8 else np.float32))
    strides = (stride // x.itemsize for x in (a, b) for stride in x.strides)
    kernel[(3, 3)](a, b, c, m, n, k, *strides, 29, 80, 40)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


def test_examples_at_each_width(level, rng):
    q, k, v, out = rng.standard_normal((4, 2, 150, 48), np.float32)
    attention.attention(q, k, v, out, (64, 32))
    np.testing.assert_allclose(out, attention.reference(q, k, v), atol=1e-5)
    x, out = rng.standard_normal((2, 5, 300), np.float32)
    softmax.softmax(x, out)
    np.testing.assert_allclose(out, softmax.reference(x), rtol=1e-5)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_streamed_output_is_right_at_any_alignment(level, offset):
    n = host_caches().last // 4 + 3
    x, out = np.arange(n, dtype=np.float32), np.zeros(n + 32, np.float32)
    start = -out.ctypes.data % 64 // 4 + offset
    add.add(x, x, out[start : start + n])
    assert np.array_equal(out[start : start + n], 2 * x)
    assert not out[:start].any() and not out[start + n :].any()


def test_tiles_that_a_loop_carries_change_at_once(level, rng):
    @tegula.jit
    def kernel(x, out, steps, N: tl.constexpr):
        cells = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
        a = tl.load(x + cells)
        b, c = a + 1, a + 2
        for _ in range(steps):
            a, b, c = b, tl.trans(b) + c, tl.dot(c % 3, a % 2, a)
        tl.store(out + cells, a + 2 * b + 3 * c)

    x = rng.integers(0, 4, (20, 20)).astype(np.float32)
    a, b, c = x, x + 1, x + 2
    for _ in range(3):
        a, b, c = b, b.T + c, a + (c % 3) @ (a % 2)
    out = np.empty_like(x)
    kernel[(1,)](x, out, 3, 20)
    np.testing.assert_array_equal(out, a + 2 * b + 3 * c)


def test_a_load_is_whole_before_an_overlapping_store(level):
    @tegula.jit
    def kernel(x, out):
        tl.store(out + tl.arange(0, 100), tl.load(x + tl.arange(0, 100)))

    memory = np.arange(103, dtype=np.int32)
    kernel[(1,)](memory[:100], memory[3:])
    assert memory.tolist() == [0, 1, 2, *range(100)]


def launches(scale):
    """Each example, with tiles that hold `scale**2` times the elements."""
    square, row = np.zeros((256, 256), np.float32), np.zeros((1, 256 * scale**2), np.float32)
    heads = np.zeros((1, 256, 64), np.float32)
    yield add.add(row[0], row[0], row[0].copy(), row.size)
    yield softmax.softmax(row, row.copy())
    yield layer_norm.layer_norm(row, row[0], row[0], row.copy())
    yield matmul.matmul(square, square, square.copy(), (96 * scale, 128 * scale, 64 * scale))
    yield attention.attention(heads, heads, heads, heads.copy(), (128 * scale, 128 * scale))


@pytest.mark.slow
def test_code_does_not_grow_with_the_tile():
    for small, large in zip(launches(1), launches(4), strict=True):
        # A row long enough to stream gains a store, and a dot may gain a second block height.
        assert large.asm["llvm"].count("\n") < 1.3 * small.asm["llvm"].count("\n"), small.name


@pytest.mark.slow
def test_every_example_compiles_to_neon():
    for kernel in launches(1):
        listing = tegula.compile(kernel.src, "cpu:neon").asm["asm"]
        wanted = "fmla" if kernel.name in ("matmul_kernel", "attention_kernel") else "fadd"
        assert re.search(rf"{wanted}\s+v\d+\.4s", listing), kernel.name


@pytest.mark.parametrize("use", ["stored", "stored as it grows", "summed"])
def test_a_dot_skips_only_rows_that_nothing_reads(rng, use):
    @tegula.jit
    def kernel(x, out, rows, USE: tl.constexpr):
        at = tl.arange(0, 32)
        cells = at[:, None] * 32 + at
        acc = tl.zeros((32, 32), tl.float32)
        for step in range(3):
            acc += tl.dot(tl.load(x + cells), tl.load(x + cells))
            if USE == "stored as it grows":
                tl.store(out + cells, acc, at[:, None] < step * 16)
        if USE == "summed":
            acc += tl.sum(acc, 0)
        tl.store(out + cells, acc, at[:, None] < rows)

    x, out = rng.integers(-3, 3, (32, 32)).astype(np.float32), np.zeros((32, 32), np.float32)
    kernel[(1,)](x, out, 3, use)
    expected = 3 * x @ x + (use == "summed") * (3 * x @ x).sum(0)
    expected[32 if use == "stored as it grows" else 3 :] = 0
    np.testing.assert_array_equal(out, expected)


def test_a_dot_multiplies_infinity_by_masked_zeros():
    @tegula.jit
    def kernel(a, b, out, depth):
        at = tl.arange(0, 16)
        cells = at[:, None] * 16 + at
        tl.store(out + cells, tl.dot(tl.load(a + cells, at < depth), tl.load(b + cells)))

    a, b, out = np.ones((3, 16, 16), np.float32)
    b[-1, 0] = np.inf
    kernel[(1,)](a, b, out, 5)
    assert np.isnan(out[:, 0]).all() and (out[:, 1:] == 5).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_atomics_from_many_programs_all_count(level, dtype):
    @tegula.jit
    def kernel(out, seen, shift):
        at = tl.arange(0, 45)
        tl.store(seen + tl.program_id(0) * 45 + at, tl.atomic_add(out + shift + at, 1.0, at != 20))

    for shift in (0, 3):
        out, seen = np.zeros(48, dtype), np.zeros((2000, 45), dtype)
        kernel[(2000,)](out, seen, shift)
        assert out[shift : shift + 45].tolist() == [2000] * 20 + [0] + [2000] * 24
        assert (np.sort(np.delete(seen, 20, 1), 0) == np.arange(2000)[:, None]).all()


def test_flat_indices_split_into_rows_and_columns(level):
    @tegula.jit
    def kernel(table, out, start, width):
        at = tl.program_id(0) * 40 + tl.arange(0, 40)
        flat = at + start
        tl.store(out + at, tl.load(table + 500 + flat % width) + 1000 * tl.load(table + 500 + flat // width))

    table, out = np.arange(1000, dtype=np.int32), np.zeros(400, np.int32)
    for start, width in [(0, 100), (-130, 100), (7, 3), (50, -90)]:
        kernel[(10,)](table, out, start, width)
        flat = np.arange(400) + start
        np.testing.assert_array_equal(out, 500 + np.fmod(flat, width) + 1000 * (500 + np.trunc(flat / width)))


def test_an_update_in_place_through_repeated_addresses_happens_once(level):
    @tegula.jit
    def kernel(x, n):
        at = tl.arange(0, 100) % n
        tl.store(x + at, tl.load(x + at) + 1)

    x = np.zeros(32, np.int32)
    kernel[(1,)](x, 32)
    assert (x == 1).all()


def test_an_accumulator_over_column_major_memory(level, rng):
    @tegula.jit
    def kernel(x, out, steps):
        rows, cols = tl.arange(0, 24)[:, None], tl.arange(0, 20)[None, :]
        total, previous = tl.zeros((24, 20), tl.float32), tl.zeros((24, 20), tl.float32)
        for step in range(steps):
            tile = tl.load(x + step * 480 + rows + cols * 24)
            total, previous = total + tile, total - tile
        tl.store(out + rows * 20 + cols, tl.dot(previous, tl.full((20, 20), 1, tl.float32), total))

    x, out = rng.integers(-9, 9, (3, 20, 24)).astype(np.float32), np.zeros((24, 20), np.float32)
    kernel[(1,)](x, out, 3)
    np.testing.assert_array_equal(out, x.sum(0).T + (x[0] + x[1] - x[2]).sum(0)[:, None])


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("column", [-6, 22])
def test_a_constant_mask_under_a_mask_of_rows_reads_nothing_else(level, dtype, column):
    """LLVM may learn only while it selects instructions that half of such a mask is all false."""

    @tegula.jit
    def shift_rows(x, COLUMN: tl.constexpr):
        rows = tl.make_tensor_descriptor(x, [4, 24], [26, 1], [1, 12])
        rows.scatter(rows.gather(tl.arange(0, 8) % 5 - 1, COLUMN), tl.arange(0, 8), 0)

    x = np.arange(6 * 26, dtype=dtype).reshape(6, 26)
    expected = x.copy()
    expected[1:5, :12] = np.pad(x[1:4, :24], [(1, 0), (6, 12)])[:, column + 6 : column + 18]
    shift_rows[(1,)](x[1:], column)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "depth", "transposed"),
    [
        (np.float32, 1, 70, 48, False),
        (np.float32, 2, 6, 32, True),
        (ml_dtypes.bfloat16, 4, 20, 64, True),
        (np.int8, 3, 5, 16, True),
        (np.float64, 2, 1, 7, False),
    ],
)
def test_a_dot_of_a_few_rows_reads_b_where_it_lies(level, rng, dtype, rows, columns, depth, transposed):
    @tegula.jit
    def kernel(a, b, out, live, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
        batch, m, n, k = tl.arange(0, 2)[:, None, None], tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
        left = tl.load(a + batch * M * K + m[:, None] * K + k)
        at = n * K + k[:, None] if T else k[:, None] * live + n
        right = tl.load(b + batch * K * live + at, n < live)
        cells = out + batch * M * N + m[:, None] * N + n
        tl.store(cells, tl.dot(left, right, tl.load(cells), out_dtype=out.dtype.element_ty))

    total = {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    for live in columns, columns // 2 + 1:
        a, b = (rng.integers(-4, 5, (2, *shape)) for shape in ((rows, depth), (depth, live)))
        out = rng.integers(-9, 9, (2, rows, columns)).astype(total)
        expected = out + np.pad(a @ b, [(0, 0), (0, 0), (0, columns - live)])
        stored = fenced((b.transpose(0, 2, 1) if transposed else b).astype(dtype, order="C"))
        kernel[(1,)](fenced(a.astype(dtype)), stored, out, live, rows, columns, depth, transposed)
        np.testing.assert_array_equal(out, expected)


def test_a_dot_of_a_few_rows_may_multiply_its_own_accumulator(rng):
    @tegula.jit
    def kernel(a, x):
        at = tl.arange(0, 4)
        cells = at[:, None] * 4 + at
        acc = tl.load(x + cells)
        for _ in range(2):
            acc = tl.dot(tl.load(a + cells), acc, acc)
        tl.store(x + cells, acc)

    a, x = rng.integers(-3, 3, (2, 4, 4)).astype(np.float32)
    expected = (a + np.eye(4)) @ (a + np.eye(4)) @ x
    kernel[(1,)](a, x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("count", [1, 5])
def test_prefetching_follows_a_table_and_stays_inside_it(count):
    @tegula.jit
    def kernel(x, order, table, out, count):
        total = 0.0
        for i in range(count):
            total += tl.sum(tl.load(x + tl.load(table + tl.load(order + i) - 1) * 256 + tl.arange(0, 256)))
        tl.store(out, total)

    x, out = np.arange(5, dtype=np.float32).repeat(256), np.zeros(1, np.float32)
    order, table = np.arange(1, count + 1, dtype=np.int32), np.array([4, 0, 3, 3, 1], np.int32)
    compiled = kernel[(1,)](x, fenced(order), fenced(table, at_end=False), out, count)
    assert out[0] == 256 * table[:count].sum()
    assert count == 1 or "llvm.prefetch" in compiled.asm["llvm"]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_padded_dot_with_one_live_row(level, rng, transposed):
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((16, 90), (90, 70)))
    for rows in 2, 1, 16:
        out, right = np.zeros((16, 70), np.float32), np.asfortranarray(b) if transposed else b
        matmul.matmul(fenced(a[:rows]), right, out[:rows], (16, 48, 32))
        np.testing.assert_array_equal(out, np.pad(a[:rows] @ b, [(0, 16 - rows), (0, 0)]))


@pytest.mark.slow
@pytest.mark.parametrize("other", ["cpu:neon", "cpu:avx512"])
def test_other_kinds_of_kernel_compile_for_other_cpus(other):
    (x, y, out), index = np.zeros((3, 4096), np.float32), np.zeros(16, np.int32)
    wanted = {
        ordinary_kernels.topk_kernel[(1,)](x, out, 1000, 8): "smin|vpminsd",
        ordinary_kernels.scatter_add_kernel[(1,)](x, index, out, 16, 32, 16, 32): r"fadd\s+v|vaddps",
        ordinary_kernels.depthwise_kernel[(1,)](x, y, out, 800, 2, 20, 20, 3, 512): "fmla|vfmadd",
        ordinary_kernels.transpose_kernel[(1, 1)](x, out, 64, 64, 64, 64): "trn1|zip1|vperm|vshuf",
        ordinary_kernels.complex_product_kernel[(1,)](x, y, out, 256): "st2|zip1|vperm",
    }
    for kernel, pattern in wanted.items():
        assert re.search(pattern, tegula.compile(kernel.src, other).asm["asm"]), kernel.name
