"""The run-time test for a tile's interior, where every mask is true and no index wraps around.

It bounds each integer tile by interval arithmetic on scalars, once per nest. If the test passes, the
nest runs with no masks, `offsets % n` is plain offsets, and `offsets // n` is a scalar.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.splits import bit_split_of, rounds_up_below_zero

LIMITS = {"i32": 2**31, "i64": 2**61}  # Within these, the bounds themselves cannot overflow.


class Range(NamedTuple):
    low: Int
    high: Int
    conditions: tuple[Any, ...] = ()
    """The range holds if these do."""


class Turn(NamedTuple):
    """Between which positions of a row a mask changes."""

    earliest: Int
    latest: Int
    starts_true: bool


class Interior:
    def __init__(
        self, kernel: KernelState, roots: Iterable[ir.Value], stores: Iterable[ir.PointerAccess] = ()
    ) -> None:
        self._kernel = kernel
        self._code = kernel.code
        self._ranges: dict[ir.Value, Range | None] = {}
        self._conditions: list[Any] = []
        self.true_masks: set[ir.Value] = set()
        self.unwrapped: dict[ir.Value, Int] = {}
        """A quotient's one value, or how far a remainder or zero extension is below its operand."""
        self._wraps: dict[ir.Value, Int] = {}
        self.rounding_down: set[ir.Operation] = set()
        """Divisions by powers of two, whose dividends are not negative."""
        self.is_complete = True
        """Whether every mask is gone, and every remainder in an address."""

        fused = [ir.producer_of(tile) for tile, _ in kernel.fused_tree(roots) if tile not in kernel.held]
        for access in dict.fromkeys(op for op in (*stores, *fused) if isinstance(op, ir.PointerAccess)):
            if (mask := access.mask) is not None:
                self._assume_true(mask)
            for tile, _ in kernel.fused_tree([access.pointer]):
                self.assume_unwrapped(tile)
        for op in fused:
            if op is not None and bit_split_of(op) and rounds_up_below_zero(op):
                self._assume_not_negative(op)
        self.holds = self._code.all_of(list({id(c): c for c in self._conditions}.values()))
        """A Python bool, or an i1."""

    def live_sizes(self, mask: ir.Value) -> list[Int]:
        """For each axis, a size past which `mask` is false, as `offsets < n` makes it."""
        code, op, sizes = self._code, ir.producer_of(mask), list[Int](ir.shape_of(mask))
        if op is None or mask in self._kernel.held:
            return sizes
        if isinstance(op, ir.AndIOp):
            return [code.min(a, b) for a, b in zip(*map(self.live_sizes, (op.lhs, op.rhs)), strict=True)]
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            live = self.live_sizes(op.source)
            return [size if axis is None else live[axis] for size, axis in zip(sizes, axes, strict=True)]
        if isinstance(op, ir.CmpIOp):
            turns = [self.turn(op, axis) for axis in range(len(sizes))]
            return [x.latest if x and x.starts_true else size for x, size in zip(turns, sizes, strict=True)]
        return sizes

    def turn(self, op: ir.CmpIOp, axis: int) -> Turn | None:
        """Of a comparison of offsets that count up along `axis`."""
        code, size, strides = self._code, ir.shape_of(op.result)[axis], self._kernel.plan.strides
        counts = [strides.of(side)[axis] == 1 for side in (op.lhs, op.rhs)]
        if op.predicate[0] != "s" or sum(counts) != 1:
            return None
        offsets, bound = map(self._range, (op.lhs, op.rhs) if counts[0] else (op.rhs, op.lhs))
        if not offsets or not bound or (exact := code.all_of(offsets.conditions + bound.conditions)) is False:
            return None
        starts_true = (op.predicate[1] == "l") == counts[0]
        turns_after_equal = (op.predicate[2] == "e") == starts_true

        def position(limit: Int, first: Int, unknown: int) -> Int:
            found = code.max(0, code.min(size, code.add(code.sub(limit, first), int(turns_after_equal))))
            return found if exact is True else code.select(exact, code.integer(found), code.integer(unknown))

        # An element at position p lies between the lowest first one plus p, and the highest plus p.
        earliest = position(bound.low, code.sub(offsets.high, size - 1), 0)
        return Turn(earliest, position(bound.high, offsets.low, size), starts_true)

    def _require(self, conditions: Iterable[Any]) -> bool:
        """Adds to the test, unless that would make it fail always."""
        conditions = list(conditions)
        if any(condition is False for condition in conditions):
            self.is_complete = False
            return False
        self._conditions += conditions
        return True

    def _assume_true(self, mask: ir.Value) -> None:
        op = ir.producer_of(mask)
        if mask in self.true_masks:
            return
        if op is None or mask in self._kernel.held:
            self.is_complete = False
        elif isinstance(op, ir.AndIOp) or source_axes(op) is not None:
            for operand in op.operands:
                self._assume_true(operand)
        elif self._require(self._conditions_for(op)):
            self.true_masks.add(mask)

    def _assume_not_negative(self, division: ir.Operation) -> None:
        dividend, _ = division.operands
        if 1 in self._kernel.plan.strides.of(dividend) and (found := self._range(dividend)):
            conditions = [self._code.test("sle", 0, found.low), *found.conditions]
            if not any(condition is False for condition in conditions):
                self._conditions += conditions
                self.rounding_down.add(division)

    def _conditions_for(self, op: ir.Operation) -> list[Any]:
        """If these hold, every element of its result is true."""
        if isinstance(op, ir.SplatOp):
            return [self._kernel.scalars[op.source]]
        if isinstance(op, ir.ConstantOp):
            return [bool(op.value)]
        if not isinstance(op, ir.CmpIOp) or (predicate := op.predicate) in ("eq", "ne"):
            return [False]
        small, large = map(self._range, (op.lhs, op.rhs) if predicate[1] == "l" else (op.rhs, op.lhs))
        if small is None or large is None:
            return [False]
        conditions = [self._code.test(f"sl{predicate[2]}", small.high, large.low)]
        if predicate[0] == "u":
            conditions.append(self._code.test("sle", 0, small.low))
        return [*conditions, *small.conditions, *large.conditions]

    def assume_unwrapped(self, tile: ir.Value) -> None:
        op = ir.producer_of(tile)
        if op is None or tile in self.unwrapped:
            return
        if isinstance(op, ir.Division) or (isinstance(op, ir.ExtUIOp) and ir.element_of(op.source) == "i32"):
            found = self._range(tile)
            if self._require(found.conditions if found else [False]):
                self.unwrapped[tile] = self._wraps.get(tile, 0)
                for inner, _ in self._kernel.fused_tree(
                    [op.lhs if isinstance(op, ir.Division) else op.source]
                ):
                    self.assume_unwrapped(inner)
        elif tile in self._kernel.held and ir.element_of(tile) != "i1":
            self.is_complete = False

    def _divided_range(self, op: ir.Division) -> Range | None:
        """Of a quotient or remainder, if all the tile's elements have one quotient."""
        code, dividend, divisor = self._code, self._range(op.lhs), self._range(op.rhs)
        if dividend is None or divisor is None or any(self._kernel.plan.strides.of(op.rhs)):
            return None
        # A tile that spans a constant divisor never has: do not let it spoil the test for masks.
        strides, shape = self._kernel.plan.strides.of(op.lhs), ir.shape_of(op.result)
        span = sum(abs(s) * (n - 1) for s, n in zip(strides, shape, strict=True) if isinstance(s, int))
        if isinstance(divisor.low, int) and span >= divisor.low:
            return None
        quotient = code.div(dividend.low, code.max(divisor.low, 1))
        passed = code.mul(quotient, divisor.low)
        low, high = code.sub(dividend.low, passed), code.sub(dividend.high, passed)
        tests = code.test("sle", 0, dividend.low), code.test("slt", high, divisor.low)
        conditions = (
            *tests,
            code.test("eq", divisor.low, divisor.high),
            *dividend.conditions,
            *divisor.conditions,
        )
        if isinstance(op, ir.Remainder):
            self._wraps[op.result] = passed
            return Range(low, high, conditions)
        self._wraps[op.result] = quotient
        return Range(quotient, quotient, conditions)

    def _range(self, tile: ir.Value) -> Range | None:
        if tile not in self._ranges:
            op, element = ir.producer_of(tile), ir.element_of(tile)
            element = lowered_element(element) if ir.is_pointer(element) else element
            # A held tile may have outlived what it was computed from, but indices need only scalars.
            is_lost = tile in self._kernel.held and not isinstance(op, ir.Division)
            if op is None or element not in LIMITS or is_lost:
                self._ranges[tile] = None
            else:
                self._ranges[tile] = self._compute_range(op, LIMITS[element])
        return self._ranges[tile]

    def _within(self, low: Int, high: Int, limit: int, *earlier: Range) -> Range:
        tests = self._code.test("sle", -limit, low), self._code.test("slt", high, limit)
        inherited = {id(c): c for each in earlier for c in each.conditions}
        return Range(low, high, (*tests, *inherited.values()))

    def _compute_range(self, op: ir.Operation, limit: int) -> Range | None:
        code = self._code
        if isinstance(op, ir.ArangeOp):
            return Range(op.start, op.start + ir.shape_of(op.result)[0] - 1)
        if isinstance(op, (ir.ConstantOp, ir.SplatOp)):
            scalar = self._kernel.scalars[op.source] if isinstance(op, ir.SplatOp) else op.value
            number = code.resize(code.known(scalar), "i64")
            return Range(number, number) if limit == LIMITS["i32"] else self._within(number, number, limit)
        if isinstance(op, (ir.HintOp, ir.ExtSIOp, ir.PtrToIntOp)) or (
            isinstance(op, ir.ShapeOp) and source_axes(op) is not None
        ):
            return self._range(op.source)
        if isinstance(op, ir.Division):
            return self._divided_range(op)
        if isinstance(op, ir.ExtUIOp):
            found = self._range(op.source)
            return found and found._replace(conditions=(code.test("sle", 0, found.low), *found.conditions))
        if not isinstance(op, (ir.AddIOp, ir.SubIOp, ir.MulIOp, ir.AddPtrOp)):
            return None
        a, b = map(self._range, op.operands)
        if a is None or b is None:
            return None
        if isinstance(op, ir.AddPtrOp):
            size = ir.size_of(ir.pointee_of(ir.element_of(op.result)))
            b = self._within(b.low, b.high, limit // 8, b)
            b = b._replace(low=code.mul(b.low, size), high=code.mul(b.high, size))
        if isinstance(op, (ir.AddIOp, ir.AddPtrOp)):
            return self._within(code.add(a.low, b.low), code.add(a.high, b.high), limit, a, b)
        if isinstance(op, ir.SubIOp):
            return self._within(code.sub(a.low, b.high), code.sub(a.high, b.low), limit, a, b)
        if limit > LIMITS["i32"]:
            a, b = (self._within(x.low, x.high, LIMITS["i32"], x) for x in (a, b))
        corners = [
            code.mul(x, y)
            for x in {id(v): v for v in a[:2]}.values()
            for y in {id(v): v for v in b[:2]}.values()
        ]
        low = high = corners[0]
        for corner in corners[1:]:
            low, high = code.min(low, corner), code.max(high, corner)
        return self._within(low, high, limit, a, b)
