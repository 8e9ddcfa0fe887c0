"""Users' Python that runs while a kernel compiles, and that was written for Triton's values.

There a constant is wrapped in `constexpr`, a tuple has `.values`, and each builtin is handed `_semantic`.
Our own builtins take plain values, so values are converted on the way out and back.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tegula.language import groups
from tegula.language.constants import base_value, constexpr, rebuild_sequence, unwrap
from tegula.language.tiles import tensor
from tegula.language.tracing import CONTEXT_KEYWORDS, active, may_be_wrapped

_Function = TypeVar("_Function", bound=Callable[..., Any])


class WrappedConstant(constexpr):
    """Triton hands a dtype over bare or wrapped, as the caller spelt it, so this serves as either."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)

    def __len__(self) -> int:
        return len(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)


class _Size(int, constexpr):
    """Wrapped for an extension, and still an integer to the builtins that get its tile back."""

    __repr__ = int.__repr__


def wrap(value: Any) -> Any:
    if isinstance(value, tensor):
        seen = tensor(value.handle, value.type, value.known)
        seen.shape, seen.numel = groups.tuple([_Size(int(n)) for n in value.shape]), _Size(int(value.numel))
        return seen
    if isinstance(value, (tuple, list)):
        items = [wrap(item) for item in value]
        return rebuild_sequence(value, items) if hasattr(value, "_fields") else groups.tuple(items)
    return value if isinstance(value, (base_value, slice)) else WrappedConstant(value)


def builtin(fn: _Function) -> _Function:
    """Lets kernels call a Python function, which gets `_semantic` and `_generator` if it names them."""
    fn.__triton_builtin__ = True  # type: ignore[attr-defined]
    return fn


def is_extension(function: Any) -> bool:
    return getattr(function, "__triton_builtin__", False) is True


def context_for(function: Callable[..., Any]) -> dict[str, Any]:
    """The keywords that stand for the compiler, of those that `function` names. On the host they are None."""
    from tegula.language.semantic import Generator, TritonSemantic

    makers = {"_semantic": TritonSemantic, "_generator": Generator}
    # A decorator may take the keyword itself, or pass it on to what it wraps.
    named = {
        name for deep in (False, True) for name in inspect.signature(function, follow_wrapped=deep).parameters
    }
    return {name: make() if active.get(None) else None for name, make in makers.items() if name in named}


def call_extension(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    keywords = {name: wrap(value) for name, value in kwargs.items()}
    context = context_for(function)
    return among_wrapped(function, *map(wrap, args), **keywords, **context)


def among_wrapped(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls Python that may pass wrapped constants to our builtins."""
    token = may_be_wrapped.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        may_be_wrapped.reset(token)


def call_from_extension(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls one of our builtins. A caller that passes `_semantic` expects Triton's values back."""
    keywords = {name: unwrap(value) for name, value in kwargs.items() if name not in CONTEXT_KEYWORDS}
    token = may_be_wrapped.set(False)
    try:
        result = function(*unwrap(args), **keywords)
    finally:
        may_be_wrapped.reset(token)
    return result if result is None or len(keywords) == len(kwargs) else wrap(result)
