"""Elementwise math. Floats under 32 bits are computed in fp32 and returned in their own type."""

from __future__ import annotations

from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import cast, filled, to_tensor, type_of
from tegula.language.constants import PropagateNan
from tegula.language.dtypes import dtype, float32, float64, uint8
from tegula.language.operators import binary, define_operator, where
from tegula.language.promotion import common_type, meet, operation_type
from tegula.language.tiles import (
    MaybeScalar,
    constant_choice,
    constant_flag,
    emit,
    method,
    static_value,
    tensor,
)
from tegula.language.tracing import builtin


def _on_floats(
    name: str,
    element: dtype,
    operands: list[Any],
    op: type[dialects.Operation],
    at_least: dtype = float32,
    **attributes: Any,
) -> tensor:
    if not element.is_floating():
        raise CompilationError(f"{name} needs floats, but found {element}: cast with .to(tl.float32)")
    wide = meet(float64 if element == float64 else at_least, *operands)
    return cast(emit(op, wide, wide[0].dtype, wide[0].shape, **attributes), element)


def _unary(kind: type[dialects.MathFunction], x: Any) -> tensor:
    return _on_floats(kind.function, type_of(x), [x], kind)


@method
def exp(x: Any) -> MaybeScalar:
    """e to the power of each element."""
    return _unary(dialects.ExpOp, x)


@method
def exp2(x: Any) -> MaybeScalar:
    """2 to the power of each element."""
    return _unary(dialects.Exp2Op, x)


@method
def log(x: Any) -> MaybeScalar:
    """The natural logarithm of each element."""
    return _unary(dialects.LogOp, x)


@method
def log2(x: Any) -> MaybeScalar:
    """The base-2 logarithm of each element."""
    return _unary(dialects.Log2Op, x)


@method
def sin(x: Any) -> MaybeScalar:
    """The sine of each element."""
    return _unary(dialects.SinOp, x)


@method
def cos(x: Any) -> MaybeScalar:
    """The cosine of each element."""
    return _unary(dialects.CosOp, x)


@method
def erf(x: Any) -> MaybeScalar:
    """The error function of each element."""
    return _unary(dialects.ErfOp, x)


@method
def sqrt(x: Any) -> MaybeScalar:
    """The square root (approximate on NVIDIA) of each element."""
    return _unary(dialects.SqrtOp, x)


@method
def rsqrt(x: Any) -> MaybeScalar:
    """The reciprocal square root of each element."""
    return _unary(dialects.RsqrtOp, x)


@method
def floor(x: Any) -> MaybeScalar:
    """The floor of each element."""
    return _unary(dialects.FloorOp, x)


@method
def ceil(x: Any) -> MaybeScalar:
    """The ceiling of each element."""
    return _unary(dialects.CeilOp, x)


def _rounded(name: str, stem: str, element: dtype, operands: list[Any]) -> tensor:
    symbol = f"__nv_{'d' if element == float64 else 'f'}{stem}_rn"
    return _on_floats(name, element, operands, dialects.LibCallOp, symbol=symbol)


@method
def sqrt_rn(x: Any) -> MaybeScalar:
    """The correctly rounded square root."""
    return _rounded("sqrt_rn", "sqrt", type_of(x), [x])


@builtin
def div_rn(x: Any, y: Any) -> MaybeScalar:
    """The correctly rounded quotient."""
    return _rounded("div_rn", "div", operation_type(x, y), [x, y])


@builtin
def fma(x: Any, y: Any, z: Any) -> MaybeScalar:
    """`x * y + z`, rounded once."""
    element = operation_type(x, y, z)
    a, b, c = meet(element, x, y, z)
    if element.is_int():
        return a * b + c
    if element.is_floating() and not element.is_fp8():
        return emit(dialects.FmaOp, [a, b, c], element, a.shape)
    return _on_floats("fma", element, [a, b, c], dialects.FmaOp, float64)  # Exact for fp8, as fp32 is not.


@builtin
def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> MaybeScalar:
    """`x / y`, correctly rounded with `ieee_rounding`. `approx` allows what `/` does anyway."""
    if not constant_flag(ieee_rounding, "ieee_rounding"):
        return binary("/", x, y)
    if constant_flag(approx, "approx"):
        raise CompilationError("fdiv takes ieee_rounding or approx, not both")
    return div_rn(*meet(float64 if operation_type(x, y) == float64 else float32, x, y))


