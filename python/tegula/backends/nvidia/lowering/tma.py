"""The tensor memory accelerator."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tegula import ir
from tegula.backends.gpu.layouts.encoding import bytes_of, contents_of
from tegula.backends.gpu.marks import MULTICAST, SIGNALS
from tegula.backends.gpu.passes.async_copies import sliced_axis
from tegula.backends.nvidia.architectures import LANES, TENSOR_MAP_BYTES
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.mbarriers import every_block, issue_each
from tegula.backends.nvidia.lowering.tensor_maps import box_of
from tegula.backends.nvidia.lowering.view_copies import MappedView, ViewBlock
from tegula.backends.nvidia.passes.use_tma import Need, tests_on
from tegula.backends.nvidia.swizzles import row_width

# The values of two fields, from the PTX ISA's "tensormap.replace".
_ELEMENT_CODES = {"i16": 1, "i32": 2, "i64": 4, "f16": 6, "f32": 7, "f64": 9, "bf16": 10}
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}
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


def _boxes(kernel: GpuKernel, op: ir.TMAAccess) -> Iterator[list[Reg]]:
    """For each panel of a buffer: its address, then its coordinates from the innermost axis."""
    element, memory = contents_of(op.buffer)
    code, size, offsets = kernel.code, ir.size_of(element), [*map(kernel.scalar, op.offsets)]
    if Need.FILLED in tests_on(op):
        empty = (_is_empty(kernel, kernel.scalar(each)) for each in op.tensor_map.maker.sizes)
        offsets = [
            code.select(is_empty, code.constant(_BEYOND_ONE), at)
            for is_empty, at in zip(empty, offsets, strict=True)
        ]
    *outer, inner = offsets
    start, width = kernel.scalar(op.buffer), row_width(memory.shape, size, -1)
    if blocks := ir.attribute_of(op, MULTICAST):
        axis, panel_bytes = sliced_axis(memory.shape), math.prod(memory.shape[:-1]) * width
        outer[axis] = code.add(outer[axis], code.mul(kernel.block_id(), memory.shape[axis] // blocks))
        start = code.add(start, code.mul(kernel.block_id(), panel_bytes // blocks))
    for column in range(0, memory.shape[-1], width // size):
        yield [code.add(start, memory.offset(column) * size), code.add(inner, column), *reversed(outer)]


def _load(kernel: GpuKernel, op: ir.TMALoadOp) -> None:
    mbarrier, enabled, rank = kernel.scalar(op.mbarrier), kernel.scalar(op.enabled), len(op.offsets)
    signalled, filled, form, mask = "shared::cta", "shared::cta", "", []
    if MULTICAST in op.attributes:
        filled, form, mask = "shared::cluster", ".multicast::cluster", [every_block(kernel)]
    elif SIGNALS in op.attributes:
        signalled = filled = "shared::cluster"
        mbarrier, form = kernel.in_block(0, mbarrier), ".cta_group::2"
    expect = f"mbarrier.arrive.expect_tx.{signalled}.b64 _, [$0], {bytes_of(op.buffer)};", [mbarrier]
    opcode = f"cp.async.bulk.tensor.{rank}d.{filled}.global.mbarrier::complete_tx::bytes{form}"
    text = f"{opcode} [$2], [$0, {operand_list(3, rank)}], [$1]{f', ${3 + rank}' if mask else ''};"
    loads = [(text, [kernel.scalar(op.map), mbarrier, *box, *mask]) for box in _boxes(kernel, op)]
    issue_each(kernel, [expect, *loads], enabled)


def _store(kernel: GpuKernel, op: ir.TMAStoreOp) -> None:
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
