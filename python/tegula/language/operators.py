"""Python's operators on run-time values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.casts import POINTER_ADVICE, cast, filled, fits, to_numbers, to_tensor, type_of
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import float16, float32, int1, int32, int64, uint64
from tegula.language.promotion import meet, operation_type
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import MaybeScalar, constant_flag, emit, tensor, value_type
from tegula.language.tracing import builtin, marks_signed_arithmetic, tracer


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_Kind = type[dialects.Binary] | None
# symbol: (op on signed integers, on unsigned ones, on floats, the same on known integers)
_ARITHMETIC: dict[str, tuple[_Kind, _Kind, _Kind, Callable[[int, int], int]]] = {
    "+": (dialects.AddIOp, dialects.AddIOp, dialects.AddFOp, operator.add),
    "-": (dialects.SubIOp, dialects.SubIOp, dialects.SubFOp, operator.sub),
    "*": (dialects.MulIOp, dialects.MulIOp, dialects.MulFOp, operator.mul),
    "/": (None, None, dialects.DivFOp, _quotient),
    "//": (dialects.DivSIOp, dialects.DivUIOp, None, _quotient),
    "%": (dialects.RemSIOp, dialects.RemUIOp, dialects.RemFOp, lambda a, b: a - b * _quotient(a, b)),
    "&": (dialects.AndIOp, dialects.AndIOp, None, operator.and_),
    "|": (dialects.OrIOp, dialects.OrIOp, None, operator.or_),
    "^": (dialects.XOrIOp, dialects.XOrIOp, None, operator.xor),
    "<<": (dialects.ShLIOp, dialects.ShLIOp, None, operator.lshift),
    ">>": (dialects.ShRSIOp, dialects.ShRUIOp, None, operator.rshift),
}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ON_BOOLS = {"+": "|", "*": "&", "-": "^"}
_DEFINED_ELSEWHERE: dict[str, Callable[[Any, Any], tensor]] = {}


def define_operator(symbol: str, function: Callable[[Any, Any], tensor]) -> None:
    """Gives an operator its meaning from a module that builds on this one."""
    _DEFINED_ELSEWHERE[symbol] = function


def binary(symbol: str, left: Any, right: Any, wraps: bool = False) -> tensor:
    """With `wraps`, signed overflow is meant: no debug check reports it, and it is never widened."""
    if symbol in _COMPARISONS:
        return _compare(symbol, left, right)
    if symbol in ("and", "or"):
        a, b = (cast(to_numbers(side, f"`{symbol}`"), int1) for side in (left, right))
        return binary("&" if symbol == "and" else "|", a, b)
    if symbol in _DEFINED_ELSEWHERE:
        return _DEFINED_ELSEWHERE[symbol](left, right)
    if type_of(left).is_ptr() or type_of(right).is_ptr():
        return _move_pointer(symbol, to_tensor(left), to_tensor(right))

    dtype = _arithmetic_type(symbol, left, right)
    if dtype.is_fp8():
        a, b = meet(float16, *meet(dtype, left, right))
        return cast(binary(symbol, a, b), dtype)
    if dtype.is_bool():
        symbol = _ON_BOOLS.get(symbol, symbol)
    on_signed, on_unsigned, on_floats, fold = _ARITHMETIC[symbol]
    a, b = meet(dtype, left, right)
    if dtype.is_floating():
        if on_floats is None:
            raise CompilationError(
                f"`{symbol}` needs integers, but found {type_of(left)} and {type_of(right)}"
            )
        return emit(on_floats, [a, b], dtype, a.shape)

    # A shift is arithmetic if what is shifted is signed, whatever the amount's type.
    signed = (left.dtype if symbol == ">>" and isinstance(left, tensor) else dtype).is_int_signed()
    marked = signed and not wraps and symbol in ("+", "-", "*") and marks_signed_arithmetic()
    if a.known is not None and b.known is not None and signed == dtype.is_int_signed():
        bad_shift = symbol in ("<<", ">>") and not 0 <= b.known < dtype.int_bitwidth
        if not bad_shift and not (symbol in ("//", "%") and b.known == 0):
            exact = fold(a.known, b.known)
            if not marked or fits(exact, dtype):
                return filled(exact, dtype)
    if dtype.is_bool() and symbol not in ("&", "|", "^"):
        return cast(binary(symbol, cast(a, int32), cast(b, int32)) & 1, int1)
    kind = on_signed if signed else on_unsigned
    assert kind is not None, "`/` computes in floats"
    return emit(kind, [a, b], dtype, a.shape, **{"tile.signed": marked or None})


def _arithmetic_type(symbol: str, left: Any, right: Any) -> DType:
    if symbol in ("/", "%") and (type_of(left).is_fp8() or type_of(right).is_fp8()):
        left, right = (cast(x, float32) if type_of(x).is_fp8() else x for x in (left, right))
    dtype = operation_type(left, right)
    if symbol not in ("/", "//", "%"):
        return dtype
    if dtype.is_int() and symbol != "/":
        signs = {side.dtype.int_signedness for side in (left, right) if isinstance(side, tensor)}
        if len(signs) > 1:
            raise CompilationError(
                f"`{symbol}` cannot mix signed and unsigned integers ({left.dtype} and {right.dtype}): "
                "cast one of them"
            )
        return dtype
    return dtype if dtype == dtypes.float64 else float32


def _compare(symbol: str, left: Any, right: Any) -> tensor:
    types = type_of(left), type_of(right)
    if any(each.is_ptr() for each in types):
        pointees = [each.element_ty for each in types if isinstance(each, dtypes.pointer_type)]
        if len(pointees) < 2 or pointees[0] != pointees[1]:
            raise CompilationError(
                f"a pointer compares only with a pointer of its type, but found {types[0]} {symbol} "
                f"{types[1]}: {POINTER_ADVICE}"
            )
        left, right = cast(left, uint64), cast(right, uint64)
    dtype = operation_type(left, right)
    a, b = meet(float16 if dtype.is_fp8() else dtype, *meet(dtype, left, right))
    predicate = _COMPARISONS[symbol]
    if dtype.is_floating():
        predicate = "une" if predicate == "ne" else f"o{predicate}"
    elif a.known is not None and b.known is not None:
        return filled(getattr(operator, predicate)(a.known, b.known), int1)
    elif predicate not in ("eq", "ne"):
        predicate = ("s" if dtype.is_int_signed() else "u") + predicate
    return tensor(tracer().builder.compare(predicate, a.handle, b.handle), value_type(int1, a.shape))


def _move_pointer(symbol: str, left: tensor, right: tensor) -> tensor:
    pointer, offset = (right, left) if symbol == "+" and right.dtype.is_ptr() else (left, right)
    if symbol not in ("+", "-") or not offset.dtype.is_int():
        raise CompilationError(
            f"a pointer can only add or subtract integers, but found {left.dtype} {symbol} {right.dtype}"
        )
    narrow = offset.dtype.int_bitwidth < 32 or offset.dtype == int32
    offset = cast(offset, int32 if narrow else int64)
    pointer, offset = broadcast_all(pointer, -offset if symbol == "-" else offset)
    return emit(dialects.AddPtrOp, [pointer, offset], pointer.dtype, pointer.shape)


def unary(symbol: str, x: tensor) -> tensor:
    if symbol == "not":
        return ~cast(x, int1)
    if x.dtype.is_ptr() or (symbol == "~" and x.dtype.is_floating()):
        raise CompilationError(f"unary `{symbol}` does not apply to {x.dtype}")
    if symbol == "+":
        return x
    if symbol == "~":
        return x ^ filled(-1, x.dtype)
    if x.dtype.is_fp8():
        return cast(cast(x, dtypes.uint8, bitcast=True) ^ 0x80, x.dtype, bitcast=True)
    if x.dtype.is_floating():
        return emit(dialects.NegFOp, [x], x.dtype, x.shape)
    return filled(0, x.dtype) - x


@builtin
def where(condition: Any, x: Any, y: Any) -> MaybeScalar:
    """`x` where `condition` is true, else `y`. Both are always evaluated."""
    chosen, a, b = broadcast_all(cast(condition, int1), *meet(operation_type(x, y), x, y))
    return emit(dialects.SelectOp, [chosen, a, b], a.dtype, a.shape)


def _named(symbol: str, x: Any, y: Any, sanitize_overflow: Any) -> tensor:
    return binary(symbol, x, y, wraps=not constant_flag(sanitize_overflow, "sanitize_overflow"))


@builtin
def add(x: Any, y: Any, sanitize_overflow: bool = True) -> MaybeScalar:
    """`x + y`. With `sanitize_overflow=False`, a debug build lets signed integers wrap."""
    return _named("+", x, y, sanitize_overflow)


@builtin
def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> MaybeScalar:
    """`x - y`. With `sanitize_overflow=False`, a debug build lets signed integers wrap."""
    return _named("-", x, y, sanitize_overflow)


@builtin
def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> MaybeScalar:
    """`x * y`. With `sanitize_overflow=False`, a debug build lets signed integers wrap."""
    return _named("*", x, y, sanitize_overflow)
