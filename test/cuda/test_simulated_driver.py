"""The driver API as other programs see it. NVIDIA's bindings and header supply every value and layout."""

import ctypes
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.pathfinder import find_nvidia_header_directory

from tegula import cuda, sim

pytestmark = pytest.mark.simulator


def status(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def value(result):
    assert status(result) == "SUCCESS", sim.last_report()
    return result[1] if len(result) > 1 else None


def test_every_error_has_its_documented_number():
    named = {int(code): driver.cuGetErrorName(code)[1] for code in driver.CUresult}
    known = {number: name.decode() for number, name in named.items() if name}
    assert len(known) > 35
    assert known == {number: driver.CUresult(number).name for number in known}


def test_a_thread_has_no_context_until_it_sets_one():
    seen = []
    other = threading.Thread(target=lambda: seen.append(status(driver.cuMemAlloc(1))))
    other.start()
    other.join()
    assert seen == ["INVALID_CONTEXT"]


def test_a_context_takes_its_objects_with_it(ptx):
    context = value(driver.cuCtxCreate(None, 0, 1))
    with pytest.raises(cuda.CudaError, match="not its device's primary one"):
        cuda.current_context()
    address, stream = value(driver.cuMemAlloc(8)), value(driver.cuStreamCreate(0))
    function = value(driver.cuModuleGetFunction(value(driver.cuModuleLoadData(ptx.encode())), b"add"))
    value(driver.cuCtxDestroy(context))
    assert int(value(driver.cuCtxGetCurrent())) == cuda.current_context().handle
    assert status(driver.cuMemFree(address)) == "INVALID_VALUE"
    assert status(driver.cuStreamQuery(stream)) == "INVALID_HANDLE"
    assert status(driver.cuFuncGetParamInfo(function, 0)) == "INVALID_HANDLE"


def test_memory_calls_check_their_ranges():
    host, address = np.zeros(16, np.uint8), int(value(driver.cuMemAlloc(8)))
    assert address % 256 == 0
    refused = [
        driver.cuMemAlloc(0),
        driver.cuMemcpyHtoD(address, host, 9),
        driver.cuMemcpyHtoD(host.ctypes.data, host, 1),
        driver.cuMemcpyDtoH(address, address, 1),
        driver.cuMemsetD32(address + 2, 0, 1),
        driver.cuMemFree(address + 1),
        driver.cuMemFreeHost(host),
    ]
    assert set(map(status, refused)) == {"INVALID_VALUE"}
    value(driver.cuMemFree(address))
    assert (
        status(driver.cuMemFree(address)) == status(driver.cuMemcpyDtoH(host, address, 1)) == "INVALID_VALUE"
    )
    assert "freed memory" in sim.last_report()

    value(driver.cuMemHostRegister(host[4:], 8, 0))
    assert status(driver.cuMemHostRegister(host, 5, 0)) == "HOST_MEMORY_ALREADY_REGISTERED"
    value(driver.cuMemHostUnregister(host[4:]))
    assert status(driver.cuMemHostUnregister(host[4:])) == "HOST_MEMORY_NOT_REGISTERED"


def test_a_pitched_copy():
    source, result = np.arange(40, dtype=np.uint8).reshape(5, 8), np.zeros((2, 4), np.uint8)
    device, copy = cuda.to_device(source), driver.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcDevice = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, device.address
    copy.dstMemoryType, copy.dstHost = driver.CUmemorytype.CU_MEMORYTYPE_HOST, result.ctypes.data
    copy.srcXInBytes, copy.srcY, copy.srcPitch, copy.dstPitch, copy.WidthInBytes, copy.Height = (
        2,
        3,
        8,
        4,
        3,
        2,
    )
    value(driver.cuMemcpy2D(copy))
    assert result.tolist() == [[26, 27, 28, 0], [34, 35, 36, 0]]
    copy.Height = 3
    assert status(driver.cuMemcpy2D(copy)) == "INVALID_VALUE"


@pytest.mark.parametrize(
    ("offset", "freed", "error"), [(2, False, "MISALIGNED_ADDRESS"), (0, True, "ILLEGAL_ADDRESS")]
)
def test_a_launch_succeeds_and_its_fault_comes_later(module, offset, freed, error):
    address = int(value(driver.cuMemAlloc(64)))
    if freed:
        value(driver.cuMemFree(address))
    module.get_function("add")[1, 1](address + offset, 1, 1)
    assert status(driver.cuCtxSynchronize()) == status(driver.cuMemAlloc(1)) == error


@pytest.mark.parametrize(
    ("grid", "block", "shared"),
    [
        ((0, 1, 1), (1, 1, 1), 0),
        ((1, 1, 65536), (1, 1, 1), 0),
        ((1, 1, 1), (33, 32, 1), 0),
        ((1, 1, 1), (1, 1, 1), 49153),
    ],
)
def test_launch_limits(module, grid, block, shared):
    arguments = (0, 0, 0), (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    handle = module.get_function("add").handle
    assert status(driver.cuLaunchKernel(handle, *grid, *block, shared, 0, arguments, 0)) == "INVALID_VALUE"


@pytest.mark.parametrize(
    ("name", "words", "outcome"),
    [
        ("PRIORITY", [0], "SUCCESS"),
        ("CLUSTER_DIMENSION", [1, 1, 1], "SUCCESS"),
        ("CLUSTER_DIMENSION", [1, 0, 1], "INVALID_VALUE"),
        ("CLUSTER_DIMENSION", [3, 1, 1], "INVALID_VALUE"),
        ("CLUSTER_DIMENSION", [2, 1, 1], "SUCCESS"),
        ("LAUNCH_COMPLETION_EVENT", [0], "NOT_SUPPORTED"),
    ],
)
def test_launch_attributes(module, name, words, outcome):
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    (ctypes.c_uint32 * len(words)).from_address(attribute.value.getPtr())[:] = words
    config.gridDimX, config.gridDimY, config.gridDimZ = 4, 1, 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = [attribute], 1
    arguments = (0, 0, 0), (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    assert status(driver.cuLaunchKernelEx(config, module.get_function("add").handle, arguments, 0)) == outcome


def test_code_for_a_later_gpu_stops_running_when_the_architecture_changes(ptx):
    function = cuda.load_module(ptx.replace("sm_80", "sm_90a")).get_function("add")
    sim.activate("sm_80")
    with pytest.raises(cuda.CudaError, match="NO_BINARY_FOR_GPU"):
        function[1, 1](0, 0, 0)


def test_allocation_breaks_a_capture_unless_it_is_relaxed():
    stream, modes = cuda.stream(), driver.CUstreamCaptureMode
    value(driver.cuStreamBeginCapture(stream.handle, modes.CU_STREAM_CAPTURE_MODE_GLOBAL))
    assert status(driver.cuMemAlloc(1)) == "STREAM_CAPTURE_UNSUPPORTED"
    assert status(driver.cuStreamEndCapture(stream.handle)) == "STREAM_CAPTURE_INVALIDATED"
    value(driver.cuStreamBeginCapture(stream.handle, modes.CU_STREAM_CAPTURE_MODE_RELAXED))
    address = value(driver.cuMemAlloc(1))
    value(driver.cuMemsetD8Async(address, 0, 1, stream.handle))
    graph = value(driver.cuStreamEndCapture(stream.handle))
    assert driver.cuGraphGetNodes(graph)[2] == 1
    value(driver.cuGraphDestroy(graph))
    value(driver.cuMemFree(address))


def encode(type_=6, address=4096, sizes=(64, 64), strides=(128,), box=(64, 8), steps=(1, 1), **choices):
    wide, narrow = (
        lambda given, kind=kind: list(map(kind, given)) for kind in (driver.cuuint64_t, driver.cuuint32_t)
    )
    return driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType(type_),
        len(sizes),
        address,
        wide(sizes),
        wide(strides),
        narrow(box),
        narrow(steps),
        driver.CUtensorMapInterleave(choices.get("interleave", 0)),
        driver.CUtensorMapSwizzle(choices.get("swizzle", 3)),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(choices.get("fill", 0)),
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"address": 4104}, "multiple of 16"),
        ({"sizes": (64, 0)}, "globalDim[1]"),
        ({"sizes": (2**32 + 1, 1)}, "globalDim[0]"),
        ({"strides": (136,)}, "globalStrides[0]"),
        ({"strides": (2**40,)}, "globalStrides[0]"),
        ({"box": (64, 257)}, "boxDim[1]"),
        ({"box": (4, 8)}, "no multiple of 16"),
        ({"swizzle": 2}, "more than the swizzle's 64"),
        ({"steps": (1, 9)}, "elementStrides[1]"),
        ({"type_": 1, "fill": 1}, "only float types"),
        ({"interleave": 1}, "at least 3"),
    ],
)
def test_tensor_maps_are_validated(change, reason):
    value(encode())
    assert status(encode(**change)) == "INVALID_VALUE" and reason in sim.last_report()


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_tensor_maps_need_sm_90(arch):
    value(encode(sizes=(2**32, 1)))
    sim.activate(arch)
    assert status(encode()) == "NOT_SUPPORTED"


