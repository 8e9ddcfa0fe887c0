"""The tensor memory accelerator."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tegula import ir
from tegula.backends.gpu.layouts.encoding import bytes_of, contents_of
from tegula.backends.gpu.marks import MULTICAST, SIGNALS
from tegula.backends.gpu.passes.async_copies import names_rows, sliced_axis
from tegula.backends.nvidia.architectures import LANES, MOST_ELEMENTS, TENSOR_MAP_BYTES
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.mbarriers import every_block, issue_each
from tegula.backends.nvidia.lowering.tensor_maps import box_of
from tegula.backends.nvidia.lowering.view_copies import MappedView, ViewBlock
from tegula.backends.nvidia.passes.use_tma import Need, tests_on

# The values of two fields, from the PTX ISA's "tensormap.replace".
_ELEMENT_CODES = {"i16": 1, "i32": 2, "i64": 4, "f16": 6, "f32": 7, "f64": 9, "bf16": 10}
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}
_SCATTER = (
    f"cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [$0, {operand_list(2, 5)}], [$1];"
)
_BEYOND_ONE = 256
"""A coordinate that is aligned for every element type, and outside an axis of size one."""


def _tensor_map(kernel: GpuKernel, op: ir.TensorMapOp) -> Tile:
    code, maps = kernel.code, kernel.tensor_maps
    if op.draft is None:
        return {0: code.pure("llvm.ptrtoint", "i64", kernel.hidden_parameters[maps.positions[op]])}
    block = code.constant(0, "i64")
    for axis in "zyx":
        count, index = (code.resize(kernel.special(f"{name}.{axis}"), "i64") for name in ("nctaid", "ctaid"))
        block = code.add(code.mul(block, count), index)
    offset = code.add(code.mul(block, maps.scratch_bytes), TENSOR_MAP_BYTES * maps.built.index(op))
    address = code.add(kernel.hidden_parameters[len(maps.passed)], offset)
    builds = code.compare("ult", kernel.thread, LANES)
    if any(Need.VIEW in tests_on(user) for user in ir.users_of(op.result)):
        builds = code.both(builds, MappedView(kernel, op).fits_map())
    draft = kernel.scalar(op.draft)
    code.branch(builds, lambda: _build_map(kernel, op, draft, address))
    return {0: address}


def _is_empty(kernel: GpuKernel, size: Reg) -> Reg:
    return kernel.code.compare("slt", size, 1)


def _build_map(kernel: GpuKernel, op: ir.TensorMapOp, draft: Reg, address: Reg) -> None:
    """One warp drafts the map in shared memory, and publishes it."""
    code, view, known = kernel.code, op.maker, box_of(op)
    rank, size = len(known["box"]), ir.size_of(known["element"])
    code.assembly(
        "st.shared.b32 [$0], 0;\n\tbar.warp.sync 0xffffffff;", [], code.add(draft, code.mul(kernel.thread, 4))
    )
    first = code.compare("eq", kernel.thread, 0)

    def put(field: str, value: Reg | int, axis: int | None = None) -> None:
        registers = [value] if isinstance(value, Reg) else []
        bits = 64 if registers and registers[0].type == "i64" else 32
        operands = ("" if axis is None else f"{axis}, ") + ("$1" if registers else str(value))
        kernel.guarded(
            first,
            f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], {operands};",
            [],
            draft,
            *registers,
        )

    put("global_address", kernel.scalar(view.base))
    put("rank", rank - 1)
    for axis in range(rank):
        put("box_dim", known["box"][-1 - axis], axis)
        extent = kernel.scalar(view.sizes[-1 - axis])
        put(
            "global_dim",
            code.resize(code.select(_is_empty(kernel, extent), code.constant(1, extent.type), extent), "i32"),
            axis,
        )
        put("element_stride", 1, axis)
        if axis:
            put("global_stride", code.mul(kernel.scalar(view.strides[-1 - axis]), size), axis - 1)
    put("elemtype", _ELEMENT_CODES.get(known["element"], 0))
    put("interleave_layout", 0)
    put("swizzle_mode", _SWIZZLE_CODES[known["swizzle"]])
    put("fill_mode", int(known["fill"] == "nan"))
    code.assembly(
        "bar.warp.sync 0xffffffff;\n\t"
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
        "[$0], [$1], 128;\n\t"
        "fence.proxy.tensormap::generic.acquire.gpu [$0], 128;\n\t"
        "cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 0;",
        [],
        address,
        draft,
    )


def _coordinate(kernel: GpuKernel, op: ir.TMAAccess, axis: int, at: Reg) -> Reg:
    if Need.FILLED not in tests_on(op):
        return at
    is_empty = _is_empty(kernel, kernel.scalar(op.tensor_map.maker.sizes[axis]))
    return kernel.code.select(is_empty, kernel.code.constant(_BEYOND_ONE), at)


def _row_groups(kernel: GpuKernel, op: ir.TMAAccess) -> Iterator[tuple[Reg, list[Reg]]]:
    """For each four rows that a thread names: how far into a panel they lie, and their numbers."""
    code, layout = kernel.code, kernel.layout_of(op.offsets[0])
    rows = {register: _coordinate(kernel, op, 0, x) for register, x in kernel.tiles[op.offsets[0]].items()}
    if op.writes:  # TMA refuses to store at a negative coordinate.
        rows = {
            register: code.intrinsic("umin", x, code.constant(MOST_ELEMENTS - 1))
            for register, x in rows.items()
        }
    for first in layout.registers[::4]:
        offset = code.mul(kernel.coordinate(layout, first, 0), op.tensor_map.width)
        yield offset, [rows[first + row] for row in range(4)]


def _boxes(kernel: GpuKernel, op: ir.TMAAccess) -> Iterator[list[Reg]]:
    """For each copy: its address in the buffer, then its coordinates from the innermost axis."""
    element, memory = contents_of(op.buffer)
    code, size, width = kernel.code, ir.size_of(element), op.tensor_map.width
    *outer, inner = (_coordinate(kernel, op, axis, kernel.scalar(x)) for axis, x in enumerate(op.offsets))
    start = kernel.scalar(op.buffer)
    if blocks := ir.attribute_of(op, MULTICAST):
        axis, panel_bytes = sliced_axis(memory.shape), math.prod(memory.shape[:-1]) * width
        outer[axis] = code.add(outer[axis], code.mul(kernel.block_id(), memory.shape[axis] // blocks))
        start = code.add(start, code.mul(kernel.block_id(), panel_bytes // blocks))
    for offset, rest in _row_groups(kernel, op) if names_rows(op) else [(code.constant(0), outer[::-1])]:
        for column in range(0, memory.shape[-1], width // size):
            address = code.add(code.add(start, offset), memory.offset(column) * size)
            yield [address, code.add(inner, column), *rest]


def _by_row_owners(kernel: GpuKernel, op: ir.TMAAccess, text: str, *first: Reg, enabled: Reg) -> None:
    code = kernel.code

    def start() -> None:
        for box in _boxes(kernel, op):
            code.assembly(text, [], *first, *box)

    code.branch(code.both(kernel.is_owner(kernel.layout_of(op.offsets[0])), enabled), start)


def _load(kernel: GpuKernel, op: ir.TMALoadOp) -> None:
    mbarrier, enabled, rank = kernel.scalar(op.mbarrier), kernel.scalar(op.enabled), len(op.offsets)
    signalled, filled, form, mask = "shared::cta", "shared::cta", "", []
    if MULTICAST in op.attributes:
        filled, form, mask = "shared::cluster", ".multicast::cluster", [every_block(kernel)]
    elif SIGNALS in op.attributes:
        signalled = filled = "shared::cluster"
        mbarrier, form = kernel.in_block(0, mbarrier), ".cta_group::2"
    expect = f"mbarrier.arrive.expect_tx.{signalled}.b64 _, [$0], {bytes_of(op.buffer)};", [mbarrier]
    if names_rows(op):
        opcode = f"cp.async.bulk.tensor.2d.{filled}.global.tile::gather4.mbarrier::complete_tx::bytes{form}"
        issue_each(kernel, [expect], enabled)
        text = f"{opcode} [$2], [$0, {operand_list(3, 5)}], [$1];"
        _by_row_owners(kernel, op, text, kernel.scalar(op.map), mbarrier, enabled=enabled)
        return
    opcode = f"cp.async.bulk.tensor.{rank}d.{filled}.global.mbarrier::complete_tx::bytes{form}"
    text = f"{opcode} [$2], [$0, {operand_list(3, rank)}], [$1]{f', ${3 + rank}' if mask else ''};"
    loads = [(text, [kernel.scalar(op.map), mbarrier, *box, *mask]) for box in _boxes(kernel, op)]
    issue_each(kernel, [expect, *loads], enabled)


def _store(kernel: GpuKernel, op: ir.TMAStoreOp) -> None:
    if names_rows(op):
        _by_row_owners(kernel, op, _SCATTER, kernel.scalar(op.map), enabled=kernel.code.constant(1, "i1"))
        kernel.code.assembly("cp.async.bulk.commit_group;", [])
        return
    opcode = f"cp.async.bulk.tensor.{len(op.offsets)}d.global.shared::cta.bulk_group"
    text = f"{opcode} [$0, {operand_list(2, len(op.offsets))}], [$1];"
    stores = [(text, [kernel.scalar(op.map), *box]) for box in _boxes(kernel, op)]
    block = ViewBlock(kernel, op)
    fits = block.suits_tma()
    issue_each(kernel, [*stores, ("cp.async.bulk.commit_group;", [])], fits)
    if fits.number != 1:
        kernel.code.branch(kernel.code.negate(fits), block.store)


def _wait_stores(kernel: GpuKernel, op: ir.WaitStoresOp) -> None:
    kernel.code.assembly(f"cp.async.bulk.wait_group{'' if op.written else '.read'} 0;", [])


RULES: Rules = {
    ir.MakeViewOp: lambda kernel, op: None,  # Its users read its operands.
    ir.TensorMapOp: _tensor_map,
    ir.TMALoadOp: _load,
    ir.TMAStoreOp: _store,
    ir.SuitsTMAOp: lambda kernel, op: {0: ViewBlock(kernel, op).suits_tma()},
    ir.LoadBlockOp: lambda kernel, op: ViewBlock(kernel, op).load(),
    ir.WaitStoresOp: _wait_stores,
}
