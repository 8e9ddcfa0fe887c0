"""Pipelined products on the simulator, with every check on, against exact references."""

import random

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples import attention
from tegula import sim

BY_GROUPS = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05.mma"}


@pytest.fixture(params=["sm_80", "sm_90", "sm_100"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    sim.activate(request.param)
    with sim.checking_global_races():
        yield request.param


@tegula.jit
def product_kernel(
    a, b, c, M, N, K, am, ak, bk, bn, cm,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr = None,
):  # fmt: skip
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a_ptrs, b_ptrs = a + rows[:, None] * am + ks[None, :] * ak, b + ks[:, None] * bk + cols[None, :] * bn
    acc = tl.zeros((BM, BN), c.dtype.element_ty)
    for k in range(0, K, BK):
        x = tl.load(a_ptrs, (rows[:, None] < M) & (ks[None, :] < K - k))
        y = tl.load(b_ptrs, (ks[:, None] < K - k) & (cols[None, :] < N))
        acc = tl.dot(x, y, acc, input_precision=PRECISION)
        a_ptrs += BK * ak
        b_ptrs += BK * bk
    tl.store(c + rows[:, None] * cm + cols[None, :], acc, (rows[:, None] < M) & (cols[None, :] < N))


def operand(rng, shape, dtype, order="C"):
    """Small integers, whose products are exact in every type, in a corner of an array that is full of NaN."""
    whole = np.full(
        [-(-size // 16) * 16 + 16 for size in shape], 99 if dtype == np.int8 else np.nan, dtype, order
    )
    corner = whole[: shape[0], : shape[1]]
    corner[...] = rng.integers(-3, 4, shape)
    return corner


def multiply(a, b, block, **options):
    (m, k), n = a.shape, b.shape[1]
    c = np.full((m, n), -1, {"int8": np.int32, "float64": np.float64}.get(a.dtype.name, np.float32))
    strides = [stride // x.itemsize for x in (a, b) for stride in x.strides]
    grid = tegula.cdiv(m, block[0]), tegula.cdiv(n, block[1])
    with sim.recording() as launches:
        kernel = product_kernel[grid](a, b, c, m, n, k, *strides, n, *block, **options)
    return c, kernel, sim.Profile(launches).total


def check(rng, size, block, dtype=np.float16, orders="CC", **options):
    m, n, k = size
    a, b = operand(rng, (m, k), dtype, orders[0]), operand(rng, (k, n), dtype, orders[1])
    c, kernel, counts = multiply(a, b, block, **options)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    return kernel.asm["ptx"], counts


@pytest.mark.parametrize(
    ("warps", "stages", "orders"),
    [(1, 3, "CC"), (2, 2, "FC"), (4, 1, "CF"), (4, 2, "CC"), (4, 3, "FF"), (4, 5, "CF"), (8, 4, "FC")],
)
def test_warps_stages_and_orders(arch, rng, warps, stages, orders):
    block = 128 if warps == 8 else 64, 32, 32
    for depth in (0, 16, 48, 208):  # All but the last are shorter than the deepest pipeline.
        ptx, counts = check(rng, (80, 48, depth), block, orders=orders, num_warps=warps, num_stages=stages)
    assert (BY_GROUPS[arch] if warps >= 4 else "mma.sync") in ptx
    assert counts.copy_groups_in_flight == stages - 1
    assert counts.bank_conflicts == 0
    if "wgmma" in ptx:
        assert counts.wgmma_groups_in_flight == min(stages, 2)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize(("columns", "warps"), [(32, 8), (64, 8), (64, 16), (48, 8)])
def test_groups_of_warps_that_share_a_panel_of_columns(arch, rng, orders, columns, warps):
    ptx, _ = check(rng, (64, 80, 80), (64, columns, 32), orders=orders, num_warps=warps)
    assert BY_GROUPS[arch] in ptx


@pytest.mark.parametrize("block", [(48, 80, 96), (96, 48, 80), (80, 96, 48), (5, 3, 7), (24, 4, 20)])
def test_tiles_that_are_not_powers_of_two(arch, rng, block):
    check(rng, (112, 112, 176), block)


def test_sizes_that_rule_out_wide_copies(arch, rng):
    check(rng, (67, 33, 75), (64, 32, 32))


@pytest.mark.parametrize(
    ("dtype", "orders", "instruction"),
    [
        (ml_dtypes.bfloat16, "CC", ".bf16.bf16"),
        (np.float32, "CF", ".tf32.tf32"),
        (np.float32, "FC", ".tf32.tf32"),
        (np.int8, "CF", ".s8.s8"),
        (np.int8, "FC", ".s8.s8"),
        (ml_dtypes.float8_e4m3fn, "CF", ".e4m3.e4m3"),
        (ml_dtypes.float8_e5m2, "CC", ".e5m2.e5m2"),
        (np.float64, "CC", "f64.f64.f64.f64"),
    ],
)
def test_element_types(arch, rng, dtype, orders, instruction):
    ptx, _ = check(rng, (64, 32, 112), (64, 32, 32), dtype, orders)
    if arch == "sm_100" and dtype != np.float64:
        instruction = "tcgen05.mma"
    assert (".f16.f16" if arch == "sm_80" and instruction.startswith(".e") else instruction) in ptx


@pytest.mark.parametrize(("precision", "error"), [("tf32", 2e-2), ("tf32x3", 3e-5), ("ieee", 1e-5)])
def test_fp32_precisions(arch, rng, precision, error):
    a, b = (rng.standard_normal(shape).astype(np.float32) for shape in ((64, 32), (32, 16)))
    a[3, 5] = np.inf
    c, kernel, _ = multiply(a, b, (64, 16, 16), PRECISION=precision)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=0, atol=error)
    assert ("mma" in kernel.asm["ptx"]) == (precision != "ieee")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_configurations(arch, rng, seed):
    choose = random.Random(seed).choice
    block = choose([16, 48, 64, 128]), choose([8, 16, 80, 128]), choose([16, 32, 48, 64])
    size = choose([64, 144]), choose([48, 144]), choose([32, 80, 272])
    dtype, orders = choose([np.float16, np.float16, np.float32, np.int8]), choose(["CC", "CF", "FC", "FF"])
    check(rng, size, block, dtype, orders, num_warps=choose([2, 4, 8, 16]), num_stages=choose([1, 2, 3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "block", "warps", "stages"), [(64, (64, 32), 4, 3), (80, (128, 64), 8, 2), (32, (16, 16), 4, 3)]
)
def test_attention_keeps_its_scores_in_registers(arch, rng, head, block, warps, stages):
    q, k, v, out = (rng.standard_normal((1, 200, head)).astype(np.float16) for _ in range(4))
    kernel = attention.attention(q, k, v, out, block, num_warps=warps, num_stages=stages)
    np.testing.assert_allclose(out, attention.reference(q, k, v), atol=4e-3)
    if block[0] >= 16 * warps:
        assert not kernel.metadata.backend["remarks"]


@tegula.jit
def chain_kernel(x, out, SIZE: tl.constexpr):
    steps = tl.arange(0, SIZE)
    block = steps[:, None] * SIZE + steps[None, :]
    a = tl.load(x + block)
    tl.store(out + block, tl.dot((tl.dot(a, a.T) + 1).to(a.dtype), a))


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 64), (np.float32, 44), (np.float16, 52)])
def test_chained_products(arch, rng, dtype, size):
    x, out = rng.integers(-2, 3, (size, size)).astype(dtype), np.zeros((size, size), np.float32)
    kernel = chain_kernel[(1,)](x, out, size)
    exact = x.astype(np.float64)
    np.testing.assert_array_equal(out, (exact @ exact.T + 1) @ exact)
    if arch == "sm_80":
        assert "tilegpu.convert" not in kernel.asm["tilegpu"].rpartition("tilegpu.mma")[0]


@tegula.jit
def two_sums_kernel(a, b, out, n, FORM: tl.constexpr):
    rows, steps = tl.arange(0, 64)[:, None], tl.arange(0, 16)
    first, second = tl.zeros((64, 16), tl.float32), tl.zeros((64, 16), tl.float32)
    for i in range(n):
        x = tl.load(a + i * 1024 + rows * 16 + steps[None, :])
        y = tl.load(b + i * 256 + steps[:, None] * 16 + steps[None, :])
        if FORM == "side by side":
            first, second = tl.dot(x, y, first), tl.dot(x, y.T, second)
        elif FORM == "swapped":
            first, second = tl.dot(x, y, second), first
        elif FORM == "read before":
            second = tl.dot(x, y.T) * 2 + first
            first = tl.dot(x, y, first)
        elif i % 2:
            first = tl.dot(x, y, first)
    tl.store(out + rows * 16 + steps[None, :], first + 3 * second)


@pytest.mark.parametrize("form", ["side by side", "swapped", "read before", "in a branch"])
def test_nothing_touches_a_product_in_flight(monkeypatch, rng, form):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((5, 64, 16), (5, 16, 16)))
    results = np.zeros((2, 64, 16), np.float32)
    for target, out in zip(("interpret", "sim:sm_90"), results, strict=True):
        monkeypatch.setattr(tegula.settings, "target", target)
        kernel = two_sums_kernel[(1,)](a, b, out, 5, form)
    np.testing.assert_array_equal(*results)
    assert kernel.metadata.backend["remarks"] == []


@tegula.jit
def persistent_kernel(a, b, c, M, N, K, BLOCK: tl.constexpr, KIND: tl.constexpr, FLAT: tl.constexpr):
    if KIND == "in the kernel":
        shift = tl.program_id(1) * 64  # Zero, but only the running kernel knows.
        a = tl.make_tensor_descriptor(a + shift, [M, K], [K, 1], [BLOCK, BLOCK])
        b = tl.make_tensor_descriptor(b + shift, [K, N], [N, 1], [BLOCK, BLOCK])
        c = tl.make_tensor_descriptor(c + shift, [M, N], [N, 1], [BLOCK, BLOCK])
    across = tl.cdiv(N, BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK) * across, tl.num_programs(0), flatten=FLAT):
        row, col = tile // across * BLOCK, tile % across * BLOCK
        acc = tl.zeros((BLOCK, BLOCK), tl.float32)
        if KIND == "block pointers":
            x = tl.make_block_ptr(a, (M, K), (K, 1), (row, 0), (BLOCK, BLOCK), (1, 0))
            y = tl.make_block_ptr(b, (K, N), (N, 1), (0, col), (BLOCK, BLOCK), (1, 0))
            for _ in range(0, K, BLOCK):
                acc += tl.dot(tl.load(x, boundary_check=(0, 1)), tl.load(y, boundary_check=(0, 1)))
                x, y = tl.advance(x, (0, BLOCK)), tl.advance(y, (BLOCK, 0))
            z = tl.make_block_ptr(c, (M, N), (N, 1), (row, col), (BLOCK, BLOCK), (1, 0))
            tl.store(z, acc.to(tl.float16), boundary_check=(0, 1))
        else:
            for k in range(0, K, BLOCK):
                acc += tl.dot(a.load([row, k]), b.load([k, col]))
            c.store([row, col], acc.to(tl.float16))


