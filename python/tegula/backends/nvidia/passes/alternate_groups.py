"""Two consumer groups take turns on the tensor cores, so that one's softmax runs under the other's dots.

    for ...:                           take_turn
        scores = wgmma(q, k)           for ...:
        weights = softmax(scores)  =>      scores = wgmma(q, k); pass_turn
        total = wgmma(weights, v)          weights = softmax(scores)
                                           take_turn; total = wgmma(weights, v)
                                       pass_turn

Left alone, both start their dots together, and then leave the tensor cores idle together.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.configuration import partitions_in
from tegula.backends.gpu.layouts.encoding import is_buffer
from tegula.backends.nvidia.chip import architecture_of

_TWO_GROUPS_BY_ROWS = 8, 1


def _two_dots(loop: ir.ForOp) -> list[ir.WGMMAOp]:
    """A group that holds the turn may not wait for the other, so the loop can have no barrier."""
    dots = ir.find(loop, ir.WGMMAOp)
    meets = ir.find(loop, (ir.SyncOp, ir.BarrierOp)) or any(
        not op.by for op in ir.find(loop, ir.MBarrierArriveOp)
    )
    is_chain = len(dots) == 2 and not is_buffer(dots[1].a)
    is_plain = all(dot.parent == loop and dot.warps == _TWO_GROUPS_BY_ROWS for dot in dots)
    return dots if is_chain and is_plain and not meets else []


def alternate_groups(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    for partition in partitions_in(kernel)[: architecture_of(kernel).has_wgmma]:
        loops = {loop: dots for loop in ir.find(partition, ir.ForOp) if (dots := _two_dots(loop))}
        for loop, (first, second) in loops.items():
            ir.Builder(loop).create(ir.TakeTurnOp)
            ir.Builder.after(first, first).create(ir.PassTurnOp)
            ir.Builder(second).create(ir.TakeTurnOp)
            ir.Builder.after(loop, loop).create(ir.PassTurnOp)
        if loops:
            ir.Builder(ir.operations_of(partition.body)[0]).create(ir.PassTurnOp, attributes={"half": 1})
            ir.Builder(partition.end).create(ir.TakeTurnOp, attributes={"half": 0})
