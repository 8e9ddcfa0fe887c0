"""Integers of a few bits become floats by bit operations, two 16-bit ones at a time, and with no `I2F`.

The fp16 number 1024 has the bits 0x6400, and its last place is 1. So for a nibble n at the foot of a word:

    (word & 0xF) | 0x6400  is  1024 + n,  and  (word & 0xF0) | 0x5400  is  64 + n  for the nibble above it.

One subtraction then leaves n, plus any constant. A signed field has its sign flipped by the same operation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of
from tegula.elements import BY_MLIR_NAME

_WIDEST = 8
_AND_THEN_XOR = 0x6A
"""The truth table of `(a & b) ^ c`, as `lop3` takes it."""


class Field(NamedTuple):
    """An integer that is some bits of a word, plus a constant."""

    word: Reg
    """Of at most 32 bits."""
    start: int
    width: int
    is_signed: bool
    moved: Reg | None = None
    """Added to `start` at run time."""
    addend: int = 0

    @property
    def lowest(self) -> int:
        return self.addend - (self.is_signed << self.width - 1)


def field_of(x: Reg, is_signed: bool, depth: int = 8) -> Field | None:
    """One that equals `x`, read with or without a sign."""
    if (width := width_of(x.type)) > 32 or width == 1 or x.base is None:
        return None
    found = _narrower(x, is_signed, depth - 1) if depth else None
    # Where a sum wraps, or a negative number is read as unsigned, only the whole will do.
    if found and 0 <= found.lowest + (is_signed << width - 1) <= (1 << width) - (1 << found.width):
        return found
    if x.name == "llvm.extractelement":
        vector, index = x.operands
        if vector.name == "llvm.bitcast" and vector.operands[0].type in ("i16", "i32"):
            return Field(vector.operands[0], index.number * width, width, is_signed)
    return Field(x, 0, width, is_signed)


def _plain(x: Reg, is_signed: bool, depth: int) -> Field | None:
    found = field_of(x, is_signed, depth)
    return Field(x, 0, width_of(x.type), is_signed) if found and found.addend else found


def _narrower(x: Reg, is_signed: bool, depth: int) -> Field | None:
    if x.addend and x.base:
        found = field_of(x.base, is_signed, depth)
        return found and found._replace(addend=found.addend + x.addend)
    if x.name in ("llvm.sext", "llvm.zext"):
        return field_of(x.operands[0], x.name == "llvm.sext", depth)
    if x.name == "llvm.trunc" or (x.name == "llvm.and" and _is_low_mask(x.operands[1].number)):
        kept = width_of(x.type) if x.name == "llvm.trunc" else x.operands[1].number.bit_length()
        found = _low_bits(x.operands[0], depth)
        if found and (found.width >= kept or not found.is_signed):
            fits = found.width >= kept and is_signed and x.name == "llvm.trunc"
            return found._replace(width=min(kept, found.width), is_signed=fits)
    if x.name in ("llvm.lshr", "llvm.ashr") and x.operands[1].number is not None:
        return _shifted(x.operands[0], x.operands[1].number, x.name == "llvm.ashr", depth)
    return None


def _is_low_mask(number: int | None) -> bool:
    return number is not None and number > 0 and not number & number + 1


def _shifted(x: Reg, distance: int, is_signed: bool, depth: int) -> Field | None:
    width = width_of(x.type)
    if x.name == "llvm.shl" and (up := x.operands[1].number) is not None and 0 <= up <= distance:
        found = _low_bits(x.operands[0], depth)
        if found and found.width >= width - up:
            return found._replace(
                start=found.start + distance - up, width=width - distance, is_signed=is_signed
            )
        return None
    found = _plain(x, is_signed, depth)
    if found is None or distance >= found.width:
        return None
    return found._replace(start=found.start + distance, width=found.width - distance)


def _low_bits(x: Reg, depth: int) -> Field | None:
    """A field that `x` ends in. Above it, `x` has zeros unless the field is marked as signed."""
    if x.name in ("llvm.lshr", "llvm.ashr") and (distance := x.operands[1]).number is None:
        found, moved = _plain(x.operands[0], x.name == "llvm.ashr", depth), distance.base
        if (
            found
            and moved
            and not found.moved
            and moved.ones >= 0
            and distance.addend >= 0
            and moved.ones + distance.addend < found.width
        ):
            return Field(
                found.word,
                found.start + distance.addend,
                found.width - distance.addend - moved.ones,
                True,
                moved,
            )
    if x.name in ("llvm.lshr", "llvm.ashr"):
        return _plain(x, x.name == "llvm.ashr", depth)
    return _plain(x, x.name == "llvm.sext", depth)


def _magic(field: Field, start: int, type: str) -> tuple[int, int, float]:
    """For the field at `start` in a float: its mask, the bits to XOR in, and what then is too much."""
    form = BY_MLIR_NAME[type]
    exponent = form.mantissa_bits - start
    bits = exponent + form.exponent_bias << form.mantissa_bits | field.is_signed << start + field.width - 1
    return (1 << field.width) - 1 << start, bits, 2.0**exponent - field.lowest


def _masked(code: Scalars, word: Reg, mask: int, bits: int) -> Reg:
    operands = word, code.constant(mask), code.constant(bits)
    return code.instruction("lop3.b32", "i32", *operands, literal=_AND_THEN_XOR)


def word_of(code: Scalars, field: Field, dropped: int = 0) -> Reg:
    word = code.resize(field.word, "i32")
    if field.moved:
        word = code.bitwise("lshr", word, code.resize(field.moved, "i32"))
    return code.bitwise("lshr", word, dropped)


def is_narrow(field: Field) -> bool:
    return field.width <= _WIDEST and abs(field.lowest) <= 1 << _WIDEST


def to_single(code: Scalars, field: Field) -> Reg:
    dropped = 16 if field.start + field.width > BY_MLIR_NAME["f32"].mantissa_bits else 0
    dropped = min(dropped, field.start)
    mask, bits, excess = _magic(field, field.start - dropped, "f32")
    number = code.bitcast(_masked(code, word_of(code, field, dropped), mask, bits), "f32")
    return code.pure("llvm.fsub", "f32", number, code.constant(excess, "f32"))


def _side_by_side(code: Scalars, fields: Sequence[Field], room: int) -> tuple[Reg, list[int]]:
    """A word with a field in each half, and where each starts there: low enough to end within `room` bits."""
    low, high = fields
    if (low.word, low.moved, low.start + 16) == (high.word, high.moved, high.start):
        dropped = (
            0 if low.start + low.width <= room else 8 if 8 <= low.start <= room + 8 - low.width else low.start
        )
        return word_of(code, low, dropped), [low.start - dropped] * 2
    words, starts, selector = [], [], code.constant(0)
    for half, field in enumerate(fields):
        dropped = field.start % 8 if field.start % 8 + field.width > min(8, room) else 0
        if field.moved and not field.moved.ones % 8:  # A whole number of bytes, which the selector can skip.
            skipped = code.bitwise("lshr", code.resize(field.moved, "i32"), 3)
            selector, field = code.add(selector, code.mul(skipped, 1 << 8 * half)), field._replace(moved=None)
        words.append(word_of(code, field, dropped))
        starts.append(field.start % 8 - dropped)
        selector = code.add(selector, 4 * half + field.start // 8 << 8 * half)
    return code.instruction("prmt.b32", "i32", *words, selector), starts


def to_halves(code: Scalars, fields: Sequence[Field], type: str) -> Reg | None:
    """The word that holds two, or None where the constant to subtract is no number of that type."""
    room, pair = BY_MLIR_NAME[type].mantissa_bits, f"vector<2x{type}>"

    def minus(numbers: Reg, others: Reg) -> Reg:
        return code.bitcast(
            code.pure("llvm.fsub", pair, code.bitcast(numbers, pair), code.bitcast(others, pair)), "i32"
        )

    def less(numbers: Reg, excess: Sequence[float]) -> Reg | None:
        rounded = np.array(excess).astype(BY_MLIR_NAME[type].numpy)
        if rounded.astype(float).tolist() != list(excess):
            return None
        return minus(numbers, code.constant(int(rounded.view(np.int32)[0]))) if any(excess) else numbers

    if all(field.width <= room for field in fields):
        word, starts = _side_by_side(code, fields, room)
        masks, bits, excess = zip(
            *(_magic(field, start, type) for field, start in zip(fields, starts, strict=True)), strict=True
        )
        return less(_masked(code, word, masks[0] | masks[1] << 16, bits[0] | bits[1] << 16), excess)
    if any(field.width <= room for field in fields):
        return None
    # bf16 holds only 7 bits. Those make 128 + low, and the eighth makes 128 or 256 to take from that.
    word, _ = _side_by_side(code, fields, _WIDEST)
    tops = [0x4300 if field.is_signed else 0x4380 for field in fields]
    centred = minus(
        _masked(code, word, 0x007F007F, 0x43004300), _masked(code, word, 0x00800080, tops[0] | tops[1] << 16)
    )
    return less(centred, [-128.0 - field.lowest for field in fields])
