"""Lets trials write to memory without the caller ever finding out.

Trials normally run on private copies, so that not even another thread sees them. Code that is handed the
caller's own arrays, such as a hook, needs them to run in place; then the copy is what restores them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.backends.interface import Buffer

_PAGE = 4096


class _Region(NamedTuple):
    low: int
    high: int
    device: int | None
    copy: int
    """The copy's address. It has the same offset in its page, so alignment and cache sets carry over."""
    owner: Any


class Sandbox:
    def __init__(
        self, written: Sequence[Buffer], everything: Sequence[Buffer], stream: int | None, in_place: bool
    ) -> None:
        self._stream, self.in_place = stream, in_place
        # A kernel may step outside a view, and two arguments may be views of one storage.
        dirty = {buffer.storage for buffer in written}
        self._regions = [
            _Region(low, high, device, *_allocate(low, high - low, device))
            for low, high, device in _merge([*everything, *written])
            if any(low <= start < end <= high for start, end in dirty)
        ]
        self._writable = _merge(written)
        for region in self._regions:
            self._copy(region.copy, region.low, region.high - region.low, region.device)

    def relocate(self, value: Any) -> Any:
        """What a trial gets in place of one of the caller's values."""
        if (
            self.in_place
            or not isinstance(value, Buffer)
            or (region := self._holding(*value.storage)) is None
        ):
            return value
        shift = region.copy - region.low
        extent, storage = ((low + shift, high + shift) for low, high in (value.extent, value.storage))
        return value._replace(
            address=value.address + shift, extent=extent, storage=storage, owner=region.owner
        )

    def restore(self) -> None:
        """Makes the memory that trials use what the caller's was."""
        for low, high, device in self._writable:
            if region := self._holding(low, high):
                copy = region.copy + low - region.low
                self._copy(*((low, copy) if self.in_place else (copy, low)), high - low, device)

    def close(self) -> None:
        if self.in_place:
            self.restore()
        for device in {region.device for region in self._regions if region.device is not None}:
            from tegula.tuning import gpu

            gpu.finish(device, self._stream)

    def _holding(self, low: int, high: int) -> _Region | None:
        return next((each for each in self._regions if each.low <= low < high <= each.high), None)

    def _copy(self, destination: int, source: int, size: int, device: int | None) -> None:
        if device is None:
            ctypes.memmove(destination, source, size)
        else:
            from tegula.tuning import gpu

            gpu.copy(destination, source, size, device, self._stream)


def _merge(buffers: Iterable[Buffer]) -> list[tuple[int, int, int | None]]:
    merged: list[tuple[int, int, int | None]] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.storage):
        low, high = buffer.storage
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1]), buffer.device
        elif low < high:
            merged.append((low, high, buffer.device))
    return merged


def _allocate(original: int, size: int, device: int | None) -> tuple[int, Any]:
    if device is None:
        owner: Any = np.empty(size + _PAGE, np.uint8)
        start = owner.ctypes.data
    else:
        from tegula.tuning import gpu

        start, owner = gpu.allocate(size + _PAGE, device)
    return start + (original - start) % _PAGE, owner
