"""Sorting, as a bitonic network in a run-time loop, so that code size does not grow with the tile."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language import reductions
from tegula.language.casts import cast, filled, to_numbers
from tegula.language.creation import positions
from tegula.language.dtypes import dtype, int32, integer_type
from tegula.language.loops import repeat_while
from tegula.language.math import maximum, minimum
from tegula.language.operators import where
from tegula.language.pieces import along, gather, resized
from tegula.language.reductions import widened
from tegula.language.tiles import constant_axis, constant_flag, constant_int, method, tensor
from tegula.language.tracing import builtin


def _flip_negatives(bits: tensor) -> tensor:
    """Between a float's bits and an integer of the same order; it is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.int_bitwidth - 1)) & bits.dtype.get_int_max_value())


def _to_keys(x: Any) -> tensor:
    """Integers in the order of `x`, with NaN above everything."""
    x = widened(x)
    if x.dtype.is_int():
        return x
    keys = _flip_negatives(cast(x, integer_type(x.dtype.primitive_bitwidth, signed=True), bitcast=True))
    return where(x != x, keys.dtype.get_int_max_value(), keys)


def _from_keys(keys: tensor, element: dtype) -> tensor:
    if element.is_int():
        return cast(keys, element)
    wide = dtype(f"fp{keys.dtype.int_bitwidth}")
    values = cast(cast(_flip_negatives(keys), wide, bitcast=True), element)
    if element.name != "fp8e5":
        return values
    # A cast to fp8 saturates, which would lose infinities. This type is the top byte of an fp16.
    halves = cast(
        cast(cast(_flip_negatives(keys), wide, bitcast=True), dtype("fp16")), dtype("int16"), bitcast=True
    )
    return cast(cast(halves >> 8, dtype("int8")), element, bitcast=True)


def _exchange(keys: tensor, axis: int, pattern: tensor, descending: bool) -> tensor:
    """Orders each element with the one at its position xor `pattern`, if the axis reaches that far."""
    size, lane = keys.shape[axis], positions(keys.shape, axis)
    partner = lane ^ pattern
    if size & (size - 1):
        partner = where(partner < size, partner, lane)
    other = gather(keys, partner, axis)
    takes_smaller = partner < lane if descending else partner > lane
    return where(takes_smaller, minimum(keys, other), maximum(keys, other))


def _axis(x: tensor, dim: Any) -> int:
    return constant_axis(-1 if dim is None else dim, len(x.shape))


@method
def sort(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sorts along `dim`, by default the last axis. NaN counts as the largest value."""
    x, descending = to_numbers(x, "sort"), constant_flag(descending, "descending")
    axis = _axis(x, dim)

    # Sorted runs of length `run` merge in pairs: first each element meets its mirror image in the other
    # run, then partners at half the distance each time. All comparisons point one way, so any size works.
    def step(keys: tensor, run: tensor, distance: tensor) -> list[tensor]:
        keys = _exchange(keys, axis, where(distance == run, 2 * run - 1, distance), descending)
        merged = distance == 1
        return [keys, where(merged, 2 * run, run), where(merged, 2 * run, distance >> 1)]

    one = filled(1, int32)
    keys = repeat_while([_to_keys(x), one, one], lambda keys, run, distance: run < x.shape[axis], step)[0]
    return _from_keys(keys, x.dtype)


@builtin
def topk(x: Any, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """The `k` largest elements along `dim` in order, or the smallest.

    Types widen as for `max`, unless all elements are kept.
    """
    x, count = to_numbers(x, "topk"), constant_int(k, "k")
    axis = _axis(x, dim)
    if not 1 <= count <= x.shape[axis]:
        raise CompilationError(f"topk needs a k from 1 to {x.shape[axis]}, but got {count}")
    if count == x.shape[axis]:
        return sort(x, axis, descending)
    x, levels = widened(x), (x.shape[axis] - 1).bit_length()
    # The network has levels * (levels + 1) / 2 steps, and on the CPU each costs about as much as two picks.
    if count > levels * (levels + 1):
        return along(sort(x, axis, descending), axis, range(count))
    keys = _to_keys(x)
    if constant_flag(descending, "descending"):
        return _from_keys(_pick_largest(keys, axis, count), x.dtype)
    return _from_keys(~_pick_largest(~keys, axis, count), x.dtype)


def _pick_largest(keys: tensor, axis: int, count: int) -> tensor:
    """Takes out the largest key, `count` times."""
    shape, lane = resized(keys.shape, axis, count), positions(keys.shape, axis)

    def pick(rest: tensor, picked: tensor, turn: tensor) -> list[tensor]:
        best, at = reductions.max(rest, axis, return_indices=True, keep_dims=True)
        rest = where(lane == at, keys.dtype.get_int_min_value(), rest)
        return [rest, where(positions(shape, axis) == turn, best, picked), turn + 1]

    start = [keys, filled(0, keys.dtype, shape), filled(0, int32)]
    return repeat_while(start, lambda rest, picked, turn: turn < count, pick)[1]


@builtin
def bitonic_merge(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sorts a sequence that rises and then falls, or a rotation of one."""
    x, descending = to_numbers(x, "bitonic_merge"), constant_flag(descending, "descending")
    axis = _axis(x, dim)
    size = x.shape[axis]
    if size & (size - 1):
        return sort(x, axis, descending)
    keys, _ = repeat_while(
        [_to_keys(x), filled(size // 2, int32)],
        lambda keys, distance: distance > 0,
        lambda keys, distance: [_exchange(keys, axis, distance, descending), distance >> 1],
    )
    return _from_keys(keys, x.dtype)
