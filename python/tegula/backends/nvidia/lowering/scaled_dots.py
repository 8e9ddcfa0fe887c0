"""Dots whose scales the tensor cores apply: by `mma.sync` from registers, and by `tcgen05.mma`."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS, contents_of
from tegula.backends.gpu.layouts.linear import padded_size, positions
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.matrix_descriptors import Descriptors, in_units
from tegula.backends.nvidia.lowering.mbarriers import cta_group, for_pair, issue
from tegula.backends.nvidia.lowering.tensor_memory import offset_in
from tegula.backends.nvidia.passes.block_scaling import (
    BLOCK_COLUMNS,
    BLOCK_GROUPS,
    E2M1,
    E8M0,
    as_bytes,
    scale_blocks,
)
from tegula.elements import BY_MLIR_NAME

_SCALE_DESCRIPTOR = 128 // 16 | 1 << 14
"""The high word, for rows of 16 bytes with no swizzle, of which each 8 follow the last."""
_FIRST_BLOCK = 7


class Kind(NamedTuple):
    """The elements of both operands, and of their scales."""

    a: str
    b: str
    scale: str

    @property
    def is_all_e2m1(self) -> bool:
        return self.a == self.b == E2M1

    @property
    def qualifiers(self) -> str:
        name = "mxf8f6f4" if not self.is_all_e2m1 else "mxf4" if self.scale == E8M0 else "mxf4nvf4"
        return f"kind::{name}.block_scale"

    @property
    def depth(self) -> int:
        """Of one instruction."""
        return MMA_K_BYTES << self.is_all_e2m1

    @property
    def group(self) -> int:
        return 32 if self.scale == E8M0 else 16


class Scale(NamedTuple):
    word: Reg
    byte: int
    thread: int
    """Which of four lanes, or which pair of them, holds the word."""


def scaled_mma(
    kernel: GpuKernel, kind: Kind, a: list[Reg], b: list[Reg], sums: list[Reg], left: Scale, right: Scale
) -> list[Reg]:
    operands = ".".join("e2m1" if each == E2M1 else BY_MLIR_NAME[each].ptx for each in (kind.a, kind.b))
    types = f"f32.{operands}.f32.{'ue8m0' if kind.scale == E8M0 else 'ue4m3'}"
    form = f"m16n8k{kind.depth}.row.col.{kind.qualifiers}.scale_vec::{kind.depth // kind.group}X.{types}"
    lists = ", ".join(map(operand_list, (0, 4, 8, 10), (4, 4, 2, 4)))
    scales = f"$14, {{{left.byte}, {left.thread}}}, $15, {{{right.byte}, {right.thread}}}"
    text = f"mma.sync.aligned.{form} {lists}, {scales};"
    return kernel.code.assembly(text, ["f32"] * 4, *a, *b, *sums, left.word, right.word)


class _Side:
    """An operand and its scales, in registers."""

    def __init__(
        self, kernel: GpuKernel, kind: Kind, values: ir.Value, scales: ir.Value, is_left: bool
    ) -> None:
        self._kernel, self._kind, self._values, self._scales, self._is_left = (
            kernel,
            kind,
            values,
            scales,
            is_left,
        )
        self._is_e2m1 = ir.element_of(values) == E2M1

    def _bytes(self, tile: ir.Value, first: int, axis: int, count: int) -> Reg:
        code, where, held = (
            self._kernel.code,
            self._kernel.layout_of(tile).positions,
            self._kernel.tiles[tile],
        )
        steps = (where.step(axis, i) if i < where.padded_shape[axis] else None for i in range(count))
        zero = code.constant(0, "i8")
        return code.pack([zero if step is None else held.get(first | step, zero) for step in steps])

    def _spread(self, pairs: Reg) -> Reg:
        """Each of four e2m1 codes goes to the middle of a byte."""
        code = self._kernel.code
        apart = code.instruction(
            "prmt.b32", "i32", code.resize(pairs, "i32"), code.constant(0), code.constant(0x4140)
        )
        both = code.bitwise("or", code.bitwise("shl", apart, 2), code.bitwise("shl", apart, 6))
        return code.bitwise("and", both, 0x3C3C3C3C)

    def words(self, corner: list[int], k: int) -> list[Reg]:
        """For the instruction whose result starts at these coordinates."""
        where, axis = self._kernel.layout_of(self._values).positions, -1 if self._is_left else -2
        count = 2 if self._is_e2m1 and not self._kind.is_all_e2m1 else 4
        coordinates = list(corner)
        coordinates[axis] = k >> self._is_e2m1
        words = [
            self._bytes(self._values, where.of(coordinates) | half | row, axis, count)
            for half in (0, where.step(axis, 4 * count))
            for row in ((0, where.step(-2, 8)) if self._is_left else (0,))
        ]
        return words if count == 4 else [*map(self._spread, words)]

    def scale(self, corner: list[int], k: int) -> Scale:
        layout, (*batch, row, column) = self._kernel.layout_of(self._scales), corner
        word, byte = divmod(k // self._kind.group, 4)
        position = layout.positions.of([*batch, row if self._is_left else column, 4 * word])
        choosing = layout.lanes[self._is_left : 2]
        thread = sum(bool(position & basis) << i for i, basis in enumerate(choosing))
        return Scale(self._bytes(self._scales, position & ~layout.thread_mask, -1, 4), byte, thread)


def _by_warps(kernel: GpuKernel, op: ir.ScaledMMAOp) -> Tile:
    layout, kind = kernel.layout_of(op.result), Kind(*map(ir.element_of, (op.a, op.b, op.a_scale)))
    sides = _Side(kernel, kind, op.a, op.a_scale, True), _Side(kernel, kind, op.b, op.b_scale, False)
    down, right = layout.positions.step(-2, 8), layout.positions.step(-1, 1)
    quad, totals, zero = (
        [0, right, down, down | right],
        dict(kernel.tiles[op.accumulator]),
        kernel.code.constant(0, "f32"),
    )
    blocks = [(r, layout.positions.coordinates(r)) for r in layout.registers if not r & quad[-1]]
    depth = ir.shape_of(op.a)[-1] << (kind.a == E2M1)
    for k, (first, corner) in itertools.product(range(0, depth, kind.depth), blocks):
        a, b = (side.words(corner, k) for side in sides)
        before = [totals.get(first | part, zero) for part in quad]
        after = scaled_mma(kernel, kind, a, b, before, *(side.scale(corner, k) for side in sides))
        totals.update(zip((first | part for part in quad), after, strict=True))
    return {register: totals[register] for register in layout.registers}


def _instruction_descriptor(
    kind: Kind, transposed: tuple[int, int], rows: int, columns: int, byte: int
) -> int:
    """With the scales from `byte` of their words (PTX ISA, "Instruction descriptor")."""
    numbers = {"f8E4M3FN": 0, "f8E5M2": 1, E2M1: 1 if kind.is_all_e2m1 else 5}
    types = numbers[kind.a] << 7 | numbers[kind.b] << 10 | (kind.scale == E8M0) << 23
    shape = columns // 8 << 17 | rows // 128 << 27
    return types | shape | transposed[0] << 15 | transposed[1] << 16 | byte << 4 | byte << 29


class _Landing:
    """Where one operand's scales lie in tensor memory. The blocks of the same groups are neighbours."""

    def __init__(self, buffer: ir.Value, start: int) -> None:
        self._memory, self._start = contents_of(buffer)[1], start
        self._down, self._along = scale_blocks(*self._memory.shape)
        self.end = start + BLOCK_COLUMNS * self._down * self._along

    def _column(self, row: int, group: int) -> int:
        return self._start + BLOCK_COLUMNS * (group // BLOCK_GROUPS * self._down + row // TMEM_ROWS)

    def block(self, row: int, group: int) -> str:
        """The operand of the assembly that has its address."""
        return f"${_FIRST_BLOCK + self._column(row, group) // BLOCK_COLUMNS}"

    def copies(self, group: str, source: str) -> list[str]:
        rows, groups = self._memory.shape
        return [
            f"add.s32 low, {source}, {self._memory.offset(positions(self._memory.shape).of(at)) // 16}; "
            f"mov.b64 a, {{low, {_SCALE_DESCRIPTOR:#x}}}; "
            f"@$4 tcgen05.cp.{group}.32x128b.warpx4 [{self.block(*at)}], a;"
            for at in itertools.product(range(0, rows, TMEM_ROWS), range(0, groups, BLOCK_GROUPS))
        ]


def _in_tensor_memory(kernel: GpuKernel, op: ir.TCScaledMMAOp) -> None:
    """The copies overwrite the scales of the last dot with no wait, as NVIDIA's own kernels do."""
    code, kind = kernel.code, Kind(*(contents_of(each)[0] for each in (op.a, op.b, op.a_scale)))
    rows, columns = ir.shape_of(ir.tile_in(op.total.type))
    columns = min(padded_size(columns), -(-columns // 16) * 16)

    def descriptors(buffer: ir.Value, k_axis: int) -> Descriptors:
        memory = contents_of(buffer)[1]
        return Descriptors(kernel, buffer, k_axis, as_bytes(memory.shape, k_axis) if memory.gaps else None)

    left, right = descriptors(op.a, 1), descriptors(op.b, 0)
    right_scales = _Landing(op.b_scale, 0)
    left_scales = _Landing(op.a_scale, right_scales.end)
    lines = [
        "{ .reg .b32 low; .reg .b64 a, b; .reg .pred always; setp.eq.u32 always, 0, 0;",
        "tcgen05.fence::after_thread_sync;",
        *left_scales.copies(cta_group(kernel), "$5"),
        *right_scales.copies(cta_group(kernel), "$6"),
    ]
    depth = contents_of(op.a)[1].shape[1] << (kind.a == E2M1)
    for m, k in itertools.product(range(0, rows, TMEM_ROWS), range(0, depth, kind.depth)):
        group, along = k // kind.group, k // kind.depth * MMA_K_BYTES
        word = _instruction_descriptor(
            kind, (left.transposed, right.transposed), TMEM_ROWS << op.paired, columns, group % BLOCK_GROUPS
        )
        scales = f"[{left_scales.block(m, group)}], [{right_scales.block(0, group)}]"
        operands = f"[$0+{offset_in(op.total, m, 0)}], a, b, {word:#x}, {scales}, {'always' if k else '$3'}"
        lines += left.make("a", 1, m, along), right.make("b", 2, 0, along)
        lines.append(f"@$4 tcgen05.mma.{cta_group(kernel)}.{kind.qualifiers}.block{kind.group} {operands};")
    first = kernel.scalar(op.total), left.address, right.address, kernel.scalar(op.adds)
    sources = [in_units(code, kernel.scalar(each)) for each in (op.a_scale, op.b_scale)]
    # As registers, which stay outside the loop. The instruction takes no offset beside them.
    blocks = [code.add(kernel.scalar(op.landing), x) for x in range(0, left_scales.end, BLOCK_COLUMNS)]
    text = "\n\t".join(lines) + " }"
    issue(
        kernel,
        lambda elected: code.assembly(text, [], *first, elected, *sources, *blocks),
        for_pair(kernel),
    )


RULES: Rules = {ir.ScaledMMAOp: _by_warps, ir.TCScaledMMAOp: _in_tensor_memory}
