"""The layouts that every GPU asks for: coalesced accesses, scans, and dots without tensor cores."""

from __future__ import annotations

from tegula.backends.gpu.configuration import Partition
from tegula.backends.gpu.layouts.algebra import bits_of, log2, union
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


def for_scan(layout: RegisterLayout, axis: int, inner: int, line: int) -> RegisterLayout:
    """A coalesced layout, with as few threads along `axis` as it can have, and those far apart.

    Down 64 rows, 8 threads then hold rows 0 to 7, 8 to 15 and so on, and pass on one total each. The lanes
    that read one `line` of elements together, which runs along `inner`, stay as they are.
    """
    where = layout.positions
    if where.padded_axes or layout.copy_mask:
        return layout
    vector = layout.vector_length(inner, where.count)
    kept = layout.lanes[: log2(max(1, line // vector))]
    fixed = union(kept) | where.step(inner, vector - 1) | union(layout.threads) & ~where.masks[axis]
    others = bits_of(where.count - 1 & ~fixed & ~where.masks[axis])
    along = bits_of(where.masks[axis] & ~fixed)
    needed = sum(not basis & fixed for basis in layout.threads)
    spare = iter(others + along[len(along) - max(0, needed - len(others)) :])
    threads = tuple(basis if basis & fixed else next(spare) for basis in layout.threads)
    return RegisterLayout(layout.shape, threads, layout.lane_bits)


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
