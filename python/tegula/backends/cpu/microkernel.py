"""The inner loop of a dot: a block of the accumulator that stays in registers while K runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, Int, vector_type, width_of
from tegula.backends.cpu.machine import Machine
from tegula.backends.cpu.prefetch import Rows

_SMALL_BLOCK = 12
"""In vectors. With no more, a loop's own instructions and the wait for the accumulator show."""
_SHORT_DEPTH = 128
_BURST = 4
"""Prefetches that a block may make at once. More misses than that would stall it."""


class Arithmetic(NamedTuple):
    """How operands are held and multiplied. A *word* is as wide as the accumulator's element."""

    total: str
    operand: str
    """As `lowered_element` gives it. Where it is narrower, a word holds two or four neighbours along K."""
    instruction: str
    is_b_unsigned: bool = False
    """The four-way instruction takes one unsigned operand and one signed."""

    @property
    def group(self) -> int:
        """The operands in a word."""
        return ir.size_of(self.total) // ir.size_of(self.operand)

    @property
    def flushes_denormals(self) -> bool:
        return self.total == "f32" and bool(self.instruction)

    @property
    def word(self) -> str:
        return "i32" if self.group > 1 else self.total


EXACT_BF16_PAIRS = Arithmetic("f32", "i16", "")
"""Reads what was packed for the pairwise bf16 instruction, and keeps the denormals that it would flush."""


def choose_arithmetic(machine: Machine, op: ir.DotOp) -> Arithmetic:
    operand, total, depth = ir.element_of(op.a), ir.element_of(op.result), ir.shape_of(op.a)[-1]
    if (operand, total, depth % 4) == ("i8", "i32", 0) and machine.has_vnni:
        return Arithmetic("i32", "i8", f"llvm.x86.avx512.vpdpbusd.{8 * machine.vector_bytes}", op.b_unsigned)
    if depth % 2 == 0 and machine.is_x86:
        if operand == "bf16" and machine.vector_bytes == 64 and "avx512bf16" in machine.features:
            return Arithmetic("f32", "i16", "llvm.x86.avx512bf16.dpbf16ps.512")
        if operand == "i8" and total == "i32":
            # LLVM joins this with the add that follows into VNNI's vpdpwssd, where there is one.
            names = {64: "avx512.pmaddw.d.512", 32: "avx2.pmadd.wd", 16: "sse2.pmadd.wd"}
            return Arithmetic("i32", "i16", f"llvm.x86.{names[machine.vector_bytes]}")
    return Arithmetic(total, total, "")


class BlockShape(NamedTuple):
    rows: int
    columns: int
    most_depth: int
    panel_bytes: int
    """From one step of K to the next, in the packed B."""
    accumulator_bytes: int
    """From one row of the accumulator to the next."""
    starts_at_zero: bool


class Sweep(NamedTuple):
    """Blocks side by side, one for each panel of B."""

    panels: Int = 1
    most_panels: int = 1
    panels_apart: int = 0
    """In bytes."""
    coming: Sequence[Rows] = ()
    """Prefetched on the way."""


def most_columns(machine: Machine, arithmetic: Arithmetic) -> int:
    return machine.vector_bytes // ir.size_of(arithmetic.total) * (4 if machine.vector_registers == 32 else 2)


