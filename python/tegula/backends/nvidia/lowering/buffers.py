"""Buffers: their addresses, and transfers to and from those in shared memory."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, span, union
from tegula.backends.gpu.layouts.encoding import bytes_of, columns_of, contents_of, is_tmem
from tegula.backends.gpu.layouts.linear import SharedLayout, positions
from tegula.backends.gpu.marks import OFFSET
from tegula.backends.gpu.passes.rewriting import accesses_to, root_of
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, type_of
from tegula.backends.nvidia.lowering.transfers import Origin, read_shared, write_shared

_EACH_BYTE = 0x01010101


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


def starts_of(kernel: GpuKernel, buffer: ir.Value) -> list[Reg]:
    """Where a tile is written. `tcgen05.cp` reads the gaps between scales too, so copies fill those."""
    element, memory = contents_of(buffer)
    dots = (
        (op for op in accesses_to(root_of(buffer)) if isinstance(op, ir.TCScaledMMAOp)) if memory.gaps else ()
    )
    holds_scales = any(root_of(buffer) == root_of(each) for op in dots for each in (op.a_scale, op.b_scale))
    offsets = span(bits_of(memory.gaps * holds_scales))
    return [kernel.code.add(kernel.scalar(buffer), offset * ir.size_of(element)) for offset in offsets]


def _write(kernel: GpuKernel, op: ir.WriteOp) -> None:
    layout, value = kernel.layout_of(op.value), kernel.tiles[op.value]
    if layout.positions.padded_axes:
        value = {r: kernel.code.select(kernel.is_inside(layout, r), x, 0) for r, x in value.items()}
    for start in starts_of(kernel, op.buffer):
        write_shared(kernel, layout, value, contents_of(op.buffer)[1], start)


def _read(kernel: GpuKernel, op: ir.ReadOp) -> Tile:
    layout, (element, memory) = kernel.layout_of(op.result), contents_of(op.buffer)
    origin = Origin(memory.offset(positions(memory.shape).of(op.origin)) * ir.size_of(element))
    return read_shared(
        kernel, layout, type_of(op.result), memory.part(layout.shape), kernel.scalar(op.buffer), origin
    )


def _read_line(kernel: GpuKernel, op: ir.ReadLineOp) -> Tile:
    layout, (element, memory) = kernel.layout_of(op.result), contents_of(op.buffer)
    along = [memory.offset(bit) * ir.size_of(element) for bit in positions(memory.shape).bits(-1)]
    origin = Origin(0, kernel.code.linear(kernel.scalar(op.index), along), union(along))
    return read_shared(
        kernel, layout, type_of(op.result), memory.part(layout.shape), kernel.scalar(op.buffer), origin
    )


def _any_outside(kernel: GpuKernel, op: ir.AnyOutsideOp) -> Tile:
    """Four bytes at a time: a constant is added to the low 7 bits of each, and carries into the eighth."""
    code, count = kernel.code, bytes_of(op.buffer)
    bits = bits_of(count - 1)
    layout = kernel.partition.spread((count,), bits[min(4, max(2, len(bits) - 5)) :][:5])
    tile = read_shared(kernel, layout, "i8", SharedLayout((count,), tuple(bits)), kernel.scalar(op.buffer))
    own, flags = [tile[register] for register in layout.registers] * max(1, 4 // count), code.constant(0)
    for word in code.to_words(own):
        rest = code.bitwise("and", word, 0x7F * _EACH_BYTE)
        is_high = code.bitwise("and", code.add(rest, (255 - op.high) * _EACH_BYTE), word)
        flags = code.bitwise("or", flags, is_high)
        if op.low:
            is_not_low = code.bitwise("or", code.add(rest, (128 - op.low) * _EACH_BYTE), word)
            flags = code.bitwise("or", flags, code.bitwise("xor", is_not_low, -1))
    found = code.compare("ne", code.bitwise("and", flags, 0x80 * _EACH_BYTE), 0)
    return {0: code.assembly("vote.sync.any.pred $0, $1, 0xffffffff;", ["i1"], found)[0]}


RULES: Rules = {
    ir.AllocOp: _alloc,
    ir.SlotOp: _slot,
    ir.TransposeOp: _same_address,
    ir.SqueezeOp: _same_address,
    ir.RearrangeOp: _same_address,
    ir.WriteOp: _write,
    ir.ReadOp: _read,
    ir.ReadLineOp: _read_line,
    ir.AnyOutsideOp: _any_outside,
}
