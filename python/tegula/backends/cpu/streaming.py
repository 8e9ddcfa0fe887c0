"""When a store goes around the caches.

An output that is nearly as large as the last cache leaves it before anyone reads it, so fetching its
lines is wasted. On Zen 5, copying 64 MB takes 2.8 ms with streaming stores and 3.9 ms without.
"""

from __future__ import annotations

import math
from typing import Any

from tegula import ir
from tegula.analysis.effects import ANYWHERE
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.plan import ADDS
from tegula.backends.cpu.prefetch import LINE_BYTES

LONG_ROW_BYTES = 1024
"""A line that is streamed only in part is slow. From this length on, a row's two ends hardly matter."""


def row_bytes(kernel: KernelState, op: ir.PlainAccess) -> int:
    axis, size = (
        kernel.plan.strides.contiguous_axis(op.pointer),
        ir.size_of(ir.pointee_of(ir.element_of(op.pointer))),
    )
    return 0 if axis is None else ir.shape_of(op.pointer)[axis] * size


def bypasses_caches(kernel: KernelState, op: ir.StoreOp) -> Any:
    """False, or a run-time test of whether this store writes more in one launch than caches hold."""
    code, plan, tile = kernel.code, kernel.plan, op.value
    if not code.machine.is_x86 or plan.has_fences or ADDS in op.attributes:
        return False
    if row_bytes(kernel, op) < 2 * LINE_BYTES:
        return False
    origins = plan.effects.origins(op.pointer)
    sharers = [read for read in plan.reads if plan.effects.may_overlap(origins, frozenset({read}))]
    if sharers and (ANYWHERE in origins | plan.reads or not origins.isdisjoint(plan.reads)):
        return False
    # An update in place finds its lines in the cache. Another part of the same storage does not.
    addresses = [kernel.scalars[argument] for argument in kernel.arguments]
    apart = [code.test("ne", addresses[written], addresses[read]) for written in origins for read in sharers]
    total = math.prod(ir.shape_of(tile)) * ir.size_of(ir.element_of(tile))
    for count in kernel.grid:
        total = code.mul(total, code.resize(count, "i64"))
    for loop in op.ancestors():
        if isinstance(loop, ir.ForOp):
            bounds = loop.lower, loop.upper, loop.step
            lower, upper, step = (code.resize(kernel.scalars[bound], "i64") for bound in bounds)
            total = code.mul(total, code.add(code.div(code.sub(code.sub(upper, lower), 1), step), 1))
    return code.all_of([code.test("sle", code.machine.caches.last * 3 // 4, total), *apart])


def suits_streaming(nest: Nest, op: ir.StoreOp, index: Index) -> Any:
    """Whether the vector at `index` may. Of a short row, only lines that it fills with whole vectors do."""
    code, length = nest.code, row_bytes(nest.kernel, op)
    if length >= LONG_ROW_BYTES or index.axis is None:
        return True
    first = nest.dense(op.pointer, Index(index.moved(index.axis, 0).coordinates))
    size, lead = ir.size_of(ir.element_of(op.value)), code.rem(code.sub(0, first), LINE_BYTES)
    whole = code.mul(code.div(code.sub(length, lead), LINE_BYTES), LINE_BYTES)
    whole = code.select(code.test("eq", code.rem(lead, size * index.width), 0), whole, code.integer(0))
    return code.test("ult", code.sub(code.mul(index.coordinates[index.axis], size), lead), whole)
