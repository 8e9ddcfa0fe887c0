"""Runs part of a role's loop one iteration ahead, by the pipeliner's expander.

The producer loads the next indices while it copies. In attention, the multiplier starts the next scores
before it waits for the consumer's softmax of the present ones.
"""

from __future__ import annotations

import itertools

from tegula import ir
from tegula.backends.gpu.passes.pipelining.expand import Stage, expand
from tegula.backends.gpu.passes.pipelining.schedule import is_innermost, loop_obstacle
from tegula.backends.gpu.passes.pipelining.slices import is_recomputable, slice_of
from tegula.backends.gpu.passes.rewriting import alloc_of, is_inside


def look_ahead(partition: ir.PartitionOp) -> None:
    for loop in filter(is_innermost, ir.find(partition, ir.ForOp)):
        meets_others = any(op.by is None for op in ir.find(loop, ir.MBarrierArriveOp))
        if not meets_others and not loop_obstacle(loop):
            if ir.find(loop, ir.TCMMAOp):
                _start_first_dot_early(loop)
            else:
                _load_indices_early(loop)


def _can_run_ahead(loop: ir.ForOp, ops: list[ir.Operation]) -> bool:
    inputs, _ = slice_of(loop, [value for op in ops for value in op.operands])
    return all(is_recomputable(op) or isinstance(op, ir.BufferView) for op in inputs)


def _load_indices_early(loop: ir.ForOp) -> None:
    ops = ir.operations_of(loop.body)
    if loads := [op for op in ops if isinstance(op, ir.LoadOp) and _can_run_ahead(loop, [op])]:
        expand(loop, Stage(loads, 1, ops[0], given={}))


def _start_first_dot_early(loop: ir.ForOp) -> None:
    """If it has a result of its own in each iteration, and every ring that it waits for has another slot."""
    effects = [op for op in ir.operations_of(loop.body) if not op.is_pure]
    dots = [op for op in effects if isinstance(op, ir.TCMMAOp)]
    if len(dots) < 2 or not all(isinstance(op, (ir.SharedAccess, ir.ProxyFenceOp)) for op in effects):
        return
    count = effects.index(dots[0]) + 1
    count += len(list(itertools.takewhile(lambda op: isinstance(op, ir.MBarrierArriveOp), effects[count:])))
    ahead = effects[:count]
    has_room = all(alloc_of(op.mbarrier).slots > 1 for op in ahead if isinstance(op, ir.MBarrierWaitOp))
    if not (has_room and is_inside(dots[0].total, loop) and _can_run_ahead(loop, ahead)):
        return
    builder = ir.Builder(effects[count])
    branch = builder.create(ir.IfOp, [builder.constant(1, "i1")], regions=2)
    end = ir.Builder(builder.add_block(branch.regions[0]), branch.location).create(ir.YieldOp)
    for op in ahead:
        op.move_before(end)
    expand(loop, Stage([branch], 1, effects[count], given={}))
