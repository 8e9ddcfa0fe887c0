"""Arithmetic on the bits of registers. It folds what is known, and no debug check can fail in it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tegula.language.casts import cast, convert, filled
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import integer_type, uint32, uint64
from tegula.language.math import minimum
from tegula.language.operators import where
from tegula.language.promotion import operation_type
from tegula.language.tiles import tensor


def width(x: tensor) -> int:
    return x.dtype.primitive_bitwidth


def reinterpret(x: tensor, dtype: DType) -> tensor:
    """The same bits, in a type of the same width."""
    if x.dtype.is_ptr() or dtype.is_ptr():
        return cast(cast(x, uint64, bitcast=True), dtype, bitcast=True)
    return cast(x, dtype, bitcast=not (x.dtype.is_int() and dtype.is_int()))


def bits_of(x: tensor) -> tensor:
    return x if x.dtype.is_bool() else reinterpret(x, integer_type(width(x), signed=False))


def resize(x: tensor, bits: int) -> tensor:
    """Its low bits, or itself below zeros."""
    if width(x) == bits:
        return x
    return (bits_of(x) & 1) != 0 if bits == 1 else cast(bits_of(x), integer_type(bits, signed=False))


def concatenate(parts: Sequence[tensor], bits: int, step: int | None = None) -> tensor:
    """One word, with the first part lowest."""
    if len(parts) == 1:
        return resize(parts[0], bits)
    step = step or width(parts[0])
    placed = (resize(part, bits) << index * step for index, part in enumerate(parts))
    return functools.reduce(operator.or_, placed)


def fields(word: tensor, dtype: DType, count: int) -> list[tensor]:
    """The inverse of `concatenate`."""
    step = dtype.primitive_bitwidth
    lowered = (bits_of(word) >> index * step if index else word for index in range(count))
    return [reinterpret(resize(each, step), dtype) for each in lowered]


def choose(condition: tensor, a: Any, b: Any) -> tensor:
    if condition.known is None:
        return where(condition, a, b)
    return convert(a if condition.known else b, operation_type(a, b))


def _places(x: tensor, amount: tensor) -> tensor:
    return cast(minimum(amount, width(x) - 1), x.dtype)


def shift_left(x: tensor, amount: tensor) -> tensor:
    """By a uint32, which may exceed the width."""
    return choose(amount < width(x), reinterpret(bits_of(x) << bits_of(_places(x, amount)), x.dtype), 0)


def shift_right(x: tensor, amount: tensor) -> tensor:
    shifted = x >> _places(x, amount)
    return shifted if x.dtype.is_int_signed() else choose(amount < width(x), shifted, 0)


def low_ones(count: tensor, dtype: DType = uint32) -> tensor:
    return ~shift_left(filled(-1, dtype), count)


def extend(x: tensor, count: tensor) -> tensor:
    """The low `count` bits of `x`, below copies of their sign if it has one, or else below zeros."""
    spare = width(x) - minimum(count, width(x))
    return shift_right(shift_left(x, spare), spare)
