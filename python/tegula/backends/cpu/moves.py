"""Writes tiles to scratch memory and to arrays, transposing in registers where axes disagree."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tegula import ir
from tegula.analysis.address.strides import Step, source_axes
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.folding import flattened, long_axis
from tegula.backends.cpu.interior import Interior
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Varying
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.scratch import Held
from tegula.backends.cpu.shuffles import interleaved, transposed, transposed_in_pieces

Conversion = Callable[[ir.Value], ir.Value]
_MOST_JOINED = 8
_PIECE_BYTES = 16  # Shuffles of narrow elements are cheap only within this.


def fill(
    kernel: KernelState,
    target: Held,
    tile: ir.Value,
    convert: Conversion | None = None,
    live: Sequence[Int] = (),
) -> None:
    """Evaluates `tile` into `target`, at least up to the `live` sizes."""
    shape, lanes = target.shape, kernel.lanes_for([tile])
    natural, inner = kernel.natural_axis(tile), target.inner_axis
    if (axis := long_axis(target, lanes // 2)) is not None and natural in (None, axis):
        _fill_interleaved(kernel, target, [tile], axis, lambda nest, at: _converted(nest, tile, at, convert))
        return
    if natural is None or inner is None or natural == inner:
        axis = inner
    elif (
        min(shape[natural], shape[inner]) >= block_size(kernel, target.element)
        and target.element != "i1"
        and target.strides[inner] == ir.size_of(target.element)
    ):
        _transpose(kernel, *in_memory(kernel, tile, natural, target.element, convert, live), natural, target)
        return
    else:
        axis = max(natural, inner, key=lambda axis: shape[axis])
    in_versions(
        kernel, [tile], lambda nest: _fill_along(nest, target, tile, convert, axis, lanes, live), axis=axis
    )


def _converted(nest: Nest, tile: ir.Value, index: Index, convert: Conversion | None) -> ir.Value:
    return convert(nest.dense(tile, index)) if convert else nest.dense(tile, index)


def _fill_interleaved(
    kernel: KernelState,
    target: Held,
    roots: list[ir.Value],
    axis: int,
    read: Callable[[Nest, Index], ir.Value],
) -> None:
    """Reads a vector along `axis` for each element of the axes after it, and writes them as one row."""
    outer, group = target.shape[: axis + 1], target.shape[axis + 1 :]
    count = math.prod(group)
    row = replace(target, shape=outer, strides=(*target.strides[:axis], ir.size_of(target.element)))

    def build(nest: Nest) -> None:
        def write(index: Index) -> None:
            places = (index._replace(coordinates=index.coordinates + at) for at in np.ndindex(group))
            vector = interleaved(kernel.code, [read(nest, place) for place in places])
            start = index.moved(axis, kernel.code.mul(index.coordinates[axis], count))
            at = start._replace(width=index.width * count, valid=index.valid * count)
            kernel.scratch.write(row, at, Varying(vector))

        nest.everywhere(outer, axis, kernel.lanes_for(roots), write)

    in_versions(kernel, roots, build)


def _fill_along(
    nest: Nest,
    target: Held,
    tile: ir.Value,
    convert: Conversion | None,
    axis: int | None,
    lanes: int,
    live: Sequence[Int] = (),
) -> None:
    def write(index: Index) -> None:
        value = Varying(convert(nest.dense(tile, index))) if convert else nest.lanes(tile, index)
        nest.kernel.scratch.write(target, index, value)

    if flat := flattened(nest, [tile], lanes, target):
        nest.everywhere(flat, len(flat) - 1, lanes, write)
    else:
        nest.everywhere(target.shape, axis, lanes, write, live)


def block_size(kernel: KernelState, element: str) -> int:
    return kernel.code.machine.vector_bytes // max(4, ir.size_of(element))


def transpose_block(
    code: CpuBuilder,
    element: str,
    size: int,
    source: ir.Value,
    source_stride: Int,
    target: ir.Value,
    target_stride: Int,
) -> None:
    """Transposes `size` by `size` elements. Strides are in bytes."""

    def body(source: ir.Value, source_stride: ir.Value, target: ir.Value, target_stride: ir.Value) -> None:
        def read(row: int, column: Int, count: int) -> ir.Value:
            offset = code.add(code.mul(source_stride, row), code.mul(column, ir.size_of(element)))
            return code.load(code.pointer(offset, source), element, count)

        def write(first: Int, rows: list[ir.Value]) -> None:
            for at, row in enumerate(rows):
                code.store(code.pointer(code.mul(target_stride, code.add(first, at)), target), row)

        def strip(column: Int, _: object) -> None:
            rows = [read(row, column, piece) for row in range(size)]
            if size > piece:
                rows = [
                    code.shuffle(*pair, range(size)) for pair in zip(rows[:piece], rows[piece:], strict=True)
                ]
            write(column, transposed_in_pieces(code, rows))

        piece = min(size, _PIECE_BYTES // ir.size_of(element))
        if ir.size_of(element) < 4:
            code.repeat(0, size, piece, strip)
        else:
            write(0, transposed(code, [read(row, 0, size) for row in range(size)]))

    arguments = source, code.integer(source_stride), target, code.integer(target_stride)
    code.call_shared(("transpose", element, size), arguments, body)


def _transpose(kernel: KernelState, source: ir.Value, strides: list[Int], across: int, target: Held) -> None:
    """From memory that is contiguous `across`."""
    code, scratch, shape = kernel.code, kernel.scratch, target.shape
    along, size = target.inner_axis, block_size(kernel, target.element)
    assert along is not None
    most_bytes = min(2 * _PIECE_BYTES, code.machine.vector_bytes)
    while 2 * size <= min(shape[across], shape[along], most_bytes // ir.size_of(target.element)):
        size *= 2

    def block(row: Index, i: Int, j: Int) -> None:
        # The last block steps back to end at the edge, and copies some elements again.
        at = row.moved(across, code.min(i, shape[across] - size)).moved(
            along, code.min(j, shape[along] - size)
        )
        begin = code.pointer(functools.reduce(code.add, map(code.mul, at.coordinates, strides)), source)
        end = scratch.pointer(target, at.coordinates)
        transpose_block(code, target.element, size, begin, strides[along], end, target.strides[across])

    def plane(row: Index) -> None:
        def strip(j: Int, _: object) -> None:
            code.repeat(0, shape[across], size, lambda i, _: block(row, i, j))

        code.repeat(0, shape[along], size, strip)

    Nest(kernel).rows(shape, [across, along], plane)


def source_load(kernel: KernelState, tile: ir.Value) -> tuple[ir.LoadOp, list[int | None]] | None:
    """The fused load that `tile` is, up to the order of its axes, and the load's axis behind each."""
    axes: list[int | None] = list(range(len(ir.shape_of(tile))))
    while tile not in kernel.held and (op := ir.producer_of(tile)) is not None:
        if isinstance(op, ir.LoadOp):
            return op, axes
        if (
            not isinstance(op, ir.ShapeOp)
            or isinstance(op, ir.BroadcastOp)
            or (renamed := source_axes(op)) is None
        ):
            break
        tile, axes = op.source, [None if axis is None else renamed[axis] for axis in axes]
    return None


