"""Pickles a launch for another process, keeping its arrays' strides and which of them share memory."""

from __future__ import annotations

import io
import sys
from typing import Any

import cloudpickle
import numpy as np

from tegula.errors import TuningError

_ALIGNMENT = 64


class _Storage:
    """Stands for an allocation, so that pickle sends it once however many views it has."""

    def __init__(self, content: np.ndarray) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_storage, (self.content.tobytes(), self.content.ctypes.data % _ALIGNMENT)


def _rebuild_storage(content: bytes, misalignment: int) -> np.ndarray:
    raw = np.empty(len(content) + _ALIGNMENT, np.uint8)
    start = (misalignment - raw.ctypes.data) % _ALIGNMENT
    storage = raw[start : start + len(content)]
    storage[:] = np.frombuffer(content, np.uint8)
    return storage


def _rebuild_array(storage: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, storage, offset, strides)


def _rebuild_tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return storage.new_empty(0, dtype=dtype).set_(storage.untyped_storage(), offset, shape, strides)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._storages: dict[Any, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
            root = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            if root.flags.forc:
                content = root.reshape(-1, order="A").view(np.uint8)
                storage = self._storages.setdefault(id(root), _Storage(content))
                offset = value.ctypes.data - root.ctypes.data
                return _rebuild_array, (storage, value.shape, value.dtype, offset, value.strides)
        torch = sys.modules.get("torch")
        if (
            torch
            and isinstance(value, torch.Tensor)
            and not any(value is each for each in self._storages.values())
        ):
            whole = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            storage = self._storages.setdefault((value.device, whole.data_ptr()), whole)
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            return _rebuild_tensor, (storage, value.dtype, *layout)
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise TuningError(
            f"the launch cannot be sent to a worker ({error}). Give `args` as a function that makes them."
        ) from error
    return file.getvalue()
