"""Runs some operations of a loop for a later iteration, whatever they are. At a distance of 2:

for i in range(n):         start(0); start(1)
    start(i)         =>    for i in range(n):
    finish(i)                  finish(i)
                               start(i + 2)

Past the last iteration they are predicated off, so there is no epilogue and any trip count works.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.passes.pipelining.predication import predicate
from tegula.backends.gpu.passes.pipelining.slices import slice_of
from tegula.backends.gpu.passes.rewriting import carry_more, initial_of, next_of, set_next


class Stage(NamedTuple):
    ops: Sequence[ir.Operation]
    """They move, and what computes their operands is computed again. Only at a distance of 1 may they have
    results, which the loop then carries."""
    distance: int
    place: ir.Operation
    """They go before this operation of the body."""
    given: Mapping[ir.Value, Sequence[ir.Value]]
    """Values that are not computed again: each for every step of the prologue, and then for the loop."""


def _index_limit(builder: ir.Builder, loop: ir.ForOp, distance: int) -> ir.Value:
    """An index below this has `distance` more iterations after it. It saturates, and never wraps."""
    upper, step = loop.upper, loop.step
    reach = distance * ir.constant_of(step)
    floor = builder.constant(reach - (1 << ir.bit_width(ir.element_of(step)) - 1), step.type)
    return builder.op(ir.SubIOp, builder.op(ir.MaxSIOp, upper, floor), builder.constant(reach, step.type))


def expand(loop: ir.ForOp, stage: Stage) -> ir.ForOp:
    """Returns the loop that takes its place."""
    index, step, is_last = loop.index, loop.step, stage.place == loop.end
    operands = [value for op in stage.ops for each in (op, *ir.walk(op)) for value in each.operands]
    inputs, carried = slice_of(loop, operands, stage.given)
    made = [result for op in stage.ops for result in op.results]
    following = [next_of(loop, value) for value in carried] + made
    assert stage.distance == 1 or not made

    def run(
        builder: ir.Builder, now: ir.Value, distance: int, limit: ir.Value, state: list[ir.Value]
    ) -> list[ir.Value]:
        later = builder.op(ir.AddIOp, now, builder.constant(distance * ir.constant_of(step), step.type))
        enabled = builder.compare("slt", now, limit)
        renamed = {index: later, **dict(zip(carried, state, strict=False))}
        renamed |= {value: versions[distance] for value, versions in stage.given.items()}
        for op in dict.fromkeys((*inputs, *stage.ops)):
            renamed.update(zip(op.results, predicate(builder.clone(op, renamed), enabled), strict=True))
        return [renamed.get(value, value) for value in following]

    builder, state = ir.Builder(loop), [initial_of(loop, value) for value in carried]
    for distance in range(stage.distance):
        state = run(builder, loop.lower, distance, _index_limit(builder, loop, distance), state)
    limit = _index_limit(builder, loop, stage.distance)
    loop, state = carry_more(loop, state)
    builder = ir.Builder(loop.end if is_last else stage.place, loop.location)
    set_next(loop, state, run(builder, index, stage.distance, limit, state))
    for old, new in zip(made, state[len(carried) :], strict=True):
        old.replace_all_uses_with(new)
    for op in stage.ops:
        op.erase()
    return loop
