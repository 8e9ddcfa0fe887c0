"""Loads a dot's few unaligned bytes, such as its scales, into registers one iteration ahead.

    for i in range(n):            s = load(0)
        dot(..., load(i))    =>   for i in range(n):
                                      t = load(i + 1); dot(..., s); s = t

No asynchronous copy can take them, and the dot would otherwise wait for memory in every iteration.
"""

from __future__ import annotations

from tegula import ir
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.configuration import num_stages_of
from tegula.backends.gpu.passes.pipelining.expand import Stage, expand
from tegula.backends.gpu.passes.pipelining.schedule import (
    copy_obstacle,
    feeds_dot,
    is_innermost,
    is_small,
    loop_obstacle,
    order_obstacle,
)


def _is_wanted(load: ir.LoadOp) -> bool:
    is_bytes = bool(ir.shape_of(load.result)) and ir.size_of(ir.element_of(load.result)) == 1
    return is_bytes and is_small(load) and bool(copy_obstacle(load)) and feeds_dot(load)


def load_bytes_early(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    for loop in ir.find(kernel, ir.ForOp):
        loads = [load for load in ir.find(loop, ir.LoadOp) if load.parent == loop and _is_wanted(load)]
        if not loads or not is_innermost(loop) or loop_obstacle(loop) or ir.find(loop, ir.MBarrierWaitOp):
            continue
        effects = EffectsAnalysis(kernel)
        loads = [load for load in loads if not order_obstacle(loop, load, effects)]
        if loads and ir.attribute_of(loop, "tile.num_stages", num_stages_of(loop)) > 1:
            expand(loop, Stage(loads, 1, ir.operations_of(loop.body)[0], given={}))
