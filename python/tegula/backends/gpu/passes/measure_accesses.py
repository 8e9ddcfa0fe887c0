"""Marks each global access with the axis along which it is contiguous, and how wide it may be.

    tile.load %p : tensor<32x64xf16>    =>    tile.load %p {tilegpu.vector = [1, 8]}

That is a contiguous vector of 8 elements along axis 1. A load that repeats its addresses shrinks first.
Hints have then served, and are removed.
"""

from __future__ import annotations

import math

from tegula import ir
from tegula.analysis.address.axes import NONNEGATIVE, AxisAnalysis
from tegula.backends.gpu.chips import Chip
from tegula.backends.gpu.configuration import Partition, chip_of, partition_of
from tegula.backends.gpu.layouts.linear import padded_size
from tegula.backends.gpu.marks import ALIGNED_RUNS, CONTIGUITY, MIRRORED, REPEATS, VECTOR
from tegula.backends.gpu.passes.preconditions import Preconditions
from tegula.backends.gpu.passes.shrink_loads import repeats_of, shrink
from tegula.backends.gpu.remarks import remark


def measure_accesses(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    chip = chip_of(kernel)
    accesses = _tile_accesses(kernel)
    facts = AxisAnalysis(kernel, optimistic=True)
    # Threads follow the axis that is all but surely contiguous, even where that is never proven.
    likely = {op.pointer: _vector(op, facts, chip)[0] for op in accesses if _contiguity(op, facts) > 1}
    if facts.assumed:
        _prove_signs(module, facts, accesses, chip)
        facts = AxisAnalysis(kernel)
    if [op for op in accesses if isinstance(op, ir.LoadOp) and shrink(op, facts)]:
        accesses, facts = _tile_accesses(kernel), AxisAnalysis(kernel)
    for op in accesses:
        axis, length = _vector(op, facts, chip)
        if (contiguity := facts[op.pointer].axes[axis].contiguity) > 1:
            ir.set_attribute(op, CONTIGUITY, contiguity)
            limit = chip.atomic_length(op) if isinstance(op, ir.Atomic) else length
            ir.set_attribute(op, VECTOR, [axis, min(length, limit)])
        elif op.pointer in likely:
            ir.set_attribute(op, VECTOR, [likely[op.pointer], 1])
        if isinstance(op, (ir.LoadOp, ir.StoreOp)):
            _explain(op, facts, partition_of(op))
    for binary in ir.find(kernel, ir.Binary):
        if isinstance(binary, (ir.CmpIOp, ir.Quotient, ir.ShRSIOp, ir.ShRUIOp)):
            _mark_repeats(binary, facts)
        if isinstance(binary, ir.CmpIOp) and (predicate := binary.predicate) in MIRRORED:
            sides = zip(binary.operands, (predicate, MIRRORED[predicate]), strict=True)
            if runs := [seen for operand, seen in sides if _is_aligned_run(operand, facts)]:
                ir.set_attribute(binary, ALIGNED_RUNS, " ".join(runs))
    for hint in ir.find(kernel, ir.HintOp):
        ir.replace(hint, hint.source)


def _tile_accesses(kernel: ir.FuncOp) -> list[ir.PointerAccess]:
    return [op for op in ir.find(kernel, ir.PointerAccess) if ir.shape_of(op.pointer)]


def _mark_repeats(op: ir.Binary, facts: AxisAnalysis) -> None:
    """Where it makes equal results from operands that differ, one of each group is enough."""
    constancy = [axis.constancy for axis in facts[op.result].axes]
    if constancy != [min(facts[x].axes[i].constancy for x in op.operands) for i in range(len(constancy))]:
        ir.set_attribute(op, REPEATS, constancy)


def _is_aligned_run(value: ir.Value, facts: AxisAnalysis) -> bool:
    shape = ir.shape_of(value)
    varying = [
        (size, axis) for size, axis in zip(shape, facts[value].axes, strict=False) if axis.constancy < size
    ]
    if len(varying) != 1 or ir.element_of(value) not in ("i32", "i64"):
        return False
    ((size, axis),) = varying
    return size == padded_size(size) and min(axis.contiguity, axis.divisibility) >= size


def element_size(access: ir.PointerAccess) -> int:
    return ir.size_of(ir.pointee_of(ir.element_of(access.pointer)))


def _vector(op: ir.PointerAccess, facts: AxisAnalysis, chip: Chip) -> tuple[int, int]:
    axis, length = facts.contiguous_vector(op.pointer, op.mask)
    return axis, min(length, chip.vector_bytes // element_size(op))


def _contiguity(op: ir.PointerAccess, facts: AxisAnalysis) -> int:
    return max(axis.contiguity for axis in facts[op.pointer].axes)


def _prove_signs(
    module: ir.Module, optimistic: AxisAnalysis, accesses: list[ir.PointerAccess], chip: Chip
) -> None:
    """`(block * 128 + arange) % n` counts up only if the dividend is not negative.

    Marks the divisions where that is proven. A launch checks it where it widens an access, or shortens a
    division that is no shift.
    """
    kernel = ir.kernel_of(module)
    proven = AxisAnalysis(kernel)
    preconditions = Preconditions(module, proven)

    def elements_at_once(op: ir.PointerAccess, facts: AxisAnalysis) -> int:
        return _vector(op, facts, chip)[1] * (
            math.prod(repeats_of(op, facts)) if isinstance(op, ir.LoadOp) else 1
        )

    widened = [
        op
        for op in accesses
        if elements_at_once(op, optimistic) > elements_at_once(op, proven)
        or _contiguity(op, optimistic) > _contiguity(op, proven) == 1
    ]
    roots = [value for op in widened for value in (op.pointer, op.mask) if value is not None]
    divisions = [op for op in ir.find(kernel, ir.Division) if op.is_signed and ir.shape_of(op.result)]
    costly = [op.result for op in divisions if (ir.constant_of(op.rhs) or 1).bit_count() > 1]
    divisions = [op for op in divisions if op.result in optimistic.assumed or op.result in costly]
    roots += costly
    needed = _tiles_behind(kernel, roots) if roots else set()
    for op in divisions:
        is_worth_a_check = op.result in needed and proven[op.lhs].likely_nonnegative
        if (preconditions.ensure if is_worth_a_check else preconditions.prove)(op, op.lhs, 0):
            ir.mark(op, NONNEGATIVE)


def _tiles_behind(kernel: ir.FuncOp, tiles: list[ir.Value]) -> set[ir.Value]:
    """These, and those that they are computed from."""
    sources: dict[ir.Value, list[ir.Value]] = {}
    for op in ir.find(kernel, ir.ControlFlow):
        for source, destination in op.forwarded():
            sources.setdefault(destination, []).append(source)
    pending, seen = list(tiles), set()
    while pending:
        value = pending.pop()
        if value in seen or not ir.shape_of(value):
            continue
        seen.add(value)
        producer = ir.producer_of(value)
        pending += sources.get(value) or (producer.operands if producer is not None else ())
    return seen


def _explain(op: ir.PointerAccess, facts: AxisAnalysis, partition: Partition) -> None:
    pointer, size, chip = op.pointer, element_size(op), partition.chip
    (axis, length), shape = _vector(op, facts, chip), ir.shape_of(pointer)
    along = facts[pointer].axes[axis]
    wanted = min(chip.vector_bytes // size, math.prod(shape) // partition.num_threads, shape[axis])
    if length >= wanted:
        return
    wanted = 1 << wanted.bit_length() - 1
    if along.contiguity < wanted:
        reason = "its addresses are not known to be consecutive; tl.max_contiguous can promise that"
    elif shape[axis] % wanted:
        reason = f"its size {shape[axis]} is not a multiple of {wanted}"
    elif along.divisibility < wanted * size:
        reason = "a pointer, stride or offset is not known to be a multiple of 16 (see tl.multiple_of)"
    elif length < wanted:
        reason = "its mask may change within a vector, since a bound is not known to be a multiple of 16"
    else:
        return
    remark(
        op,
        "narrow store" if op.writes else "narrow load",
        f"it moves {length * size} bytes at a time: {reason}",
    )
