"""Programs that are split over the blocks of a cluster, with every check of the simulator on."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples import descriptor_attention, matmul, persistent_matmul, scaled_matmul
from tegula import sim


@pytest.fixture(params=["sm_90", "sm_100"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    return request.param


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")


def small(rng, *shape, dtype=np.float16):
    return rng.integers(-2, 3, shape).astype(dtype)


def blocks_of(kernel):
    return kernel.metadata.gpu.cluster[0]


def remarks(kernel):
    return {each["kind"]: each["reason"] for each in kernel.metadata.backend["remarks"]}


def meetings(kernel):
    """By the hardware's barrier, or by an arrival and a wait on an mbarrier."""
    return kernel.asm["tilegpu"].count("{cluster = ") + kernel.asm["tilegpu"].count("orders_cluster") // 2


@tegula.jit
def positions(out, N: tl.constexpr):
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(
        0
    )
    at = tl.max_contiguous(tl.multiple_of(program * N + tl.arange(0, N), N), N)
    tl.store(out + at, tl.load(out + at) + at)


@pytest.mark.parametrize(
    ("asked", "size", "blocks"), [(2, 512, 2), (8, 16, 8), (3, 48, 2), (16, 512, 8), (4, 6, 1)]
)
def test_a_program_stays_one_program(target, asked, size, blocks):
    out = np.ones(12 * size, np.int32)
    kernel = positions[3, 2, 2](out, size, num_ctas=asked)
    np.testing.assert_array_equal(out, 1 + np.arange(out.size))
    if kernel.metadata.target.is_gpu:
        blocks = blocks if kernel.metadata.target.capability >= 90 else 1
        assert blocks_of(kernel) == blocks and not meetings(kernel)
        assert ("unsplit program" in remarks(kernel)) == (blocks == 1)
        assert ("smaller cluster" in remarks(kernel)) == (1 < blocks < asked)


@tegula.jit
def compose(a, b, c, d):
    """Of the maps `a x + b` and then `c x + d`, which is not commutative."""
    return a * c, b * c + d


