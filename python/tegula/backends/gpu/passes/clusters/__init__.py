"""Splits a program over the blocks of a cluster. Each then runs an ordinary kernel on its part of the tiles.

    rows = arange(0, 256)                  rows = arange(0, 128) + 128 * block_id
    c = dot(load(a[rows]), load(b))   =>   c = dot(load(a[rows]), load(b))
    store(out, sum(c))                     parts = collect(sum(c))
                                           if block_id == 0: store(out, parts[0] + parts[1])

A tile is *split* along one axis, of which each block holds an equal part, or *whole*, and then every block
holds all of it. Scalars are whole, so all blocks take the same path. No layout knows of blocks.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.configuration import blocks_of, chip_of, is_cooperative, partitions_in, set_blocks
from tegula.backends.gpu.passes.clusters.choice import choose_cuts
from tegula.backends.gpu.passes.clusters.memory_order import keep_memory_order
from tegula.backends.gpu.passes.clusters.parts import take_parts
from tegula.backends.gpu.passes.thread_order import may_tell_threads_apart
from tegula.backends.gpu.remarks import remark
from tegula.passes.simplify import hoist_invariants

_UNSPLIT = "unsplit program"


def _obstacle(kernel: ir.FuncOp) -> tuple[ir.Operation, str] | None:
    if chip_of(kernel).cluster_blocks == 1:
        return kernel, "this GPU has no clusters"
    if is_cooperative(kernel):
        return kernel, "a cooperative grid must have room for all of its programs at once"
    if partitions_in(kernel):
        return kernel, "its warps already have their partitions"
    for op in ir.walk(kernel):
        if isinstance(op, ir.AssertOp):
            return op, "the kernel asserts, and one block cannot stop the others"
        if may_tell_threads_apart(op):
            return op, "assembly that is impure or reads a special register may differ between blocks"
        if not op.is_pure and isinstance(op.parent, ir.Combining):
            return op, "a combiner has an effect"
    return None


def split_programs(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if (asked := blocks_of(kernel)) == 1:
        return
    blocks = min(1 << asked.bit_length() - 1, chip_of(kernel).cluster_blocks)
    set_blocks(module, 1)
    if obstacle := _obstacle(kernel):
        return remark(obstacle[0], _UNSPLIT, obstacle[1])
    hoist_invariants(module)  # A view that no loop changes is then seen to be one view.
    steps = choose_cuts(kernel, blocks)
    if not any(cut.is_split for step in steps for cut in step.chosen):
        return remark(kernel, _UNSPLIT, f"no dot, store or long reduction has an axis that {blocks} divides")
    if blocks != asked:
        reason = f"a cluster has a power of two of blocks, up to {chip_of(kernel).cluster_blocks}"
        remark(kernel, "smaller cluster", f"it runs as {blocks} blocks: {reason}")
    set_blocks(module, blocks)
    keep_memory_order(module, steps, blocks)
    take_parts(kernel, steps, blocks)
