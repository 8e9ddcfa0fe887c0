"""`tile.dot`: packs B into panels, then sweeps the microkernel over the accumulator, row block by row block.

A few rows of A stay in the first-level cache while the panels stream past, so A is read only once
and needs no packing.
"""

from __future__ import annotations

from dataclasses import dataclass

from tegula import ir
from tegula.backends.cpu import microkernel
from tegula.backends.cpu.code import Int, byte_size
from tegula.backends.cpu.elementwise import carrier
from tegula.backends.cpu.kernel_state import Kernel
from tegula.backends.cpu.lanes import Index
from tegula.backends.cpu.moves import Conversion, fill, in_memory, source_load, transpose_block
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.prefetch import Region
from tegula.backends.cpu.scratch import Held
from tegula.errors import CompilationError

_LEAD_MULTIPLIES = 48 << 10  # About 400 ns of work, which hides a read from DRAM.


@dataclass
class _Panels:
    """B in words, as [batch, panel, K, column]. The last panel's spare columns hold garbage."""

    kernel: Kernel
    held: Held

    @property
    def columns(self) -> int:
        return self.held.shape[-1]

    def pointer(self, batch: Int, k: Int, column: Int) -> ir.Value:
        code = self.kernel.code
        at = batch, code.div(column, self.columns), k, code.rem(column, self.columns)
        return self.kernel.scratch.pointer(self.held, at)


