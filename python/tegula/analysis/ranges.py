"""The lowest and highest value of an integer, over every lane, iteration and program of a launch.

Its ends are numbers, or formulas in the kernel's parameters and grid:

    pid * 128 + arange(0, 128)   lies in   [0, (grid[0] - 1) * 128 + 127],   if the latter fits in int32
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.axes import AxisAnalysis
from tegula.analysis.formulas import Formulas, Requirement, Term, at_most, is_infinite, is_nonnegative

_MOST_PROGRAMS = (1 << 31) - 1, 65535, 65535
"""Along each axis: CUDA's limits. Only the GPU's back end uses this analysis."""
_SAME_VALUES = ir.ShapeOp, ir.HintOp
_OPPOSITES = {"slt": "sge", "sge": "slt", "sle": "sgt", "sgt": "sle"}
_MIRRORS = {"slt": "sgt", "sgt": "slt", "sle": "sge", "sge": "sle"}


class Range(NamedTuple):
    """Of the value read as signed. A bool is 0 or 1."""

    low: Term
    high: Term
    needs: frozenset[Requirement] = frozenset()
    """It holds only in the launches that meet these."""

    @property
    def is_finite(self) -> bool:
        return not is_infinite(self.low) and not is_infinite(self.high)

    @property
    def is_point(self) -> bool:
        return bool(self.low == self.high)

    def within(self, low: Term, high: Term) -> Range | None:
        """The same, needing also that it lies between these. None if no launch can tell."""
        below, above = at_most(low, self.low), at_most(self.high, high)
        return None if below is None or above is None else self._replace(needs=self.needs | below | above)


def limits_of(value: ir.Value) -> tuple[int, int]:
    bits = ir.bit_width(ir.element_of(value))
    return (0, 1) if bits == 1 else (-(1 << bits - 1), (1 << bits - 1) - 1)


def _is_integer(value: ir.Value) -> bool:
    return ir.element_of(value)[0] == "i"


class RangeAnalysis:
    """The ends are numbers. With `at_launch` they are formulas, or infinite where they depend on data."""

    def __init__(self, kernel: ir.FuncOp, axes: AxisAnalysis | None, at_launch: bool) -> None:
        self.combine = Formulas()
        self.at_launch = at_launch
        self._kernel, self._axes = kernel, axes
        self._ranges: dict[ir.Value, Range] = {}
        self._clamps: dict[ir.Value, list[tuple[str, ir.Value]]] = {}
        self._everywhere = self
        self._blocks: dict[ir.Block, RangeAnalysis] = {}

    def at(self, op: ir.Operation) -> RangeAnalysis:
        """The ranges whenever `op` runs, which the branches around it may narrow."""
        if op.block not in self._blocks:
            holder = op.parent
            around = self if holder == self._kernel else self.at(holder)
            self._blocks[op.block] = (
                around._inside(holder, op.block) if isinstance(holder, ir.IfOp) else around
            )
        return self._blocks[op.block]

    def _inside(self, branch: ir.IfOp, side: ir.Block) -> RangeAnalysis:
        test = ir.producer_of(branch.condition)
        if not isinstance(test, ir.CmpIOp) or (relation := test.predicate) not in _OPPOSITES:
            return self
        left, right = test.lhs, test.rhs
        if limits_of(left) == (0, 1):
            return self
        relation = relation if side == branch.blocks[0] else _OPPOSITES[relation]
        inner = copy.copy(self)
        inner._ranges, inner._clamps = {}, dict(self._clamps)
        for value, clamp in ((left, (relation, right)), (right, (_MIRRORS[relation], left))):
            inner._clamps[value] = [*self._clamps.get(value, ()), clamp]
        return inner

    def __getitem__(self, value: ir.Value) -> Range:
        pending = [value]
        while pending:  # Not by recursion, since unrolled kernels have long chains.
            if pending[-1] in self._ranges:
                pending.pop()
            elif waiting := [each for each in self._inputs(pending[-1]) if each not in self._ranges]:
                pending += waiting
            else:
                ready = pending.pop()
                self._ranges[ready] = self._anything(ready)  # For a step that depends on what it moves.
                self._ranges[ready] = self._clamped(ready, self._derive(ready) or self._anything(ready))
        return self._ranges[value]

    def sum(self, a: Range, b: Range) -> Range:
        """Of two numbers that do not wrap."""
        low, high = (self.combine("add", x, y) for x, y in zip(a[:2], b[:2], strict=True))
        return Range(low, high, a.needs | b.needs)

    def product(self, a: Range, b: Range) -> Range | None:
        """Of two numbers that do not wrap."""
        if not a.is_finite or not b.is_finite:
            return None
        if any(is_nonnegative(x.low) and (x.is_point or is_nonnegative(y.low)) for x, y in ((a, b), (b, a))):
            low, high = self.combine("multiply", a.low, b.low), self.combine("multiply", a.high, b.high)
        else:
            corners = list(dict.fromkeys(self.combine("multiply", x, y) for x in a[:2] for y in b[:2]))
            low, high, _ = _hull(self, corners, corners)
        return Range(low, high, a.needs | b.needs)

    def trips(self, loop: ir.ForOp) -> Range | None:
        """How many iterations came before the one that is running."""
        lower, upper, step = self[loop.lower], self[loop.upper], self[loop.step].within(1, math.inf)
        if loop.is_unsigned or step is None or not lower.is_finite or not upper.is_finite:
            return None
        distance = self.combine("subtract", self.combine("subtract", upper.high, 1), lower.low)
        most = self.combine("divide", self.combine("max", distance, 0), step.low)
        return Range(0, most, lower.needs | upper.needs | step.needs)

    @staticmethod
    def _inputs(value: ir.Value) -> list[ir.Value]:
        op = ir.producer_of(value)
        is_known = type(op) in _RULES or isinstance(op, _SAME_VALUES)
        return list(filter(_is_integer, op.operands)) if op is not None and is_known else []

    def _anything(self, value: ir.Value) -> Range:
        low, high = limits_of(value)
        return Range(-math.inf, math.inf) if self.at_launch and high >= 1 << 16 else Range(low, high)

    def _clamped(self, value: ir.Value, found: Range) -> Range:
        low, high, needs = found
        for relation, other in self._clamps.get(value, ()) if not found.is_point else ():
            limit, gap = self._everywhere[other], int(relation in ("slt", "sgt"))
            if relation in ("slt", "sle"):
                high = self.combine("min", high, self.combine("subtract", limit.high, gap))
            else:
                low = self.combine("max", low, self.combine("add", limit.low, gap))
            needs |= limit.needs
        return Range(low, high, needs)

    def _derive(self, value: ir.Value) -> Range | None:
        if (op := ir.producer_of(value)) is None:
            return self._argument(value)
        if isinstance(op, _SAME_VALUES):
            return self[op.source]
        if (rule := _RULES.get(type(op))) is None:
            return None
        inputs = [self[operand] for operand in op.operands]
        if (found := rule(self, op, *inputs)) is None:
            return None
        found = found._replace(needs=found.needs.union(*(each.needs for each in inputs)))
        return found.within(*limits_of(value)) if isinstance(op, _MAY_WRAP) else found

    def _argument(self, value: ir.Value) -> Range | None:
        block = ir.block_of(value)
        holder, position = ir.holder_of(block), ir.arguments_of(block).index(value)
        if holder == self._kernel and self.at_launch and (highest := limits_of(value)[1]) > 1:
            parameter = self.combine.parameter(position)  # An unsigned one may be too high to read as signed.
            return Range(parameter, parameter).within(-math.inf, highest if highest < 1 << 62 else math.inf)
        if not isinstance(holder, ir.ForOp) or holder.is_unsigned:
            return None
        if position:
            return self._everywhere._counter(holder, position - 1)
        lower, upper = self[holder.lower], self[holder.upper]
        high = self.combine("subtract", upper.high, 1)
        if isinstance(high, int) and self._axes is not None:
            high -= high % self._axes[value].axes[0].divisibility
        return Range(lower.low, high, lower.needs | upper.needs)

    def _counter(self, loop: ir.ForOp, index: int) -> Range | None:
        """A carried value to which each iteration adds something."""
        carried, update = loop.carried[index], ir.producer_of(loop.end.values[index])
        if not isinstance(update, ir.AddIOp) or carried not in update.operands:
            return None
        self._ranges.setdefault(carried, self._anything(carried))
        start, move = self[loop.initial[index]], self[update.rhs if update.lhs == carried else update.lhs]
        if (trips := self.trips(loop)) is None or not move.is_finite:
            return None
        combine = self.combine
        low, high = (
            combine("add", first, combine("multiply", trips.high, combine(pick, each, 0)))
            for first, each, pick in ((start.low, move.low, "min"), (start.high, move.high, "max"))
        )
        return Range(low, high, trips.needs | start.needs | move.needs).within(*limits_of(carried))


_Rule = Callable[..., Range | None]


def _hull(ranges: RangeAnalysis, lows: list[Term], highs: list[Term]) -> Range:
    low, high = (
        functools.reduce(functools.partial(ranges.combine, pick), terms)
        for pick, terms in (("min", lows), ("max", highs))
    )
    return Range(low, high)


def _constant(ranges: RangeAnalysis, op: ir.ConstantOp) -> Range | None:
    number = op.value
    return Range(int(number), int(number)) if isinstance(number, int) else None


def _arange(ranges: RangeAnalysis, op: ir.ArangeOp) -> Range:
    start = op.start
    return Range(start, start + ir.shape_of(op.result)[0] - 1)


def _grid(ranges: RangeAnalysis, op: ir.GridQuery) -> Range:
    axis = op.axis
    count = ranges.combine.grid(axis) if ranges.at_launch else _MOST_PROGRAMS[axis]
    if isinstance(op, ir.ProgramIdOp):
        return Range(0, ranges.combine("subtract", count, 1))
    return Range(count if ranges.at_launch else 1, count)


def _rising(name: str) -> Callable[..., Range]:
    """For an operation that never falls when an operand rises."""
    return lambda ranges, op, a, b: Range(
        ranges.combine(name, a.low, b.low), ranges.combine(name, a.high, b.high)
    )


def _extreme(name: str) -> _Rule:
    # As signed numbers, bools are in the opposite order.
    return lambda ranges, op, a, b: _rising(name)(ranges, op, a, b) if limits_of(op.result)[0] else None


def _subtract(ranges: RangeAnalysis, op: ir.SubIOp, a: Range, b: Range) -> Range:
    return Range(ranges.combine("subtract", a.low, b.high), ranges.combine("subtract", a.high, b.low))


def _multiply(ranges: RangeAnalysis, op: ir.Binary, a: Range, b: Range) -> Range | None:
    return ranges.product(a, b)


def _divide(ranges: RangeAnalysis, op: ir.Division, a: Range, b: Range) -> Range | None:
    combine, divisor = ranges.combine, b.within(1, math.inf)
    dividend = a if op.is_signed else a.within(0, math.inf)
    if divisor is None or dividend is None or limits_of(op.result) == (0, 1):
        return None
    if isinstance(op, ir.Quotient):
        lows = [combine("divide", a.low, by) for by in ([b.high] if is_nonnegative(a.low) else b[:2])]
        highs = [combine("divide", a.high, by) for by in ([b.low] if is_nonnegative(a.low) else b[:2])]
        found = _hull(ranges, lows, highs)
    elif a.is_point and b.is_point:
        found = Range(*[combine("remainder", a.low, b.low)] * 2)
    else:
        low = 0 if is_nonnegative(a.low) else combine("subtract", 1, b.high)
        found = Range(
            combine("max", combine("min", a.low, 0), low),
            combine("min", combine("max", a.high, 0), combine("subtract", b.high, 1)),
        )
    return found._replace(needs=dividend.needs | divisor.needs)


def _shift(ranges: RangeAnalysis, op: ir.Shift, a: Range, b: Range) -> Range | None:
    if not b.is_point or b.low not in range(ir.bit_width(ir.element_of(op.result)) - 1):
        return None
    power = Range(1 << b.low, 1 << b.low)
    if isinstance(op, ir.ShLIOp):
        return _multiply(ranges, op, a, power)
    if (shifted := a.within(0, math.inf)) is None:
        return None
    return _rising("divide")(ranges, op, a, power)._replace(needs=shifted.needs)


def _bitwise(name: str, ranges: RangeAnalysis, op: ir.Bitwise, a: Range, b: Range) -> Range | None:
    if a.is_point and b.is_point:
        return Range(*[ranges.combine(name, a.low, b.low)] * 2)
    if limits_of(op.result) == (0, 1) and name != "xor":
        return _rising("min" if name == "and" else "max")(ranges, op, a, b)
    masks = [side.high for side in (a, b) if name == "and" and is_nonnegative(side.low)]
    return Range(0, _hull(ranges, masks, masks).low) if masks else None


def _compare(ranges: RangeAnalysis, op: ir.CmpIOp, a: Range, b: Range) -> Range | None:
    combine, relation = ranges.combine, op.predicate
    if not a.is_point or not b.is_point or relation[0] == "u":
        return None
    if relation[0] == "s" and limits_of(op.lhs) == (0, 1):
        return None
    below, above = combine("less", a.low, b.low), combine("less", b.low, a.low)
    strict = {"lt": below, "ge": below, "gt": above, "le": above}.get(
        relation[1:], combine("or", below, above)
    )
    return Range(*[combine("xor", strict, int(relation in ("eq", "sle", "sge")))] * 2)


def _select(ranges: RangeAnalysis, op: ir.SelectOp, condition: Range, a: Range, b: Range) -> Range:
    combine = ranges.combine
    if not condition.is_point or not a.is_finite or not b.is_finite:
        return _hull(ranges, [a.low, b.low], [a.high, b.high])
    weights = condition.low, combine("xor", condition.low, 1)
    low, high = (
        combine("add", combine("multiply", x, weights[0]), combine("multiply", y, weights[1]))
        for x, y in zip(a[:2], b[:2], strict=True)
    )
    return Range(low, high)


def _resize(ranges: RangeAnalysis, op: ir.Resize, source: Range) -> Range | None:
    low, high = limits_of(op.source)
    if isinstance(op, ir.ExtUIOp):
        return source.within(0, math.inf) or (
            None if ranges.at_launch and high >> 16 else Range(0, high - low)
        )
    return source if low else None


_MAY_WRAP = ir.Wrapping, ir.ShLIOp, ir.TruncIOp
_RULES: dict[type[ir.Operation], _Rule] = {
    ir.ConstantOp: _constant,
    ir.ArangeOp: _arange,
    ir.AddIOp: _rising("add"),
    ir.SubIOp: _subtract,
    ir.MulIOp: _multiply,
    ir.MinSIOp: _extreme("min"),
    ir.MaxSIOp: _extreme("max"),
    ir.AndIOp: functools.partial(_bitwise, "and"),
    ir.OrIOp: functools.partial(_bitwise, "or"),
    ir.XOrIOp: functools.partial(_bitwise, "xor"),
    ir.CmpIOp: _compare,
    ir.SelectOp: _select,
    ir.BlockIdOp: lambda ranges, op: Range(0, op.count - 1),
    **dict.fromkeys([ir.ProgramIdOp, ir.NumProgramsOp], _grid),
    **dict.fromkeys([ir.DivSIOp, ir.DivUIOp, ir.RemSIOp, ir.RemUIOp], _divide),
    **dict.fromkeys([ir.ShLIOp, ir.ShRSIOp, ir.ShRUIOp], _shift),
    **dict.fromkeys([ir.ExtSIOp, ir.ExtUIOp, ir.TruncIOp], _resize),
}
