"""How builtins reach the kernel that is being compiled, without importing the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from tegula.errors import CompilationError

if TYPE_CHECKING:
    from tegula.ir import Builder
    from tegula.targets import Target

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class LanguageOptions(Protocol):
    """The compile options that change what a kernel means."""

    @property
    def debug(self) -> bool: ...
    @property
    def assertions(self) -> bool: ...
    @property
    def num_warps(self) -> int: ...
    @property
    def launch_pdl(self) -> bool: ...
    @property
    def sanitize_overflow(self) -> bool: ...
    @property
    def fp32_default(self) -> str | None: ...
    @property
    def default_dot_input_precision(self) -> str: ...
    @property
    def max_num_imprecise_acc_default(self) -> int | None: ...


class Tracer(Protocol):
    builder: Builder
    target: Target
    debug: bool
    options: LanguageOptions
    has_large_arrays: bool

    count_operation: Callable[..., None]
    """Raises once the kernel is too large."""

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Inlines a jit function, or calls a builtin."""


active: ContextVar[Tracer] = ContextVar("tracer")
may_be_wrapped: ContextVar[bool] = ContextVar("may_be_wrapped", default=False)
"""Whether users' Python is running, which may hold constants that are wrapped in `constexpr`."""
CONTEXT_KEYWORDS = frozenset({"_semantic", "_generator", "_builder"})
"""What builtins that were written for Triton pass on to those that they call."""


def tracer() -> Tracer:
    try:
        return active.get()
    except LookupError:
        raise CompilationError("this function works only inside a @tegula.jit kernel") from None


@overload
def builtin(function: _Class) -> _Class: ...
@overload
def builtin(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | Any]: ...
def builtin(function: Any) -> Any:
    """Lets kernels call a Python function. It runs at compile time, and emits what it stands for.

    The `Any` in its result lets a kernel assign a number to a variable that has held a tile.
    """
    if isinstance(function, type):
        return _marked(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not may_be_wrapped.get():
            return function(*args, **kwargs)
        from tegula.language.extensions import call_from_extension

        return call_from_extension(function, args, kwargs)

    return _marked(call)


def _marked(function: Any) -> Any:
    function.__tegula_builtin__ = True
    return function


def is_builtin(function: Any) -> bool:
    return getattr(function, "__tegula_builtin__", False) is True


def marks_signed_arithmetic() -> bool:
    """Whether a later pass needs `tile.signed` on the operations that are not meant to wrap."""
    return tracer().debug or tracer().has_large_arrays


def also_on_host(function: _Function) -> _Function:
    """A builtin that is plain Python arithmetic when no argument is a run-time value."""
    function.works_on_host = True  # type: ignore[attr-defined]
    return _marked(function)
