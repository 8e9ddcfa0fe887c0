"""Integer arithmetic. It wraps, so it is done on unsigned values wherever the sign does not matter."""

from __future__ import annotations

import functools
import operator

from tegula.language import math
from tegula.language.casts import cast
from tegula.language.dtypes import int8, int16, int32, int64, integer_type, uint8, uint16, uint32
from tegula.language.extra import libdevice
from tegula.language.ptx.instructions import (
    CARRY,
    INTEGER_PAIRS,
    INTEGERS,
    PREDICATE,
    U32,
    Instruction,
    Rules,
    Type,
)
from tegula.language.ptx.words import bits_of, choose, fields, resize, width
from tegula.language.tiles import tensor

_WITH_PAIRS = INTEGERS | INTEGER_PAIRS


def _sum(instruction: Instruction, a: tensor, b: tensor) -> None:
    """Writes `a + b`, or for a subtraction `a - b`, with the instruction's carries or saturation."""
    subtracts = instruction.opcode.startswith("sub")
    combine = operator.sub if subtracts else operator.add
    if a.dtype == int32 and instruction.take("sat"):
        exact = combine(cast(a, int64), cast(b, int64))
        return instruction.write(cast(math.clamp(exact, -(2**31), 2**31 - 1), int32))
    total, carried = bits_of(a), []
    terms = [bits_of(b)]
    if instruction.opcode.endswith("c"):
        terms.append(cast(instruction.value_of(CARRY, PREDICATE), total.dtype))
    for term in terms:
        before, total = total, combine(total, term)
        carried.append(before < term if subtracts else total < term)
    if instruction.take("cc"):
        instruction.assign(CARRY, functools.reduce(operator.or_, carried))
    instruction.write(total)


def _add(instruction: Instruction) -> None:
    type = instruction.take_type(_WITH_PAIRS if instruction.opcode == "add" else INTEGERS)
    if type.parts > 1:
        return instruction.apply(type, 2, lambda a, b: bits_of(a) + bits_of(b))
    _sum(instruction, instruction.read(1, type), instruction.read(2, type))


def _doubled(x: tensor) -> tensor:
    return bits_of(cast(x, integer_type(2 * width(x), x.dtype.is_int_signed())))


def _product(instruction: Instruction, a: tensor, b: tensor) -> tensor:
    if instruction.opcode.endswith("24"):
        whole = _doubled((a << 8) >> 8) * _doubled((b << 8) >> 8)
        return resize(whole >> 16 if instruction.require("lo", "hi") == "hi" else whole, 32)
    part = instruction.require("lo", "hi", *["wide"] * (width(a) < 64))
    if part == "lo":
        return bits_of(a) * bits_of(b)
    if width(a) == 64:
        return libdevice.mulhi(a, b)
    whole = _doubled(a) * _doubled(b)
    return whole if part == "wide" else resize(whole >> width(a), width(a))


def _multiply(instruction: Instruction) -> None:
    type = instruction.take_type(INTEGERS)
    product = _product(instruction, instruction.read(1, type), instruction.read(2, type))
    if instruction.opcode.startswith("mul"):
        return instruction.write(product)
    result = integer_type(width(product), type.element.is_int_signed())
    _sum(instruction, cast(product, result), instruction.read(3, Type(result)))


def _divide(instruction: Instruction) -> None:
    def divide(a: tensor, b: tensor) -> tensor:
        """A zero divisor gives an unspecified value."""
        size, divisor = bits_of(math.abs(a)), math.maximum(bits_of(math.abs(b)), 1)
        result, sign = (size // divisor, a ^ b) if instruction.opcode == "div" else (size % divisor, a)
        return choose(sign < 0, -result, result)

    instruction.apply(instruction.take_type(INTEGERS), 2, divide)


def _extreme(instruction: Instruction) -> None:
    pick, relu = math.minimum if instruction.opcode == "min" else math.maximum, instruction.take("relu")
    instruction.apply(
        instruction.take_type(_WITH_PAIRS),
        2,
        lambda a, b: math.maximum(pick(a, b), 0) if relu else pick(a, b),
    )


def _distance(instruction: Instruction) -> None:
    instruction.apply(
        instruction.take_type(INTEGERS),
        3,
        lambda a, b, c: bits_of(math.maximum(a, b)) - bits_of(math.minimum(a, b)) + bits_of(c),
    )


def _dot_product(instruction: Instruction) -> None:
    first, second = (instruction.require("u32", "s32") == "s32" for _ in range(2))
    a, b = instruction.read(1, U32), fields(instruction.read(2, U32), int8 if second else uint8, 4)
    if instruction.opcode == "dp4a":
        left = fields(a, int8 if first else uint8, 4)
    else:
        left = fields(a, int16 if first else uint16, 2)
        b = b[2:] if instruction.require("lo", "hi") == "hi" else b[:2]
    products = (cast(x, uint32) * cast(y, uint32) for x, y in zip(left, b, strict=True))
    instruction.write(sum(products, instruction.read(3, U32)))


RULES: Rules = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc", "mul24", "mad24"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("dp4a", "dp2a"), _dot_product),
    "abs": lambda each: each.apply(each.take_type(INTEGERS), 1, math.abs),
    "neg": lambda each: each.apply(each.take_type(INTEGERS), 1, lambda a: -bits_of(a)),
    "sad": _distance,
}