@pytest.mark.parametrize(
    ("kind", "stages", "flat"),
    [
        ("on the host", 1, False),
        ("on the host", 3, True),
        ("in the kernel", 3, False),
        ("block pointers", 2, True),
    ],
)
def test_persistent_products_over_views(arch, rng, kind, stages, flat):
    m, n, k = 144, 80, 272
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    arrays = a, b, (c := np.zeros((m, n), np.float16))
    if kind == "on the host":
        arrays = [tegula.TensorDescriptor.from_tensor(array, [64, 64]) for array in arrays]
    with sim.recording() as launches:
        kernel = persistent_kernel[(2,)](*arrays, m, n, k, 64, kind, flat, num_stages=stages)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b)
    assert kernel.metadata.backend["remarks"] == []
    counts = sim.Profile(launches).total
    if arch != "sm_80":
        assert counts.tma_copies_in_flight >= 2 * (stages - 1)
        assert "cp.async.bulk.tensor.2d.shared" in kernel.asm["ptx"]
        assert ("tensormap.replace" in kernel.asm["ptx"]) == (kind == "in the kernel")
    else:
        assert counts.copy_groups_in_flight == stages - 1


@tegula.jit
def shrinking_kernel(a, b, out, tiles, n):
    steps = tl.arange(0, 16)
    for tile in tl.range(0, tiles, 2, flatten=True):
        cols = (tile // (tiles - tile) * 16 + steps) % n  # Negative for the tile after the last.
        acc = tl.zeros((16, 16), tl.float32)
        for k in range(0, n, 16):
            x = tl.load(a + steps[:, None] * n + k + steps[None, :])
            acc += tl.dot(x, tl.load(b + (k + steps)[:, None] * n + cols[None, :]))
        tl.store(out + tile * 128 + steps[:, None] * 16 + steps[None, :], acc)


def test_an_iteration_past_the_end_may_have_a_negative_dividend(arch, rng):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((16, 48), (48, 48)))
    kernel = shrinking_kernel[(1,)](a, b, out := np.zeros((2, 16, 16), np.float32), 3, 48)
    np.testing.assert_array_equal(out, [a @ b[:, :16], a @ b[:, 32:]])
    assert kernel.metadata.preconditions
    assert [each for each in kernel.metadata.backend["remarks"] if each["kind"] != "no tcgen05"] == []


