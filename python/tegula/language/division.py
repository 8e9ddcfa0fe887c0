"""Division that rounds up or down, where `//` truncates."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language import math
from tegula.language.casts import cast, to_integers, type_of
from tegula.language.dtypes import int32
from tegula.language.operators import binary, where
from tegula.language.promotion import common_type, meet, operation_type
from tegula.language.tiles import method, tensor
from tegula.language.tracing import also_on_host, builtin


def _on_host(x: Any, y: Any) -> bool:
    return not isinstance(x, tensor) and not isinstance(y, tensor)


@method
@also_on_host
def cdiv(x: Any, div: Any) -> Any:
    """The ceiling of `x / div`, for every sign. It also works outside kernels."""
    if _on_host(x, div):
        return -(-x // div)
    a, b = meet(operation_type(x, div), x, div)
    quotient, remainder = to_integers(a, "an operand of cdiv") // b, a % b
    if b.known is not None and b.known > 0:
        return quotient + cast(remainder > 0, quotient.dtype)
    return quotient + cast((remainder != 0) & ((remainder < 0) == (b < 0)), quotient.dtype)


def _floored(x: Any, y: Any) -> tuple[tensor, tensor, tensor, tensor]:
    """The operands, their truncated remainder, and where that has the wrong sign."""
    element = operation_type(x, y)
    if element.is_ptr():
        raise CompilationError(f"division needs numbers, but found {element}")
    a, b = meet(element, x, y)
    remainder = a % b
    a, b = meet(remainder.dtype, a, b)
    zero = cast(0, remainder.dtype)
    return a, b, remainder, (remainder != zero) & ((remainder < zero) != (b < zero))


@also_on_host
def floor_div(x: Any, y: Any) -> Any:
    """Python's `x // y`, which rounds down. It takes floats too."""
    if _on_host(x, y):
        return x // y
    a, b, remainder, wrong_sign = _floored(x, y)
    if a.dtype.is_int():
        return a // b - cast(wrong_sign, a.dtype)
    # `a - remainder` is a whole multiple of `b`, so the quotient only needs rounding to the nearest integer.
    return math.floor(math.div_rn(a - remainder, b) + 0.5) - cast(wrong_sign, a.dtype)


@also_on_host
def floor_mod(x: Any, y: Any) -> Any:
    """Python's `x % y`, which has the sign of `y`."""
    if _on_host(x, y):
        return x % y
    _, b, remainder, wrong_sign = _floored(x, y)
    return where(wrong_sign, binary("+", remainder, b, wraps=True), remainder)


@builtin
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that each group of `size_g` rows is walked column by column."""
    for value in (i, j, size_i, size_j, size_g):
        to_integers(value, "each argument of swizzle2d")
    linear, group_cells = i * size_j + j, size_g * size_j
    linear = cast(linear, common_type(type_of(linear), int32))
    first_row = linear // group_cells * size_g
    rows = math.minimum(size_i - first_row, size_g)
    within = linear % group_cells
    return first_row + within % rows, within // rows
