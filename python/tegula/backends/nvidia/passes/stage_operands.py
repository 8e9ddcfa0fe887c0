"""Gives dots to tensor cores where they can take them, and routes their operands there.

    %c = tile.dot %a, %b, %start    =>    tilegpu.write %buffer_a, %a
                                          tilegpu.write %buffer_b, %b
                                          %c = tilegpu.mma (read %buffer_a), (read %buffer_b), %start

`wgmma` takes the buffers themselves. A left operand stays in registers if it comes from another dot,
or if it is computed from what was loaded and no two warps would do that twice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tegula import ir
from tegula.backends.gpu.configuration import Partition, operations_by_partition
from tegula.backends.gpu.layouts.encoding import bytes_of, is_buffer
from tegula.backends.gpu.layouts.linear import SharedLayout, padded_size
from tegula.backends.gpu.passes.rewriting import (
    root_of,
)
from tegula.backends.gpu.passes.staging import last_step, signs_of, staged
from tegula.backends.gpu.remarks import remark
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.chip import ADDS_IN_FP32, ADJACENT_ROWS, K_RANGE, PAIRED, architecture_of
from tegula.backends.nvidia.fragments import MMA_K_BYTES, WARP_ROWS, split_warps
from tegula.backends.nvidia.passes.operands import (
    Source,
    choose_instruction,
    group_warps,
    is_chained,
    loaded_source,
    tcgen05_obstacle,
    transposes,
)
from tegula.backends.nvidia.swizzles import swizzled, swizzled_across

_WORKING_REGISTERS = 88
"""What a loop needs for fragments, addresses and the rest. With fewer, attention's backward pass spills."""


