"""Device arrays that another process owns."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tegula.cuda import driver
from tegula.cuda.arrays import DeviceNDArray, checked_dtype
from tegula.cuda.contexts import current_context
from tegula.cuda.layouts import Layout
from tegula.errors import CudaError

_HANDLE_BYTES, _LAZY_PEER_ACCESS = 64, 1


class _Mapping:
    def __init__(self, handle: bytes) -> None:
        if len(handle) != _HANDLE_BYTES:
            raise ValueError(f"an IPC handle has {_HANDLE_BYTES} bytes, not {len(handle)}")
        self.context, native = current_context(), driver.api().CUipcMemHandle()
        ctypes.memmove(native.getPtr(), handle, _HANDLE_BYTES)
        address = self.address = int(driver.call("cuIpcOpenMemHandle", native, _LAZY_PEER_ACCESS))

        def unmap() -> None:
            driver.call("cuCtxSynchronize")
            driver.call("cuIpcCloseMemHandle", address)

        self.close = self.context.own(self, unmap)


@dataclass
class IpcArrayHandle:
    """Can be pickled. In another process, `with handle as array:` gives a view of the same memory."""

    handle: bytes
    """The driver's handle of the whole allocation."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    offset: int
    """Bytes from the allocation's start to the first element."""
    _close: Callable[[], object] | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def export(cls, layout: Layout, dtype: np.dtype) -> IpcArrayHandle:
        base = int(driver.call("cuMemGetAddressRange", layout.address)[0])
        native = driver.call("cuIpcGetMemHandle", base)
        handle = ctypes.string_at(native.getPtr(), _HANDLE_BYTES)
        return cls(handle, layout.shape, layout.strides, dtype, layout.address - base)

    def __reduce__(self) -> Any:
        return IpcArrayHandle, (self.handle, self.shape, self.strides, self.dtype, self.offset)

    def open(self) -> DeviceNDArray:
        if self._close is not None:
            raise CudaError("the IPC handle is already open")
        mapping = _Mapping(self.handle)
        layout = Layout(self.offset, self.shape, self.strides, self.dtype.itemsize)
        size = driver.call("cuMemGetAddressRange", mapping.address)[1]
        if layout.extent[0] < 0 or layout.extent[1] > size:
            mapping.close()
            raise ValueError(f"the array spans bytes {layout.extent}, but the shared memory has {size}")
        self._close = mapping.close
        return DeviceNDArray(layout.moved(mapping.address), self.dtype, mapping.context, mapping)

    def close(self) -> None:
        """Waits for the GPU, and makes the array from `open` invalid."""
        if self._close is not None:
            self._close()
            self._close = None

    def __enter__(self) -> DeviceNDArray:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextlib.contextmanager
def open_ipc_array(
    handle: Any, shape: Any, dtype: Any, strides: Any = None, offset: int = 0
) -> Iterator[DeviceNDArray]:
    """A view of another process's memory, from the 64 bytes of its `CUipcMemHandle`."""
    element = checked_dtype(dtype)
    layout = Layout.describe(shape, element.itemsize, strides, "C")
    with IpcArrayHandle(bytes(handle), layout.shape, layout.strides, element, offset) as array:
        yield array