@builtin
def umulhi(x: Any, y: Any) -> MaybeScalar:
    """The high half of the product, with the operands' bits read as unsigned."""
    element = operation_type(x, y)
    if not element.is_int() or element.int_bitwidth < 32:
        raise CompilationError(f"umulhi needs integers of 32 or 64 bits, but found {element}")
    a, b = meet(element, x, y)
    return emit(dialects.MulHiOp, [a, b], element, a.shape)


@method
def abs(x: Any) -> MaybeScalar:
    """The magnitude of each element."""
    x = to_tensor(x)
    if x.dtype.is_int():
        if x.known is not None:
            return filled(max(x.known, -x.known), x.dtype)
        return emit(dialects.AbsIOp, [x], x.dtype, x.shape) if x.dtype.is_int_signed() else x
    if x.dtype.is_fp8():  # By its bits, since a cast back would saturate an infinity.
        return cast(cast(x, uint8, bitcast=True) & 0x7F, x.dtype, bitcast=True)
    return _on_floats("abs", x.dtype, [x], dialects.AbsFOp)


@method
def sigmoid(x: Any) -> MaybeScalar:
    """`1 / (1 + exp(-x))`."""
    if not type_of(x).is_floating():
        return exp(x)  # Refuses.
    return cast(1 / (1 + exp(-cast(x, common_type(type_of(x), float32)))), type_of(x))


_EXTREMES: dict[str, tuple[type[dialects.Binary], ...]] = {
    "max": (dialects.MaxNumFOp, dialects.MaximumFOp, dialects.MaxSIOp, dialects.MaxUIOp),
    "min": (dialects.MinNumFOp, dialects.MinimumFOp, dialects.MinSIOp, dialects.MinUIOp),
}


def _extreme(which: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    propagates = constant_choice(propagate_nan, "propagate_nan", tuple(PropagateNan)) == PropagateNan.ALL
    element = operation_type(x, y)
    if element.is_ptr():
        raise CompilationError(f"{which}imum needs numbers, but found {element}")
    if element.is_fp8():
        a, b = meet(float32, *meet(element, x, y))
        return cast(_extreme(which, a, b, propagate_nan), element)
    skipping_nan, keeping_nan, signed, unsigned = _EXTREMES[which]
    if element.is_floating():
        kind = keeping_nan if propagates else skipping_nan
    else:
        kind = signed if element.is_int_signed() else unsigned
    a, b = meet(element, x, y)
    if element.is_bool():
        return a | b if which == "max" else a & b
    if element.is_int() and a.known is not None and b.known is not None:
        return a if (a.known > b.known) == (which == "max") else b
    return emit(kind, [a, b], element, a.shape)


@builtin
def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> MaybeScalar:
    """The larger of each pair. NaN is skipped unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extreme("max", x, y, propagate_nan)


@builtin
def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> MaybeScalar:
    """The smaller of each pair. NaN is skipped unless `propagate_nan` is `PropagateNan.ALL`."""
    return _extreme("min", x, y, propagate_nan)


@builtin
def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> MaybeScalar:
    """`x`, limited to the range from `min` to `max`."""
    x, min, max = meet(operation_type(x, min, max), x, min, max)
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def power(base: Any, exponent: Any) -> tensor:
    """`base ** exponent`. Integers wrap, and their negative powers truncate toward zero."""
    element = operation_type(base, exponent)
    if element.is_ptr():
        raise CompilationError(f"`**` needs numbers, but found {element}")
    x, n = meet(element, base, exponent)
    known = static_value(exponent)
    if element.is_int():
        return _integer_power(x, n, known)
    if isinstance(known, tensor) or known not in (0, 1, 2, 3, 4):
        symbol = "__nv_pow" if element == float64 else "__nv_powf"
        return _on_floats("`**`", element, [x, n], dialects.LibCallOp, symbol=symbol)
    return cast(_integer_power(cast(x, common_type(element, float32)), n, int(known)), element)


def _integer_power(x: tensor, n: tensor, known: Any) -> tensor:
    one = filled(1, x.dtype, x.shape)
    result, square = one, x
    if not isinstance(known, tensor) and known >= 0:
        for bit in range(int(known).bit_length()):
            square = square * square if bit else square
            if known >> bit & 1:
                result = square if result is one else result * square
        return result
    if x.dtype.is_bool():
        return x | ~n
    for bit in range(x.dtype.int_bitwidth - x.dtype.is_int_signed()):
        result = where((n >> bit) & 1, binary("*", result, square, wraps=True), result)
        square = binary("*", square, square, wraps=True)
    return where((n >= 0) | (abs(x) == 1), result, 0) if x.dtype.is_int_signed() else result


define_operator("**", power)
