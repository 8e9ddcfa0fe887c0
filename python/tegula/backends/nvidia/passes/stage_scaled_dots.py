"""Routes the operands of the scaled dots that the hardware takes.

    %c = tile.dot_scaled %a by %s, %b by %t    =>    %c = tilegpu.scaled_mma (read %buffer_a) by %s, ...
                                               or    tilegpu.tc_scaled_mma %buffer_a by %buffer_s, ...

The second is a step of `use-tensor-memory`.
"""

from __future__ import annotations

from collections.abc import Callable

from tegula import ir
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS
from tegula.backends.gpu.passes.rearranged_buffers import Rearranged
from tegula.backends.gpu.passes.staging import staged
from tegula.backends.gpu.remarks import remark
from tegula.backends.nvidia.fragments import split_warps
from tegula.backends.nvidia.passes.block_scaling import E2M1, landing_columns, scale_layout, spaced_layout
from tegula.backends.nvidia.passes.operands import is_chained
from tegula.backends.nvidia.swizzles import swizzled


def stage_scaled_dots(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not (dots := ir.find(kernel, ir.DotScaledOp)):
        return
    by_rows = any(is_chained(each.a) for each in ir.find(kernel, ir.DotLike))
    for dot in dots:
        builder, start = ir.Builder(dot), dot.accumulator
        origin, operands = [0] * len(ir.shape_of(start)), []
        for found in map(Rearranged.of, (dot.a, dot.b)):
            buffer = found.stage(dot, found.loaded_layout(dot))
            operands.append(builder.op(ir.ReadOp, buffer, type=found.tile.type, origin=origin))
        operands += start, dot.a_scale, dot.b_scale
        warps = split_warps(ir.shape_of(start), partition_of(dot).num_warps, by_rows)
        ir.replace(dot, builder.op(ir.ScaledMMAOp, *operands, type=start.type, warps=warps))


def _stage_e2m1(dot: ir.DotScaledOp, value: ir.Value, k_axis: int) -> ir.Value:
    found = Rearranged.of(value)
    if found.loaded_layout(dot).inner_axis != k_axis:
        remark(dot, "transposed operand", "tcgen05 needs an e2m1 operand to be contiguous along K")
    if dot.is_all_e2m1:
        return staged(dot, value, k_axis, lambda tile, k_axis, _: swizzled(ir.shape_of(tile), 1, k_axis))
    return found.stage(dot, spaced_layout(ir.shape_of(value), k_axis))


def start_scaled_mma(
    dot: ir.DotScaledOp, total: ir.Value, stage_fp8: Callable[[ir.Value, int], ir.Value]
) -> None:
    """Adds the product to the matrix `total`."""
    builder = ir.Builder(dot)
    a, b = (
        _stage_e2m1(dot, value, k_axis) if ir.element_of(value) == E2M1 else stage_fp8(value, k_axis)
        for value, k_axis in ((dot.a, 1), (dot.b, 0))
    )
    scales = [each.stage(dot, scale_layout(each)) for each in map(Rearranged.of, (dot.a_scale, dot.b_scale))]
    words = ir.make_type("i32", (TMEM_ROWS, landing_columns(dot)))
    landing = builder.op(ir.AllocOp, type=f"!tilegpu.tmem<{words}>", slots=1)
    builder.create(ir.TCScaledMMAOp, [a, b, total, builder.constant(1, "i1"), *scales, landing])
