"""Arrays over the memory of a `Buffer`, wherever a sandbox has put it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tegula.arguments import pointers
from tegula.arguments.buffers import numpy_dtype, span_of
from tegula.backends.host_memory import bytes_at
from tegula.backends.interface import Buffer
from tegula.dlpack import read_capsule
from tegula.errors import ArgumentError
from tegula.tuning import workspace
from tegula.tuning.workspace import Reservation


def layout_of(buffer: Buffer) -> tuple[Sequence[int], Sequence[int] | None, np.dtype[Any]]:
    """The shape, the strides in bytes (None if dense) and the type of the array that `buffer` describes."""
    owner, dtype = buffer.owner, numpy_dtype(buffer.dtype)
    shape: Sequence[int] = ((buffer.extent[1] - buffer.extent[0]) // dtype.itemsize,)
    strides: Sequence[int] | None = None
    size = dtype.itemsize
    if isinstance(owner, np.ndarray):
        shape, strides, size = owner.shape, owner.strides, owner.itemsize
    elif is_tensor(owner):
        size = owner.element_size()
        shape, strides = tuple(owner.shape), [stride * size for stride in owner.stride()]
    elif isinstance(owner, tuple):
        view = read_capsule(owner[1])
        shape, strides, size = view.shape, view.byte_strides, view.itemsize
    elif (interface := getattr(owner, "__cuda_array_interface__", None)) is not None:
        shape, strides, size = interface["shape"], interface.get("strides"), int(interface["typestr"][2:])
    # `reinterpret` may have changed the width.
    elif pointers.is_pointer(owner):
        told = pointers.layout_of(owner, size)
        if told is not None and span_of(buffer.address, *told, size) == buffer.extent:
            shape, strides = told
        else:
            shape = ((buffer.extent[1] - buffer.address) // size,)
    return shape, strides, dtype if size == dtype.itemsize else np.dtype(f"u{size}")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def elements(
    buffer: Buffer, stream: int | None, address: int | None = None, block: Reservation | None = None
) -> Any:
    """A NumPy or device array laid out like `buffer`: at its own address, or at one in `block`."""
    shape, strides, dtype = layout_of(buffer)
    address = buffer.address if address is None else address
    if buffer.device is None:
        if 0 in shape:
            return np.empty(shape, dtype)
        if block is not None:
            memory = block.owner.numpy() if is_tensor(block.owner) else block.owner
            return np.ndarray(shape, dtype, memory, address - block.address, strides)
        return np.ndarray(shape, dtype, bytes_at(*buffer.extent), address - buffer.extent[0], strides)
    from tegula import cuda
    from tegula.cuda.contexts import context_of
    from tegula.cuda.layouts import Layout

    layout = Layout.describe(shape, dtype.itemsize, strides, "C")._replace(address=address)
    owner = buffer.owner if block is None else block.owner
    return cuda.DeviceNDArray(layout, dtype, context_of(buffer.device), owner, stream or 0)


def tensor_like(tensor: Any, address: int, block: Reservation) -> Any:
    offset = (address - block.address) // tensor.element_size()
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(block.owner.untyped_storage(), offset, tensor.shape, tensor.stride())


def distinct(array: Any) -> Any:
    """Without the repeats of a broadcast axis, so that it can be assigned to."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def zero(array: Any) -> None:
    """For what `elements` returns."""
    if isinstance(array, np.ndarray) or not array.size or not array.is_c_contiguous():
        distinct(array)[...] = 0
    else:
        from tegula import cuda

        with array.context:
            cuda.memset(array.address, 0, array.nbytes, array.stream)


def zero_original(buffer: Buffer) -> None:
    if is_tensor(buffer.owner):
        buffer.owner.detach().zero_()  # So that autograd knows.
    elif hasattr(buffer.owner, "zero_"):
        buffer.owner.zero_()
    elif pointers.is_pointer(buffer.owner) and pointers.layout_of(buffer.owner, 1) is None:
        kind = type(buffer.owner).__name__
        raise ArgumentError(f"a {kind} in reset_to_zero needs `zero_()`, or `shape` and `stride()`")
    else:
        zero(elements(buffer, buffer.stream))


def saved(array: Any) -> Any:
    """A copy, for `put_back`."""
    if is_tensor(array):
        return array.detach().clone()
    return array.clone() if hasattr(array, "clone") else array.copy()


def put_back(array: Any, copy: Any) -> None:
    if hasattr(array, "clone"):
        (array.detach() if is_tensor(array) else array).copy_(copy)
    else:
        array[...] = copy


def zeros_on_gpu(shape: Sequence[int], dtype: np.dtype[Any], device: int, jax_device: Any = None) -> Any:
    """A device array that may be written, in the memory of `jax_device` if there is one."""
    from tegula import cuda
    from tegula.cuda.contexts import context_of
    from tegula.cuda.layouts import Layout

    layout = Layout.dense(shape, dtype.itemsize)
    size = max(1, layout.extent[1])
    block = workspace.from_jax(size, jax_device) if jax_device else workspace.allocate(size, device)
    array = cuda.DeviceNDArray(layout.moved(block.address), dtype, context_of(device), block.owner)
    zero(array)
    return array
