"""An NVIDIA GPU, as the shared passes see it. Importing this loads MLIR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tegula import ir
from tegula.backends.gpu.chips import Chip
from tegula.backends.gpu.configuration import chip_of
from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape, SharedLayout, positions
from tegula.backends.nvidia import fragments
from tegula.backends.nvidia.architectures import LANES, TMEM_COLUMNS, Architecture
from tegula.backends.nvidia.swizzles import ROW_BYTES, SWIZZLE_PERIOD, VECTOR_BYTES, swizzled

# The marks that only this back end's passes leave.
PAIRED = "tilegpu.paired"
"""A tf32 MMA whose threads hold pairs of neighbours along K, as an accumulator does."""
ADJACENT_ROWS = "tilegpu.adjacent_rows"
"""A thread's two rows of the left operand and the result are neighbours, and not 8 apart."""
ADDS_IN_FP32 = "tilegpu.adds_in_fp32"
"""Each `mma.sync` starts from zero, and is then added to the accumulator."""
K_RANGE = "tilegpu.k_range"
"""The start and the end of the part of its operands that a `wgmma` multiplies."""
UNIFORM = "tilegpu.uniform"
"""A loaded scalar is passed through a shuffle, by which ptxas knows that all lanes have the same."""
MMA_GROUPS = "tilegpu.mma_groups"
"""On the two mbarriers that tell when a group of `tc_mma`s has ended."""


@dataclass(frozen=True)
class NvidiaChip(Chip):
    architecture: Architecture

    @staticmethod
    def of(architecture: Architecture) -> NvidiaChip:
        return NvidiaChip(
            architecture=architecture,
            lanes=LANES,
            shared_bytes=architecture.shared_bytes,
            thread_registers=255,
            block_registers=64 << 10,
            vector_bytes=VECTOR_BYTES,
            sector_bytes=32,
            line_bytes=128,
            bank_row_bytes=ROW_BYTES,
            buffer_alignment=SWIZZLE_PERIOD,
            smallest_copy=4,  # `cp.async` moves 4, 8 or 16 bytes.
            smallest_shuffled=2,  # ptxas has miscompiled shuffled bytes: see docs/toolchain-bugs.md.
        )

    @property
    def can_specialize(self) -> bool:
        return self.architecture.has_tma

    @property
    def moves_registers(self) -> bool:
        return self.architecture.moves_registers

    @property
    def cluster_blocks(self) -> int:
        return self.architecture.cluster_blocks

    @property
    def multicasts(self) -> bool:
        return self.architecture.multicasts

    @property
    def tensor_columns(self) -> int:
        return TMEM_COLUMNS * self.architecture.has_tcgen05

    def consumer_warps(self, dots: Sequence[ir.DotLike], num_warps: int) -> int:
        """Two groups for one, where each gets whole `wgmma`s, or one could not hold a loop's results."""
        shapes = [positions(ir.shape_of(dot.result)).padded_shape for dot in dots]
        if num_warps != self.group_warps or not shapes or any(len(shape) != 2 for shape in shapes):
            return num_warps
        is_tall = self.architecture.has_wgmma and all(rows >= 128 for rows, _ in shapes)
        held = Counter[ir.Operation]()
        for dot, (rows, columns) in zip(dots, shapes, strict=True):
            held[dot.parent] += rows * columns
        is_large = max(held.values()) > 128 * 128
        return 2 * num_warps if is_tall or is_large else num_warps

    def tmem_layout(self, shape: Shape, size: int, num_warps: int) -> RegisterLayout:
        return fragments.tensor_memory(shape, size, num_warps)

    def atomic_length(self, op: ir.Atomic) -> int:
        """From the PTX ISA's "atom"."""
        if not isinstance(op, ir.AtomicRMWOp) or op.kind != "fadd":
            return 1
        lengths = {"f16": 8, "bf16": 8, "f32": 4} if self.architecture.sm >= 90 else {"f16": 2}
        return lengths.get(ir.element_of(op.result), 1)

    def buffer_layout(self, shape: Shape, size: int, axis: int) -> SharedLayout:
        return swizzled(shape, size, axis)

    def dot_layouts(self, op: ir.TensorCoreDot) -> list[RegisterLayout]:
        if isinstance(op, ir.ScaledMMAOp):
            return _scaled_layouts(op)
        word = 2 if PAIRED in op.attributes else max(1, 4 // ir.size_of(ir.element_of(op.a)))
        adjacent, a, b = ADJACENT_ROWS in op.attributes, ir.shape_of(op.a), ir.shape_of(op.b)
        return [
            *([fragments.operand_a(a, word, op.warps, adjacent)] if a else []),
            *([fragments.operand_b(b, word, op.warps)] if b else []),
            fragments.accumulator(ir.shape_of(op.result), op.warps, isinstance(op, ir.WGMMAOp), adjacent),
        ]


def _scaled_layouts(op: ir.ScaledMMAOp) -> list[RegisterLayout]:
    """Beside fp8, two bytes of e2m1 are spread over a word."""
    a, b = (ir.is_fp8(ir.element_of(each)) for each in (op.a, op.b))
    result = fragments.accumulator(ir.shape_of(op.result), op.warps, False)
    return [
        fragments.operand_a(ir.shape_of(op.a), 2 if b and not a else 4, op.warps),
        fragments.operand_b(ir.shape_of(op.b), 2 if a and not b else 4, op.warps),
        result,
        fragments.block_scales(ir.shape_of(op.a_scale), result, -2),
        fragments.block_scales(ir.shape_of(op.b_scale), result, -1),
    ]


def architecture_of(op: ir.Operation) -> Architecture:
    chip = chip_of(op)
    assert isinstance(chip, NvidiaChip)
    return chip.architecture
