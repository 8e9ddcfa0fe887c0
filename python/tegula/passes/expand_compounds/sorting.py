"""Sorting, as a bitonic network in a run-time loop, so that code size does not grow with the tile."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tegula import ir
from tegula.language import reductions
from tegula.language.casts import cast, filled
from tegula.language.creation import positions
from tegula.language.dtypes import dtype, float16, int8, int16, int32, integer_type
from tegula.language.loops import repeat_while
from tegula.language.math import maximum, minimum
from tegula.language.operators import where
from tegula.language.pieces import along, gather, resized
from tegula.language.tiles import tensor
from tegula.passes.expand_compounds.values import as_tensor


def _flip_negatives(bits: tensor) -> tensor:
    """Between a float's bits and an integer of the same order; it is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.int_bitwidth - 1)) & bits.dtype.get_int_max_value())


def _to_keys(x: tensor) -> tensor:
    """Integers in the order of `x`, with NaN above everything."""
    x = reductions.widened(x)
    if x.dtype.is_int():
        return x
    keys = _flip_negatives(cast(x, integer_type(x.dtype.primitive_bitwidth, signed=True), bitcast=True))
    return where(x != x, keys.dtype.get_int_max_value(), keys)


def _from_keys(keys: tensor, element: dtype) -> tensor:
    if element.is_int():
        return cast(keys, element)
    wide = cast(_flip_negatives(keys), dtype(f"fp{keys.dtype.int_bitwidth}"), bitcast=True)
    if not element.is_fp8e5():
        return cast(wide, element)
    # A cast to fp8 saturates, which would lose infinities. This type is the top byte of an fp16.
    halves = cast(cast(wide, float16), int16, bitcast=True)
    return cast(cast(halves >> 8, int8), element, bitcast=True)


def _exchange(keys: tensor, axis: int, pattern: tensor, descending: bool) -> tensor:
    """Orders each element with the one at its position xor `pattern`, if the axis reaches that far."""
    size, lane = keys.shape[axis], positions(keys.shape, axis)
    partner = lane ^ pattern
    if size & (size - 1):
        partner = where(partner < size, partner, lane)
    other = gather(keys, partner, axis)
    takes_smaller = partner < lane if descending else partner > lane
    return where(takes_smaller, minimum(keys, other), maximum(keys, other))


def _sort(keys: tensor, op: ir.Sorting) -> tensor:
    # Sorted runs of length `run` merge in pairs: first each element meets its mirror image in the other
    # run, then partners at half the distance each time. All comparisons point one way, so any size works.
    def step(keys: tensor, run: tensor, distance: tensor) -> list[tensor]:
        keys = _exchange(keys, op.axis, where(distance == run, 2 * run - 1, distance), op.descending)
        merged = distance == 1
        return [keys, where(merged, 2 * run, run), where(merged, 2 * run, distance >> 1)]

    one = filled(1, int32)
    return repeat_while([keys, one, one], lambda keys, run, distance: run < keys.shape[op.axis], step)[0]


def _bitonic_merge(keys: tensor, op: ir.Sorting) -> tensor:
    return repeat_while(
        [keys, filled(keys.shape[op.axis] // 2, int32)],
        lambda keys, distance: distance > 0,
        lambda keys, distance: [_exchange(keys, op.axis, distance, op.descending), distance >> 1],
    )[0]


def _topk(keys: tensor, op: ir.Sorting) -> tensor:
    axis = op.axis
    count, levels = ir.shape_of(op.result)[axis], (keys.shape[axis] - 1).bit_length()
    # The network has levels * (levels + 1) / 2 steps, and each costs about as much as two picks.
    if count > levels * (levels + 1):
        return along(_sort(keys, op), axis, range(count))
    return _pick_largest(keys, axis, count) if op.descending else ~_pick_largest(~keys, axis, count)


def _pick_largest(keys: tensor, axis: int, count: int) -> tensor:
    """Takes out the largest key, `count` times."""
    shape, lane = resized(keys.shape, axis, count), positions(keys.shape, axis)

    def pick(rest: tensor, picked: tensor, turn: tensor) -> list[tensor]:
        best, at = reductions.max(rest, axis, return_indices=True, keep_dims=True)
        rest = where(lane == at, keys.dtype.get_int_min_value(), rest)
        return [rest, where(positions(shape, axis) == turn, best, picked), turn + 1]

    start = [keys, filled(0, keys.dtype, shape), filled(0, int32)]
    return repeat_while(start, lambda rest, picked, turn: turn < count, pick)[1]


def on_keys(order: Callable[[tensor, ir.Sorting], tensor], op: ir.Sorting) -> tensor:
    x = as_tensor(op.source, op.is_unsigned)
    return _from_keys(order(_to_keys(x), op), x.dtype)


EXPANSIONS: dict[type[ir.Compound], Callable[..., tensor]] = {
    ir.SortOp: partial(on_keys, _sort),
    ir.TopKOp: partial(on_keys, _topk),
    ir.BitonicMergeOp: partial(on_keys, _bitonic_merge),
}
