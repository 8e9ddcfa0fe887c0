"""The layouts that every GPU asks for: coalesced accesses, and dots without tensor cores."""

from __future__ import annotations

from tegula.backends.gpu.configuration import Partition
from tegula.backends.gpu.layouts.algebra import log2
from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape, positions


def coalesced(
    shape: Shape,
    partition: Partition,
    axis: int | None = None,
    length: int = 1,
    least: int = 1,
    line: int = 0,
) -> RegisterLayout:
    """Each thread takes `length` neighbours along `axis`, and neighbouring threads take the next ones.

    With 4 neighbours in a row of 64, bits 0 and 1 of the column are registers, and the first lanes take
    bits 2 to 5. A small tile gets shorter vectors, down to `least`, so that more threads have work.
    With `line`, threads turn to the next rows after that many elements, so each has fewer rows to address.
    """
    where, count = positions(shape), partition.thread_bits
    axis = len(shape) - 1 if axis is None else axis
    length = min(length, max(least, where.count >> count))
    first, beyond, later = [], [], []
    for each in sorted(range(len(shape)), key=lambda i: (i != axis, -i)):
        # The bits that reach padding go to registers where they can, so that no thread idles.
        whole = shape[each] & -shape[each]
        split = log2(whole) if whole >= 16 else None
        skipped = log2(length) if each == axis else 0
        first += where.bits(each)[skipped:split]
        if each == axis and line:
            first, beyond = first[: log2(line // length)], first[log2(line // length) :]
        later += where.bits(each)[max(split, skipped) :] if split else []
    return partition.spread(shape, first + beyond + later)


def fma_result(shape: Shape, partition: Partition) -> RegisterLayout:
    """Near-square blocks of up to 4 columns by some rows for each thread, which share most operands."""
    where, count = positions(shape), partition.thread_bits
    spare = max(0, log2(where.count) - count)
    columns, rows = where.bits(-1)[min(2, spare) :], where.bits(-2)
    batch = [bit for axis in range(len(shape) - 2) for bit in where.bits(axis)]
    wide = max(0, len(columns) - max(0, (spare + 1) // 2 - 2))
    order = (
        columns[: min(wide, 3)] + rows[:2] + batch + columns[min(wide, 3) : wide] + rows[2:] + columns[wide:]
    )
    return partition.spread(shape, order)


def row_numbers(shape: Shape, partition: Partition) -> RegisterLayout:
    """A copy takes four. The lanes of a warp start their copies one by one, so warps share them out first."""
    bits, count = positions(shape).bits(0)[2:], log2(partition.num_warps)
    lanes = (*bits[count:], *[0] * partition.chip.lane_bits)[: partition.chip.lane_bits]
    return partition.spread(shape, [*lanes, *bits[:count]])
