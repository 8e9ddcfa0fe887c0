"""Constant bounds on integers that were unpacked from a few bits."""

from __future__ import annotations

from typing import NamedTuple

from tegula import ir


class Bounds(NamedTuple):
    low: int
    high: int

    def fits(self, bits: int, signed: bool = True) -> bool:
        first = -(1 << bits - 1) if signed else 0
        return first <= self.low and self.high < first + (1 << bits)

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def bounds_of(tile: ir.Value, depth: int = 8) -> Bounds:
    """Of its elements as signed numbers."""
    bits, op = ir.bit_width(ir.element_of(tile)), ir.producer_of(tile)
    found = _by_rule(op, bits, depth - 1) if op is not None and depth else None
    return found if found and found.fits(bits) else Bounds(-(1 << bits - 1), (1 << bits - 1) - 1)


def _by_rule(op: ir.Operation, bits: int, depth: int) -> Bounds | None:
    if isinstance(op, (ir.ConstantOp, ir.SplatOp)):
        number = ir.constant_of(op.source if isinstance(op, ir.SplatOp) else op.result)
        return Bounds(number, number) if isinstance(number, int) and bits > 1 else None
    if isinstance(op, (ir.ExtSIOp, ir.ShapeOp)):
        return bounds_of(op.source, depth)
    if isinstance(op, ir.ExtUIOp):
        source = bounds_of(op.source, depth)
        return source if source.low >= 0 else Bounds(0, (1 << ir.bit_width(ir.element_of(op.source))) - 1)
    if not isinstance(op, (ir.AndIOp, ir.AddIOp, ir.SubIOp, ir.ShRUIOp, ir.ShRSIOp)):
        return None
    a, b = bounds_of(op.lhs, depth), bounds_of(op.rhs, depth)
    if isinstance(op, ir.AndIOp):
        highs = [each.high for each in (a, b) if each.low >= 0]
        return Bounds(0, min(highs)) if highs else None
    if isinstance(op, ir.AddIOp):
        return Bounds(a.low + b.low, a.high + b.high)
    if isinstance(op, ir.SubIOp):
        return Bounds(a.low - b.high, a.high - b.low)
    if b.low != b.high or not 0 <= b.low < bits:
        return None
    if isinstance(op, ir.ShRUIOp) and a.low < 0:
        a = Bounds(0, (1 << bits) - 1)
    return Bounds(a.low >> b.low, a.high >> b.low)
