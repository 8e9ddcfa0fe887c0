"""Marks the loaded scalars that steer a loop or TMA, so that ptxas learns that a warp agrees on them.

    %n = tile.load %sizes    =>    %n = tile.load %sizes {tilegpu.uniform}

ptxas takes whatever was loaded to differ from lane to lane, and so every counter of a loop that it bounds.
TMA and the dots that read shared memory want their operands in a warp's uniform registers, and each would
then be moved there in every iteration. One shuffle after the load spares all that.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.passes.specialization.dependences import Dependences
from tegula.backends.nvidia.chip import UNIFORM

_USERS = ir.WGMMAOp, ir.TCMMAOp, ir.TMAAccess


def broadcast_scalars(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not (
        users := [op for op in ir.find(kernel, _USERS) if any(isinstance(x, ir.Loop) for x in op.ancestors())]
    ):
        return
    operands = (value for op in users if isinstance(op, ir.TMAAccess) for value in op.operands)
    for op in Dependences(kernel).of((op.parent for op in users), operands):
        if isinstance(op, ir.LoadOp) and not ir.shape_of(op.result):
            ir.mark(op, UNIFORM)
