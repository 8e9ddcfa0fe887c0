"""`tile.store`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tegula import ir
from tegula.backends.cpu import access
from tegula.backends.cpu.code import Int, vector_type
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.folding import flattened
from tegula.backends.cpu.interior import Interior
from tegula.backends.cpu.kernel_state import KernelState, last_axis
from tegula.backends.cpu.lanes import Index, Linear, Varying
from tegula.backends.cpu.line_copies import copy_lines, is_copy_of_lines
from tegula.backends.cpu.lookahead import fetch_next_row, gathered_rows
from tegula.backends.cpu.mixed_axes import loads_along
from tegula.backends.cpu.moves import corner_and_strides, fill, renamed_held
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.plan import ADDS
from tegula.backends.cpu.proofs import Prover
from tegula.backends.cpu.shuffles import interleaved
from tegula.backends.cpu.splits import likely_row_axis
from tegula.backends.cpu.store_groups import spread_axis
from tegula.backends.cpu.streaming import bypasses_caches, suits_streaming


def _row_of(kernel: KernelState, access: ir.PlainAccess) -> tuple[Int, int, Any]:
    """The first address and the bytes of a row of neighbouring elements, and whether no offset overflows."""
    code, pointers = kernel.code, access.pointer
    (count,), size = ir.shape_of(pointers), ir.size_of(ir.pointee_of(ir.element_of(pointers)))
    first, last = (Nest(kernel).dense(pointers, Index((at,))) for at in (0, count - 1))
    return first, count * size, code.test("eq", code.sub(last, first), (count - 1) * size)


def _compare_addresses(kernel: KernelState, stores: list[ir.StoreOp], load: ir.LoadOp) -> tuple[Any, Any]:
    """Run-time tests: whether the load may stay fused, and whether it shares no byte with the stores."""
    code, plan = kernel.code, kernel.plan
    if plan.is_read_in_step(load) and all(plan.is_plain_row(op.pointer) for op in (load, *stores)):
        (start, size, is_row), (source, source_size, also_row) = (
            _row_of(kernel, op) for op in (*stores, load)
        )
        # Unsigned, so that one comparison says that the store starts outside (-size, source_size).
        apart = code.test("ule", size + source_size - 1, code.add(code.sub(start, source), size - 1))
        safe = code.op(ir.OrIOp, apart, code.compare("eq", start, source)) if size == source_size else apart
        return code.all_of([is_row, also_row, safe]), apart
    prover = Prover(kernel, load.pointer)
    read = prover.extent(load.pointer)
    apart = code.all_of(
        [prover.are_apart(read, Prover(kernel, op.pointer).extent(op.pointer)) for op in stores]
    )
    return apart, apart


def lower_store(kernel: KernelState, op: ir.StoreOp) -> None:
    """Views of one storage seldom touch the same bytes, so loads are held only if their addresses do."""
    if op in kernel.plan.host:
        return
    code, loads, stores = (
        kernel.code,
        kernel.plan.tested_by.get(op, []),
        kernel.plan.interleaved.get(op, [op]),
    )
    tests = [_compare_addresses(kernel, stores, load) for load in loads]

    def lower(may_stream: Any) -> None:
        if len(stores) > 1:
            _lower_group(kernel, stores)
        else:
            _lower_store(kernel, op, may_stream)

    def hold_loads_first() -> None:
        for load in loads:
            held = kernel.scratch.allocate(
                lowered_element(ir.element_of(load.result)), ir.shape_of(load.result)
            )
            fill(kernel, held, load.result)
            kernel.held[load.result] = held
        lower(may_stream=False)
        for load in loads:
            del kernel.held[load.result]

    is_safe, are_apart = (code.all_of([test[part] for test in tests]) for part in (0, 1))
    code.choose(is_safe, lambda: lower(are_apart), hold_loads_first)


def _lower_group(kernel: KernelState, group: list[ir.StoreOp]) -> None:
    """Writes whole rows, if each store is one element past the one before, and no two share a place."""
    code, count, last = kernel.code, len(group), group[-1]
    axis, size = spread_axis(kernel.plan.strides, last), ir.size_of(ir.element_of(last.value))
    (corner, strides), *others = (corner_and_strides(Nest(kernel), op.pointer) for op in group)
    tests = [code.test("eq", code.rem(stride, count * size), 0) for stride in strides]
    tests += [code.test("sle", 0, stride) for stride in strides]
    for number, (start, steps) in enumerate(others, 1):
        tests += map(partial(code.test, "eq"), [start, *steps], [code.add(corner, number * size), *strides])

    def write(nest: Nest, index: Index) -> None:
        kernel.prefetcher.in_nest(last, index)
        first = nest.dense(group[0].pointer, Index(index.coordinates))
        masks = [
            access.active_lanes(code, index, nest.mask(op.mask, index) if op.mask else None) for op in group
        ]
        every = code.constant(1, vector_type("i1", index.width))
        mask = Varying(interleaved(code, [x or every for x in masks])) if any(masks) else None
        values = Varying(interleaved(code, [nest.dense(op.value, index) for op in group]))
        row = Index(index.coordinates, axis, count * index.width, count * index.width)
        access.store(code, Linear(first, size), values, row, mask)

    def build(nest: Nest) -> None:
        lanes = kernel.lanes_for([op.value for op in group])
        nest.everywhere(ir.shape_of(last.pointer), axis, lanes, partial(write, nest))

    def in_turn() -> None:
        for op in group:
            _lower_store(kernel, op)

    code.choose(
        code.all_of(tests), lambda: in_versions(kernel, [], build, group, axis, may_run=False), in_turn
    )


def writer(kernel: KernelState, op: ir.StoreOp, may_stream: Any = True) -> Callable[[Nest, Index], None]:
    """What stores one vector, in any nest of the store's shape."""
    streams = may_stream is not False and bypasses_caches(kernel, op)
    if streams is not False:
        streams = kernel.code.all_of([streams, may_stream])

    def write(nest: Nest, index: Index) -> None:
        active = nest.mask(op.mask, index) if op.mask else None
        address, value = nest.lanes(op.pointer, index), nest.lanes(op.value, index)
        if ADDS in op.attributes:
            access.add(kernel.code, address, value, index, active)
        elif streams is False or nest.runs:
            access.store(kernel.code, address, value, index, active)
        else:
            wanted = kernel.code.all_of([streams, suits_streaming(nest, op, index)])
            access.stream(kernel.code, address, value, index, active, wanted)

    return write


