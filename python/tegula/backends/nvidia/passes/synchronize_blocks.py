"""Has the blocks of a cluster meet before one of them reaches into another by TMA or the tensor cores.

    tilegpu.sync                        =>    tilegpu.sync {cluster = "shared"}
    tilegpu.tma_load {multicast}              tilegpu.tma_load {multicast}

Each block has by then made its own memory ready, so it is enough that all have come so far. Specialised warps
need less, since their hand-overs cross the cluster. The hardware's barrier takes every warp, so where
partitions must meet, they do it through mbarriers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tegula import ir
from tegula.backends.gpu.configuration import blocks_of, chip_of, partitions_in
from tegula.backends.gpu.marks import MULTICAST, OFFSET, ORDERS_CLUSTER, SHARED, SIGNALS
from tegula.backends.gpu.passes.async_copies import make_mbarriers
from tegula.backends.gpu.passes.rewriting import accesses_to, alloc_of, holder_in, root_of
from tegula.backends.gpu.passes.variables import Variables
from tegula.errors import OutOfResources

_MBARRIER_BYTES = 8


def _readies_nothing(op: ir.Operation) -> bool:
    """Whether it at most starts work, and neither waits for any nor touches a buffer itself."""
    starts = ir.TMALoadOp, ir.CopyOp, ir.CommitOp, ir.TCMMAOp, ir.SharedAllocation, ir.SyncOp
    return op.is_pure or isinstance(op, starts)


def _meet_before(ops: Sequence[ir.Operation]) -> None:
    """One meeting serves those that follow each other, and a block's own barrier there becomes it."""
    for op in ops:
        before = ir.operations_of(op.block)
        idle = list(itertools.takewhile(_readies_nothing, reversed(before[: before.index(op)])))
        syncs = [each for each in idle if isinstance(each, ir.SyncOp)]
        if not any(each in ops for each in idle) and not any(sync.cluster for sync in syncs):
            ir.set_attribute(syncs[0] if syncs else ir.Builder(op).create(ir.SyncOp), "cluster", "shared")


def _work_of_tensor_cores(holder: ir.Operation) -> list[ir.Operation]:
    commits = [op for op in ir.find(holder, ir.MBarrierArriveOp) if op.by == "dots"]
    return [*ir.find(holder, ir.TCMMAOp), *commits]


def _report_to_first_block(multiplier: ir.PartitionOp) -> bool:
    """Has all that the partition waits for signal the first block alone, if no one else waits for it."""
    rings = dict.fromkeys(root_of(wait.mbarrier) for wait in ir.find(multiplier, ir.MBarrierWaitOp))
    others = [op for ring in rings for op in accesses_to(ring) if not holder_in(multiplier.body, op)]

    def can_cross(op: ir.Operation) -> bool:
        is_own = SIGNALS not in op.attributes and MULTICAST not in op.attributes
        return is_own and (
            op.by in (None, "warps")
            if isinstance(op, ir.MBarrierArriveOp)
            else isinstance(op, (ir.TMALoadOp, ir.MBarrierInitOp))
        )

    if not all(map(can_cross, others)):
        return False
    for op in others:
        if isinstance(op, ir.MBarrierInitOp):
            ir.set_attribute(op, "arrivals", 2 * op.arrivals)
        else:
            ir.set_attribute(op, SIGNALS, "first")
    *body, end = ir.operations_of(multiplier.body)
    builder = ir.Builder(end, multiplier.location)
    is_first = builder.compare(
        "eq", builder.op(ir.BlockIdOp, type="i32", count=2), builder.constant(0, "i32")
    )
    branch = builder.create(ir.IfOp, [is_first], regions=2)
    last = ir.Builder(builder.add_block(branch.regions[0]), branch.location).create(ir.YieldOp)
    for op in body:
        op.move_before(last)
    return True


def _add_mbarriers(module: ir.Module) -> ir.Value:
    """Two, after all else in shared memory."""
    kernel, whole = ir.kernel_of(module), ir.module_op(module)
    ring = make_mbarriers(ir.Builder(ir.operations_of(kernel.body)[0], kernel.location), 2, blocks_of(kernel))
    start = -(-ir.attribute_of(whole, SHARED) // _MBARRIER_BYTES) * _MBARRIER_BYTES
    if (end := start + 2 * _MBARRIER_BYTES) > (limit := chip_of(kernel).shared_bytes):
        raise OutOfResources(end, limit, "shared memory", "Reduce the block sizes or num_stages.")
    ir.set_attribute(alloc_of(ring), OFFSET, [start, end - start])
    ir.set_attribute(whole, SHARED, end)
    return ring


def _meet_by_mbarriers(module: ir.Module, partition: ir.PartitionOp) -> None:
    """Two take turns, so that a block that is one meeting ahead does not count for a late one."""
    if not (syncs := [op for op in ir.find(partition, ir.SyncOp) if op.cluster]):
        return
    ring, variables = _add_mbarriers(module), Variables(partition)
    count = variables.new(0)
    orders = {} if ir.find(partition, ir.TCMMAOp) else {ORDERS_CLUSTER: True}  # A multiplier has no data.
    for sync in syncs:
        builder = ir.Builder.after(sync, sync)
        now, one = variables.read(builder, count), builder.constant(1, "i32")
        mbarrier = builder.op(ir.SlotOp, ring, builder.op(ir.AndIOp, now, one))
        parity = builder.op(ir.AndIOp, builder.op(ir.ShRUIOp, now, one), one)
        builder.create(ir.MBarrierArriveOp, [mbarrier], attributes={SIGNALS: "all", **orders})
        builder.create(ir.MBarrierWaitOp, [mbarrier, parity], attributes=orders)
        variables.write(builder, count, builder.op(ir.AddIOp, now, one))
        del sync.attributes["cluster"]
    variables.resolve()


def synchronize_blocks(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if blocks_of(kernel) == 1:
        return
    partitions, is_paired = partitions_in(kernel), any(op.paired for op in ir.find(kernel, ir.TCMMAOp))
    reaching: list[ir.Operation] = []
    if is_paired:
        _meet_before(ir.find(kernel, (ir.ReserveTMemOp, ir.FreeTMemOp)))
        holders: Sequence[ir.Operation] = partitions
        for holder in (x for x in holders or [kernel] if ir.find(x, ir.TCMMAOp)):
            if not isinstance(holder, ir.PartitionOp) or not _report_to_first_block(holder):
                reaching += _work_of_tensor_cores(holder)
    loads = [op for op in ir.find(kernel, ir.TMALoadOp) if MULTICAST in op.attributes]
    if not partitions:
        # When a block drops the mbarriers, it may end, so its slices must have reached the others.
        rings = {root_of(load.mbarrier) for load in loads}
        return _meet_before(
            [*reaching, *loads, *(x for x in ir.find(kernel, ir.MBarrierDropOp) if x.ring in rings)]
        )
    _meet_before(reaching)
    for partition in partitions:
        _meet_by_mbarriers(module, partition)
    if is_paired or any(SIGNALS in op.attributes for op in ir.find(kernel, ir.MBarrierArriveOp)):
        _meet_before(partitions[:1])
