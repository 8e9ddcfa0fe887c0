"""What the lowering of one kernel knows as it sweeps through it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import CpuBuilder
from tegula.backends.cpu.elementwise import ElementwiseLowering, has_rule, lowered_element
from tegula.backends.cpu.pending_updates import PendingUpdates
from tegula.backends.cpu.plan import READS_HELD_SOURCE, FusionPlan, is_fusible
from tegula.backends.cpu.prefetch import Prefetcher
from tegula.backends.cpu.row_locks import RowLocks
from tegula.backends.cpu.scratch import Held, Scratch
from tegula.backends.cpu.splits import likely_row_axis
from tegula.backends.interface import Metadata


@dataclass
class KernelState:
    code: CpuBuilder
    plan: FusionPlan
    scratch: Scratch
    elementwise: ElementwiseLowering
    metadata: Metadata
    fault: ir.Value
    """Points to the `TegulaFault`."""
    grid: list[ir.Value]
    arguments: list[ir.Value]
    """The kernel's own, in the tile dialect."""
    prefetcher: Prefetcher
    """Of the block that is being lowered."""
    locks: RowLocks
    pending_updates: PendingUpdates | None = None
    """Those that outlast a program."""
    program: list[ir.Value] = field(default_factory=list)
    scalars: dict[ir.Value, ir.Value] = field(default_factory=dict)
    held: dict[ir.Value, Held] = field(default_factory=dict)

    def query_grid(self, op: ir.GridQuery) -> ir.Value:
        return (self.program if isinstance(op, ir.ProgramIdOp) else self.grid)[op.axis]

    def allocate(self, tile: ir.Value, until: int = 0, inner_axis: int | None = None) -> Held:
        """Room for `tile`, kept until its last read. It is not yet marked as held."""
        until = max(until, self.plan.last_read(tile))
        return self.scratch.allocate(
            lowered_element(ir.element_of(tile)), ir.shape_of(tile), until, inner_axis
        )

    def fused_tree(self, roots: Iterable[ir.Value]) -> Iterator[tuple[ir.Value, bool]]:
        """Each tile that evaluating `roots` touches, and whether at the roots' own index."""
        pending = [(root, True) for root in roots]
        seen = set()
        while pending:
            tile, aligned = entry = pending.pop()
            if entry in seen or not ir.shape_of(tile):
                continue
            seen.add(entry)
            yield entry
            if tile not in self.held and (op := ir.producer_of(tile)) is not None:
                aligned &= not isinstance(op, READS_HELD_SOURCE) and source_axes(op) is None
                pending += [(operand, aligned) for operand in op.operands]

    def natural_axis(self, tile: ir.Value, seen: set[ir.Value] | None = None) -> int | None:
        """The axis along which the memory behind `tile` is contiguous, if it has a preference."""
        seen = set() if seen is None else seen
        if tile in self.held:
            return self.held[tile].inner_axis
        op = ir.producer_of(tile)
        if (
            op is None
            or tile in seen
            or not ir.shape_of(tile)
            or isinstance(op, (ir.BroadcastOp, ir.SplatOp))
        ):
            return None
        seen.add(tile)
        if isinstance(op, ir.LoadOp):
            return likely_row_axis(self.plan.strides, op.pointer)
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            axis = self.natural_axis(op.source, seen)
            return axes.index(axis) if axis is not None and axis in axes else None
        if isinstance(op, READS_HELD_SOURCE) or not is_fusible(op):
            return last_axis(ir.shape_of(tile))
        return next((axis for x in op.operands if (axis := self.natural_axis(x, seen)) is not None), None)

    def stored_axis(self, tile: ir.Value) -> int | None:
        """The axis along which `tile` is stored, if that is all that becomes of it."""
        users = list(ir.users_of(tile))
        if len(users) != 1 or isinstance(user := users[0], ir.BroadcastOp):
            return None
        if isinstance(user, ir.StoreOp):
            return self.plan.strides.contiguous_axis(user.pointer)
        axes = source_axes(user)
        if (axes is None and not has_rule(user)) or self.plan.is_held(user.result):
            return None
        axis = self.stored_axis(user.result)
        return axis if axes is None or axis is None else axes[axis]

    def lanes_for(self, roots: Iterable[ir.Value]) -> int:
        """How many lanes fill a register with the data of a nest. Narrow types count as 32 bits."""
        doubles = any(ir.element_of(tile) == "f64" for tile, _ in self.fused_tree(roots))
        return self.code.machine.vector_bytes // (8 if doubles else 4)


def last_axis(shape: tuple[int, ...]) -> int | None:
    """The last axis with more than one element."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)
