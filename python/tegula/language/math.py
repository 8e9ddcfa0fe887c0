"""Elementwise math. Floats under 32 bits are computed in fp32 and returned in their own type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.errors import CompilationError
from tegula.language.casts import cast, to_tensor, type_of
from tegula.language.constants import PropagateNan
from tegula.language.dtypes import bfloat16, dtype, float32, float64
from tegula.language.operators import where
from tegula.language.promotion import common_type, meet, operation_type
from tegula.language.tiles import constant_choice, emit, method, tensor
from tegula.language.tracing import builtin


def _on_floats(name: str, element: dtype, operands: list[Any], op: str, **attributes: Any) -> tensor:
    if not element.is_floating():
        raise CompilationError(f"{name} needs floats, but found {element}: cast with .to(tl.float32)")
    wide = meet(float64 if element == float64 else float32, *operands)
    return cast(emit(op, wide, wide[0].dtype, wide[0].shape, **attributes), element)


def _unary(name: str, meaning: str) -> Callable[[Any], tensor]:
    def function(x: Any) -> tensor:
        return _on_floats(name, type_of(x), [x], f"math.{name}")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning} of each element."
    return method(function)


exp = _unary("exp", "e to the power")
exp2 = _unary("exp2", "2 to the power")
log = _unary("log", "The natural logarithm")
log2 = _unary("log2", "The base-2 logarithm")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
erf = _unary("erf", "The error function")
sqrt = _unary("sqrt", "The square root (approximate on NVIDIA)")
rsqrt = _unary("rsqrt", "The reciprocal square root")
floor = _unary("floor", "The floor")
ceil = _unary("ceil", "The ceiling")


def _rounded(name: str, stem: str, element: dtype, operands: list[Any]) -> tensor:
    symbol = f"__nv_{'d' if element == float64 else 'f'}{stem}_rn"
    return _on_floats(name, element, operands, "tile.libcall", symbol=symbol)


@method
def sqrt_rn(x: Any) -> tensor:
    """The correctly rounded square root."""
    return _rounded("sqrt_rn", "sqrt", type_of(x), [x])


@builtin
def div_rn(x: Any, y: Any) -> tensor:
    """The correctly rounded quotient."""
    return _rounded("div_rn", "div", operation_type(x, y), [x, y])


@builtin
def fma(x: Any, y: Any, z: Any) -> tensor:
    """`x * y + z`, rounded once."""
    element = common_type(common_type(type_of(x), type_of(y)), type_of(z))
    return _on_floats("fma", element, [x, y, z], "math.fma")


@method
def abs(x: Any) -> tensor:
    """The magnitude of each element."""
    x = to_tensor(x)
    if x.dtype.is_int():
        return emit("math.absi", [x], x.dtype, x.shape) if x.dtype.is_int_signed() else x
    return _on_floats("abs", x.dtype, [x], "math.absf")


@method
def sigmoid(x: Any) -> tensor:
    """`1 / (1 + exp(-x))`."""
    return cast(1 / (1 + exp(-cast(x, common_type(type_of(x), float32)))), type_of(x))


def _extreme(which: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    propagates = constant_choice(propagate_nan, "propagate_nan", tuple(PropagateNan)) == PropagateNan.ALL
    element = common_type(*(float32 if type_of(each) == bfloat16 else type_of(each) for each in (x, y)))
    if element.is_ptr():
        raise CompilationError(f"{which}imum needs numbers, but found {element}")
    if element.is_fp8():
        return cast(_extreme(which, cast(x, float32), cast(y, float32), propagate_nan), element)
    if element.is_floating():
        suffix = "imumf" if propagates else "numf"
    else:
        suffix = "si" if element.is_int_signed() else "ui"
    a, b = meet(element, x, y)
    return emit(f"arith.{which}{suffix}", [a, b], element, a.shape)


@builtin
def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The larger of each pair. NaN is skipped unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extreme("max", x, y, propagate_nan)


@builtin
def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The smaller of each pair. NaN is skipped unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extreme("min", x, y, propagate_nan)


@builtin
def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """`x`, limited to the range from `min` to `max`."""
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


@method
def cdiv(x: Any, div: Any) -> Any:
    """The ceiling of `x / div`, for every sign. It also works outside kernels."""
    if not isinstance(x, tensor) and not isinstance(div, tensor):
        return -(-x // div)
    quotient, remainder = x // div, x % div
    rounds_up = (remainder != 0) & ((remainder < 0) == (div < 0))
    return quotient + rounds_up if quotient.known is not None else where(rounds_up, quotient + 1, quotient)
