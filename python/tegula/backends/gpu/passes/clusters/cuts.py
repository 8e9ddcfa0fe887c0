"""The ways in which the blocks can share out one operation.

A dot of [256, 64] and [64, 128] can be cut along M, which takes axis 0 of `a` and of the accumulator and all
of `b`, and gives axis 0 of the result. Or it can be cut along N. Any operation can stay whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tegula import ir
from tegula.backends.gpu.passes.async_copies import names_rows
from tegula.backends.gpu.passes.rewriting import is_volatile

Axis: TypeAlias = int | None
"""The one along which a tile is split, or None if it is whole."""

_FULL_ROWS, _FEWEST_ROWS, _FEWEST_COLUMNS = 128, 64, 16
"""Of one block's part of a dot: what fills the strongest tensor cores, and the least that they take."""


class Cut(NamedTuple):
    operands: tuple[Axis, ...]
    """For each that is a tile."""
    results: Axis
    is_across: bool = False
    """Whether it splits the axis of a reduction or a scan, so that the blocks must pass totals on."""

    @property
    def axis(self) -> Axis:
        """Of an access: that of the elements that it touches."""
        return self.results if not self.operands or self.operands[0] is None else self.operands[0]

    @property
    def is_split(self) -> bool:
        return any(axis is not None for axis in (*self.operands, self.results))


def is_plain_load(op: ir.Operation) -> bool:
    """Whether it may be made any number of times."""
    return isinstance(op, ir.GlobalAccess) and not (op.writes or isinstance(op, ir.Atomic) or is_volatile(op))


def happens_once(op: ir.Operation) -> bool:
    """Whether only the first block may run it whole. The others then get its results from there."""
    return not op.is_pure and not is_plain_load(op) and not isinstance(op, (ir.BarrierOp, ir.LaunchOrder))


def cuts_of(op: ir.Operation, blocks: int) -> list[Cut]:
    """From the best. An operation that is not known here has none."""
    operands, results = ([s for s in map(ir.shape_of, values) if s] for values in (op.operands, op.results))

    def divides(cut: Cut) -> bool:
        pairs = *zip(operands, cut.operands, strict=True), *((shape, cut.results) for shape in results)
        return all(axis is None or shape[axis] % blocks == 0 for shape, axis in pairs)

    return list(filter(divides, _cuts(op, operands, results, blocks))) if operands or results else []


def _cuts(
    op: ir.Operation, operands: list[tuple[int, ...]], results: list[tuple[int, ...]], blocks: int
) -> Iterator[Cut]:
    shape = (results or operands)[0]
    axes, count = range(len(shape)), len(operands)
    if isinstance(op, (ir.DotOp, ir.DotScaledOp)):
        yield from _dot_cuts(op, shape, blocks)
    elif isinstance(op, ir.ReduceOp):
        others = (axis for axis in range(len(operands[0])) if axis != op.axis)
        yield from (Cut((axis,) * count, left) for left, axis in enumerate(others))
        yield Cut((op.axis,) * count, None, is_across=True)
    elif isinstance(op, (ir.ScanOp, ir.Sorting, ir.ConcatOp, ir.GatherOp)):
        alike = (axis for axis in axes if all(each[axis] == shape[axis] for each in operands))
        yield from (Cut((axis,) * count, axis) for axis in alike if axis != op.axis)
        if isinstance(op, ir.ScanOp):
            yield Cut((op.axis,) * count, op.axis, is_across=True)
    elif isinstance(op, ir.ShapeOp) and operands and results:
        yield from (Cut((old,), new) for new, old in _source_axes(op, operands[0], shape))
    elif isinstance(op, ir.ViewAccess) and names_rows(op):
        yield from (Cut((0,) * count, 0), Cut((1,) * (count - 1) + (None,), 1))
    elif isinstance(
        op, (ir.Elementwise, ir.PointerAccess, ir.ArangeOp, ir.SplatOp, ir.ViewLoadOp, ir.ViewStoreOp)
    ):
        yield from (Cut((axis,) * count, axis) for axis in axes)


def _dot_cuts(dot: ir.DotLike, shape: tuple[int, ...], blocks: int) -> Iterator[Cut]:
    m, n, count = len(shape) - 2, len(shape) - 1, len(dot.operands)
    yield from (Cut((batch,) * count, batch) for batch in range(m))
    # The scales come last, and both have K last.
    by_rows, by_columns = Cut((m, None, m, m, None)[:count], m), Cut((None, n, n, None, m)[:count], n)
    rows, columns = shape[m] // blocks, shape[n] // blocks
    # Where tensor cores do not decide it, square parts load the least.
    fewest_rows = _FULL_ROWS if isinstance(dot, ir.DotScaledOp) else _FEWEST_ROWS
    prefers_rows = rows >= _FULL_ROWS or rows >= max(columns, fewest_rows) or columns < _FEWEST_COLUMNS
    yield from (by_rows, by_columns) if prefers_rows else (by_columns, by_rows)


def _source_axes(op: ir.ShapeOp, old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[int, Axis]]:
    for axis, size in enumerate(new):
        if isinstance(op, ir.BroadcastOp):
            yield axis, axis if old[axis] == size else None
        elif isinstance(op, ir.PermuteOp):
            yield axis, op.order[axis]
        elif isinstance(op, ir.SliceOp):
            if (old[axis], op.steps[axis]) == (size, 1):
                yield axis, axis
        elif isinstance(op, (ir.ReshapeOp, ir.ExpandDimsOp)):
            # Two axes with as many elements outside them are cut at the same places in row-major order.
            yield from (
                (axis, each) for each in range(len(old)) if math.prod(old[:each]) == math.prod(new[:axis])
            )
