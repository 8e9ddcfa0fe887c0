"""`triton.runtime._allocation`: a view of what `set_allocator` was given."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

from tegula import hooks
from tegula.errors import LaunchError


class Buffer(Protocol):
    def data_ptr(self) -> int: ...


class Allocator(Protocol):
    def __call__(self, size: int, alignment: int, stream: int | None) -> Buffer: ...


class NullAllocator:
    """Stands for none. Launches then take their scratch memory from Tegula's own pool."""

    def __call__(self, size: int, alignment: int, stream: int | None) -> NoReturn:
        raise LaunchError("no allocator was given to set_allocator")


_NULL_ALLOCATOR = NullAllocator()


class _ChosenAllocator:
    """It has the methods of a context variable, but one value for all threads."""

    def get(self) -> Any:
        return hooks.allocator() or _NULL_ALLOCATOR

    def set(self, allocator: Any) -> Any:
        before = self.get()
        hooks.set_allocator(None if isinstance(allocator, NullAllocator) else allocator)
        return before

    reset = set


_allocator = _ChosenAllocator()
