"""Arrays of any framework as `Buffer`s, with no copy, each with the storage that it is a view of."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tegula.arguments import pointers
from tegula.backends.interface import Buffer
from tegula.byte_ranges import ByteRange
from tegula.dlpack import CUDA_DEVICE_TYPES, HOST_DEVICE_TYPES, read_capsule
from tegula.elements import BY_ARRAY_NAME, BY_SIGNATURE
from tegula.errors import CudaError
from tegula.language import dtypes

_LEGACY_STREAM = 1
_MOST_BASES = 64
_NO_MEMORY = "is a tensor with no memory. To trace a launch, wrap it in tegula.frameworks.torch.custom_op"


class Unusable(Exception):
    """Why an argument cannot be passed. The caller adds its name."""


def element_type(name: str) -> str:
    if name not in BY_ARRAY_NAME:
        raise Unusable(f"has elements of type {name}, which kernels do not have")
    return BY_ARRAY_NAME[name].signature


def numpy_dtype(spelled: str) -> np.dtype[Any]:
    """The inverse of `element_type`."""
    return BY_SIGNATURE[spelled].numpy


@functools.cache
def _numpy_element_type(dtype: np.dtype[Any]) -> str:
    """Cached, since NumPy takes microseconds to work out a dtype's name."""
    if not dtype.isnative:
        raise Unusable("is byte-swapped: convert it with .astype(array.dtype.newbyteorder('='))")
    return element_type(dtype.name)


def span_of(address: int, shape: Sequence[int], byte_strides: Sequence[int] | None, size: int) -> ByteRange:
    if 0 in shape:
        return address, address
    if byte_strides is None:
        return address, address + size * math.prod(shape)
    low, high = address, address + size
    for count, stride in zip(shape, byte_strides, strict=True):
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    return low, high


def _extent(address: int, shape: Sequence[int], byte_strides: Sequence[int] | None, size: int) -> ByteRange:
    if 0 in shape:
        return address, address
    if address % size:
        raise Unusable(f"is not aligned to its {size}-byte elements, as in a mapped file: copy or clone it")
    if any(count > 1 and stride % size for count, stride in zip(shape, byte_strides or (), strict=False)):
        raise Unusable(f"has strides that are not multiples of its {size}-byte elements")
    return span_of(address, shape, byte_strides, size)


def _storage(array: Any, extent: ByteRange) -> ByteRange:
    """`extent`, widened by each of the array's bases. `Dispatch/Arrays.cpp` takes the same steps."""
    low, high = extent
    for _ in range(_MOST_BASES):
        if (array := _base_of(array)) is None:
            break
        # A base may be other memory, such as the original of a copy that NumPy will write back.
        if (found := _bytes_of_base(array)) is not None and found[0] <= extent[0] <= found[1]:
            low, high = min(low, found[0]), max(high, found[1])
    return low, high


def _base_of(value: Any) -> Any:
    if isinstance(value, memoryview):
        return value.obj
    return value.owner if _is_a(value, "tegula.cuda", "DeviceNDArray") else getattr(value, "base", None)


def _bytes_of_base(base: Any) -> ByteRange | None:
    if isinstance(base, np.ndarray):
        return np.lib.array_utils.byte_bounds(base)
    if _is_a(base, "torch", "Tensor"):
        storage = base.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if _is_a(base, "tegula.cuda.memory", "Allocation"):
        return base.address, base.address + base.size
    with contextlib.suppress(BufferError, TypeError, ValueError):  # It has no contiguous buffer.
        return np.lib.array_utils.byte_bounds(np.frombuffer(base, np.uint8))
    # Only its layout is read, since a base may have elements of a type that kernels do not.
    if (interface := getattr(base, "__cuda_array_interface__", None)) is not None:
        size = np.dtype(interface["typestr"]).itemsize
        return span_of(interface["data"][0], interface["shape"], interface.get("strides"), size)
    if hasattr(base, "__dlpack__"):
        with contextlib.suppress(Unusable):
            view = read_capsule(_capsule_of(base))
            return span_of(view.address, view.shape, view.byte_strides, view.itemsize)
    return None


