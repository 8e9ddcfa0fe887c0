"""Makes a dependent launch safe: a kernel that does not say where to wait does so before any access.

tilegpu.mbarrier_init %ring    =>    tilegpu.mbarrier_init %ring
%x = tile.load %p                    tile.await_previous
                                     %x = tile.load %p
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.backends.gpu.configuration import is_dependent, partitions_in


def _needs_hidden_memory(op: ir.Operation) -> bool:
    """The launcher's scratch memory and fault record may be those of the launch before."""
    return isinstance(op, ir.AssertOp) or (isinstance(op, ir.TensorMapOp) and op.draft is not None)


def _is_seen_outside(op: ir.Operation) -> bool:
    return isinstance(op, (ir.GlobalAccess, ir.InlineAsmOp, ir.PrintOp)) or _needs_hidden_memory(op)


def await_previous_launch(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not is_dependent(kernel):
        return
    holders: Sequence[ir.HoldsBody] = partitions_in(kernel)
    must_wait = _needs_hidden_memory if ir.find(kernel, ir.AwaitPreviousOp) else _is_seen_outside
    for holder in holders or [kernel]:
        # At the latest before it ends, or the next launch would take the previous one for ended too.
        place = next(
            op
            for op in ir.operations_of(holder.body)
            if isinstance(op, (ir.AwaitPreviousOp, ir.Terminator)) or any(map(must_wait, (op, *ir.walk(op))))
        )
        if not isinstance(place, ir.AwaitPreviousOp):
            ir.Builder(place).create(ir.AwaitPreviousOp)
