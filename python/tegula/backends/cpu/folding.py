"""Tiles whose last axes are too short to fill a vector, as `join`, `split` and unpacking make them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.plan import needs_held_source
from tegula.backends.cpu.scratch import Held, packed_strides

_AFFINE = (
    *(ir.AddIOp, ir.SubIOp, ir.MulIOp, ir.AddPtrOp, ir.HintOp, ir.ExtSIOp),
    *(ir.ArangeOp, ir.SplatOp, ir.ConstantOp),
)


def is_packed_from(held: Held, axis: int) -> bool:
    """Whether its axes from `axis` on lie in one row."""
    return _continues(held.shape[axis:], held.strides[axis:], ir.size_of(held.element))


def _continues(shape: Sequence[int], strides: Sequence[object], unit: int) -> bool:
    wanted = packed_strides(shape, unit)
    return all(size == 1 or found == step for size, found, step in zip(shape, strides, wanted, strict=True))


def flattened(
    nest: Nest, roots: Sequence[ir.Value], lanes: int, target: Held | None = None
) -> tuple[int, ...] | None:
    """A shape whose last axis runs on through the ones before it, if all that the nest touches does."""
    shape = ir.shape_of(roots[0])
    if len(shape) < 2 or shape[-1] == 1 or shape[-1] % lanes == 0 or shape[-1] > 2 * lanes or nest.runs:
        return None
    for first in range(len(shape) - 1):
        known: dict[ir.Value, bool] = {}
        if (target is None or is_packed_from(target, first)) and all(
            _is_flat(nest, x, first, known) for x in roots
        ):
            return (*shape[:first], *[1] * (len(shape) - first - 1), math.prod(shape[first:]))
    return None


def _is_flat(nest: Nest, tile: ir.Value, first: int, known: dict[ir.Value, bool]) -> bool:
    """Whether evaluating it past the end of a row gives the next rows' elements, up to axis `first`."""
    if tile not in known:
        known[tile] = not ir.shape_of(tile) or _runs_on(nest, tile, first, known)
    return known[tile]


def _runs_on(nest: Nest, tile: ir.Value, first: int, known: dict[ir.Value, bool]) -> bool:
    kernel, op = nest.kernel, ir.producer_of(tile)
    if nest.interior and tile in nest.interior.true_masks:
        return True
    if tile in kernel.held:
        return is_packed_from(kernel.held[tile], first)
    assert op is not None
    if isinstance(op, (ir.SplatOp, ir.ConstantOp)) or (
        isinstance(op, ir.ReshapeOp) and needs_held_source(op)
    ):
        return True
    axes = source_axes(op)
    if axes is not None and not any(axis is not None for axis in axes[first:]):
        return True
    strides = kernel.plan.strides.of(tile)[first:]
    if isinstance(strides[-1], int) and _continues(ir.shape_of(tile)[first:], strides, strides[-1]):
        parts = [(part, ir.producer_of(part)) for part, _ in kernel.fused_tree([tile])]
        if all(
            x not in kernel.held and by and (isinstance(by, _AFFINE) or source_axes(by)) for x, by in parts
        ):
            return True
    is_elementwise = isinstance(op, (ir.Elementwise, ir.LoadOp))
    return is_elementwise and all(_is_flat(nest, operand, first, known) for operand in op.operands)


def long_axis(target: Held, most: int) -> int | None:
    """An axis to put vectors along, if the few elements after it can be interleaved: `most` at most."""
    shape = target.shape
    for axis in range(len(shape) - 1):
        group = math.prod(shape[axis + 1 :])
        if 1 < group <= most and shape[axis] > group:
            return axis if is_packed_from(target, axis) else None
    return None
