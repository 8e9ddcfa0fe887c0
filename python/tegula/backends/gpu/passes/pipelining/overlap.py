"""Lets the last asynchronous dot of an iteration run on into the next one.

for ...:                                        for ...:
    total = wgmma(a, b, total)                      total = wgmma(a, b, total)
    total = wait_dots(total, pending=0)      =>     total = wait_dots(total, pending=1)
                                                total = wait_dots(total, pending=0)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts.encoding import is_buffer
from tegula.backends.gpu.passes.rewriting import is_inside, root_of

_OTHER_REGISTERS = 32
"""For addresses and counters."""


def _waits(loop: ir.ForOp) -> list[ir.WaitDotsOp]:
    return [op for op in ir.operations_of(loop.body) if isinstance(op, ir.WaitDotsOp)]


def _carried_by(loop: ir.ForOp, wait: ir.WaitDotsOp) -> ir.Value:
    return loop.carried[loop.end.values.index(wait.result)]


def _accumulates_in_place(loop: ir.ForOp, wait: ir.WaitDotsOp) -> bool:
    dot, carried = ir.made_by(wait.value, ir.DotLike), _carried_by(loop, wait)
    return ir.users_of(carried) == [dot] and dot.accumulator == carried and is_buffer(dot.a)


def _fit_together(*waits: ir.WaitDotsOp) -> bool:
    """With too few registers for all that is in flight, ptxas would wait after every instruction."""
    dots, partition = [ir.made_by(wait.value, ir.DotLike) for wait in waits], partition_of(waits[0])
    tiles = [tile for dot in dots for tile in (dot.result, dot.a) if not is_buffer(tile)]
    held = sum(math.prod(ir.shape_of(tile)) * ir.size_of(ir.element_of(tile)) for tile in tiles)
    return held // (4 * partition.num_threads) + _OTHER_REGISTERS <= partition.registers


def deferrable_waits(loop: ir.ForOp, rings: set[ir.Value]) -> list[ir.WaitDotsOp]:
    """The waits whose result only the next iteration needs, and whose operands nothing overwrites by then."""
    waits, found = _waits(loop), []
    for wait in waits:
        if ir.users_of(wait.result) != [loop.end] or any(
            is_inside(b, loop) and b not in rings for b in wait.buffers
        ):
            continue
        first = waits[0]
        after_first = all(
            user.parent == loop and first.is_before_in_block(user)
            for user in ir.users_of(_carried_by(loop, wait))
        )
        if _accumulates_in_place(loop, wait) or (
            wait == waits[-1] != first and first not in found and after_first and _fit_together(first, wait)
        ):
            found.append(wait)
    return found


class LateWaits(NamedTuple):
    loop: ir.ForOp
    inside: ir.WaitDotsOp
    """After it, the previous iteration's dot has ended."""
    after: ir.WaitDotsOp


def overlap_dot(loop: ir.ForOp, wait: ir.WaitDotsOp) -> LateWaits:
    carried, started = _carried_by(loop, wait), wait.value
    buffers = [root_of(buffer) for buffer in wait.buffers]
    after = _wait_for(ir.Builder.after(loop, wait), loop.results[loop.carried.index(carried)], buffers)
    if _accumulates_in_place(loop, wait):
        ir.set_attribute(wait, "pending", 1)
        return LateWaits(loop, wait, after)
    # As in attention: the next iteration waits for its own first dot before it touches this one.
    inside = _wait_for(ir.Builder.after(_waits(loop)[0], wait), carried, buffers)
    ir.replace(wait, started)
    return LateWaits(loop, inside, after)


def _wait_for(builder: ir.Builder, value: ir.Value, buffers: Sequence[ir.Value]) -> ir.WaitDotsOp:
    uses = ir.uses_of(value)
    wait = builder.create(ir.WaitDotsOp, [value, *buffers], [value.type], {"pending": 0})
    for use in uses:
        use.replace(wait.result)
    return wait