def most_rows(machine: Machine, arithmetic: Arithmetic, columns: int, depth: int) -> int:
    """As many as leave registers for a row of B, one element of A and a product."""
    vectors = -(-columns * ir.size_of(arithmetic.total) // machine.vector_bytes)
    fused = (machine.has_fma and ir.is_float(arithmetic.total)) or arithmetic.group == 4
    most = min(8, (machine.vector_registers - vectors - (1 if fused else 2)) // vectors)
    # Zen 3 reaches its peak with eight sums at once, and with twelve loses 18 cycles at each block's start.
    is_short = machine.cpu == "znver3" and ir.is_float(arithmetic.total) and depth <= _SHORT_DEPTH
    return min(most, 8 // vectors) if is_short else most


def multiply(
    code: CpuBuilder,
    arithmetic: Arithmetic,
    shape: BlockShape,
    depth: Int,
    a: ir.Value,
    a_stride: Int,
    b: ir.Value,
    c: ir.Value,
    sweep: Sweep,
) -> None:
    """`c += a @ b` over `depth` words, for rows of A that are `a_stride` bytes apart and panels of B."""
    numbers = [
        depth,
        a_stride,
        sweep.panels,
        *(x for rows in sweep.coming for x in (rows.first, rows.stride)),
    ]
    fixed = [number if isinstance(number, int) else None for number in numbers]

    def body(a: ir.Value, b: ir.Value, c: ir.Value, *passed: ir.Value) -> None:
        given = iter(passed)
        depth, a_stride, panels, *places = (next(given) if x is None else x for x in fixed)
        coming = [
            rows._replace(first=first, stride=stride)
            for rows, first, stride in zip(sweep.coming, places[::2], places[1::2], strict=True)
        ]

        def block(panel: Int, _: object) -> None:
            right = code.pointer(code.mul(panel, sweep.panels_apart), b)
            cells = code.pointer(code.mul(panel, shape.columns * ir.size_of(arithmetic.total)), c)
            parts = [rows.part(code, panel, sweep.most_panels) for rows in coming]
            _multiply(code, arithmetic, shape, depth, a, a_stride, right, cells, parts)

        code.repeat(0, panels, 1, block)

    key = "dot", arithmetic, shape, *fixed, sweep[1:3], *(rows[2:] for rows in sweep.coming)
    code.call_shared(key, [a, b, c, *(x for x in numbers if not isinstance(x, int))], body)


def _multiply(
    code: CpuBuilder,
    arithmetic: Arithmetic,
    shape: BlockShape,
    depth: Int,
    a: ir.Value,
    a_stride: Int,
    b: ir.Value,
    c: ir.Value,
    coming: list[Rows],
) -> None:
    size = ir.size_of(arithmetic.total)
    lanes = code.machine.vector_bytes // size
    starts = range(0, shape.columns, lanes)
    edge = code.numbers([lane < shape.columns % lanes for lane in range(lanes)], "i1")
    cells = [
        (
            code.pointer(row * shape.accumulator_bytes + start * size, c),
            edge if start + lanes > shape.columns else None,
        )
        for row in range(shape.rows)
        for start in starts
    ]
    # The accumulator may hold denormals, so it stays out of an instruction that would flush them.
    adds_last = arithmetic.group > 1 and arithmetic.total == "f32" and not shape.starts_at_zero
    if shape.starts_at_zero or adds_last:
        initial = [code.constant(0, vector_type(arithmetic.total, lanes))] * len(cells)
    else:
        initial = [code.load(pointer, arithmetic.total, lanes, mask) for pointer, mask in cells]
    unrolled = 4 if len(cells) <= _SMALL_BLOCK else 1
    # LLVM would put two updates of one register close together, and so few have nothing to fill the wait.
    keeps_order = unrolled > 1 and code.machine.vector_registers == 16
    if unrolled > 1 and not shape.starts_at_zero:
        for row in range(shape.rows):  # Of the block that comes next.
            code.prefetch(code.pointer(row * shape.accumulator_bytes + shape.columns * size, c), 3)
    can_spread = unrolled > 1 and arithmetic != EXACT_BF16_PAIRS
    spread = [part for part in coming if can_spread and part.rows == 1 and part.lines > _BURST][:2]
    for part in coming:
        if not any(part is x for x in spread):
            part.fetch(code)
    rows = [code.pointer(code.mul(a_stride, row), a) for row in range(shape.rows)]

    def step(k: Int, totals: list[ir.Value]) -> list[ir.Value]:
        panel, along = code.pointer(code.mul(k, shape.panel_bytes), b), code.mul(k, size)
        right = [code.load(code.pointer(start * size, panel), arithmetic.word, lanes) for start in starts]
        remaining, updated = iter(totals), list[ir.Value]()
        for row in rows:
            left = code.splat(code.load(code.pointer(along, row), arithmetic.word), lanes)
            sums = [accumulate(code, arithmetic, next(remaining), left, column, lanes) for column in right]
            updated += map(code.pinned, sums) if keeps_order else sums
        return updated

    def half_step(half: Int, totals: list[ir.Value]) -> list[ir.Value]:
        """One bf16 of each pair, in the pairwise instruction's own order: the upper one first."""
        half = code.integer(half)
        k, is_lower = code.div(half, 2), code.rem(half, 2)
        panel = code.pointer(code.mul(k, shape.panel_bytes), b)
        along = code.add(code.mul(k, size), code.sub(2, code.mul(is_lower, 2)))
        shift = code.splat(code.resize(code.mul(is_lower, 16), "i32"), lanes)
        words = (code.load(code.pointer(start * size, panel), "i32", lanes) for start in starts)
        upper = code.constant(0xFFFF0000, vector_type("i32", lanes))
        right = [code.op(ir.AndIOp, code.op(ir.ShLIOp, word, shift), upper) for word in words]
        remaining, updated, floats = iter(totals), [], vector_type("f32", lanes)
        for row in rows:
            bits = code.mul(code.resize(code.load(code.pointer(along, row), "i16"), "i32"), 1 << 16)
            left = code.bitcast(code.splat(bits, lanes), floats)
            updated += [
                code.op("llvm.intr.fma", left, code.bitcast(x, floats), next(remaining)) for x in right
            ]
        return updated

    if arithmetic == EXACT_BF16_PAIRS:
        totals = code.repeat(0, code.mul(depth, 2), 1, half_step, initial)
    else:

        def steps(first: Int, totals: list[ir.Value]) -> list[ir.Value]:
            for part in spread:
                part.part(code, code.div(first, unrolled), max(1, shape.most_depth // unrolled)).fetch(code)
            for at in range(unrolled):
                totals = step(code.add(first, at), totals)
            return totals

        whole = code.sub(depth, code.rem(depth, unrolled)) if unrolled > 1 else 0
        totals = code.repeat(whole, depth, 1, step, code.repeat(0, whole, unrolled, steps, initial))
    for (pointer, mask), total in zip(cells, totals, strict=True):
        if adds_last:
            total = code.op(ir.AddFOp, code.load(pointer, "f32", lanes, mask), total)
        code.store(pointer, total, mask)


def four_products(
    code: CpuBuilder, instruction: str, total: ir.Value, unsigned: ir.Value, signed: ir.Value
) -> ir.Value:
    """Adds the products of each word's four bytes to `total`. It wraps, and never saturates."""
    operands = [code.bitcast(x, vector_type("i8", 4 * width_of(total))) for x in (unsigned, signed)]
    return code.intrinsic(instruction, [total, *operands], vector_type("i32", width_of(total)))


def accumulate(
    code: CpuBuilder, arithmetic: Arithmetic, total: ir.Value, a: ir.Value, b: ir.Value, lanes: int
) -> ir.Value:
    if arithmetic.group == 4:
        return four_products(
            code, arithmetic.instruction, total, *((b, a) if arithmetic.is_b_unsigned else (a, b))
        )
    if arithmetic.group == 2:
        halves = vector_type("bf16" if arithmetic.total == "f32" else "i16", 2 * lanes)
        operands, result = [code.bitcast(x, halves) for x in (a, b)], vector_type(arithmetic.total, lanes)
        if arithmetic.total == "f32":
            return code.intrinsic(arithmetic.instruction, [total, *operands], result)
        return code.add(total, code.intrinsic(arithmetic.instruction, operands, result))
    if not ir.is_float(arithmetic.total):
        return code.add(total, code.mul(a, b))
    if code.machine.has_fma:
        return code.op("llvm.intr.fma", a, b, total)
    return code.op(ir.AddFOp, total, code.op(ir.MulFOp, a, b))
