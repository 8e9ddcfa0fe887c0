"""Stores a held tile a cache line at a time. With nothing to compute, tests for each vector would show."""

from __future__ import annotations

from typing import Any

from tegula import ir
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.plan import ADDS
from tegula.backends.cpu.prefetch import LINE_BYTES
from tegula.backends.cpu.streaming import bypasses_caches, row_bytes

PIECE_BYTES = 16  # NumPy aligns to this.


def is_copy_of_lines(nest: Nest, op: ir.StoreOp, axis: int) -> bool:
    kernel, held = nest.kernel, nest.kernel.held.get(op.value)
    if held is None or held.element == "i1" or ADDS in op.attributes:
        return False
    strides = kernel.plan.strides
    is_row = (
        strides.contiguous_axis(op.pointer) == axis
        and strides.of(op.pointer)[axis] == 1
        and held.strides[axis] == ir.size_of(held.element)
    )
    is_plain = nest.interior is not None and nest.interior.is_complete
    return is_row and is_plain and row_bytes(kernel, op) % LINE_BYTES == 0


def copy_lines(nest: Nest, op: ir.StoreOp, axis: int, may_stream: Any) -> None:
    kernel, code, held = nest.kernel, nest.code, nest.kernel.held[op.value]
    length, size = row_bytes(kernel, op), ir.size_of(held.element)
    streams = may_stream is not False and code.all_of([bypasses_caches(kernel, op), may_stream])

    def copy_row(row: Index) -> None:
        source, first = kernel.scratch.pointer(held, row.coordinates), nest.dense(op.pointer, row)
        target = code.pointer(first)

        def read(offset: Int, count: int) -> ir.Value:
            return code.load(code.pointer(offset, source), held.element, count // size)

        def move(offset: Int, count: int) -> None:
            code.store(code.pointer(offset, target), read(offset, count))

        def lines(start: Int, end: Int, is_streamed: bool) -> None:
            def line(offset: Int, _: object) -> None:
                kernel.prefetcher.in_nest(
                    op, Index(row.moved(axis, code.div(offset, size)).coordinates, axis)
                )
                if is_streamed:
                    code.stream(code.pointer(offset, target), read(offset, LINE_BYTES), LINE_BYTES)
                else:
                    move(offset, LINE_BYTES)

            code.repeat(start, end, LINE_BYTES, line)

        def around_caches() -> None:
            lead = code.rem(code.sub(0, first), LINE_BYTES)
            end = code.sub(length, code.rem(first, LINE_BYTES))
            lines(lead, end, True)
            for start, stop in (0, lead), (end, length):
                code.repeat(start, stop, PIECE_BYTES, lambda offset, _: move(offset, PIECE_BYTES))
            kernel.prefetcher.in_nest(op, Index(row.moved(axis, held.shape[axis] - 1).coordinates, axis))

        wanted = code.all_of([streams, code.test("eq", code.rem(first, PIECE_BYTES), 0)])
        code.choose(wanted, around_caches, lambda: lines(0, length, False))

    nest.rows(held.shape, [axis], copy_row)
