"""What a kernel may call besides jit functions: builtins of the language, and some of Python's."""

from __future__ import annotations

import difflib
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import tegula.language as tl
from tegula import ir
from tegula.errors import CompilationError, TegulaError
from tegula.frontend.frames import capture, plain
from tegula.frontend.inspection import show
from tegula.frontend.limits import check_growth, checked_size
from tegula.frontend.purity import is_python_or_framework
from tegula.language.aggregates import Aggregate
from tegula.language.casts import to_numbers
from tegula.language.constants import base_type, base_value, rebuild_sequence
from tegula.language.extensions import among_wrapped, call_extension, is_extension
from tegula.language.groups import type_of_value
from tegula.language.source import SourceFunction
from tegula.language.tiles import Composite, constant_dtype, describe, ir_type, static_value, tensor
from tegula.language.tracing import is_builtin, tracer

_ABSENT = object()
_SCALAR = tensor(None, tl.int32)


def at_compile_time(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs Python on the user's constants, so whatever goes wrong is a mistake in the kernel."""
    check_growth(function, args)
    try:
        return checked_size(function(*args, **kwargs))
    except (TegulaError, RecursionError):
        raise
    except Exception as error:
        raise CompilationError(f"{type(error).__name__}: {error}") from None


def compile_time(value: Any) -> Any:
    """`value`, with each scalar that the compiler knows as a Python number."""
    if isinstance(value, (tuple, list)):
        return rebuild_sequence(value, [compile_time(item) for item in value])
    return static_value(value)


def attribute(owner: Any, name: str) -> Any:
    if type(owner) is types.ModuleType and name in vars(owner) and name[0] != "_":
        return capture(name, vars(owner)[name])
    if not hasattr(type(owner), name) and not isinstance(owner, (type, types.ModuleType, Composite)):
        # Kernels written for wrapped constants and tuples unwrap them this way.
        if name == "value" and not hasattr(owner, name) and not isinstance(static_value(owner), tensor):
            return static_value(owner)
        if name == "values" and isinstance(owner, tuple):
            return owner
        if name == "type" and not hasattr(owner, name):
            return type_of_value(owner)
        if isinstance(owner, (int, float)) and hasattr(_SCALAR, name):
            owner = tl.to_tensor(owner)
    if name.startswith("__") and name not in ("__name__", "__class__"):
        raise CompilationError(f"a kernel cannot read the attribute `{name}`")
    value = at_compile_time(among_wrapped, getattr, owner, name, _ABSENT)
    if value is _ABSENT:
        subject = f"`{owner.__name__}`" if hasattr(owner, "__name__") else describe(owner)
        similar = difflib.get_close_matches(name, [each for each in dir(owner) if each[0] != "_"], n=1)
        raise CompilationError(
            f"{subject} has no attribute `{name}`" + "".join(f": did you mean `{s}`?" for s in similar)
        )
    if isinstance(value, SourceFunction) and inspect.getattr_static(type(owner), name, None) is value:
        return types.MethodType(value, owner)
    ours = isinstance(owner, (tuple, base_value)) or type(owner).__module__.startswith("tegula.language")
    return plain(value) if ours else capture(name, value)


def special_method(owner: Any, name: str) -> Any:
    """What a user's class defines for an operator, bound to `owner`. None leaves the operator to Python."""
    if isinstance(owner, (int, float, tensor)):
        return None
    found = inspect.getattr_static(type(owner), name, None)
    is_ours = isinstance(found, SourceFunction) or is_extension(found)
    if is_ours or (isinstance(owner, Aggregate) and isinstance(found, types.FunctionType)):
        return types.MethodType(found, owner)
    return None


def _extreme(on_constants: Callable[..., Any], on_tiles: Callable[..., tensor]) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        items = values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
        if "key" in options or not any(isinstance(item, tensor) for item in items):
            return _with_key(on_constants)(*values, **options)
        options.pop("default", None)
        return functools.reduce(functools.partial(on_tiles, **options), items)

    return choose


def _is_instance(value: Any, classes: Any) -> bool:
    given = classes if isinstance(classes, tuple) else (classes,)
    wanted: tuple[Any, ...] = tuple({range: tl.range, list: tuple}.get(each, each) for each in given)
    return isinstance(value, wanted) or (tl.constexpr in wanted and not isinstance(value, (tensor, tuple)))


def _get_attribute(owner: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not hasattr(owner, name) else attribute(owner, name)


def _conversion(python_type: type, dtype: tl.dtype) -> Callable[..., Any]:
    def convert(value: Any = 0, *base: Any, **options: Any) -> Any:
        value = static_value(value)
        if not isinstance(value, tensor) or base or options:
            return python_type(value, *base, **options)
        if python_type is not bool:
            to_numbers(value, python_type.__name__)
        return value if value.dtype.kind() == dtype.kind() else tl.cast(value, dtype)

    return convert


def _on_known(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(
        *compile_time(args), **{k: compile_time(v) for k, v in kwargs.items()}
    )


def _with_key(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `key` be any function that a kernel may call."""

    def apply(*args: Any, key: Any = None, **options: Any) -> Any:
        def rank(item: Any) -> Any:
            return compile_time(item if key is None else tracer().call(key, (item,), {}))

        return function(*args, key=rank, **options)

    return apply


def _eager(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    return lambda *args, **kwargs: tuple(function(*args, **kwargs))


def _typed_handle(handle: Any, type: Any) -> tensor:
    wanted = ir_type(constant_dtype(type, "the type of a tensor"), getattr(type, "shape", ()))
    if not isinstance(handle, ir.Value) or handle.type != wanted:
        raise CompilationError(f"tl.tensor needs the `.handle` of a {type}, but found {describe(handle)}")
    return tensor(handle, type)


_PYTHON_BUILTINS: dict[Any, Callable[..., Any]] = {
    tensor: _typed_handle,
    range: tl.range,
    min: _extreme(min, tl.minimum),
    max: _extreme(max, tl.maximum),
    abs: lambda x: tl.abs(x) if isinstance(x, tensor) else abs(x),
    bool: _conversion(bool, tl.int1),
    int: _conversion(int, tl.int32),
    float: _conversion(float, tl.float32),
    isinstance: _is_instance,
    getattr: _get_attribute,
    print: show,
    divmod: lambda a, b: (a // b, a % b),
    pow: operator.pow,
    type: lambda value: type(value),
    list: tuple,
    sorted: _eager(_with_key(sorted)),
    **{function: _eager(function) for function in (enumerate, zip, reversed)},
    **{function: _on_known(function) for function in (round, str)},
    **{function: function for function in (all, any, hasattr, len, slice, sum, tuple)},
}


def call_python(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not callable(function):
        raise CompilationError(f"{describe(function)} cannot be called")
    if is_builtin(function):
        on_host = getattr(function, "works_on_host", False)
        if on_host and not any(isinstance(value, tensor) for value in (*args, *kwargs.values())):
            return at_compile_time(function, *args, **kwargs)
        try:
            return plain(function(*args, **kwargs))
        except TypeError:
            check_arguments(function, args, kwargs)
            raise
    if isinstance(function, (type, types.BuiltinFunctionType)) and function in _PYTHON_BUILTINS:
        return plain(at_compile_time(_PYTHON_BUILTINS[function], *args, **kwargs))
    if isinstance(function, type) and issubclass(function, tuple):
        return plain(at_compile_time(function, *args, **kwargs))
    if is_extension(function) or (not _is_pure(function) and _is_users_python(function)):
        return plain(at_compile_time(call_extension, function, args, kwargs))
    known = {name: compile_time(value) for name, value in kwargs.items()}
    if not _is_pure(function) and _holds_tile((*compile_time(args), *known.values())):
        refuse_call(function)
    return plain(at_compile_time(function, *compile_time(args), **known))


def check_called_by_name(function: Any) -> None:
    """A global Python function is most likely a helper that lacks `@jit`, unless `tl.constexpr` wraps it."""
    if not callable(function) or isinstance(function, (SourceFunction, Aggregate)):
        return
    is_known = isinstance(function, (type, types.BuiltinFunctionType)) and function in _PYTHON_BUILTINS
    is_group = isinstance(function, type) and issubclass(function, (tuple, base_value))
    if not (is_builtin(function) or is_known or is_group or is_extension(function) or _is_pure(function)):
        refuse_call(function)


def refuse_call(function: Any) -> NoReturn:
    name = getattr(function, "__name__", repr(function))
    raise CompilationError(f"a kernel cannot call `{name}`: it is neither a @jit function nor part of tl")


def _holds_tile(value: Any) -> bool:
    return any(map(_holds_tile, value)) if isinstance(value, tuple) else isinstance(value, base_value)


def _is_users_python(function: Any) -> bool:
    """Triton hands these wrapped constants. A method of any other object gets plain ones."""
    if isinstance(function, types.MethodType):
        return isinstance(function.__self__, base_value)
    if isinstance(function, type):
        return issubclass(function, base_value)
    return isinstance(function, types.FunctionType) and not is_python_or_framework(function)


def _is_pure(function: Any) -> bool:
    """Whether this Python function is known to depend on its arguments alone."""
    if isinstance(function, type):
        return function is tl.constexpr or issubclass(function, (base_type, enum.Enum))
    owner = getattr(function, "__self__", None)
    return (
        isinstance(owner, (base_type, str, tuple, int, float))
        or getattr(function, "__module__", "") == "math"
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
