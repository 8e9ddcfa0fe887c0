"""The same kernels through each launcher that follows a `GpuLaunch`."""

import ctypes
import json
import subprocess
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from cuda.pathfinder import find_nvidia_header_directory

import tegula
import tegula.language as tl
from kernel_tools.launching import python_calls
from kernel_tools.xla import call_handler, lower_for_cuda, workspace
from tegula import cuda, sim
from tegula.backends.launches import GpuLaunch
from tegula.compiler import ASTSource
from tegula.errors import CudaError
from tegula.frameworks.jax import InOut, kernel_call

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.simulator]

X = (np.arange(128 * 128) % 7).astype(np.float32).reshape(128, 128)
PROGRAMS = 3


def plain(x, out, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i) * n)


def mapped(x, out, n):
    """Two tensor maps, whose order matters."""
    at = tl.program_id(0) * 16
    first = tl.make_tensor_descriptor(x, [n, 128], [128, 1], [8, 16]).load([0, at])
    second = tl.make_tensor_descriptor(x, [2, 128], [256, 1], [8, 16]).load([0, at])
    tl.store(out + at + tl.arange(0, 16), tl.sum(first - second, 0))


def mapped_in_the_kernel(x, out, n):
    """Each program builds a map of its own in scratch memory, and the launcher passes one before that."""
    at = tl.program_id(0) * 16
    first = tl.make_tensor_descriptor(x + at, [n + tl.program_id(0), 16], [128, 1], [8, 16]).load([0, 0])
    second = tl.make_tensor_descriptor(x, [2, 128], [256, 1], [8, 16]).load([0, at])
    tl.store(out + at + tl.arange(0, 16), tl.sum(first - second, 0))


def checked(x, out, n):
    tl.device_assert(n > 0, "n is too small")
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i) * n)


def meeting(x, out, n):
    """Each program waits for all the others."""
    tl.atomic_add(out + 127, 1.0)
    while tl.atomic_add(out + 127, 0.0) < tl.num_programs(0):
        pass
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i) * n)


def large_tile(x, out, n):
    tile = tl.make_tensor_descriptor(x, [128, 128], [128, 1], [128, 128]).load([0, 0])
    if tl.program_id(0) == 0:
        tl.store(out + tl.arange(0, 128), tl.sum(tile, 0) * n)


class Case(NamedTuple):
    function: Callable[..., None]
    n: int
    expected: np.ndarray
    """The start of `out`."""
    needs: Callable[[GpuLaunch], Any]
    options: dict[str, Any] = {}  # noqa: RUF012
    fails_preconditions: bool = False


_GROWING = np.concatenate([X[: 3 + i, 16 * i : 16 * i + 16].sum(0) for i in range(PROGRAMS)])
_SECOND = X[0, :48] + X[2, :48]
CASES = {
    "plain": Case(plain, -3, -3 * X[0, :48], lambda launch: launch.threads == 64, {"num_warps": 2}),
    "tensor maps": Case(mapped, 5, X[:5, :48].sum(0) - _SECOND, lambda launch: len(launch.tensor_maps) == 2),
    "scratch": Case(
        mapped_in_the_kernel,
        3,
        _GROWING - _SECOND,
        lambda launch: launch.scratch_bytes and launch.tensor_maps,
    ),
    "fault record": Case(checked, 3, 3 * X[0, :48], lambda launch: launch.has_fault_record, {"debug": True}),
    "precondition": Case(mapped, -2, -_SECOND, lambda launch: launch.tensor_maps, fails_preconditions=True),
    "cooperative": Case(
        meeting, 3, 3 * X[0, :48], lambda launch: launch.cooperative, {"launch_cooperative_grid": True}
    ),
    "shared memory": Case(large_tile, 3, 3 * X.sum(0), lambda launch: launch.shared_bytes > 48 << 10),
    "cluster": Case(
        mapped_in_the_kernel,
        3,
        _GROWING - _SECOND,
        lambda launch: launch.cluster == (2, 1, 1) and launch.scratch_bytes == 256 and launch.dependent,
        {"num_ctas": 2, "launch_pdl": True},
    ),
}


