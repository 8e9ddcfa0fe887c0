"""Pickles a launch for another process, keeping its arrays' strides and which of them share memory."""

from __future__ import annotations

import contextlib
import io
import mmap
import sys
from typing import Any

import cloudpickle
import numpy as np

from tegula import byte_ranges
from tegula.arguments import Unusable, as_buffer
from tegula.backends.host_memory import bytes_at, readable_storage
from tegula.backends.interface import Buffer
from tegula.byte_ranges import ByteRange
from tegula.errors import TuningError
from tegula.tuning.views import is_tensor

_ALIGNMENT = 64
_BIG_BYTES = 64 << 20
"""Of a bigger storage only the views are sent. A trial reads zeros in the rest."""
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


class _Storage:
    """Stands for host memory, so that pickle sends it once however many views it has."""

    def __init__(self, span: ByteRange) -> None:
        self._span = span

    def __reduce__(self) -> tuple[Any, ...]:
        low, high = self._span
        content = bytes_at(low, high).tobytes() if high - low <= _BIG_BYTES else b""
        return _rebuild_storage, (high - low, low % _ALIGNMENT, content)


def _rebuild_storage(size: int, misalignment: int, content: bytes) -> np.ndarray:
    memory = mmap.mmap(-1, misalignment + size, mmap.MAP_PRIVATE | _NO_RESERVE)
    memory[misalignment : misalignment + len(content)] = content
    return np.frombuffer(memory, np.uint8, size, misalignment)


def _rebuild_host_view(storage: np.ndarray, start: int, content: bytes, offset: int, layout: Any) -> Any:
    storage[start : start + len(content)] = np.frombuffer(content, np.uint8)
    shape, dtype, strides = layout
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, storage, offset, strides)
    import torch

    return _rebuild_tensor(torch.from_numpy(storage), dtype, offset // dtype.itemsize, shape, strides)


def _rebuild_tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return storage.new_empty(0, dtype=dtype).set_(storage.untyped_storage(), offset, shape, strides)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._storages: dict[Any, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and value.device.type == "cuda":
            if any(value is each for each in self._storages.values()):
                return NotImplemented
            whole = value.new_empty(0, dtype=sys.modules["torch"].uint8).set_(value.untyped_storage())
            storage = self._storages.setdefault((value.device, whole.data_ptr()), whole)
            return _rebuild_tensor, (
                storage,
                value.dtype,
                value.storage_offset(),
                value.shape,
                value.stride(),
            )
        if type(value) in (np.ndarray, np.memmap) or is_tensor(value):
            with contextlib.suppress(Unusable):  # No kernel takes it, so it is a hook's or a grid's.
                buffer = as_buffer(value)
                if buffer and buffer.device is None and not byte_ranges.is_empty(buffer.extent):
                    return self._reduce_host_view(value, buffer)
        return super().reducer_override(value)

    def _reduce_host_view(self, value: Any, buffer: Buffer) -> Any:
        low, high = span = readable_storage(buffer)
        storage = self._storages.setdefault(span, _Storage(span))
        content = bytes_at(*buffer.extent).tobytes() if high - low > _BIG_BYTES else b""
        layout = tuple(value.shape), value.dtype, value.stride() if is_tensor(value) else value.strides
        return _rebuild_host_view, (storage, buffer.extent[0] - low, content, buffer.address - low, layout)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise TuningError(
            f"the launch cannot be sent to a worker ({error}). Give `args` as a function that makes them."
        ) from error
    return file.getvalue()
