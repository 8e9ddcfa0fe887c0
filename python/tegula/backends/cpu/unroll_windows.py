"""Unrolls the short loops of a sliding window, so that one nest sums all its taps.

    for i in range(3): acc += load(x + (h + i) * W + w)   ->   acc + load(...) + load(...) + load(...)

Each iteration would be a nest of its own, which passes the sum through memory, and divides again.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.plan import is_fusible
from tegula.backends.cpu.splits import split_of

_MOST_LOADS = 100  # Two for each tap of a 7x7 window. Compile time grows with them.
_WIDEST_WINDOW = 7


def unroll_windows(module: ir.Module) -> None:
    for loop in reversed(ir.find(ir.module_op(module), ir.ForOp)):
        bounds = [ir.constant_of(bound) for bound in (loop.lower, loop.upper, loop.step)]
        if None in bounds or (min(bounds[:2]) < 0 and loop.is_unsigned) or bounds[2] <= 0:
            continue
        body, steps = ir.operations_of(loop.body)[:-1], range(*bounds)
        loads = [op for op in body if isinstance(op, ir.LoadOp)]
        slides = steps.step == 1 and not steps[_WIDEST_WINDOW:] and _sums_a_tile(loop, loads)
        if steps[_MOST_LOADS // max(len(loads), 1) :] or not (
            slides or any(_is_split(x.pointer) for x in loads)
        ):
            continue
        checks = [op for op in body if not is_fusible(op)]
        if not all(map(_only_checks, checks)):
            continue
        if checks and _check_first(loop, body, checks):
            _unroll(loop, [op for op in body if op not in checks], steps)
        elif not steps[_MOST_LOADS // max(len(ir.find(loop, ir.AssertOp)), 1) :]:
            _unroll(loop, body, steps)


def _sums_a_tile(loop: ir.ForOp, loads: list[ir.LoadOp]) -> bool:
    return not {ir.shape_of(load.result) for load in loads}.isdisjoint(
        filter(None, map(ir.shape_of, loop.results))
    )


def _only_checks(op: ir.Operation) -> bool:
    if not isinstance(op, ir.ForOp) or op.results:
        return isinstance(op, ir.AssertOp)
    body = ir.operations_of(op.body)[:-1]
    return all(_only_checks(x) or (is_fusible(x) and not isinstance(x, ir.LoadOp)) for x in body)


def _check_first(loop: ir.ForOp, body: list[ir.Operation], checks: list[ir.Operation]) -> bool:
    """Gives checks of indices alone a loop of their own, so that a debug build compiles each only once."""
    needed, kept = set[ir.Value](), []
    for op in reversed(body):
        if op in checks or not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(operand for each in (op, *ir.walk(op)) for operand in each.operands)
    if not needed.isdisjoint(loop.carried) or any(isinstance(op, ir.LoadOp) for op in kept):
        return False
    builder = ir.Builder(loop)

    def check(index: ir.Value, _: object) -> None:
        renamed = {loop.index: index}
        for op in reversed(kept):
            builder.clone(op, renamed)

    builder.for_loop(loop.lower, loop.upper, loop.step, [], check)
    return True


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
