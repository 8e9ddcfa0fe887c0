"""Waits for each `tc_mma` just before something touches its result or overwrites an operand.

    tilegpu.tc_mma %a, %b, %m     =>    tilegpu.tc_mma %a, %b, %m
    %x = tilegpu.tmem_load %m           tilegpu.mbarrier_arrive %groups[n % 2] {by = "dots"}
                                        tilegpu.mbarrier_wait %groups[n % 2], n / 2 % 2
                                        %x = tilegpu.tmem_load %m

`n` counts the groups. A kernel with partitions needs none of this, since its hand-overs are its waits.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.encoding import is_buffer
from tegula.backends.gpu.passes.allocate_shared import extent_of, extents_overlap
from tegula.backends.gpu.passes.rewriting import root_of
from tegula.backends.gpu.passes.variables import Variables
from tegula.backends.nvidia.chip import MMA_GROUPS

_Running = frozenset[ir.TCMMAOp]


def _must_wait(op: ir.Operation, mma: ir.TCMMAOp) -> bool:
    if not isinstance(op, ir.SharedAccess) or isinstance(op, ir.WaitCopiesOp):
        return isinstance(op, ir.WaitMMAsOp) and not op.pending
    for own in filter(is_buffer, op.operands):
        for used in filter(is_buffer, mma.operands):
            if root_of(own) == root_of(used):
                # Dots into one matrix run in order, and a pipeline's copies keep away from a slot in use.
                is_refill = isinstance(op, (ir.CopyOp, ir.TMALoadOp)) and own != root_of(own)
                if is_refill or isinstance(op, ir.TCMMAOp):
                    continue
            if (op.writes_to(own) or mma.writes_to(used)) and extents_overlap(
                extent_of(own), extent_of(used)
            ):
                return True
    return isinstance(op, ir.FreeTMemOp)


def _visit(block: ir.Block, running: _Running) -> _Running:
    for op in ir.operations_of(block):
        if isinstance(op, ir.IfOp):
            sides = [_visit(side, running) for side in op.blocks]
            running = sides[0] | (sides[1] if len(sides) > 1 else running)
        elif isinstance(op, ir.Loop):
            running = _visit_loop(op, running)
        elif any(_must_wait(op, mma) for mma in running):
            if not isinstance(op, ir.WaitMMAsOp):
                ir.Builder(op).create(ir.WaitMMAsOp, attributes={"pending": 0})
            running = frozenset()
        if isinstance(op, ir.TCMMAOp):
            running |= {op}
    return running


def _visit_loop(loop: ir.Loop, entering: _Running) -> _Running:
    while True:
        running = leaving = entering
        for block in loop.blocks:
            leaving |= (running := _visit(block, running))
        if running <= entering:
            return leaving
        entering |= running


def await_mmas(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    groups = next((op.result for op in ir.operations_of(kernel.body) if MMA_GROUPS in op.attributes), None)
    if groups is None:
        return
    _visit(kernel.body, frozenset())
    waits = ir.find(kernel, ir.WaitMMAsOp)
    # A full wait earlier in its iteration has done a pipeline's own already.
    needless = [
        x for x in waits if x.pending and any(y.block == x.block and y.is_before_in_block(x) for y in waits)
    ]
    leaves_one = any(wait.pending and wait not in needless for wait in waits)
    variables = Variables(kernel)
    count = variables.new(0)
    for wait in waits:
        if wait not in needless:
            # Some thread must see each phase end before the next begins, so none is skipped.
            distances = [1] * leaves_one + [0] * (not wait.pending)
            _close_group(
                builder := ir.Builder(wait), groups, now := variables.read(builder, count), distances
            )
            variables.write(builder, count, builder.op(ir.AddIOp, now, builder.constant(1, "i32")))
    for wait in waits:
        wait.erase()
    variables.resolve()


def _close_group(builder: ir.Builder, groups: ir.Value, number: ir.Value, distances: list[int]) -> None:
    """Group -1 has the parity before a fresh mbarrier's first phase, so a wait for it passes."""
    one = builder.constant(1, "i32")

    def mbarrier(group: ir.Value) -> ir.Value:
        return builder.op(ir.SlotOp, groups, builder.op(ir.AndIOp, group, one))

    builder.create(ir.MBarrierArriveOp, [mbarrier(number)], attributes={"by": "dots"})
    for distance in distances:
        group = builder.op(ir.SubIOp, number, builder.constant(distance, "i32"))
        parity = builder.op(ir.AndIOp, builder.op(ir.ShRUIOp, group, one), one)
        builder.create(ir.MBarrierWaitOp, [mbarrier(group), parity])
