"""Which elements each access of one launch touches, and proofs that accesses do not meet.

Each proof may fail where the claim is true, and never holds where it is false.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.gradients.indices import FAR, Indices
from tegula.gradients.surveys import OUTSIDE, Access, Survey

_MOST_ROWS = 1 << 21
"""A proof sorts no more, which takes a tenth of a second."""


class Cells(NamedTuple):
    """For each instance in which an access happens, a block of elements."""

    starts: np.ndarray
    axes: Sequence[tuple[int, np.ndarray]]
    """The stride of each and its counts, from the smallest stride."""
    instances: Mapping[int, np.ndarray]
    """Where each block belongs: by the node of each loop around it, and by `OUTSIDE` for its program."""
    is_exact: bool
    """Whether it touches them all."""
    repeats: bool
    """Whether one block stands for several iterations."""

    @property
    def lengths(self) -> np.ndarray:
        """From each block's first element to just past its last."""
        return sum((stride * (counts - 1) for stride, counts in self.axes), np.ones_like(self.starts))

    @property
    def size(self) -> int:
        return int(math.prod((counts for _, counts in self.axes), start=np.ones_like(self.starts)).sum())

    @property
    def has_distinct_lanes(self) -> bool:
        span = 0
        for stride, counts in self.axes:
            if stride <= span:
                return False
            span += stride * (int(counts.max()) - 1)
        return True

    def lie_in_shares(self, share: int) -> bool:
        """Whether program `p` touches only elements from `p * share` up to the next program's."""
        places = self.starts - self.instances[OUTSIDE] * share
        return bool(np.all((places >= 0) & (places + self.lengths <= share)))


def cells_of(access: Access, survey: Survey, indices: Indices) -> Cells | None:
    """In elements from its argument. None if they depend on data."""
    level, shape = indices.levels[access.loop], survey.nodes[access.pointer].shape
    if (pointer := indices.value_in(access.loop, access.pointer)) is None or not indices.tells_programs_apart:
        return None
    box = level.box
    for node, outcome in access.conditions:
        condition = indices.value_in(access.loop, node)
        box = box.meet(condition if outcome else condition.negated())
    ranges, happens = {}, np.broadcast_to(box.holds, level.size)
    for axis in {*range(len(shape)), *pointer.steps}:
        low, high = box.limits.get(axis, (-FAR, FAR))
        ranges[axis] = (low, high) if axis < 0 else (np.maximum(low, 0), np.minimum(high, shape[axis]))
        happens = happens & (ranges[axis][0] < ranges[axis][1])

    def kept(numbers: Any) -> np.ndarray:
        return np.broadcast_to(numbers, level.size)[happens]

    starts, axes = kept(pointer.base), []
    for axis, (low, high) in ranges.items():
        low, high, steps = kept(low), kept(high), kept(pointer.steps.get(axis, 0))
        if np.any(low == -FAR) or np.any(high == FAR) or np.any(steps != steps[:1]):
            return None
        starts = starts + np.minimum(steps * low, steps * (high - 1))
        if np.any(high - low > 1):
            axes.append((abs(int(steps[0])), high - low))
    instances = {**level.within, access.loop: np.arange(level.size)}
    is_exact = box.is_exact and all(axis >= 0 for axis in pointer.steps)
    owners = {loop: each[happens] for loop, each in instances.items()}
    return Cells(starts, sorted(axes, key=lambda axis: axis[0]), owners, is_exact, not level.box.is_exact)


class Footprint(NamedTuple):
    """Cells in an array."""

    cells: Cells | None
    address: int
    itemsize: int


def _rows(cells: Cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, the length and the block of each run of neighbours."""
    starts, lengths, blocks = cells.starts, np.ones_like(cells.starts), np.arange(cells.starts.size)
    for stride, counts in cells.axes:
        if stride == 1:
            lengths = lengths + counts[blocks] - 1
        elif stride:
            repeats = counts[blocks]
            picks = np.repeat(np.arange(blocks.size), repeats)
            steps = np.arange(picks.size) - (np.cumsum(repeats) - repeats)[picks]
            starts, lengths, blocks = starts[picks] + steps * stride, lengths[picks], blocks[picks]
    return starts, lengths, blocks


def _count_rows(cells: Cells) -> int:
    return cells._replace(axes=[axis for axis in cells.axes if axis[0] > 1]).size


def are_apart(footprints: Sequence[Footprint], owners: Sequence[Any]) -> bool:
    """Whether no byte belongs to two owners. Each footprint has one owner, or one for each of its blocks."""
    known = [each.cells for each in footprints if each.cells is not None]
    if len(known) < len(footprints):
        return False
    if not sum(cells.starts.size for cells in known):
        return True
    whole_blocks = [(cells.starts, cells.lengths, np.arange(cells.starts.size)) for cells in known]
    starts, ends, owned = _sorted_ranges(footprints, owners, whole_blocks)
    if _keeps_to_owners(starts, ends, owned):
        return True
    is_refuted = np.any((starts[1:] == starts[:-1]) & (owned[1:] != owned[:-1]))
    if is_refuted or sum(map(_count_rows, known)) > _MOST_ROWS:
        return False
    return _keeps_to_owners(*_sorted_ranges(footprints, owners, list(map(_rows, known))))


def _sorted_ranges(
    footprints: Sequence[Footprint], owners: Sequence[Any], pieces: Sequence[tuple[np.ndarray, ...]]
) -> list[np.ndarray]:
    parts = []
    for (_, address, size), owner, (starts, lengths, blocks) in zip(footprints, owners, pieces, strict=True):
        owned = owner[blocks] if np.ndim(owner) else np.full(blocks.size, owner)
        parts.append((address + starts * size, address + (starts + lengths) * size, owned))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return [column[order] for column in columns]


def _keeps_to_owners(starts: np.ndarray, ends: np.ndarray, owners: np.ndarray) -> bool:
    overlaps_earlier = starts[1:] < np.maximum.accumulate(ends)[:-1]
    return not np.any(overlaps_earlier & (owners[1:] != owners[:-1]))


def are_disjoint(some: Sequence[Footprint], others: Sequence[Footprint]) -> bool:
    return not some or not others or are_apart([*some, *others], [0] * len(some) + [1] * len(others))


def are_apart_by(loop: int, footprints: Sequence[Footprint]) -> bool:
    """Whether no two iterations of a loop share a byte, or for `OUTSIDE` no two programs."""
    known = [each.cells for each in footprints if each.cells is not None]
    if len(known) < len(footprints) or (loop != OUTSIDE and any(cells.repeats for cells in known)):
        return False
    return are_apart(footprints, [cells.instances[loop] for cells in known])


def touch_once(footprints: Sequence[Footprint]) -> bool:
    """Whether no two lanes share a byte, in the whole launch."""
    owners, blocks = [], 0
    for cells, _, _ in footprints:
        if cells is None or cells.repeats or not cells.has_distinct_lanes:
            return False
        owners.append(np.arange(blocks, blocks := blocks + cells.starts.size))
    return are_apart(footprints, owners)
