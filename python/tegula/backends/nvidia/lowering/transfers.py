"""Moves tiles between registers and shared memory. The two layouts decide the instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, span, union
from tegula.backends.gpu.layouts.linear import RegisterLayout, SharedLayout
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Tile, split_address
from tegula.backends.nvidia.lowering.scalars import word_form
from tegula.backends.nvidia.swizzles import VECTOR_BYTES


class Origin(NamedTuple):
    """Where a part of a buffer starts, as an offset in bytes to XOR in."""

    known: int = 0
    varying: Reg | None = None
    varying_mask: int = 0


_WHOLE = Origin()


class Addresses:
    """One thread's addresses. Only the bits that the swizzle mixes cost an XOR; the rest are immediates."""

    def __init__(
        self,
        kernel: GpuKernel,
        memory: SharedLayout,
        size: int,
        base: Reg,
        threads: Sequence[int],
        origin: Origin = _WHOLE,
    ) -> None:
        self._code, self._memory, self._size, self._base, self._known = (
            kernel.code,
            memory,
            size,
            base,
            origin.known,
        )
        offsets = [memory.offset(basis) * size for basis in threads]
        self._mixed = union(offsets) | origin.varying_mask
        self._own = kernel.code.bitwise(
            "xor", kernel.code.linear(kernel.thread, offsets), origin.varying or 0
        )

    def of(self, register: int) -> Reg:
        offset, code = self._memory.offset(register) * self._size ^ self._known, self._code
        return code.add(
            code.add(self._base, code.bitwise("xor", self._own, offset & self._mixed)), offset & ~self._mixed
        )


class _Form(NamedTuple):
    registers: list[int]
    """The register bits that one instruction moves."""
    threads: Sequence[int]
    """The position whose address each bit of the thread's number gives."""
    matrix: str = ""
    """The suffix of `ldmatrix` or `stmatrix`, if it is one."""


def _choose_form(
    layout: RegisterLayout, memory: SharedLayout, size: int, fixed: int, matrices: bool
) -> _Form:
    registers = bits_of(layout.register_mask & ~fixed)
    offsets = {basis: memory.offset(basis) * size for basis in (*registers, *layout.threads)}
    at = {offset: basis for basis, offset in offsets.items()}

    def is_row(bases: Sequence[int]) -> bool:
        """Whether these bases step through consecutive bytes, which no other basis disturbs."""
        others = union(offset for basis, offset in offsets.items() if basis not in bases)
        return [offsets[b] for b in bases] == [size << i for i in range(len(bases))] and not others % (
            size << len(bases)
        )

    vector: list[int] = []
    while (
        size << len(vector) < VECTOR_BYTES
        and (bit := at.get(size << len(vector))) in registers
        and is_row([*vector, bit])
    ):
        vector.append(bit)
    lanes, warps = layout.lanes, layout.warps
    if not matrices or size << len(vector) > 4:
        return _Form(vector, layout.threads)
    if size << len(vector) == 4 and is_row([*vector, *lanes[:2]]):
        word, rows, suffix = vector, lanes[2:], ""
    elif (
        size << len(vector) == 2
        and lanes[0] >> 1 in registers
        and lanes[0] >> 1 not in vector
        and is_row([*vector, *lanes[2:]])
    ):
        word, rows, suffix = [*vector, lanes[0] >> 1], (lanes[0] >> 1, *lanes[:2]), ".trans"
    else:
        return _Form(vector, layout.threads)
    # In the order of an `mma` operand's registers, so that none has to be moved.
    is_left = lanes[0] & layout.positions.masks[-1]
    wanted = [lanes[4] * 2] * bool(is_left) + [lanes[1] * 2] + registers
    extra = [bit for bit in dict.fromkeys(wanted) if bit in registers and bit not in word][:2]
    return _Form(
        word + extra,
        (*rows, *(extra + [0, 0])[:2], *warps),
        f".sync.aligned.m8n8.x{1 << len(extra)}{suffix}.shared.b16",
    )


