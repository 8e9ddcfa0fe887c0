"""What a kernel may call besides jit functions: builtins of the language, and some of Python's."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tegula.language as tl
from tegula.errors import CompilationError, TegulaError
from tegula.frontend.frames import capture, plain
from tegula.language.tiles import describe, static_value, tensor
from tegula.language.tracing import is_builtin


def at_compile_time(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs Python on the user's constants, so whatever goes wrong is a mistake in the kernel."""
    try:
        return function(*args, **kwargs)
    except (TegulaError, RecursionError):
        raise
    except Exception as error:
        raise CompilationError(f"{type(error).__name__}: {error}") from None


def attribute(owner: Any, name: str) -> Any:
    if name == "value" and not hasattr(owner, name) and not isinstance(static_value(owner), tensor):
        return static_value(owner)  # Kernels written for wrapped constants unwrap them this way.
    try:
        value = getattr(owner, name)
    except AttributeError:
        subject = f"`{owner.__name__}`" if hasattr(owner, "__name__") else describe(owner)
        raise CompilationError(f"{subject} has no attribute `{name}`") from None
    ours = isinstance(owner, tuple) or type(owner).__module__.startswith("tegula.language")
    return plain(value) if ours else capture(name, value)


def _extreme(on_constants: Callable[..., Any], on_tiles: Callable[..., tensor]) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        items = values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
        if not any(isinstance(item, tensor) for item in items):
            return on_constants(*values, **options)
        return functools.reduce(functools.partial(on_tiles, **options), items)

    return choose


def _is_instance(value: Any, classes: Any) -> bool:
    wanted = classes if isinstance(classes, tuple) else (classes,)
    return isinstance(value, wanted) or (tl.constexpr in wanted and not isinstance(value, (tensor, tuple)))


def _get_attribute(owner: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not hasattr(owner, name) else attribute(owner, name)


def _conversion(python_type: type, dtype: tl.dtype) -> Callable[..., Any]:
    def convert(value: Any = 0) -> Any:
        value = static_value(value)
        if not isinstance(value, tensor):
            return python_type(value)
        return value if value.dtype.kind() == dtype.kind() else tl.cast(value, dtype)

    return convert


def _eager(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    return lambda *args, **kwargs: tuple(function(*args, **kwargs))


_PYTHON_BUILTINS: dict[Any, Callable[..., Any]] = {
    range: tl.range,
    min: _extreme(min, tl.minimum),
    max: _extreme(max, tl.maximum),
    abs: lambda x: tl.abs(x) if isinstance(x, tensor) else abs(x),
    bool: _conversion(bool, tl.int1),
    int: _conversion(int, tl.int32),
    float: _conversion(float, tl.float32),
    isinstance: _is_instance,
    getattr: _get_attribute,
    list: tuple,
    **{function: _eager(function) for function in (enumerate, zip, reversed, sorted)},
    **{function: function for function in (all, any, hasattr, len, round, slice, str, sum, tuple)},
}


def call_python(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if is_builtin(function):
        try:
            return plain(function(*args, **kwargs))
        except TypeError:
            check_arguments(function, args, kwargs)
            raise
    if isinstance(function, (type, types.BuiltinFunctionType)) and function in _PYTHON_BUILTINS:
        return plain(at_compile_time(_PYTHON_BUILTINS[function], *args, **kwargs))
    if isinstance(function, type) and issubclass(function, tuple):
        return at_compile_time(function, *args, **kwargs)
    if _is_pure(function):
        known = {name: static_value(value) for name, value in kwargs.items()}
        return plain(at_compile_time(function, *map(static_value, args), **known))
    if not callable(function):
        raise CompilationError(f"{describe(function)} cannot be called")
    name = getattr(function, "__name__", repr(function))
    raise CompilationError(f"a kernel cannot call `{name}`: it is neither a @jit function nor part of tl")


def _is_pure(function: Any) -> bool:
    """Whether this Python function is known to depend on its arguments alone."""
    if isinstance(function, type):
        return function is tl.constexpr or issubclass(function, (tl.dtype, enum.Enum))
    owner = getattr(function, "__self__", None)
    return (
        isinstance(owner, (tl.dtype, str, tuple, int, float)) or getattr(function, "__module__", "") == "math"
    )


def check_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name, defaults included."""
    signature = getattr(function, "signature", None) or inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise CompilationError(f"cannot call {function.__name__}({takes}): {error}") from None
    bound.apply_defaults()
    return bound.arguments
