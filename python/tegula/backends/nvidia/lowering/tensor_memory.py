"""Blackwell's tensor memory, and the dots whose results lie there.

An address has a row in its upper half and a 32-bit column in its lower. Every instruction here is
asynchronous, so each stands between the fences that order it with barriers and mbarriers, which cost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, span
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS, contents_of, is_tmem
from tegula.backends.gpu.layouts.linear import RegisterLayout, padded_size, positions
from tegula.backends.gpu.marks import UNSIGNED
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.backends.nvidia.lowering.control import emit_live_floats
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, split_address, type_of
from tegula.backends.nvidia.lowering.matrix_descriptors import Descriptors
from tegula.backends.nvidia.lowering.mbarriers import cta_group, for_pair, in_first_warp, issue
from tegula.elements import BY_MLIR_NAME

_AFTER_SYNC, _BEFORE_SYNC = "tcgen05.fence::after_thread_sync;", "tcgen05.fence::before_thread_sync;"
_MOST_WORD_BITS = 6
"""One transfer moves up to 64 registers, so that ptxas can work on the first while the next arrive."""
_WIDEST = 256
_KINDS = {
    **{"f16": ("f16", 0), "bf16": ("f16", 1), "f32": ("tf32", 2)},
    **{"e4m3": ("f8f6f4", 0), "e5m2": ("f8f6f4", 1), "s8": ("i8", 1)},
}
"""By an operand's type: the instruction's `.kind`, and the type's number within that."""


