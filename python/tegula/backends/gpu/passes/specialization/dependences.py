"""What a role runs besides its own operations: all that gives their operands, or decides if they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tegula import ir


def _inputs_of(op: ir.Operation) -> list[ir.Value]:
    """A loop or a branch needs only those that steer it."""
    if isinstance(op, ir.ForOp):
        return [op.lower, op.upper, op.step]
    if isinstance(op, ir.WhileOp):
        return [op.verdict.condition]
    if isinstance(op, ir.IfOp):
        return [op.condition]
    return [value for each in (op, *ir.walk(op)) for value in each.operands]


class Dependences:
    def __init__(self, holder: ir.Operation) -> None:
        self._holder = holder
        self._sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for op in ir.find(holder, ir.ControlFlow):
            for source, destination in op.forwarded():
                self._sources[destination].append(source)

    def of(self, ops: Iterable[ir.Operation], values: Iterable[ir.Value] = ()) -> set[ir.Operation]:
        """With `ops` themselves, and the makers of `values`."""
        needed: set[ir.Operation] = {self._holder, *self._holder.ancestors()}
        outside, seen, pending, wanted = set(needed), set[ir.Value](), list(ops), list(values)
        while pending or wanted:
            if wanted:
                if (value := wanted.pop()) not in seen:
                    seen.add(value)
                    wanted += self._sources.get(value, ())
                    pending.append(ir.producer_of(value) or ir.holder_of(ir.block_of(value)))
            elif (op := pending.pop()) not in needed:
                needed.add(op)
                pending.append(op.parent)
                wanted += _inputs_of(op)
        return needed - outside
