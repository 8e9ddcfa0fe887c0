"""Lets the tensor cores of two blocks work as one (`cta_group::2`), where both multiply by the same operand.

    %b = tile.view_load %view[%k, %n] : 64x256      =>    %b = tile.view_load %half[%k, %n + 128 * block_id]
    tilegpu.tc_mma %a, (buffer of %b), %total             tilegpu.tc_mma %a, (buffer of %b), %total {paired}

Each block then loads and holds only half of it. A kernel's `tcgen05` instructions are all paired, or none is.
"""

from __future__ import annotations

from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import blocks_of
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS, buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout
from tegula.backends.gpu.marks import REPLICATED
from tegula.backends.gpu.passes.async_copies import block_buffer_type, direct_writes, names_rows
from tegula.backends.gpu.passes.clusters.exchanges import resized
from tegula.backends.gpu.passes.clusters.parts import move_to_part
from tegula.backends.gpu.passes.rewriting import accesses_to, root_of
from tegula.backends.gpu.remarks import remark
from tegula.passes.simplify import simplify

_COLUMNS = 64, 128, 256
"""One instruction takes them all, and half of them are still a whole row of a swizzle."""


class _Operand(NamedTuple):
    load: ir.ViewLoadOp
    buffer: ir.Value
    axis: int
    """The load's that runs along N."""


def _long_axes(buffer: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(contents_of(buffer)[1].shape) if size > 1]


def _is_rearranged(buffer: ir.Value) -> bool:
    """Half of its columns may then be no box of the load."""
    views = (op for op in ir.users_of(buffer) if isinstance(op, ir.BufferView))
    return any(isinstance(view, ir.RearrangeOp) or _is_rearranged(view.result) for view in views)


def _right_operand(mma: ir.TCMMAOp) -> _Operand | None:
    """If every block loads it alike, straight into its buffer, and for nothing else."""
    buffer, is_transposed = mma.b, False
    while isinstance(view := ir.producer_of(buffer), ir.BufferView):
        buffer, is_transposed = view.whole, is_transposed != isinstance(view, ir.TransposeOp)
    writes = [op for op in accesses_to(buffer) if not isinstance(op, ir.TCMMAOp) or root_of(op.a) == buffer]
    if len(writes) != 1 or not isinstance(write := writes[0], ir.WriteOp) or _is_rearranged(buffer):
        return None
    load = ir.producer_of(write.value)
    if not isinstance(load, ir.ViewLoadOp) or REPLICATED not in load.attributes or names_rows(load):
        return None
    is_direct = ir.users_of(load.result) == [write] == direct_writes(load, block_buffer_type(load))
    return _Operand(load, buffer, _long_axes(buffer)[0 if is_transposed else 1]) if is_direct else None


def _obstacle(mma: ir.TCMMAOp, operand: _Operand | None, axes: dict[ir.Value, int]) -> str | None:
    rows, columns = ir.shape_of(ir.tile_in(mma.total.type))
    if blocks_of(mma) != 2:
        return "only a cluster of two blocks is a pair"
    if rows % TMEM_ROWS or columns not in _COLUMNS:
        return f"each block needs a multiple of {TMEM_ROWS} rows of the result, and 64, 128 or 256 columns"
    if operand is None or axes.setdefault(operand.buffer, operand.axis) != operand.axis:
        return (
            "the right operand must come straight from TMA, be the same in both blocks, and have no other use"
        )
    return None


def _retype_views(buffer: ir.Value) -> None:
    element, memory = contents_of(buffer)
    for view in (op for op in ir.users_of(buffer) if isinstance(op, ir.BufferView)):
        sizes = iter(size for size in memory.shape if size > 1)
        shape = tuple(next(sizes) if size > 1 else 1 for size in contents_of(view.result)[1].shape)
        layout = (
            memory.transposed() if isinstance(view, ir.TransposeOp) else SharedLayout(shape, memory.offsets)
        )
        view.result.set_type(ir.make_type(buffer_type(element, layout)))
        _retype_views(view.result)


def _halve(load: ir.ViewLoadOp, buffer: ir.Value, axis: int) -> None:
    del load.attributes[REPLICATED]
    load.result.set_type(resized(load.result, axis, ir.shape_of(load.result)[axis] // 2))
    move_to_part(load, axis, ir.Builder(load).op(ir.BlockIdOp, type="i32", count=2))
    buffer.set_type(ir.make_type(block_buffer_type(load)))
    _retype_views(buffer)


def pair_blocks(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if blocks_of(kernel) == 1 or not ir.find(kernel, ir.TCMMAOp):
        return
    simplify(module)  # Staging leaves dead transposes of the operands.
    operands, axes = {mma: _right_operand(mma) for mma in ir.find(kernel, ir.TCMMAOp)}, dict[ir.Value, int]()
    for mma, operand in operands.items():
        if obstacle := _obstacle(mma, operand, axes):
            return remark(mma, "no two-block MMA", obstacle)
    for operand in dict.fromkeys(filter(None, operands.values())):
        _halve(*operand)
    for mma in operands:
        ir.mark(mma, "paired")
