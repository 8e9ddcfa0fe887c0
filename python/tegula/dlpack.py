"""DLPack's structs, for Python. Nothing here consumes a capsule, so the capsule keeps the memory alive."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from tegula.elements import ELEMENTS

HOST_DEVICE_TYPES = (1, 3)  # kDLCPU, kDLCUDAHost
CUDA = 2
CUDA_DEVICE_TYPES = (CUDA, 13)  # The second is managed memory.

_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {each.dlpack_code: each.array for each in ELEMENTS if each.dlpack_code not in _SIZED_TYPES}
_NAMED_TYPES |= {14: "float8_e8m0fnu", 17: "float4_e2m1fn_"}  # The second comes in two lanes.
_READ_ONLY_FLAG = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class CapsuleView(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: list[int]
    byte_strides: list[int] | None
    readonly: bool


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    """Its tensor, in place, and whether that is read-only."""
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name != b"dltensor_versioned":
        return _Tensor.from_address(address), False
    versioned = _VersionedTensor.from_address(address)
    return versioned.tensor, bool(versioned.flags & _READ_ONLY_FLAG)


def relabel_capsule(capsule: Any, address: int, gpu: int, type_code: int) -> None:
    tensor, _ = _open(capsule)
    tensor.data, tensor.device[:], tensor.code = address, (CUDA, gpu), type_code


def read_capsule(capsule: Any) -> CapsuleView:
    tensor, readonly = _open(capsule)
    sized = f"{_SIZED_TYPES.get(tensor.code, f'DLPack code {tensor.code}, width ')}{tensor.bits}"
    dtype = _NAMED_TYPES.get(tensor.code, sized) + (f"x{tensor.lanes}" if tensor.lanes != 1 else "")
    size = max(1, tensor.bits // 8)
    strides = [stride * size for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    return CapsuleView((tensor.data or 0) + tensor.byte_offset, dtype, size, shape, strides, readonly)