@tegula.jit
def batch_kernel(a, b, out, n):
    acc = tl.zeros((64, 32), tl.float32)
    for i in tl.range(n, loop_unroll_factor=2):
        acc += tl.dot(a.load([i, 0, 0]).reshape(64, 32), b.load([0, i, 0]).reshape(32, 32).T)
    tl.store(out + tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :], acc)


@pytest.mark.parametrize("n", [2, 5])
def test_blocks_with_batch_axes_feed_products_directly(arch, rng, n):
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((n, 64, 32), (32, n, 32)))
    views = (tegula.TensorDescriptor.from_tensor(*pair) for pair in ((a, [1, 64, 32]), (b, [32, 1, 32])))
    kernel = batch_kernel[(1,)](*views, out := np.zeros((64, 32), np.float32), n)
    np.testing.assert_array_equal(out, np.einsum("imk,nik->mn", a.astype(np.float64), b))
    assert "tilegpu.write" not in kernel.asm["tilegpu"]


@tegula.jit
def paged_kernel(pages, table, x, out, n):
    steps = tl.arange(0, 64)
    block = steps[:, None] * 64 + steps[None, :]
    left, acc = tl.load(x + block), tl.zeros((64, 64), tl.float32)
    for i in range(n):
        acc += tl.dot(left, tl.load(pages + tl.load(table + i) * 4096 + block).to(tl.float16))
    tl.store(out + block, acc)


