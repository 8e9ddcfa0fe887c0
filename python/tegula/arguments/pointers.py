"""Objects that have only `data_ptr()` and `dtype`, and how to find the memory that they point into."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from tegula.backends.interface import Buffer

# A wrapper of a wrapper of an array is as deep as libraries go.
_MOST_WRAPPERS = 3


class Address(int):
    """A pointer into memory of which nothing is known. It is passed as a pointer made from a number is."""

    dtype: str
    device: int | None
    """A CUDA ordinal, or None for host memory."""


def is_pointer(value: Any) -> bool:
    return callable(getattr(value, "data_ptr", None)) and hasattr(value, "dtype")


def may_be_on_a_gpu(pointer: Any) -> bool:
    """Only then is the CUDA driver worth loading, to ask it."""
    if (device := getattr(pointer, "device", None)) is not None:
        return str(device) != "cpu"
    return any(name in sys.modules for name in ("tegula.cuda", "cupy", "cuda.bindings")) or torch_uses_a_gpu()


def torch_has_a_gpu() -> bool:
    """To run a GPU library on the host, programs replace `torch.cuda.is_available`. The build still tells."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.backends.cuda.is_built() and torch.cuda.is_available())


def torch_uses_a_gpu() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.backends.cuda.is_built() and torch.cuda.is_initialized())


def as_empty_buffer(address: Address) -> Buffer:
    """Enough to place a launch by."""
    stream = None
    if address.device is not None and torch_uses_a_gpu():
        stream = sys.modules["torch"].cuda.current_stream(address.device).cuda_stream
    nothing = int(address), int(address)
    return Buffer(int(address), address.dtype, address.device, nothing, nothing, False, None, stream)


def layout_of(pointer: Any, itemsize: int) -> tuple[Sequence[int], Sequence[int] | None] | None:
    """Its shape, and its strides in bytes, if it tells them as a PyTorch tensor does."""
    try:
        shape = tuple(map(operator.index, pointer.shape))
        strides = [operator.index(each) * itemsize for each in pointer.stride()]
    except (AttributeError, TypeError):
        return None
    return (shape, strides) if len(shape) == len(strides) else None


def held_by(pointer: Any) -> Iterator[Any]:
    """The objects that it keeps, nearest first. One of them is usually the array that it points into."""
    level = [pointer]
    for _ in range(_MOST_WRAPPERS):
        level = [each for holder in level for each in _attributes(holder) if not isinstance(each, _PLAIN)]
        yield from level
        level = [each for each in level if is_pointer(each) or not callable(each)]


_PLAIN = (int, float, str, tuple, type, type(None), types.ModuleType)


def _attributes(holder: Any) -> Iterator[Any]:
    yield from getattr(holder, "__dict__", {}).values()
    slots = getattr(holder, "__slots__", ())
    yield from (getattr(holder, name, None) for name in ([slots] if isinstance(slots, str) else slots))
