"""How integers, pointers and masks vary along each axis of a tile.

An axis splits into aligned groups whose size is a power of two. In `[8, 9, 10, 11, 20, 21, 22, 23]`
groups of 4 count up by one (contiguity 4), and each starts at a multiple of 4 (divisibility 4). In
`[5, 5, 7, 7]` groups of 2 are equal (constancy 2). Counting wraps as the integer type does, which a
group that is no longer than its divisibility never does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address import follows_operands

NONNEGATIVE = "tile.nonnegative"
"""On a signed division or remainder: its dividend is known not to be negative."""

_ANY = 1 << 30
"""Stands for every power of two, as in the divisibility of 0. No tile or alignment is as large."""


class Axis(NamedTuple):
    contiguity: int = 1
    divisibility: int = 1
    """Of the first value of each contiguous group; in bytes for pointers."""
    constancy: int = 1

    def alignment(self, group: int = 1, unit: int = 1) -> int:
        """What divides the first value of each group of this size, where values count up by `unit`."""
        return self.divisibility if group >= self.contiguity else min(self.divisibility, group * unit)

    @property
    def aligned_group(self) -> int:
        """The size of groups of integers that count up from a multiple of that size."""
        return min(self.contiguity, self.divisibility)


@dataclass(frozen=True)
class Facts:
    axes: tuple[Axis, ...]
    """A scalar has one."""
    bound: int | None = None
    """If set, every value lies from 0 up to this."""
    likely_nonnegative: bool = False
    """Only overflow, a negative argument or a negative scalar divisor can make a value negative."""


def _power_in(number: int) -> int:
    return min(number & -number, _ANY) if number else _ANY


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _shape(value: ir.Value) -> tuple[int, ...]:
    return ir.shape_of(value) or (1,)


def _unit(value: ir.Value) -> int:
    element = ir.element_of(value)
    return ir.bit_width(ir.pointee_of(element)) // 8 if ir.is_pointer(element) else 1


def _largest(value: ir.Value) -> int:
    return (1 << (ir.bit_width(ir.element_of(value)) - 1)) - 1


def _uniform(value: ir.Value, divisibility: int) -> tuple[Axis, ...]:
    return tuple(Axis(1, divisibility, _padded(size)) for size in _shape(value))


def _either(a: Axis, b: Axis, unit: int, chosen_alike: int = _ANY) -> Axis:
    group = min(a.contiguity, b.contiguity, chosen_alike)
    alignment = min(a.alignment(group, unit), b.alignment(group, unit))
    return Axis(group, alignment, min(a.constancy, b.constancy, chosen_alike))


class AxisAnalysis:
    """If `optimistic`, no dividend is taken to be negative. `assumed` lists the results that rest on that."""

    def __init__(self, kernel: ir.FuncOp, optimistic: bool = False) -> None:
        self._facts: dict[ir.Value, Facts] = {}
        self._optimistic = optimistic
        self.assumed: set[ir.Value] = set()
        body = kernel.body
        for position, argument in enumerate(body.arguments):
            known = ir.argument_attribute(kernel, position, "tile.divisibility", 1)
            axes = _uniform(argument, max(_power_in(known), _unit(argument)))
            self._facts[argument] = Facts(axes, likely_nonnegative=True)
        self._visit(body)

    def __getitem__(self, value: ir.Value) -> Facts:
        return self._facts.get(value) or Facts((Axis(1, _unit(value)),) * len(_shape(value)))

    def contiguous_vector(self, pointer: ir.Value, mask: ir.Value | None = None) -> tuple[int, int]:
        """The axis along which memory is closest together, and how many elements one access may move."""
        axes, unit = self[pointer].axes, _unit(pointer)
        shape = _shape(pointer)
        axis = max(range(len(axes)), key=lambda i: (axes[i].contiguity, axes[i].constancy < shape[i], i))
        group = min(axes[axis].contiguity, axes[axis].divisibility // unit, _power_in(shape[axis]))
        return axis, max(1, group if mask is None else min(group, self[mask].axes[axis].constancy))

    def _visit(self, block: ir.Block) -> None:
        for op in ir.operations_of(block):
            if isinstance(op, ir.ControlFlow):
                self._visit_control(op)
            elif len(op.results) == 1 and (facts := self._transfer(op)):
                if facts.bound is not None and facts.bound > _largest(op.result):
                    facts = dataclasses.replace(facts, bound=None)
                self._facts[op.result] = facts

    def _visit_control(self, op: ir.ControlFlow) -> None:
        """Carried values start from what enters the loop, and lose facts until none changes."""
        edges = op.forwarded()
        merged: dict[ir.Value, Facts] = {}

        def merge(pairs: Iterable[tuple[ir.Value, ir.Value]]) -> bool:
            before = dict(merged)
            for source, to in pairs:
                new = self[source]
                self._facts[to] = merged[to] = self._join(to, merged.get(to, new), new)
            return merged != before

        entering = set(op.operands)
        merge(edge for edge in edges if edge[0] in entering)
        if isinstance(op, ir.ForOp):
            lower, upper, step = self[op.lower], self[op.upper], self[op.step]
            index = op.index
            divisibility = min(lower.axes[0].divisibility, step.axes[0].divisibility)
            bound = None if lower.bound is None else upper.bound or _largest(index)
            self._facts[index] = Facts((Axis(1, divisibility),), bound, lower.likely_nonnegative)
        while True:
            changed = False
            for block in op.blocks:
                self._visit(block)
                leaving = set(ir.terminator_of(block).operands)
                changed |= merge(edge for edge in edges if edge[0] in leaving and self._is_ready(edge[0], op))
            if not changed or isinstance(op, ir.IfOp):
                return

    def _is_ready(self, value: ir.Value, op: ir.ControlFlow) -> bool:
        """False only for an argument of the op's own blocks that nothing has reached yet."""
        return (
            value in self._facts
            or ir.producer_of(value) is not None
            or ir.holder_of(ir.block_of(value)) != op
        )

    @staticmethod
    def _join(value: ir.Value, a: Facts, b: Facts) -> Facts:
        axes = tuple(_either(x, y, _unit(value)) for x, y in zip(a.axes, b.axes, strict=True))
        bound = None
        if a.bound is not None and b.bound is not None:
            bound = a.bound if a.bound >= b.bound else _largest(value)
        return Facts(axes, bound, a.likely_nonnegative and b.likely_nonnegative)

    def _transfer(self, op: ir.Operation) -> Facts | None:
        inputs = [self[operand] for operand in op.operands]
        if rule := _RULES.get(type(op)):
            return rule(op, *inputs)
        if isinstance(op, ir.Division):
            return self._divide(op, *inputs)
        if inputs and follows_operands(op):
            columns = zip(*(facts.axes for facts in inputs), strict=True)
            unit = _unit(op.result)
            return Facts(tuple(Axis(1, unit, min(axis.constancy for axis in column)) for column in columns))
        return None

    def _divide(self, op: ir.Division, a: Facts, b: Facts) -> Facts:
        # Division truncates, so -64 // 32 differs from -63 // 32, and -32 % 32 is not one below -31 % 32.
        signed, remainder = op.is_signed, isinstance(op, ir.Remainder)
        groups_hold = not signed or a.bound is not None or NONNEGATIVE in op.attributes
        if not groups_hold and self._optimistic and any(x.aligned_group > 1 for x in a.axes):
            self.assumed.add(op.result)
            groups_hold = True
        divisor = ir.constant_of(op.rhs)
        positive = divisor is not None and divisor > 0
        axes = []
        for x, y in zip(a.axes, b.axes, strict=True):
            group = min(x.aligned_group, y.constancy, y.alignment()) if groups_hold else 1
            constancy = min(x.constancy, y.constancy)
            if remainder:
                axes.append(Axis(group, min(x.alignment(group), y.alignment()), constancy))
            else:
                exact = positive and x.alignment() % divisor == 0
                axes.append(Axis(1, x.alignment() // divisor if exact else 1, max(group, constancy)))
        bound = None
        if a.bound is not None and positive:
            bound = min(a.bound, divisor - 1) if remainder else a.bound // divisor
        keeps_sign = remainder or positive or (divisor is None and not ir.shape_of(op.result))
        return Facts(tuple(axes), bound, a.likely_nonnegative and keeps_sign)


def _constant(op: ir.ConstantOp) -> Facts | None:
    number = op.value
    if not isinstance(number, int):
        return Facts(_uniform(op.result, 1)) if isinstance(number, float) else None
    if isinstance(number, bool):
        return Facts(_uniform(op.result, 1))
    return Facts(_uniform(op.result, _power_in(number)), number if number >= 0 else None, number >= 0)


def _arange(op: ir.ArangeOp) -> Facts:
    start, (size,) = op.start, ir.shape_of(op.result)
    return Facts(
        (Axis(_padded(size), _power_in(start)),), start + size - 1 if start >= 0 else None, start >= 0
    )


def _element_alignment(value: ir.Value, facts: Facts) -> int:
    return min(axis.alignment(1, _unit(value)) for axis in facts.axes)


def _reshaped(rule: Callable[..., Iterable[Axis]]) -> Callable[..., Facts]:
    return lambda op, source: dataclasses.replace(source, axes=tuple(rule(op, source)))


def _splat(op: ir.SplatOp | ir.ItemOp, source: Facts) -> Iterable[Axis]:
    return _uniform(op.result, _element_alignment(op.result, source))


def _broadcast(op: ir.BroadcastOp, source: Facts) -> Iterable[Axis]:
    for axis, before, after in zip(source.axes, _shape(op.source), _shape(op.result), strict=True):
        yield axis if before == after else Axis(1, axis.divisibility, _padded(after))


def _expand_dims(op: ir.ExpandDimsOp, source: Facts) -> Iterable[Axis]:
    at = op.axis
    return (*source.axes[:at], Axis(1, _element_alignment(op.result, source)), *source.axes[at:])


def _reshape(op: ir.ReshapeOp, source: Facts) -> Iterable[Axis]:
    """Groups along the last axis survive where they divide both rows."""
    before, after = _shape(op.source), _shape(op.result)
    axes = [Axis(1, _element_alignment(op.result, source))] * len(after)
    old, new = (max((i for i, size in enumerate(s) if size > 1), default=0) for s in (before, after))
    last, limit = source.axes[old], min(_power_in(before[old]), _power_in(after[new]))
    group = min(last.contiguity, limit)
    axes[new] = Axis(group, last.alignment(group, _unit(op.result)), min(last.constancy, limit))
    return axes


def _permute(op: ir.PermuteOp, source: Facts) -> Iterable[Axis]:
    return (source.axes[axis] for axis in op.order)


def _hint(op: ir.HintOp, source: Facts) -> Iterable[Axis]:
    kind = op.kind
    for axis, promised, size in zip(source.axes, op.values, _shape(op.result), strict=True):
        power = _power_in(promised) if kind == "divisibility" else min(_power_in(promised), _padded(size))
        yield axis._replace(**{kind: max(getattr(axis, kind), power)})


def _both(a: Facts, b: Facts, axes: Iterable[Axis], combine: Callable[[int, int], int] | None) -> Facts:
    if combine is None:
        return Facts(tuple(axes))
    bound = None if a.bound is None or b.bound is None else combine(a.bound, b.bound)
    return Facts(tuple(axes), bound, a.likely_nonnegative and b.likely_nonnegative)


def _add(op: ir.AddIOp | ir.SubIOp | ir.AddPtrOp, a: Facts, b: Facts) -> Facts:
    unit, axes = _unit(op.result), []
    for x, y in zip(a.axes, b.axes, strict=True):
        group = min(x.contiguity, y.constancy)
        if not isinstance(op, ir.SubIOp):
            group = max(group, min(y.contiguity, x.constancy))
        axes.append(
            Axis(
                group, min(x.alignment(group, unit), y.alignment(group) * unit), min(x.constancy, y.constancy)
            )
        )
    return _both(a, b, axes, int.__add__ if isinstance(op, ir.AddIOp) else None)


def _lanewise(
    divisibility: Callable[[int, int], int], bound: Callable[[int, int], int] | None
) -> Callable[..., Facts]:
    def rule(op: ir.Binary, a: Facts, b: Facts) -> Facts:
        axes = (
            Axis(1, min(divisibility(x.alignment(), y.alignment()), _ANY), min(x.constancy, y.constancy))
            for x, y in zip(a.axes, b.axes, strict=True)
        )
        return _both(a, b, axes, bound)

    return rule


def _and(op: ir.AndIOp, a: Facts, b: Facts) -> Facts:
    axes = _lanewise(max, None)(op, a, b).axes
    if mask := ir.constant_of(op.rhs):
        groups = [min(x.aligned_group, _power_in(mask + 1)) for x in a.axes]
        axes = tuple(
            Axis(group, x.alignment(group)) if group > 1 else plain
            for group, x, plain in zip(groups, a.axes, axes, strict=True)
        )
    bound = min((side.bound for side in (a, b) if side.bound is not None), default=None)
    return Facts(axes, bound, a.likely_nonnegative or b.likely_nonnegative)


def _shift(op: ir.Shift, a: Facts, b: Facts) -> Facts:
    amount = ir.constant_of(op.rhs)
    if amount is None or not 0 <= amount < ir.bit_width(ir.element_of(op.result)):
        return _lanewise(lambda x, y: 1, None)(op, a, b)
    if isinstance(op, ir.ShLIOp):
        axes = tuple(Axis(1, min(x.alignment() << amount, _ANY), x.constancy) for x in a.axes)
        return Facts(axes, a.bound and a.bound << amount, a.likely_nonnegative)
    axes = tuple(
        Axis(1, max(1, x.alignment() >> amount), max(x.constancy, min(x.aligned_group, 1 << amount)))
        for x in a.axes
    )
    return Facts(axes, a.bound and a.bound >> amount, a.likely_nonnegative)


def _compare(op: ir.CmpIOp, a: Facts, b: Facts) -> Facts:
    relation, axes = op.predicate[-2:], []
    for x, y in zip(a.axes, b.axes, strict=True):
        constancy = min(x.constancy, y.constancy)
        if relation not in ("eq", "ne"):
            # A group that counts up from a multiple of its size lies on one side of any such multiple.
            rising, limit = (x, y) if relation in ("lt", "ge") else (y, x)
            constancy = max(constancy, min(rising.aligned_group, limit.constancy, limit.alignment()))
        axes.append(Axis(1, 1, constancy))
    return Facts(tuple(axes))


def _select(op: ir.SelectOp, condition: Facts, a: Facts, b: Facts) -> Facts:
    alike = [axis.constancy for axis in condition.axes] if ir.shape_of(op.condition) else [_ANY] * len(a.axes)
    unit = _unit(op.result)
    return _both(a, b, (_either(x, y, unit, n) for x, y, n in zip(a.axes, b.axes, alike, strict=True)), max)


def _resize(op: ir.Resize, source: Facts) -> Facts:
    narrow = min(ir.bit_width(ir.element_of(value)) for value in (op.source, op.result))
    # Signed offsets of 32 bits stand for addresses, and are widened with or without this op.
    keeps_groups = isinstance(op, ir.TruncIOp) or (op.is_signed and narrow >= 32)
    axes = []
    for x in source.axes:
        group = min(x.contiguity if keeps_groups else x.aligned_group, 1 << (narrow - 1))
        axes.append(Axis(group, x.alignment(group), x.constancy))
    likely = isinstance(op, ir.ExtUIOp) or (source.likely_nonnegative and narrow >= 32)
    return Facts(tuple(axes), source.bound, likely)


def _reinterpret(op: ir.AddressCast, source: Facts) -> Facts:
    before, after = _unit(op.source), _unit(op.result)
    if before == after:
        return Facts(source.axes)
    return Facts(tuple(Axis(1, x.alignment(1, before), x.constancy) for x in source.axes))


def _grid(op: ir.GridQuery) -> Facts:
    # CUDA's limits on a grid. Only the GPU's back end uses this analysis.
    return Facts((Axis(),), 65535 if op.axis else (1 << 31) - 1, True)


_RULES: dict[type[ir.Operation], Callable[..., Facts | None]] = {
    ir.ConstantOp: _constant,
    ir.ArangeOp: _arange,
    ir.BroadcastOp: _reshaped(_broadcast),
    ir.ExpandDimsOp: _reshaped(_expand_dims),
    ir.ReshapeOp: _reshaped(_reshape),
    ir.PermuteOp: _reshaped(_permute),
    ir.HintOp: _reshaped(_hint),
    ir.MulIOp: _lanewise(int.__mul__, int.__mul__),
    ir.AndIOp: _and,
    ir.CmpIOp: _compare,
    ir.SelectOp: _select,
    ir.BlockIdOp: lambda op: Facts((Axis(),), op.count - 1, True),
    **dict.fromkeys([ir.ProgramIdOp, ir.NumProgramsOp], _grid),
    **dict.fromkeys([ir.SplatOp, ir.ItemOp], _reshaped(_splat)),
    **dict.fromkeys([ir.AddIOp, ir.SubIOp, ir.AddPtrOp], _add),
    **dict.fromkeys([ir.OrIOp, ir.XOrIOp], _lanewise(min, int.__add__)),
    **dict.fromkeys([ir.MinSIOp, ir.MinUIOp], _lanewise(min, min)),
    **dict.fromkeys([ir.MaxSIOp, ir.MaxUIOp], _lanewise(min, max)),
    **dict.fromkeys([ir.ShLIOp, ir.ShRSIOp, ir.ShRUIOp], _shift),
    **dict.fromkeys([ir.ExtSIOp, ir.ExtUIOp, ir.TruncIOp], _resize),
    **dict.fromkeys([ir.PtrCastOp, ir.PtrToIntOp, ir.IntToPtrOp], _reinterpret),
}
