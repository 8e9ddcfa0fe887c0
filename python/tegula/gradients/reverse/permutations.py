"""Sends gradients back to the places that a gather or a sort took its elements from."""

from __future__ import annotations

import tegula.language as tl
from tegula import ir
from tegula.gradients.reverse import accesses
from tegula.gradients.reverse.tapes import READS, WRITES, Tapes, coordinates_in, row_major
from tegula.gradients.reverse.values import wide
from tegula.language.casts import filled
from tegula.language.creation import positions
from tegula.language.tiles import Shape, ir_type, tensor
from tegula.language.tracing import tracer

_MOST_COMPARED = 1024
"""Up to so many pairs of a lane and a place, comparing them all beats a trip through memory."""
_LOW_WORD = 0xFFFFFFFF


def scatter_add(gradient: tensor, indices: tensor, axis: int, shape: Shape, tapes: Tapes) -> tensor:
    if gradient.shape[axis] == 1:
        return tl.where(indices == positions(shape, axis), gradient, 0.0)
    if gradient.numel * shape[axis] <= _MOST_COMPARED:
        hits = tl.expand_dims(indices, axis + 1) == tl.expand_dims(positions(shape, axis), axis)
        return tl.sum(tl.where(hits, tl.expand_dims(gradient, axis + 1), 0.0), axis)
    builder, room = tracer().builder, tapes.add(ir_type(gradient.dtype, shape))
    coordinates = coordinates_in(builder, gradient.shape)
    coordinates[axis] = indices.handle
    room.write(builder, [], filled(0, gradient.dtype, shape).handle)
    cells, inside = (
        room.pointers(builder, [], row_major(builder, coordinates, shape)),
        (indices >= 0) & (indices < shape[axis]),
    )
    accesses.update(
        "fadd", cells, gradient, inside.handle, **{WRITES: room.name, ir.AtomicRMWOp.EXCLUSIVE: True}
    )
    return accesses.load(room.pointers(builder, []), None, **{READS: room.name})


def _keys(x: tensor, descending: bool) -> tensor:
    """Integers in the order in which the sort puts `x`."""
    x = wide(x)
    integer = tl.int64 if x.dtype == tl.float64 else tl.int32
    bits, most = tl.cast(x, integer, bitcast=True), integer.get_int_max_value()
    keys = tl.where(x != x, most, tl.where(bits < 0, bits ^ most, bits))
    return ~keys if descending else keys


def _stable_order(keys: tensor, axis: int) -> tensor:
    """For keys of 32 bits. Each takes its position along in its low bits."""
    packed = tl.cast(keys, tl.int64) << 32 | tl.cast(positions(keys.shape, axis), tl.int64)
    return tl.cast(tl.sort(packed, axis), tl.int32)


def _merge_order(keys: tensor, axis: int) -> tensor:
    """It follows the network, which sorts only a bitonic sequence."""
    order = lanes = tl.broadcast_to(positions(keys.shape, axis), keys.shape)
    distance = keys.shape[axis]
    while distance := distance // 2:
        their_keys, their_order = (tl.gather(each, lanes ^ distance, axis) for each in (keys, order))
        swaps = tl.where((lanes & distance) == 0, their_keys < keys, their_keys > keys)
        keys, order = tl.where(swaps, their_keys, keys), tl.where(swaps, their_order, order)
    return order


def origins(op: ir.Sorting, source: tensor) -> tensor:
    """The position that each element of the whole sorted tile came from. Equal ones keep their order."""
    keys, axis = _keys(source, op.descending), op.axis
    if isinstance(op, ir.BitonicMergeOp):
        return _merge_order(keys, axis)
    if keys.dtype == tl.int32:
        return _stable_order(keys, axis)
    by_low_word = _stable_order((keys & _LOW_WORD) - (1 << 31), axis)
    return tl.gather(by_low_word, _stable_order(tl.gather(keys >> 32, by_low_word, axis), axis), axis)
