"""A scaled dot, as a plain dot of operands that are decoded and scaled first."""

from __future__ import annotations

from collections.abc import Callable
from math import nan
from typing import Any

from tegula import ir
from tegula.language.casts import cast, filled
from tegula.language.dots import dot
from tegula.language.dtypes import bfloat16, float16, float32, float64, int1, int16, int32
from tegula.language.loops import repeat_while
from tegula.language.math import abs
from tegula.language.operators import where
from tegula.language.pieces import interleave
from tegula.language.promotion import common_type
from tegula.language.reductions import reduce_or
from tegula.language.shapes import broadcast_to, expand_dims, reshape, trans
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer
from tegula.passes.expand_compounds.values import as_tensor

_BF16_DIGITS, _TF32_DIGITS = 8, 11
_SAFE_EXPONENT = 100
"""From 2**-100 to 2**100, even the last digit of an fp32 value is a normal number in bf16 and tf32."""
_NARROW_EXPONENT = 24
"""The values of every format but bf16 lie between 2**-24 and 2**24."""


def _from_e2m1(nibble: tensor) -> tensor:
    magnitude = nibble & 7
    # Codes 0 and 1 are 0 and 0.5. The others hold an exponent and a mantissa bit that only need moving.
    bits = where(magnitude < 2, magnitude * (126 << 7), (magnitude << 6) + (126 << 7))
    return cast(cast(bits | (nibble >> 3 << 15), int16), bfloat16, bitcast=True)


def _unpack_e2m1(packed: tensor, along_k: bool) -> tensor:
    pairs = cast(packed if along_k else trans(packed), int32)
    x = interleave(_from_e2m1(pairs & 15), _from_e2m1(pairs >> 4))
    return x if along_k else trans(x)


def _decode_scales(scale: tensor) -> tensor:
    if scale.dtype.is_floating():
        return cast(scale, common_type(scale.dtype, float32))
    exponent = cast(scale, int32)
    powers = cast(where(exponent == 0, 1 << 22, exponent << 23), float32, bitcast=True)
    return where(exponent == 255, nan, powers)


def _is_outside(x: tensor, exponent: int) -> tensor:
    return (abs(x) < 2.0**-exponent) | (abs(x) > 2.0**exponent)


def _choose(condition: tensor, then: Callable[[], tensor], otherwise: Callable[[], tensor]) -> tensor:
    """A run-time branch, whose sides give values of one type."""
    sides = []

    def build(side: Callable[[], tensor]) -> list[Any]:
        sides.append(side())
        return [sides[-1].handle]

    (result,) = tracer().builder.if_else(condition.handle, lambda: build(then), lambda: build(otherwise))
    return tensor(result, sides[0].type)


class _Operand:
    """A matrix with K as its last axis, and its scales."""

    def __init__(self, values: tensor, scale: tensor, is_packed_along_k: bool) -> None:
        is_e2m1 = values.dtype.is_int()
        is_scaled = scale.dtype.is_floating() or ir.constant_of(scale.handle) != ir.DotScaledOp.UNSCALED
        self.values = _unpack_e2m1(values, is_packed_along_k) if is_e2m1 else values
        self.scales = _decode_scales(scale) if is_scaled else None
        self.digits = 2 if is_e2m1 else values.dtype.fp_mantissa_width + 1
        """The significant bits of a value times its scale."""
        if scale.dtype.is_floating():
            self.digits += scale.dtype.fp_mantissa_width + 1
        has_narrow_scales = scale.dtype.is_fp8() or scale.dtype == float16
        self._has_narrow_values = values.dtype != bfloat16
        self.may_leave_range = is_scaled and not (has_narrow_scales and self._has_narrow_values)

    def _factors(self) -> tensor:
        assert self.scales is not None
        grouped = (*self.scales.shape, self.values.shape[-1] // self.scales.shape[-1])
        return reshape(broadcast_to(expand_dims(self.scales, -1), grouped), self.values.shape)

    def scaled(self) -> tensor:
        return self.values if self.scales is None else cast(self.values, float32) * self._factors()

    def leaves_range(self) -> tensor:
        """Whether a scaled value is too large or too small to keep its digits."""

        def by_values() -> tensor:
            neither_is_zero = (self.values != 0) & (self._factors() != 0)
            return reduce_or(neither_is_zero & _is_outside(self.scaled(), _SAFE_EXPONENT), None)

        if not self._has_narrow_values:
            return by_values()
        # The few scales usually settle it. They do not for a block of zeros, which often has the least scale.
        assert self.scales is not None
        in_doubt = reduce_or(_is_outside(self.scales, _SAFE_EXPONENT - _NARROW_EXPONENT), None)
        return _choose(in_doubt, by_values, lambda: filled(False, int1))

    def exact_column(self, k: tensor) -> tensor:
        column = cast(self.values[..., k], float64)
        if self.scales is None:
            return column
        return column * self.scales[..., k // (self.values.shape[-1] // self.scales.shape[-1])]


def _on_tensor_cores(a: _Operand, b: _Operand, start: tensor) -> tensor:
    """Scales the operands, into the narrowest type that holds all their digits."""
    x, y, digits = a.scaled(), b.scaled(), max(a.digits, b.digits)
    if x.dtype == y.dtype == float16:
        operand = float16
    else:
        operand = bfloat16 if digits <= _BF16_DIGITS else float32
    precision = "tf32" if digits <= _TF32_DIGITS else "tf32x3"
    return dot(cast(x, operand), trans(cast(y, operand)), start, input_precision=precision)


def _term_by_term(a: _Operand, b: _Operand, start: tensor) -> tensor:
    """fp64 holds the product of two values and two scales. A loop over K keeps this rare path small."""

    def step(k: tensor, total: tensor) -> list[tensor]:
        term = expand_dims(a.exact_column(k), -1) * expand_dims(b.exact_column(k), -2)
        return [k + 1, total + cast(term, float32)]

    return repeat_while([filled(0, int32), start], lambda k, _: k < a.values.shape[-1], step)[1]


def _operands(op: ir.DotScaledOp) -> tuple[_Operand, _Operand, tensor]:
    lhs, rhs, start, lhs_scale, rhs_scale = (
        as_tensor(x, is_unsigned=True) for x in (op.a, op.b, op.accumulator, op.a_scale, op.b_scale)
    )
    rank = len(start.shape)
    a = _Operand(lhs, lhs_scale, op.a_packed_axis == rank - 1)
    return a, _Operand(trans(rhs), rhs_scale, op.b_packed_axis == rank - 2), start


def as_plain_dot(op: ir.DotScaledOp) -> tensor:
    """For values that stay in range when they are scaled."""
    return _on_tensor_cores(*_operands(op))


def _expand(op: ir.DotScaledOp) -> tensor:
    a, b, start = _operands(op)
    risks = [operand.leaves_range() for operand in (a, b) if operand.may_leave_range]
    if not risks:
        return _on_tensor_cores(a, b, start)
    return _choose(
        risks[0] | risks[-1], lambda: _term_by_term(a, b, start), lambda: _on_tensor_cores(a, b, start)
    )


EXPANSIONS: dict[type[ir.Compound], Callable[..., tensor]] = {ir.DotScaledOp: _expand}