def _lower_store(kernel: KernelState, op: ir.StoreOp, may_stream: Any = True) -> None:
    with loads_along(kernel, [op.value], kernel.plan.strides.contiguous_axis(op.pointer)):
        _emit_store(kernel, op, may_stream)


def _emit_store(kernel: KernelState, op: ir.StoreOp, may_stream: Any) -> None:
    pointers, tile, mask = op.pointer, op.value, op.mask
    shape = ir.shape_of(tile)
    contiguous, natural = likely_row_axis(kernel.plan.strides, pointers), kernel.natural_axis(tile)
    axis = next((axis for axis in (contiguous, natural) if axis is not None), last_axis(shape))
    before = kernel.held.get(tile)
    if axis is not None and natural not in (None, axis) and min(shape[axis], shape[natural or 0]) >= 4:
        staged = kernel.scratch.allocate(lowered_element(ir.element_of(tile)), shape, inner_axis=axis)
        fill(kernel, staged, tile)
        kernel.held[tile] = staged
    elif renamed := renamed_held(kernel, tile):
        kernel.held[tile] = renamed

    riders = kernel.plan.riders.get(op, [])
    writers = [*(writer(kernel, rider) for rider in riders), writer(kernel, op, may_stream)]

    gathered = gathered_rows(kernel, tile) if axis == 1 else []

    def build(nest: Nest) -> None:
        if axis is not None and not riders and is_copy_of_lines(nest, op, axis):
            copy_lines(nest, op, axis, may_stream)
            return

        def write(index: Index) -> None:
            kernel.prefetcher.in_nest(op, index)
            for load in gathered:
                fetch_next_row(nest, load, index)
            for each in writers:
                each(nest, index)

        is_trimmed = mask and shape and not nest.interior and all(x.mask and x.mask == mask for x in riders)
        live = Interior(kernel, []).live_sizes(mask) if mask and is_trimmed else ()
        lanes = kernel.lanes_for([tile, *(rider.value for rider in riders)])
        if flat := flattened(nest, list(op.operands), lanes):
            nest.everywhere(flat, len(flat) - 1, lanes, write)
        else:
            nest.everywhere(shape, axis, lanes, write, live)

    if shape:
        in_versions(kernel, [], build, [*riders, op], axis)
    else:
        build(Nest(kernel))
    kernel.held.pop(tile, None)
    if before:
        kernel.held[tile] = before
