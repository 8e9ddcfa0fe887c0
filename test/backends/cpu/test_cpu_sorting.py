"""Sorting networks and selection by threshold, against NumPy."""

import numpy as np
import pytest

import tegula
import tegula.language as tl


def hard_rows(rng, size, dtype):
    """Random, sorted, full of ties, with the best keys in a few groups, and at the type's ends."""
    at = np.arange(size)
    noise = rng.integers(-(2**20), 2**20, size)
    limits = np.iinfo(dtype) if np.issubdtype(dtype, np.integer) else None
    ends = [limits.min, limits.max, 0] if limits else [np.nan, np.inf, -np.inf, 1.5]
    rows = [noise, at, -at, noise % 3, 0 * at, np.where(at % 64 < 3, at, -at), np.where(at % 64 < 3, -at, at)]
    return np.stack([*(row.astype(dtype) for row in rows), rng.choice(np.array(ends, dtype), size)])


@tegula.jit
def order(x, out, SIZE: tl.constexpr, K: tl.constexpr, DESCENDING: tl.constexpr):
    rows = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    keys = tl.load(x + rows * SIZE + tl.arange(0, SIZE))
    best = tl.sort(keys, 1, DESCENDING) if K == SIZE else tl.topk(keys, K, 1, DESCENDING)
    tl.store(out + rows * K + tl.arange(0, K), best)


@pytest.mark.parametrize(
    ("dtype", "size", "k", "descending"),
    [
        (np.float32, 1, 1, False),
        (np.int64, 2, 2, True),
        (np.uint32, 13, 13, True),
        (np.float32, 32, 32, False),
        (np.float64, 100, 100, True),
        (np.int32, 4096, 4096, False),
        (np.float32, 8, 2, True),
        (np.int32, 70, 1, False),
        (np.float32, 5001, 32, True),
        (np.uint64, 2048, 5, True),
        (np.float64, 3000, 50, False),
    ],
)
def test_sort_and_topk(level, rng, dtype, size, k, descending):
    x = hard_rows(rng, size, dtype)
    out = np.zeros((len(x), k), dtype)
    order[(len(x) // 2,)](x, out, size, k, descending)
    np.testing.assert_array_equal(out, np.sort(x)[:, :: -1 if descending else 1][:, :k])


@pytest.mark.parametrize("size", [4, 512])
def test_a_merge_makes_the_exchanges_that_define_it(level, rng, size):
    @tegula.jit
    def kernel(x, SIZE: tl.constexpr):
        tl.store(x + tl.arange(0, SIZE), tl.bitonic_merge(tl.load(x + tl.arange(0, SIZE))))

    expected = rng.integers(-99, 99, size, np.int32)
    kernel[(1,)](x := expected.copy(), size)
    for distance in size >> np.arange(1, size.bit_length()):
        expected = np.sort(expected.reshape(-1, 2, distance), 1).ravel()
    np.testing.assert_array_equal(x, expected)
