"""Dots: plain, and block-scaled in the Open Compute Project's MX formats and NVFP4."""

from __future__ import annotations

import math
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import cast, convert, filled, to_numbers, to_tensor
from tegula.language.dtypes import (
    bfloat16,
    dtype,
    float8e4nv,
    float8e5,
    float16,
    float32,
    float64,
    int32,
    uint8,
)
from tegula.language.operators import define_operator
from tegula.language.pieces import resized
from tegula.language.promotion import common_type
from tegula.language.shapes import broadcast_to, reshape
from tegula.language.tiles import (
    Shape,
    constant_choice,
    constant_dtype,
    constant_flag,
    constant_ints,
    constant_shape,
    emit,
    tensor,
)
from tegula.language.tracing import builtin, tracer

_PRECISIONS = (None, "tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_FORMATS = {"e2m1": uint8, "e4m3": float8e4nv, "e5m2": float8e5, "bf16": bfloat16, "fp16": float16}


def _narrow_sum(given: Any, depth: int) -> int | None:
    if given is None:
        default = tracer().options.max_num_imprecise_acc_default
        if default is None or default > depth:
            return None
        given = default
    (limit,) = constant_ints((given,), "max_num_imprecise_acc")
    if limit < 0:
        raise CompilationError(f"max_num_imprecise_acc cannot be negative, but is {limit}")
    return min(max(limit, 1), depth)


def _in_one_batch(x: tensor) -> tensor:
    return reshape(x, math.prod(x.shape[:-2]), *x.shape[-2:]) if len(x.shape) > 3 else x


@builtin
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: dtype | None = None,
) -> tensor:
    """`acc + input @ other`, for matrices of any size or batches of them along any leading axes.

    The operands have one type, except that the fp8 types may mix, and so may int8 and uint8.
    Floats accumulate in fp32 (fp64 in fp64) and integers in int32. On NVIDIA, fp32 operands are
    truncated to tf32 unless `input_precision` says otherwise; on the CPU they never are.

    The tensor cores of sm_89 and sm_90 sum fp8 terms, and `acc` with them, in about 14 bits.
    `max_num_imprecise_acc` has them add to `acc` in fp32 after that many along K. So does `acc += dot(a, b)`,
    once for the whole dot.
    """
    a, b = to_tensor(input), to_tensor(other)
    if len(a.shape) < 2 or len(a.shape) != len(b.shape):
        raise CompilationError(f"dot needs two tiles with 2 axes, or as many more, but found {a} and {b}")
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise CompilationError(f"dot cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    are_bytes = a.dtype.primitive_bitwidth == b.dtype.primitive_bitwidth == 8
    if a.dtype.is_ptr() or (a.dtype != b.dtype and not (are_bytes and a.dtype.kind() == b.dtype.kind())):
        raise CompilationError(f"dot needs numbers of one type, but found {a.dtype} and {b.dtype}")
    if isinstance(input_precision, str):
        input_precision = input_precision.lower()
    precision = constant_choice(input_precision, "input_precision", _PRECISIONS)
    if precision is not None and allow_tf32 is not None:
        raise CompilationError("dot takes input_precision or allow_tf32, not both")
    precision = precision or tracer().options.fp32_default
    precision = precision or (
        tracer().options.default_dot_input_precision
        if allow_tf32 is None
        else "tf32"
        if allow_tf32
        else "ieee"
    )

    operand = common_type(a.dtype, b.dtype)
    if operand.is_floating():
        total = float64 if operand == float64 else float32
        a, b = cast(a, operand), cast(b, operand)
    else:
        total = operand if operand.int_bitwidth >= 32 else int32
        a, b = (a, b) if are_bytes else (cast(a, total), cast(b, total))
    shape = (*a.shape[:-1], b.shape[-1])
    start = filled(0, total, shape) if acc is None else broadcast_to(cast(acc, total), shape)
    attributes = {
        "precision": precision if operand == float32 else "ieee",
        "narrow_sum": _narrow_sum(max_num_imprecise_acc, a.shape[-1]) if operand.is_fp8() else None,
        "a_unsigned": a.dtype.is_int_unsigned(),
        "b_unsigned": b.dtype.is_int_unsigned(),
    }
    a, b, start = (_in_one_batch(each) for each in (a, b, start))
    result = reshape(emit(dialects.DotOp, [a, b, start], total, start.shape, **attributes), shape)

    if out_dtype is None and isinstance(acc, tensor) and acc.shape and acc.dtype.is_floating():
        out_dtype = acc.dtype
    narrows = out_dtype is not None and (operand.is_fp16() or operand.is_fp8())
    return cast(result, constant_dtype(out_dtype, "out_dtype")) if narrows else result


define_operator("@", dot)


def _in_format(x: tensor, format: Any, packed_axis: int) -> tuple[tensor, Shape, int | None]:
    """An operand in its format's type, its shape as a matrix, and its packed axis if it has one."""
    element = _FORMATS[format := constant_choice(format, "a format", tuple(_FORMATS))]
    if x.dtype != element and (not x.dtype.is_int() or x.dtype.int_bitwidth != element.primitive_bitwidth):
        raise CompilationError(f"the format {format} needs {element} or its bits, but found {x.dtype}")
    x, axis = cast(x, element, bitcast=True), packed_axis % len(x.shape)
    if format != "e2m1":
        return x, x.shape, None
    return x, constant_shape(resized(x.shape, axis, 2 * x.shape[axis])), axis


def _scales(scale: Any, lines: Shape, depth: int) -> tensor:
    """For an operand that has `lines` along its axes other than K."""
    if scale is None:
        return filled(dialects.DotScaledOp.UNSCALED, uint8, (*lines, 1))
    scale = to_numbers(scale, "a scale")
    if scale.shape[:-1] != lines or depth % scale.shape[-1]:
        expected = f"[{', '.join(map(str, lines))}, a divisor of {depth}]"
        raise CompilationError(f"expected scales of shape {expected}, but found {scale}")
    if scale.dtype.is_int() and scale.dtype.int_bitwidth != 8:
        raise CompilationError(f"a scale must be a float or an e8m0 byte, but is {scale}")
    return scale


@builtin
def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: str,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: dtype = float32,
) -> tensor:
    """`acc + lhs @ rhs`, each operand times a scale per group along K.

    The formats are "e2m1" (two to a byte, low half first), "e4m3", "e5m2", "bf16" and "fp16". Scales
    are e8m0 bytes or floats, of shapes `[M, groups]` and `[N, groups]`, or None. Where both operands
    are e2m1, as in NVFP4, the sign of an e4m3 scale is ignored. Without hardware for the scales, a tile
    with a NaN scale or with scaled values near the ends of fp32's range is multiplied without tensor cores.
    """
    lhs, rhs = to_numbers(lhs, "dot_scaled"), to_numbers(rhs, "dot_scaled")
    if min(len(lhs.shape), len(rhs.shape)) < 2:
        raise CompilationError(f"dot_scaled needs matrices, but found {lhs} and {rhs}")
    a, left, a_axis = _in_format(lhs, lhs_format, -1 if constant_flag(lhs_k_pack, "lhs_k_pack") else -2)
    b, right, b_axis = _in_format(rhs, rhs_format, -2 if constant_flag(rhs_k_pack, "rhs_k_pack") else -1)
    if len(left) > 3 or left[:-2] != right[:-2] or left[-1] != right[-2]:
        raise CompilationError(f"dot_scaled cannot multiply {lhs} in {lhs_format} by {rhs} in {rhs_format}")
    *batch, m, k, n = *left, right[-1]
    scales = _scales(lhs_scale, (*batch, m), k), _scales(rhs_scale, (*batch, n), k)
    start = broadcast_to(convert(0 if acc is None else acc, float32), (*batch, m, n))
    packing = {"a_packed_axis": a_axis, "b_packed_axis": b_axis}
    result = emit(dialects.DotScaledOp, [a, b, start, *scales], float32, start.shape, **packing)
    return cast(result, out_dtype)
