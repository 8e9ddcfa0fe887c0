"""Launches a compiled kernel through the CUDA driver. It needs neither MLIR nor our native modules."""

from __future__ import annotations

import contextlib
import math
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tegula import hooks, settings, sim
from tegula.analysis import formulas
from tegula.backends.faults import RECORD_WORDS, fault_error
from tegula.backends.interface import Buffer, Grid, Metadata
from tegula.backends.nvidia import records
from tegula.backends.nvidia.architectures import OLDEST_CUDA
from tegula.backends.nvidia.descriptors import small_tensor_limit, tensor_map
from tegula.backends.nvidia.host_arrays import HostArrays
from tegula.backends.slots import encoder_of
from tegula.cuda import driver, memory, streams
from tegula.cuda.contexts import Context, context_of, current_context
from tegula.cuda.functions import Code, Function
from tegula.cuda.graphs import keep_for_replay
from tegula.errors import CudaSupportError, KernelFault, LaunchError, OutOfResources
from tegula.frontend.dependencies import Watch

_SCRATCH_ALIGNMENT = 128
_ABOUT_ADDRESSES = (
    "The kernel ran on copies of its host arrays, so an address that was taken on the host means nothing "
    "to it. For a table of addresses, pass device arrays, as from tegula.cuda.to_device."
)
_NATIVE_CALLS = (
    "cuLaunchKernelEx cuTensorMapEncodeTiled cuCtxGetCurrent cuCtxPushCurrent cuCtxPopCurrent cuStreamGetCtx "
    "cuStreamSynchronize cuMemAllocFromPoolAsync cuMemFreeAsync cuMemsetD8Async cuMemcpyDtoHAsync "
    "cuGetErrorName"
)


def _check_driver() -> None:
    """An older driver cannot load our cubins, and would assemble a kernel's PTX in their place."""
    if (found := driver.driver_version()) < OLDEST_CUDA:
        raise CudaSupportError(
            "Tegula's kernels need a driver for CUDA {}.{} or later, but this one is for CUDA {}.{}, whose "
            "assembler miscompiles some of them. Update the NVIDIA driver to release 580 or later.".format(
                *OLDEST_CUDA, *found
            )
        )


class LoadedKernel:
    """A kernel on one GPU."""

    def __init__(self, metadata: Metadata, artifacts: Mapping[str, str | bytes], context: Context) -> None:
        _check_driver()
        device, self._metadata = context.device, metadata
        self.threads, self.shared = metadata.gpu.threads, metadata.gpu.shared_bytes
        if self.threads > device.MAX_THREADS_PER_BLOCK:
            raise OutOfResources(self.threads, device.MAX_THREADS_PER_BLOCK, "threads", "Reduce num_warps.")
        ptx = str(artifacts["ptx"])
        cubin = artifacts.get("cubin")
        code = Code(context, cubin, ptx) if isinstance(cubin, bytes) else Code(context, ptx.encode())
        self.function = Function(code, metadata.name)
        self.function.allow_shared(self.shared)
        self.max_threads_per_block = self.function.attrs.maxthreads
        if self.threads > self.max_threads_per_block:
            registers = self.threads * self.function.attrs.regs
            advice = "Reduce num_warps, or set maxnreg."
            raise OutOfResources(registers, device.MAX_REGISTERS_PER_BLOCK, "registers", advice)
        self.handle, self.module_handle, self.context = self.function.handle, code.handle, context
        most_blocks = device.MAX_GRID_DIM_X, device.MAX_GRID_DIM_Y, device.MAX_GRID_DIM_Z
        self.max_grid = tuple(map(operator.floordiv, most_blocks, metadata.gpu.cluster))

    @property
    def multiprocessors(self) -> int:
        return self.context.device.MULTIPROCESSOR_COUNT

    def active_blocks_per_multiprocessor(self) -> int:
        return self.function.active_blocks_per_multiprocessor(self.threads, self.shared)

    def max_cooperative_grid_blocks(self) -> int:
        return self.function.max_cooperative_grid_blocks(self.threads, self.shared)

    def check_grid(self, grid: Grid) -> None:
        for axis, (size, limit) in enumerate(zip(grid, self.max_grid, strict=True)):
            if size > limit:
                advice = "Put the long axis of the grid first."
                raise OutOfResources(size, limit, f"programs along axis {axis} of the grid", advice)
        if self._metadata.gpu.cooperative and math.prod(grid) > (limit := self.max_cooperative_grid_blocks()):
            advice = "A cooperative grid must fit on the GPU at once: use fewer programs."
            raise OutOfResources(math.prod(grid), limit, "resident programs", advice)

    def tensor_maps(self, values: Sequence[Any]) -> list[bytes]:
        """Raises `ArgumentError` for a view that TMA cannot address. The context must be current."""
        recipes = self._metadata.gpu.tensor_maps
        return [tensor_map(self._metadata, recipe, values, self.context.device) for recipe in recipes]

    def native_record(self, scratch_pool: int = 0) -> bytes:
        """The `GpuKernel` of `lib/Runtime/GpuKernel.h`, which is valid as long as this object."""
        self.function.code.outlive_close()
        calls = tuple(map(driver.entry_point, _NATIVE_CALLS.split()))
        most_programs = self.max_cooperative_grid_blocks() if self._metadata.gpu.cooperative else 2**63 - 1
        limits = small_tensor_limit(self.context.device), self.max_grid, most_programs
        launch = records.launch_record(self._metadata), records.map_records(self._metadata)
        return records.packed((calls, self.context.handle, self.handle, scratch_pool, limits, launch))


