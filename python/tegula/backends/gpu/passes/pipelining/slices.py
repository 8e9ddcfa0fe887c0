"""What part of a loop's body some values depend on."""

from __future__ import annotations

from collections.abc import Iterable

from tegula import ir
from tegula.backends.gpu.passes.rewriting import next_of, set_next

_RECOMPUTABLE = (
    *(ir.Elementwise, ir.Rearrangement, ir.ArangeOp, ir.GridQuery, ir.BlockIdOp),
    *(ir.GatherOp, ir.Combining, ir.Terminator),
)


def is_recomputable(op: ir.Operation) -> bool:
    """Whether it is free of effects, and cheap enough to compute for another iteration."""
    return all(
        isinstance(each, ir.IfOp) or (isinstance(each, _RECOMPUTABLE) and each.is_pure)
        for each in (op, *ir.walk(op))
    )


def slice_of(
    loop: ir.ForOp, values: Iterable[ir.Value], known: Iterable[ir.Value] = ()
) -> tuple[list[ir.Operation], list[ir.Value]]:
    """The operations of the loop's body and the carried values that `values` depend on, in any iteration.

    The search stops at those that are `known`.
    """
    body, carried = ir.operations_of(loop.body), loop.carried
    own, pending, seen, needed = set(body), list(values), set(known), set()
    carried = [value for value in carried if value not in seen]
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if value in carried:
            pending.append(next_of(loop, value))
        elif (op := ir.producer_of(value)) in own and op is not None:
            needed.add(op)
            pending += (operand for each in (op, *ir.walk(op)) for operand in each.operands)
    return [op for op in body if op in needed], [value for value in carried if value in seen]


def cut_dead_cycles(loop: ir.ForOp) -> None:
    """Stops updating the carried values that serve nothing but their own next value."""
    body = ir.operations_of(loop.body)[:-1]
    effects = [op for op in body if not isinstance(op, ir.LoadOp) and not is_recomputable(op)]
    used = [value for op in effects for each in (op, *ir.walk(op)) for value in each.operands]
    used += [value for value, result in zip(loop.carried, loop.results, strict=True) if ir.users_of(result)]
    _, live = slice_of(loop, used)
    dead = [value for value in loop.carried if value not in live]
    set_next(loop, dead, dead)