class _Stager:
    def __init__(self, partition: Partition, dots: list[ir.DotOp]) -> None:
        self._partition = partition
        # A dot feeds the next one from registers only if each warp holds whole rows.
        self._by_rows = any(is_chained(dot.a) for dot in dots)
        self._held: Counter[ir.Operation] = Counter()
        """The registers that results and resident operands take in each loop."""
        for dot in dots:
            self._held[dot.parent] += math.prod(ir.shape_of(dot.result)) // partition.num_threads
        self._kept = {dot.result: self._kept_source(dot) for dot in dots}
        # The order of the rows is free, so a thread takes two that are neighbours in memory. But results of
        # one shape are likely to meet, and must then agree.
        self._pairs_rows = dict[tuple[int, ...], bool]()
        for result, source in self._kept.items():
            shape, gains = ir.shape_of(result), source is not None and not source.is_along_k
            self._pairs_rows[shape] = gains and self._pairs_rows.get(shape, True)

    def _kept_source(self, dot: ir.DotOp) -> Source | None:
        """That of a left operand which passes through registers anyway, if each warp has its own rows."""
        shape = ir.shape_of(dot.result)
        if is_chained(dot.a) or padded_size(shape[0]) < WARP_ROWS * self._partition.num_warps:
            return None
        if (source := loaded_source(dot, dot.a, len(shape) - 1)) is None:
            return None
        instruction = choose_instruction(dot)
        is_across = instruction == "wgmma" and not (
            source.is_along_k or transposes(instruction, ir.element_of(dot.a))
        )
        return (
            source
            if source.is_narrow or (source.is_pipelined and (source.is_computed or is_across))
            else None
        )

    def rewrite(self, dot: ir.DotOp) -> None:
        a, b, start = dot.a, dot.b, dot.accumulator
        builder, shape, num_warps = ir.Builder(dot), ir.shape_of(start), self._partition.num_warps
        instruction, last = choose_instruction(dot), len(shape) - 1
        if instruction == "fma":
            if ir.element_of(a) in ("f16", "bf16", "i8") or dot.precision == "tf32":
                remark(dot, "no tensor cores", f"they need at least {MMA_K_BYTES} bytes along K")
            return
        if architecture_of(dot).has_tcgen05:
            remark(dot, "no tcgen05", tcgen05_obstacle(dot) or "")
        is_narrow = architecture_of(dot).has_narrow_fp8_sums and ir.is_fp8(ir.element_of(a))
        narrow_sum = dot.narrow_sum if is_narrow else None
        chained = is_chained(a)
        is_kept = self._kept[dot.result] is not None
        rows = {ADJACENT_ROWS: True} if self._pairs_rows[shape] else {}
        left = a if chained or is_kept else self._stage(dot, a, last, instruction)
        right = self._stage(dot, b, last - 1, instruction)
        if instruction == "mma":
            warps, origin = split_warps(shape, num_warps, self._by_rows or is_kept), [0] * len(shape)
            if is_buffer(left):
                reader = self._reader(dot, left, math.prod(warps[:-1]))
                left = reader.op(ir.ReadOp, left, type=a.type, origin=origin)
            right = builder.op(ir.ReadOp, right, type=b.type, origin=origin)
            marks = {
                ADDS_IN_FP32: True if narrow_sum else None,
                # The order of a sum is free, so both operands take K in the order in which results hold it.
                PAIRED: True if chained and ir.element_of(a) == "f32" else None,
                **signs_of(dot),
                **rows,
            }
            result = builder.op(ir.MMAOp, left, right, start, type=start.type, warps=warps, **marks)
        else:
            result = self._by_wgmma(dot, left, right, narrow_sum, signs_of(dot) | rows)
        ir.replace(dot, result)

    def _by_wgmma(
        self,
        dot: ir.DotOp,
        left: ir.Value,
        right: ir.Value,
        narrow_sum: int | None,
        common: Mapping[str, Any],
    ) -> ir.Value:
        builder, total = ir.Builder(dot), dot.accumulator
        warps = group_warps(ir.shape_of(total), self._partition.num_warps)
        buffers = [root_of(operand) for operand in (left, right) if is_buffer(operand)]

        def multiply(start: ir.Value, **marks: list[int]) -> ir.Value:
            marks |= common
            started = builder.op(ir.WGMMAOp, left, right, start, type=start.type, warps=warps, **marks)
            return builder.op(ir.WaitDotsOp, started, *buffers, pending=0)

        if narrow_sum is None:
            return multiply(total)
        depth, step = ir.shape_of(dot.a)[-1], max(1, narrow_sum // MMA_K_BYTES) * MMA_K_BYTES
        step = depth if narrow_sum >= depth else step
        for k in range(0, depth, step):
            part = multiply(builder.constant(0, total.type), **{K_RANGE: [k, min(depth, k + step)]})
            total = part if ir.constant_of(total) == 0 else builder.op(ir.AddFOp, total, part)
        return total

    def _reader(self, dot: ir.DotOp, buffer: ir.Value, sharing_warps: int) -> ir.Builder:
        """A left operand that the loop does not change is read before it, if there are registers to spare."""
        ready, held = (
            last_step(buffer),
            self._held[dot.parent] + bytes_of(buffer) // (4 * LANES * sharing_warps),
        )
        if ready.parent == dot.parent or held > self._partition.registers - _WORKING_REGISTERS:
            return ir.Builder(dot)
        self._held[dot.parent] = held
        return ir.Builder.after(ready, dot)

    def _stage(self, dot: ir.DotOp, value: ir.Value, k_axis: int, instruction: str) -> ir.Value:
        def choose(tile: ir.Value, k_axis: int, axis: int) -> SharedLayout:
            element, shape, producer = ir.element_of(tile), ir.shape_of(tile), ir.producer_of(tile)
            if axis != k_axis and instruction == "wgmma" and ir.size_of(element) != 2:
                remark(dot, "transposed operand", f"wgmma needs {element} operands to be contiguous along K")
                axis = k_axis
            is_by_threads = producer is not None and not isinstance(producer, ir.ViewLoadOp)
            if axis != k_axis and ir.size_of(element) == 4 and is_by_threads:
                return swizzled_across(shape, axis)
            return swizzled(shape, ir.size_of(element), axis)

        return staged(dot, value, k_axis, choose)


def stage_operands(module: ir.Module) -> None:
    for partition, ops in operations_by_partition(ir.kernel_of(module)):
        dots = [op for op in ops if isinstance(op, ir.DotOp)]
        stager = _Stager(partition, dots)
        for dot in dots:
            stager.rewrite(dot)
