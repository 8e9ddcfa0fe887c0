"""Divisions of indices by one number. By a power of two, as in unpacking, they need no vector arithmetic."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.strides import StrideAnalysis, source_axes
from tegula.backends.cpu.code import CpuBuilder
from tegula.backends.cpu.lanes import LaneValues, Patterned, as_pattern, simplest

_DEEPEST_FACTOR = 10
_SHORTEST_LIKELY_ROW = 16
_LARGEST_FLIP = 1 << 16
_LONGEST_PERIOD = 1 << 30  # No 32-bit index wraps within one.


class Split(NamedTuple):
    """A division of a tile by one number. A shift or a mask of low bits counts too."""

    dividend: ir.Value
    divisor: int | ir.Value
    """A number, or a scalar of the kernel."""
    is_remainder: bool


def split_of(op: ir.Operation | None) -> Split | None:
    if not isinstance(op, (ir.Division, ir.AndIOp, ir.ShRSIOp, ir.ShRUIOp)):
        return None
    if not ir.shape_of(op.result) or ir.element_of(op.result) not in ("i32", "i64"):
        return None
    source = ir.producer_of(op.rhs)
    while isinstance(source, ir.ShapeOp) and source_axes(source) is not None:
        source = ir.producer_of(source.source)
    if isinstance(source, ir.SplatOp) and isinstance(op, ir.Division):
        return Split(op.lhs, source.source, isinstance(op, ir.Remainder))
    if not isinstance(source, ir.ConstantOp) or (number := source.value) <= 0:
        return None
    if isinstance(op, ir.Division):
        return Split(op.lhs, number, isinstance(op, ir.Remainder))
    if isinstance(op, ir.AndIOp):
        return Split(op.lhs, number + 1, True) if number < 2**30 and not number & number + 1 else None
    return Split(op.lhs, 1 << number, False) if number <= 30 else None


def wrapped_row_length(strides: StrideAnalysis, pointers: ir.Value, axis: int) -> int:
    """How long rows along `axis` are likely to be, if a term like `flat % width` makes them; else 0."""
    size = ir.shape_of(pointers)[axis]

    @functools.cache
    def length(tile: ir.Value, along: int | None) -> int:
        op = ir.producer_of(tile)
        if along is None:
            return 0
        if isinstance(op, (ir.AddPtrOp, ir.AddIOp, ir.ExtSIOp, ir.HintOp)):
            return max(length(operand, along) for operand in op.operands)
        if isinstance(op, ir.SubIOp):
            return length(op.lhs, along)
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            return length(op.source, axes[along])
        if isinstance(op, ir.Remainder) and (split := split_of(op)) and strides.of(op.lhs)[along] == 1:
            return min(size, split.divisor) if isinstance(split.divisor, int) else size
        return 0

    return length(pointers, axis)


def likely_row_axis(strides: StrideAnalysis, pointers: ir.Value) -> int | None:
    rank = len(ir.shape_of(pointers))
    if (axis := strides.contiguous_axis(pointers)) is not None or rank < 2:
        return axis
    length, axis = max((wrapped_row_length(strides, pointers, axis), axis) for axis in range(rank))
    return axis if length >= _SHORTEST_LIKELY_ROW else None


def bit_split_of(op: ir.Operation | None) -> Split | None:
    """If it divides by a power of two."""
    split = split_of(op)
    return split if split and isinstance(split.divisor, int) and split.divisor.bit_count() == 1 else None


def repeats_a_row(strides: StrideAnalysis, tile: ir.Value, axis: int = -1) -> bool:
    """Whether it is like `start + arange // 2` along `axis`."""
    op = ir.producer_of(tile)
    if isinstance(op, (ir.AddPtrOp, ir.AddIOp)):
        moving = [operand for operand in op.operands if strides.of(operand)[axis] != 0]
        return len(moving) == 1 and repeats_a_row(strides, moving[0], axis)
    if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
        return (behind := axes[axis]) is not None and repeats_a_row(strides, op.source, behind)
    split = bit_split_of(op)
    return split is not None and not split.is_remainder and strides.of(split.dividend)[axis] == 1


def rounds_up_below_zero(op: ir.Operation) -> bool:
    """Whether it does so for any element that the dividend may have."""
    if not isinstance(op, ir.Division) or not op.is_signed:
        return False
    source = ir.producer_of(op.lhs)
    while isinstance(source, ir.ShapeOp):
        source = ir.producer_of(source.source)
    return not isinstance(source, ir.ArangeOp) or source.start < 0


def split_lanes(
    code: CpuBuilder, op: ir.Operation, dividend: LaneValues, width: int, is_plain: bool
) -> LaneValues | None:
    """The result of a bit split, if the low bits of its lanes are known.

    Lanes that are `is_plain` are not negative, and none of them has wrapped.
    """
    split, lanes = bit_split_of(op), as_pattern(dividend, width)
    assert split and isinstance(split.divisor, int)
    if lanes is None or (rounds_up_below_zero(op) and not is_plain):
        return None
    (start, places, period), divisor = _low_bits(code, lanes), split.divisor
    stays_in_period = min(places) >= 0 and max(places) < period
    if not stays_in_period and (divisor > period or not (split.is_remainder or is_plain)):
        return None
    if lanes.exact and not is_plain and (not split.is_remainder or divisor > _LONGEST_PERIOD):
        return None
    element = ir.element_of(start)
    if split.is_remainder:
        rest = code.rem(start, divisor) if divisor > period else code.constant(0, element)
        return simplest(code, rest, [place % divisor for place in places])
    is_signed = isinstance(op, (ir.ShRSIOp, ir.DivSIOp))
    shift = code.constant(divisor.bit_length() - 1, element)
    quotient = code.op(ir.ShRSIOp if is_signed else ir.ShRUIOp, start, shift)
    return simplest(code, quotient, [place // divisor for place in places])


def flipped_lanes(code: CpuBuilder, op: ir.XOrIOp, source: LaneValues, width: int) -> LaneValues | None:
    """The result of `offsets ^ constant`, if the bits that it flips are known."""
    lanes, bits = as_pattern(source, width), ir.constant_of(op.rhs)
    if lanes is None or lanes.exact or bits is None or ir.element_of(op.result) not in ("i32", "i64"):
        return None
    start, places, period = _low_bits(code, lanes)
    is_known = 0 <= bits < min(period, _LARGEST_FLIP) and min(places) >= 0 and max(places) < period
    return simplest(code, start, [place ^ bits for place in places]) if is_known else None


def _low_bits(code: CpuBuilder, lanes: Patterned) -> tuple[ir.Value, list[int], int]:
    """A multiple of a power of two, how far each lane is past it, and that power."""
    modulus, residue = _congruence(lanes.base)
    period = math.gcd(modulus, _LONGEST_PERIOD)
    residue %= period
    return code.sub(lanes.base, residue), [residue + offset for offset in lanes.offsets], period


def _congruence(number: ir.Value, depth: int = _DEEPEST_FACTOR) -> tuple[int, int]:
    """A modulus, and the residue of a scalar of the lowered code. Wrapping keeps only powers of two."""
    op = ir.producer_of(number)
    if not depth or ir.element_of(number) not in ("i32", "i64"):
        return 1, 0
    if isinstance(op, ir.ConstantOp):
        return 0, int(op.value)
    if isinstance(op, ir.Resize):
        return _congruence(op.source, depth - 1)
    if (
        op is None
        and isinstance(loop := ir.holder_of(ir.block_of(number)), ir.ForOp)
        and number == loop.index
    ):
        modulus, residue = _congruence(loop.lower, depth - 1)
        return math.gcd(modulus, *_congruence(loop.step, depth - 1)), residue
    if not isinstance(op, (ir.Wrapping, ir.MinSIOp, ir.MaxSIOp, ir.SelectOp)):
        return 1, 0
    (m, a), (n, b) = (_congruence(operand, depth - 1) for operand in list(op.operands)[-2:])
    if isinstance(op, ir.MulIOp):
        return math.gcd(m * n, m * b, n * a), a * b
    if isinstance(op, ir.Wrapping):
        return math.gcd(m, n), a + b if isinstance(op, ir.AddIOp) else a - b
    return math.gcd(m, n, a - b), a
