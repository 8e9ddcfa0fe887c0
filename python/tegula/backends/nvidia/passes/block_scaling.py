"""Which scaled dots Blackwell's tensor cores take as they are, and how `tcgen05.mma` wants their operands."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, union
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS
from tegula.backends.gpu.layouts.linear import Shape, SharedLayout, padded_size, positions
from tegula.backends.gpu.marks import UNSWIZZLED
from tegula.backends.gpu.passes.rearranged_buffers import Rearranged
from tegula.backends.nvidia.architectures import PIECE_BYTES, TMEM_COLUMNS
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.backends.nvidia.passes.operands import tcgen05_obstacle
from tegula.backends.nvidia.swizzles import swizzled
from tegula.passes.expand_compounds.scaled_dots import is_unscaled

E2M1 = E8M0 = "i8"
_GROUPS = {E8M0: 32, "f8E4M3FN": 16}
"""How many values one scale of each type covers."""
BLOCK_GROUPS, BLOCK_COLUMNS, _BLOCK_BYTES = 4, 4, 512
"""A block of scales is for 128 rows and so many groups, and takes so many columns of tensor memory."""
_WIDEST_BOX = 256


def depth_of(dot: ir.DotScaledOp) -> int:
    shape = ir.shape_of(dot.a)
    return shape[-1] << (dot.a_packed_axis == len(shape) - 1)


def _scales(dot: ir.DotScaledOp) -> list[ir.Value]:
    return [each for each in (dot.a_scale, dot.b_scale) if not is_unscaled(each)]


def scale_type_of(dot: ir.DotScaledOp) -> str:
    return next(map(ir.element_of, _scales(dot)), E8M0)


def groups_of(dot: ir.DotScaledOp) -> int:
    """How many scales the tensor cores want for each row."""
    return depth_of(dot) // _GROUPS[scale_type_of(dot)]


def scale_blocks(rows: int, groups: int) -> tuple[int, int]:
    return -(-rows // TMEM_ROWS), -(-groups // BLOCK_GROUPS)


def landing_columns(dot: ir.DotScaledOp) -> int:
    blocks = (scale_blocks(size, groups_of(dot)) for size in ir.shape_of(dot.result))
    return BLOCK_COLUMNS * sum(down * along for down, along in blocks)


def is_swapped(dot: ir.DotScaledOp) -> bool:
    """`tcgen05.mma` needs 128 rows, but only a few columns."""
    return architecture_of(dot).has_tcgen05 and padded_size(ir.shape_of(dot.result)[-2]) < TMEM_ROWS


def has_block_scaling(op: ir.Operation) -> bool:
    architecture = architecture_of(op)
    return architecture.has_tcgen05 or architecture.has_scaled_mma


def scaling_obstacle(dot: ir.DotScaledOp) -> str | None:
    """On a GPU that has block scaling."""
    depth, kind = depth_of(dot), scale_type_of(dot)
    if any(ir.size_of(ir.element_of(each)) > 1 for each in (dot.a, dot.b)):
        return "it needs both operands in fp8 or e2m1"
    is_known = kind == E8M0 or (kind in _GROUPS and dot.is_all_e2m1)
    if not is_known or any(ir.element_of(each) != kind for each in _scales(dot)):
        return "it needs e8m0 scales on both sides, or e4m3 ones for two e2m1 operands"
    if any(depth // ir.shape_of(each)[-1] % _GROUPS[kind] for each in (dot.a_scale, dot.b_scale)):
        return f"each scale of this type must cover a multiple of {_GROUPS[kind]} values"
    if padded_size(depth) < MMA_K_BYTES << dot.is_all_e2m1:
        return f"two e2m1 operands need over {MMA_K_BYTES} values along K"
    if not architecture_of(dot).has_tcgen05:
        return None
    shape = positions(ir.shape_of(dot.result)).padded_shape
    if len(shape) == 2 and max(shape) < TMEM_ROWS:
        return f"it needs a result of over {TMEM_ROWS // 2} rows or columns"
    if obstacle := tcgen05_obstacle(dot, is_swapped(dot)):
        return obstacle
    if max(shape[0] * shape[1] // TMEM_ROWS, landing_columns(dot)) > TMEM_COLUMNS // 2:
        return "the result and the scales do not fit in tensor memory"
    return None


def scale_layout(scales: Rearranged) -> SharedLayout:
    """What `tcgen05.cp` copies to a row of tensor memory is 4 groups of each of 4 rows that are 32 apart.

    The order of the blocks is free, so it is the one that they were loaded in.
    """
    where = positions(shape := ir.shape_of(scales.tile))
    rows, groups = where.bits(0), where.bits(1)
    offsets = {
        bit: offset
        for bits, places in ((groups, (1, 2)), (rows, (16, 32, 64, 128, 256, 4, 8)))
        for bit, offset in zip(bits, places, strict=False)
    }
    gaps = _BLOCK_BYTES - 1 & ~union(offsets.values())
    for place, bit in enumerate(sorted(groups[2:] + rows[7:], key=scales.sources.__getitem__)):
        offsets[bit] = _BLOCK_BYTES << place
    return SharedLayout(shape, tuple(offsets[bit] for bit in sorted(offsets)), gaps)


def as_bytes(shape: Shape, k_axis: int) -> SharedLayout:
    """Of an fp8 operand with as many values as this packed one."""
    return swizzled(tuple(size << (axis == k_axis) for axis, size in enumerate(shape)), 1, k_axis)


def spaced_layout(shape: Shape, k_axis: int) -> SharedLayout:
    """Beside fp8, each 16 e2m1 values take 16 bytes, of which they fill the first 8."""
    whole = as_bytes(shape, k_axis)
    skipped = positions(whole.shape).step(k_axis, 8)
    kept = (bit for bit in bits_of(positions(whole.shape).count - 1) if bit != skipped)
    return SharedLayout(shape, tuple(map(whole.offset, kept)), gaps=8)


def _comes_in_blocks(scales: Rearranged) -> bool:
    if len(ir.shape_of(scales.tile)) != 2 or ir.size_of(ir.element_of(scales.tile)) > 1:
        return False
    own = scales.origin_layout(scale_layout(scales))
    is_in_order = list(own.offsets) == bits_of(positions(own.shape).count - 1)
    return is_in_order and not own.gaps and PIECE_BYTES <= own.shape[-1] <= _WIDEST_BOX


def plan_view_loads(kernel: ir.FuncOp) -> dict[ir.Operation, str]:
    """Marks those whose scales TMA can bring as they lie. Says why it cannot serve some others."""
    obstacles: dict[ir.Operation, str] = {}
    for dot in ir.find(kernel, ir.DotScaledOp):
        by_tcgen05 = architecture_of(dot).has_tcgen05 and not scaling_obstacle(dot)
        for scales in map(Rearranged.of, (dot.a_scale, dot.b_scale)):
            if isinstance(load := ir.producer_of(scales.origin), ir.ViewLoadOp):
                if _comes_in_blocks(scales):
                    ir.mark(load, UNSWIZZLED)
                elif by_tcgen05:
                    obstacles[load] = "it cannot reorder scales into the blocks that tensor memory takes"
        for operand in (dot.a, dot.b) if by_tcgen05 and not dot.is_all_e2m1 else ():
            load = ir.producer_of(Rearranged.of(operand).origin)
            if isinstance(load, ir.ViewLoadOp) and ir.element_of(operand) == E2M1:
                obstacles[load] = (
                    "e2m1 beside fp8 needs gaps, which it leaves only in rows of 32-byte alignment"
                )
    return obstacles
