"""Runs PTX on the simulator through cuda.bindings alone, so that nothing of our compiler is involved."""

import contextlib
import ctypes
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver

from tegula import sim


class Reported(Exception):
    """The simulator refused some PTX, or found a fault in it."""

    def __init__(self, code):
        super().__init__(f"{code.name}: {sim.last_report()}")


def call(function, *arguments):
    code, *results = function(*arguments)
    if code != driver.CUresult.CUDA_SUCCESS:
        raise Reported(code)
    return results[0] if results else None


@dataclass
class TensorMap:
    """An argument that becomes a CUtensorMap of `array`. `box` has the array's order of axes."""

    array: np.ndarray
    box: tuple
    swizzle: int = 0
    nan_fill: bool = False
    shape: tuple | None = None
    """The part of the array that the map covers, if not all."""
    packed: str | None = None
    """A type of 4-bit elements, two to a byte of the array. `box` then counts those."""
    layout: object = None
    """For Gluon, the box's layout in shared memory."""

    def encode(self, address):
        kinds = {"int32": "INT32", "float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32"}
        kind = self.packed or kinds.get(self.array.dtype.name, f"UINT{8 * self.array.itemsize}")
        sizes = list((self.shape or self.array.shape)[::-1])
        sizes[0] *= 2 if self.packed else 1
        return call(
            driver.cuTensorMapEncodeTiled,
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            self.array.ndim,
            int(address),
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in self.array.strides[-2::-1] or (0,)],
            [driver.cuuint32_t(size) for size in self.box[::-1]],
            [driver.cuuint32_t(1)] * self.array.ndim,
            driver.CUtensorMapInterleave(0),
            driver.CUtensorMapSwizzle([0, 32, 64, 128].index(self.swizzle)),
            driver.CUtensorMapL2promotion(0),
            driver.CUtensorMapFloatOOBfill(int(self.nan_fill)),
        )


def target_of(arch):
    """The `.target` that has all of a chip's instructions."""
    return arch if arch in ("sm_80", "sm_89") else arch + "a"


@contextlib.contextmanager
def loaded(ptx, arch="sm_90", races=False, order=None):
    """Gives the module, and leaves the simulator as it was found, without any fault."""
    before = sim.configuration()
    sim.activate(arch, check_global_races=races, order=order)
    call(driver.cuInit, 0)
    call(driver.cuCtxPushCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
    module = None
    try:
        module = call(driver.cuModuleLoadData, ptx if isinstance(ptx, bytes) else ptx.encode() + b"\0")
        yield module
    finally:
        sim.recover()
        if module is not None:
            call(driver.cuModuleUnload, module)
        call(driver.cuCtxPopCurrent)
        if before is None:
            sim.activate(arch)
        else:
            options = before._asdict()
            sim.activate(options.pop("architecture"), **options)


def _triple(extents):
    return (*np.atleast_1d(extents).tolist(), 1, 1)[:3]


def _pack(argument, upload):
    if isinstance(argument, np.ndarray):
        return np.array(int(upload(argument)), np.uint64)
    if isinstance(argument, TensorMap):
        encoded = argument.encode(upload(argument.array))
        return np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.uint8)
    if isinstance(argument, np.generic):
        return np.array(argument)
    return np.array(argument, np.float32 if isinstance(argument, float) else np.int32)


def configuration(grid, block, shared=0, cluster=None, dependent=False, stream=0):
    config, attributes = driver.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = _triple(grid)
    config.blockDimX, config.blockDimY, config.blockDimZ = _triple(block)
    config.sharedMemBytes, config.hStream = shared, stream
    if cluster:
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        each.value.clusterDim.x, each.value.clusterDim.y, each.value.clusterDim.z = _triple(cluster)
    if dependent:
        attributes.append(each := driver.CUlaunchAttribute())
        each.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        each.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def launch(module, name, grid, block, *arguments, shared=0, cooperative=False, cluster=None):
    """Copies arrays in, runs the kernel, and copies them back."""
    copies = {}

    def upload(array):
        assert array.flags.c_contiguous
        if id(array) not in copies:
            copies[id(array)] = array, call(driver.cuMemAlloc, array.nbytes)
            call(driver.cuMemcpyHtoD, copies[id(array)][1], array.ctypes.data, array.nbytes)
        return copies[id(array)][1]

    function = call(driver.cuModuleGetFunction, module, name.encode())
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, most_shared, shared)
    try:
        values = [_pack(argument, upload) for argument in arguments]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        common = function, *_triple(grid), *_triple(block), shared, 0, pointers.ctypes.data
        if cooperative:
            call(driver.cuLaunchCooperativeKernel, *common)
        elif cluster:
            config = configuration(grid, block, shared, cluster)
            call(driver.cuLaunchKernelEx, config, function, pointers.ctypes.data, 0)
        else:
            call(driver.cuLaunchKernel, *common, 0)
        call(driver.cuCtxSynchronize)
        for array, address in copies.values():
            call(driver.cuMemcpyDtoH, array.ctypes.data, address, array.nbytes)
    finally:
        for _, address in copies.values():
            if driver.cuMemFree(address)[0] != driver.CUresult.CUDA_SUCCESS:
                sim.recover()
                call(driver.cuMemFree, address)


def run(ptx, name, grid, block, *arguments, arch="sm_90", races=False, order=None, **options):
    with loaded(ptx, arch, races, order) as module:
        launch(module, name, grid, block, *arguments, **options)
