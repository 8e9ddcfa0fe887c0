"""Dots: by fused multiply-adds, by `mma.sync`, and by Hopper's `wgmma`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from tegula import ir
from tegula.backends.gpu.layouts.algebra import union
from tegula.backends.gpu.layouts.encoding import contents_of, is_buffer
from tegula.backends.gpu.layouts.linear import RegisterLayout, padded_size, positions
from tegula.backends.gpu.marks import UNSIGNED
from tegula.backends.nvidia.chip import ADDS_IN_FP32, ADJACENT_ROWS, K_RANGE, PAIRED
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.backends.nvidia.lowering.casts import convert_float
from tegula.backends.nvidia.lowering.control import emit_live_floats
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, type_of
from tegula.backends.nvidia.lowering.matrix_descriptors import Descriptors
from tegula.backends.nvidia.lowering.scalars import register_type
from tegula.backends.nvidia.lowering.scaled_dots import Kind, Scale, scaled_mma
from tegula.backends.nvidia.lowering.transfers import Origin, read_shared
from tegula.elements import BY_MLIR_NAME

_FMA_DEPTH = 4
_UNROLLED_FMAS = 256
"""With more in a thread, K stays a loop. This bounds the code, and was fitted to no timing."""
_WGMMA_HEADROOM = 32
"""The registers that a thread needs beside one instruction's accumulators."""


def _ptx_types(op: ir.DotLike, element: str, total: str) -> str:
    """Those of a tensor instruction's result and its two operands."""
    operand = "tf32" if element == "f32" else BY_MLIR_NAME[element].ptx
    a, b = ("u8" if each else operand for each in ir.attribute_of(op, UNSIGNED, (0, 0)))
    return f"{BY_MLIR_NAME[total].ptx}.{a}.{b}"


