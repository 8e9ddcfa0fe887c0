"""Logic, shifts, bit fields and byte permutations."""

from __future__ import annotations

import functools
import operator

from tegula.errors import CompilationError
from tegula.language.casts import cast, filled
from tegula.language.dtypes import int32, integer_type, uint8, uint32, uint64
from tegula.language.extra import libdevice
from tegula.language.math import minimum
from tegula.language.ptx.instructions import BITS, INTEGERS, PREDICATE, U32, Instruction, Rules
from tegula.language.ptx.words import (
    choose,
    concatenate,
    extend,
    low_ones,
    reinterpret,
    shift_left,
    shift_right,
    width,
)
from tegula.language.tiles import tensor

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_LOGICAL_TYPES = BITS | {"pred": PREDICATE}
_WIDE_TYPES = {name: type for name, type in (BITS | INTEGERS).items() if type.bits >= 32}
# For each value of the third operand, from 3 down to 0, the selector that the generic form would need.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


def _look_up(instruction: Instruction) -> None:
    """Any function of three bits is an exclusive or of products of them."""
    instruction.require("b32")
    if (table := instruction.read(4, U32).known) is None:
        raise CompilationError("the table of lop3 must be a constant")
    inputs = {8 >> index: instruction.read(index, U32) for index in (1, 2, 3)}
    result = filled(0, uint32)
    for term in range(8):
        if sum(table >> row & 1 for row in range(8) if row & term == row) % 2:
            factors = (value for bit, value in inputs.items() if term & bit)
            result ^= functools.reduce(operator.and_, factors, filled(-1, uint32))
    instruction.write(result)


def _shift(instruction: Instruction) -> None:
    shift = shift_left if instruction.opcode == "shl" else shift_right
    type = instruction.take_type(BITS | INTEGERS)
    instruction.write(shift(instruction.read(1, type), instruction.read(2, U32)))


def _amounts(instruction: Instruction, *indices: int) -> list[tensor]:
    wraps = instruction.require("clamp", "wrap") == "wrap"
    amounts = (instruction.read(index, U32) for index in indices)
    return [amount & 31 if wraps else minimum(amount, 32) for amount in amounts]


def _funnel_shift(instruction: Instruction) -> None:
    instruction.require("b32")
    (amount,) = _amounts(instruction, 3)
    down = 32 - amount if instruction.require("l", "r") == "l" else amount
    instruction.write(
        shift_right(instruction.read(1, U32), down) | shift_left(instruction.read(2, U32), 32 - down)
    )


def _extract(instruction: Instruction) -> None:
    source = instruction.read(1, instruction.take_type(_WIDE_TYPES))
    start, length = (instruction.read(index, U32) & 255 for index in (2, 3))
    instruction.write(extend(shift_right(source, start), length))


def _insert(instruction: Instruction) -> None:
    type = instruction.take_type(BITS)
    field, into = instruction.read(1, type), instruction.read(2, type)
    start, length = (instruction.read(index, U32) & 255 for index in (3, 4))
    mask = shift_left(low_ones(length, type.element), start)
    instruction.write((into & ~mask) | (shift_left(field, start) & mask))


def _mask(instruction: Instruction) -> None:
    instruction.require("b32")
    start, length = _amounts(instruction, 1, 2)
    instruction.write(shift_left(low_ones(length), start))


def _extend(instruction: Instruction) -> None:
    source = instruction.read(1, INTEGERS[instruction.require("u32", "s32")])
    instruction.write(extend(source, *_amounts(instruction, 2)))


def _as_signed(x: tensor) -> tensor:
    return reinterpret(x, integer_type(width(x), signed=True))


def _count(instruction: Instruction) -> None:
    source = instruction.read(1, instruction.take_type(_WIDE_TYPES))
    instruction.write(getattr(libdevice, instruction.opcode)(_as_signed(source)))


def _find(instruction: Instruction) -> None:
    source = instruction.read(1, instruction.take_type(_WIDE_TYPES))
    top = width(source) - 1
    if source.dtype.is_int_signed():
        source ^= source >> top
    zeros = cast(libdevice.clz(_as_signed(source)), uint32)
    instruction.write(choose(source == 0, 2**32 - 1, zeros if instruction.take("shiftamt") else top - zeros))


def _permute(instruction: Instruction) -> None:
    instruction.require("b32")
    low, high, selector = (instruction.read(index, U32) for index in (1, 2, 3))
    if mode := instruction.take(*_PERMUTATIONS):
        selector = cast(filled(_PERMUTATIONS[mode], uint64) >> cast(selector & 3, uint64) * 16, uint32)

    def picked(choice: tensor) -> tensor:
        byte = choose((choice & 4) != 0, high, low) >> (choice & 3) * 8
        return cast(choose((choice & 8) != 0, cast(cast(byte << 24, int32) >> 31, uint32), byte), uint8)

    instruction.write(concatenate([picked(selector >> 4 * index) for index in range(4)], 32))


RULES: Rules = {
    **dict.fromkeys(LOGIC, lambda each: each.apply(each.take_type(_LOGICAL_TYPES), 2, LOGIC[each.opcode])),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz", "brev"), _count),
    "not": lambda each: each.apply(each.take_type(_LOGICAL_TYPES), 1, operator.invert),
    "cnot": lambda each: each.apply(each.take_type(BITS), 1, lambda a: cast(a == 0, a.dtype)),
    "lop3": _look_up,
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "bmsk": _mask,
    "szext": _extend,
    "bfind": _find,
    "prmt": _permute,
}
