"""`tile.dot`: packs B into panels, then sweeps the microkernel over the accumulator, row block by row block.

A few rows of A stay in the first-level cache while the panels stream past, so A is read only once
and needs no packing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tegula import ir
from tegula.backends.cpu import denormals, microkernel
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Uniform, Varying, dense
from tegula.backends.cpu.live_extents import live_depth, live_result
from tegula.backends.cpu.moves import (
    Conversion,
    fill,
    in_memory,
    renamed_held,
    source_load,
    step_addresses,
    transpose_block,
)
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.prefetch import LINE_BYTES, Rows
from tegula.backends.cpu.scratch import Held
from tegula.backends.cpu.thin_dot import ThinDot, is_thin, may_have_one_row
from tegula.errors import CompilationError

_LEAD_MULTIPLIES = 48 << 10  # About 400 ns of work, which hides a read from DRAM.


@dataclass
class _Panels:
    """B in words, as [batch, panel, K, column]. The last panel's spare columns hold garbage."""

    kernel: KernelState
    held: Held

    @property
    def columns(self) -> int:
        return self.held.shape[-1]

    def pointer(self, batch: Int, k: Int, column: Int) -> ir.Value:
        code = self.kernel.code
        at = batch, code.div(column, self.columns), k, code.rem(column, self.columns)
        return self.kernel.scratch.pointer(self.held, at)


def lower_dot(kernel: KernelState, op: ir.DotOp) -> None:
    total = ir.element_of(op.result)
    if total not in ("f32", "f64", "i32", "i64"):
        file, line = ir.source_line(op)
        raise CompilationError(
            f"{file}:{line}: a dot on the CPU accumulates in 32 or 64 bits, not in {total}"
        )
    live_rows = live_result(kernel, op)[-2]
    most_rows = max(live_rows, 1) if isinstance(live_rows, int) else ir.shape_of(op.a)[-2]
    if is_thin(kernel, op, most_rows):
        result = _accumulator(kernel, op, read_meanwhile=[op.b])
        _lower_thin(kernel, op, result, most_rows)
        kernel.held[op.result] = result
        return
    may_be_thin = not isinstance(live_rows, int) and may_have_one_row(kernel, op)
    result = _accumulator(kernel, op, read_meanwhile=[op.b] if may_be_thin else [])

    def by_panels() -> None:
        dot = _DotLowering(kernel, op, result)
        kernel.code.repeat(0, dot.matrices, 1, lambda batch, _: dot.multiply(batch))

    has_one_row = may_be_thin and kernel.code.test("sle", live_rows, 1)
    kernel.code.choose(has_one_row, lambda: _lower_thin(kernel, op, result, 1), by_panels)
    kernel.held[op.result] = result


def _lower_thin(kernel: KernelState, op: ir.DotOp, result: Held, height: int) -> None:
    """Of the first `height` rows."""
    total, rank = ir.element_of(op.result), len(ir.shape_of(op.a))
    arithmetic = microkernel.Arithmetic(total, total, "")
    convert_a = _conversion(kernel, ir.element_of(op.a), op.a_unsigned, arithmetic)
    convert_b = _conversion(kernel, ir.element_of(op.b), op.b_unsigned, arithmetic)
    *batches, _, depth = ir.shape_of(op.a)
    rows, strides = in_memory(kernel, op.a, rank - 1, total, convert_a, [*batches, height, depth])
    if kernel.held.get(op.accumulator) != result:
        fill(kernel, result, op.accumulator)
    ThinDot(kernel, op, rows, strides, convert_b, result, height).emit()


