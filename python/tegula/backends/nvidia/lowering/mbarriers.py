"""The mbarriers, and the one thread that starts the work which signals them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.passes.rewriting import alloc_of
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


def _arrive(kernel: GpuKernel, op: ir.MBarrierArriveOp) -> None:
    code, (base, address) = kernel.code, split_address(kernel.scalar(op.mbarrier), 0)
    enabled = code.constant(1, "i1") if op.enabled is None else kernel.scalar(op.enabled)
    plain = f"mbarrier.arrive.shared::cta.b64 _, {address};"
    if op.by == "copies":
        kernel.guarded(enabled, f"cp.async.mbarrier.arrive.noinc.shared::cta.b64 {address};", [], base)
    elif op.by == "warps":
        code.assembly("bar.warp.sync 0xffffffff;", [])
        is_first = code.compare("eq", code.bitwise("and", kernel.thread, 31), 0)
        kernel.guarded(code.both(is_first, enabled), plain, [], base)
    else:
        commit = f"tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 {address};"
        issue_each(kernel, [(commit if op.by == "dots" else plain, [base])], enabled)


def _wait(kernel: GpuKernel, op: ir.MBarrierWaitOp) -> None:
    base, address = split_address(kernel.scalar(op.mbarrier), 0)
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 done, {address}, $1;"
    text = f"{{ .reg .pred done;\nagain:\n\t{attempt}\n\t@!done bra.uni again; }}"
    kernel.code.assembly(text, [], base, kernel.scalar(op.parity))


RULES: Rules = {
    ir.MBarrierInitOp: _each_mbarrier,
    ir.MBarrierDropOp: _each_mbarrier,
    ir.MBarrierArriveOp: _arrive,
    ir.MBarrierWaitOp: _wait,
}
