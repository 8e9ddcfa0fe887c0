"""What passes between the blocks of a program, as `tilegpu.collect` and arithmetic on what that gives."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tegula import ir


def resized(tile: ir.Value, axis: int, size: int) -> ir.Type:
    shape = list(ir.shape_of(tile))
    shape[axis] = size
    return ir.make_type(ir.element_of(tile), shape)


def _slice(builder: ir.Builder, tile: ir.Value, axis: int, start: int, size: int) -> ir.Value:
    axes = range(len(ir.shape_of(tile)))
    starts, steps = [start * (each == axis) for each in axes], [1] * len(axes)
    return builder.op(ir.SliceOp, tile, type=resized(tile, axis, size), starts=starts, steps=steps)


def _combined(
    builder: ir.Builder, op: ir.Combining, left: Sequence[ir.Value], right: Sequence[ir.Value]
) -> list[ir.Value]:
    """The combiner of `op`, element by element."""
    shape, tiles = ir.shape_of(left[0]), dict(zip(op.body.arguments, (*left, *right), strict=True))

    def tile_of(value: ir.Value) -> ir.Value:
        known = tiles.get(value, value)
        if ir.shape_of(known) == shape:
            return known
        return builder.op(ir.SplatOp, known, type=ir.make_type(ir.element_of(known), shape))

    for inner in ir.operations_of(op.body)[:-1]:
        operands = list(map(tile_of, inner.operands))
        types = [ir.make_type(ir.element_of(result), shape if operands else ()) for result in inner.results]
        tiles.update(zip(inner.results, builder.rebuild(inner, operands, types).results, strict=True))
    return list(map(tile_of, op.end.values))


class Exchanges:
    def __init__(self, block: ir.Value, blocks: int) -> None:
        self._block, self._blocks = block, blocks

    def _collect(self, builder: ir.Builder, values: Sequence[ir.Value]) -> list[list[ir.Value]]:
        """By block."""
        results = builder.create(
            ir.CollectOp, values, [value.type for value in values] * self._blocks
        ).results
        return [results[start : start + len(values)] for start in range(0, len(results), len(values))]

    @staticmethod
    def from_first(builder: ir.Builder, value: ir.Value) -> ir.Value:
        return builder.op(ir.CollectOp, value)

    def whole(self, builder: ir.Builder, part: ir.Value, axis: int) -> ir.Value:
        parts = [each for (each,) in self._collect(builder, [part])]
        while len(parts) > 1:
            twice = resized(parts[0], axis, 2 * ir.shape_of(parts[0])[axis])
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.op(ir.ConcatOp, *pair, type=twice, axis=axis) for pair in pairs]
        return parts[0]

    def own_part(self, builder: ir.Builder, tile: ir.Value, axis: int) -> ir.Value:
        """Each bit of the block's number picks a half."""
        for shift in range(1, self._blocks.bit_length()):
            bit = builder.op(ir.AndIOp, self._block, builder.constant(self._blocks >> shift, "i32"))
            half = ir.shape_of(tile)[axis] // 2
            lower, upper = (_slice(builder, tile, axis, start, half) for start in (0, half))
            tile = builder.select(builder.compare("eq", bit, builder.constant(0, "i32")), lower, upper)
        return tile

    def reduce(self, builder: ir.Builder, op: ir.Combining) -> list[ir.Value]:
        """Every block combines the totals in one order, so all have the same bits."""
        return functools.reduce(functools.partial(_combined, builder, op), self._collect(builder, op.results))

    def scan(self, builder: ir.Builder, op: ir.Combining) -> list[ir.Value]:
        """Each block puts the totals of those before it in front of its own prefixes."""
        assert isinstance(op, ir.ScanOp)
        last = 0 if op.reverse else ir.shape_of(op.results[0])[op.axis] - 1
        totals = self._collect(builder, [_slice(builder, result, op.axis, last, 1) for result in op.results])
        order = range(self._blocks)[:: -1 if op.reverse else 1]

        def if_after(block: int, then: list[ir.Value], otherwise: list[ir.Value]) -> list[ir.Value]:
            is_after = builder.compare(
                "slt" if op.reverse else "sgt", self._block, builder.constant(block, "i32")
            )
            return [builder.select(is_after, *pair) for pair in zip(then, otherwise, strict=True)]

        before = totals[order[0]]
        for block in order[1:-1]:
            before = if_after(block, _combined(builder, op, before, totals[block]), before)
        spread = [builder.op(ir.BroadcastOp, x, type=y.type) for x, y in zip(before, op.results, strict=True)]
        return if_after(order[0], _combined(builder, op, spread, op.results), op.results)