def source_of(case):
    promises = [["tt.divisibility", 16], ["tile.noalias", 1], ["tile.large", 0]]
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32"}
    return ASTSource(tegula.jit(case.function), signature, attrs={"x": promises, "out": promises})


def compiled(case):
    return tegula.compile(source_of(case), "cuda:sm_90", case.options)


def through_python(case, x, out, tmp_path):
    with python_calls() as names:
        compiled(case)[(PROGRAMS,)](x, out, case.n)
    assert "enqueue" in names


def through_the_warm_path(case, x, out, tmp_path):
    def is_native(kernel):
        kernel[(PROGRAMS,)](x, cuda.to_device(np.zeros(128, np.float32)), 7)
        with python_calls() as names:
            kernel[(PROGRAMS,)](x, out, case.n)
        return "enqueue" not in names

    # Python reads fault records, and chooses the code for a launch that fails its preconditions.
    kernel = compiled(case)
    assert is_native(kernel) != (case.fails_preconditions or kernel.metadata.gpu.has_fault_record)
    if case.fails_preconditions:
        out.copy_to_device(np.ones(128, np.float32))
        assert is_native(kernel.unconditional)


def through_xla(case, x, out, tmp_path):
    def call(x, out):
        return kernel_call(tegula.jit(case.function), x, InOut(out), case.n, grid=(PROGRAMS,), **case.options)

    key, line = lower_for_cuda(call, *(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, out)))
    if error := call_handler(key, [x, out], [out, *workspace(line)]):
        raise CudaError(error, 0)


CALLER = """
#include "ops.h"
int run(unsigned programs, CUdeviceptr x, CUdeviceptr out, int n) {
  KERNEL_t kernel;
  CUresult status = KERNEL_load(&kernel);
  if (status) return status;
  status = KERNEL(&kernel, 0, programs, 1, 1, x, out, n, NULL);
  if (!status) status = cuCtxSynchronize();
  KERNEL_unload(&kernel);
  return status;
}
"""


def through_c(case, x, out, tmp_path):
    tegula.export(tmp_path / "ops.h", source_of(case), "cuda:sm_90", case.options)
    (tmp_path / "caller.c").write_text(CALLER.replace("KERNEL", f"ops_{case.function.__name__}_cuda"))
    flags = (
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "-isystem",
        find_nvidia_header_directory("cudart"),
    )
    subprocess.run(
        ["cc", "-std=c99", "-pedantic", *flags, "caller.c", "-o", "caller.so"], cwd=tmp_path, check=True
    )
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # The driver that this process already has.
    with cuda.current_context():
        addresses = (ctypes.c_uint64(each.address) for each in (x, out))
        if status := ctypes.CDLL(str(tmp_path / "caller.so")).run(PROGRAMS, *addresses, case.n):
            raise CudaError(CUresult(status).name, status)


def arrays(case):
    """What the kernel must store is not there yet."""
    out = np.zeros(128, np.float32)
    out[: len(case.expected)] = np.nan
    return cuda.to_device(X), cuda.to_device(out)


@pytest.mark.parametrize("path", [through_python, through_the_warm_path, through_xla, through_c])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_launcher_follows_the_description(case, path, tmp_path):
    kernel, (x, out) = compiled(case), arrays(case)
    chosen = kernel.code_for((PROGRAMS, 1, 1), [0, 0, case.n])
    described = chosen.metadata.gpu
    assert case.needs(described) and (chosen is not kernel) == case.fails_preconditions
    with sim.recording() as launches:
        path(case, x, out, tmp_path)
    np.testing.assert_array_equal(out.copy_to_host()[: len(case.expected)], case.expected)
    seen = launches[-1]
    assert (seen.grid, seen.block) == ((PROGRAMS * described.cluster[0], 1, 1), (described.threads, 1, 1))
    assert (seen.shared, seen.cooperative) == (described.shared_bytes, described.cooperative)
    assert (seen.cluster, seen.dependent) == (described.cluster, described.dependent)


