"""Buffers: their addresses, and transfers to and from those in shared memory."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.encoding import bytes_of, columns_of, contents_of, is_tmem
from tegula.backends.gpu.layouts.linear import positions
from tegula.backends.gpu.marks import OFFSET
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, type_of
from tegula.backends.nvidia.lowering.transfers import Origin, read_shared, write_shared


def _alloc(kernel: GpuKernel, op: ir.AllocOp) -> Tile:
    if is_tmem(op.result):
        return {0: kernel.code.add(kernel.tensor_memory, ir.attribute_of(op, OFFSET)[0])}
    return {0: kernel.shared_address(op)}


def _slot(kernel: GpuKernel, op: ir.SlotOp) -> Tile:
    offset = kernel.code.mul(
        kernel.scalar(op.index), (columns_of if is_tmem(op.result) else bytes_of)(op.result)
    )
    return {0: kernel.code.add(kernel.scalar(op.ring), offset)}


def _same_address(kernel: GpuKernel, op: ir.BufferView) -> Tile:
    return kernel.tiles[op.whole]


def _write(kernel: GpuKernel, op: ir.WriteOp) -> None:
    layout, value = kernel.layout_of(op.value), kernel.tiles[op.value]
    if layout.positions.padded_axes:
        value = {r: kernel.code.select(kernel.is_inside(layout, r), x, 0) for r, x in value.items()}
    write_shared(kernel, layout, value, contents_of(op.buffer)[1], kernel.scalar(op.buffer))


def _read(kernel: GpuKernel, op: ir.ReadOp) -> Tile:
    layout, (element, memory) = kernel.layout_of(op.result), contents_of(op.buffer)
    origin = Origin(memory.offset(positions(memory.shape).of(op.origin)) * ir.size_of(element))
    return read_shared(
        kernel, layout, type_of(op.result), memory.part(layout.shape), kernel.scalar(op.buffer), origin
    )


RULES: Rules = {
    ir.AllocOp: _alloc,
    ir.SlotOp: _slot,
    ir.TransposeOp: _same_address,
    ir.SqueezeOp: _same_address,
    ir.WriteOp: _write,
    ir.ReadOp: _read,
}
