"""Which warps run what, and the barriers at which they meet."""

from __future__ import annotations

import functools
import itertools

from tegula import ir
from tegula.backends.gpu.configuration import partition_of, partitions_in
from tegula.backends.nvidia.architectures import LANES, MAX_THREADS
from tegula.backends.nvidia.lowering.control import emit_live_floats
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, starting_registers
from tegula.errors import CompilationError, OutOfResources

_GROUP_WARPS = 4
"""wgmma and `setmaxnreg` take aligned groups of this many."""
_TURN_BARRIER = 14
"""The last two of a block's 16 barriers pass the turn between two groups."""
_FEWEST_REGISTERS = 24
_SHARED_FENCE = "fence.proxy.async.shared::cta;"


def _check(kernel: GpuKernel, op: ir.PartitionOp) -> None:
    block, own = kernel.partition, partition_of(op)
    if own.number >= _TURN_BARRIER:
        raise OutOfResources(own.number + 1, _TURN_BARRIER, "barriers", "Use fewer partitions.")
    if block.num_threads > MAX_THREADS:
        raise OutOfResources(block.num_threads, MAX_THREADS, "threads", "Give the partitions fewer warps.")
    if ir.find(op, (ir.WGMMAOp, ir.TMemTransfer)) and (own.first_warp | own.num_warps) % _GROUP_WARPS:
        raise CompilationError(f"a partition with such dots needs aligned groups of {_GROUP_WARPS} warps")
    if ir.find(op, ir.AssertOp):
        raise CompilationError("a partition cannot assert: the others would wait for it for ever")


def _sharing_groups(op: ir.PartitionOp) -> list[ir.PartitionOp]:
    """It and the next ones, up to the end of a group. None if it starts within one."""
    whole = op.parent
    assert isinstance(whole, ir.FuncOp)
    every = partitions_in(whole)
    if not any(each.registers for each in every):
        return [op]
    if partition_of(op).first_warp % _GROUP_WARPS:
        return []
    later = every[every.index(op) + 1 :]
    sharing = [op, *itertools.takewhile(lambda each: partition_of(each).first_warp % _GROUP_WARPS, later)]
    if any(each.registers != op.registers for each in sharing):
        raise CompilationError(f"only aligned groups of {_GROUP_WARPS} warps can have their own registers")
    return sharing


def _partition(kernel: GpuKernel, op: ir.PartitionOp) -> None:
    code, block, sharing = kernel.code, kernel.partition, _sharing_groups(op)

    def end_of(partition: ir.PartitionOp) -> int:
        return partition_of(partition).first_warp + partition.num_warps

    def run(partition: ir.PartitionOp) -> None:
        _check(kernel, partition)
        kernel.enter(partition_of(partition))
        kernel.lower_block(partition.body)
        code.assembly("exit;", [])  # So that ptxas keeps no register here for the later partitions.
        kernel.enter(block)

    def run_all() -> None:
        if op.registers:
            _set_registers(kernel, op, op.registers)
        if end_of(op) == end:
            return run(op)
        for each in sharing:
            code.branch(
                code.compare("ult", kernel.uniform_warp(), end_of(each)), functools.partial(run, each)
            )
        code.assembly("exit;", [])

    if sharing:
        end = end_of(sharing[-1])
        end += -end % _GROUP_WARPS if op.registers else 0
        code.branch(code.compare("ult", kernel.uniform_warp(), end), run_all)


