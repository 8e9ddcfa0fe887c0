"""Producer and consumer warps, with every check of the simulator on, against exact references."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples import attention, descriptor_attention, matmul, persistent_matmul
from tegula.compiler import ASTSource


@pytest.fixture(params=["sm_90", "sm_100", "sm_120"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    return request.param


def small(rng, *shape, dtype=np.float16):
    return rng.integers(-2, 3, shape).astype(dtype)


def roles(kernel):
    return kernel.asm["tilegpu"].count("tilegpu.partition")


def remarks(kernel):
    return {each["kind"]: each["reason"] for each in kernel.metadata.backend["remarks"]}


@pytest.mark.parametrize(("block", "stages"), [((128, 128, 32), 3), ((64, 32, 64), 1), ((128, 256, 32), 2)])
def test_a_persistent_matmul(arch, rng, block, stages):
    a, b, out = small(rng, 300, 168), small(rng, 264, 168), np.zeros((300, 264), np.float16)
    if arch == "sm_120":
        block = block[0], min(block[1], 128), block[2]
    kernel = persistent_matmul.matmul(a, b, out, 2, block, num_stages=stages)
    np.testing.assert_array_equal(out, persistent_matmul.reference(a, b))
    assert roles(kernel) == 2 + (arch == "sm_100") and remarks(kernel) == {}


@pytest.mark.parametrize("depth", [0, 16, 208])
def test_pointer_loads_for_any_number_of_steps(arch, rng, depth):
    a, b = small(rng, 144, 208)[:, :depth], small(rng, 208, 80)[:depth]
    out = np.full((144, 80), np.nan, np.float32)
    kernel = matmul.matmul(a, b, out, (128, 64, 32), specialize_warps=True)
    np.testing.assert_array_equal(out, matmul.reference(a, b))
    assert roles(kernel) >= 2


def test_rings_that_would_not_fit_have_a_slot_fewer(arch, rng):
    a, b, out = small(rng, 64, 384), small(rng, 384, 128), np.zeros((64, 128), np.float32)
    kernel = matmul.matmul(a, b, out, (64, 128, 128), specialize_warps=True)
    np.testing.assert_array_equal(out, matmul.reference(a, b))
    assert kernel.metadata.shared // (48 << 10) == (2 if arch == "sm_120" else 3)


def test_tensor_maps_that_are_built_again_for_each_group(arch, rng):
    ends = np.array([70, 70, 75, 270], np.int32)
    a, b, out = small(rng, 270, 96), small(rng, 4, 80, 96), np.zeros((270, 80), np.float16)
    kernel = persistent_matmul.grouped_matmul(a, b, out, ends, 3, (64, 64, 32))
    np.testing.assert_array_equal(out, persistent_matmul.grouped_reference(a, b, ends))
    assert roles(kernel) >= 2


@pytest.mark.parametrize(("block", "stages"), [((128, 64), 2), ((64, 32), 1)])
def test_attention(arch, rng, block, stages):
    q, k, v = (rng.standard_normal((1, 304, 32)).astype(np.float16) for _ in range(3))
    kernel = attention.attention(
        q, k, v, out := np.zeros_like(q), block, specialize_warps=True, num_stages=stages
    )
    np.testing.assert_allclose(out, attention.reference(q, k, v), atol=2e-3)
    assert ("take_turn" in kernel.asm["tilegpu"]) == (arch == "sm_90" and block[0] == 128)
    assert not {"serialised wgmma", "spill"} & remarks(kernel).keys()


@pytest.mark.parametrize("specialize", [False, True])
def test_attention_and_its_gradients_through_descriptors(arch, rng, specialize):
    q, k, v, dout = (rng.standard_normal((2, 256, 32)).astype(np.float16) for _ in range(4))
    (out, dk, dv), dq = np.zeros((3, *q.shape), q.dtype), np.zeros(q.shape, np.float32)
    lse = np.zeros((2, 256), np.float32)
    forward = descriptor_attention.attention(q, k, v, out, lse, (128, 64), specialize)
    along = (out.astype(np.float32) * dout).sum(-1)
    backward = descriptor_attention.backward(q, k, v, dout, lse, along, dq, dk, dv, (128, 64), specialize)
    for found, expected in zip((out, dq, dk, dv), descriptor_attention.reference(q, k, v, dout), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-3)
    assert bool(roles(forward)) == bool(roles(backward)) == specialize


@tegula.jit
def powers(x, weights, rounds, N: tl.constexpr):
    """Each round loads what the last one stored."""
    rows, ks = tl.arange(0, N), tl.arange(0, 32)
    for round in tl.range(rounds, warp_specialize=True):
        acc = tl.zeros((N, N), tl.float32)
        for k in range(0, N, 32):
            a = tl.load(x + round * N * N + rows[:, None] * N + k + ks[None, :])
            acc = tl.dot(a, tl.load(weights + (k + ks[:, None]) * N + rows[None, :]), acc)
        tl.store(x + (round + 1) * N * N + rows[:, None] * N + rows[None, :], acc)


def test_the_producer_waits_for_stores_that_it_may_load(arch, rng):
    x, shuffle = small(rng, 4, 64, 64), np.eye(64, dtype=np.float16)[rng.permutation(64)]
    kernel = powers[(1,)](x, shuffle, 3, 64)
    np.testing.assert_array_equal(x[3], x[0] @ shuffle @ shuffle @ shuffle)
    assert roles(kernel) >= 2 and "stalled producer" in remarks(kernel)


@tegula.jit
def sum_pages(pages, table, skipped, out, count, ROWS: tl.constexpr):
    at, total, done = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64), tl.zeros((ROWS, 64), tl.float32), 0
    while tl.load(skipped + done) >= 0:
        for i in tl.range(count, warp_specialize=True):
            page = tl.load(table + i)
            if page != tl.load(skipped + done):
                total += tl.load(pages + page * ROWS * 64 + at, at < 80, other=1.0)
        done += 1
    tl.store(out + at, total)


@pytest.mark.parametrize("rows", [2, 32])
def test_branches_tables_and_a_while_loop(arch, rng, rows):
    pages, table = small(rng, 5, rows * 64, dtype=np.float32), np.array([4, 1, 1, 0, 3, 2, 4], np.int32)
    skipped, out = np.array([1, 4, 9, -1], np.int32), np.zeros(rows * 64, np.float32)
    kernel = sum_pages[(1,)](pages, table, skipped, out, len(table), rows)
    pages[:, 80:] = 1
    np.testing.assert_array_equal(out, sum(pages[table[table != each]].sum(0) for each in skipped[:-1]))
    assert roles(kernel) == 2


@tegula.jit
def claim_rows(x, counter, out, n, ASSERTS: tl.constexpr):
    at = tl.arange(0, 512)
    for _ in tl.range(n, warp_specialize=True):
        row = tl.atomic_add(counter, 1, sem="relaxed") if not ASSERTS else n
        if ASSERTS:
            tl.device_assert(row < 100)
        tl.store(out + row * 512 + at, tl.load(x + row * 512 + at))


@pytest.mark.parametrize(
    ("chip", "asserts", "reason"),
    [
        ("sm_80", False, "cannot hand buffers"),
        ("sm_90", True, "asserts"),
        ("sm_90", False, "only the consumer"),
    ],
)
def test_a_remark_says_why_a_loop_is_not_specialised(chip, asserts, reason):
    signature = {"x": "*fp32", "counter": "*i32", "out": "*fp32", "n": "i32"}
    source = ASTSource(claim_rows, signature, {"ASSERTS": asserts})
    kernel = tegula.compile(source, f"cuda:{chip}", {"assertions": True})
    assert not roles(kernel) and "unspecialised loop" in remarks(kernel)
    assert reason in " ".join(remarks(kernel).values())


def test_a_search_space_may_ask_for_it(arch, rng):
    """On the simulator, the first config that compiles is chosen."""
    tuned = tegula.autotune(tegula.SearchSpace({"specialize_warps": [True, False]}), [])(matmul.matmul_kernel)
    a, b, out = small(rng, 64, 96), small(rng, 96, 32), np.zeros((64, 32), np.float32)
    assert roles(tuned[(1,)](a, b, out, 64, 32, 96, 96, 1, 32, 1, 32, 1, 64, 32, 32, 8))
    np.testing.assert_array_equal(out, matmul.reference(a, b))
