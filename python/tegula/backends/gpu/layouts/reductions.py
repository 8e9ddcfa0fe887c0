"""Layouts in which threads share out the rows of a reduction, instead of each combining them all.

Two lanes that hold halves of rows a and b would each take both of the other's, and end with copies.
*Scattered*, they swap one value and end with a row each, which also halves the work of every later step:

    lane 0:  a0 b0     a0 a1     a
    lane 1:  a1 b1     b0 b1     b
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, log2, union
from tegula.backends.gpu.layouts.linear import RegisterLayout

_SHUFFLE_COST = 2
"""Beside 1 for arithmetic or a select, by CUDA's table of throughputs."""
_WORTHWHILE = 0.85
"""Gathering the rows again adds to the latency, so it must save this much. No GPU has timed it."""
_LANE_READS_BITS = 2
"""A thread reads up to four partial results as one vector."""


class Work(NamedTuple):
    """Of combining two elements."""

    words: int
    operations: int

    def across_lanes(self, layout: RegisterLayout, steps: int) -> float:
        return steps * len(layout.registers) * (_SHUFFLE_COST * self.words + self.operations)

    def pays_to_gather(self, rows: RegisterLayout, scattered: float, plain: float) -> bool:
        return scattered + _SHUFFLE_COST * (len(rows.registers) * self.words + 1) < _WORTHWHILE * plain


def lanes_to_scatter(op: ir.ReduceOp, source: RegisterLayout) -> list[int]:
    """The bits of a lane's number that lead along the axis, in the order in which they are combined."""
    bits = bits_of(source.positions.masks[op.axis] & union(source.lanes))
    if len(bits) == source.lane_bits and [ir.element_of(x) for x in op.sources] == ["i32"]:
        return []  # One instruction combines the integers of a whole warp.
    return [source.lanes.index(bit) for bit in bits]


def scattered(rows: RegisterLayout, lanes: Iterable[int]) -> RegisterLayout:
    """Those lane bits, which lead to copies, take the highest register bits instead, as far as they go."""
    padded = union(rows.positions.masks[axis] for axis in rows.positions.padded_axes)
    taken = dict(zip(lanes, reversed(bits_of(rows.register_mask & ~padded)), strict=False))
    threads = tuple(taken.get(bit, basis) for bit, basis in enumerate(rows.threads))
    return RegisterLayout(rows.shape, threads, rows.lane_bits)


def within_warp(rows: RegisterLayout, lanes: list[int], work: Work) -> RegisterLayout:
    """The layout in which to fold some lanes, if the result is wanted with copies, as `rows`."""
    spread = scattered(rows, lanes)
    swaps = len(rows.registers) - len(spread.registers)
    halvings = (rows.register_mask & ~spread.register_mask).bit_count()
    cost: float = swaps * ((_SHUFFLE_COST + 2) * work.words + work.operations)
    cost += work.across_lanes(spread, len(lanes) - halvings)
    return spread if work.pays_to_gather(rows, cost, work.across_lanes(rows, len(lanes))) else rows


def _spare_lanes(rows: RegisterLayout) -> list[int]:
    return [bit for bit, basis in enumerate(rows.lanes) if not basis]


def across_warps(rows: RegisterLayout, warps: int, work: Work) -> RegisterLayout:
    """The layout in which to combine the totals of some warps, if the result is wanted as `rows`."""

    def cost(layout: RegisterLayout) -> float:
        steps = min(len(_spare_lanes(layout)), max(0, log2(warps) - _LANE_READS_BITS))
        read = len(layout.registers) * (warps >> steps)
        return read * (work.words / 2 + work.operations) + work.across_lanes(layout, steps)

    spread = scattered(rows, _spare_lanes(rows))
    return spread if work.pays_to_gather(rows, cost(spread), cost(rows)) else rows


def reading_totals(totals: RegisterLayout, axis: int) -> RegisterLayout:
    """From one that has all of an axis in registers. Lanes with copies share out what one vector leaves."""
    rest = iter(totals.positions.bits(axis)[_LANE_READS_BITS:])
    threads = (*(basis or next(rest, 0) for basis in totals.lanes), *totals.warps)
    return RegisterLayout(totals.shape, threads, totals.lane_bits)
