"""Tests on a few scalars that settle a whole tile of a debug build's checks."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.interior import LIMITS, Interior, Range
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.nests import Nest
from tegula.passes.insert_checks import checked_for_overflow

_LEAST_REPEATS = 8  # A tile that is broadcast less costs as much to measure as to check.


class Prover(Interior):
    """It also bounds indices that wrap around, and measures small tiles that come from memory."""

    def __init__(self, kernel: KernelState, checked: ir.Value) -> None:
        super().__init__(kernel, [])
        most = math.prod(ir.shape_of(checked)) // _LEAST_REPEATS
        self._measurable = {x for x, _ in kernel.fused_tree([checked]) if math.prod(ir.shape_of(x)) <= most}
        """What a held tile was computed from may be gone."""

    def proves(self, truth: ir.Value) -> Any:
        """A test on scalars which passes only if every element is true: a Python bool, or an i1."""
        code, op = self._code, ir.producer_of(truth)
        if op is None or truth in self._kernel.held or not ir.shape_of(truth):
            return False
        if isinstance(op, ir.OrIOp):
            sides = [side for side in map(self.proves, op.operands) if side is not False]
            is_known = not sides or any(side is True for side in sides)
            return bool(sides) if is_known else reduce(partial(code.op, ir.OrIOp), sides)
        if isinstance(op, ir.AndIOp) or source_axes(op) is not None:
            return code.all_of([self.proves(operand) for operand in op.operands])
        if (checked := checked_for_overflow(op)) is not None:
            found = self._range(checked)
            return found is not None and code.all_of(found.conditions)
        if isinstance(op, ir.CmpIOp) and op.predicate == "ne":
            return self._are_apart(self._range(op.lhs), self._range(op.rhs))
        return code.all_of(self._conditions_for(op))

    def _are_apart(self, a: Range | None, b: Range | None) -> Any:
        if a is None or b is None:
            return False
        gap = self._code.max(self._code.sub(a.low, b.high), self._code.sub(b.low, a.high))
        return self._code.all_of([self._code.test("slt", 0, gap), *a.conditions, *b.conditions])

    def _divided_range(self, op: ir.Division) -> Range | None:
        code, dividend, divisor = self._code, self._range(op.lhs), self._range(op.rhs)
        if dividend is None or divisor is None:
            return None
        tests = code.test("sle", 0, dividend.low), code.test("slt", 0, divisor.low)
        conditions = *tests, *dividend.conditions, *divisor.conditions
        lowest = code.div(code.max(dividend.low, 0), code.max(divisor.high, 1))
        highest = code.div(code.max(dividend.high, 0), code.max(divisor.low, 1))
        if isinstance(op, ir.Quotient):
            return Range(lowest, highest, conditions)
        low = code.max(0, code.sub(dividend.low, code.mul(highest, divisor.high)))
        high = code.min(code.sub(divisor.high, 1), code.sub(dividend.high, code.mul(lowest, divisor.low)))
        # Within these, the products above cannot overflow.
        small = (code.test("slt", each.high, LIMITS["i32"]) for each in (dividend, divisor))
        return Range(low, high, (*conditions, *small))

    def _range(self, tile: ir.Value) -> Range | None:
        if super()._range(tile) is None and tile in self._measurable and ir.element_of(tile) in LIMITS:
            low, high = self._measure(tile)
            self._ranges[tile] = self._within(low, high, LIMITS[ir.element_of(tile)])
        return self._ranges[tile]

    def _measure(self, tile: ir.Value) -> list[ir.Value]:
        code, shape = self._code, ir.shape_of(tile)

        def visit(number: Int, extremes: list[ir.Value]) -> list[ir.Value]:
            at = (
                code.rem(code.div(number, math.prod(shape[axis + 1 :])), size)
                for axis, size in enumerate(shape)
            )
            value = code.resize(Nest(self._kernel).dense(tile, Index(tuple(at))), "i64")
            return [code.min(extremes[0], value), code.max(extremes[1], value)]

        return code.repeat(0, math.prod(shape), 1, visit, [code.integer(2**63 - 1), code.integer(-(2**63))])
