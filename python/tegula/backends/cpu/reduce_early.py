"""Reduces inside a loop whose tile of running results is only reduced afterwards.

    for ...: acc += x      ->   for ...: total += sum(x)
    total = sum(acc)

A GPU keeps that tile in registers, and saves shuffles by it. Here each iteration would write it to memory.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.combiners import IDENTITIES

_SHORTEST_ROW = 128  # Folding the lanes of a shorter one would cost more than the tile.
_SUMS = ir.AddFOp, ir.AddIOp
_EXTREMES = ir.MaxNumFOp, ir.MinNumFOp, ir.MaximumFOp, ir.MinimumFOp


def reduce_early(module: ir.Module) -> None:
    for loop in ir.find(ir.module_op(module), ir.ForOp):
        for position in range(len(loop.results)):
            _move_reduction(loop, position)


def _only_user(value: ir.Value) -> ir.Operation | None:
    uses = ir.uses_of(value)
    return uses[0][0] if len(uses) == 1 else None


def _combiner_of(reduction: ir.ReduceOp, start: ir.Value) -> type[ir.Operation] | None:
    """If the order is free, and reducing a tile of `start` gives that same number."""
    *body, _ = ir.operations_of(reduction.body)
    if len(reduction.sources) != 1 or len(body) != 1 or (number := ir.constant_of(start)) is None:
        return None
    (op,) = body
    if set(op.operands) != set(reduction.body.arguments) or reduction.end.values != op.results:
        return None
    is_wide_sum = isinstance(op, _SUMS) and ir.bit_width(ir.element_of(start)) >= 32 and number == 0
    return type(op) if is_wide_sum or isinstance(op, _EXTREMES) else None


def _move_reduction(loop: ir.ForOp, position: int) -> None:
    start, carried, following = loop.initial[position], loop.carried[position], loop.end.values[position]
    result = loop.results[position]
    reduction = _only_user(result)
    if not isinstance(reduction, ir.ReduceOp) or ir.shape_of(result)[reduction.axis] < _SHORTEST_ROW:
        return
    kind, step = _combiner_of(reduction, start), ir.producer_of(following)
    # `where(mask, acc + x, acc)` is `acc + where(mask, x, 0)`.
    choice = step if isinstance(step, ir.SelectOp) and step.if_false == carried else None
    step = ir.producer_of(choice.if_true) if choice else step
    if kind is None or step is None or type(step) is not kind or carried not in list(step.operands):
        return
    chain = [op for op in (choice, step) if op is not None]
    if len(ir.uses_of(carried)) != len(chain) or not all(_only_user(op.result) for op in chain):
        return
    (term,) = (operand for operand in step.operands if operand != carried)
    builder, reduced = ir.Builder(chain[0], step.location), reduction.result.type
    if choice:
        term = builder.select(choice.condition, term, builder.constant(IDENTITIES[kind], term.type))
    part = builder.clone(reduction, {result: term}).result
    carried.set_type(reduced)
    result.set_type(reduced)
    total = builder.op(kind, carried, part)
    loop.end.values = [total if at == position else x for at, x in enumerate(loop.end.values)]
    first = ir.Builder(loop).constant(ir.constant_of(start), reduced)
    loop.initial = [first if at == position else x for at, x in enumerate(loop.initial)]
    ir.replace(reduction, result)
    for op in chain:
        op.erase()
