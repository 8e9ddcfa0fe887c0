"""The scratch memory of a launch: how much its tapes take, and the copies that stand in for arrays."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

import tegula.language as tl
from tegula.arguments.buffers import numpy_dtype
from tegula.arguments.placement import Placement
from tegula.backends.interface import Buffer
from tegula.errors import OutOfResources
from tegula.gradients.copies import add_copies_kernel, copy_kernel
from tegula.gradients.layouts import is_dense
from tegula.gradients.schedules import Schedule, Staging, Wishes, itemsize, size_in_elements
from tegula.gradients.strategy import TAPE_ALIGNMENT, TapeSize, tape_bytes
from tegula.tuning import views

_GPU_WORKERS = 256
"""About two for each multiprocessor. Tapes are shortened before there are fewer."""
_UNKNOWN_TRIPS = 256
"""The slots of a loop whose count depends on data. Beyond that it is run again."""
_NO_LIMIT = 1 << 30
_BLOCK = 4096

Allocator = Callable[[int], tuple[int, Any]]
"""From a number of bytes to their address and their owner."""


def size_tapes(schedule: Schedule, tapes: Sequence[TapeSize], programs: int, wishes: Wishes) -> None:
    """Fills in its workers and their slots, within `wishes.scratch_bytes`."""
    logged = {loop for tape in tapes if tape.is_log for loop in tape.loops}
    taped = {loop for tape in tapes for loop in tape.loops}

    def slots_within(limit: int) -> list[int]:
        return [
            _NO_LIMIT if loop not in taped
            else (limit if trips is None else max(trips, 1)) if loop in logged
            else min(limit, _UNKNOWN_TRIPS if trips is None else max(trips, 1))
            for loop, trips in enumerate(schedule.trips)
        ]  # fmt: skip

    def bytes_within(limit: int) -> int:
        return tape_bytes(tapes, slots_within(limit))

    room = wishes.scratch_bytes // min(programs, wishes.threads or _GPU_WORKERS)
    schedule.slots = slots_within(max(bisect.bisect_right(range(1, _NO_LIMIT), room, key=bytes_within), 1))
    schedule.tape_bytes = tape_bytes(tapes, schedule.slots)
    if schedule.tape_bytes > wishes.scratch_bytes:
        raise OutOfResources(
            schedule.tape_bytes,
            wishes.scratch_bytes,
            "scratch bytes",
            "Give tegula.grad more `scratch_bytes`.",
        )
    if tapes or schedule.strategy.needs_workers:
        schedule.workers = min(
            programs, wishes.threads or programs, wishes.scratch_bytes // (schedule.tape_bytes or 1)
        )
    unbounded = (
        loop for loop, trips in enumerate(schedule.trips) if trips is None or trips > schedule.slots[loop]
    )
    schedule.strategy = schedule.strategy._replace(unbounded=tuple(unbounded))


def _launch(kernel: Any, source: Buffer | None, target: Buffer, count: int, *more: int) -> None:
    kernel.run(source, target, count, *more, _BLOCK, grid=(tl.cdiv(count, _BLOCK),), warmup=False)


def zero(array: Buffer) -> None:
    if is_dense(array):
        _launch(copy_kernel, None, array._replace(address=array.extent[0]), size_in_elements(array))
    else:
        views.zero_original(array)


def temporary_memory(placement: Placement, cleanup: ExitStack) -> Allocator:
    """It lasts for the work that is put in the launch's stream until `cleanup` closes."""

    def allocate(size: int) -> tuple[int, Any]:
        if placement.device is None:
            array = np.empty(size, np.uint8)
            return array.ctypes.data, array
        from tegula.cuda import contexts, memory

        context = cleanup.enter_context(contexts.context_of(placement.device))
        return cleanup.enter_context(memory.temporary(context, size, placement.stream or 0)), None

    return allocate


class Scratch:
    def __init__(self, placement: Placement, allocate: Allocator) -> None:
        self._placement, self._allocate = placement, allocate
        self._returns: list[tuple[Staging, Buffer, Buffer]] = []

    def array(self, dtype: str, count: int, phase: int = 0) -> Buffer:
        """Its address is `phase` more than a multiple of a cache line."""
        size = count * numpy_dtype(dtype).itemsize
        first, owner = self._allocate(size + TAPE_ALIGNMENT)
        address = first + (phase - first) % TAPE_ALIGNMENT
        extent, storage = (address, address + size), (first, first + size + TAPE_ALIGNMENT)
        return Buffer(
            address, dtype, self._placement.device, extent, storage, False, owner, self._placement.stream
        )

    def stage(self, staging: Staging, originals: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """The stand-ins. Copies of bytes keep their arrays' types and alignments."""
        low, high = staging.span
        is_bytes, first = staging.dtype == "u8", originals[next(iter(staging.offsets))]
        whole = first._replace(dtype="u8") if is_bytes else first
        whole = whole._replace(address=first.address + low * itemsize(whole))
        whole = whole._replace(extent=(whole.address, whole.address + (high - low) * itemsize(whole)))
        size = numpy_dtype(staging.dtype).itemsize
        held = self.array(
            staging.dtype, staging.copies * staging.stride, whole.address if is_bytes else low * size
        )
        if staging.starts_as_copy:
            _launch(copy_kernel, whole, held, high - low)
        else:
            _launch(copy_kernel, None, held, staging.copies * staging.stride)
        if staging.is_returned:
            self._returns.append((staging, held, whole))
        return {
            name: held._replace(
                address=held.address + (offset - low) * size,
                dtype=originals[name].dtype if is_bytes else held.dtype,
            )
            for name, offset in staging.offsets.items()
        }

    def finish(self) -> None:
        for staging, held, original in self._returns:
            count = staging.span[1] - staging.span[0]
            if staging.starts_as_copy:
                _launch(copy_kernel, held, original, count)
            else:
                _launch(add_copies_kernel, held, original, count, staging.copies, staging.stride)