def in_whole_words(layout: RegisterLayout, memory: SharedLayout, size: int) -> RegisterLayout:
    """Where each of four lanes wants a byte of the same words, as for e2m1, all had better read the words."""
    next_words = {4, 8} <= set(map(memory.offset, bits_of(layout.register_mask)))
    is_shared = size == 1 and [*map(memory.offset, layout.lanes[:2])] == [1, 2]
    is_aligned = not union(x for x in memory.offsets if x > 2) & 3
    return layout.gathered(union(layout.lanes[:2])) if is_shared and next_words and is_aligned else layout


def _own_bytes(kernel: GpuKernel, layout: RegisterLayout, read: Tile) -> Tile:
    code, own = kernel.code, kernel.code.linear(kernel.thread, [8, 16])
    words = {r: code.pack([read[r | part] for part in span(layout.lanes[:2])]) for r in layout.registers}
    return {r: code.resize(code.bitwise("lshr", word, own), "i8") for r, word in words.items()}


def read_shared(
    kernel: GpuKernel,
    layout: RegisterLayout,
    type: str,
    memory: SharedLayout,
    base: Reg,
    origin: Origin = _WHOLE,
    turn: tuple[int, int] = (0, 0),
    peer: int | None = None,
) -> Tile:
    """With `turn`, only the registers whose bits under its first number equal its second."""
    is_plain = not turn[0] and not layout.positions.padded_axes and origin == _WHOLE and peer is None
    if is_plain and (wide := in_whole_words(layout, memory, ir.size_of(type))) != layout:
        return _own_bytes(kernel, layout, read_shared(kernel, wide, type, memory, base))
    form = _choose_form(layout, memory, ir.size_of(type), turn[0], matrices=peer is None)
    base, space = (base, "shared") if peer is None else (kernel.in_block(peer, base), "shared::cluster")
    addresses, parts = (
        Addresses(kernel, memory, ir.size_of(type), base, form.threads, origin),
        span(form.registers),
    )
    suffix, words = word_form(type, len(parts))
    opcode = f"ldmatrix{form.matrix}" if form.matrix else f"ld.{space}{suffix}"
    tile: Tile = {}
    for first in (r for r in layout.registers if not r & parts[-1] and r & turn[0] == turn[1]):
        register, address = split_address(addresses.of(first), len(words))
        loaded = kernel.code.assembly(f"{opcode} {operand_list(0, len(words))}, {address};", words, register)
        tile.update(
            zip(
                (first | part for part in parts),
                kernel.code.from_words(loaded, type, len(parts)),
                strict=True,
            )
        )
    return {r: tile[r] for r in layout.registers if r in tile} if layout.positions.padded_axes else tile


def write_shared(
    kernel: GpuKernel,
    layout: RegisterLayout,
    tile: Tile,
    memory: SharedLayout,
    base: Reg,
    turn: tuple[int, int] = (0, 0),
) -> None:
    """Writes the whole padded shape: zero stands in for a register that holds only padding."""
    code, type = kernel.code, tile[0].type
    form = _choose_form(
        layout, memory, ir.size_of(type), turn[0], kernel.architecture.sm >= 90 and not layout.copy_mask
    )
    addresses, parts = Addresses(kernel, memory, ir.size_of(type), base, form.threads), span(form.registers)
    suffix, words = word_form(type, len(parts))
    opcode, zero = f"stmatrix{form.matrix}" if form.matrix else f"st.shared{suffix}", code.constant(0, type)
    for first in span(bits_of(layout.register_mask & ~parts[-1] & ~turn[0])):
        register, address = split_address(addresses.of(first), 0)
        data = code.to_words([tile.get(first | turn[1] | part, zero) for part in parts])
        kernel.guarded(
            kernel.is_owner(layout),
            f"{opcode} {address}, {operand_list(1, len(words))};",
            [],
            register,
            *data,
        )
