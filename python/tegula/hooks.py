"""Functions that Tegula calls as it compiles, loads and launches. `docs/runtime.md` lists their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Allocator: TypeAlias = Callable[[int, int, int | None], Any]


class HookChain:
    """Functions to call in the order of adding, or the reverse for the end of a pair. False when empty."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Callable[..., Any]] = []
        self.reversed = reversed

    def add(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"a hook must be callable, but is {func!r}")
        if func not in self.calls:
            self.calls.append(func)

    def remove(self, func: Callable[..., Any]) -> None:
        if func in self.calls:
            self.calls.remove(func)

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        """Calls every hook, and tells whether any returned True."""
        results = [hook(*args, **kwargs) for hook in self.calls[:: -1 if self.reversed else 1]]
        return any(result is True for result in results)


before_compile = HookChain()
after_compile = HookChain(reversed=True)
edit_stages = HookChain()
compile_listener = HookChain()
tuning_listener = HookChain()
before_load = HookChain()
after_load = HookChain(reversed=True)
before_launch = HookChain()
after_launch = HookChain(reversed=True)

_allocator: Allocator | None = None


def set_allocator(allocator: Allocator | None) -> None:
    """Has launches take device scratch from `allocator(size, alignment, stream).data_ptr()`."""
    global _allocator
    if allocator is not None and not callable(allocator):
        raise TypeError(f"an allocator must be callable, but is {allocator!r}")
    _allocator = allocator


def allocator() -> Allocator | None:
    return _allocator
