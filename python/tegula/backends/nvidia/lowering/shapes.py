"""Making and rearranging tiles, by renaming registers."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.rearrangements import REARRANGEMENTS, in_registers
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.errors import CompilationError


def _arange(kernel: GpuKernel, op: ir.ArangeOp) -> Tile:
    layout = kernel.layout_of(op.result)
    first = kernel.code.add(kernel.coordinate(layout, 0, 0), op.start)
    return {register: kernel.code.add(first, register) for register in layout.registers}


def _splat(kernel: GpuKernel, op: ir.ShapeOp) -> Tile:
    return dict.fromkeys(kernel.layout_of(op.result).registers, kernel.scalar(op.source))


def _grid_query(kernel: GpuKernel, op: ir.GridQuery) -> Tile:
    return {0: (kernel.program_id if isinstance(op, ir.ProgramIdOp) else kernel.num_programs)(op.axis)}


def _rearrange(kernel: GpuKernel, op: ir.ShapeOp | ir.ConcatOp) -> Tile:
    layout, sources = kernel.layout_of(op.result), kernel.tiles_of(op.operands)
    if (mapping := in_registers(op, kernel.layout_of)) is None:
        raise CompilationError(f"a {op.NAME} between threads needs the pass expand-exchanges")
    tiles = [{r: source[at] for r, at in mapping.source_positions(layout).items()} for source in sources]
    if not isinstance(op, ir.ConcatOp):
        return tiles[0]
    half = layout.positions.bits(op.axis)[-1]
    if half & layout.register_mask:
        return {r: tiles[bool(r & half)][r] for r in layout.registers}
    return {
        r: kernel.code.select(kernel.thread_bit(layout, half), tiles[1][r], x) for r, x in tiles[0].items()
    }


RULES: Rules = {
    ir.ProgramIdOp: _grid_query,
    ir.NumProgramsOp: _grid_query,
    ir.BlockIdOp: lambda kernel, op: {0: kernel.block_id()},
    ir.ArangeOp: _arange,
    ir.SplatOp: _splat,
    ir.ItemOp: _splat,
    **dict.fromkeys(REARRANGEMENTS, _rearrange),
}
