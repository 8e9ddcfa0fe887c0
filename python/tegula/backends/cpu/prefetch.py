"""Spreads prefetches of coming tiles evenly over the work on the present ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from typing import NamedTuple

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.scratch import packed_strides

LINE_BYTES = 64
_SECOND_LEVEL = 2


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


def prefetch_lines(code: CpuBuilder, row_start: Int, first: Int, count: int) -> None:
    for line in range(count):
        code.prefetch(
            code.pointer(code.add(row_start, code.mul(code.add(first, line), LINE_BYTES))), _SECOND_LEVEL
        )


class Prefetcher:
    """For one block of the kernel. Its dots do the prefetching if it has any, else its nests."""

    def __init__(
        self,
        code: CpuBuilder,
        block: ir.Block | None = None,
        footprints: dict[ir.PlainAccess, Footprint] | None = None,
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

    def _small_footprints(self) -> list[tuple[ir.PlainAccess, Footprint]]:
        """Larger ones would push the present tiles out of the second-level cache."""
        most = max(self._code.machine.caches.second // 4, 256 << 10)
        return [(op, r) for op, r in self.footprints.items() if r.rows * r.row_bytes <= most]

    def in_nest(self, anchor: ir.ReduceOp | ir.StoreOp, index: Index) -> None:
        """At one vector of a nest. The nests of one shape each fetch their part of every row."""
        if self._dots or anchor not in self._nests:
            return
        code, shape = self._code, self._nests[anchor]
        sharers = [op for op, each in self._nests.items() if each == shape]
        for _, footprint in self._small_footprints():
            if sorted(footprint.shape) != sorted(shape) or index.axis is None:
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
            prefetch_lines(code, address, 0, 1)

    def in_rows(self, anchor: ir.ReduceOp, vectors: list[Index], across: int) -> None:
        """At a vector of each of several neighbours along `across`. They take turns at fetching a line."""
        code, shape, first = self._code, self._nests.get(anchor), vectors[0]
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

    def in_dot(self, dot: ir.DotOp, step: Int, steps: int, skipped: ir.LoadOp | None) -> None:
        """Before one of a dot's `steps` calls of the microkernel."""
        if dot not in self._dots:
            return
        for load, footprint in self._small_footprints()[self._dots.index(dot) :: len(self._dots)]:
            if skipped is None or load != skipped:
                self.part(footprint, step, steps)

    def part(self, footprint: Footprint, step: Int, steps: int) -> None:
        code = self._code
        per_row = -(-footprint.row_bytes // LINE_BYTES) + 1  # A row need not start on a line.
        lines = per_row * footprint.rows
        share = -(-lines // steps)

        def fetch(line: Int, _: object) -> None:
            row, address = code.div(line, per_row), footprint.first
            outer = [
                axis for axis, size in enumerate(footprint.shape) if axis != footprint.inner and size > 1
            ]
            for axis in reversed(outer):
                coordinate = row if axis == outer[0] else code.rem(row, footprint.shape[axis])
                address = code.add(address, code.mul(coordinate, footprint.strides[axis]))
                row = code.div(row, footprint.shape[axis])
            prefetch_lines(code, address, code.rem(line, per_row), 1)

        start = code.mul(step, share)
        code.repeat(start, code.min(code.add(start, share), lines), 1, fetch)
