"""Gives the accesses of views to the tensor memory accelerator (TMA), where they qualify.

TMA takes less than a view allows. What is neither proven nor a precondition of the launch is listed on the
access, and the kernel tests it there. Where a test fails, the threads make the copy themselves.

    %x = tile.view_load %view[%i, %j]    =>    %map = tilegpu.tensor_map %view
                                               tilegpu.tma_load %map[%i, %j], %buffer, %mbarrier
                                               tilegpu.mbarrier_wait %mbarrier
                                               %x = tilegpu.read %buffer
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable

from tegula import ir
from tegula.analysis.address.axes import AxisAnalysis
from tegula.backends.gpu.layouts.linear import padded_size
from tegula.backends.gpu.marks import NO_PASSED_MAPS, TESTS, UNSWIZZLED
from tegula.backends.gpu.passes.async_copies import (
    block_buffer_type,
    make_mbarriers,
    names_rows,
    padding_of,
    take_from,
    tensor_map,
    tests_of,
)
from tegula.backends.gpu.passes.preconditions import Preconditions
from tegula.backends.gpu.remarks import remark
from tegula.backends.nvidia.architectures import MOST_ELEMENTS, PIECE_BYTES, STRIDE_LIMIT, Architecture
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.passes.block_scaling import plan_view_loads

_LONGEST_BOX = 256
"""The limit of `cuTensorMapEncodeTiled` on each `boxDim`."""
_FOUR_ROWS_ALIGNMENT = 128
_UNPROVEN_ROWS = (
    "a gather or a scatter has no guard, so its column and a scatter's row length must be known multiples "
    "of 16 bytes, and the launch must be able to check its view"
)


class Need(enum.Flag):
    """What TMA needs of an access."""

    NOTHING = 0
    VIEW = enum.auto()
    """A tensor map can hold the sizes and strides: none is negative or huge, and no size is zero."""
    ALIGNED = enum.auto()
    """The last offset is a multiple of `PIECE_BYTES`."""
    FORWARD = enum.auto()
    """No offset of a store is negative."""
    WHOLE_PIECES = enum.auto()
    """A store writes whole pieces, so the end of a row may not cut one that it reaches."""
    FILLED = enum.auto()
    """No size is zero or less, of a view that fits a map otherwise. This one needs no slow path: the kernel
    builds a map with a size of one, and asks for blocks beyond that."""


HostValue = int | dict[str, int]


def tests_on(op: ir.Operation) -> Need:
    return Need(ir.attribute_of(op, TESTS, 0))


def _host_value(value: ir.Value) -> HostValue | None:
    """A constant or a kernel parameter, as the launcher takes it; None for anything else."""
    while isinstance(op := ir.producer_of(value), (ir.ExtSIOp, ir.HintOp)):
        value = op.source
    if op is not None:
        return ir.constant_of(value)
    block = ir.block_of(value)
    is_parameter = isinstance(ir.holder_of(block), ir.FuncOp)
    return {"parameter": ir.arguments_of(block).index(value)} if is_parameter else None


def host_operands(view: ir.MakeViewOp) -> list[HostValue] | None:
    """The base, sizes and strides of a `tile.make_view`, if the launcher can work them out."""
    *_, module = view.ancestors()
    if NO_PASSED_MAPS in module.attributes:
        return None
    known = [found for value in view.operands if (found := _host_value(value)) is not None]
    return known if len(known) == len(view.operands) else None


def tma_filter(module: ir.Module) -> Callable[[ir.Operation], bool]:
    """Says whether TMA can do every access of a `tile.make_view`, and gives those their tests."""
    kernel = ir.kernel_of(module)
    accesses, architecture = ir.find(kernel, ir.ViewAccess), architecture_of(kernel)
    if not accesses or not architecture.has_tma:
        return lambda view: False
    facts, refused = AxisAnalysis(kernel), set()
    for_scaled_dots = plan_view_loads(kernel)
    for access in accesses:
        if obstacle := for_scaled_dots.get(access) or _obstacle(access, facts, architecture):
            remark(access, "no TMA", obstacle)
            refused.add(access.view)
    preconditions = Preconditions(module, facts)
    for access in accesses:
        if access.view not in refused and (tests := _open_needs(access, facts, preconditions)):
            ir.set_attribute(access, TESTS, tests.value)
            if names_rows(access) and tests & ~Need.FILLED:
                remark(access, "no TMA", _UNPROVEN_ROWS)
                refused.add(access.view)
    return lambda view: view.result not in refused


def _open_needs(access: ir.ViewAccess, facts: AxisAnalysis, preconditions: Preconditions) -> Need:
    """Signs and limits nearly always hold, so a launch checks them if it can. Alignments often do not."""
    offsets, size = access.offsets, ir.size_of(ir.element_of(access.tile))
    sizes, strides = access.maker.sizes, access.maker.strides[:-1]

    def is_aligned(elements: ir.Value) -> bool:
        return facts[elements].axes[0].divisibility * size % PIECE_BYTES == 0

    def sizes_lie_from(lowest: int) -> bool:
        return all(preconditions.ensure(access, each, lowest, MOST_ELEMENTS) for each in sizes)

    has_strides = all(preconditions.ensure(access, each, 0, STRIDE_LIMIT // size - 1) for each in strides)
    is_filled = has_strides and sizes_lie_from(1)
    may_be_empty = (
        has_strides and not is_filled and not host_operands(access.maker) and sizes_lie_from(-MOST_ELEMENTS)
    )
    met = {
        Need.VIEW: is_filled or may_be_empty,
        Need.FILLED: not may_be_empty,
        Need.ALIGNED: is_aligned(offsets[-1]),
    }
    if isinstance(access, ir.ViewStoreOp):
        met[Need.FORWARD] = all(
            # A scatter sends a negative row to the highest, which must then lie outside.
            preconditions.ensure(access, extent, -MOST_ELEMENTS, MOST_ELEMENTS - 1)
            if ir.shape_of(offset)
            else preconditions.ensure(access, offset, 0)
            for offset, extent in zip(offsets, sizes, strict=True)
        )
        met[Need.WHOLE_PIECES] = is_aligned(sizes[-1])
    return Need(sum(need.value for need, is_met in met.items() if not is_met))


def _obstacle(access: ir.ViewAccess, facts: AxisAnalysis, architecture: Architecture) -> str | None:
    view, shape = access.maker, ir.shape_of(access.tile)
    size = ir.size_of(ir.element_of(access.tile))
    if len(shape) > 5 or any(n != padded_size(n) for n in shape) or any(n > _LONGEST_BOX for n in shape[:-1]):
        return f"a block needs at most 5 axes, whose sizes are powers of two up to {_LONGEST_BOX}"
    if UNSWIZZLED not in access.attributes and (math.prod(shape[:-1]) < 8 or shape[-1] * size < 16):
        return "a block needs at least 8 rows of 16 bytes"
    if names_rows(access):
        if isinstance(access, ir.ViewStoreOp) and not architecture.scatters_rows:
            return "this GPU's cannot scatter rows"
        if not architecture.gathers_rows:
            return "this GPU's cannot gather rows"
        if 4 * shape[-1] * size < _FOUR_ROWS_ALIGNMENT:
            return f"a gather or a scatter needs rows of at least {_FOUR_ROWS_ALIGNMENT // 4} bytes"
    if len(set(access.checked)) < len(shape):
        return "every axis needs a boundary check"
    if padding_of(access) == "nan" and size == 1:
        return "it cannot pad 8-bit floats with NaN"
    known = [ir.constant_of(offset) or 0 for offset in access.offsets]
    stores = isinstance(access, ir.ViewStoreOp)
    if known[-1] * size % 16 or (stores and min(known) < 0):
        return "the last offset must be a multiple of 16 bytes, and a store's offsets not negative"
    is_descriptor = view.aligned
    if not host_operands(view) and not (is_descriptor and architecture.builds_tensor_maps):
        return "the view's base, shape and strides must be kernel arguments or constants"
    if is_descriptor:
        return None
    if stores and not all(facts[offset].likely_nonnegative for offset in access.offsets):
        return "a store's offsets may be negative"
    base, *strides, last = view.base, *view.strides
    steps = [facts[value].axes[0].divisibility * size for value in (*strides, access.offsets[-1])]
    if ir.constant_of(last) != 1 or min(facts[base].axes[0].divisibility, *steps) < 16:
        return "the last stride must be 1, and the base, other strides and last offset multiples of 16 bytes"
    return None


def use_tma(module: ir.Module) -> None:
    """For the accesses that no pipeline took."""
    for access in ir.find(ir.kernel_of(module), ir.ViewAccess):
        address, builder = tensor_map(access), ir.Builder(access)
        buffer = builder.op(ir.AllocOp, type=block_buffer_type(access), slots=1)
        if isinstance(access, ir.ViewStoreOp):
            builder.create(ir.WriteOp, [buffer, access.tile])
            builder.create(ir.TMAStoreOp, [address, buffer, *access.offsets], attributes=tests_of(access))
            access.erase()
            continue
        mbarrier, always = make_mbarriers(builder, 1, 1), builder.constant(1, "i1")
        operands = [address, buffer, mbarrier, always, *access.offsets]
        builder.create(ir.TMALoadOp, operands, attributes=tests_of(access))
        builder.create(ir.MBarrierWaitOp, [mbarrier, builder.constant(0, "i32")])
        builder.create(ir.MBarrierDropOp, [mbarrier])
        ir.replace(access, take_from(builder, access, buffer))
