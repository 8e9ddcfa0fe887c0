"""Shape operations as maps between the bits of positions, which make them free of data movement."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tegula import ir
from tegula.backends.nvidia.layouts.linear import Layout, Shape, bits_of, cover, log2, positions, span

NAMES = frozenset(
    f"tile.{name}" for name in ("broadcast", "expand_dims", "reshape", "permute", "slice", "concat")
)


@dataclass(frozen=True)
class Rearrangement:
    source: Shape
    result: Shape
    sources: dict[int, int]
    """The source's bit for each bit of the result that has one."""
    origin: int = 0
    """The source position of the result's first element."""

    def source_positions(self, result: Layout) -> dict[int, int]:
        """The source's register for each register of the result."""
        bits = bits_of(result.register_mask)
        every = dict(zip(span(bits), span(self.sources.get(bit, 0) for bit in bits), strict=True))
        return {register: self.origin | every[register] for register in result.registers}

    def source_layout(self, result: Layout) -> Layout:
        """The layout in which each thread holds what its part of the result needs."""
        return result.mapped(self.source, lambda basis: self.sources.get(basis, 0))

    def result_layout(self, source: Layout) -> Layout:
        results = {to: bit for bit, to in self.sources.items()}
        return source.mapped(self.result, lambda basis: results.get(basis, 0))


def _by_axis(source: Shape, result: Shape, axes: list[int | None]) -> Rearrangement:
    """Each axis of the result follows this axis of the source, as far as that reaches."""
    old, new = positions(source), positions(result)
    pairs = (
        zip(new.bits(i), old.bits(axis), strict=False) for i, axis in enumerate(axes) if axis is not None
    )
    return Rearrangement(source, result, {bit: to for pair in pairs for bit, to in pair})


def _factors(shape: Shape) -> list[int]:
    """The shape as runs of axes that the cover leaves in order: each starts at a padded axis."""
    runs = [1]
    for size in shape:
        if size != cover(size) and runs[-1] > 1:
            runs.append(1)
        runs[-1] *= size
    return runs


def rearrangement_of(op: ir.Operation) -> Rearrangement | None:
    """None where the operation does not map bits to bits, and so goes through memory."""
    source, result = ir.shape_of(op.operands[0]), ir.shape_of(op.result)
    same: list[int | None] = list(range(len(source)))
    if op.name == "tile.broadcast":
        return _by_axis(source, result, same)
    if op.name == "tile.permute":
        return _by_axis(source, result, list(ir.attribute_of(op, "order")))
    if op.name in ("tile.reshape", "tile.expand_dims"):
        if _factors(source) != _factors(result):
            return None
        return Rearrangement(source, result, {bit: bit for bit in bits_of(positions(source).count - 1)})
    if op.name == "tile.concat":
        size = source[ir.attribute_of(op, "axis")]
        halves = size == cover(size) and math.prod(result) == 2 * math.prod(source)
        return _by_axis(source, result, same) if halves else None

    old, new = positions(source), positions(result)
    sources: dict[int, int] = {}
    starts = ir.attribute_of(op, "starts")
    for axis, (start, step) in enumerate(zip(starts, ir.attribute_of(op, "steps"), strict=True)):
        if result[axis] > 1:
            if step < 0 or step != cover(step) or start & (new.covers[axis] - 1) * step:
                return None
            sources |= dict(zip(new.bits(axis), old.bits(axis)[log2(step) :], strict=False))
    return Rearrangement(source, result, sources, old.of(starts))


def reduction(shape: Shape, axis: int) -> Rearrangement:
    """From a tile to what is left of it without an axis."""
    kept: list[int | None] = [i for i in range(len(shape)) if i != axis]
    return _by_axis(shape, shape[:axis] + shape[axis + 1 :], kept)