def renamed_held(kernel: KernelState, tile: ir.Value) -> Held | None:
    """Where `tile` lies, if it is a held one up to the order of its axes."""
    op = ir.producer_of(tile)
    if tile in kernel.held or not isinstance(op, ir.PermuteOp):
        return kernel.held.get(tile)
    held = renamed_held(kernel, op.source)
    return held and replace(held, shape=ir.shape_of(tile), strides=tuple(held.strides[x] for x in op.order))


def in_memory(
    kernel: KernelState,
    tile: ir.Value,
    inner: int,
    element: str,
    convert: Conversion | None,
    live: Sequence[Int] = (),
) -> tuple[ir.Value, list[Int]]:
    """A pointer to `tile`, contiguous along `inner`, and its strides in bytes.

    A tile that is already held, or that is the interior of a plain load, is used where it lies.
    """
    code, scratch, shape = kernel.code, kernel.scratch, ir.shape_of(tile)
    held = renamed_held(kernel, tile)
    if held and not convert and (held.strides[inner] == ir.size_of(element) or shape[inner] == 1):
        return scratch.pointer(held), list(held.strides)
    copy = scratch.allocate(element, shape, inner_axis=inner)
    found = source_load(kernel, tile) if not convert else None
    if found and (axis := found[1][inner]) is not None:
        (load, axes), strides = found, kernel.plan.strides.of(found[0].pointer)
        interior = Interior(kernel, [tile])
        if strides[axis] == 1 and Step.IRREGULAR not in strides and interior.is_complete:
            outer = [position for position in range(len(shape)) if position != inner]

            def borrow() -> list[ir.Value]:
                first, moves = corner_and_strides(Nest(kernel, interior), load.pointer)
                steps = [0 if (behind := axes[position]) is None else moves[behind] for position in outer]
                return [code.pointer(first), *map(code.integer, steps)]

            def gather() -> list[ir.Value]:
                _fill_along(Nest(kernel), copy, tile, None, inner, kernel.lanes_for([tile]), live)
                return [scratch.pointer(copy), *(code.integer(copy.strides[position]) for position in outer)]

            pointer, *steps = code.choose(interior.holds, borrow, gather)
            steps.insert(inner, ir.size_of(element))
            return pointer, steps
    fill(kernel, copy, tile, convert, live)
    return scratch.pointer(copy), list(copy.strides)


