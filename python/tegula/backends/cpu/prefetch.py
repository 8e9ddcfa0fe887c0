"""Spreads prefetches of coming tiles evenly over the work on the present ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.scratch import packed_strides

LINE_BYTES = 64
_PAGE_BYTES = 4096
SECOND_LEVEL = 2
_MOST_UNROLLED = 10


def _share(code: CpuBuilder, rows: int, length: int, step: Int, steps: int) -> tuple[Int, Int, int, int]:
    """Whole rows, or a piece of one: the first row, the offset in it, the number of rows, and the bytes."""
    if (pieces := steps // rows) > 1:
        length, row = -(-length // pieces), code.min(code.div(step, pieces), rows - 1)
        return row, code.mul(code.rem(step, pieces), length), 1, length
    count = -(-rows // steps)
    return code.min(code.div(code.mul(step, rows), steps), rows - count), 0, count, length


class Rows(NamedTuple):
    """Bytes to fetch."""

    first: Int
    stride: Int
    rows: int
    length: int

    @property
    def lines(self) -> int:
        return self.rows * -(-self.length // LINE_BYTES)

    def part(self, code: CpuBuilder, step: Int, steps: int) -> Rows:
        """One of `steps` nearly equal parts."""
        if self.rows == 1:
            length = -(-self.length // steps)
            return Rows(code.add(self.first, code.mul(step, length)), 0, 1, length)
        row, offset, count, length = _share(code, self.rows, self.length, step, steps)
        first = code.add(code.add(self.first, offset), code.mul(row, self.stride))
        return Rows(first, self.stride, count, length)

    def fetch(self, code: CpuBuilder) -> None:
        def each(stop: int, step: int, body: Callable[[Int], None]) -> None:
            if self.lines > _MOST_UNROLLED:
                code.repeat(0, stop, step, lambda at, _: body(at))
                return
            for at in range(0, stop, step):
                body(at)

        def fetch_row(row: Int) -> None:
            start = code.pointer(code.add(self.first, code.mul(row, self.stride)))
            each(self.length, LINE_BYTES, lambda at: code.prefetch(code.pointer(at, start), SECOND_LEVEL))

        each(self.rows, 1, fetch_row)


class Footprint(NamedTuple):
    """A strided tile in memory. Strides are in bytes."""

    first: Int
    shape: tuple[int, ...]
    strides: list[Int]
    inner: int
    element_bytes: int

    @property
    def row_bytes(self) -> int:
        return self.shape[self.inner] * self.element_bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.shape[self.inner]

    @property
    def run_bytes(self) -> int:
        """How many are known to follow each other with no gap."""
        run = self.row_bytes
        for size, stride in zip(
            self.shape[: self.inner][::-1], self.strides[: self.inner][::-1], strict=True
        ):
            run *= size if isinstance(stride, int) and stride == run else 1
        return run

    def part(self, code: CpuBuilder, step: Int, steps: int) -> Rows:
        """One of `steps` nearly equal parts."""
        outer = [axis for axis, size in enumerate(self.shape) if axis != self.inner and size > 1]
        # A row need not start on a line.
        row, offset, count, length = _share(code, self.rows, self.row_bytes + LINE_BYTES, step, steps)
        address = code.add(self.first, offset)
        for axis in reversed(outer):
            coordinate = row if axis == outer[0] else code.rem(row, self.shape[axis])
            address = code.add(address, code.mul(coordinate, self.strides[axis]))
            row = code.div(row, self.shape[axis])
        return Rows(address, self.strides[outer[-1]] if outer else 0, count, length)


class Prefetcher:
    """For one block of the kernel. Its dots do the prefetching if it has any, else its nests."""

    def __init__(
        self,
        code: CpuBuilder,
        block: ir.Block | None = None,
        footprints: dict[ir.PointerAccess, Footprint] | None = None,
        riders: Container[ir.Operation] = (),
    ):
        self._code = code
        self.footprints = footprints or {}
        ops = ir.operations_of(block) if block is not None else []
        self._dots = [op for op in ops if isinstance(op, ir.DotOp)]
        self._nests = {
            op: ir.shape_of(op.pointer if isinstance(op, ir.StoreOp) else op.sources[0])
            for op in ops
            if isinstance(op, (ir.ReduceOp, ir.StoreOp)) and op not in riders
        }
        """The shape of each."""

    def _small_footprints(self) -> list[tuple[ir.PointerAccess, Footprint]]:
        """Larger ones would push the present tiles out of the second-level cache."""
        most = max(self._code.machine.caches.second // 4, 256 << 10)
        return [(op, r) for op, r in self.footprints.items() if r.rows * r.row_bytes <= most]

    def at_once(self) -> None:
        """For a block whose only work is atomics, which have no nest to spread it over."""
        if not self._dots and not self._nests:
            for _, footprint in self._small_footprints():
                if footprint.run_bytes < _PAGE_BYTES:
                    footprint.part(self._code, 0, 1).fetch(self._code)

    def in_nest(self, anchor: ir.ReduceOp | ir.StoreOp, index: Index) -> None:
        """At one vector of a nest. The nests of one shape each fetch their part of every row."""
        if self._dots or anchor not in self._nests:
            return
        code, shape = self._code, self._nests[anchor]
        sharers = [op for op, each in self._nests.items() if each == shape]
        for _, footprint in self._small_footprints():
            if sorted(footprint.shape) != sorted(shape) or index.axis is None:
                continue
            # One nest keeps the hardware's prefetcher going, and ours would evict what that has fetched.
            is_stream = (
                len(self._nests) == 1 and footprint.inner == index.axis and footprint.run_bytes >= _PAGE_BYTES
            )
            if is_stream and code.machine.prefetches_fill_first_cache:
                continue
            coordinates = index.coordinates
            if footprint.inner != index.axis or footprint.shape != shape:
                # The nest runs across the tile's rows: fetch the element with the same number along them.
                number = functools.reduce(
                    code.add, map(code.mul, coordinates, packed_strides(shape, 1, index.axis))
                )
                strides = packed_strides(footprint.shape, 1, footprint.inner)
                coordinates = tuple(
                    code.rem(code.div(number, s), n) for s, n in zip(strides, footprint.shape, strict=True)
                )
            along = code.add(
                coordinates[footprint.inner], sharers.index(anchor) * footprint.shape[footprint.inner]
            )
            address = code.add(
                footprint.first, code.div(code.mul(along, footprint.element_bytes), len(sharers))
            )
            for axis, coordinate in enumerate(coordinates):
                if axis != footprint.inner:
                    address = code.add(address, code.mul(coordinate, footprint.strides[axis]))
            code.prefetch(code.pointer(address), SECOND_LEVEL)

    def in_rows(self, anchor: ir.ReduceOp, vectors: list[Index], across: int) -> None:
        """At a vector of each of several neighbours along `across`. They take turns at fetching a line."""
        code, shape, first = self._code, self._nests.get(anchor), vectors[0]
        if code.machine.prefetches_fill_first_cache:  # So many streams keep the hardware's prefetcher busy.
            return
        footprints = [each for _, each in self._small_footprints() if each.shape == shape]
        assert first.axis is not None
        turns = len(vectors)
        for each in footprints:
            stride = each.strides[across]
            is_packed = isinstance(stride, int) and stride == each.row_bytes
            covered = LINE_BYTES if is_packed else min(LINE_BYTES, each.row_bytes)
            turns = math.gcd(turns, max(1, covered // (first.width * each.element_bytes)))
        turn = code.rem(code.div(first.coordinates[first.axis], first.width), turns)
        for index in vectors[::turns]:
            self.in_nest(anchor, index.moved(across, code.add(index.coordinates[across], turn)))

    def in_dot(self, dot: ir.DotOp, step: Int, steps: int, skipped: ir.LoadOp | None) -> list[Rows]:
        """What to fetch during one of a dot's `steps` blocks of rows."""
        if dot not in self._dots:
            return []
        own = self._small_footprints()[self._dots.index(dot) :: len(self._dots)]
        return [each.part(self._code, step, steps) for load, each in own if load != skipped]
