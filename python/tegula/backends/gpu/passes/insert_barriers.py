"""Puts a barrier between any two accesses that other threads may make to the same memory, if one writes.

    tilegpu.write %buffer, %x    =>    tilegpu.write %buffer, %x
    %y = tilegpu.read %buffer          tilegpu.sync
                                       %y = tilegpu.read %buffer

It walks the kernel with the set of accesses since the last barrier. Global memory counts too, since
one program's accesses take effect in program order whichever threads make them. For the same reason
a release has a barrier before it, and an acquire one after it: each is made by one thread for all. An
arrival on an mbarrier is a release too, and only such arrivals order one partition with another.
Loads and stores in which no two threads meet need no barrier: `thread_order` proves that.

wgmma and TMA reach memory through the async proxy, which a barrier does not order after ordinary
accesses. So a barrier that stands between the two also gets a proxy fence.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tegula import ir
from tegula.analysis.effects import ANYWHERE, EffectsAnalysis
from tegula.backends.gpu.configuration import partitions_in
from tegula.backends.gpu.layouts.encoding import is_buffer, is_tmem
from tegula.backends.gpu.passes.allocate_shared import ALL_TENSOR_MEMORY, extent_of, extents_overlap
from tegula.backends.gpu.passes.rewriting import alloc_of, root_of
from tegula.backends.gpu.passes.thread_order import Site, ThreadOrder, site_of

_UNORDERED = (
    *(ir.SyncOp, ir.ProxyFenceOp, ir.CommitOp, ir.WaitStoresOp),
    *(ir.PrintOp, ir.AssertOp, ir.ClockOp, ir.LaunchOrder),
)
"""They have effects, but none on a kernel's data. Any other effect without a trait may touch all memory."""
_EVERYWHERE = frozenset({ANYWHERE})
_MOST_PENDING = 64
"""Beyond this many, accesses lose their sites. That costs one barrier, and keeps the time linear."""


class _Access(NamedTuple):
    writes: bool
    shared: range = range(0)
    origins: frozenset[int] = frozenset()
    """The kernel arguments whose global memory it may touch."""
    commutes: str | None = None
    """Writes of one such kind need no order among themselves."""
    storing: bool = False
    """Part of a TMA store, which only `wait_stores` ends."""
    asynchronous: bool = False
    """Made through the async proxy."""
    is_unfenced: bool = False
    """It needs no proxy fence: a wait on an mbarrier, or a write whose bytes a read with a fence follows."""
    tensor_maps: bool = False
    """Whether it touches those that the kernel builds."""
    site: Site | None = None
    """Of an ordinary load or store, whose addresses may show that it needs no barrier."""
    ring: ir.Operation | None = None
    """The allocation, in a kernel with partitions."""


_ALL_GLOBAL_MEMORY = _Access(True, origins=_EVERYWHERE)

_Pending = frozenset[_Access]


def _writes(op: ir.Operation, buffer: ir.Value) -> bool:
    """What may end an mbarrier's phase counts, since a thread that is two phases late would wait for ever."""
    if isinstance(op, ir.TMALoadOp) or (isinstance(op, ir.MBarrierArriveOp) and op.by == "dots"):
        return True
    return not isinstance(op, ir.SharedAccess) or op.writes_to(buffer)


def _commuting_kind(op: ir.Operation) -> str | None:
    if isinstance(op, ir.SpillOp):
        return "spill"  # Those with no fetch between them fill different parts of one tile.
    if isinstance(op, ir.TMemTransfer):
        return f"{ir.element_of(op.buffer)} at {extent_of(op.buffer)}"  # Each thread has its own elements.
    return op.kind if isinstance(op, ir.AtomicRMWOp) and op.kind != "xchg" and not ir.is_used(op) else None


def _has_unknown_effect(op: ir.Operation) -> bool:
    if isinstance(op, ir.Combining):
        return any(map(_has_unknown_effect, ir.walk(op)))
    return not op.is_pure and not isinstance(op, (ir.SharedAccess, *_UNORDERED))


def _ends_warps(op: ir.Operation) -> bool:
    return isinstance(op, ir.ReturnOp) or (
        isinstance(op, ir.GpuYieldOp) and isinstance(op.parent, ir.PartitionOp)
    )


def _after_iteration_of(loop: ir.Loop, pending: _Pending) -> _Pending:
    return frozenset(
        access._replace(site=access.site.after_iteration_of(loop)) if access.site else access
        for access in pending
    )


