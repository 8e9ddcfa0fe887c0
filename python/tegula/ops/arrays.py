"""The little that launch code needs of an array, for NumPy and PyTorch alike."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tegula.errors import ArgumentError
from tegula.targets import forces_gpu

if TYPE_CHECKING:
    from tegula.cuda import Device

Array: TypeAlias = Any

_FLOATS = ("float32", "float16", "bfloat16")
_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14

allocations: ContextVar[list[Array] | None] = ContextVar("allocations", default=None)
"""If set, it gathers what `empty` makes. Only kernels may write those, or a replay would miss it."""


@functools.cache
def _spell(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_name(array: Array) -> str:
    return _spell(array.dtype)


def empty(like: Array, shape: Sequence[int] | None = None, dtype: str | None = None) -> Array:
    """A new contiguous array beside `like`, by default of its shape and type."""
    array = _allocate(like, shape, dtype)
    if (made := allocations.get()) is not None:
        made.append(array)
    return array


def _allocate(like: Array, shape: Sequence[int] | None, dtype: str | None) -> Array:
    is_tensor = not isinstance(like, np.ndarray)
    if is_tensor and shape is None and dtype is None:
        torch = sys.modules["torch"]
        return torch.empty_like(like, memory_format=torch.contiguous_format)
    shape = like.shape if shape is None else shape
    if is_tensor:
        return like.new_empty(shape, dtype=dtype and getattr(sys.modules["torch"], dtype))
    # NumPy aligns to 16 bytes, so that every full-width store could straddle two cache lines.
    element = np.dtype(dtype or like.dtype)
    if (size := math.prod(shape) * element.itemsize) < _WORTH_ALIGNING:
        return np.empty(shape, element)
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, element, raw, -raw.ctypes.data % _CACHE_LINE)


def zeros(like: Array, shape: Sequence[int] | None = None, dtype: str | None = None) -> Array:
    array = _allocate(like, shape, dtype)
    array[...] = 0
    return array


def strides(array: Array) -> tuple[int, ...]:
    """In elements."""
    if not isinstance(array, np.ndarray):
        return tuple(array.stride())
    if any(stride % array.itemsize for stride in array.strides):
        raise ArgumentError(f"an array has the strides {array.strides}, which are not whole elements")
    return tuple(stride // array.itemsize for stride in array.strides)


def contiguous(array: Array) -> Array:
    if array is None:
        return None
    return np.asarray(array, order="C") if isinstance(array, np.ndarray) else array.contiguous()


def with_dense_rows(array: Array) -> Array:
    """The array, or a copy if its last axis has gaps."""
    return array if strides(array)[-1] == 1 else contiguous(array)


def as_matrix(array: Array) -> Array:
    """All axes but the last, as one."""
    if array.ndim == 2:
        return array
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_rows(array: Array) -> tuple[Array, int]:
    """A matrix with dense rows, and the distance from one to the next."""
    if array is None:
        return None, 0
    matrix = with_dense_rows(as_matrix(array))
    return matrix, strides(matrix)[0]


def is_real(array: Array) -> bool:
    """False while PyTorch only asks for shapes. They may be symbols, which choosing a tile would pin down."""
    if isinstance(array, np.ndarray):
        return True
    torch = sys.modules["torch"]
    return not array.is_meta and (
        type(array) is torch.Tensor or not isinstance(array, torch._subclasses.FakeTensor)
    )


def has_values(array: Array) -> bool:
    return is_real(array) and 0 not in array.shape


def runs_on_gpu(array: Array) -> bool:
    return forces_gpu() or getattr(array, "is_cuda", False)


def large_gpu_of(array: Array) -> Device | None:
    """The GPU of a 16-bit array, if it has 227 KB of shared memory and asynchronous dots."""
    if not runs_on_gpu(array) or dtype_name(array) == "float32":
        return None
    from tegula import cuda

    gpu = cuda.Device(array.device.index) if getattr(array, "is_cuda", False) else cuda.get_current_device()
    return gpu if gpu.target.capability in (90, 100, 103) else None


def suits_tma(matrix: Array) -> bool:
    """Whether its rows or its columns are dense, and each starts on a multiple of 16 bytes."""
    address = matrix.ctypes.data if isinstance(matrix, np.ndarray) else matrix.data_ptr()
    near, far = sorted(strides(matrix))
    return near == 1 and not (address | far * matrix.itemsize) % 16


def dot_precision(array: Array) -> str:
    """Full fp32, unless PyTorch's own matmul would use tf32 on this tensor."""
    if getattr(array, "is_cuda", False):
        matmul = sys.modules["torch"].backends.cuda.matmul
        if matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32:
            return "tf32"
    return "ieee"


def check_floats(op: str, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array is not None and _spell(array.dtype) not in _FLOATS:
            raise ArgumentError(
                f"`{name}` of {op} must be float32, float16 or bfloat16, but is {dtype_name(array)}"
            )


def check_shape(op: str, shape: Sequence[int], **arrays: Array) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != shape and tuple(array.shape) != tuple(shape):
            raise ArgumentError(
                f"`{name}` of {op} must have the shape {tuple(shape)}, but has {tuple(array.shape)}"
            )


def check_same_type(op: str, **arrays: Array) -> None:
    types = {name: dtype_name(array) for name, array in arrays.items() if array is not None}
    if len(set(types.values())) > 1:
        found = ", ".join(f"`{name}` is {dtype}" for name, dtype in types.items())
        raise ArgumentError(f"{op} needs one element type, but {found}")


def check_rank(op: str, lowest: int, highest: float = math.inf, **arrays: Array) -> None:
    for name, array in arrays.items():
        if not lowest <= array.ndim <= highest:
            count = f"{lowest} axes" if lowest == highest else f"{lowest} or more axes"
            raise ArgumentError(f"`{name}` of {op} must have {count}, but has the shape {tuple(array.shape)}")
