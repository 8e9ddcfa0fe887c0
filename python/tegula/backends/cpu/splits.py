"""Divisions of indices by one number. By a power of two, as in unpacking, they need no vector arithmetic."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.strides import StrideAnalysis, source_axes
from tegula.backends.cpu.code import CpuBuilder
from tegula.backends.cpu.lanes import LaneValues, Linear, Repeated, Uniform, Varying

_DEEPEST_FACTOR = 10
_SHORTEST_LIKELY_ROW = 16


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


def split_lanes(code: CpuBuilder, op: ir.Operation, dividend: LaneValues, width: int) -> LaneValues | None:
    """The result of a bit split that rounds down, if its lanes count up from a multiple of their number."""
    split = bit_split_of(op)
    assert split and isinstance(split.divisor, int)
    if not isinstance(dividend, Linear) or not isinstance(dividend.stride, int) or dividend.stride != 1:
        return None
    if _factor(dividend.base) % width:
        return None
    first, divisor, element = dividend.base, split.divisor, ir.element_of(dividend.base)
    if split.is_remainder and divisor < width:
        return Varying(code.numbers([lane % divisor for lane in range(width)], element))
    if split.is_remainder:
        return Linear(code.rem(first, divisor), 1)
    shift = ir.ShRSIOp if isinstance(op, ir.ShRSIOp) else ir.ShRUIOp
    quotient = code.op(shift, first, code.constant(divisor.bit_length() - 1, element))
    return Repeated(Linear(quotient, 1), divisor) if divisor < width else Uniform(quotient)


def _factor(number: ir.Value, depth: int = _DEEPEST_FACTOR) -> int:
    """One that divides a scalar of the lowered code. Only its powers of two survive wrapping."""
    op = ir.producer_of(number)
    if isinstance(op, ir.ConstantOp):
        return int(op.value)
    if not depth:
        return 1
    if op is None:
        loop = ir.holder_of(ir.block_of(number))
        parts = [loop.lower, loop.step] if isinstance(loop, ir.ForOp) and number == loop.index else []
    elif isinstance(op, ir.MulIOp):
        return _factor(op.lhs, depth - 1) * _factor(op.rhs, depth - 1)
    elif isinstance(op, ir.SelectOp):
        parts = [op.if_true, op.if_false]
    elif isinstance(op, (ir.AddIOp, ir.SubIOp, ir.MinSIOp, ir.MaxSIOp, ir.Resize)):
        parts = list(op.operands) if all(ir.bit_width(ir.element_of(x)) >= 32 for x in op.operands) else []
    else:
        parts = []
    return math.gcd(*(_factor(part, depth - 1) for part in parts)) if parts else 1