def lower_dot(kernel: Kernel, op: ir.Operation) -> None:
    a, b, start = op.operands
    code, operand, total = kernel.code, ir.element_of(a), ir.element_of(op.result)
    if total not in ("f32", "f64", "i32", "i64"):
        file, line = ir.source_line(op)
        raise CompilationError(
            f"{file}:{line}: a dot on the CPU accumulates in 32 or 64 bits, not in {total}"
        )
    *batches, height, depth = ir.shape_of(a)
    width = ir.shape_of(b)[-1]
    arithmetic = microkernel.choose_arithmetic(code.machine, operand, total, depth)
    convert = _conversion(kernel, operand, arithmetic)

    panels = _pack(kernel, b, arithmetic, convert)
    rows, strides = in_memory(kernel, a, len(batches) + 1, arithmetic.operand, convert)
    starts_at_zero = ir.constant_of(start) == 0
    result = kernel.held[op.result] = _accumulator(kernel, op)
    if not starts_at_zero and kernel.held.get(start) != result:
        fill(kernel, result, start)

    # Blocks of two nearly equal heights: a thin last one would not fill the multipliers.
    blocks = -(-height // microkernel.most_rows(code.machine, arithmetic, panels.columns))
    short, taller = divmod(height, blocks)
    sweeps, matrices = panels.held.shape[1], panels.held.shape[0]
    borrowed = source_load(kernel, a) if not isinstance(strides[-2], int) else None
    row_bytes = depth * byte_size(arithmetic.operand)

    def fetch_rows(row: Int, count: int, sweep: Int) -> None:
        """Rows of A that come soon: further down this tile, then at the top of the next."""
        assert borrowed is not None
        row = code.add(row, count * -(-_LEAD_MULTIPLIES // (count * width * depth)))
        first = code.add(code.address(rows), code.mul(row, strides[-2]))
        if following := kernel.prefetcher.regions.get(borrowed[0]):
            wrapped = code.add(following.first, code.mul(code.sub(row, height), strides[-2]))
            first = code.select(code.test("slt", code.integer(row), height), first, wrapped)
        kernel.prefetcher.part(Region(first, (count, row_bytes), [strides[-2], 1], 1, 1), sweep, sweeps)

    def row_block(batch: Int, number: Int, count: int) -> None:
        row = code.add(code.mul(number, count), 0 if count > short else taller)
        offset = code.add(code.mul(row, strides[-2]), code.mul(batch, strides[0]))
        left = code.pointer(offset, rows)

        def block(column: Int, columns: int) -> None:
            sweep = code.div(column, panels.columns)
            step = code.add(code.mul(code.add(code.mul(batch, blocks), number), sweeps), sweep)
            kernel.prefetcher.in_dot(op, step, matrices * blocks * sweeps, borrowed[0] if borrowed else None)
            if borrowed and not batches:
                fetch_rows(row, count, sweep)
            shape = microkernel.Shape(
                count,
                columns,
                panels.held.shape[2],
                panels.held.strides[2],
                result.strides[-2],
                starts_at_zero,
            )
            cells = kernel.scratch.pointer(result, (*[batch] * len(batches), row, column))
            microkernel.multiply(
                code, arithmetic, shape, left, strides[-2], panels.pointer(batch, 0, column), cells
            )

        whole = width - width % panels.columns
        code.repeat(0, whole, panels.columns, lambda column, _: block(column, panels.columns))
        if whole < width:
            block(whole, width - whole)

    def matrix(batch: Int, _: object) -> None:
        code.repeat(0, taller, 1, lambda number, _: row_block(batch, number, short + 1))
        code.repeat(taller, blocks, 1, lambda number, _: row_block(batch, number, short))

    code.repeat(0, matrices, 1, matrix)


def _conversion(kernel: Kernel, operand: str, arithmetic: microkernel.Arithmetic) -> Conversion | None:
    if operand == arithmetic.total or (arithmetic.pairs and operand == "bf16"):
        return None
    if ir.is_float(operand):
        return lambda value: kernel.elementwise.convert(value, operand, arithmetic.total)
    return lambda value: kernel.code.resize(value, arithmetic.operand)


def _accumulator(kernel: Kernel, op: ir.Operation) -> Held:
    """Where the result goes: over a tile that the start is computed from, if that dies here."""
    plan, result = kernel.plan, op.result
    reads = [(tile, aligned) for tile, aligned in kernel.fused_tree([op.operands[2]]) if tile in kernel.held]
    busy = {kernel.held[tile].block for tile, aligned in reads if not aligned}
    if held_a := kernel.held.get(op.operands[0]):
        busy.add(held_a.block)
    for tile, _ in reads:
        held = kernel.held[tile]
        fits = held.shape == ir.shape_of(result) and held.element == carrier(ir.element_of(result))
        owner = tile.owner if ir.producer_of(tile) is None else tile.owner.operation.block
        if (
            fits
            and held.block not in busy
            and owner == op.block
            and plan.last_read(tile) == plan.position[op]
        ):
            held.block.until = max(held.block.until, plan.last_read(result))
            return held
    return kernel.allocate(result)


def _pack(
    kernel: Kernel, b: ir.Value, arithmetic: microkernel.Arithmetic, convert: Conversion | None
) -> _Panels:
    code, shape = kernel.code, ir.shape_of(b)
    *batches, depth, width = shape
    k_axis, n_axis = len(batches), len(batches) + 1
    size = byte_size(arithmetic.word)
    lanes, words = code.machine.vector_bytes // size, depth // (1 + arithmetic.pairs)
    columns = min(microkernel.most_columns(code.machine, arithmetic), -(-width // lanes) * lanes)
    count = batches[0] if batches else 1
    panels = _Panels(
        kernel, kernel.scratch.allocate(arithmetic.word, (count, -(-width // columns), words, columns))
    )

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
            code.repeat(0, words, lanes, lambda k, _: block(batch, column, k))

        code.repeat(0, count, 1, lambda batch, _: code.repeat(0, width, lanes, lambda n, _: strip(batch, n)))
        return panels

    def build(nest: Nest) -> None:
        def read(row: Index, k: Int, column: Int, valid: int) -> ir.Value:
            value = nest.dense(b, nest.vector(row.moved(k_axis, k), n_axis, column, lanes, valid))
            return convert(value) if convert else value

        def pack(row: Index, word: Int, column: Int, valid: int) -> None:
            if arithmetic.pairs:
                halves = [read(row, code.add(code.mul(word, 2), half), column, valid) for half in (0, 1)]
                low, high = (code.resize(half, "i32", signed=False) for half in halves)
                value = code.op("arith.ori", low, code.mul(high, 1 << 16))
            else:
                value = read(row, word, column, valid)
            code.store(panels.pointer(row.coordinates[0] if batches else 0, word, column), value)

        def pack_row(row: Index, word: Int) -> None:
            whole = width - width % lanes
            nest.loop(0, whole, lanes, lambda column, _: pack(row, word, column, lanes))
            if whole < width:
                pack(row, word, whole, width - whole)

        nest.rows(
            shape, [k_axis, n_axis], lambda row: nest.loop(0, words, 1, lambda word, _: pack_row(row, word))
        )

    in_versions(kernel, [b], build)
    return panels