class _DotLowering:
    """Creating one emits the code that gets the operands ready."""

    def __init__(self, kernel: KernelState, op: ir.DotOp, result: Held) -> None:
        a, b, start = op.a, op.b, op.accumulator
        self._kernel, self._code, self._op = kernel, kernel.code, op
        *batches, self._height, self._depth = ir.shape_of(a)
        self._width, self.matrices = ir.shape_of(b)[-1], math.prod(batches)
        arithmetic = microkernel.choose_arithmetic(kernel.code.machine, op)
        self._arithmetic = arithmetic
        convert_a = _conversion(kernel, ir.element_of(a), op.a_unsigned, arithmetic)
        convert_b = _conversion(kernel, ir.element_of(b), op.b_unsigned, arithmetic)
        self._shifts_a = arithmetic.group == 4 and op.a_unsigned == op.b_unsigned
        if self._shifts_a:
            convert_a = self._flip_top_bits

        self._live_rows, self._live_columns = live_result(kernel, op)[-2:]
        self._live_words = self._ceil(live_depth(kernel, op), arithmetic.group)
        self._panels = _pack(kernel, b, arithmetic, convert_b, self._live_words, self._live_columns)
        live = [*batches, self._live_rows, kernel.code.mul(self._live_words, arithmetic.group)]
        self._rows, self._strides = in_memory(
            kernel, a, len(batches) + 1, arithmetic.operand, convert_a, live
        )
        borrowed = not batches and not isinstance(self._strides[-2], int) and source_load(kernel, a)
        self._borrowed_load = borrowed[0] if borrowed else None

        self._starts_at_zero = ir.constant_of(start) == 0
        self.result = result
        if not self._starts_at_zero and kernel.held.get(start) != self.result:
            fill(kernel, self.result, start)
        most_rows = microkernel.most_rows(kernel.code.machine, arithmetic, self._panels.columns, self._depth)
        self._row_blocks = -(-self._height // most_rows)

    def _flip_top_bits(self, vector: ir.Value) -> ir.Value:
        """Moves bytes by 128, into the range of the other signedness."""
        return self._code.op(ir.XOrIOp, vector, self._code.constant(0x80, vector.type))

    def _undo_shift(self, batch: Int) -> None:
        """Takes from each row of the result what a row of shifted zeros adds to it."""
        code, scratch, panels = self._code, self._kernel.scratch, self._panels
        lanes, width = self._kernel.lanes_for([]), panels.held.shape[1] * panels.columns
        zeros, excess = scratch.allocate("i32", panels.held.shape[2:3]), scratch.allocate("i32", (width,))
        shifted = Uniform(code.constant(0x80808080, "i32"))
        Nest(self._kernel).everywhere(zeros.shape, 0, lanes, lambda at: scratch.write(zeros, at, shifted))

        def measure(column: Int, _: object) -> None:
            shape = microkernel.BlockShape(
                1, panels.columns, self._depth // 4, panels.held.strides[2], 0, True
            )
            operands = (
                scratch.pointer(zeros),
                0,
                panels.pointer(batch, 0, column),
                scratch.pointer(excess, [column]),
            )
            microkernel.multiply(
                code, self._arithmetic, shape, self._live_words, *operands, microkernel.Sweep()
            )

        def subtract(index: Index) -> None:
            along = index._replace(coordinates=index.coordinates[1:], axis=index.axis and 0)
            cell = index._replace(
                coordinates=(*first, *index.coordinates), axis=index.axis and 1 + len(first)
            )
            total, extra = (
                dense(code, scratch.read(*x), index.width) for x in ((self.result, cell), (excess, along))
            )
            scratch.write(self.result, cell, Varying(code.sub(total, extra)))

        first = (batch,) * (len(self.result.shape) - 2)
        code.repeat(0, self._live_columns, panels.columns, measure)
        live = self._live_rows, self._live_columns
        Nest(self._kernel).everywhere((self._height, self._width), 1, lanes, subtract, live)

    def _ceil(self, number: Int, divisor: int) -> Int:
        return number if divisor == 1 else self._code.div(self._code.add(number, divisor - 1), divisor)

    def _denormal_allowance(self, batch: Int) -> ir.Value:
        code, panels = self._code, self._panels

        def scan(column: Int, most: list[ir.Value]) -> list[ir.Value]:
            first, stride = panels.pointer(batch, 0, column), panels.held.strides[2]
            words = code.min(panels.columns, code.sub(self._live_columns, column))
            return [
                denormals.smallness(code, most[0], first, self._live_words, stride, words, panels.columns)
            ]

        (most,) = code.repeat(0, self._live_columns, panels.columns, scan, [denormals.nothing_small(code)])
        return denormals.allowance(code, most)

    def multiply(self, batch: Int) -> None:
        if self._arithmetic.flushes_denormals:
            self._allowance = self._denormal_allowance(batch)
        # Blocks of two nearly equal heights: a thin last one would not fill the multipliers.
        code, live = self._code, self._live_rows
        short, taller = divmod(self._height, self._row_blocks)

        def blocks(first: int, end: Int, count: int, shift: int) -> None:
            code.repeat(
                first,
                end,
                1,
                lambda n, _: self._row_block(batch, n, code.add(code.mul(n, count), shift), count),
            )

        if taller:
            blocks(0, code.min(taller, self._ceil(live, short + 1)), short + 1, 0)
        blocks(taller, self._ceil(code.max(0, code.sub(live, taller)), short), short, taller)
        if self._shifts_a:
            self._undo_shift(batch)

    def _row_block(self, batch: Int, number: Int, row: Int, count: int) -> None:
        code, panels, result = self._code, self._panels, self.result
        offset = code.add(code.mul(row, self._strides[-2]), code.mul(batch, self._strides[0]))
        left, stride = code.pointer(offset, self._rows), self._strides[-2]
        is_ordinary: Any = True
        if self._arithmetic.flushes_denormals:
            rows = code.min(count, code.sub(self._live_rows, row))
            found = denormals.smallness(
                code, denormals.nothing_small(code), left, rows, stride, self._live_words, self._depth // 2
            )
            is_ordinary = denormals.is_within(code, found, self._allowance)

        def sweep(first: int, columns: int, most: int, live: Int, coming: list[Rows]) -> None:
            shape = microkernel.BlockShape(
                count,
                columns,
                self._depth // self._arithmetic.group,
                panels.held.strides[2],
                result.strides[-2],
                self._starts_at_zero,
            )
            cells = self._kernel.scratch.pointer(result, (batch, row, first)[-len(result.shape) :])
            operands = shape, self._live_words, left, stride, panels.pointer(batch, 0, first), cells
            along = microkernel.Sweep(live, most, panels.held.strides[1], coming)
            code.choose(
                is_ordinary,
                lambda: microkernel.multiply(code, self._arithmetic, *operands, along),
                lambda: microkernel.multiply(code, microkernel.EXACT_BF16_PAIRS, *operands, along),
            )

        coming = self._coming(code.add(code.mul(batch, self._row_blocks), number), row, count)
        whole, rest = divmod(self._width, panels.columns)
        if whole:
            live = code.min(whole, self._ceil(self._live_columns, panels.columns))
            sweep(0, panels.columns, whole, live, coming)
        if rest:
            first = self._width - rest
            is_live = code.test("slt", first, self._live_columns)
            code.choose(is_live, lambda: sweep(first, rest, 1, 1, [] if whole else coming))

    def _coming(self, number: Int, row: Int, count: int) -> list[Rows]:
        """What to prefetch during a block of rows."""
        code, prefetcher = self._code, self._kernel.prefetcher
        coming = prefetcher.in_dot(self._op, number, self.matrices * self._row_blocks, self._borrowed_load)
        if self._borrowed_load is None:
            return coming
        # The rows of A that come soon: further down this tile, then at the top of the next.
        stride, row_bytes = self._strides[-2], self._depth * ir.size_of(self._arithmetic.operand)
        row = code.add(row, count * -(-_LEAD_MULTIPLIES // (count * self._width * self._depth)))
        first = code.add(code.address(self._rows), code.mul(row, stride))
        if following := prefetcher.footprints.get(self._borrowed_load):
            wrapped = code.add(following.first, code.mul(code.sub(row, self._height), stride))
            first = code.select(code.test("slt", code.integer(row), self._height), first, wrapped)
        return [Rows(first, stride, count, row_bytes + LINE_BYTES), *coming]


def _conversion(
    kernel: KernelState, operand: str, is_unsigned: bool, arithmetic: microkernel.Arithmetic
) -> Conversion | None:
    if operand == arithmetic.total or (arithmetic.group > 1 and operand == "bf16") or arithmetic.group == 4:
        return None
    if ir.is_float(operand):
        return lambda value: kernel.elementwise.convert(value, operand, arithmetic.total)
    return lambda value: kernel.code.resize(value, arithmetic.operand, signed=not is_unsigned)


def _accumulator(kernel: KernelState, op: ir.DotOp, read_meanwhile: Sequence[ir.Value] = ()) -> Held:
    """Where the result goes: over a tile that the start is computed from, if that dies here."""
    plan, result = kernel.plan, op.result
    reads = [(tile, aligned) for tile, aligned in kernel.fused_tree([op.accumulator]) if tile in kernel.held]
    busy = {kernel.held[tile].allocation for tile, aligned in reads if not aligned}
    busy |= {kernel.held[x].allocation for x, _ in kernel.fused_tree(read_meanwhile) if x in kernel.held}
    if held_a := renamed_held(kernel, op.a):
        busy.add(held_a.allocation)
    for tile, _ in reads:
        held = kernel.held[tile]
        fits = held == held.reshaped(ir.shape_of(result)) and held.element == lowered_element(
            ir.element_of(result)
        )
        owner = ir.block_of(tile)
        if (
            fits
            and held.allocation not in busy
            and owner == op.block
            and plan.last_read(tile) == plan.position[op]
        ):
            held.allocation.until = max(held.allocation.until, plan.last_read(result))
            return held
    return kernel.allocate(result)


def _pack(
    kernel: KernelState,
    b: ir.Value,
    arithmetic: microkernel.Arithmetic,
    convert: Conversion | None,
    live_words: Int,
    live_columns: Int,
) -> _Panels:
    code, shape = kernel.code, ir.shape_of(b)
    *batches, depth, width = shape
    k_axis, n_axis = len(batches), len(batches) + 1
    size = ir.size_of(arithmetic.word)
    lanes, words = code.machine.vector_bytes // size, depth // arithmetic.group
    columns = min(microkernel.most_columns(code.machine, arithmetic), -(-width // lanes) * lanes)
    count = batches[0] if batches else 1
    # A spare row keeps the panels of a deep tile from all starting in one set of the cache.
    padded = count, -(-width // columns), words + 1, columns
    panels = _Panels(kernel, kernel.scratch.allocate(arithmetic.word, padded))

    if kernel.natural_axis(b) == k_axis and words >= lanes and width % lanes == 0:
        source, strides = in_memory(kernel, b, k_axis, arithmetic.operand, convert)

        def block(batch: Int, column: Int, k: Int) -> None:
            k = code.min(k, words - lanes)
            offset = code.add(
                code.add(code.mul(batch, strides[0]), code.mul(column, strides[n_axis])), code.mul(k, size)
            )
            target = panels.pointer(batch, k, column)
            transpose_block(
                code,
                arithmetic.word,
                lanes,
                code.pointer(offset, source),
                strides[n_axis],
                target,
                columns * size,
            )

        def strip(batch: Int, column: Int) -> None:
            code.repeat(0, live_words, lanes, lambda k, _: block(batch, column, k))

        code.repeat(
            0, count, 1, lambda batch, _: code.repeat(0, live_columns, lanes, lambda n, _: strip(batch, n))
        )
        return panels

    def build(nest: Nest) -> None:
        def read(row: Index, k: Int, column: Int, valid: int) -> ir.Value:
            value = nest.dense(b, nest.vector(row.moved(k_axis, k), n_axis, column, lanes, valid))
            return convert(value) if convert else value

        def pack(row: Index, word: Int, panel: Int, within: int, valid: int) -> None:
            column = code.add(code.mul(panel, columns), within)
            first, bits = code.mul(word, arithmetic.group), 8 * ir.size_of(arithmetic.operand)
            value, *others = (read(row, code.add(first, at), column, valid) for at in range(arithmetic.group))
            for at, other in enumerate(others, 1):
                low, high = (code.resize(part, "i32", signed=False) for part in (value, other))
                value = code.op(ir.OrIOp, low, code.mul(high, 1 << bits * at))
            place = row.coordinates[0] if batches else 0, panel, word, within
            code.store(kernel.scratch.pointer(panels.held, place), value)

        def pack_panel(row: Index, word: Int, panel: Int, count: int) -> None:
            for within in range(0, count, lanes):
                pack(row, word, panel, within, min(lanes, count - within))

        def pack_row(row: Index, word: Int) -> None:
            whole, rest = divmod(width, columns)
            live = code.min(whole, code.div(code.add(live_columns, columns - 1), columns))
            nest.loop(0, live, 1, lambda panel, _: pack_panel(row, word, panel, columns))
            pack_panel(row, word, whole, rest)

        step_addresses(nest, [b])
        nest.rows(
            shape,
            [k_axis, n_axis],
            lambda row: nest.loop(0, live_words, 1, lambda word, _: pack_row(row, word)),
        )

    in_versions(kernel, [b], build)
    return panels
