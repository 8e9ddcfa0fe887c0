"""nvcc's kernels for clusters, and what the driver asks of their launches."""

import numpy as np
import pytest
from cuda.bindings import driver

from sim.device import Reported, call, configuration, launch, loaded
from sim.peers import with_nvcc

Attribute = driver.CUfunction_attribute


@pytest.fixture
def module():
    with loaded(with_nvcc("clusters.cu", "sm_100"), "sm_100", races=True) as module:
        yield module


def test_special_registers_and_the_kernels_own_cluster(module):
    out = np.zeros((6, 4, 8), np.uint32)
    launch(module, "whereabouts", (4, 6), 1, out)
    for y, x in np.ndindex(6, 4):
        rank = y % 2 * 2 + x % 2
        assert out[y, x].tolist() == [x // 2, y // 2, x % 2, y % 2, rank, (rank + 1) % 4, 3, 4]


def test_atomics_through_generic_addresses(module, rng):
    x, counts = rng.integers(0, 256, 24 * 32, np.int32), np.zeros(256, np.int32)
    launch(module, "histogram", 24, 32, x, counts, cluster=8)
    np.testing.assert_array_equal(counts, np.bincount(x, minlength=256))


def test_asynchronous_stores_and_reductions(module, rng):
    x, out = rng.integers(-99, 99, (2, 3, 32), np.int32), np.zeros((3, 2, 3, 32), np.int32)
    launch(module, "pass_on", 6, 32, x, out, cluster=3)
    given = np.roll(x, 1, 1)
    np.testing.assert_array_equal(out, [given, np.maximum(given, x), given + x])


def test_accesses_of_256_bits(module, rng):
    x, out = rng.integers(-99, 99, (2, 32, 8)).astype(np.float32)
    launch(module, "wide", 1, 32, x, out)
    np.testing.assert_array_equal(out, x * x + x + [1, 2] * 4)
    assert "ld.global.v8" in with_nvcc("clusters.cu", "sm_100") or "ld.global.v4.b64" in with_nvcc(
        "clusters.cu", "sm_100"
    )


@pytest.mark.parametrize(
    ("name", "grid", "cluster", "message"),
    [
        ("whereabouts", (4, 3), None, "axis 1 of the grid is 3"),
        ("whereabouts", (4, 2), 4, "INVALID_CLUSTER_SIZE.*needs 2 x 2 x 1"),
        ("histogram", 16, 16, "INVALID_CLUSTER_SIZE.*the limit is 8"),
    ],
)
def test_clusters_that_do_not_fit(module, name, grid, cluster, message):
    with pytest.raises(Reported, match=message):
        launch(module, name, grid, 32, *np.zeros((2, 512), np.int32), cluster=cluster)


def test_occupancy(module):
    function = call(driver.cuModuleGetFunction, module, b"histogram")
    call(
        driver.cuFuncSetAttribute,
        function,
        Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        200 << 10,
    )

    def active(size):
        return call(driver.cuOccupancyMaxActiveClusters, function, configuration(16, 32, 200 << 10, size))

    assert (active(2), active(8)) == (74, 18)
    assert call(driver.cuOccupancyMaxPotentialClusterSize, function, configuration(16, 32)) == 8
    call(
        driver.cuFuncSetAttribute, function, Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
    )
    assert call(driver.cuOccupancyMaxPotentialClusterSize, function, configuration(16, 32)) == 16
    assert active(16) == 9
