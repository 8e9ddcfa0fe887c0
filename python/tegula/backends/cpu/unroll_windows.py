"""Unrolls the short loops of a sliding window, so that one nest sums all its taps.

    for i in range(3): acc += load(x + (h + i) * W + w)   ->   acc + load(...) + load(...) + load(...)

Each iteration would be a nest of its own, which divides the flat index into `h` and `w` again.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.plan import is_fusible
from tegula.backends.cpu.runs import split_of

_MOST_LOADS = 100  # Two for each tap of a 7x7 window. Compile time grows with them.


def unroll_windows(module: ir.Module) -> None:
    for loop in reversed(ir.find(ir.module_op(module), ir.ForOp)):
        bounds = [ir.constant_of(bound) for bound in (loop.lower, loop.upper, loop.step)]
        if None in bounds or (min(bounds[:2]) < 0 and loop.is_unsigned) or bounds[2] <= 0:
            continue
        body, steps = ir.operations_of(loop.body)[:-1], range(*bounds)
        loads = [op for op in body if isinstance(op, ir.LoadOp)]
        checks = [op for op in body if isinstance(op, ir.AssertOp)]
        is_short = not steps[_MOST_LOADS // max(len(loads), len(checks), 1) :]
        is_one_nest = all(op in checks or is_fusible(op) for op in body)
        if is_short and is_one_nest and any(_is_split(load.pointer) for load in loads):
            _unroll(loop, body, steps)


def _is_split(pointers: ir.Value) -> bool:
    """Whether a quotient of the last axis's indices goes into it."""
    pending, seen = [pointers], set()
    while pending:
        op = ir.producer_of(tile := pending.pop())
        if op is None or op in seen or ir.shape_of(tile)[-1:] != ir.shape_of(pointers)[-1:]:
            continue
        if (split := split_of(op)) and not split.is_remainder:
            return True
        seen.add(op)
        pending += op.operands
    return False


def _unroll(loop: ir.ForOp, body: list[ir.Operation], steps: range) -> None:
    builder, carried = ir.Builder(loop), list(loop.initial)
    for step in steps:
        renamed = dict(zip(loop.carried, carried, strict=True))
        renamed[loop.index] = builder.constant(step, loop.index.type)
        for op in body:
            builder.clone(op, renamed)
        carried = [renamed.get(value, value) for value in loop.end.values]
    ir.replace(loop, *carried)