def offset_in(matrix: ir.Value, row: int, column: int) -> int:
    """A matrix of 64 rows has 16 in each quarter of the memory (PTX ISA, "Data Path Layout Organization")."""
    tile = ir.tile_in(matrix.type)
    (rows, columns), size = positions(ir.shape_of(tile)).padded_shape, ir.size_of(ir.element_of(tile))
    block, lane = divmod(row, TMEM_ROWS) if rows >= TMEM_ROWS else (0, row // 16 * LANES + row % 16)
    return lane << 16 | (block * columns + column) * size // 4


def _reserve(kernel: GpuKernel, op: ir.ReserveTMemOp) -> None:
    kernel.metadata.backend["tensor_columns"] = op.columns
    text = (
        f"tcgen05.alloc.{cta_group(kernel)}.sync.aligned.shared::cta.b32 [$0], {op.columns};\n\t"
        f"tcgen05.relinquish_alloc_permit.{cta_group(kernel)}.sync.aligned;\n\t{_BEFORE_SYNC}"
    )
    in_first_warp(kernel, lambda: kernel.code.assembly(text, [], kernel.scalar(op.scratch)))


def _use(kernel: GpuKernel, op: ir.UseTMemOp) -> None:
    (address,) = kernel.code.assembly("ld.shared.b32 $0, [$1];", ["i32"], kernel.scalar(op.scratch))
    kernel.tensor_memory = kernel.code.shuffle("idx", address, kernel.code.constant(0))
    kernel.code.force([kernel.tensor_memory])


def _free(kernel: GpuKernel, op: ir.FreeTMemOp) -> None:
    text = f"{_AFTER_SYNC}\n\ttcgen05.dealloc.{cta_group(kernel)}.sync.aligned.b32 $0, {op.columns};"
    in_first_warp(kernel, lambda: kernel.code.assembly(text, [], kernel.tensor_memory))


class _Transfer(NamedTuple):
    form: str
    address: Reg
    registers: list[int]
    """In the order of the instruction's operands, and of the elements in each."""


def _transfers(kernel: GpuKernel, op: ir.TMemTransfer, tile: ir.Value) -> Iterator[_Transfer]:
    code, layout, size = kernel.code, kernel.layout_of(tile), ir.size_of(ir.element_of(tile))
    where, packed = layout.positions, (4 // size).bit_length() - 1
    bits = bits_of(layout.register_mask & where.masks[1])
    if where.padded_shape[0] >= TMEM_ROWS:
        shape, each = "32x32b", 1
    else:
        shape, each = ("16x256b", 4) if size == 4 else ("16x128b", 2)
        bits.insert(max(1, packed), where.step(0, 8))
    parts = span(bits[: packed + _MOST_WORD_BITS])

    def offset(position: int) -> int:
        return offset_in(op.buffer, *where.coordinates(position))

    own = code.add(
        kernel.scalar(op.buffer), code.linear(kernel.uniform_warp(), list(map(offset, layout.warps)))
    )
    form = f"sync.aligned.{shape}.x{(len(parts) >> packed) // each}.b32"
    for first in (register for register in layout.registers if not register & parts[-1]):
        yield _Transfer(form, code.add(own, offset(first)), [first | part for part in parts])


def _load(kernel: GpuKernel, op: ir.TMemLoadOp) -> Tile:
    code, type, tile = kernel.code, type_of(op.result), dict[int, Reg]()
    emit_live_floats(kernel, op)
    code.assembly(_AFTER_SYNC, [])
    for form, start, registers in _transfers(kernel, op, op.result):
        base, address = split_address(start, len(registers))
        text = f"tcgen05.ld.{form} {operand_list(0, len(registers))}, {address};"
        tile.update(zip(registers, code.assembly(text, [type] * len(registers), base), strict=True))
    code.assembly(f"tcgen05.wait::ld.sync.aligned;\n\t{_BEFORE_SYNC}", [])
    return {register: tile[register] for register in kernel.layout_of(op.result).registers}


def _store(kernel: GpuKernel, op: ir.TMemStoreOp) -> None:
    code, layout, zero = kernel.code, kernel.layout_of(op.value), kernel.code.constant(0, type_of(op.value))
    tile = {r: code.select(kernel.is_inside(layout, r), x, zero) for r, x in kernel.tiles[op.value].items()}
    code.assembly(_AFTER_SYNC, [])
    for form, start, registers in _transfers(kernel, op, op.value):
        words, (base, address) = (
            code.to_words([tile.get(r, zero) for r in registers]),
            split_address(start, 0),
        )
        text = f"tcgen05.st.{form} {address}, {operand_list(1, len(words))};"
        kernel.guarded(_is_first_group(kernel, layout), text, [], base, *words)
    code.assembly(f"tcgen05.wait::st.sync.aligned;\n\t{_BEFORE_SYNC}", [])


def _is_first_group(kernel: GpuKernel, layout: RegisterLayout) -> Reg:
    code, copies = kernel.code, layout.copy_mask // LANES
    return code.compare("eq", code.bitwise("and", kernel.uniform_warp(), copies), 0)


class InstructionDescriptor(NamedTuple):
    """For the kinds without scales (PTX ISA, "Instruction descriptor")."""

    is_integer: bool
    types: tuple[int, ...]
    transposed: tuple[int, int]
    rows: int
    columns: int

    @property
    def word(self) -> int:
        (a, b), total = self.types, 2 if self.is_integer else 1
        flags = self.transposed[0] << 15 | self.transposed[1] << 16
        return total << 4 | a << 7 | b << 10 | flags | self.columns // 8 << 17 | self.rows // 16 << 24


def _mma(kernel: GpuKernel, op: ir.TCMMAOp) -> None:
    element, memory = contents_of(op.b)
    kind, number = _KINDS[BY_MLIR_NAME[element].ptx]
    types = tuple(0 if is_unsigned else number for is_unsigned in ir.attribute_of(op, UNSIGNED, (0, 0)))
    rows, columns = ir.shape_of(ir.tile_in(op.total.type))
    height, columns = min(TMEM_ROWS, padded_size(rows)), min(padded_size(columns), -(-columns // 16) * 16)
    left, right = None if is_tmem(op.a) else Descriptors(kernel, op.a, 1), Descriptors(kernel, op.b, 0)
    transposed = left.transposed if left else 0, right.transposed

    lines = [f"{{ .reg .b32 low; .reg .b64 a, b; .reg .pred always; setp.eq.u32 always, 0, 0; {_AFTER_SYNC}"]
    for m in range(0, rows, height):
        for n in range(0, columns, _WIDEST):
            shape = InstructionDescriptor(
                kind == "i8", types, transposed, height << op.paired, min(_WIDEST, columns - n)
            )
            for k in range(0, memory.shape[0], MMA_K_BYTES // ir.size_of(element)):
                lines += [right.make("b", 2, n, k), *([left.make("a", 1, m, k)] if left else [])]
                a = "a" if left else f"[$1+{offset_in(op.a, m, k)}]"
                operands = (
                    f"[$0+{offset_in(op.total, m, n)}], {a}, b, {shape.word:#x}, {'always' if k else '$3'}"
                )
                lines.append(f"@$4 tcgen05.mma.{cta_group(kernel)}.kind::{kind} {operands};")
    inputs = kernel.scalar(op.total), left.address if left else kernel.scalar(op.a), right.address
    text = "\n\t".join(lines) + " }"
    issue(
        kernel,
        lambda elected: kernel.code.assembly(text, [], *inputs, kernel.scalar(op.adds), elected),
        for_pair(kernel),
    )


RULES: Rules = {
    ir.ReserveTMemOp: _reserve,
    ir.UseTMemOp: _use,
    ir.FreeTMemOp: _free,
    ir.TMemLoadOp: _load,
    ir.TMemStoreOp: _store,
    ir.TCMMAOp: _mma,
}
