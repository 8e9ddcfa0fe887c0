"""The two kinds of linear layout.

Both work on a tile's *padded shape*, which rounds each axis up to a power of two. An element's *position*
is its row-major index there, so each axis owns a range of the position's bits: in a 16x48 tile, bits 0 to
5 are the column and bits 6 to 9 the row. A basis is a position.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tegula.backends.gpu.layouts.algebra import (
    LANE,
    OFFSET,
    POSITION,
    REGISTER,
    WARP,
    LinearMap,
    bits_of,
    image,
    log2,
    span,
    union,
)

Shape = tuple[int, ...]


def padded_size(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Positions:
    """Converts between the coordinates and positions of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.padded_shape = tuple(map(padded_size, shape))
        self.shifts = tuple(sum(map(log2, self.padded_shape[axis + 1 :])) for axis in range(len(shape)))
        self.masks = tuple(
            (size - 1) << shift for size, shift in zip(self.padded_shape, self.shifts, strict=True)
        )
        self.count = union(self.masks) + 1
        self.padded_axes = tuple(axis for axis, size in enumerate(shape) if size != self.padded_shape[axis])

    def of(self, coordinates: Sequence[int]) -> int:
        return sum(c << shift for c, shift in zip(coordinates, self.shifts, strict=True))

    def coordinate(self, position: int, axis: int) -> int:
        return (position & self.masks[axis]) >> self.shifts[axis]

    def coordinates(self, position: int) -> list[int]:
        return [self.coordinate(position, axis) for axis in range(len(self.shape))]

    def step(self, axis: int, distance: int) -> int:
        """The basis that moves along an axis; zero if that leaves the padded shape."""
        return (distance << self.shifts[axis]) & self.masks[axis]

    def bits(self, axis: int) -> list[int]:
        return bits_of(self.masks[axis])

    def is_inside(self, position: int) -> bool:
        return all(self.coordinate(position, axis) < self.shape[axis] for axis in self.padded_axes)


@functools.lru_cache(maxsize=4096)
def positions(shape: Shape) -> Positions:
    return Positions(shape)


@dataclass(frozen=True)
class RegisterLayout:
    """A tile in registers. A thread's element is at `thread's part | register`.

    Each bit of the thread's number moves one bit of the position, or none, in which case threads hold
    copies. The remaining bits name the register. In a tile of 128 elements whose five lane bits have the
    bases 4, 8, 16, 32 and 64, the registers are 0 to 3, and lane 3 holds elements 12 to 15.
    """

    shape: Shape
    threads: tuple[int, ...]
    """A basis for each lane bit, then for each warp bit."""
    lane_bits: int
    absent: int = 0
    """Bits that are always zero, in the partial results of a reduction."""

    @staticmethod
    def of(shape: Shape, to_axes: LinearMap) -> RegisterLayout:
        """From a map to coordinates. A thread that it would take beyond the padded shape holds a copy."""
        where = positions(shape)
        lanes, warps = (
            [
                union(where.step(axis, distance) for axis, distance in to_axes({name: 1 << bit}).items())  # type: ignore[arg-type]
                for bit in range(len(to_axes.inputs.get(name, ())))
            ]
            for name in (LANE, WARP)
        )
        return RegisterLayout(shape, (*lanes, *warps), len(lanes))

    @property
    def lanes(self) -> tuple[int, ...]:
        return self.threads[: self.lane_bits]

    @property
    def warps(self) -> tuple[int, ...]:
        return self.threads[self.lane_bits :]

    @property
    def map(self) -> LinearMap:
        """From register, lane and warp to position."""
        registers = tuple(bits_of(self.register_mask))
        return LinearMap(
            {REGISTER: registers, LANE: self.lanes, WARP: self.warps}, {POSITION: log2(self.positions.count)}
        )

    @functools.cached_property
    def positions(self) -> Positions:
        return positions(self.shape)

    @functools.cached_property
    def thread_mask(self) -> int:
        return union(self.threads)

    @functools.cached_property
    def register_mask(self) -> int:
        return (self.positions.count - 1) & ~self.thread_mask & ~self.absent

    @functools.cached_property
    def registers(self) -> list[int]:
        """Those that hold a real element in some thread."""
        every = span(bits_of(self.register_mask))
        return [r for r in every if self.positions.is_inside(r)] if self.positions.padded_axes else every

    @property
    def copy_mask(self) -> int:
        """The bits of a thread's number that lead to the same elements."""
        return sum(1 << bit for bit, basis in enumerate(self.threads) if not basis)

    def vector_length(self, axis: int, limit: int) -> int:
        """How many neighbours along an axis one thread holds, up to `limit`."""
        length = 1
        while length < limit and self.positions.step(axis, length) & self.register_mask:
            length *= 2
        return length

    def without(self, bits: int) -> RegisterLayout:
        """What is left once the elements that differ only in these bits are combined."""
        return self.gathered(bits, absent=bits)

    def gathered(self, bits: int, absent: int = 0) -> RegisterLayout:
        """With these bits moved from threads to registers."""
        threads = tuple(basis & ~bits for basis in self.threads)
        return RegisterLayout(self.shape, threads, self.lane_bits, self.absent | absent)

    def mapped(self, shape: Shape, move: Callable[[int], int]) -> RegisterLayout:
        return RegisterLayout(shape, tuple(basis and move(basis) for basis in self.threads), self.lane_bits)


@dataclass(frozen=True)
class SharedLayout:
    """A tile in shared memory."""

    shape: Shape
    offsets: tuple[int, ...]
    """The offset, in elements, that each bit of a position contributes."""
    gaps: int = 0
    """The bits of an offset that lead to no element."""

    @staticmethod
    def of(shape: Shape, bases: Sequence[int]) -> SharedLayout:
        """From the position that each bit of an offset leads to."""
        inverse = LinearMap({OFFSET: tuple(bases)}, {POSITION: log2(positions(shape).count)}).invert()
        gaps = sum(1 << bit for bit, basis in enumerate(bases) if not basis)
        return SharedLayout(shape, inverse.bases(POSITION, OFFSET), gaps)

    @property
    def offset_bits(self) -> int:
        return len(self.offsets) + self.gaps.bit_count()

    @property
    def map(self) -> LinearMap:
        """From offset to position."""
        back = LinearMap(
            {POSITION: (*self.offsets, *bits_of(self.gaps))}, {OFFSET: self.offset_bits}
        ).invert()
        bases = tuple(basis % (1 << len(self.offsets)) for basis in back.inputs[OFFSET])
        return LinearMap({OFFSET: bases}, {POSITION: len(self.offsets)})

    @property
    def inner_axis(self) -> int:
        """The axis along which elements are neighbours in memory."""
        where, rank = positions(self.shape), len(self.shape)
        return next((axis for axis in range(rank) if self.offset(where.step(axis, 1)) == 1), rank - 1)

    def offset(self, position: int) -> int:
        return image(self.offsets, position)

    def part(self, shape: Shape) -> SharedLayout:
        """The layout of the corner that has this shape."""
        whole, bits = positions(self.shape), positions(shape).bits
        kept = (bit for axis in reversed(range(len(shape))) for bit in whole.bits(axis)[: len(bits(axis))])
        return SharedLayout(shape, tuple(map(self.offset, kept)))

    def transposed(self) -> SharedLayout:
        *batch, rows, columns = self.shape
        low, both = log2(padded_size(columns)), log2(padded_size(columns) * padded_size(rows))
        return SharedLayout(
            (*batch, columns, rows),
            self.offsets[low:both] + self.offsets[:low] + self.offsets[both:],
            self.gaps,
        )