def corner_and_strides(nest: Nest, pointers: ir.Value) -> tuple[ir.Value, list[Int]]:
    """The first address of a pointer tile, and the bytes to its neighbour along each axis."""
    shape = ir.shape_of(pointers)
    corner = Index((0,) * len(shape))
    first = nest.dense(pointers, corner)
    size = ir.size_of(ir.pointee_of(ir.element_of(pointers)))
    return first, [
        stride * size
        if isinstance(stride, int)
        else nest.code.sub(nest.dense(pointers, corner.moved(axis, 1)), first)
        for axis, stride in enumerate(nest.kernel.plan.strides.of(pointers))
    ]


def step_addresses(nest: Nest, roots: Sequence[ir.Value]) -> None:
    """Has `nest` find regular addresses from their corner. Each 32-bit offset would be widened by itself."""
    kernel = nest.kernel
    if not nest.interior or not nest.interior.is_complete:
        return
    for tile, _ in kernel.fused_tree(roots):
        load = None if tile in kernel.held else ir.producer_of(tile)
        if isinstance(load, ir.LoadOp):
            strides = kernel.plan.strides.of(load.pointer)
            if 1 in strides and Step.IRREGULAR not in strides:
                nest.corners[load.pointer] = corner_and_strides(nest, load.pointer)


def lower_concat(kernel: KernelState, op: ir.ConcatOp) -> None:
    target, axis = kernel.allocate(op.result), op.axis
    starts, middle = [0] * len(target.shape), ir.shape_of(op.first)[axis]

    def read(nest: Nest, index: Index) -> ir.Value:
        at = index.coordinates[axis]
        return (
            nest.dense(op.first, index)
            if at < middle
            else nest.dense(op.second, index.moved(axis, at - middle))
        )

    if (along := long_axis(target, _MOST_JOINED)) is not None and along < axis:
        _fill_interleaved(kernel, target, [op.first, op.second], along, read)
    else:
        for part in (op.first, op.second):
            fill(kernel, target.part(starts, [1] * len(starts), ir.shape_of(part)), part)
            starts[axis] += middle
    kernel.held[op.result] = target


def assign_all(kernel: KernelState, targets: Sequence[Held], tiles: Sequence[ir.Value]) -> None:
    """Writes each tile to its target as if all were read first, as the end of a loop's body needs."""
    moves = [
        (target, tile) for target, tile in zip(targets, tiles, strict=True) if kernel.held.get(tile) != target
    ]
    reads = [
        {
            (kernel.held[leaf].allocation, aligned)
            for leaf, aligned in kernel.fused_tree([tile])
            if leaf in kernel.held
        }
        for _, tile in moves
    ]
    postponed = []
    for position, (target, tile) in enumerate(moves):
        read_later = any(read is target.allocation for later in reads[position + 1 :] for read, _ in later)
        if read_later or (target.allocation, False) in reads[position]:
            staged = kernel.scratch.allocate(target.element, target.shape, inner_axis=target.inner_axis)
            postponed.append((target, staged))
            target = staged
        fill(kernel, target, tile)
    for target, staged in postponed:
        copy(kernel, target, staged)


def copy(kernel: KernelState, target: Held, source: Held) -> None:
    """Between two whole tiles that are laid out alike."""
    count = source.allocation.size // ir.size_of(source.element)
    flat = [
        replace(held, element="i8" if held.element == "i1" else held.element).reshaped((count,))
        for held in (target, source)
    ]
    scratch, lanes = kernel.scratch, block_size(kernel, source.element)
    Nest(kernel).everywhere(
        (count,), 0, lanes, lambda at: scratch.write(flat[0], at, scratch.read(flat[1], at))
    )
