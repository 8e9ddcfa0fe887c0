"""How `wgmma` and `tcgen05.mma` are told where an operand lies in shared memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.encoding import contents_of
from tegula.backends.gpu.layouts.linear import SharedLayout, positions
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel
from tegula.backends.nvidia.lowering.scalars import Scalars
from tegula.backends.nvidia.swizzles import row_width

_ROWS_PER_CORE_MATRIX = 8


class MatrixDescriptor(NamedTuple):
    """It counts bytes in units of 16 (PTX ISA, "Matrix Descriptor Format" and "Shared memory descriptor")."""

    leading_bytes: int
    """From one panel of the buffer to the next. Only a transposed operand uses it."""
    stride_bytes: int
    """From one core matrix's rows to the next one's."""
    swizzle: int
    """The bytes of a swizzled row."""
    is_tcgen05: bool

    def low_word(self, start_bytes: int) -> int:
        """Bits 0 to 13 are the start, and bits 16 to 29 the leading offset."""
        return start_bytes // 16 + (self.leading_bytes // 16 << 16)

    @property
    def high_word(self) -> int:
        """Bits 0 to 13 are the stride, bit 14 is the version, and bits 30 and 31 are the swizzle mode."""
        return self.stride_bytes // 16 | self.is_tcgen05 << 14 | {128: 1, 64: 2, 32: 3}[self.swizzle] << 30


def in_units(code: Scalars, address: Reg) -> Reg:
    """Term by term, since all are multiples of 16. A slot's number then costs one multiply-add."""
    base, units = address.base, code.constant(address.addend >> 4)
    if base is None:
        return units
    if base.name == "llvm.add":
        return functools.reduce(code.add, (in_units(code, term) for term in base.operands), units)
    if base.name == "llvm.mul" and (stride := base.operands[1].number) and stride % 16 == 0:
        return code.add(code.mul(base.operands[0], stride // 16), units)
    # In a cluster, the block's rank lies above the address.
    return code.add(code.bitwise("and", code.bitwise("lshr", base, 4), 0x3FFF), units)


class Descriptors:
    """Those of one operand. They differ only in their low word's address."""

    def __init__(
        self, kernel: GpuKernel, buffer: ir.Value, k_axis: int, seen_as: SharedLayout | None = None
    ) -> None:
        element, own = contents_of(buffer)
        self._memory = seen_as or own
        self._kernel, self._size, self._axis = kernel, ir.size_of(element), k_axis
        self._start, inner = kernel.scalar(buffer), self._memory.inner_axis
        row_bytes = row_width(self._memory.shape, self._size, inner)
        self.transposed = int(inner != k_axis)
        panel_bytes = self._bytes(row_bytes // self._size, 0) if self.transposed else 0
        self._descriptor = MatrixDescriptor(
            leading_bytes=max(16, panel_bytes),
            stride_bytes=_ROWS_PER_CORE_MATRIX * row_bytes,
            swizzle=row_bytes,
            is_tcgen05=kernel.architecture.has_tcgen05,
        )

    def shift_by_group(self, starts: Sequence[int]) -> None:
        """Each bit of the number of a group of four warps moves its operand so far across K."""
        code, offsets = self._kernel.code, [0, 0, *(self._bytes(start, 0) for start in starts)]
        self._start = code.add(self._start, code.linear(self._kernel.uniform_warp(), offsets))

    @property
    def address(self) -> Reg:
        """As the low word holds it: 14 bits, in units of 16 bytes."""
        return in_units(self._kernel.code, self._start)

    def _bytes(self, across: int, k: int) -> int:
        where = positions(self._memory.shape)
        return (
            self._memory.offset(where.step(1 - self._axis, across) | where.step(self._axis, k)) * self._size
        )

    def make(self, name: str, operand: int, across: int, k: int) -> str:
        """PTX that puts one in the register `name`, by way of `low`. `operand` is the number of `address`."""
        low, high = self._descriptor.low_word(self._bytes(across, k)), self._descriptor.high_word
        return f"add.s32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high:#x}}};"
