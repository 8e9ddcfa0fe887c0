"""Copies a launch's host arrays to the GPU, and the written ones back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tegula.backends.interface import Buffer
from tegula.cuda import driver, memory
from tegula.cuda.contexts import Context
from tegula.cuda.layouts import Layout
from tegula.cuda.protocols import host_view

_ALIGNMENT = 16
"""Kernels specialise on it, so a copy keeps each address modulo this."""


def _bytes_at(low: int, high: int) -> np.ndarray:
    return host_view(Layout(low, (high - low,), (1,), 1), "u1", readonly=False, owner=None)


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and (low < merged[-1][1] or low == merged[-1][0]):
            start, end = merged.pop()
            low, high = start, max(end, high)
        merged.append((low, high))
    return merged


@dataclass
class _Output:
    low: int
    high: int
    shift: int
    before: np.ndarray | None
    """What the bytes held at the launch, if only those that the kernel changed may go back."""


class HostArrays:
    """Storages that overlap share one allocation, which ends where they do, so an overrun is a fault."""

    def __init__(
        self,
        buffers: Mapping[int, Buffer],
        written: Iterable[int],
        context: Context,
        stream: int,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._stream = stream
        self.addresses: dict[int, int] = {}
        """On the device, by the argument's position."""
        self._outputs: list[_Output] = []
        outputs = [buffers[position] for position in written]
        for low, high in _merged(buffer.storage for buffer in buffers.values()):
            padding = low % _ALIGNMENT + (_ALIGNMENT if low == high else 0)
            start = cleanup.enter_context(memory.temporary(context, padding + high - low, stream)) + padding
            for position, buffer in buffers.items():
                if low <= buffer.storage[0] and buffer.storage[1] <= high:
                    self.addresses[position] = buffer.address + start - low
            if low == high:
                continue
            inside = [each for each in outputs if low <= each.storage[0] < each.storage[1] <= high]
            # Another thread may be writing the rest of a view's storage, and must not be undone.
            is_shared = any(each.extent != each.storage for each in inside)
            snapshot = _bytes_at(low, high).copy() if is_shared else None
            source = low if snapshot is None else snapshot.ctypes.data
            driver.call("cuMemcpyHtoDAsync", start, source, high - low, stream)
            for first, end in _merged(each.storage for each in inside):
                before = None if snapshot is None else snapshot[first - low : end - low]
                self._outputs.append(_Output(first, end, start - low, before))

    def copy_back(self) -> None:
        """The kernel must have finished."""
        for output in self._outputs:
            host = _bytes_at(output.low, output.high)
            result = host if output.before is None else np.empty_like(host)
            address = output.low + output.shift
            driver.call("cuMemcpyDtoHAsync", result.ctypes.data, address, host.size, self._stream)
            driver.call("cuStreamSynchronize", self._stream)
            if output.before is not None:
                np.copyto(host, result, where=result != output.before)
