"""What a GPU runs first: each family of instructions, each launcher, and each part of the host API."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_header_directory

import tegula
import tegula.language as tl
from bench.gpu_check.shards import FAMILIES, families_of
from examples import attention, descriptor_matmul, matmul, softmax
from kernel_tools.launching import python_calls
from tegula import cuda, sim

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("gpu")]


@pytest.fixture
def copying(gpu, monkeypatch):
    """Host arrays go to the GPU and back."""
    monkeypatch.setattr(tegula.settings, "target", "cuda")


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float16)


def reductions(rng):
    x, out = rng.standard_normal((2, 3, 1001), np.float32)
    softmax.softmax(x, out)
    np.testing.assert_allclose(out, softmax.reference(x), rtol=1e-5)


def products(rng, multiply=matmul.matmul, warps=4):
    a, b, out = whole_numbers(rng, 144, 208), whole_numbers(rng, 208, 80), whole_numbers(rng, 144, 80)
    multiply(a, b, out, (64, 64, 32), num_warps=warps)
    np.testing.assert_array_equal(out, matmul.reference(a, b))


def products_of_single_warps(rng):
    products(rng, warps=2)


def products_over_descriptors(rng):
    products(rng, descriptor_matmul.descriptor_matmul)


def chained_products(rng):
    q, k, v, out = (rng.standard_normal((2, 144, 64)).astype(np.float16) for _ in range(4))
    attention.attention(q, k, v, out)
    np.testing.assert_allclose(out, attention.reference(q, k, v), atol=4e-3)


@tegula.jit
def tally_kernel(x, sines, count):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(x + at)
    tl.store(sines + at, tl.extra.libdevice.sin(values))
    tl.atomic_add(count, tl.sum((values > 0).to(tl.int32)))


def atomics_and_libdevice(rng):
    """The sine of a huge angle takes local memory."""
    x, sines, count = (
        1e9 * rng.standard_normal(512, np.float32),
        np.zeros(512, np.float32),
        np.zeros(1, np.int32),
    )
    tally_kernel[(4,)](x, sines, count)
    np.testing.assert_allclose(sines, np.sin(x.astype(np.float64)), atol=1e-6)
    assert count[0] == (x > 0).sum()


@tegula.jit
def double_own_kernel(x):
    view = tl.make_tensor_descriptor(x + tl.program_id(0) * 640, [20, 32], [32, 1], [32, 32])
    view.store([0, 0], 2 * view.load([0, 0]))


def descriptors_that_the_kernel_builds(rng):
    x = whole_numbers(rng, 3, 20, 32)
    expected = 2 * x
    double_own_kernel[(3,)](x)
    np.testing.assert_array_equal(x, expected)


CHECKS = [
    reductions,
    products,
    products_of_single_warps,
    products_over_descriptors,
    chained_products,
    atomics_and_libdevice,
    descriptors_that_the_kernel_builds,
]


@pytest.mark.parametrize("check", CHECKS)
def test_instructions(copying, rng, check):
    check(rng)


@pytest.mark.simulator
def test_these_kernels_touch_every_family_that_the_simulator_counts(copying, rng):
    with sim.recording() as launches:
        for check in CHECKS:
            check(rng)
    source = (Path(__file__).parents[3] / "lib/Sim/Ptx/Counters.cpp").read_text()
    counted = re.findall(r'"(\w+)"', re.search(r"kClassNames\[\] = \{(.*?)\}", source, re.DOTALL)[1])
    assert set(+sim.Profile(launches).total.instructions) == set(families_of("sm_90"))
    assert set(FAMILIES) == set(counted)


class Product:
    """A matmul on device arrays. From sm_90 on, its launcher must encode three tensor maps."""

    def __init__(self, rng):
        self._a, self._b = whole_numbers(rng, 144, 208), whole_numbers(rng, 208, 80)
        self.arrays = [cuda.to_device(each) for each in (self._a, self._b, whole_numbers(rng, 144, 80))]
        self.kernel, self.grid = descriptor_matmul.descriptor_matmul_kernel, (3, 2, 1)
        self.arguments = *self.arrays, 144, 80, 208, 64, 64, 32

    def check(self):
        np.testing.assert_array_equal(self.arrays[2].copy_to_host(), matmul.reference(self._a, self._b))


@pytest.mark.parametrize(
    "launcher", [pytest.param(name, marks=pytest.mark.launcher(name)) for name in ("Python", "native")]
)
def test_a_warm_launch(rng, monkeypatch, launcher):
    monkeypatch.setattr(tegula.settings, "python_dispatch", launcher == "Python")
    for product in (Product(rng), Product(rng)):
        with python_calls() as names:
            product.kernel[product.grid](*product.arguments)
        product.check()
    assert ("plan" in names) == (launcher == "Python")


@pytest.mark.launcher("bundle")
def test_a_launch_from_a_bundle(gpu, rng, tmp_path):
    product = Product(rng)
    tegula.export(tmp_path / "product.tegula", product.kernel.plan(*product.arguments), [f"cuda:{gpu}"])
    tegula.load(tmp_path / "product.tegula")["descriptor_matmul_kernel"][product.grid](*product.arguments)
    product.check()


CALLER = """
#include "ops.h"
int multiply(CUdeviceptr a, CUdeviceptr b, CUdeviceptr c) {
  ops_descriptor_matmul_kernel_cuda_t kernel;
  CUresult status = ops_descriptor_matmul_kernel_cuda_load(&kernel);
  if (status) return status;
  status = ops_descriptor_matmul_kernel_cuda(&kernel, 0, 3, 2, 1, a, b, c, 144, 80, 208, NULL);
  if (!status) status = cuCtxSynchronize();
  ops_descriptor_matmul_kernel_cuda_unload(&kernel);
  return status;
}
"""


@pytest.mark.launcher("C header")
def test_a_launch_from_a_c_header(gpu, rng, tmp_path):
    product = Product(rng)
    tegula.export(tmp_path / "ops.h", product.kernel.plan(*product.arguments), [f"cuda:{gpu}"])
    (tmp_path / "caller.c").write_text(CALLER)
    headers = find_nvidia_header_directory("cudart")
    command = ["cc", "-shared", "-fPIC", "-isystem", headers, "caller.c", "-o", "caller.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # The driver that this process already has.
    with cuda.current_context():
        addresses = [ctypes.c_uint64(each.address) for each in product.arrays]
        assert ctypes.CDLL(str(tmp_path / "caller.so")).multiply(*addresses) == 0
    product.check()


VALUES = np.arange(60, dtype=np.int32).reshape(6, 10)


def test_streams_events_and_callbacks():
    first, second, done = cuda.stream(non_blocking=True), cuda.stream(non_blocking=True), cuda.event()
    source, result, seen = cuda.pinned_array_like(VALUES), cuda.pinned_array_like(VALUES), []
    source[...] = VALUES
    resident = cuda.to_device(source, first)
    done.record(first)
    done.wait(second)
    resident.copy_to_host(result, second)
    second.add_callback(lambda _, status, arg: seen.append((status, np.array_equal(result, arg))), source)
    second.synchronize()
    assert seen == [(0, True)]


def test_mapped_and_managed_memory():
    resident, registered = cuda.to_device(VALUES.T.copy()), np.zeros_like(VALUES)
    arrays = [cuda.mapped_array_like(VALUES), cuda.managed_array_like(VALUES)]
    with cuda.mapped(registered) as view:
        for destination in (*map(cuda.as_cuda_array, arrays), view):
            destination.copy_to_device(resident.T)
    np.testing.assert_array_equal([*arrays, registered], [VALUES] * 3)


def test_a_graph_replays_a_launch(rng):
    product = Product(rng)
    with cuda.capture() as graph:
        product.kernel[product.grid](*product.arguments)
    graph.launch()
    product.check()


@tegula.jit
def store_through_kernel(address):
    tl.store(address.to(tl.int64).to(tl.pointer_type(tl.int32)), 1)


def test_a_wild_store_is_a_fault(copying):
    """On a GPU this poisons the context, so it also shows that the run goes on in another process."""
    with pytest.raises(tegula.KernelFault):
        store_through_kernel[(1,)](16)
        cuda.synchronize()
