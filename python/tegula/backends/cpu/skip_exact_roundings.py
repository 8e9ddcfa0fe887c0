"""Takes small integers straight to fp32, where a kernel dequantises through a 16-bit float.

    mulf(sitofp(codes) : f16, scales)   ->   truncf(mulf(sitofp(codes) : f32, extf(scales)))

The CPU computes in fp32 anyway, and would round the codes and widen them again to no effect.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.bounds import bounds_of

_LARGEST_EXACT = {"f16": 1 << 11, "bf16": 1 << 8}


def skip_exact_roundings(module: ir.Module) -> None:
    for op in ir.find(ir.module_op(module), (ir.AddFOp, ir.SubFOp, ir.MulFOp, ir.ExtFOp)):
        if not ir.shape_of(op.result) or not any(map(_exact_conversion, op.operands)):
            continue
        builder = ir.Builder(op)
        if not isinstance(op, ir.ExtFOp):
            wide = builder.op(type(op), *(_widened(builder, operand) for operand in op.operands))
            ir.replace(op, builder.op(ir.TruncFOp, wide, type=op.result.type))
        elif ir.element_of(op.result) == "f32":
            ir.replace(op, _widened(builder, op.source))


def _exact_conversion(tile: ir.Value) -> ir.IntToFloat | None:
    op, largest = ir.producer_of(tile), _LARGEST_EXACT.get(ir.element_of(tile))
    if not isinstance(op, ir.IntToFloat) or largest is None:
        return None
    bounds = bounds_of(op.source)
    is_as_signed = op.is_signed or bounds.low >= 0
    magnitude = bounds.magnitude if is_as_signed else 1 << ir.bit_width(ir.element_of(op.source))
    return op if magnitude <= largest else None


def _widened(builder: ir.Builder, tile: ir.Value) -> ir.Value:
    op, wide = _exact_conversion(tile), builder.like(tile, "f32")
    return builder.op(type(op), op.source, type=wide) if op else builder.op(ir.ExtFOp, tile, type=wide)
