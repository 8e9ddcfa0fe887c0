"""A fixed sample of the random kernels. `make test-gradients` runs a thousand."""

import pytest

from kernel_tools.random_gradients import check


@pytest.mark.parametrize("seed", [*range(6), 147])
def test_a_random_kernel(seed):
    check(seed)