def test_sm_89_has_an_l4s_limits(module, ptx):
    sim.activate("sm_89")
    attributes = driver.CUdevice_attribute
    found = {
        name: value(driver.cuDeviceGetAttribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), 0))
        for name in ("COMPUTE_CAPABILITY_MINOR", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "MULTIPROCESSOR_COUNT")
    }
    assert list(found.values()) == [9, 99 << 10, 58]
    add = cuda.load_module(ptx).get_function("add")
    assert [add.active_blocks_per_multiprocessor(threads, 0) for threads in (32, 256, 1024)] == [24, 6, 1]
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert status(driver.cuFuncSetAttribute(add.handle, most_shared, 100 << 10)) == "INVALID_VALUE"
    assert status(driver.cuModuleLoadData(ptx.replace("sm_80", "sm_90").encode())) != "SUCCESS"


def test_the_driver_is_that_of_cuda_13():
    assert value(driver.cuDriverGetVersion()) == 13000


CHECK_POSITIVE = """
.version 8.0
.target sm_80
.address_size 64
.extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
.global .b8 message[4] = {120, 62, 48, 0};
.global .b8 file[5] = {97, 46, 99, 117, 0};
.global .b8 function[2] = {102, 0};
.visible .entry check(.param .u64 x) {
    .reg .pred p; .reg .b32 value; .reg .b64 at;
    .param .b64 a; .param .b64 b; .param .b32 c; .param .b64 d; .param .b64 e;
    ld.param.u64 at, [x]; mov.u32 value, %tid.x; mad.wide.u32 at, value, 4, at; ld.global.b32 value, [at];
    setp.gt.s32 p, value, 0; sub.s32 value, value, 1; st.global.b32 [at], value; @p ret;
    cvta.global.u64 at, message; st.param.b64 [a], at; cvta.global.u64 at, file; st.param.b64 [b], at;
    st.param.b32 [c], 7; cvta.global.u64 at, function; st.param.b64 [d], at; st.param.b64 [e], 1;
    call __assertfail, (a, b, c, d, e);
}"""


