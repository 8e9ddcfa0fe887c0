"""Warp specialisation: producer warps copy tiles into rings, and consumer warps compute on them.

    for tile in tiles:             consumer: for tile in tiles:          producer: for tile in tiles:
        for k in steps:                for k in steps:                       for k in steps:
            total += a[k] @ b[k]  =>       wait(full); dot; arrive(empty)        wait(empty); copy, to full
        store(total)                   store(total)

Each role runs its own copy of the control flow and the addresses that it needs, so only buffers pass between
them. Where one thread starts a whole dot, a third role does that, and the consumer's epilogue overlaps it.

`choose-roles` marks the loads, before dots are staged for the consumer's warps. `specialize-warps` then
writes the hand-overs into the sequential program, and splits that.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.marks import ROLE
from tegula.backends.gpu.passes.pipelining.schedule import Load
from tegula.backends.gpu.passes.specialization.hand_overs import HandOvers
from tegula.backends.gpu.passes.specialization.lookahead import look_ahead
from tegula.backends.gpu.passes.specialization.roles import choose_roles
from tegula.backends.gpu.passes.specialization.splitting import split
from tegula.passes.simplify import simplify

__all__ = ["choose_roles", "specialize_warps"]


def _marked_loads(kernel: ir.FuncOp) -> list[Load]:
    return [op for op in ir.walk(kernel) if isinstance(op, Load) and ROLE in op.attributes]


def specialize_warps(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not _marked_loads(kernel):
        return
    simplify(module)  # Staging leaves dead transposes, for which the consumer would borrow their sources.
    hand_overs = HandOvers(kernel, _marked_loads(kernel))
    for partition in split(kernel, hand_overs.write(), hand_overs.warps)[1:]:
        look_ahead(partition)