class _Hazards:
    def __init__(self, kernel: ir.FuncOp, operations: list[ir.Operation], order: ThreadOrder) -> None:
        self._effects, self._order = EffectsAnalysis(kernel), order
        self._may_overlap = functools.cache(self._effects.may_overlap)
        self._has_partitions = bool(partitions_in(kernel))
        self._written = frozenset[int]().union(
            *(
                self._effects.origins(op.address)
                for op in operations
                if isinstance(op, ir.GlobalAccess) and op.writes
            )
        )
        self._accesses = {op: found for op in operations if (found := list(self._accesses_of(op)))}
        self._times = {op: time for time, op in enumerate(operations)}
        self._asynchronous = {
            access: self._times[op]
            for op, found in self._accesses.items()
            for access in found
            if access.asynchronous and not isinstance(op, ir.WaitDotsOp)
        }
        """With the place of the last operation that makes each."""
        self._changes = 0

    def _accesses_of(self, op: ir.Operation) -> Iterator[_Access]:
        if isinstance(op, (ir.SharedAllocation, ir.ControlFlow)):
            return
        storing = isinstance(op, ir.TMAStoreOp)
        asynchronous = isinstance(op, ir.SharedAccess) and op.is_async_proxy
        if not op.is_pure:
            for buffer in (
                [op.mbarrier] if isinstance(op, ir.MBarrierWaitOp) else filter(is_buffer, op.operands)
            ):
                yield _Access(
                    _writes(op, buffer),
                    extent_of(buffer),
                    commutes=_commuting_kind(op),
                    storing=storing,
                    asynchronous=asynchronous and not is_tmem(buffer),
                    is_unfenced=isinstance(op, (ir.ScratchWrite, ir.MBarrierWaitOp)),
                    ring=ir.producer_of(root_of(buffer)) if self._has_partitions else None,
                )
        if isinstance(op, ir.FreeTMemOp):
            yield _Access(True, ALL_TENSOR_MEMORY)
        # A map's builder publishes it with a fence of its own.
        if builds_map := isinstance(op, ir.TensorMapOp) and op.draft is not None:
            yield _Access(True, commutes="tensor map", asynchronous=True, tensor_maps=True)
        elif isinstance(op, ir.TMAAccess) and op.tensor_map.draft is not None:
            yield _Access(False, storing=storing, asynchronous=True, tensor_maps=True)
        if isinstance(op, ir.GlobalAccess):
            origins = self._effects.origins(op.address)
            yield _Access(
                op.writes,
                origins=origins,
                site=site_of(op) if self._may_overlap(origins, self._written) else None,
                commutes=_commuting_kind(op),
                storing=storing,
                asynchronous=asynchronous,
            )
        elif _has_unknown_effect(op) or builds_map:
            yield _ALL_GLOBAL_MEMORY

    def _overlap(self, a: _Access, b: _Access) -> bool:
        in_shared = extents_overlap(a.shared, b.shared)
        return in_shared or (a.tensor_maps and b.tensor_maps) or self._may_overlap(a.origins, b.origins)

    def _conflicts(self, op: ir.Operation, pending: _Pending) -> list[_Access]:
        if _ends_warps(op):
            return [earlier for earlier in pending if earlier.storing]
        if isinstance(op, ir.PartitionOp) or (isinstance(op, ir.MBarrierArriveOp) and op.by is None):
            return list(pending)
        if isinstance(op, (ir.WaitCopiesOp, ir.WaitDotsOp)):
            return []
        accesses = self._accesses.get(op, [])
        if isinstance(op, ir.Atomic) and op.releases:
            accesses = [*accesses, _ALL_GLOBAL_MEMORY]
        pairs = [
            (earlier, access)
            for earlier in pending
            for access in accesses
            if (earlier.writes or access.writes)
            and (earlier.commutes is None or earlier.commutes != access.commutes)
            and self._overlap(earlier, access)
        ]
        sites = [(earlier.site, access.site) for earlier, access in pairs if earlier.site and access.site]
        if len(sites) == len(pairs) and self._order.suffices(sorted(sites, key=self._place_of)):
            return []
        return [earlier for earlier, _ in pairs]

    def _place_of(self, pair: tuple[Site, Site]) -> list[int]:
        """A set's order changes from run to run, and a kernel's preconditions must not."""
        return [-self._times[op] for op in pair[0] if op is not None]

    def _unfenced(self, op: ir.Operation, pending: _Pending) -> _Pending:
        """The ordinary accesses that conflict with one that wgmma or TMA may make from `op` on."""
        if not self._asynchronous:
            return frozenset()
        loops = [outer for outer in op.ancestors() if isinstance(outer, ir.Loop)]
        # Another partition's accesses may come at any time.
        now = 0 if self._has_partitions else self._times[loops[-1] if loops else op]
        later = [access for access, time in self._asynchronous.items() if time >= now]
        return frozenset(
            access
            for access in pending
            if not (access.asynchronous or access.is_unfenced)
            and any((access.writes or other.writes) and self._overlap(access, other) for other in later)
        )

    def _left_by(self, op: ir.Operation) -> list[_Access]:
        """What stays pending after an operation."""
        accesses = self._accesses.get(op, [])
        if isinstance(op, (ir.CopyOp, ir.TMALoadOp)):
            # The wait stands for the write. The pipeline keeps it away from the slots that are being read.
            return [access for access in accesses if not access.writes]
        if isinstance(op, (ir.MBarrierArriveOp, ir.TCMMAOp)):
            return []  # Each thread waits on an mbarrier before it touches what a `tc_mma` has used.
        if isinstance(op, (ir.BarrierOp, ir.TensorMapOp)):
            return [access for access in accesses if not access.origins]
        return [*accesses, _ALL_GLOBAL_MEMORY] if isinstance(op, ir.Atomic) and op.acquires else accesses

    def _synchronise(self, op: ir.Operation, pending: _Pending, conflicts: list[_Access]) -> _Pending:
        builder, ends = ir.Builder(op), _ends_warps(op)
        if any(access.storing for access in conflicts):
            builder.create(ir.WaitStoresOp, attributes={"written": not ends})
            pending = frozenset(access for access in pending if not access.storing)
        if ends:
            return pending
        sync = builder.create(ir.SyncOp)
        self._times[sync] = self._times[op]
        return self._pass_barrier(sync, pending, edit=True)

    def _end_stores(self, sync: ir.SyncOp, pending: _Pending, edit: bool) -> _Pending:
        """Only their own block can wait for them."""
        if stores := {access for access in pending if access.storing}:
            self._changes += 1
            if edit:
                ir.Builder(sync).create(ir.WaitStoresOp, attributes={"written": True})
        return pending - stores

    def _pass_barrier(self, sync: ir.SyncOp, pending: _Pending, edit: bool) -> _Pending:
        if unfenced := self._unfenced(sync, pending):
            fence = "all" if any(access.origins for access in unfenced) else "shared"
            if sync.fence not in (fence, "all"):
                self._changes += 1
                if edit:
                    ir.set_attribute(sync, "fence", fence)
        return frozenset(access for access in pending if access.storing)

    def visit(self, block: ir.Block, pending: _Pending, edit: bool = True) -> _Pending:
        """Without `edit`, it only counts what it would change."""
        for op in ir.operations_of(block):
            if isinstance(op, ir.IfOp):
                sides = [self.visit(side, pending, edit) for side in op.blocks]
                pending = sides[0] | (sides[1] if len(sides) > 1 else pending)
            elif isinstance(op, ir.Loop):
                pending = self._visit_loop(op, pending, edit)
            elif isinstance(op, ir.SyncOp):
                if op.cluster == "all":
                    pending = self._end_stores(op, pending, edit)
                pending = self._pass_barrier(op, pending, edit)
            elif isinstance(op, ir.WaitStoresOp):
                pending = frozenset(access for access in pending if not access.storing)
            else:
                if conflicts := self._conflicts(op, pending):
                    self._changes += 1
                    pending = self._synchronise(op, pending, conflicts) if edit else frozenset()
                if isinstance(op, ir.PartitionOp):
                    self.visit(op.body, frozenset(), edit)
                if isinstance(op, ir.MBarrierWaitOp):
                    # The owner of a matrix reads it after the last loan, so other warps may still be at that.
                    freed = {alloc_of(buffer) for buffer in op.buffers if not is_tmem(buffer)}
                    pending = frozenset(access for access in pending if access.ring not in freed)
                if left := self._left_by(op):
                    pending = pending.union(left)
                    if len(pending) > _MOST_PENDING:
                        pending = frozenset(access._replace(site=None) for access in pending)
        return pending

    def _iterate(self, loop: ir.Loop, entering: _Pending, edit: bool) -> _Pending:
        """What may be pending when the loop ends, after any number of iterations."""
        while True:
            pending, leaving = entering, entering
            for block in loop.blocks:
                pending = self.visit(block, pending, edit)
                leaving |= pending
            pending = _after_iteration_of(loop, pending)
            if pending <= entering:
                return leaving
            entering |= pending

    def _visit_loop(self, loop: ir.Loop, pending: _Pending, edit: bool) -> _Pending:
        if not edit:
            return self._iterate(loop, pending, edit=False)
        self._iterate(loop, frozenset(), edit=True)
        # What only the first iteration would need goes before the loop.
        before, needs = self._changes, self._order.needs
        leaving = self._iterate(loop, pending, edit=False)
        if self._changes == before:
            return leaving
        self._order.needs = needs
        return self._iterate(loop, self._synchronise(loop, pending, list(pending)), edit=True)


def insert_barriers(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    operations = list(ir.walk(kernel))
    order = ThreadOrder(module, operations)
    _Hazards(kernel, operations, order).visit(kernel.body, frozenset())
    order.require_needs()
    for barrier in (op for op in operations if isinstance(op, ir.BarrierOp)):
        neighbours = ir.operations_of(barrier.block)
        if (at := neighbours.index(barrier)) and isinstance(neighbours[at - 1], ir.SyncOp):
            barrier.erase()  # The program asked for the one that it has just been given.