def _fma(kernel: GpuKernel, op: ir.FMADotOp) -> Tile:
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    element, depth = contents_of(op.a)[0], contents_of(op.a)[1].shape[-1]
    chunk, size, where = min(_FMA_DEPTH, padded_size(depth)), ir.size_of(element), layout.positions
    a_unsigned, b_unsigned = ir.attribute_of(op, UNSIGNED, (0, 0))

    def operand(value: ir.Value, axis: int, k: Reg) -> Callable[[int, int], Reg]:
        """Reads `chunk` steps along K of what this thread's results need."""
        memory, shape = contents_of(value)[1], list(layout.shape)
        signed = not (a_unsigned if axis == -1 else b_unsigned)
        shape[axis] = chunk

        def position(register: int, step: int = 0) -> int:
            coordinates = where.coordinates(register)
            coordinates[axis] = step
            return positions(tuple(shape)).of(coordinates)

        along = [memory.offset(bit) * size for bit in positions(memory.shape).bits(axis)]
        along = [offset if 1 << i >= chunk else 0 for i, offset in enumerate(along)]
        origin = Origin(0, code.linear(k, along), union(along))
        if k.number is not None:
            origin = Origin(memory.offset(positions(memory.shape).step(axis, k.number)) * size)
        part = layout.mapped(tuple(shape), position)
        tile = read_shared(
            kernel, part, register_type(element), memory.part(part.shape), kernel.tiles[value][0], origin
        )
        tile = {
            r: code.resize(x, type, signed) if type[0] == "i" else convert_float(kernel, x, element, type)
            for r, x in tile.items()
        }
        firsts, stride = {r: position(r) for r in layout.registers}, position(0, 1)
        return lambda register, step: tile[firsts[register] + step * stride]

    def advance(k: Reg, totals: list[Reg]) -> list[Reg]:
        left, right = operand(op.a, -1, k), operand(op.b, -2, k)
        for step in range(chunk):
            terms = [
                (left(r, step), right(r, step), total)
                for r, total in zip(layout.registers, totals, strict=True)
            ]
            totals = [
                code.add(code.mul(x, y), z) if type[0] == "i" else code.intrinsic("fma", x, y, z)
                for x, y, z in terms
            ]
            code.force(totals)
        return totals

    start = kernel.tiles[op.accumulator]
    totals = [start[register] for register in layout.registers]
    if depth * len(totals) <= _UNROLLED_FMAS or depth <= chunk:
        for k in range(0, depth, chunk):
            totals = advance(code.constant(k), totals)
    else:

        def body(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            return code.compare("slt", state[0], depth - chunk), [
                code.add(state[0], chunk),
                *advance(state[0], state[1:]),
            ]

        totals = code.repeat([code.constant(0), *totals], body)[1:]
    return dict(zip(layout.registers, totals, strict=True))


class _Fragments:
    """An operand's registers, as the words that tensor instructions take. Padding along K reads as zero."""

    def __init__(self, kernel: GpuKernel, op: ir.TensorCoreDot, k_axis: int) -> None:
        value = op.a if k_axis == -1 else op.b
        half = 1 if PAIRED in op.attributes else MMA_K_BYTES // 2 // ir.size_of(ir.element_of(value))
        self._halves, self._row = (0,) if ir.element_of(value) == "f64" else (0, half), _second_row(op)
        self._code, self._layout, self._axis = kernel.code, kernel.layout_of(value), k_axis
        self._tile, self._size = kernel.tiles[value], ir.size_of(ir.element_of(value))
        self._zero = kernel.code.constant(0, type_of(value))
        if not isinstance(ir.producer_of(value), ir.ReadOp):
            self._tile = {
                r: kernel.code.select(kernel.is_inside(self._layout, r, [k_axis]), x, 0)
                for r, x in self._tile.items()
            }

    def words(self, result: list[int], k: int) -> list[Reg]:
        """For the instruction whose result starts at these coordinates."""
        where, count, coordinates = self._layout.positions, max(1, 4 // self._size), list(result)
        coordinates[self._axis] = k
        first = where.of(coordinates)
        rows = [0, where.step(-2, self._row)] if self._axis == -1 else [0]
        return [
            self._code.pack(
                [
                    self._tile.get(first | row | where.step(self._axis, half + i), self._zero)
                    for i in range(count)
                ]
            )
            for half in self._halves
            for row in rows
        ]


def _second_row(op: ir.TensorCoreDot) -> int:
    return 1 if ADJACENT_ROWS in op.attributes else 8


def _quad(op: ir.TensorCoreDot, layout: RegisterLayout) -> list[int]:
    """The four registers of a 16x8 block of results. In a smaller tile, some are the same."""
    down, right = layout.positions.step(-2, _second_row(op)), layout.positions.step(-1, 1)
    return [0, right, down, down | right]


def _mma(kernel: GpuKernel, op: ir.MMAOp) -> Tile:
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    element, quad = ir.element_of(op.a), _quad(op, layout)
    step = MMA_K_BYTES // ir.size_of(element)
    types = f"{_ptx_types(op, element, type)}.{BY_MLIR_NAME[type].ptx}"

    def multiply(a: list[Reg], b: list[Reg], sums: list[Reg]) -> list[Reg]:
        if element == "f64" and len(sums) == 4 and kernel.architecture.sm < 90:  # It has only 8 rows.
            return multiply(a[:1], b, sums[:2]) + multiply(a[1:], b, sums[2:])
        counts = len(sums), len(a), len(b), len(sums)
        lists = ", ".join(map(operand_list, itertools.accumulate(counts, initial=0), counts))
        text = f"mma.sync.aligned.m{4 * len(sums)}n8k{step}.row.col.{types} {lists};"
        if ir.is_fp8(element) and kernel.architecture.has_scaled_mma:
            # With scales of one, which spares fp32 sums the half rate that they have in the plain form.
            one = Scale(code.constant(ir.DotScaledOp.UNSCALED), byte=0, thread=0)
            return scaled_mma(kernel, Kind(element, element, "i8"), a, b, sums, one, one)
        operands = [code.bitcast(x, "f64") for x in a + b] if element == "f64" else a + b
        return code.assembly(text, [type] * len(sums), *operands, *sums)

    left, right = _Fragments(kernel, op, -1), _Fragments(kernel, op, -2)
    totals, zero = dict(kernel.tiles[op.accumulator]), code.constant(0, type)
    blocks = [(r, layout.positions.coordinates(r)) for r in layout.registers if not r & quad[-1]]
    for k, (first, corner) in itertools.product(range(0, ir.shape_of(op.a)[-1], step), blocks):
        before = [totals.get(first | part, zero) for part in quad]
        operands = left.words(corner, k), right.words(corner, k)
        if ADDS_IN_FP32 in op.attributes:
            parts = multiply(*operands, [zero] * 4)
            after = [code.pure("llvm.fadd", type, *pair) for pair in zip(before, parts, strict=True)]
            code.force(after)
        else:
            after = multiply(*operands, before)
        totals.update(zip((first | part for part in quad), after, strict=True))
    return {register: totals[register] for register in layout.registers}


def _descriptors(kernel: GpuKernel, buffer: ir.Value, k_axis: int, result: RegisterLayout) -> Descriptors:
    """The four warps of a group share one."""
    descriptors = Descriptors(kernel, buffer, k_axis)
    descriptors.shift_by_group([result.positions.coordinate(basis, 1 - k_axis) for basis in result.warps[2:]])
    return descriptors


def _widest_wgmma(kernel: GpuKernel) -> int:
    limit = min(kernel.partition.registers, kernel.metadata.options.maxnreg or math.inf)
    return next((n for n in (256, 128) if n // 2 + _WGMMA_HEADROOM <= limit), 64)


def _outlives_iteration(wgmma: ir.WGMMAOp) -> bool:
    return any(not isinstance(user, ir.WaitDotsOp) for user in ir.users_of(wgmma.result))


def _follows_wait(operand: ir.Value, body: ir.Block) -> bool:
    """Whether each register of a left operand is a constant, or is computed from a dot of this iteration.

    wgmma reads those registers until its group ends, so the next iteration may write them only after its
    first wait. Only a true dependence holds a write there: LLVM emits loads in their own order, and ptxas
    before 13.3 drops the moves that would stage them (CUDA's release notes; Triton issue 9433).
    """
    following: set[ir.Value] = set()
    for op in ir.operations_of(body):
        sources = [op.if_true, op.if_false] if isinstance(op, ir.SelectOp) else list(op.operands)
        if isinstance(op, ir.WaitDotsOp):
            following.add(op.result)
        elif isinstance(op, ir.PutOp) and op.value in following:
            following.add(op.scratch)
        elif isinstance(op, ir.GetOp) and op.scratch in following:
            following.add(op.result)
        elif isinstance(op, (ir.Elementwise, ir.ConvertOp)) and following.intersection(sources):
            # A select or a mask may fold, in some registers, to one of its operands.
            is_arithmetic = not isinstance(op, ir.SelectOp) and ir.is_float(ir.element_of(op.results[0]))
            if is_arithmetic or all(x in following or ir.constant_of(x) is not None for x in sources):
                following.update(op.results)
    return operand in following


def _wgmma(kernel: GpuKernel, op: ir.WGMMAOp) -> Tile:
    """The whole group is one statement, so that nothing can come between its fence and its commit."""
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    (element, memory), (rows, columns) = contents_of(op.b), layout.shape
    step, warps, start = MMA_K_BYTES // ir.size_of(element), op.warps, kernel.tiles[op.accumulator]
    own_columns = -(-columns // 16) * 16 if warps[1] == 1 else padded_size(columns) // warps[1]
    widest = _widest_wgmma(kernel)
    blocks = [
        (m, n, min(widest, own_columns - n))
        for m in range(0, rows, 16 * warps[0])
        for n in range(0, own_columns, widest)
    ]
    registers = [
        layout.positions.of((m, n + j)) | part
        for m, n, width in blocks
        for j in range(0, width, 8)
        for part in _quad(op, layout)
    ]
    starts_at_zero = all(x.number == 0 for x in start.values())
    if not starts_at_zero and len(ir.users_of(op.accumulator)) > 1:
        emit_live_floats(kernel, op)  # Nothing may read the accumulator while it is in flight.
    elif ir.attribute_of(op, K_RANGE, (0,))[0]:
        emit_live_floats(kernel, op)  # The last partial sum is added first, which frees its registers.

    right = _descriptors(kernel, op.b, 0, layout)
    left = _descriptors(kernel, op.a, 1, layout) if is_buffer(op.a) else None
    fragments = None if left else _Fragments(kernel, op, -1)
    inputs = [right.address] + ([left.address] if left else [])
    options = "" if type == "i32" else ", 1, 1"
    if ir.size_of(element) == 2:
        options += "".join(f", {side.transposed}" for side in (left, right) if side)
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    first_k, end_k = ir.attribute_of(op, K_RANGE, (0, memory.shape[0]))
    for k in range(first_k, end_k, step):
        first, adds = 0, int(k > first_k or not starts_at_zero)
        for m, n, width in blocks:
            lines.append(right.make("b", len(registers), n, k))
            if fragments:
                source = operand_list(len(registers) + len(inputs), 4)
                inputs += fragments.words([m, n], k)
            elif left:
                source = "a"
                lines.append(left.make("a", len(registers) + 1, m, k))
            opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{step}.{_ptx_types(op, element, type)}"
            lines.append(f"{opcode} {operand_list(first, width // 2)}, {source}, b, {adds}{options};")
            first += width // 2
    lines.append("wgmma.commit_group.sync.aligned; }")
    if fragments and _outlives_iteration(op) and not _follows_wait(op.a, op.block):
        lines.append("wgmma.wait_group.sync.aligned 0;")
    tied = [] if starts_at_zero else [start.get(register) or code.constant(0, type) for register in registers]
    # The registers that hold only padding stay in the tile until the wait, which must name them too.
    return dict(
        zip(
            registers,
            code.assembly("\n\t".join(lines), [type] * len(registers), *inputs, tied=tied),
            strict=True,
        )
    )


def _wait_wgmmas(kernel: GpuKernel, op: ir.WaitDotsOp) -> Tile:
    value = kernel.tiles[op.value]
    text = f"wgmma.wait_group.sync.aligned {op.pending};"
    finished = kernel.code.assembly(text, [x.type for x in value.values()], tied=list(value.values()))
    tile = dict(zip(value, finished, strict=True))
    return {register: tile[register] for register in kernel.layout_of(op.result).registers}


RULES: Rules = {
    ir.FMADotOp: _fma,
    ir.MMAOp: _mma,
    ir.WGMMAOp: _wgmma,
    ir.WaitDotsOp: _wait_wgmmas,
}
