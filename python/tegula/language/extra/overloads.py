"""Chooses a libdevice function for the types at hand, and calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.casts import cast, convert, fits, type_of
from tegula.language.extra.catalogue import BY_SYMBOL, LibraryFunction
from tegula.language.math import fma
from tegula.language.promotion import common_type
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import MaybeScalar, emit, static_value, tensor
from tegula.language.tracing import builtin

_TYPES = {
    "f32": dtypes.float32,
    "f64": dtypes.float64,
    "i32": dtypes.int32,
    "i64": dtypes.int64,
    "u32": dtypes.uint32,
    "u64": dtypes.uint64,
}
_PREDICATES = ("isnan", "isinf", "isfinite")


def _float_type(operands: Sequence[Any]) -> dtypes.dtype | None:
    """The type in which the floats meet. Python's numbers never widen a run-time float."""
    floats = [each for each in operands if type_of(each).is_floating()]
    found = None
    for each in [each for each in floats if isinstance(each, tensor)] or floats:
        found = common_type(found or type_of(each), type_of(each))
    return found


def _takes(function: LibraryFunction, operands: Sequence[Any]) -> bool:
    """Whether no operand is narrowed, and no integer changes its value."""
    floats = _float_type(operands)
    for operand, parameter in zip(operands, function.parameters, strict=True):
        given, wanted, number = type_of(operand), _TYPES[parameter], static_value(operand)
        if given.is_ptr():
            return False
        if wanted.is_floating():
            taken = floats is not None and floats.primitive_bitwidth <= wanted.primitive_bitwidth
        elif isinstance(number, int):
            taken = fits(number, wanted)
        else:
            taken = given.is_int() and all(
                fits(end, wanted) for end in (given.get_int_min_value(), given.get_int_max_value())
            )
        if not taken:
            return False
    return True


def _choose(name: str, operands: Sequence[Any]) -> LibraryFunction:
    overloads = [function for function in BY_SYMBOL.values() if function.name == name]
    if len(operands) != (count := len(overloads[0].parameters)):
        raise CompilationError(f"libdevice.{name} takes {count} values, but was given {len(operands)}")
    given = [type_of(operand) for operand in operands]
    exact = (each for each in overloads if [_TYPES[parameter] for parameter in each.parameters] == given)
    if chosen := next(exact, None) or next((each for each in overloads if _takes(each, operands)), None):
        return chosen
    offered = " or ".join(f"({', '.join(str(_TYPES[t]) for t in each.parameters)})" for each in overloads)
    raise CompilationError(
        f"libdevice.{name} takes {offered}, but found ({', '.join(map(str, given))}): cast with .to()"
    )


def _call(name: str, operands: Sequence[Any]) -> tensor:
    function, floats = _choose(name, operands), _float_type(operands)
    if name in ("fma", "fma_rn") and floats is not None and floats.primitive_bitwidth < 32:
        return fma(*(convert(x, floats) for x in operands))  # By way of fp32, it would round twice.
    typed = broadcast_all(
        *(convert(x, _TYPES[t]) for x, t in zip(operands, function.parameters, strict=True))
    )
    result = emit(dialects.LibCallOp, typed, _TYPES[function.result], typed[0].shape, symbol=function.symbol)
    if function.operation in _PREDICATES:
        return cast(result, dtypes.int1)
    if floats is None or floats.primitive_bitwidth >= 32 or function.result not in function.parameters:
        return result
    if name == "nextafter" or function.rounding not in (None, "rn"):
        raise CompilationError(f"libdevice.{name} would round twice in {floats}: cast with .to(tl.float32)")
    return cast(result, floats)


def library_function(name: str, meaning: str) -> Callable[..., MaybeScalar]:
    def function(*operands: Any, **named: Any) -> tensor:
        keywords = [f"arg{position}" for position in range(len(operands), len(operands) + len(named))]
        if unknown := named.keys() - keywords:
            raise CompilationError(
                f"libdevice.{name} has no place for `{min(unknown)}`: its values are arg0 and so on"
            )
        return _call(name, (*operands, *(named[keyword] for keyword in keywords)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return builtin(function)
