"""How integers and pointers step from one element of a tile to the next.

This describes a tile's interior, where `offsets % n` wraps nowhere. It guides choices, such as the
axis to vectorise; code that relies on it must first check at run time that nothing wraps.
"""

from __future__ import annotations

import enum
from typing import TypeAlias

from tegula import ir


class Step(enum.Enum):
    RUN_TIME = "the same between all neighbours, but known only at run time"
    IRREGULAR = "anything"


Stride: TypeAlias = int | Step
"""In elements, for pointers too."""

_UNCHANGED = {"arith.extsi", "arith.extui", "tile.hint"}
REMAINDERS = {"arith.remsi", "arith.remui"}


def _sum(a: Stride, b: Stride, sign: int = 1) -> Stride:
    if isinstance(a, int) and isinstance(b, int):
        return a + sign * b
    return Step.IRREGULAR if Step.IRREGULAR in (a, b) else Step.RUN_TIME


def _scaled(stride: Stride, factor: int | None) -> Stride:
    if stride == 0 or isinstance(stride, Step):
        return stride
    return Step.RUN_TIME if factor is None else stride * factor


def source_axes(op: ir.Operation) -> list[int | None] | None:
    """For an op that only renames axes: the source's axis behind each of the result's, if any."""
    if op.name not in ("tile.permute", "tile.broadcast", "tile.expand_dims", "tile.reshape"):
        return None
    source, result = ir.shape_of(op.operands[0]), ir.shape_of(op.result)
    if op.name == "tile.permute":
        return list(ir.attribute_of(op, "order"))
    if op.name == "tile.broadcast":
        return [axis if size > 1 else None for axis, size in enumerate(source)]
    if [size for size in source if size > 1] != [size for size in result if size > 1]:
        return None
    real = (axis for axis, size in enumerate(source) if size > 1)
    return [next(real) if size > 1 else None for size in result]


class StrideAnalysis:
    def __init__(self, kernel: ir.Operation) -> None:
        self._strides: dict[ir.Value, tuple[Stride, ...]] = {}
        for op in ir.walk(kernel):
            if (
                len(op.results) == 1
                and (shape := ir.shape_of(op.result))
                and (found := self._infer(op, shape))
            ):
                self._strides[op.result] = tuple(
                    0 if n == 1 else s for n, s in zip(shape, found, strict=True)
                )

    def of(self, tile: ir.Value) -> tuple[Stride, ...]:
        return self._strides.get(tile) or tuple(0 if n == 1 else Step.IRREGULAR for n in ir.shape_of(tile))

    def contiguous_axis(self, pointers: ir.Value) -> int | None:
        strides = self.of(pointers)
        return max((axis for axis, stride in enumerate(strides) if stride in (1, -1)), default=None)

    def _infer(self, op: ir.Operation, shape: tuple[int, ...]) -> list[Stride] | None:
        if op.name in ("tile.splat", "arith.constant"):
            return [0] * len(shape)
        if op.name == "tile.arange":
            return [1]
        operands = [self.of(operand) for operand in op.operands if ir.shape_of(operand)]
        if (axes := source_axes(op)) is not None:
            return [0 if axis is None else operands[0][axis] for axis in axes]
        if op.name in _UNCHANGED and ir.bit_width(ir.element_of(op.operands[0])) >= 32:
            return list(operands[0])
        if op.name in ("arith.addi", "arith.subi", "tile.addptr"):
            return [_sum(a, b, -1 if op.name == "arith.subi" else 1) for a, b in zip(*operands, strict=True)]
        if op.name == "arith.muli":
            for scaled, factor in ((0, 1), (1, 0)):
                if not any(operands[factor]):
                    return [_scaled(s, ir.constant_of(op.operands[factor])) for s in operands[scaled]]
        if op.name in REMAINDERS and not any(operands[1]):
            return list(operands[0])
        if op.name.startswith(("arith.", "math.")) or op.name in ("tile.load", "tile.ptr_cast"):
            return [Step.IRREGULAR if any(along) else 0 for along in zip(*operands, strict=True)]
        return None