def _is_a(value: Any, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, nothing is an instance of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_numpy(array: np.ndarray) -> Buffer:
    if hasattr(array, "mask"):
        raise Unusable("is a masked array, whose mask a kernel cannot see: pass `.data` or `.filled()`")
    dtype, address = _numpy_element_type(array.dtype), array.ctypes.data
    extent = _extent(address, array.shape, array.strides, array.itemsize)
    return Buffer(address, dtype, None, extent, _storage(array, extent), not array.flags.writeable, array)


def _from_torch(tensor: Any) -> Buffer:
    torch = sys.modules["torch"]
    if tensor.device.type == "meta":
        raise Unusable(_NO_MEMORY)
    if tensor.device.type not in ("cpu", "cuda"):
        raise Unusable(f"is on the device {tensor.device}, where kernels cannot run")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unusable("is a sparse, nested or lazily negated tensor, whose memory does not hold its values")
    dtype, size = element_type(str(tensor.dtype).removeprefix("torch.")), tensor.element_size()
    try:
        storage = tensor.untyped_storage()
        address = tensor.data_ptr() if storage.device.type != "meta" else 0
    except RuntimeError as error:
        raise Unusable(f"{_NO_MEMORY} ({error})") from None
    if not address and tensor.numel():
        raise Unusable(_NO_MEMORY)
    extent = _extent(address, tensor.shape, [stride * size for stride in tensor.stride()], size)
    # An empty tensor's address is null, even if it is a view.
    bounds = (storage.data_ptr(), storage.data_ptr() + storage.nbytes()) if tensor.numel() else extent
    if tensor.device.type == "cpu":
        return Buffer(address, dtype, None, extent, bounds, False, tensor)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return Buffer(address, dtype, tensor.device.index, extent, bounds, False, tensor, stream)


def _from_device_array(array: Any) -> Buffer:
    """Ours say more than the CUDA interface can, such as what they are a view of, and say it sooner."""
    cuda, layout = sys.modules["tegula.cuda"], array.layout
    array.context.check_open()
    extent = _extent(layout.address, layout.shape, layout.strides, layout.itemsize)
    storage = _storage(array, extent)
    stream = cuda.streams.handle_of(array.stream) or _LEGACY_STREAM
    dtype = _numpy_element_type(array.dtype)
    return Buffer(layout.address, dtype, array.device.id, extent, storage, array.readonly, array, stream)


def _device_of(array: Any, address: int) -> int:
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (0, 0)
    if kind in CUDA_DEVICE_TYPES:
        return int(ordinal)
    from tegula.cuda.interop import device_of_pointer

    return device_of_pointer(address)


def _from_cuda_array_interface(array: Any, interface: Any) -> Buffer:
    try:
        # The interface cannot spell bf16 or fp8, but such arrays have a NumPy dtype beside it.
        dtype = getattr(array, "dtype", None)
        dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
        element, (address, readonly) = _numpy_element_type(dtype), interface["data"]
        extent = _extent(address, interface["shape"], interface.get("strides"), dtype.itemsize)
    except (KeyError, TypeError, ValueError) as error:
        raise Unusable(f"has a malformed __cuda_array_interface__ ({error!r})") from None
    if interface.get("mask") is not None:
        raise Unusable("is a masked array, whose mask a kernel cannot see")
    device, storage = _device_of(array, address), _storage(array, extent)
    return Buffer(address, element, device, extent, storage, bool(readonly), array, interface.get("stream"))


def _capsule_of(array: Any) -> Any:
    try:
        try:
            return array.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:
            return array.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise Unusable(f"refused to share its memory: {error}") from None


def _from_dlpack(array: Any) -> Buffer:
    kind, ordinal = array.__dlpack_device__()
    if kind not in HOST_DEVICE_TYPES + CUDA_DEVICE_TYPES:
        raise Unusable(f"is on a device of DLPack type {int(kind)}, where kernels cannot run")
    capsule = _capsule_of(array)
    view = read_capsule(capsule)
    dtype, extent = (
        element_type(view.dtype),
        _extent(view.address, view.shape, view.byte_strides, view.itemsize),
    )
    # Asked for no stream, a producer makes its data ready on the legacy one.
    device, stream = (ordinal, _LEGACY_STREAM) if kind in CUDA_DEVICE_TYPES else (None, None)
    storage = _storage(array, extent)
    # JAX speaks the older DLPack, which cannot say that memory is read-only.
    readonly = view.readonly or isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
    return Buffer(view.address, dtype, device, extent, storage, readonly, (array, capsule), stream)


def _pointee(dtype: Any) -> str:
    if isinstance(dtype, dtypes.dtype):
        return dtypes.spell_type(dtype)
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    return name if name in BY_SIGNATURE else element_type(name)


def _read_pointer(pointer: Any) -> tuple[int, str]:
    number, dtype = pointer.data_ptr(), _pointee(pointer.dtype)
    if not isinstance(number, (int, np.integer)) or not 0 <= number < 1 << 64:
        raise Unusable(f"has a data_ptr() of {number!r}, which is no address")
    return _extent(int(number), (), None, _itemsize(dtype))[0], dtype


def as_address(pointer: Any) -> pointers.Address:
    """Of an object with `data_ptr()` and `dtype`."""
    number, dtype = _read_pointer(pointer)
    address = pointers.Address(number)
    address.dtype, address.device = dtype, None
    if number and pointers.may_be_on_a_gpu(pointer):
        from tegula.cuda.interop import device_of_pointer

        with contextlib.suppress(CudaError):  # The driver does not know it, so it is the host's.
            address.device = device_of_pointer(number)
    return address


@functools.cache
def _itemsize(spelled: str) -> int:
    return max(1, dtypes.parse_type(spelled).itemsize)


def _from_pointer(pointer: Any) -> Buffer | None:
    """A view of the array that it holds. None if it holds none that it points into."""
    address, dtype = _read_pointer(pointer)
    size = _itemsize(dtype)
    for held in pointers.held_by(pointer):
        with contextlib.suppress(Unusable):
            array = _from_array(held)
            if array is not None and array.storage[0] <= address <= array.storage[1]:
                low, high = array.storage
                layout = pointers.layout_of(pointer, size)
                start, end = _extent(address, *layout, size) if layout else (address, high)
                extent = max(low, start), min(high, end)
                return array._replace(address=address, dtype=dtype, extent=extent, owner=pointer)
    return None


def as_buffer(value: Any) -> Buffer | None:
    """None if `value` is no array, or a pointer into unknown memory."""
    buffer = _from_array(value)
    return _from_pointer(value) if buffer is None and pointers.is_pointer(value) else buffer


def _from_array(value: Any) -> Buffer | None:
    if isinstance(value, Buffer):
        return value
    if _is_a(value, "tegula.cuda", "DeviceNDArray"):
        return _from_device_array(value)
    # Mapped and managed arrays are NumPy's too, but a GPU can use them where they are.
    if isinstance(value, np.ndarray) and not hasattr(value, "__cuda_array_interface__"):
        return _from_numpy(value)
    if _is_a(value, "torch", "Tensor"):
        return _from_torch(value)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_array_interface(value, interface)
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value)
    return None
