"""In a persistent kernel, starts the next tile's copies before this tile's epilogue.

It serves the outer loop of `tl.range(..., flatten=True)`. The rings then live through the epilogue.

    for tile in tiles:                     start(first tile)
        start(tile)                        for tile in tiles:
        pipelined loop             =>          pipelined loop
        epilogue                               start(next tile)
                                               epilogue
"""

from __future__ import annotations

from tegula import ir
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.configuration import partitions_in
from tegula.backends.gpu.layouts.encoding import is_buffer
from tegula.backends.gpu.passes.pipelining.expand import Stage, expand
from tegula.backends.gpu.passes.pipelining.schedule import loop_obstacle
from tegula.backends.gpu.passes.pipelining.slices import is_recomputable, slice_of
from tegula.backends.gpu.passes.rewriting import (
    alloc_of,
    is_inside,
    root_of,
)
from tegula.backends.gpu.remarks import remark

_FILLS = (ir.CopyOp, ir.TMALoadOp)


def overlap_epilogues(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if partitions_in(kernel):  # The producer runs ahead as it is.
        return
    for op in ir.find(kernel, ir.ForOp):
        if ir.attribute_of(op, "tile.flatten") and (obstacle := _overlap(op, EffectsAnalysis(kernel))):
            remark(op, "unflattened loop", obstacle)


def _overlap(loop: ir.ForOp, effects: EffectsAnalysis) -> str | None:
    """Returns what prevents it, if anything does."""
    ops = ir.operations_of(loop.body)
    pipelined = [op for op in ops if isinstance(op, ir.ForOp) and ir.find(op, _FILLS)]
    if len(pipelined) != 1:
        return "it needs exactly one pipelined loop directly inside it"
    if obstacle := loop_obstacle(loop):
        return obstacle
    middle = ops.index(pipelined[0])
    starts = [op for op in ops[:middle] if isinstance(op, (*_FILLS, ir.CommitOp, ir.MBarrierInitOp))]
    ends = [op for op in ops[middle:] if isinstance(op, (ir.WaitCopiesOp, ir.MBarrierDropOp))]
    ahead, carried = slice_of(loop, [value for op in starts for value in op.operands])
    ahead = [op for op in ahead if not isinstance(op, ir.AllocOp)]
    if carried or not all(is_recomputable(op) or isinstance(op, ir.SlotOp) for op in ahead):
        return "the next tile's addresses must follow from the loop's index alone"
    written = effects.of(loop).writes
    sources = (effects.origins(op.address) for op in starts if isinstance(op, ir.GlobalAccess))
    if any(effects.may_overlap(source, written) for source in sources):
        return "the loop writes memory that the next tile may read"

    for ring in dict.fromkeys(root_of(value) for op in starts for value in op.operands if is_buffer(value)):
        if is_inside(ring, loop):
            alloc_of(ring).move_before(loop)

    loop = expand(loop, Stage(starts, 1, ops[ops.index(ends[-1]) + 1], given={}))
    builder = ir.Builder.after(loop, loop)
    for end in ends:
        builder.clone(end)
    return None