def _set_registers(kernel: GpuKernel, op: ir.PartitionOp, count: int) -> None:
    """A warp that asks for more waits until others have given them up (PTX ISA, "setmaxnreg")."""
    if not kernel.architecture.moves_registers:
        raise CompilationError(f"{kernel.architecture.processor} cannot give a partition its own registers")
    if count % 8 or not _FEWEST_REGISTERS <= count <= kernel.partition.chip.thread_registers:
        raise CompilationError(f"a partition's registers come in eights, from {_FEWEST_REGISTERS} to 248")
    whole = op.parent
    assert isinstance(whole, ir.FuncOp)
    start = starting_registers(whole)
    counts = [each.registers or start for each in partitions_in(whole) for _ in range(each.num_warps)]
    wanted = LANES * _GROUP_WARPS * sum(counts[::_GROUP_WARPS])
    if wanted > (limit := start * kernel.metadata.gpu.threads):
        raise OutOfResources(wanted, limit, "registers", "Give the partitions fewer.")
    action = f"#nvvm<action {'increase' if count > start else 'decrease'}>"
    kernel.code.effect(
        "nvvm.setmaxregister", None, attributes=(("regCount", f"{count} : i32"), ("action", action))
    )


def _barrier(kernel: GpuKernel, op: ir.SyncOp | ir.BarrierOp) -> None:
    code, partition = kernel.code, kernel.partition
    if isinstance(op, ir.SyncOp) and op.fence:
        code.assembly(_SHARED_FENCE if op.fence == "shared" else "fence.proxy.async;", [])
    if isinstance(op, ir.SyncOp) and op.cluster:
        _cluster_barrier(kernel, op.cluster)
    elif partition.number:
        operands = code.constant(partition.number), code.constant(partition.num_threads)
        code.effect(
            "nvvm.barrier", None, *operands, attributes=(("operandSegmentSizes", "array<i32: 1, 1, 0>"),)
        )
    else:
        code.effect("nvvm.barrier0", None)


def _cluster_barrier(kernel: GpuKernel, reach: str) -> None:
    if kernel.partition.number:
        raise CompilationError("a partition's barrier across a cluster needs the pass synchronize-blocks")
    # Not in assembly, which LLVM may copy into both sides of a branch.
    code, arrival, aligned = kernel.code, "nvvm.cluster.arrive", (("aligned", "unit"),)
    if reach == "shared":  # A full release waits for the whole GPU.
        code.effect("nvvm.barrier0", None)  # It orders global memory within the block.
        code.assembly("fence.release.sync_restrict::shared::cta.cluster;", [])
        arrival += ".relaxed"
    code.effect(arrival, None, attributes=aligned)
    code.effect("nvvm.cluster.wait", None, attributes=aligned)


def _order_launches(kernel: GpuKernel, op: ir.LaunchOrder) -> None:
    if kernel.metadata.target.overlaps_launches:
        action = "wait" if isinstance(op, ir.AwaitPreviousOp) else "launch_dependents"
        kernel.code.assembly(f"griddepcontrol.{action};", [])


def _turn(kernel: GpuKernel, op: ir.Turn) -> None:
    """Each half waits at a barrier of its own, at which the other only arrives."""
    code, partition, takes = kernel.code, kernel.partition, isinstance(op, ir.TakeTurnOp)
    if takes:
        emit_live_floats(kernel, op)  # The work that is to overlap the other half's dots.
    is_upper = code.compare("uge", kernel.uniform_warp(), partition.num_warps // 2)
    half = code.resize(is_upper, "i32")
    barrier = code.add(half if takes else code.bitwise("xor", half, 1), _TURN_BARRIER)
    runs = code.constant(1, "i1") if op.half is None else code.compare("eq", half, op.half)
    kernel.guarded(runs, f"bar.{'sync' if takes else 'arrive'} $0, {partition.num_threads};", [], barrier)


def _proxy_fence(kernel: GpuKernel, op: ir.ProxyFenceOp) -> None:
    kernel.code.assembly(_SHARED_FENCE, [])


RULES: Rules = {
    ir.PartitionOp: _partition,
    ir.ProxyFenceOp: _proxy_fence,
    **dict.fromkeys([ir.AwaitPreviousOp, ir.AllowNextOp], _order_launches),
    **dict.fromkeys([ir.SyncOp, ir.BarrierOp], _barrier),
    **dict.fromkeys([ir.TakeTurnOp, ir.PassTurnOp], _turn),
}
