"""Scattered atomics, which a thread merges before it makes them, against NumPy."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced

UPDATES = {"add": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor, "and": np.bitwise_and}


@pytest.fixture(autouse=True)
def _several_threads(monkeypatch):
    monkeypatch.setattr(tegula.settings, "num_threads", 4)


@tegula.jit
def scatter(x, index, out, counts, n, UPDATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    targets = tl.load(index + at, at < n, -1)
    UPDATE(out + targets, tl.load(x + at, at < n), targets >= 0)
    if counts is not None:
        tl.atomic_add(counts + targets, 1, targets >= 0)


def patterns(rng, n):
    """Few targets, many, a slow drift, and two that share a place in the table."""
    yield from (rng.integers(-1, bins, n) for bins in (3, 200, 5000, 30_000))
    yield np.arange(n) // 5
    yield np.where(np.arange(n) % 97 == 50, 8192, 0)


@pytest.mark.parametrize(
    ("kind", "dtype", "block", "with_counts"),
    [
        ("add", np.float32, 1000, False),
        ("add", np.float64, 50_000, True),
        ("add", np.int32, 256, False),
        ("add", np.int8, 100, True),
        ("max", np.float16, 256, False),
        ("min", np.uint32, 16, False),
        ("xor", np.int64, 50_000, False),
        ("and", np.int32, 256, True),
    ],
)
def test_no_update_is_lost(rng, kind, dtype, block, with_counts):
    n = 100_003
    for index in patterns(rng, n):
        x, expected = rng.integers(-9, 9, n).astype(dtype), rng.integers(-9, 9, index.max() + 1).astype(dtype)
        out, counts = fenced(expected), np.zeros(len(expected), np.int32) if with_counts else None
        scatter[(tegula.cdiv(n, block),)](x, index, out, counts, n, getattr(tl, f"atomic_{kind}"), block)
        UPDATES[kind].at(expected, index[index >= 0], x[index >= 0])
        np.testing.assert_array_equal(out, expected)
        if with_counts:
            np.testing.assert_array_equal(counts, np.bincount(index[index >= 0]))


@tegula.jit
def count_and_read(index, counts, view, out):
    tl.atomic_add(counts + tl.load(index + tl.arange(0, 64)), 1)
    tl.store(out + tl.arange(0, 4), tl.load(view + tl.arange(0, 4)))


def test_a_program_sees_its_own_updates(rng):
    index, (counts, out) = rng.integers(0, 4, 64), (np.zeros(4, np.int32) for _ in range(2))
    count_and_read[(1,)](index, counts, counts[:], out)
    np.testing.assert_array_equal(out, np.bincount(index))


def test_one_thread_gives_the_same_sums_in_every_launch(rng, monkeypatch):
    monkeypatch.setattr(tegula.settings, "num_threads", 1)
    x, index, outs = rng.standard_normal(1 << 20, np.float32), rng.integers(0, 9, 1 << 20), []
    for _ in range(4):
        outs.append(np.zeros(9, np.float32))
        scatter[(len(x) // 1000,)](x, index, outs[-1], None, len(x), tl.atomic_add, 1000)
    assert len({out.tobytes() for out in outs}) == 1
