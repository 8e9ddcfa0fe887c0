"""Removes all that no gradient depends on.

The sweep copies every forward operation and tapes every carried value. This keeps what is needed, through
loops and tapes, which MLIR's own clean-ups cannot see through. It is also what drops the forward's stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from tegula import ir
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.reverse.tapes import READS, WRITES


def _steering(op: ir.ControlFlow) -> list[ir.Value]:
    if isinstance(op, ir.ForOp):
        return [op.lower, op.upper, op.step]
    return [op.verdict.condition] if isinstance(op, ir.WhileOp) else list(op.operands)


def prune(holder: ir.Operation, gradients: Container[ir.Value]) -> set[str]:
    """Returns the names of the memories that are still read."""
    ops = list(ir.walk(holder))
    sources, writers = defaultdict(list), defaultdict(list)
    pending: list[ir.Operation | ir.Value] = []
    for op in ops:
        if isinstance(op, ir.ControlFlow):
            for source, destination in op.forwarded():
                sources[destination].append(source)
        elif isinstance(op, (ir.PointerAccess, ir.AssertOp, ir.PrintOp, ir.BarrierOp)):
            if WRITES in op.attributes:
                writers[ir.attribute_of(op, WRITES)].append(op)
            elif not isinstance(op, ir.PointerAccess) or (
                op.writes and chain_of(op.pointer).root in gradients
            ):
                pending.append(op)

    needed_ops: set[ir.Operation] = {holder, holder.parent}
    needed_values: set[ir.Value] = set()
    read: set[str] = set()
    while pending:
        if not isinstance(item := pending.pop(), ir.Operation):
            if item not in needed_values:
                needed_values.add(item)
                pending += [ir.producer_of(item) or ir.holder_of(ir.block_of(item)), *sources.get(item, ())]
        elif item not in needed_ops:
            needed_ops.add(item)
            pending += [
                item.parent,
                *(_steering(item) if isinstance(item, ir.ControlFlow) else item.operands),
            ]
            if isinstance(item, ir.Combining):
                pending += ir.operations_of(item.body)
            elif isinstance(item, ir.PointerAccess) and (name := ir.attribute_of(item, READS)):
                read.add(name)
                pending += writers.pop(name, ())

    for op in reversed(ops):
        if op.parent not in needed_ops:
            continue
        if op not in needed_ops and not isinstance(op, ir.Terminator):
            op.erase()
        elif isinstance(op, (ir.Loop, ir.Terminator)):
            _hand_on_zeros(op, needed_values)
    return read


def _hand_on_zeros(op: ir.Operation, needed: Container[ir.Value]) -> None:
    """In place of what nobody needs. The clean-up that follows stops carrying them."""
    builder = ir.Builder(op)
    op.replace_operands(lambda value: value if value in needed else builder.constant(0, value.type))
