"""What is known about the lanes of one vector of a tile.

Index arithmetic stays symbolic as long as it can. `ptr + row * stride + arange(0, N)` becomes a
scalar base with a step of one element, which is a plain vector load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import CpuBuilder, Int

_LARGEST_OFFSET = 1 << 20


class Index(NamedTuple):
    """Where in a tile a vector lies: `valid` elements along `axis`, from `coordinates`."""

    coordinates: tuple[Int, ...] = ()
    axis: int | None = None
    """None for a single element."""
    width: int = 0
    """Lanes in the vector. Those past `valid` hold garbage, and must touch no memory."""
    valid: int = 0
    inside: ir.Value | None = None
    """A mask of the valid lanes, if only the running kernel knows them."""

    def moved(self, axis: int, coordinate: Int) -> Index:
        return self._replace(
            coordinates=(*self.coordinates[:axis], coordinate, *self.coordinates[axis + 1 :])
        )


Path = tuple[ir.ShapeOp, ...]
"""The operations that rename axes on the way from a nest to one of its tiles."""


def in_source(index: Index, op: ir.ShapeOp) -> Index:
    """The same elements in the source of an operation that only renames axes."""
    axes, coordinates = source_axes(op), [0] * len(ir.shape_of(op.source))
    assert axes is not None
    for coordinate, axis in zip(index.coordinates, axes, strict=True):
        if axis is not None:
            coordinates[axis] = coordinate
    if index.axis is None or axes[index.axis] is None:
        return Index(tuple(coordinates))
    return index._replace(coordinates=tuple(coordinates), axis=axes[index.axis])


@dataclass(frozen=True)
class Uniform:
    """One scalar in every lane."""

    value: ir.Value


@dataclass(frozen=True)
class Linear:
    """`base + lane * stride`."""

    base: ir.Value
    stride: Int
    exact: Callable[[], ir.Value] | None = None
    """The true vector, where an i32 may have wrapped before it was widened. Addresses never do."""


@dataclass(frozen=True)
class Patterned:
    """`base + offsets[lane]`, as `arange // 2` or `arange ^ 1` gives them. `exact` is as for `Linear`."""

    base: ir.Value
    offsets: tuple[int, ...]
    exact: Callable[[], ir.Value] | None = None


@dataclass(frozen=True)
class Scattered:
    """Addresses: `base + offsets[lane] * scale`. Narrow offsets make for cheaper tests and gathers."""

    base: Int
    offsets: ir.Value
    scale: int


@dataclass(frozen=True)
class Varying:
    value: ir.Value


LaneValues: TypeAlias = Uniform | Linear | Patterned | Scattered | Varying


def dense(code: CpuBuilder, lanes: LaneValues, width: int) -> ir.Value:
    """The lanes as a vector, or as a scalar for a width of 0."""
    if isinstance(lanes, Varying):
        return lanes.value
    if isinstance(lanes, Uniform):
        return code.splat(lanes.value, width)
    if isinstance(lanes, Scattered):
        moves = code.mul(code.resize(lanes.offsets, "i64"), lanes.scale)
        return code.add(code.splat(code.integer(lanes.base), width), moves)
    if lanes.exact:
        return lanes.exact()
    if isinstance(lanes, Patterned):
        return code.add(code.splat(lanes.base, width), code.numbers(lanes.offsets, ir.element_of(lanes.base)))
    base, moves = lanes.base, steps(code, lanes.stride, ir.element_of(lanes.base), width)
    # Indices that differ by constants share one broadcast.
    while isinstance(op := ir.producer_of(base), (ir.AddIOp, ir.SubIOp)) and isinstance(
        code.known(op.rhs), int
    ):
        base, moves = op.lhs, code.op(type(op), moves, code.splat(op.rhs, width))
    return code.add(code.splat(base, width), moves)


def steps(code: CpuBuilder, stride: Int, element: str, width: int) -> ir.Value:
    if isinstance(stride, int):
        return code.numbers([lane * stride for lane in range(width)], element)
    return code.mul(code.numbers(range(width), element), code.splat(stride, width))


def _parts(lanes: LaneValues) -> tuple[ir.Value, Int] | None:
    if isinstance(lanes, Uniform):
        return lanes.value, 0
    return (lanes.base, lanes.stride) if isinstance(lanes, Linear) else None


def _wrapped(stride: Int, element: str) -> Int:
    half = 1 << (ir.bit_width(element) - 1)
    return (stride + half) % (2 * half) - half if isinstance(stride, int) else stride


def symbolic(
    code: CpuBuilder, op: ir.Operation, inputs: list[LaneValues], exact: Callable[[], ir.Value]
) -> LaneValues | None:
    """The result of index arithmetic on lanes that are not all uniform, if it needs no vector."""
    left, right = inputs[0], inputs[-1]
    if width := next((len(lanes.offsets) for lanes in inputs if isinstance(lanes, Patterned)), 0):
        return _of_patterns(code, op, [as_pattern(lanes, width) for lanes in inputs], exact)
    if isinstance(op, ir.AddPtrOp):
        return _move(code, left, right, ir.size_of(ir.pointee_of(ir.element_of(op.result))), exact)
    if isinstance(op, (ir.HintOp, ir.AddressCast)):
        return left
    element = ir.element_of(op.result)
    parts = [part for lanes in inputs if (part := _parts(lanes))]
    if len(parts) < len(inputs) or element not in ("i32", "i64"):
        return None
    inexact = exact if any(isinstance(lanes, Linear) and lanes.exact for lanes in inputs) else None
    (a, a_stride), (b, b_stride) = parts[0], parts[-1]
    if isinstance(op, ir.AddIOp):
        base, stride = code.add(a, b), code.add(a_stride, b_stride)
    elif isinstance(op, ir.SubIOp):
        base, stride = code.sub(a, b), code.sub(a_stride, b_stride)
    elif isinstance(op, ir.MulIOp) and isinstance(right, Uniform):
        base, stride = code.mul(a, b), code.mul(a_stride, code.known(b))
    elif isinstance(op, ir.MulIOp) and isinstance(left, Uniform):
        base, stride = code.mul(a, b), code.mul(b_stride, code.known(a))
    elif isinstance(op, (ir.ExtSIOp, ir.TruncIOp)):
        base, stride, inexact = code.resize(a, element), code.resize(a_stride, element), exact
    else:
        return None
    return Linear(base, _wrapped(stride, element), inexact)


def _move(
    code: CpuBuilder, pointer: LaneValues, offset: LaneValues, size: int, exact: Callable[[], ir.Value]
) -> LaneValues | None:
    def in_bytes(elements: Int) -> Int:
        return code.mul(code.resize(elements, "i64"), size)

    start, move = _parts(pointer), _parts(offset)
    if start and move:
        return Linear(code.add(start[0], in_bytes(move[0])), code.add(start[1], in_bytes(move[1])), exact)
    if isinstance(pointer, Uniform) and isinstance(offset, Varying):
        return Scattered(pointer.value, offset.value, size)
    if isinstance(pointer, Scattered) and isinstance(offset, Uniform):
        return Scattered(code.add(pointer.base, in_bytes(offset.value)), pointer.offsets, pointer.scale)
    return None


def as_pattern(lanes: LaneValues, width: int) -> Patterned | None:
    if isinstance(lanes, Uniform):
        return Patterned(lanes.value, (0,) * width)
    if isinstance(lanes, Linear) and isinstance(lanes.stride, int):
        return Patterned(lanes.base, tuple(lane * lanes.stride for lane in range(width)), lanes.exact)
    return lanes if isinstance(lanes, Patterned) else None


def simplest(
    code: CpuBuilder, base: ir.Value, offsets: Sequence[int], exact: Callable[[], ir.Value] | None = None
) -> LaneValues:
    """Its base is the first lane, which therefore wraps only where that lane does."""
    base, offsets = code.add(base, offsets[0]), [offset - offsets[0] for offset in offsets]
    stride = offsets[1]
    if any(offset != lane * stride for lane, offset in enumerate(offsets)):
        return Patterned(base, tuple(offsets), exact)
    return Linear(base, stride, exact) if stride or exact else Uniform(base)


def _of_patterns(
    code: CpuBuilder, op: ir.Operation, inputs: list[Patterned | None], exact: Callable[[], ir.Value]
) -> LaneValues | None:
    a, b = inputs[0], inputs[-1]
    if a is None or b is None:
        return None
    if isinstance(op, (ir.HintOp, ir.AddressCast)):
        return a
    inexact, pairs = exact if a.exact or b.exact else None, zip(a.offsets, b.offsets, strict=True)
    if isinstance(op, ir.AddPtrOp):
        size = ir.size_of(ir.pointee_of(ir.element_of(op.result)))
        base = code.add(a.base, code.mul(code.resize(b.base, "i64"), size))
        return simplest(code, base, [x + y * size for x, y in pairs], exact)
    if isinstance(op, ir.ExtSIOp):
        return Patterned(code.resize(a.base, "i64"), a.offsets, exact)
    if isinstance(op, ir.AddIOp):
        base, offsets = code.add(a.base, b.base), [x + y for x, y in pairs]
    elif isinstance(op, ir.SubIOp):
        base, offsets = code.sub(a.base, b.base), [x - y for x, y in pairs]
    elif isinstance(op, ir.MulIOp) and not any(b.offsets) and isinstance(factor := code.known(b.base), int):
        base, offsets = (
            code.integer(code.mul(a.base, factor), ir.element_of(a.base)),
            [x * factor for x in a.offsets],
        )
    else:
        return None
    return simplest(code, base, offsets, inexact) if max(map(abs, offsets)) <= _LARGEST_OFFSET else None
