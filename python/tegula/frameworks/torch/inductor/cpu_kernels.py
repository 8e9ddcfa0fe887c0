"""Shapes Inductor's kernels for a CPU.

Left alone, Inductor sizes blocks for a GPU and times several of each. A CPU wants one long contiguous run
for each program, and Tegula takes blocks of any size, so a block can be a whole row and need no mask.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
from torch._inductor.codegen.simd_kernel_features import MemoryEstimator, MemoryStats
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel, TritonScheduling
from torch._inductor.ir import NonOwningLayout
from torch._inductor.virtualized import V

from tegula.frameworks.torch.inductor.tiles import hint, is_static

OPTIONS = {
    # An axis for each dimension, where the default is a flat index that is taken apart by division.
    "triton.prefer_nd_tiling": True,
    "triton.max_tiles": 3,
    "triton.tile_reductions": True,
    "triton.mix_order_reduction": False,
    # An online softmax saves a pass over memory with an extra `exp`, but here the row stays in cache.
    "online_softmax": False,
}

_PROGRAM_ELEMENTS = 4096
_LONGEST_HELD_ROW = 8192
_REDUCTION_STEP = 512
_COLUMN_BLOCK = 256
_TRANSPOSED_BLOCK = 32
_VECTOR = 16
# Inductor's code for these halves a block repeatedly, or counts its bits.
_NEED_POWERS_OF_TWO = ("sort", "rand", "randn", "rand_eager", "randint64", "inline_asm_elementwise")


class CpuKernel(TritonKernel):
    def __init__(self, tiling: dict[str, sympy.Expr], **kwargs: Any) -> None:
        features = kwargs["features"]
        self._any_size = not any(map(features.contains_op, _NEED_POWERS_OF_TWO))
        # The parts of a combined kernel share blocks that are chosen later.
        chosen_elsewhere = kwargs.get("is_combo_kernel") or kwargs.get("fixed_config")
        self._is_ours = V.graph.get_current_device_or_throw().type == "cpu" and not chosen_elsewhere
        if self._is_ours:
            if features.is_reduction():
                blocks, whole_rows = self._reduction_blocks(tiling, features, kwargs)
                kwargs["override_persistent_reduction"] = whole_rows
            else:
                blocks = self._pointwise_blocks(tiling, features)
            kwargs["fixed_config"] = FixedTritonConfig(
                {f"{axis.upper()}BLOCK": n for axis, n in blocks.items()}
            )
        super().__init__(tiling, **kwargs)

    def _block(self, size: sympy.Expr, most: int) -> int:
        """A block of up to `most` elements, which divides a known `size` where that costs little."""
        most, count = max(most, 1), hint(size)
        if self._any_size and is_static(size):
            if count <= most:
                return max(count, 1)
            step = _VECTOR if most >= 4 * _VECTOR else 1
            exact = [block for block in range(most - most % step, most // 3, -step) if count % block == 0]
            if exact:
                return exact[0]
        return min(1 << (most.bit_length() - 1), 1 << (max(count, 1) - 1).bit_length())

    def _pointwise_blocks(self, tiling: Mapping[str, sympy.Expr], features: Any) -> dict[str, int]:
        axes = [axis for axis in tiling if axis != "r0_"]
        accesses = dict(zip(axes, _accesses(features, [*map(tiling.get, axes), sympy.S.One]), strict=False))
        # The axis with the fewest strided accesses is filled first, and on a tie x, the innermost.
        order = sorted(axes, key=lambda axis: (accesses[axis].strided, axis))
        runs = [axis for axis in order if accesses[axis].contiguous]
        order[1:] = sorted(order[1:], key=lambda axis: (axis not in runs, axis))
        blocks, room = {}, _PROGRAM_ELEMENTS
        for axis in order:
            transposed = accesses[order[0]].strided and len(runs) > 1 and axis in runs
            blocks[axis] = self._block(tiling[axis], min(room, _TRANSPOSED_BLOCK) if transposed else room)
            room //= blocks[axis]
        return blocks

    def _reduction_blocks(
        self, tiling: Mapping[str, sympy.Expr], features: Any, kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, int], bool]:
        kept = {axis: size for axis, size in tiling.items() if not axis.startswith("r")}
        *outer, inner = reduced = [axis for axis in tiling if axis not in kept]
        length = sympy.Mul(*map(tiling.get, reduced))
        *across, along = _accesses(features, [*kept.values(), length])
        strided, column = min(zip((each.strided for each in across), kept, strict=True))
        by_rows = along.strided <= strided or hint(features.numel) == 1
        whole_rows = kwargs.get("override_persistent_reduction")
        if whole_rows is None:
            longest = _LONGEST_HELD_ROW if by_rows else _VECTOR
            whole_rows = V.graph.sizevars.statically_known_leq(length, longest)
        blocks = dict.fromkeys(kept, 1)
        if whole_rows:
            row = math.prod(self._get_persistent_RBLOCK(tiling[axis]) for axis in reduced)
            if not by_rows or row < 4 * _VECTOR:
                blocks[column] = self._block(tiling[column], min(_COLUMN_BLOCK, _PROGRAM_ELEMENTS // row))
        elif by_rows:
            blocks[inner] = self._block(tiling[inner], _REDUCTION_STEP)
            blocks |= {axis: self._block(tiling[axis], _REDUCTION_STEP // blocks[inner]) for axis in outer}
        else:
            blocks |= {**dict.fromkeys(reduced, 1), column: self._block(tiling[column], _COLUMN_BLOCK)}
        # Where a load runs across the rows, one row alone would read a cache line for each element.
        crossing = max(zip((each.contiguous for each in across), kept, strict=True))
        if by_rows and along.strided and crossing[0] > 1 and max(blocks[axis] for axis in kept) == 1:
            blocks[crossing[1]] = self._block(tiling[crossing[1]], _VECTOR)
        return blocks, whole_rows

    def _get_persistent_RBLOCK(self, rnumel: sympy.Expr) -> int:
        if self._is_ours and self._any_size and is_static(rnumel):
            return max(hint(rnumel), 1)
        return int(super()._get_persistent_RBLOCK(rnumel))

    def codegen_kernel(self, *args: Any, **kwargs: Any) -> str:
        """Tells the compiler when the arrays are separate, so that it may fuse loads with later stores."""
        source: str = super().codegen_kernel(*args, **kwargs)
        if not self._is_ours or not self._writes_only_its_own_buffers():
            return source
        (facts,) = self.triton_meta["configs"]
        more = dict(facts)
        for position, kind in enumerate(self.triton_meta["signature"].values()):
            if kind.startswith("*"):
                more[position,] = [*facts.get((position,), []), ["tile.noalias", 1]]
        return source.replace(f"'configs': {[facts]!r}", f"'configs': {[more]!r}", 1)

    def _writes_only_its_own_buffers(self) -> bool:
        """Not so where it changes a tensor that exists, or fills a part of a concatenation."""
        buffers = [each.node for node in self.features.scheduler_nodes() for each in node.get_outputs()]
        return not self.mutations and not any(
            isinstance(buffer.get_output_spec(), NonOwningLayout) for buffer in buffers
        )


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    usual, TritonScheduling.kernel_type = TritonScheduling.kernel_type, CpuKernel
    try:
        yield
    finally:
        TritonScheduling.kernel_type = usual


class _Accesses(NamedTuple):
    """How many loads and stores move by one element along an axis, and how many by more."""

    contiguous: int
    strided: int


def _accesses(features: Any, sizes: list[sympy.Expr]) -> list[_Accesses]:
    axes = MemoryStats.compute(MemoryEstimator(features, sizes)).persistent.memory.dim
    return [
        _Accesses(axis.count_per_thread_contiguous, axis.count_per_thread_non_contiguous) for axis in axes
    ]