@pytest.mark.parametrize("replayed", [False, True])
def test_a_failed_assertion_fails_the_next_wait_and_every_later_call(replayed, capfd):
    check, stream = cuda.load_module(CHECK_POSITIVE).get_function("check"), cuda.stream()
    counters = cuda.to_device(np.int32([5, 1, 5, 1]))
    with cuda.capture(stream) as graph:
        check[1, 4, stream](counters)
    launch = (lambda: graph.launch(stream)) if replayed else (lambda: check[1, 4, stream](counters))
    launch()
    value(driver.cuStreamSynchronize(stream.handle))
    launch()
    try:
        calls = driver.cuStreamSynchronize(stream.handle), driver.cuCtxSynchronize(), driver.cuMemAlloc(1)
    finally:
        sim.recover()
    assert list(map(status, calls)) == ["ASSERT"] * 3
    assert capfd.readouterr().err.splitlines() == [
        f"a.cu:7: f: block: [0,0,0], thread: [{thread},0,0] Assertion `x>0` failed." for thread in (1, 3)
    ]


def test_a_kernel_uses_pinned_memory_at_its_own_address():
    counters, attributes = cuda.pinned_array(4, np.int32), driver.CUpointer_attribute
    counters[:], address = 5, counters.ctypes.data
    found = [
        int(value(driver.cuPointerGetAttribute(getattr(attributes, f"CU_POINTER_ATTRIBUTE_{name}"), address)))
        for name in ("MEMORY_TYPE", "DEVICE_POINTER", "HOST_POINTER")
    ]
    assert found == [driver.CUmemorytype.CU_MEMORYTYPE_HOST, address, address]
    cuda.load_module(CHECK_POSITIVE).get_function("check")[1, 4](address)
    cuda.synchronize()
    assert counters.tolist() == [4] * 4