class CudaLauncher:
    """Making one touches no GPU: the code is loaded on each device when it is first needed there."""

    def __init__(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> None:
        self._metadata = metadata
        self._artifacts = {name: artifacts[name] for name in ("cubin", "ptx") if name in artifacts}
        self._encoders = [encoder_of(parameter.type) for parameter in metadata.parameters]
        self._described = metadata.gpu
        self._loaded: dict[Context, LoadedKernel] = {}

    def function(self, device: int | None = None) -> LoadedKernel:
        """Loads the kernel on a GPU, or on the current one. Raises `OutOfResources` if it cannot fit."""
        return self._on(current_context() if device is None else context_of(device))

    def _on(self, context: Context) -> LoadedKernel:
        if (loaded := self._loaded.get(context)) is None:
            loaded = self._loaded.setdefault(context, LoadedKernel(self._metadata, self._artifacts, context))
        return loaded

    def warm_plan(self, device: int | None = None) -> tuple[tuple[bytes, bytes], list[Watch]] | None:
        """What native code needs to launch on device arrays of one stream, and for how long that holds.

        None if it takes Python to read a fault record, or to call the user's allocator.
        """
        if self._described.has_fault_record or (self._described.scratch_bytes and hooks.allocator()):
            return None
        loaded, pool = self.function(device), 0
        watches = [Watch(streams.redirection, "stream", None), Watch(streams.redirection, "kept", None)]
        if self._described.scratch_bytes:
            with loaded.context:
                pool = memory.pool_of(loaded.context)
            watches += Watch(loaded.context, "closed", False), Watch(lambda: hooks.allocator() is None)
        return (loaded.native_record(pool), formulas.packed(self._metadata.preconditions)), watches

    def __call__(self, grid: Grid, arguments: Sequence[Buffer | int | float], stream: int | None) -> None:
        buffers = {i: argument for i, argument in enumerate(arguments) if isinstance(argument, Buffer)}
        resident = [buffer for buffer in buffers.values() if buffer.device is not None]
        context = current_context() if not resident else context_of(resident[0].device or 0)
        loaded = self._on(context)
        loaded.check_grid(grid)
        try:
            with context:
                stream = streams.for_launch(stream, resident)
                keep_for_replay(self, *resident)
                with streams.between([buffer.stream for buffer in resident], stream):
                    record = self._launch(loaded, grid, arguments, buffers, stream)
        except KernelFault as fault:
            if not resident:
                sim.recover()  # All that the kernel could have damaged was a copy.
            if len(resident) < len(buffers) and not self._metadata.effects_known:
                fault.args = (f"{fault}\n{_ABOUT_ADDRESSES}",)
            raise
        if record is not None and record[0]:
            raise fault_error(self._metadata, record.tolist())

    def _must_wait(self, on_host: Mapping[int, Buffer], has_arrays: bool, stream: int) -> bool:
        """Also refuses what cannot be done."""
        name = self._metadata.name
        first = self._metadata.parameters[min(on_host)].name if on_host else ""
        # A GPU may reach the host's memory by its address, and the copy would then undo what it wrote there.
        if on_host and not self._metadata.effects_known and not sim.is_active():
            raise LaunchError(
                f"cannot copy argument `{first}` of {name} to the GPU: the kernel makes pointers from "
                f"integers or has impure assembly, so what it touches is unknown. Pass device arrays, "
                f"as from tegula.cuda.to_device"
            )
        if not on_host and not self._described.has_fault_record:
            # Under a forced target, a kernel with no arrays has nothing else that would wait for its output.
            return not has_arrays and settings.target is not None and not streams.is_capturing(stream)
        if streams.is_capturing(stream):
            why = (
                f"`{first}` is a host array"
                if on_host
                else "it is a debug build, whose checks the host must read"
            )
            raise LaunchError(f"a graph cannot capture {name}: {why}")
        return True

    def _may_write(self, position: int, buffer: Buffer) -> bool:
        """Arithmetic on addresses can lead from one argument to any other."""
        is_reachable = not self._metadata.effects_known and not buffer.readonly
        return self._metadata.parameters[position].written or is_reachable

    def _launch(
        self,
        loaded: LoadedKernel,
        grid: Grid,
        arguments: Sequence[Any],
        buffers: Mapping[int, Buffer],
        stream: int,
    ) -> np.ndarray | None:
        """Returns the fault record, if the kernel has one."""
        context, launch = loaded.context, self._described
        on_host = {position: buffer for position, buffer in buffers.items() if buffer.device is None}
        waits = self._must_wait(on_host, bool(buffers), stream)
        values = [each.address if isinstance(each, Buffer) else each for each in arguments]
        record = np.zeros(RECORD_WORDS, np.int64) if launch.has_fault_record else None
        with contextlib.ExitStack() as cleanup:
            if on_host:
                written = [at for at, buffer in on_host.items() if self._may_write(at, buffer)]
                copied = HostArrays(on_host, written, context, stream, cleanup)
                values = [copied.addresses.get(position, value) for position, value in enumerate(values)]
            parameters = [encode(value) for encode, value in zip(self._encoders, values, strict=True)]
            parameters += loaded.tensor_maps(values)
            if launch.scratch_bytes:
                scratch = self._scratch(grid, context, stream, cleanup, own=bool(on_host))
                parameters.append(struct.pack("Q", scratch))
            if record is not None:
                record_address = cleanup.enter_context(memory.temporary(context, record.nbytes, stream))
                driver.call("cuMemsetD8Async", record_address, 0, record.nbytes, stream)
                parameters.append(struct.pack("Q", record_address))

            shape = list(map(operator.mul, grid, launch.cluster)), (launch.threads, 1, 1), launch.shared_bytes
            attributes = launch.cooperative, launch.cluster, launch.dependent
            loaded.function.enqueue(*shape, stream, parameters, *attributes)

            if record is not None:
                driver.call("cuMemcpyDtoHAsync", record.ctypes.data, record_address, record.nbytes, stream)
            if waits:
                driver.call("cuStreamSynchronize", stream)
            if on_host:
                copied.copy_back()
        return record

    def _scratch(
        self, grid: Grid, context: Context, stream: int, cleanup: contextlib.ExitStack, own: bool
    ) -> int:
        """An allocator written for host arrays would give host memory, so such launches use our `own`."""
        size = math.prod(grid) * self._described.scratch_bytes
        allocate = hooks.allocator()
        if own or allocate is None:
            return cleanup.enter_context(memory.temporary(context, size, stream))
        block = allocate(size, _SCRATCH_ALIGNMENT, stream)
        cleanup.callback(lambda: block)  # It must live until the kernel is queued.
        keep_for_replay(block)
        address = int(block.data_ptr())
        if not address or address % _SCRATCH_ALIGNMENT:
            raise LaunchError(
                f"the allocator gave the address {address:#x}, not one aligned to {_SCRATCH_ALIGNMENT}"
            )
        return address
