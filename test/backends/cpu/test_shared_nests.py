"""On the CPU, a store may wait for the next nest of its size."""

import numpy as np
import pytest

from kernel_tools import kernel_of

BODY = """
i = tl.program_id(0) * 40 + tl.arange(0, 40)
e = tl.exp(tl.load(x + i, i < n, 0.0))
tl.store(first + i, e, i < n)
total = tl.sum(e)
tl.store(second + i, e * 2, i < n - 9)
tl.store(x + i, e + total, i < n - 30)
"""


@pytest.mark.parametrize("shared", [False, True])
def test_stores_keep_their_masks_and_their_order(shared, rng):
    x = rng.standard_normal(120).astype(np.float32)
    e = np.exp(np.where(np.arange(120) < 100, x, 0))
    first = np.zeros_like(x)
    second, expected = first if shared else np.zeros_like(x), x.copy()
    expected[:70] = (e.reshape(3, 40) + e.reshape(3, 40).sum(1, keepdims=True)).ravel()[:70]
    kernel_of("x, first, second, n", BODY)[(3,)](x, first, second, 100)
    np.testing.assert_allclose(x, expected, 1e-5)
    np.testing.assert_allclose(second[:91], 2 * e[:91], 1e-5)
    np.testing.assert_allclose(first[91:], np.r_[e[91:100], np.zeros(20)], 1e-5)
    assert shared or not second[91:].any()
