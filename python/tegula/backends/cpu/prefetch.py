"""Spreads prefetches of coming tiles evenly over the work on the present ones."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tegula import ir
from tegula.backends.cpu.code import Code, Int
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.scratch import packed_strides

LINE_BYTES = 64
_LARGEST_TILE_BYTES = 256 << 10  # More than this would push the present tiles out of the L2 cache.
_SECOND_LEVEL = 2


class Region(NamedTuple):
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


def prefetch_lines(code: Code, row_start: Int, first: Int, count: int) -> None:
    for line in range(count):
        code.prefetch(
            code.pointer(code.add(row_start, code.mul(code.add(first, line), LINE_BYTES))), _SECOND_LEVEL
        )


class Prefetcher:
    """For one block of the kernel. Its dots do the prefetching if it has any, else its nests."""

    def __init__(
        self, code: Code, block: ir.Block | None = None, regions: dict[ir.Operation, Region] | None = None
    ):
        self._code = code
        self.regions = regions or {}
        ops = ir.operations_of(block) if block is not None else []
        self._dots = [op for op in ops if op.name == "tile.dot"]
        self._nests = [op for op in ops if op.name in ("tile.reduce", "tile.store")]

    def _small_regions(self) -> list[tuple[ir.Operation, Region]]:
        return [(op, r) for op, r in self.regions.items() if r.rows * r.row_bytes <= _LARGEST_TILE_BYTES]

    def in_nest(self, anchor: ir.Operation, index: Index) -> None:
        """At one vector of a nest. The nests of one shape each fetch their part of every row."""
        code, shape = self._code, ir.shape_of(anchor.operands[0])
        if self._dots or anchor not in self._nests:
            return
        sharers = [op for op in self._nests if ir.shape_of(op.operands[0]) == shape]
        for _, region in self._small_regions():
            if region.shape != shape or index.axis is None:
                continue
            coordinates = index.coordinates
            if region.inner != index.axis:
                # The nest runs across the region's rows: fetch the element with the same number along them.
                number = functools.reduce(
                    code.add, map(code.mul, coordinates, packed_strides(shape, 1, index.axis))
                )
                strides = packed_strides(shape, 1, region.inner)
                coordinates = tuple(
                    code.rem(code.div(number, s), n) for s, n in zip(strides, shape, strict=True)
                )
            along = code.add(coordinates[region.inner], sharers.index(anchor) * shape[region.inner])
            address = code.add(region.first, code.div(code.mul(along, region.element_bytes), len(sharers)))
            for axis, coordinate in enumerate(coordinates):
                if axis != region.inner:
                    address = code.add(address, code.mul(coordinate, region.strides[axis]))
            prefetch_lines(code, address, 0, 1)

    def in_dot(self, dot: ir.Operation, step: Int, steps: int, skipped: ir.Operation | None) -> None:
        """Before one of a dot's `steps` calls of the microkernel."""
        if dot not in self._dots:
            return
        for load, region in self._small_regions()[self._dots.index(dot) :: len(self._dots)]:
            if skipped is None or load != skipped:
                self.part(region, step, steps)

    def part(self, region: Region, step: Int, steps: int) -> None:
        code = self._code
        per_row = -(-region.row_bytes // LINE_BYTES) + 1  # A row need not start on a line.
        lines = per_row * region.rows
        share = -(-lines // steps)

        def fetch(line: Int, _: object) -> None:
            row, address = code.div(line, per_row), region.first
            outer = [axis for axis, size in enumerate(region.shape) if axis != region.inner and size > 1]
            for axis in reversed(outer):
                coordinate = row if axis == outer[0] else code.rem(row, region.shape[axis])
                address = code.add(address, code.mul(coordinate, region.strides[axis]))
                row = code.div(row, region.shape[axis])
            prefetch_lines(code, address, code.rem(line, per_row), 1)

        start = code.mul(step, share)
        code.repeat(start, code.min(code.add(start, share), lines), 1, fetch)