PROGRAM = r"""
#include <cuda.h>
#include <stdio.h>
#define CHECK(call) if (call) return printf("%s failed\n", #call)

static void count(void *calls) { ++*(int *)calls; }

int main(int argc, char **argv) {
  CUdevice device; CUcontext context; CUmodule module; CUfunction add; CUdeviceptr memory; CUstream stream;
  int major, calls = 0, values[2] = {1, 2}, size = 2, amount = 10;
  CHECK(cuDeviceGet(&device, 0) != CUDA_ERROR_NOT_INITIALIZED);
  CHECK(cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context) || cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  CHECK(cuModuleLoad(&module, argv[1]) || cuModuleGetFunction(&add, module, "add"));
  CHECK(cuMemAlloc(&memory, sizeof values) || cuMemcpyHtoD(memory, values, sizeof values));

  struct { CUdeviceptr x; int size, amount; } packed = {memory, 2, 100};
  size_t bytes = sizeof packed;
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed,
                   CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  CHECK(cuLaunchKernel(add, 1, 1, 1, 32, 1, 1, 0, stream, NULL, extra));

  void *parameters[] = {&memory, &size, &amount};
  CUlaunchAttribute attributes[2] = {{CU_LAUNCH_ATTRIBUTE_IGNORE}, {CU_LAUNCH_ATTRIBUTE_COOPERATIVE}};
  attributes[1].value.cooperative = 1;
  CUlaunchConfig config = {100000, 1, 1, 32, 1, 1, 0, stream, attributes, 2};
  CHECK(cuLaunchKernelEx(&config, add, parameters, NULL) != CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
  config.gridDimX = 1;

  CUgraph graph; CUgraphExec replay;
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuLaunchKernelEx(&config, add, parameters, NULL) || cuLaunchHostFunc(stream, count, &calls));
  CHECK(cuStreamEndCapture(stream, &graph) || cuGraphInstantiate(&replay, graph, 0));
  CHECK(cuGraphLaunch(replay, stream) || cuGraphLaunch(replay, stream));
  CHECK(cuMemcpyDtoH(values, memory, sizeof values));
  printf("%d %d %d %d\n", major, calls, values[0], values[1]);

  size = 3;
  CHECK(cuLaunchKernel(add, 1, 1, 1, 32, 1, 1, 0, NULL, parameters, NULL));
  CHECK(cuCtxSynchronize() != CUDA_ERROR_ILLEGAL_ADDRESS);
  return 0;
}
"""


def test_a_c_program_selects_the_simulator_through_its_environment(ptx, tmp_path):
    (tmp_path / "add.ptx").write_text(ptx)
    (tmp_path / "main.c").write_text(PROGRAM)
    headers, library = Path(find_nvidia_header_directory("cudart")), sim.library_dir() / "libcuda.so.1"
    subprocess.run(["cc", "main.c", "-I", headers, library, "-o", "main"], cwd=tmp_path, check=True)

    def run(target):
        environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "TEGULA_TARGET": target}
        return subprocess.run(
            ["./main", "add.ptx"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    done = run("sim:sm_80")
    assert (done.returncode, done.stdout) == (0, "8 2 121 122\n")
    assert done.stderr.startswith("tegula simulator:") and "add" in done.stderr
    assert "TEGULA_TARGET must be" in run("sim:sm_75").stderr