def test_indices_load_ahead_but_not_past_the_end(arch, rng):
    pages, x = (
        rng.integers(-3, 4, (5, 64, 64)).astype(np.int8),
        rng.integers(-3, 4, (64, 64)).astype(np.float16),
    )
    table, out = np.array([4, 0, 3], np.int32), np.zeros((64, 64), np.float32)
    with sim.recording() as launches:
        paged_kernel[(1,)](pages, table, x, out, 3, num_stages=4)  # The table takes one.
    np.testing.assert_array_equal(out, x.astype(np.float64) @ pages[table].sum(0))
    assert sim.Profile(launches).total.copy_groups_in_flight == 2


@tegula.jit
def power_kernel(powers, n):
    steps = tl.arange(0, 16)
    block = powers + steps[:, None] * 16 + steps[None, :]
    for i in range(n):
        tl.store(block + (i + 1) * 256, tl.dot(tl.load(block + i * 256), tl.load(block)))


def test_a_load_never_passes_a_store_that_feeds_it(arch):
    powers = np.zeros((5, 16, 16), np.float16)
    powers[0] = np.roll(np.eye(16), 1, axis=0) + np.eye(16)
    kernel = power_kernel[(1,)](powers, 4)
    np.testing.assert_array_equal(powers[4], np.linalg.matrix_power(powers[0].astype(np.float64), 5))
    assert "unpipelined load" in [remark["kind"] for remark in kernel.metadata.backend["remarks"]]


@tegula.jit
def peaks_kernel(x, out, rows, n):
    cols = tl.arange(0, 512)
    for row in tl.range(rows, num_stages=3):
        tl.store(out + row, tl.max(tl.load(x + row * n + cols, cols < n, other=-float("inf"))))


def test_a_loop_without_products_is_pipelined_on_request(arch, rng):
    x, out = -1 - rng.random((5, 400), np.float32), np.zeros(5, np.float32)
    assert "cp.async" in peaks_kernel[(1,)](x, out, 5, 400).asm["ptx"]
    np.testing.assert_array_equal(out, x.max(axis=1))


def test_a_dot_stays_in_flight_only_if_the_next_has_registers_beside_it(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    q, k, v, out = np.ones((4, 1, 256, 64), np.float16)
    kernel = attention.attention(q, k, v, out, (128, 128), num_warps=4)
    assert (out == 1).all()
    assert "serialised wgmma" not in [each["kind"] for each in kernel.metadata.backend["remarks"]]
