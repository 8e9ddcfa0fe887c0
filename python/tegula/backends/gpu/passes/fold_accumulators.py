"""Shrinks a tile that a loop only gathers for a reduction, to one element for each row that a thread has.

    for ... iter_args(%sums : tensor<64x256xf32>):        for ... iter_args(%sums : tensor<4x256xf32>):
      yield %sums + %x                               =>     yield %sums + tilegpu.fold %x
    tile.reduce %sums, axis 0                             tile.reduce %sums, axis 0

The fold stays within each thread, so the additions are as many as before. Only their order changes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts.algebra import bits_of
from tegula.backends.gpu.layouts.encoding import LayoutReader
from tegula.backends.gpu.layouts.rearrangements import folding
from tegula.backends.gpu.passes.expand_exchanges import fold

_FEWEST_TERMS, _FEWEST_REGISTERS = 4, 16
"""In a row, and in all. A fold costs a row one more instruction, which a smaller tile does not repay."""
_IDENTITIES: dict[type[ir.Operation], float] = {
    **{ir.AddIOp: 0, ir.AddFOp: -0.0},
    **{ir.MaxNumFOp: math.nan, ir.MinNumFOp: math.nan, ir.MaximumFOp: -math.inf, ir.MinimumFOp: math.inf},
}


class _Update(NamedTuple):
    """`total + term`, or `where(mask, total + term, total)`."""

    step: ir.Binary
    term_position: int
    select: ir.SelectOp | None

    @property
    def result(self) -> ir.Value:
        return (self.select or self.step).result


def fold_accumulators(module: ir.Module) -> None:
    for reduce in ir.find(ir.kernel_of(module), ir.ReduceOp):
        source, *others = reduce.sources
        loop = ir.producer_of(source)
        if isinstance(loop, ir.ForOp) and not others and len(ir.users_of(source)) == 1:
            _shrink(loop, loop.results.index(source), reduce)


def _step_of(reduce: ir.ReduceOp) -> ir.Binary | None:
    """The combiner's one operation, if the order of its terms is free."""
    step, *rest = ir.operations_of(reduce.body)
    if not isinstance(step, ir.Binary) or type(step) not in _IDENTITIES or len(rest) > 1:
        return None
    if isinstance(step, ir.AddFOp) and ir.size_of(ir.element_of(step.result)) < 4:
        return None  # Many narrow sums lose far less than a few.
    is_plain = set(step.operands) == set(ir.arguments_of(reduce.body)) and reduce.end.values[0] == step.result
    return step if is_plain else None


def _updates(loop: ir.ForOp, position: int, kind: type[ir.Binary]) -> list[_Update] | None:
    """From a carried tile to its next value, if nothing else sees any of them."""
    total, found = loop.carried[position], []
    while (uses := ir.uses_of(total)) != [ir.Use(loop.end, position)]:
        steps = [(user, at) for user, at in uses if isinstance(user, kind) and user.block == loop.body]
        if len(steps) != 1 or len(uses) > 2:
            return None
        (step, at), select = steps[0], None
        if len(uses) == 2:
            select = next((user for user, _ in uses if isinstance(user, ir.SelectOp)), None)
            if select is None or select.if_false != total:
                return None
            if ir.uses_of(step.result) != [ir.Use(select, 1)]:
                return None
        found.append(_Update(step, 1 - at, select))
        total = found[-1].result
    return found


def _shrink(loop: ir.ForOp, position: int, reduce: ir.ReduceOp) -> None:
    layout = LayoutReader(partition_of(loop))(reduce.sources[0])
    own = layout.register_mask & layout.positions.masks[reduce.axis]
    if 1 << own.bit_count() < _FEWEST_TERMS or len(layout.registers) < _FEWEST_REGISTERS:
        return
    if reduce.axis in layout.positions.padded_axes or (step := _step_of(reduce)) is None:
        return
    if not (updates := _updates(loop, position, type(step))):
        return
    partial = folding(layout.shape, reduce.axis, own).result_layout(layout)

    def folded(builder: ir.Builder, tile: ir.Value) -> ir.Value:
        return fold(builder, reduce, [tile], bits_of(own), partial)[0]

    start = folded(ir.Builder(loop), loop.initial[position])
    ir.Use(loop, len(loop.operands) - len(loop.initial) + position).replace(start)
    total = loop.carried[position]
    for value in (total, loop.results[position]):
        value.set_type(start.type)
    for update in updates:
        last, term = update.select or update.step, (update.step.lhs, update.step.rhs)[update.term_position]
        builder = ir.Builder(last, update.step.location)
        if update.select:
            nothing = builder.constant(_IDENTITIES[type(step)], term.type)
            term = builder.select(update.select.condition, term, nothing)
        total = builder.op(type(step), total, folded(builder, term))
        ir.replace(last, total)
        if update.select:
            update.step.erase()
