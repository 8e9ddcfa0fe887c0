"""Moves, comparisons and selections."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tegula.errors import CompilationError
from tegula.language.casts import filled
from tegula.language.dtypes import integer_type
from tegula.language.ptx import floats
from tegula.language.ptx.bits import LOGIC
from tegula.language.ptx.instructions import (
    BITS,
    FLOATS,
    INTEGERS,
    PREDICATE,
    TYPES,
    Instruction,
    Rules,
    Type,
    names_in,
)
from tegula.language.ptx.words import choose, concatenate, fields, reinterpret
from tegula.language.tiles import tensor

_Comparisons = dict[str, Callable[[tensor, tensor], tensor]]
_ON_INTEGERS: _Comparisons = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON_UNSIGNED: _Comparisons = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_ORDERED: _Comparisons = {
    **_ON_INTEGERS,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a < b) | (a >= b),
}
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
"""Each is the opposite of an ordered comparison."""
_COMPARED = BITS | INTEGERS | floats.TYPES


def _part_of(type: Type, count: int) -> Type:
    if count not in (1, 2, 4) or type.bits < 8 * count:
        raise CompilationError(f"{type.bits} bits cannot be a vector of {count}")
    return Type(integer_type(type.bits // count, signed=False))


def _move(instruction: Instruction) -> None:
    type = instruction.take_type(TYPES)
    target, source = instruction.operand(0), instruction.operand(1)
    if (parts := names_in(source)) is None:
        word = instruction.word_of(source, type)
    else:
        part = _part_of(type, len(parts))
        word = concatenate([instruction.word_of(each, part) for each in parts], type.bits)
    if (parts := names_in(target)) is None:
        return instruction.write(word)
    for name, value in zip(parts, fields(word, _part_of(type, len(parts)).element, len(parts)), strict=True):
        instruction.assign(name, value)


def _compare(instruction: Instruction, type: Type) -> list[tensor]:
    """A result for each half of a pair."""
    tests = _ON_INTEGERS | _ON_UNSIGNED if type.element.is_int_unsigned() else _ON_INTEGERS
    if type.element.is_floating():
        tests, flush = _ORDERED, floats.flushing(instruction)
        name = instruction.require(*tests, *_UNORDERED)
    else:
        name, flush = instruction.require(*tests), lambda x: x
    pairs = zip(instruction.read_parts(1, type), instruction.read_parts(2, type), strict=True)
    results = [tests[_UNORDERED.get(name, name)](flush(a), flush(b)) for a, b in pairs]
    return [~each for each in results] if name in _UNORDERED else results


def _combined(instruction: Instruction, results: list[tensor]) -> list[tensor]:
    if (logic := instruction.take(*LOGIC)) is None:
        return results
    return [LOGIC[logic](each, instruction.read(3, PREDICATE)) for each in results]


def _set_predicate(instruction: Instruction) -> None:
    results = _compare(instruction, instruction.take_type(_COMPARED))
    results = _combined(instruction, results if len(results) == 2 else [results[0], ~results[0]])
    for name, result in zip(instruction.operand(0).split("|", 1), results, strict=False):
        instruction.assign(name.strip(), result)


def _set(instruction: Instruction) -> None:
    made, compared = instruction.take_type(_COMPARED), instruction.take_type(_COMPARED)
    if made.element.is_floating():
        true = filled(1.0, made.element)
    else:
        true = filled(-1, integer_type(made.bits // compared.parts, signed=False))
    results = _combined(instruction, _compare(instruction, compared))
    instruction.write(concatenate([choose(each, true, 0) for each in results], made.bits))


def _select(instruction: Instruction) -> None:
    type = instruction.take_type(BITS | INTEGERS | FLOATS)
    if instruction.opcode == "selp":
        condition = instruction.read(3, PREDICATE)
    elif instruction.require("s32", "f32") == "s32":
        condition = instruction.read(3, TYPES["s32"]) >= 0
    else:
        condition = floats.flushing(instruction)(instruction.read(3, TYPES["f32"])) >= 0
    a, b = (instruction.word_of(instruction.operand(index), type) for index in (1, 2))
    instruction.write(choose(condition, a, reinterpret(b, a.dtype)))


RULES: Rules = {"mov": _move, "setp": _set_predicate, "set": _set, "selp": _select, "slct": _select}
