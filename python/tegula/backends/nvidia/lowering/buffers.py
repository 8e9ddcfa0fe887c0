"""Buffers in shared memory, conversions between layouts, and barriers."""

from __future__ import annotations

from tegula import ir
from tegula.backends.nvidia.layouts.encoding import bytes_of, contents_of, size_of
from tegula.backends.nvidia.layouts.linear import positions
from tegula.backends.nvidia.lowering.kernel import Kernel, Rule, Tile, type_of
from tegula.backends.nvidia.lowering.transfers import Origin, exchange, read_shared, write_shared


def _slot(kernel: Kernel, op: ir.Operation, ring: Tile, index: Tile) -> Tile:
    return {0: kernel.code.add(ring[0], kernel.code.mul(index[0], bytes_of(op.result)))}


def _write(kernel: Kernel, op: ir.Operation, buffer: Tile, value: Tile) -> None:
    layout = kernel.layout_of(op.operands[1])
    if layout.positions.padded_axes:
        value = {r: kernel.code.select(kernel.is_inside(layout, r), x, 0) for r, x in value.items()}
    write_shared(kernel, layout, value, contents_of(op.operands[0])[1], buffer[0])


def _read(kernel: Kernel, op: ir.Operation, buffer: Tile) -> Tile:
    layout, (element, memory) = kernel.layout_of(op.result), contents_of(op.operands[0])
    origin = Origin(
        memory.offset(positions(memory.shape).of(ir.attribute_of(op, "origin"))) * size_of(element)
    )
    return read_shared(kernel, layout, type_of(op.result), memory.part(layout.shape), buffer[0], origin)


def _convert(kernel: Kernel, op: ir.Operation, source: Tile) -> list[Tile]:
    return exchange(
        kernel,
        [source],
        kernel.layout_of(op.operands[0]),
        kernel.layout_of(op.result),
        kernel.shared_address(op),
    )


def _sync(kernel: Kernel, op: ir.Operation) -> None:
    if fence := ir.attribute_of(op, "fence"):
        kernel.code.assembly(f"fence.proxy.async{'.shared::cta' if fence == 'shared' else ''};", [])
    kernel.barrier()


RULES: dict[str, Rule] = {
    "tilegpu.alloc": lambda kernel, op: {0: kernel.shared_address(op)},
    "tilegpu.slot": _slot,
    "tilegpu.transpose": lambda kernel, op, buffer: buffer,
    "tilegpu.squeeze": lambda kernel, op, buffer: buffer,
    "tilegpu.write": _write,
    "tilegpu.read": _read,
    "tilegpu.convert": _convert,
    "tilegpu.sync": _sync,
    "tile.barrier": _sync,
}
