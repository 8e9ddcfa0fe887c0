"""Where the loads of the next iteration, or the next program, will read.

A program alternates between waiting for memory and computing. Prefetching the next tile during the
computing overlaps the two. A loop or a program that follows a table reads its entries early for this.
A prefetch never faults, so a wrong guess past an edge costs nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from tegula import ir
from tegula.analysis.address.strides import Step
from tegula.backends.cpu.ahead import ScalarsAhead, Unpredictable
from tegula.backends.cpu.interior import Interior
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.line_copies import PIECE_BYTES
from tegula.backends.cpu.moves import corner_and_strides
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.plan import needs_held_source
from tegula.backends.cpu.prefetch import LINE_BYTES, SECOND_LEVEL, Footprint, Prefetcher
from tegula.backends.cpu.runs import FEWEST_TAPS
from tegula.backends.cpu.streaming import LONG_ROW_BYTES, bypasses_caches

_GATHERED_ROW_BYTES = range(4 * LINE_BYTES, 8192)


def look_ahead(
    kernel: KernelState, holder: ir.FuncOp | ir.ForOp, next_program: list[ir.Value] | None = None
) -> Prefetcher:
    """At the start of the kernel's body (with `next_program`) or of a loop's."""
    block = holder.body
    goes_on = (
        _has_next_iteration(kernel, holder)
        if isinstance(holder, ir.ForOp)
        else _is_in_grid(kernel, holder, next_program or [])
    )
    present = ScalarsAhead(kernel, kernel.scalars.get, None if goes_on is None else True)

    def advanced(value: ir.Value) -> ir.Value | None:
        is_local = ir.block_of(value) == block
        if is_local and ir.producer_of(value) is not None:
            return None
        if not is_local or isinstance(holder, ir.FuncOp):
            return kernel.scalars[value]
        if value == holder.index:
            return kernel.code.add(kernel.scalars[value], kernel.scalars[holder.step])
        return present[holder.end.values[holder.carried.index(value)]]

    coming = ScalarsAhead(kernel, advanced, goes_on)
    coming.kernel.program = next_program or kernel.program
    footprints = {}
    accesses = [op for op in ir.operations_of(block) if isinstance(op, (ir.PlainAccess, ir.AtomicRMWOp))]
    for op in _without_inner_taps(kernel, accesses):
        if _is_worth_fetching(kernel, op) and _moves(op.pointer, block, bool(next_program)):
            try:
                footprints[op] = _footprint(coming.kernel, op)
            except Unpredictable:
                continue
            if isinstance(op, ir.StoreOp):
                footprints[op] = _unless_streamed(kernel, op, footprints[op])
    return Prefetcher(kernel.code, block, footprints, kernel.plan.host)


def _without_inner_taps(kernel: KernelState, accesses: Sequence[ir.PointerAccess]) -> list[ir.PointerAccess]:
    """Many loads of one shape from one array are likely to be a window's, which its corners cover."""
    alike = defaultdict(list)
    for op in accesses:
        if isinstance(op, ir.LoadOp):
            alike[op.pointer.type, kernel.plan.effects.origins(op.pointer)].append(op)
    inner = {op for taps in alike.values() if len(taps) >= FEWEST_TAPS for op in taps[1:-1]}
    return [op for op in accesses if op not in inner]


def gathered_rows(kernel: KernelState, tile: ir.Value) -> list[ir.LoadOp]:
    """The loads whose rows lie anywhere, as an embedding's do, where the hardware cannot foresee them."""
    fused = (x for x, is_aligned in kernel.fused_tree([tile]) if is_aligned and x not in kernel.held)
    return [
        op
        for op in map(ir.producer_of, fused)
        if isinstance(op, ir.LoadOp)
        and kernel.plan.strides.of(op.pointer) == (Step.IRREGULAR, 1)
        and ir.shape_of(op.result)[1] * _element_bytes(op) in _GATHERED_ROW_BYTES
    ]


def fetch_next_row(nest: Nest, load: ir.LoadOp, index: Index) -> None:
    code, (row, column) = nest.code, index.coordinates
    below = code.min(code.add(row, 1), ir.shape_of(load.result)[0] - 1)
    code.prefetch(code.pointer(nest.dense(load.pointer, Index((below, column)))), SECOND_LEVEL)


