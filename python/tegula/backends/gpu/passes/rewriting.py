"""The steps of reading and rewriting IR that several passes share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tegula import ir


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    producer = ir.producer_of(value)
    holder = ir.holder_of(ir.block_of(value)) if producer is None else producer.parent
    return holder == op or op in holder.ancestors()


def is_volatile(op: ir.Operation) -> bool:
    return isinstance(op, ir.LoadOp) and op.is_volatile


def root_of(buffer: ir.Value) -> ir.Value:
    """The allocation that a buffer is a view of."""
    while isinstance(op := ir.producer_of(buffer), ir.BufferView):
        buffer = op.whole
    return buffer


def alloc_of(buffer: ir.Value) -> ir.AllocOp:
    return ir.made_by(root_of(buffer), ir.AllocOp)


def accesses_to(buffer: ir.Value) -> list[ir.Operation]:
    """Those through its views too."""
    users = dict.fromkeys(ir.users_of(buffer))
    return [x for op in users for x in (accesses_to(op.result) if isinstance(op, ir.BufferView) else [op])]


def holder_in(block: ir.Block, op: ir.Operation) -> ir.Operation | None:
    """The operation of a block that is or holds `op`."""
    inside = itertools.takewhile(lambda each: not isinstance(each, ir.FuncOp), (op, *op.ancestors()))
    return next((each for each in inside if each.block == block), None)


def first_user_in(block: ir.Block, value: ir.Value) -> ir.Operation | None:
    holders = {holder_in(block, user) for user in ir.users_of(value)}
    return next((op for op in ir.operations_of(block) if op in holders), None)


def trips_of(loop: ir.ForOp) -> int | None:
    """If its bounds are constants."""
    lower, upper, step = map(ir.constant_of, (loop.lower, loop.upper, loop.step))
    is_known = None not in (lower, upper, step) and step > 0 and not loop.is_unsigned
    return len(range(lower, upper, step)) if is_known and upper - lower < 1 << 62 else None


def initial_of(loop: ir.ForOp, carried: ir.Value) -> ir.Value:
    return loop.initial[loop.carried.index(carried)]


def next_of(loop: ir.ForOp, carried: ir.Value) -> ir.Value:
    return loop.end.values[loop.carried.index(carried)]


def set_next(loop: ir.ForOp, carried: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
    changed, end = dict(zip(carried, values, strict=True)), loop.end
    end.values = [changed.get(each, old) for each, old in zip(loop.carried, end.values, strict=True)]


def carry_more(old: ir.ForOp, initial: Sequence[ir.Value]) -> tuple[ir.ForOp, list[ir.Value]]:
    """The loop that takes the place of `old`, and its added values, which do not change until `set_next`."""
    end, builder = old.end, ir.Builder(old)
    types = [value.type for value in (*old.results, *initial)]
    attributes = {name: old.attributes[name] for name in old.attributes}
    loop = builder.create(ir.ForOp, [*old.operands, *initial], types, attributes, regions=1)
    old.body.append_to(loop.regions[0])
    added = [loop.body.add_argument(value.type, builder.location) for value in initial]
    ir.Builder(end).create(ir.YieldOp, [*end.values, *added])
    end.erase()
    ir.replace(old, *loop.results[: len(old.results)])
    return loop, added
