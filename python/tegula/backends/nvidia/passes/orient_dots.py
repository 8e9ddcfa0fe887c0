"""Multiplies the transposes, in the other order, where tensor cores take that better.

    %c = tile.dot %a, %b, %start    =>    %c = (tile.dot %b.T, %a.T, %start.T).T

Only a left operand can stay in registers, so that is where dequantised weights belong. And the strongest
instructions need 64 rows but only a few columns, where decoding has few rows. Layouts and buffers absorb
the transposes.
"""

from __future__ import annotations

import itertools

from tegula import ir
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts.linear import padded_size
from tegula.backends.nvidia.fragments import WARP_ROWS
from tegula.backends.nvidia.passes.operands import (
    BY_GROUPS,
    choose_instruction,
    is_chained,
    loaded_source,
    transposes,
)


def orient_dots(module: ir.Module) -> None:
    for dot in ir.find(ir.kernel_of(module), ir.DotOp):
        if len(ir.shape_of(dot.result)) == 2 and _gains(dot):
            _swap(dot)


def _gains(dot: ir.DotOp) -> bool:
    (rows, columns), element = map(padded_size, ir.shape_of(dot.result)), ir.element_of(dot.a)
    now, then = choose_instruction(dot), choose_instruction(dot, swapped=True)
    a, b = loaded_source(dot, dot.a, 1), loaded_source(dot, dot.b, 0)
    if b is None or (now in BY_GROUPS and then != now):
        return False
    if then in BY_GROUPS and then != now:
        return transposes(then, element) or (b.is_along_k and (a is None or a.is_along_k))
    widens_both = now == "fma" and ir.is_fp8(element)
    if not widens_both and (now == "fma" or not b.is_narrow or (a and a.is_narrow and rows >= columns)):
        return False
    every_warp = WARP_ROWS * partition_of(dot).num_warps
    keeps_left = rows >= every_warp and (widens_both or is_chained(dot.a))
    return (
        columns >= every_warp
        and not keeps_left
        and (now not in BY_GROUPS or transposes(now, element) or bool(a and a.is_along_k))
    )


def _swap(dot: ir.DotOp) -> None:
    builder = ir.Builder(dot)

    def transposed(value: ir.Value) -> ir.Value:
        if isinstance(op := ir.producer_of(value), ir.PermuteOp) and op.order == (1, 0):
            return op.source
        type_ = ir.make_type(ir.element_of(value), ir.shape_of(value)[::-1])
        if isinstance(op, ir.ConstantOp):
            return builder.constant(op.value, type_)
        return builder.op(ir.PermuteOp, value, type=type_, order=[1, 0])

    narrow_sum = dot.narrow_sum
    if ir.is_fp8(ir.element_of(dot.a)) and choose_instruction(dot) == "fma":
        narrow_sum = (
            narrow_sum or ir.shape_of(dot.a)[-1]
        )  # In fp16 its accumulator would keep all of its bits.
    signs = {
        name: dot.attributes[other]
        for name, other in itertools.permutations(("a_unsigned", "b_unsigned"))
        if other in dot.attributes
    }
    a, b, start = map(transposed, (dot.b, dot.a, dot.accumulator))
    result = builder.op(
        ir.DotOp, a, b, start, type=start.type, precision=dot.precision, narrow_sum=narrow_sum, **signs
    )
    ir.replace(dot, transposed(result))