def _unless_streamed(kernel: KernelState, op: ir.StoreOp, footprint: Footprint) -> Footprint:
    """Lines that will be streamed must stay out of the caches. Scratch memory is fetched in their place."""
    code, streams = kernel.code, bypasses_caches(kernel, op)
    if streams is False:
        return footprint
    starts = [footprint.first, *(x for axis, x in enumerate(footprint.strides) if axis != footprint.inner)]
    is_copied = kernel.plan.is_held(op.value) or kernel.natural_axis(op.value) not in (None, footprint.inner)
    unit = PIECE_BYTES if is_copied else kernel.lanes_for([op.value]) * footprint.element_bytes
    streams = code.all_of([streams, *(code.test("eq", code.rem(x, unit), 0) for x in starts)])
    if streams is False:
        return footprint
    return footprint._replace(
        first=code.select(streams, code.address(kernel.scratch.origin), footprint.first),
        strides=[code.select(streams, code.integer(0), code.integer(x)) for x in footprint.strides],
    )


def _has_next_iteration(kernel: KernelState, holder: ir.ForOp) -> ir.Value | None:
    """Only for a loop whose scalar loads may be made early: nothing in it writes, waits or stops it."""
    if not all(map(_only_reads, ir.walk(holder))):
        return None
    index, step, upper = (kernel.scalars[x] for x in (holder.index, holder.step, holder.upper))
    return kernel.code.test("ult", step, kernel.code.sub(upper, index))  # The next index could overflow.


def _is_in_grid(kernel: KernelState, function: ir.FuncOp, program: list[ir.Value]) -> ir.Value | None:
    """The same for the next program, if nothing waits or stops it, or writes the scalars that it loads."""
    code, plan = kernel.code, kernel.plan
    tables = [
        op
        for op in ir.operations_of(function.body)
        if isinstance(op, ir.LoadOp) and not ir.shape_of(op.result)
    ]
    if not tables or plan.waiting.loops or ir.find(function, ir.AssertOp):
        return None
    if any(
        op.is_volatile or plan.effects.may_overlap(plan.effects.origins(op.pointer), plan.writes)
        for op in tables
    ):
        return None
    return code.test("ne", reduce(partial(code.op, ir.OrIOp), program), 0)  # After the last comes the first.


def _only_reads(op: ir.Operation) -> bool:
    return not op.is_volatile if isinstance(op, ir.LoadOp) else isinstance(op, (ir.Pure, ir.ForOp, ir.IfOp))


def _is_worth_fetching(kernel: KernelState, op: ir.PointerAccess) -> bool:
    shape, strides = ir.shape_of(op.pointer), kernel.plan.strides.of(op.pointer)
    if 1 not in strides or Step.IRREGULAR in strides:
        return False
    # The hardware fetches ahead of a long row of stores by itself, if they are not streamed.
    is_long_row = shape[strides.index(1)] * _element_bytes(op) >= LONG_ROW_BYTES
    return math.prod(shape) * _element_bytes(op) >= 4 * LINE_BYTES and not (
        isinstance(op, ir.StoreOp) and is_long_row
    )


def _element_bytes(access: ir.PointerAccess) -> int:
    return ir.size_of(ir.pointee_of(ir.element_of(access.pointer)))


def _moves(pointers: ir.Value, block: ir.Block, with_program: bool) -> bool:
    pending, seen = [pointers], set()
    while pending:
        op = ir.producer_of(value := pending.pop())
        if op is None:
            if not with_program and ir.block_of(value) == block:
                return True
        elif with_program and isinstance(op, ir.ProgramIdOp):
            return True
        elif op not in seen:
            seen.add(op)
            pending += op.operands
    return False


def _footprint(kernel: KernelState, access: ir.PointerAccess) -> Footprint:
    pointers, kernel = access.pointer, dataclasses.replace(kernel, held={})
    unchecked = Interior(kernel, [])
    for tile, _ in kernel.fused_tree([pointers]):
        op = ir.producer_of(tile)
        if op is None or not kernel.plan.is_index(tile) or needs_held_source(op):
            raise Unpredictable
        unchecked.assume_unwrapped(tile)
    first, strides = corner_and_strides(Nest(kernel, unchecked), pointers)
    inner = kernel.plan.strides.of(pointers).index(1)
    return Footprint(first, ir.shape_of(pointers), strides, inner, _element_bytes(access))
