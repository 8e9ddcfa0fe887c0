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

    def add(self, hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise TypeError(f"a hook must be callable, but is {hook!r}")
        if hook not in self.calls:
            self.calls.append(hook)

    def remove(self, hook: Callable[..., Any]) -> None:
        if hook in self.calls:
            self.calls.remove(hook)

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
before_load = HookChain()
after_load = HookChain(reversed=True)
before_launch = HookChain()
after_launch = HookChain(reversed=True)

_allocator: Allocator | None = None


def set_allocator(allocate: Allocator | None) -> None:
    """Has launches take device scratch from `allocate(size, alignment, stream).data_ptr()`."""
    global _allocator
    if allocate is not None and not callable(allocate):
        raise TypeError(f"an allocator must be callable, but is {allocate!r}")
    _allocator = allocate


def allocator() -> Allocator | None:
    return _allocator
