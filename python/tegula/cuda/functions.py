"""Loaded GPU code, and its kernels."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.cuda import driver, streams
from tegula.cuda.contexts import Context, beside_capture
from tegula.cuda.graphs import keep_for_replay
from tegula.errors import ArgumentError, CudaError, CudaSupportError, OutOfResources

DEFAULT_SHARED_BYTES = 48 << 10
_INVALID_VALUE, _INVALID_IMAGE, _NO_BINARY_FOR_GPU = 1, 200, 209
_UNUSABLE_BINARY = (_INVALID_IMAGE, _NO_BINARY_FOR_GPU, 222, 300)
_LOG_BYTES = 1 << 14


class ErrorLog:
    """Options that make the driver's compiler or linker explain a failure."""

    def __init__(self) -> None:
        names = driver.api().CUjit_option
        self._text = bytearray(_LOG_BYTES)
        options = [names.CU_JIT_ERROR_LOG_BUFFER, names.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        self.arguments = 2, options, [self._text, _LOG_BYTES]

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            return driver.call(name, *arguments)
        except CudaError as error:
            log = self._text.partition(b"\0")[0].decode(errors="replace").strip()
            if log not in str(error):
                error.args = (f"{error}\n{log}",)
            raise


class Code:
    """A loaded image. It is unloaded once nothing uses it."""

    def __init__(self, context: Context, image: bytes, ptx: str | None = None) -> None:
        """Falls back to `ptx` if the driver has no use for `image`."""
        self.context = context
        with context, beside_capture():
            try:
                handle = self._load(image)
            except CudaError as error:
                if error.code not in _UNUSABLE_BINARY:
                    raise
                if ptx is None:
                    raise self._unusable(error) from None
                try:
                    handle = self._load(ptx.encode())
                except CudaError as second:
                    raise self._unusable(second) if second.code in _UNUSABLE_BINARY else second from None
        self.handle = handle
        pins: list[object] = []
        self._pins = pins
        context.own(self, lambda: (pins and context.closed) or driver.call("cuModuleUnload", handle))

    def outlive_close(self) -> None:
        """Keeps the code and its context through `close`, for native callers that hold bare handles."""
        if not self._pins:
            self._pins.append(driver.call("cuDevicePrimaryCtxRetain", self.context.device.id))

    @staticmethod
    def _load(image: bytes) -> int:
        log = ErrorLog()
        return int(log.call("cuModuleLoadDataEx", image + b"\0", *log.arguments))

    def _unusable(self, error: CudaError) -> CudaSupportError:
        return CudaSupportError(
            "GPU {} (sm_{}{}, with a driver for CUDA {}.{}) cannot load this code. If it was built for that "
            "architecture by a newer toolkit, update the NVIDIA driver; otherwise build it for that "
            "architecture, or load its PTX. {}".format(
                self.context.device.id,
                *self.context.device.compute_capability,
                *driver.driver_version(),
                error,
            ),
            error.code,
        )


class Attributes(NamedTuple):
    regs: int
    shared: int
    """Static shared memory. This and the next two are in bytes."""
    local: int
    const: int
    maxthreads: int


def _three(sizes: Any, what: str) -> tuple[int, int, int]:
    given = [operator.index(size) for size in (sizes if isinstance(sizes, (tuple, list)) else [sizes])]
    if not 1 <= len(given) <= 3 or not all(0 <= size < 1 << 31 for size in given):
        raise ArgumentError(f"the {what} must be one to three integers from 0 to 2**31 - 1, but is {sizes!r}")
    x, y, z = (*given, 1, 1)[:3]
    return x, y, z


class Function:
    """A kernel of loaded code. `function[grid, block, stream, shared](*arguments)` launches it."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.context, self.name = code, code.context, name
        with self.context, beside_capture():
            result, handle = driver.api().cuModuleGetFunction(code.handle, name.encode())
            if result == driver.api().CUresult.CUDA_ERROR_NOT_FOUND:
                raise CudaError(f"the module has no kernel named {name!r}", int(result))
            driver.check("cuModuleGetFunction", result)
        self.handle = int(handle)
        self._shared_allowed = DEFAULT_SHARED_BYTES - self.attrs.shared

    def __repr__(self) -> str:
        return f"<CUDA function {self.name}>"

    @functools.cached_property
    def attrs(self) -> Attributes:
        names = "NUM_REGS SHARED_SIZE_BYTES LOCAL_SIZE_BYTES CONST_SIZE_BYTES MAX_THREADS_PER_BLOCK"
        with self.context:
            return Attributes(
                *(driver.call("cuFuncGetAttribute", _named(n), self.handle) for n in names.split())
            )

    def allow_shared(self, size: int) -> None:
        """Opts in to `size` bytes of dynamic shared memory, where that is more than the default."""
        if size <= self._shared_allowed:
            return
        limit = self.context.device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        if size + self.attrs.shared > limit:
            advice = "Use smaller tiles, or fewer stages."
            raise OutOfResources(size + self.attrs.shared, limit, "shared memory", advice)
        with self.context:
            driver.call("cuFuncSetAttribute", self.handle, _named("MAX_DYNAMIC_SHARED_SIZE_BYTES"), size)
        self._shared_allowed = size

    def active_blocks_per_multiprocessor(self, threads: int, shared: int = 0) -> int:
        self.allow_shared(shared)
        with self.context:
            return int(
                driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, shared)
            )

    def max_cooperative_grid_blocks(self, threads: int, shared: int = 0) -> int:
        return (
            self.active_blocks_per_multiprocessor(threads, shared) * self.context.device.MULTIPROCESSOR_COUNT
        )

    def max_potential_block_size(self, shared: int = 0, limit: int = 0) -> tuple[int, int]:
        """The least grid size, and the block size, that give the highest occupancy."""
        self.allow_shared(shared)
        with self.context:
            blocks, threads = driver.call("cuOccupancyMaxPotentialBlockSize", self.handle, 0, shared, limit)
        return blocks, threads

    def enqueue(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        stream: int,
        parameters: Iterable[bytes],
        cooperative: bool = False,
        cluster: tuple[int, int, int] = (1, 1, 1),
        dependent: bool = False,
    ) -> None:
        """Launches with each parameter's bytes. The function's context must be current."""
        pointers = (ctypes.c_char_p * len(values := list(parameters)))(*values)
        config = driver.api().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared, stream
        if attributes := _launch_attributes(cooperative, cluster, dependent):
            config.attrs, config.numAttrs = attributes, len(attributes)
        driver.call("cuLaunchKernelEx", config, self.handle, ctypes.addressof(pointers) if values else 0, 0)

    @functools.cached_property
    def _parameter_sizes(self) -> list[int]:
        sizes: list[int] = []
        while True:
            result, _, size = driver.api().cuFuncGetParamInfo(self.handle, len(sizes))
            if result == _INVALID_VALUE:
                return sizes
            driver.check("cuFuncGetParamInfo", result)
            sizes.append(size)

    def _encode(self, position: int, value: Any, interface: dict[str, Any] | None) -> bytes:
        size, where = self._parameter_sizes[position], f"argument {position} of {self.name}"
        if interface is not None:
            data = struct.pack("Q", interface["data"][0])
        elif isinstance(value, (np.generic, bytes)):
            data = value.tobytes() if isinstance(value, np.generic) else value
        elif isinstance(value, float):
            data = np.array(value, {2: np.float16, 4: np.float32}.get(size, np.float64)).tobytes()
        elif not isinstance(value, int):
            raise ArgumentError(
                f"{where} is a {type(value).__name__}: expected a device array, a number or bytes"
            )
        elif -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            data = value.to_bytes(size, "little", signed=value < 0)
        else:
            raise ArgumentError(f"{where} is {value}, which does not fit in {size} bytes")
        if len(data) != size:
            raise ArgumentError(f"{where} has {len(data)} bytes, but the parameter has {size}")
        return data

    def launch(
        self,
        grid: Any,
        block: Any,
        arguments: Sequence[Any] = (),
        stream: streams.StreamLike = 0,
        shared: int = 0,
        cooperative: bool = False,
    ) -> None:
        """A Python number takes the size of its parameter, and a NumPy scalar keeps its own type."""
        grid, block = _three(grid, "grid"), _three(block, "block")
        handle = streams.handle_of(stream) or streams.handle_of(streams.redirection.stream)
        interfaces = [getattr(value, "__cuda_array_interface__", None) for value in arguments]
        self.allow_shared(shared)
        with self.context:
            if len(arguments) != len(self._parameter_sizes):
                raise ArgumentError(
                    f"{self.name} takes {len(self._parameter_sizes)} arguments, but got {len(arguments)}"
                )
            parameters = list(map(self._encode, range(len(arguments)), arguments, interfaces))
            if 0 not in grid:
                keep_for_replay(self, *arguments)
                with streams.between([each.get("stream") for each in interfaces if each], handle):
                    self.enqueue(grid, block, shared, handle, parameters, cooperative)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ArgumentError(f"launch {self.name} with [grid, block], or [grid, block, stream, shared]")
        grid, block, *rest = configuration
        return lambda *arguments: self.launch(grid, block, arguments, *rest)


def _launch_attributes(cooperative: bool, cluster: tuple[int, int, int], dependent: bool) -> list[Any]:
    attributes = []

    def add(name: str) -> Any:
        attributes.append(attribute := driver.api().CUlaunchAttribute())
        attribute.id = getattr(driver.api().CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if cooperative:
        add("COOPERATIVE").cooperative = 1
    if cluster != (1, 1, 1):
        sizes = add("CLUSTER_DIMENSION").clusterDim
        sizes.x, sizes.y, sizes.z = cluster
    if dependent:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    return attributes


def _named(attribute: str) -> Any:
    return getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
