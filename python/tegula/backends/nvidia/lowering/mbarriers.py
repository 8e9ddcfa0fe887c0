"""The mbarriers, and the one thread that starts the work which signals them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.marks import ORDERS_CLUSTER, SIGNALS
from tegula.backends.gpu.passes.rewriting import alloc_of
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, split_address


def in_first_warp(kernel: GpuKernel, run: Callable[[], object], enabled: Reg | None = None) -> None:
    code = kernel.code
    runs = code.constant(1, "i1") if enabled is None else enabled
    if kernel.partition.num_warps > 1:
        runs = code.both(code.compare("eq", kernel.uniform_warp(), 0), runs)

    def body() -> None:
        run()

    if runs.number == 1:
        body()
    else:
        code.branch(runs, body)


def _elect(kernel: GpuKernel) -> Reg:
    """Always the same lane. The warp meets there too."""
    return kernel.code.assembly("elect.sync _|$0, 0xffffffff;", ["i1"])[0]


def issue(kernel: GpuKernel, run: Callable[[Reg], object], enabled: Reg | None = None) -> None:
    """`run` gets a predicate that holds in one thread. ptxas knows this form, and keeps it uniform."""
    in_first_warp(kernel, lambda: run(_elect(kernel)), enabled)


def issue_each(
    kernel: GpuKernel, instructions: Sequence[tuple[str, Sequence[Reg]]], enabled: Reg | None = None
) -> None:
    issue(
        kernel, lambda one: [kernel.guarded(one, text, [], *inputs) for text, inputs in instructions], enabled
    )


def _each_mbarrier(kernel: GpuKernel, op: ir.MBarrierInitOp | ir.MBarrierDropOp) -> None:
    first, text = kernel.code.compare("eq", kernel.thread, 0), "mbarrier.inval.shared::cta.b64 [$0];"
    if isinstance(op, ir.MBarrierInitOp):
        text = f"mbarrier.init.shared::cta.b64 [$0], {op.arrivals};"
    for slot in range(alloc_of(op.ring).slots):
        kernel.guarded(first, text, [], kernel.code.add(kernel.scalar(op.ring), 8 * slot))


def for_pair(kernel: GpuKernel, enabled: Reg | None = None) -> Reg | None:
    """Where the tensor cores of two blocks work as one, only the first block gives them work."""
    if not kernel.is_paired:
        return enabled
    is_first = kernel.code.compare("eq", kernel.block_id(), 0)
    return is_first if enabled is None else kernel.code.both(is_first, enabled)


def cta_group(kernel: GpuKernel) -> str:
    return f"cta_group::{1 + kernel.is_paired}"


def every_block(kernel: GpuKernel) -> Reg:
    """The mask of a multicast."""
    return kernel.code.constant((1 << kernel.blocks) - 1, "i16")


def _commit(kernel: GpuKernel, op: ir.MBarrierArriveOp, enabled: Reg) -> None:
    base, address = split_address(kernel.scalar(op.mbarrier), 0)
    opcode = f"tcgen05.commit.{cta_group(kernel)}.mbarrier::arrive::one.shared::cluster"
    if kernel.is_paired or SIGNALS in op.attributes:
        commit = f"{opcode}.multicast::cluster.b64 {address}, $1;", [base, every_block(kernel)]
    else:
        commit = f"{opcode}.b64 {address};", [base]
    issue_each(kernel, [commit], for_pair(kernel, enabled))


def _arrive_across(kernel: GpuKernel, op: ir.MBarrierArriveOp, enabled: Reg) -> None:
    """One thread for each block that it signals. A hand-over needs no more order than within a block."""
    code, ordering = kernel.code, ".release.cluster" if ORDERS_CLUSTER in op.attributes else ""
    thread = code.bitwise("and", kernel.thread, LANES - 1) if op.by else kernel.thread
    blocks = kernel.blocks if ir.attribute_of(op, SIGNALS) == "all" else 1
    if op.by:
        code.assembly("bar.warp.sync 0xffffffff;", [])
    block = code.bitwise("and", thread, blocks - 1)
    base, address = split_address(kernel.in_block(block, kernel.scalar(op.mbarrier)), 0)
    arrives = code.both(code.compare("ult", thread, blocks), enabled)
    kernel.guarded(arrives, f"mbarrier.arrive{ordering}.shared::cluster.b64 _, {address};", [], base)


def _arrive(kernel: GpuKernel, op: ir.MBarrierArriveOp) -> None:
    code, (base, address) = kernel.code, split_address(kernel.scalar(op.mbarrier), 0)
    enabled = code.constant(1, "i1") if op.enabled is None else kernel.scalar(op.enabled)
    plain = f"mbarrier.arrive.shared::cta.b64 _, {address};"
    if op.by == "dots":
        _commit(kernel, op, enabled)
    elif SIGNALS in op.attributes:
        _arrive_across(kernel, op, enabled)
    elif op.by == "copies":
        kernel.guarded(enabled, f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 {address};", [], base)
    elif op.by == "warps":
        code.assembly("bar.warp.sync 0xffffffff;", [])
        is_first = code.compare("eq", code.bitwise("and", kernel.thread, 31), 0)
        kernel.guarded(code.both(is_first, enabled), plain, [], base)
    else:
        issue_each(kernel, [(plain, [base])], enabled)


def _wait(kernel: GpuKernel, op: ir.MBarrierWaitOp) -> None:
    base, address = split_address(kernel.scalar(op.mbarrier), 0)
    ordering = ".acquire.cluster" if ORDERS_CLUSTER in op.attributes else ""
    attempt = f"mbarrier.try_wait.parity{ordering}.shared::cta.b64 done, {address}, $1;"
    text = f"{{ .reg .pred done;\nagain:\n\t{attempt}\n\t@!done bra.uni again; }}"
    kernel.code.assembly(text, [], base, kernel.scalar(op.parity))


RULES: Rules = {
    ir.MBarrierInitOp: _each_mbarrier,
    ir.MBarrierDropOp: _each_mbarrier,
    ir.MBarrierArriveOp: _arrive,
    ir.MBarrierWaitOp: _wait,
}