@tegula.jit
def along_the_split(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    values = tl.load(x + at)
    tl.store(out + at, values - tl.max(values))
    tl.store(out + N + at, tl.associative_scan((values % 2 * 2 - 1, values), 0, compose)[1])
    tl.store(out + 2 * N + at, tl.associative_scan((values % 2 * 2 - 1, values), 0, compose, reverse=True)[1])
    tl.store(out + 3 * N + at, tl.flip(tl.cumsum(values), 0))
    tl.store(out + 4 * N, tl.argmin(values, 0))


@pytest.mark.parametrize(("blocks", "size"), [(2, 512), (4, 384), (8, 256)])
def test_reductions_scans_and_conversions_across_blocks(hopper, rng, blocks, size):
    x, out = rng.integers(0, 1000, size, np.int32), np.zeros(4 * size + 1, np.int32)
    kernel = along_the_split[(1,)](x, out, size, num_ctas=blocks)

    def composed(values):
        total = 0
        return [total := total * (value % 2 * 2 - 1) + value for value in values]

    expected = x - x.max(), composed(x), composed(x[::-1])[::-1], x.cumsum()[::-1], [x.argmin()]
    np.testing.assert_array_equal(out, np.concatenate(expected))
    assert blocks_of(kernel) == blocks and "ld.shared::cluster" in kernel.asm["ptx"]


@tegula.jit
def softmax(x, rows: tl.constexpr, N: tl.constexpr):
    for row in range(rows):
        values = tl.load(x + row * N + tl.arange(0, N))
        weights = tl.exp(values - tl.max(values))
        tl.store(x + row * N + tl.arange(0, N), weights / tl.sum(weights))


@pytest.mark.parametrize(("rows", "expected_meetings"), [(1, 3), (3, 4)])
def test_totals_that_pass_once_keep_their_memory(hopper, rng, rows, expected_meetings):
    x = rng.standard_normal((rows, 4096), np.float32)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert meetings(softmax[(1,)](x, rows, 4096, num_ctas=4)) == expected_meetings
    np.testing.assert_allclose(x, expected, rtol=1e-5)


@tegula.jit
def take_tickets(counter, out, N: tl.constexpr):
    ticket = tl.atomic_add(counter, 1)
    tl.store(out + ticket * N + tl.arange(0, N), ticket)
    tl.atomic_add(counter + 1 + tl.arange(0, 3), 1, sem="relaxed")
    tl.device_print("ticket", ticket)


def test_effects_of_whole_values_happen_once(hopper, capfd):
    counter, out = np.zeros(4, np.int32), np.full((3, 64), -1, np.int32)
    assert blocks_of(take_tickets[(3,)](counter, out, 64, num_ctas=4)) == 4
    assert counter.tolist() == [3] * 4 and (out == np.arange(3)[:, None]).all()
    assert sorted(line.split()[1] for line in capfd.readouterr().out.splitlines()) == ["(0,", "(1,", "(2,"]


@tegula.jit
def rotate(x, rounds, N: tl.constexpr):
    at = tl.arange(0, N)
    for _ in range(rounds):
        tl.store(x + at, tl.load(x + (at + 37) % N) + tl.load(x))


@tegula.jit
def add_under_a_lock(lock, total, N: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + tl.arange(0, N), tl.load(total + tl.arange(0, N)) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_memory_keeps_the_programs_order(hopper):
    x, expected = np.arange(128, dtype=np.int32), np.arange(128)
    assert blocks_of(rotate[(1,)](x, 3, 128, num_ctas=2)) == 2
    for _ in range(3):
        expected = np.roll(expected, -37) + expected[0]
    np.testing.assert_array_equal(x, expected)
    total = np.zeros(256, np.int32)
    assert blocks_of(add_under_a_lock[(5,)](np.zeros(1, np.int32), total, 256, num_ctas=2)) == 2
    assert (total == 10).all()


@pytest.mark.parametrize(
    ("options", "reason"), [({"debug": True}, "asserts"), ({"launch_cooperative_grid": True}, "cooperative")]
)
def test_what_cannot_be_split_runs_as_one_block(hopper, options, reason):
    kernel = positions[(1,)](out := np.zeros(64, np.int32), 64, num_ctas=2, **options)
    assert out.tolist() == list(range(64))
    assert blocks_of(kernel) == 1 and reason in remarks(kernel)["unsplit program"]


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(("blocks", "block"), [(2, (256, 64, 32)), (2, (64, 128, 32)), (4, (256, 32, 64))])
def test_a_persistent_matmul(arch, rng, specialize, blocks, block):
    a, b, out = small(rng, 300, 168), small(rng, 136, 168), np.zeros((300, 136), np.float16)
    kernel = persistent_matmul.matmul(a, b, out, 2, block, specialize, num_ctas=blocks)
    np.testing.assert_array_equal(out, persistent_matmul.reference(a, b))
    is_paired, ptx = arch == "sm_100" and block[0] == 128 * blocks, kernel.asm["ptx"]
    assert blocks_of(kernel) == blocks and ("mma.cta_group::2" in ptx) == is_paired
    assert ("bytes.multicast" in ptx) != is_paired
    assert not specialize or meetings(kernel) == 1 + 2 * is_paired  # At the start, and for tensor memory.


@tegula.jit
def by_descriptors(a, b, c, M, N, K, ROWS: tl.constexpr):
    a = tl.make_tensor_descriptor(a, [M, K], [K, 1], [ROWS, 32])
    b = tl.make_tensor_descriptor(b, [K, N], [N, 1], [32, 128])
    row, acc = tl.program_id(0) * ROWS, tl.zeros((ROWS, 128), tl.float32)
    for k in range(0, K, 32):
        acc = tl.dot(a.load([row, k]), b.load([k, 0]), acc)
    tl.store(c + (row + tl.arange(0, ROWS)[:, None]) * N + tl.arange(0, 128), acc.to(tl.float16))


@tegula.jit
def by_block_pointers(a, b, c, M, N, K, ROWS: tl.constexpr):
    row, acc = tl.program_id(0) * ROWS, tl.zeros((ROWS, 128), tl.float32)
    a = tl.make_block_ptr(a, [M, K], [K, 1], [row, 0], [ROWS, 32], [1, 0])
    b = tl.make_block_ptr(b, [K, N], [N, 1], [0, 0], [32, 128], [1, 0])
    for _ in range(0, K, 32):
        acc = tl.dot(tl.load(a, boundary_check=[0, 1]), tl.load(b, boundary_check=[0, 1]), acc)
        a, b = tl.advance(a, [0, 32]), tl.advance(b, [32, 0])
    tl.store(c + (row + tl.arange(0, ROWS)[:, None]) * N + tl.arange(0, 128), acc.to(tl.float16))


@pytest.mark.simulator
@pytest.mark.parametrize(("kernel", "specialize"), [(by_descriptors, False), (by_block_pointers, True)])
def test_two_blocks_read_a_shared_operand_once(arch, rng, kernel, specialize):
    a, b = small(rng, 256, 160), small(rng, 160, 128)

    def sectors_read(blocks):
        out = np.zeros((256, 128), np.float16)
        with sim.recording() as launches:
            kernel[(2 // blocks,)](
                a, b, out, 256, 128, 160, 128 * blocks, num_ctas=blocks, specialize_warps=specialize
            )
        np.testing.assert_array_equal(out, matmul.reference(a, b))
        lines = sim.Profile(launches).kernels[kernel.__name__].lines.values()
        return sum(counts.global_sectors for counts in lines if not counts.instructions.get("global_store"))

    assert (a.nbytes + b.nbytes) // 32 == sectors_read(2) <= 0.76 * sectors_read(1)


def test_a_barrier_between_two_copies_stays_one_instruction(hopper, rng):
    """Only the first warp starts each copy, so LLVM would like to give it a barrier of its own."""
    a, b = (scaled_matmul.quantise(small(rng, 256, 512, dtype=np.float32), "nvfp4") for _ in range(2))
    out = np.zeros((256, 256), np.float16)
    scaled_matmul.matmul(a, b, out, 1, (256, 256, 128), specialize=False, num_ctas=2, num_warps=8)
    np.testing.assert_allclose(out, scaled_matmul.reference(a, b), rtol=2e-3, atol=1e-2)


def test_pointer_loads(arch, rng):
    a, b, out = small(rng, 144, 80), small(rng, 80, 80), np.zeros((144, 80), np.float32)
    kernel = matmul.matmul(a, b, out, (128, 64, 32), num_ctas=2, specialize_warps=arch == "sm_90")
    np.testing.assert_array_equal(out, matmul.reference(a, b))
    assert blocks_of(kernel) == 2 and "ld.shared::cluster" not in kernel.asm["ptx"]


def test_each_block_builds_its_own_tensor_maps(arch, rng):
    ends = np.array([70, 70, 75, 370], np.int32)
    a, b, out = small(rng, 370, 96), small(rng, 4, 80, 96), np.zeros((370, 80), np.float16)
    kernel = persistent_matmul.grouped_matmul(a, b, out, ends, 2, (256, 64, 32), num_ctas=2)
    np.testing.assert_array_equal(out, persistent_matmul.grouped_reference(a, b, ends))
    assert blocks_of(kernel) == 2


@pytest.mark.parametrize("specialize", [False, True])
def test_attention_and_its_gradients(arch, rng, specialize):
    q, k, v, dout = (rng.standard_normal((1, 512, 64)).astype(np.float16) for _ in range(4))
    (out, dk, dv), dq = np.zeros((3, *q.shape), q.dtype), np.zeros(q.shape, np.float32)
    lse, options = np.zeros((1, 512), np.float32), {"specialize": specialize, "num_ctas": 2, "num_stages": 2}
    forward = descriptor_attention.attention(q, k, v, out, lse, (256, 64), **options)
    along = (out.astype(np.float32) * dout).sum(-1)
    backward = descriptor_attention.backward(q, k, v, dout, lse, along, dq, dk, dv, (128, 64), **options)
    for found, expected in zip((out, dq, dk, dv), descriptor_attention.reference(q, k, v, dout), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-3)
    assert blocks_of(forward) == blocks_of(backward) == 2 and "ld.shared::cluster" not in forward.asm["ptx"]
    assert ("mma.cta_group::2" in forward.asm["ptx"]) == (arch == "sm_100")


@tegula.jit
def powers(x, weights, rounds):
    """Each round loads the transpose of what the last one stored, so from both blocks."""
    for round in range(rounds):
        acc = tl.zeros((256, 256), tl.float32)
        for k in range(0, 256, 32):
            acc = tl.dot(weights.load([0, k]), x.load([round * 256, k]).T, acc)
        for part in tl.static_range(8):
            x.store([(round + 1) * 256, part * 32], acc[:, part * 32 : part * 32 + 32].to(tl.float16))


@pytest.mark.parametrize("specialize", [False, True])
def test_a_block_loads_what_another_has_stored(arch, rng, specialize):
    x, weights = small(rng, 3, 256, 256), np.eye(256, dtype=np.float16)[rng.permutation(256)]
    views = (tegula.TensorDescriptor.from_tensor(each.reshape(-1, 256), (256, 32)) for each in (x, weights))
    kernel = powers[(1,)](*views, 2, num_ctas=2, num_warps=8, specialize_warps=specialize)
    np.testing.assert_array_equal(x[1:], weights.astype(np.float32) @ x[:2].mT)
    assert blocks_of(kernel) == 2 and ("tilegpu.partition" in kernel.asm["tilegpu"]) == specialize


def test_a_search_space_may_ask_for_it(hopper):
    """On the simulator, the first config that compiles is chosen."""
    tuned = tegula.autotune(tegula.SearchSpace({"num_ctas": [4, 1]}), [])(positions)
    assert blocks_of(tuned[(1,)](out := np.zeros(256, np.int32), 256)) == 4
    assert out.tolist() == list(range(256))
