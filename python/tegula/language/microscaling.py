"""Products of block-scaled matrices, in the Open Compute Project's MX formats and NVFP4."""

from __future__ import annotations

from math import nan
from typing import Any

from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.casts import cast, to_numbers
from tegula.language.dtypes import bfloat16, dtype, float32, int32, uint8
from tegula.language.operators import where
from tegula.language.pieces import interleave
from tegula.language.products import dot
from tegula.language.shapes import broadcast_to, expand_dims, reshape, trans
from tegula.language.tiles import constant_choice, constant_flag, tensor
from tegula.language.tracing import builtin

_FORMATS = {
    "e2m1": uint8,
    "e4m3": dtypes.float8e4nv,
    "e5m2": dtypes.float8e5,
    "bf16": bfloat16,
    "fp16": dtypes.float16,
}


def _from_e2m1(nibble: tensor) -> tensor:
    magnitude = nibble & 7
    # Codes 0 and 1 are 0 and 0.5. The others hold an exponent and a mantissa bit that only need moving.
    bits = where(magnitude < 2, magnitude * (126 << 23), (magnitude << 22) + (126 << 23))
    return cast(bits | (nibble >> 3 << 31), float32, bitcast=True)


def _scales(scale: Any) -> tensor:
    scale = to_numbers(scale, "a scale")
    if scale.dtype.is_floating():
        return cast(scale, float32)
    if scale.dtype.int_bitwidth != 8:
        raise CompilationError(f"a scale must be a float or an e8m0 byte, but is {scale}")
    exponent = cast(cast(scale, uint8), int32)
    powers = cast(where(exponent == 0, 1 << 22, exponent << 23), float32, bitcast=True)
    return where(exponent == 255, nan, powers)


def _decode(values: Any, scale: Any, format: Any, packed_along_k: bool) -> tensor:
    """An operand with K as its last axis, in fp32."""
    element = _FORMATS[constant_choice(format, "a format", tuple(_FORMATS))]
    if values.dtype != element and (
        not values.dtype.is_int() or values.dtype.int_bitwidth != element.primitive_bitwidth
    ):
        raise CompilationError(f"the format {format} needs {element} or its bits, but found {values.dtype}")
    x = cast(values, element, bitcast=True)
    if format == "e2m1":
        pairs = cast(x if packed_along_k else trans(x), int32)
        x = interleave(_from_e2m1(pairs & 15), _from_e2m1(pairs >> 4))
        x = x if packed_along_k else trans(x)
    x = cast(x, float32)
    if scale is None:
        return x
    factors = _scales(scale)
    if (
        len(factors.shape) != len(x.shape)
        or factors.shape[:-1] != x.shape[:-1]
        or x.shape[-1] % factors.shape[-1]
    ):
        expected = ", ".join(map(str, x.shape[:-1]))
        raise CompilationError(
            f"expected scales of shape [{expected}, a divisor of {x.shape[-1]}], but found {scale}"
        )
    grouped = (*factors.shape, x.shape[-1] // factors.shape[-1])
    return x * reshape(broadcast_to(expand_dims(factors, -1), grouped), x.shape)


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
    are e8m0 bytes or floats, of shapes `[M, groups]` and `[N, groups]`, or None.
    """
    lhs, rhs = to_numbers(lhs, "dot_scaled"), to_numbers(rhs, "dot_scaled")
    if len(lhs.shape) < 2:
        raise CompilationError(f"dot_scaled needs matrices, but found {lhs}")
    a = _decode(lhs, lhs_scale, lhs_format, constant_flag(lhs_k_pack, "lhs_k_pack"))
    b = trans(_decode(trans(rhs), rhs_scale, rhs_format, constant_flag(rhs_k_pack, "rhs_k_pack")))
    # bf16 holds each scaled value exactly. fp16 has more digits, which tf32 keeps along with the range.
    operand = float32 if "fp16" in (lhs_format, rhs_format) else bfloat16
    return cast(dot(cast(a, operand), cast(b, operand), acc), out_dtype)
