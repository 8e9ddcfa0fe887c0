"""Routes the operands of dots through shared memory. Alone, it makes every dot of multiply-adds.

%c = tile.dot %a, %b, %start    =>    tilegpu.write %buffer_a, %a
                                      tilegpu.write %buffer_b, %b
                                      %c = tilegpu.fma %buffer_a, %buffer_b, %start
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.backends.gpu.configuration import chip_of
from tegula.backends.gpu.layouts.encoding import buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout
from tegula.backends.gpu.marks import STAGED, UNSIGNED, VECTOR
from tegula.backends.gpu.passes.rewriting import root_of

BufferLayout = Callable[[ir.Value, int, int], SharedLayout]
"""From a tile, its K axis and the axis along which it was loaded."""


def origins_of(value: ir.Value) -> list[ir.Operation]:
    """The nearest producers that are not elementwise."""
    found, pending, seen = [], [value], set()
    while pending:
        value = pending.pop()
        if value not in seen and ir.shape_of(value) and (op := ir.producer_of(value)) is not None:
            seen.add(value)
            if isinstance(op, ir.Elementwise):
                pending += op.operands
            else:
                found.append(op)
    return found


def last_step(buffer: ir.Value) -> ir.Operation:
    """The operation after which a buffer is ready."""
    if buffer != root_of(buffer):
        return ir.made_by(buffer, ir.BufferView)
    return next(user for user in ir.users_of(buffer) if isinstance(user, ir.WriteOp))


def _viewed_axes(value: ir.Value) -> tuple[int, ...] | None:
    """The source's axis for each axis of a transpose or a reshape that a view of a buffer can do."""
    producer, shape = ir.producer_of(value), ir.shape_of(value)
    if isinstance(producer, ir.PermuteOp):
        swap = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        return swap if producer.order == swap else None
    if isinstance(producer, ir.ReshapeOp):
        # As when a descriptor has batch axes, and its block is one matrix.
        whole = ir.shape_of(producer.source)
        kept = tuple(i for i, size in enumerate(whole) if size > 1)
        return kept if tuple(whole[i] for i in kept) == shape else None
    return None


def signs_of(dot: ir.DotOp) -> dict[str, Any]:
    return {UNSIGNED: [int(dot.a_unsigned), int(dot.b_unsigned)]} if dot.a_unsigned or dot.b_unsigned else {}


def buffer_with(user: ir.Operation, value: ir.Value, layout: SharedLayout) -> ir.Value:
    """It is filled where `value` is made, and shared by all that want it in this layout."""
    type_ = ir.make_type(buffer_type(ir.element_of(value), layout))
    for write in ir.users_of(value):
        if isinstance(write, ir.WriteOp) and write.buffer.type == type_ and STAGED in write.attributes:
            return write.buffer
    builder = ir.Builder.after(value, user)
    buffer = builder.op(ir.AllocOp, type=type_, slots=1)
    ir.mark(builder.create(ir.WriteOp, [buffer, value]), STAGED)
    return buffer


def staged(dot: ir.DotLike, value: ir.Value, k_axis: int, choose: BufferLayout) -> ir.Value:
    """A buffer that holds `value`, filled where `value` is made."""
    element, shape, producer = ir.element_of(value), ir.shape_of(value), ir.producer_of(value)
    if isinstance(producer, ir.ShapeOp) and (axes := _viewed_axes(value)):
        buffer = staged(dot, producer.source, axes[k_axis], choose)
        after, memory = ir.Builder.after(last_step(buffer), dot), contents_of(buffer)[1]
        if isinstance(producer, ir.PermuteOp):
            return after.op(ir.TransposeOp, buffer, type=buffer_type(element, memory.transposed()))
        return after.op(ir.SqueezeOp, buffer, type=buffer_type(element, SharedLayout(shape, memory.offsets)))

    vectors = [ir.attribute_of(op, VECTOR) for op in origins_of(value) if VECTOR in op.attributes]
    matrix = [i for i, size in enumerate(shape) if size > 1][-2:] or [k_axis]
    layout = choose(value, k_axis, vectors[0][0] if vectors and vectors[0][0] in matrix else matrix[-1])
    return buffer_with(dot, value, layout)


def stage_plain_dots(module: ir.Module) -> None:
    """Those that a vendor's pass has not given to tensor cores."""
    kernel = ir.kernel_of(module)

    def as_loaded(value: ir.Value, k_axis: int, axis: int) -> SharedLayout:
        return chip_of(kernel).buffer_layout(ir.shape_of(value), ir.size_of(ir.element_of(value)), axis)

    for dot in ir.find(kernel, ir.DotOp):
        last, start = len(ir.shape_of(dot.result)) - 1, dot.accumulator
        a, b = staged(dot, dot.a, last, as_loaded), staged(dot, dot.b, last - 1, as_loaded)
        ir.replace(dot, ir.Builder(dot).op(ir.FMADotOp, a, b, start, type=start.type, **signs_of(dot)))
