"""Gives each scaled dot the form that block-scaling hardware takes, or else expands it.

That form has e2m1 packed along K, and a scale for every 32 or 16 values on both sides. In an expansion, the
operands wait in shared memory while the scales decide between the two paths:

    %d = tile.dot_scaled %a by %s, ...    =>    tilegpu.write %buffer, %a
                                                %d = scf.if (tilegpu.any_outside %scales) {
                                                  loop over K: tilegpu.read_line %buffer[%k]
                                                } else { tile.dot (tilegpu.read %buffer) * %s, ... }
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.layouts.encoding import contents_of
from tegula.backends.gpu.marks import VECTOR
from tegula.backends.gpu.passes.rearranged_buffers import Rearranged
from tegula.backends.gpu.remarks import remark
from tegula.backends.nvidia.passes.block_scaling import (
    E8M0,
    groups_of,
    has_block_scaling,
    is_swapped,
    scale_type_of,
    scaling_obstacle,
)
from tegula.language.casts import cast, filled
from tegula.language.dtypes import bfloat16, dtype, float8e4nv, float16, float32, int1, uint8
from tegula.language.pieces import split
from tegula.language.shapes import reshape, trans
from tegula.language.tiles import emit, tensor
from tegula.language.tracing import tracer
from tegula.passes.expand_compounds import expand_with
from tegula.passes.expand_compounds.scaled_dots import Steps, expand, is_unscaled, repeated, unpacked
from tegula.passes.expand_compounds.values import as_tensor


class _ThroughBuffers(Steps):
    def __init__(self, dot: ir.DotScaledOp) -> None:
        self._dot = dot

    def _buffer(self, tile: tensor) -> ir.Value:
        found = Rearranged.of(tile.handle)
        return found.stage(self._dot, found.loaded_layout(self._dot))

    def again(self, tile: tensor) -> tensor:
        buffer = self._buffer(tile)
        marks = {"origin": [0] * len(tile.shape), VECTOR: [contents_of(buffer)[1].inner_axis, 1]}
        return tensor(tracer().builder.op(ir.ReadOp, buffer, type=tile.handle.type, **marks), tile.type)

    def line(self, tile: tensor, index: tensor) -> tensor:
        buffer = tensor(self._buffer(tile), tile.type)
        return emit(ir.ReadLineOp, [buffer, index], tile.dtype, (*tile.shape[:-1], 1))

    def any_outside(self, tile: tensor, allowed: range) -> tensor:
        buffer = tensor(self._buffer(tile), tile.type)
        return emit(ir.AnyOutsideOp, [buffer], int1, (), low=allowed[0], high=allowed[-1])

    def from_e2m1(self, codes: tensor, wanted: dtype) -> tensor:
        return cast(
            emit(ir.FromE2M1Op, [codes], float16 if wanted == float16 else bfloat16, codes.shape), wanted
        )


def _along_k(x: tensor, is_along_k: bool) -> tensor:
    """K is the last axis."""
    if is_along_k or not x.dtype.is_int():
        return x
    codes = unpacked(x, along_last=False)
    low, high = split(reshape(codes, (*codes.shape[:-1], codes.shape[-1] // 2, 2)))
    return low & 15 | high << 4


def _for_hardware(dot: ir.DotScaledOp) -> tensor:
    lhs, rhs, start = (as_tensor(x, is_unsigned=True) for x in (dot.a, dot.b, dot.accumulator))
    last, groups = len(start.shape) - 1, groups_of(dot)

    def scales(given: ir.Value) -> tensor:
        if not is_unscaled(given):
            return repeated(as_tensor(given, is_unsigned=True), groups)
        one, kind = (ir.DotScaledOp.UNSCALED, uint8) if scale_type_of(dot) == E8M0 else (1, float8e4nv)
        return filled(one, kind, (*ir.shape_of(given)[:-1], groups))

    left = _along_k(lhs, dot.a_packed_axis == last), scales(dot.a_scale)
    right = _along_k(trans(rhs), dot.b_packed_axis == last - 1), scales(dot.b_scale)

    def multiply(a: tensor, a_scale: tensor, b: tensor, b_scale: tensor, start: tensor) -> tensor:
        packing = {"a_packed_axis": last if a.dtype.is_int() else None}
        packing["b_packed_axis"] = last - 1 if b.dtype.is_int() else None
        return emit(ir.DotScaledOp, [a, trans(b), start, a_scale, b_scale], float32, start.shape, **packing)

    return trans(multiply(*right, *left, trans(start))) if is_swapped(dot) else multiply(*left, *right, start)


def _rewrite(dot: ir.DotScaledOp) -> tensor:
    if has_block_scaling(dot):
        if (obstacle := scaling_obstacle(dot)) is None:
            return _for_hardware(dot)
        remark(dot, "no block scaling", obstacle)
    return expand(dot, _ThroughBuffers(dot))


def prepare_scaled_dots(module: ir.Module) -> None:
    expand_with(module, dict.fromkeys(ir.find(ir.kernel_of(module), ir.DotScaledOp), _rewrite))