@pytest.mark.parametrize("path", [through_python, through_the_warm_path, through_xla, through_c])
def test_every_launcher_reads_the_fault_record(path, tmp_path):
    case = CASES["fault record"]._replace(n=-1)
    with pytest.raises(tegula.TegulaError, match=r"n is too small|CUDA_ERROR_ASSERT"):
        path(case, *arrays(case), tmp_path)


def test_the_stored_description(tmp_path):
    """As docs/export.md describes it. A change here needs a new version of bundles and dumps."""
    compiled(CASES["tensor maps"]).dump(tmp_path)
    launch = json.loads((tmp_path / "mapped.json").read_text())["metadata"]["launch"]
    assert (
        " ".join(launch)
        == "threads shared_bytes tensor_maps scratch_bytes has_fault_record cooperative cluster dependent"
    )
    view = {"base": 0, "sizes": [{"parameter": 2}, 128], "strides": [128, 1]}
    assert launch["tensor_maps"][0] == view | {
        "box": [8, 16],
        "element": "f32",
        "swizzle": 64,
        "fill": "zero",
    }


def test_the_header_is_also_cpp(tmp_path):
    tegula.export(tmp_path / "ops.h", source_of(CASES["scratch"]), "cuda:sm_90")
    flags = "-Wall", "-Wextra", "-Werror", "-isystem", find_nvidia_header_directory("cudart")
    subprocess.run(["c++", "-fsyntax-only", *flags, "-x", "c++", "ops.h"], cwd=tmp_path, check=True)


def test_a_warm_launch_leaves_a_large_cooperative_grid_to_python():
    kernel, (x, out) = compiled(CASES["cooperative"]), arrays(CASES["cooperative"])
    kernel[(1,)](x, out, 3)
    with pytest.raises(tegula.OutOfResources, match="resident programs"):
        kernel[(kernel.max_cooperative_grid_blocks() + 1,)](x, out, 3)


def test_a_warm_launch_frees_its_scratch_and_heeds_a_new_allocator():
    kernel, (x, out), asked = compiled(CASES["scratch"]), arrays(CASES["scratch"]), []
    block, free = cuda.device_array(128 * PROGRAMS, np.uint8), []
    for _ in range(3):
        kernel[(PROGRAMS,)](x, out, 3)
        cuda.synchronize()
        free.append(cuda.current_context().get_memory_info().free)
    assert free[1] == free[2]
    tegula.set_allocator(
        lambda size, *_: asked.append(size) or SimpleNamespace(data_ptr=lambda: block.address)
    )
    try:
        for _ in range(2):
            kernel[(PROGRAMS,)](x, out, 3)
    finally:
        tegula.set_allocator(None)
    assert asked == [block.size] * 2


def test_a_late_stages_file_is_launched_with_its_own_options(tmp_path):
    compiled(CASES["plain"]).dump(tmp_path)
    ptx = tmp_path / "plain.ptx"
    ptx.write_text(ptx.read_text().replace(".reqntid 64", ".reqntid 128"))
    launch = tegula.compile(ptx, options={"num_warps": 4, "launch_cooperative_grid": True}).metadata.gpu
    assert (launch.threads, launch.cooperative) == (128, True)


def test_the_longest_grid_counts_every_block():
    kernel, (x, out) = compiled(CASES["cluster"]), arrays(CASES["cluster"])
    kernel[(1,)](x, out, 3)
    with pytest.raises(tegula.OutOfResources, match="programs along axis 0"):
        kernel[(1 << 30,)](x, out, 3)
