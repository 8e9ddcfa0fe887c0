"""The pieces from which passes build asynchronous copies into shared memory.

A view's access gets this far only on a GPU whose copy engine can make it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.configuration import blocks_of, chip_of
from tegula.backends.gpu.layouts.algebra import bits_of
from tegula.backends.gpu.layouts.encoding import buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout, positions
from tegula.backends.gpu.marks import BY_ROWS, CONTIGUITY, MULTICAST, REPLICATED, TESTS, UNSWIZZLED, VECTOR

_MBARRIER = buffer_type("i64", SharedLayout((1,), ()))
_SWIZZLE_ROWS = 8


def padding_of(access: ir.ViewAccess) -> str:
    return access.padding if isinstance(access, ir.ViewLoadOp) else "zero"


def tests_of(access: ir.ViewAccess) -> dict[str, int | None]:
    """As the attributes of the operation that takes its place."""
    return {TESTS: ir.attribute_of(access, TESTS)}


def block_layout(access: ir.ViewAccess) -> SharedLayout:
    shape = ir.shape_of(access.tile)
    if UNSWIZZLED in access.attributes:
        return SharedLayout(shape, tuple(bits_of(positions(shape).count - 1)))
    return chip_of(access).buffer_layout(shape, ir.size_of(ir.element_of(access.tile)), len(shape) - 1)


def block_buffer_type(access: ir.ViewAccess) -> str:
    return buffer_type(ir.element_of(access.tile), block_layout(access))


def names_rows(access: ir.ViewAccess | ir.MappedBlock) -> bool:
    """Whether it is a gather or a scatter."""
    return bool(ir.shape_of(access.offsets[0]))


def sliced_axis(shape: Sequence[int]) -> int:
    """The one along which the blocks share out a multicast. Each slice is then one piece of each panel."""
    return next(axis for axis, size in enumerate(shape) if size > 1)


def _multicast_of(load: ir.ViewLoadOp) -> int | None:
    """Outside a loop, the blocks would lose more by meeting than they save."""
    is_repeated = any(isinstance(outer, ir.Loop) for outer in load.ancestors())
    if (
        REPLICATED not in load.attributes
        or not is_repeated
        or not chip_of(load).multicasts
        or names_rows(load)
    ):
        return None
    shape, blocks = ir.shape_of(load.result), blocks_of(load)
    fits = shape[sliced_axis(shape)] >= blocks and math.prod(shape[:-1]) >= _SWIZZLE_ROWS * blocks
    return blocks if fits else None


def tensor_map(access: ir.ViewAccess, multicast: int | None = None) -> ir.Value:
    view, block, padding = access.view, access.tile, padding_of(access)
    marks = {
        UNSWIZZLED: ir.attribute_of(access, UNSWIZZLED),
        BY_ROWS: names_rows(access) or None,
        MULTICAST: multicast,
    }
    for user in ir.users_of(view):
        is_alike = all(ir.attribute_of(user, name) == value for name, value in marks.items())
        if isinstance(user, ir.TensorMapOp) and user.padding == padding and is_alike:
            return user.result
    width = ir.shape_of(block)[-1] * ir.size_of(ir.element_of(block))
    width = width if marks[UNSWIZZLED] else min(chip_of(access).bank_row_bytes, width)
    return ir.Builder.after(view, access.maker).op(
        ir.TensorMapOp, view, type="i64", width=width, padding=padding, **marks
    )


def direct_writes(load: ir.Operation, type_: str) -> list[ir.WriteOp]:
    """The writes of a load's result into buffers of this type, which can be the load's own buffer instead."""
    writes = [user for user in ir.users_of(load.result) if isinstance(user, ir.WriteOp)]
    own = [write for write in writes if isinstance(ir.producer_of(write.buffer), ir.AllocOp)]
    staging = [write for write in own if ir.block_of(write.buffer) == write.block]
    return [write for write in staging if write.buffer.type == ir.make_type(type_)]


def take_from(builder: ir.Builder, load: ir.Operation, buffer: ir.Value) -> ir.Value:
    """Points the users of a load at a buffer that holds its result. Returns the tile for all other users."""
    for write in direct_writes(load, ir.element_of(buffer)):
        staged = ir.made_by(write.buffer, ir.AllocOp)
        write.erase()
        ir.replace(staged, buffer)
    origin = [0] * len(contents_of(buffer)[1].shape)
    return builder.op(ir.ReadOp, buffer, type=load.result.type, origin=origin)


def start_copy(
    builder: ir.Builder, load: ir.LoadOp | ir.ViewLoadOp, buffer: ir.Value, mbarrier: Callable[[], ir.Value]
) -> ir.Operation:
    """What makes a load asynchronous. Only a view's signals an mbarrier."""
    if isinstance(load, ir.ViewLoadOp):
        blocks = _multicast_of(load)
        operands = [tensor_map(load, blocks), buffer, mbarrier(), builder.constant(1, "i1"), *load.offsets]
        return builder.create(ir.TMALoadOp, operands, attributes=tests_of(load) | {MULTICAST: blocks})
    mask = builder.constant(1, builder.like(load.pointer, "i1")) if load.mask is None else load.mask
    marks = {name: ir.attribute_of(load, name) for name in (VECTOR, CONTIGUITY)}
    return builder.create(ir.CopyOp, [load.pointer, mask, buffer], attributes=marks)


def make_mbarriers(builder: ir.Builder, slots: int, arrivals: int) -> ir.Value:
    ring = builder.op(ir.AllocOp, type=_MBARRIER, slots=slots)
    builder.create(ir.MBarrierInitOp, [ring], attributes={"arrivals": arrivals})
    return ring
