"""Arguments that stand for something else: users' own types, reinterpreted arrays and mock ones."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tegula import settings
from tegula.arguments.buffers import Unusable, as_address, as_buffer, element_type
from tegula.arguments.pointers import Address, is_pointer, torch_has_a_gpu
from tegula.backends.interface import Buffer
from tegula.errors import ArgumentError
from tegula.language import dtypes
from tegula.language.host import TensorDescriptor

_adapters: dict[type, Callable[[Any], Any]] = {}


def register_adapter(kind: type, convert: Callable[[Any], Any] | None) -> None:
    """Has every launch pass `convert(value)` for an instance of `kind`. None removes the adapter.

    The result is an array, a number, or a tuple or named tuple of arguments.
    """
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] in ("builtins", "numpy", "torch"):
        raise ArgumentError(f"an adapter is for a class of your own, not for {kind!r}")
    if convert is None:
        _adapters.pop(kind, None)
    else:
        _adapters[kind] = convert
    settings.note_change()  # Warm launches have remembered what to do with each type.


def adapt(value: Any) -> Any:
    for kind in type(value).__mro__:
        if kind in _adapters:
            return _adapters[kind](value)
    return value


def adapter_for(kind: type) -> Callable[[Any], Any] | None:
    return next((_adapters[each] for each in kind.__mro__ if each in _adapters), None)


def as_dtype(given: Any) -> dtypes.dtype:
    """Our dtype for one of ours, NumPy's or PyTorch's."""
    if isinstance(given, dtypes.dtype):
        return given
    try:
        name = str(given).removeprefix("torch.") if _is_torch_dtype(given) else np.dtype(given).name
        return dtypes.parse_type(element_type(name))
    except (TypeError, Unusable):
        raise ArgumentError(f"{given!r} is not an element type that kernels have") from None


def _is_torch_dtype(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].dtype)


class MockTensor:
    """Stands for an aligned array that overlaps no other, so that `warmup` needs no memory.

    `device` is "cpu", "cuda" or "cuda:1". By default, PyTorch's current GPU or else the host.
    """

    def __init__(self, dtype: Any, shape: Sequence[int] | None = None, device: Any = None) -> None:
        self.dtype = dtype
        self.shape = [1] if shape is None else shape
        self.device = device

    @staticmethod
    def wrap_dtype(arg: Any) -> Any:
        """A mock for a framework's dtype, and anything else as it is."""
        is_numpy = isinstance(arg, np.dtype) or (isinstance(arg, type) and issubclass(arg, np.generic))
        return MockTensor(arg) if is_numpy or _is_torch_dtype(arg) else arg

    def stride(self, axis: int | None = None) -> Any:
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return strides if axis is None else strides[axis]

    @staticmethod
    def data_ptr() -> int:
        return 0

    ptr_range = data_ptr

    def _buffer(self) -> Buffer:
        element, torch = as_dtype(self.dtype), sys.modules.get("torch")
        kind, _, ordinal = str(self.device).partition(":")
        device = int(ordinal or 0) if kind == "cuda" else None
        if self.device is None and settings.target is None and torch and torch_has_a_gpu():
            device = torch.cuda.current_device()
        extent = 0, math.prod(self.shape) * max(1, element.itemsize)
        return Buffer(0, dtypes.spell_type(element), device, extent, extent, False, self)


def is_mock(buffer: Buffer) -> bool:
    return isinstance(buffer.owner, MockTensor)


class TensorWrapper:
    """An array that kernels see with another element type. Other attributes are those of `base`."""

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base = base
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if name == "base" or name.startswith("__"):  # The array protocols would give the old type away.
            raise AttributeError(name)
        found = getattr(self.base, name)
        if name not in ("cpu", "cuda", "to", "clone", "copy", "new_empty"):
            return found
        return lambda *args, **kwargs: TensorWrapper(found(*args, **kwargs), self.dtype)

    def __repr__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base!r})"

    def copy_(self, other: Any) -> TensorWrapper:
        self.base.copy_(getattr(other, "base", other) if isinstance(other, TensorWrapper) else other)
        return self

    def _buffer(self) -> Buffer | Address:
        base, element = adapt(self.base), as_dtype(self.dtype)
        if (buffer := as_buffer(base)) is None and is_pointer(base):
            return as_address(SimpleNamespace(data_ptr=base.data_ptr, dtype=element))
        if buffer is None:
            raise Unusable(f"wraps a {type(self.base).__name__}, which is no array")
        if buffer.address % max(1, element.itemsize):
            raise Unusable(f"is not aligned to its {element.itemsize}-byte elements")
        return buffer._replace(dtype=dtypes.spell_type(element))


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """The same memory, with elements of `dtype`."""
    as_dtype(dtype)
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if not hasattr(base, "dtype"):
        raise ArgumentError(f"cannot reinterpret a {type(base).__name__}: it is no array")
    return base if type(base.dtype) is type(dtype) and base.dtype == dtype else TensorWrapper(base, dtype)


_adapters[MockTensor] = MockTensor._buffer
_adapters[TensorWrapper] = TensorWrapper._buffer
_adapters[TensorDescriptor] = TensorDescriptor.parts
