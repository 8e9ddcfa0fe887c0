"""Moves tiles between threads: by shuffles within a warp, and through scratch space between warps."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.algebra import span, union
from tegula.backends.gpu.layouts.linear import SharedLayout
from tegula.backends.gpu.layouts.shuffles import plan_shuffles
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, split_address, type_of
from tegula.backends.nvidia.lowering.scalars import word_form
from tegula.backends.nvidia.lowering.transfers import Origin, read_shared, write_shared
from tegula.errors import CompilationError


def _convert(kernel: GpuKernel, op: ir.ConvertOp) -> Tile:
    code, tile, type = kernel.code, kernel.tiles[op.source], type_of(op.source)
    source, target = kernel.layout_of(op.source), kernel.layout_of(op.result)
    if (plan := plan_shuffles(source, target, ir.size_of(type))) is None:
        raise CompilationError("a conversion between warps needs the pass expand-exchanges")
    # What stays in its thread is only renamed or selected, and gains nothing from packing.
    parts, lane = span([] if plan.is_local else plan.packed), code.linear(kernel.thread, plan.lanes)

    def held(first: int) -> Reg:
        elements = [tile.get(first | part, tile[0]) for part in parts]  # Anything may stand in for padding.
        return code.pack(elements) if len(parts) > 1 else elements[0]

    def select(bit: int, if_set: Reg, if_clear: Reg) -> Reg:
        return code.select(code.compare("ne", code.bitwise("and", kernel.thread, bit), 0), if_set, if_clear)

    word = plan.apply(
        held, select, lambda x, distance: code.shuffle("idx", x, code.bitwise("xor", lane, distance))
    )
    return {r: code.unpack(word(r & ~parts[-1]), type)[parts.index(r & parts[-1])] for r in target.registers}


def _flip(kernel: GpuKernel, op: ir.FlipOp) -> Tile:
    code, tile, layout = kernel.code, kernel.tiles[op.source], kernel.layout_of(op.source)
    if op.bits & union(layout.warps):
        raise CompilationError("a flip between warps needs the pass expand-exchanges")
    distance = sum(1 << bit for bit, basis in enumerate(layout.lanes) if basis & op.bits)
    moved = {register: tile[register ^ op.bits & layout.register_mask] for register in tile}
    return (
        {r: code.shuffle("bfly", x, code.constant(distance)) for r, x in moved.items()} if distance else moved
    )


def _put(kernel: GpuKernel, op: ir.PutOp) -> None:
    layout = kernel.layout_of(op.value)
    memory = SharedLayout(layout.shape, op.offsets)
    write_shared(
        kernel, layout, kernel.tiles[op.value], memory, kernel.scalar(op.scratch), (op.rounds, op.round)
    )


def _get(kernel: GpuKernel, op: ir.GetOp) -> Tile:
    layout, earlier = kernel.layout_of(op.result), {} if op.earlier is None else kernel.tiles[op.earlier]
    memory, base = SharedLayout(layout.shape, op.offsets), kernel.scalar(op.scratch)
    type = type_of(op.result)
    origin = Origin(memory.offset(op.flip) * ir.size_of(type))
    return earlier | read_shared(kernel, layout, type, memory, base, origin, (op.rounds, op.round), op.peer)


def _address(kernel: GpuKernel, op: ir.ScratchAccess, index: Reg, type: str) -> Reg:
    return kernel.code.add(kernel.scalar(op.scratch), kernel.code.mul(index, ir.size_of(type)))


def _spill(kernel: GpuKernel, op: ir.SpillOp) -> None:
    code, layout, type = kernel.code, kernel.layout_of(op.value), type_of(op.value)
    suffix, _ = word_form(type, 1)
    for register, value in kernel.tiles[op.value].items():
        index = code.add(kernel.flat_index(layout, register, op.strides), op.start)
        base, address = split_address(_address(kernel, op, index, type), 0)
        active = code.both(kernel.is_owner(layout), kernel.is_inside(layout, register))
        kernel.guarded(active, f"st.shared{suffix} {address}, $1;", [], base, *code.to_words([value]))


def _fetch(kernel: GpuKernel, op: ir.FetchOp) -> Tile:
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    (suffix, words), indices = word_form(type, 1), None if op.indices is None else kernel.tiles[op.indices]
    strides = [0 if indices and axis == op.axis else stride for axis, stride in enumerate(op.strides)]
    tile = {}
    for register in layout.registers:
        index = code.add(kernel.flat_index(layout, register, strides), op.start)
        if indices:
            clamped = code.intrinsic("umin", indices[register], code.constant(op.last))
            index = code.add(index, code.mul(clamped, op.strides[op.axis]))
        base, address = split_address(_address(kernel, op, index, type), 1)
        inside, zero = kernel.is_inside(layout, register), [code.constant(0, words[0])]
        loaded = kernel.guarded(inside, f"ld.shared{suffix} $0, {address};", words, base, otherwise=zero)
        (tile[register],) = code.from_words(loaded, type, 1)
    return tile


def _count(kernel: GpuKernel, op: ir.CountOp) -> None:
    code, layout = kernel.code, kernel.layout_of(op.value)
    for register, value in kernel.tiles[op.value].items():
        counted = code.both(kernel.is_inside(layout, register), code.compare("ult", value, op.bins))
        active = code.both(kernel.is_owner(layout), counted)
        kernel.guarded(active, "red.shared.add.u32 [$0], 1;", [], _address(kernel, op, value, "i32"))


RULES: Rules = {
    ir.ConvertOp: _convert,
    ir.FlipOp: _flip,
    ir.ScratchOp: lambda kernel, op: {0: kernel.shared_address(op)},
    ir.PutOp: _put,
    ir.GetOp: _get,
    ir.SpillOp: _spill,
    ir.FetchOp: _fetch,
    ir.CountOp: _count,
}
