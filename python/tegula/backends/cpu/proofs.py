"""Tests on a few scalars that settle a debug build's checks of a whole tile, or show two tiles apart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.interior import LIMITS, Interior, Range
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.nests import Nest
from tegula.passes.insert_checks import checked_for_overflow, mask_of

_LEAST_REPEATS = 8  # A tile that is broadcast less costs as much to measure as to check.

_Placement = tuple[int | None, ...]
"""A tile's axis behind each axis of the checked one."""


def _placements(checked: ir.Value) -> dict[ir.Value, set[_Placement]]:
    """How each tile of indices lies within `checked`."""
    found: dict[ir.Value, set[_Placement]] = defaultdict(set)
    pending: list[tuple[ir.Value, _Placement]] = [(checked, tuple(range(len(ir.shape_of(checked)))))]
    while pending:
        tile, placement = pending.pop()
        placement = tuple(None if x is None or ir.shape_of(tile)[x] == 1 else x for x in placement)
        if placement in found[tile]:
            continue
        found[tile].add(placement)
        op = ir.producer_of(tile)
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            pending.append((op.source, tuple(None if x is None else axes[x] for x in placement)))
        elif isinstance(op, ir.Elementwise):
            pending += [(operand, placement) for operand in op.operands if ir.shape_of(operand)]
    return found


def _unrenamed(tile: ir.Value) -> ir.Value:
    op = ir.producer_of(tile)
    return _unrenamed(op.source) if isinstance(op, ir.ShapeOp) and source_axes(op) is not None else tile


def _comparisons(mask: ir.Value) -> Iterator[ir.CmpIOp]:
    """Signed ones, which hold wherever `mask` is true."""
    op = ir.producer_of(_unrenamed(mask))
    if isinstance(op, ir.AndIOp):
        for operand in op.operands:
            yield from _comparisons(operand)
    elif isinstance(op, ir.CmpIOp) and op.predicate[0] == "s":
        yield op


class Prover(Interior):
    """It also bounds indices that wrap around, and measures small tiles that come from memory."""

    def __init__(self, kernel: KernelState, checked: ir.Value) -> None:
        super().__init__(kernel, [])
        most = math.prod(ir.shape_of(checked)) // _LEAST_REPEATS
        self._measurable = {x for x, _ in kernel.fused_tree([checked]) if math.prod(ir.shape_of(x)) <= most}
        """What a held tile was computed from may be gone."""
        if (mask := mask_of(checked)) is not None:
            self._assume(mask, checked)

    def _assume(self, mask: ir.Value, checked: ir.Value) -> None:
        """Narrows the ranges of the indices that `mask` compares, to those of its true elements."""
        code, placements, narrowed = self._code, _placements(checked), dict[ir.Value, Range]()
        for op in _comparisons(mask):
            small, large = (op.lhs, op.rhs) if op.predicate[1] == "l" else (op.rhs, op.lhs)
            below, above, gap = self._range(small), self._range(large), int(op.predicate[2] == "t")
            if below is None or above is None:
                continue
            for side, found in (small, below), (large, above):
                tile = _unrenamed(side)
                # With `i[:, None] < n` for a mask, `i[None, :]` still takes all its values.
                if len(placements[tile]) > 1 or isinstance(ir.producer_of(tile), (ir.SplatOp, ir.ConstantOp)):
                    continue
                low, high, conditions = narrowed.get(tile, found)
                if side == small:
                    high = code.max(low, code.min(high, code.sub(above.high, gap)))
                else:
                    low = code.min(high, code.max(low, code.add(below.low, gap)))
                narrowed[tile] = Range(low, high, (*conditions, *below.conditions, *above.conditions))
        if narrowed:
            self._ranges = dict(narrowed)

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
            return self.are_apart(self._range(op.lhs), self._range(op.rhs))
        return code.all_of(self._conditions_for(op))

    def extent(self, pointers: ir.Value) -> Range | None:
        """From the first byte that they may touch to the last."""
        found, size = self._range(pointers), ir.size_of(ir.pointee_of(ir.element_of(pointers)))
        return found and found._replace(high=self._code.add(found.high, size - 1))

    def are_apart(self, a: Range | None, b: Range | None) -> Any:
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
