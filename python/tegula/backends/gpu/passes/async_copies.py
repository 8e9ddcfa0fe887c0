"""The pieces from which passes build asynchronous copies into shared memory.

A view's access gets this far only on a GPU whose copy engine can make it.
"""

from __future__ import annotations

from collections.abc import Callable

from tegula import ir
from tegula.backends.gpu.configuration import chip_of
from tegula.backends.gpu.layouts.encoding import buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout
from tegula.backends.gpu.marks import CONTIGUITY, TESTS, VECTOR

_MBARRIER = buffer_type("i64", SharedLayout((1,), ()))


def padding_of(access: ir.ViewAccess) -> str:
    return access.padding if isinstance(access, ir.ViewLoadOp) else "zero"


def tests_of(access: ir.ViewAccess) -> dict[str, int | None]:
    """As the attributes of the operation that takes its place."""
    return {TESTS: ir.attribute_of(access, TESTS)}


def block_buffer_type(access: ir.ViewAccess) -> str:
    element, shape = ir.element_of(access.tile), ir.shape_of(access.tile)
    return buffer_type(element, chip_of(access).buffer_layout(shape, ir.size_of(element), len(shape) - 1))


def tensor_map(access: ir.ViewAccess) -> ir.Value:
    view, block, padding = access.view, access.tile, padding_of(access)
    for user in ir.users_of(view):
        if isinstance(user, ir.TensorMapOp) and user.padding == padding:
            return user.result
    width = min(chip_of(access).bank_row_bytes, ir.shape_of(block)[-1] * ir.size_of(ir.element_of(block)))
    return ir.Builder.after(view, access.maker).op(
        ir.TensorMapOp, view, type="i64", width=width, padding=padding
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
        operands = [tensor_map(load), buffer, mbarrier(), builder.constant(1, "i1"), *load.offsets]
        return builder.create(ir.TMALoadOp, operands, attributes=tests_of(load))
    mask = builder.constant(1, builder.like(load.pointer, "i1")) if load.mask is None else load.mask
    marks = {name: ir.attribute_of(load, name) for name in (VECTOR, CONTIGUITY)}
    return builder.create(ir.CopyOp, [load.pointer, mask, buffer], attributes=marks)


def make_mbarriers(builder: ir.Builder, slots: int, arrivals: int) -> ir.Value:
    ring = builder.op(ir.AllocOp, type=_MBARRIER, slots=slots)
    builder.create(ir.MBarrierInitOp, [ring], attributes={"arrivals": arrivals})
    return ring
