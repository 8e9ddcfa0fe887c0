"""A scaled dot, as a plain dot of operands that are decoded and scaled first."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from math import nan
from typing import Any, NamedTuple

from tegula import ir
from tegula.language.casts import cast, filled
from tegula.language.dots import dot
from tegula.language.dtypes import (
    bfloat16,
    dtype,
    float8e4nv,
    float8e5,
    float16,
    float32,
    float64,
    int1,
    int16,
    int32,
    uint8,
    uint32,
)
from tegula.language.loops import repeat_while
from tegula.language.math import abs, maximum
from tegula.language.operators import where
from tegula.language.pieces import interleave
from tegula.language.promotion import common_type
from tegula.language.reductions import reduce_or
from tegula.language.shapes import broadcast_to, expand_dims, reshape, trans
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer
from tegula.passes.expand_compounds.values import as_tensor


class _Format(NamedTuple):
    digits: int
    lowest: int
    """The exponent of the least digit that a number can have."""
    highest: int


_FORMATS = {
    uint8: _Format(2, -1, 2),  # e2m1
    float8e4nv: _Format(4, -9, 8),
    float8e5: _Format(3, -16, 15),
    float16: _Format(11, -24, 15),
    bfloat16: _Format(8, -133, 127),
    float32: _Format(11, -126, 127),  # As tensor cores take it.
}
_E8M0_BIAS, _E8M0_NAN = 127, 255
_SAFE_EXPONENT = 100
"""From 2**-100 to 2**100, even the last digit of an fp32 value is a normal number in bf16 and tf32."""


class Steps:
    """Those that a back end may have a better way to take."""

    def again(self, tile: tensor) -> tensor:
        """A tile from before a branch, within it."""
        return tile

    def line(self, tile: tensor, index: tensor) -> tensor:
        """The part of such a tile at an index of its last axis, which keeps a size of 1."""
        return expand_dims(tile[..., index], -1)

    def any_outside(self, tile: tensor, allowed: range) -> tensor:
        """Of a tile of bytes."""
        return reduce_or(cast(tile, uint32) - allowed.start >= len(allowed), None)

    def from_e2m1(self, codes: tensor, wanted: dtype) -> tensor:
        """From the low half of each byte."""
        words = cast(codes, int32)
        magnitude = words & 7
        # Codes 0 and 1 are 0 and 0.5. The others hold an exponent and a mantissa bit that only need moving.
        bits = where(magnitude < 2, magnitude * (126 << 7), (magnitude << 6) + (126 << 7))
        return cast(cast(cast(bits | (words & 8) << 12, int16), bfloat16, bitcast=True), wanted)


def is_unscaled(scale: ir.Value) -> bool:
    return ir.element_of(scale) == "i8" and ir.constant_of(scale) == ir.DotScaledOp.UNSCALED


def unpacked(packed: tensor, along_last: bool) -> tensor:
    """A byte for each e2m1 code, which is its low half."""
    pairs = packed if along_last else trans(packed)
    codes = interleave(pairs, pairs >> 4)
    return codes if along_last else trans(codes)


def repeated(scales: tensor, count: int) -> tensor:
    """With each so often that the last axis has `count`."""
    grouped = (*scales.shape, count // scales.shape[-1])
    return reshape(broadcast_to(expand_dims(scales, -1), grouped), (*scales.shape[:-1], count))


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

    def __init__(
        self, steps: Steps, stored: tensor, scale: tensor, is_along_k: bool, is_all_e2m1: bool
    ) -> None:
        self._steps, self._stored, self._scale, self._is_along_k = steps, stored, scale, is_along_k
        self._format, self._is_e2m1 = _FORMATS[stored.dtype], stored.dtype.is_int()
        self._is_scaled, self._ignores_sign = (
            not is_unscaled(scale.handle),
            is_all_e2m1 and scale.dtype == float8e4nv,
        )
        self.depth = stored.shape[-1] << (self._is_e2m1 and is_along_k)
        self.digits = self._format.digits
        """The significant bits of a value times its scale."""
        if scale.dtype.is_floating():
            self.digits += scale.dtype.fp_mantissa_width + 1
        self.is_fp16 = stored.dtype == float16
        self.suits_fp16 = (
            self._is_e2m1 and scale.dtype in (uint8, float8e4nv)
            if self._is_scaled
            else stored.dtype != bfloat16
        )
        self.has_narrow_values = stored.dtype != bfloat16
        has_narrow_scales = scale.dtype.is_fp8() or scale.dtype == float16
        self.may_leave_range = self._is_scaled and not (has_narrow_scales and self.has_narrow_values)
        self._goes_by_bytes = scale.dtype == uint8 and self.has_narrow_values
        """Whether a range of scales is safe, whatever the values are."""

    def _values(self, stored: tensor, wanted: dtype) -> tensor:
        if self._is_e2m1:
            return self._steps.from_e2m1(unpacked(stored, self._is_along_k), wanted)
        return cast(stored, wanted)

    def _decoded(self, scale: tensor) -> tensor:
        if scale.dtype.is_floating():
            wide = cast(scale, common_type(scale.dtype, float32))
            return abs(wide) if self._ignores_sign else wide
        exponent = cast(scale, int32)
        powers = cast(where(exponent == 0, 1 << 22, exponent << 23), float32, bitcast=True)
        return where(exponent == _E8M0_NAN, nan, powers)

    def _safe_bytes(self, wanted: dtype) -> range:
        own, other = self._format, _FORMATS[wanted]
        return range(
            max(0, other.lowest - own.lowest + _E8M0_BIAS), other.highest - own.highest + _E8M0_BIAS + 1
        )

    def _factors(self, scale: tensor, wanted: dtype) -> tensor:
        """A byte that is not safe gets here only with values of zero."""
        if not self._goes_by_bytes:
            return self._decoded(scale) if wanted == float32 else cast(self._decoded(scale), wanted)
        if wanted != bfloat16:
            return cast(cast(cast(scale, int32) << 23, float32, bitcast=True), wanted)
        bits = cast(scale, int32) << 7
        bits = maximum(bits, 1 << 6) if 0 in self._safe_bytes(wanted) else bits
        return cast(cast(bits, int16), bfloat16, bitcast=True)

    def in_fp32(self) -> tensor:
        values = self._values(self._stored, float32)
        return values * repeated(self._decoded(self._scale), self.depth) if self._is_scaled else values

    def scaled(self, wanted: dtype, is_in_branch: bool) -> tensor:
        if not self._is_scaled and self._stored.dtype == wanted:
            return self._stored
        take = self._steps.again if is_in_branch else lambda tile: tile
        values = self._values(take(self._stored), wanted)
        if not self._is_scaled:
            return values
        return cast(values * repeated(self._factors(take(self._scale), wanted), self.depth), wanted)

    def is_in_doubt(self, wanted: dtype) -> tensor:
        """Whether some scale may take a value out of range."""
        if self._goes_by_bytes:
            return self._steps.any_outside(self._scale, self._safe_bytes(wanted))
        return reduce_or(
            _is_outside(self._decoded(self._scale), _SAFE_EXPONENT + _FORMATS[float16].lowest), None
        )

    def is_settled_by_scales(self, wanted: dtype) -> bool:
        """It is not if the least scale is in doubt, which a block of zeros often has."""
        return self._goes_by_bytes and 0 in self._safe_bytes(wanted)

    def risks(self, wanted: dtype) -> tensor:
        """The scaled values that are too large or too small to keep their digits."""
        values, scale = self._values(self._steps.again(self._stored), float32), self._steps.again(self._scale)
        if self._goes_by_bytes:
            safe, exponent = self._safe_bytes(wanted), cast(scale, int32)
            is_small, is_large = (
                repeated(x, self.depth) for x in (exponent < safe.start, exponent >= safe.stop)
            )
            return is_large | (is_small & (values != 0))
        factors = repeated(self._decoded(scale), self.depth)
        return (values != 0) & (factors != 0) & _is_outside(values * factors, _SAFE_EXPONENT)

    def exact_line(self, k: tensor) -> tensor:
        if self._is_e2m1 and self._is_along_k:
            codes = self._steps.line(self._stored, k >> 1) >> cast((k & 1) * 4, uint8)
            values = self._steps.from_e2m1(codes, float64)
        else:
            values = self._values(self._steps.line(self._stored, k), float64)
        if not self._is_scaled:
            return values
        group = k // (self.depth // self._scale.shape[-1])
        return values * self._decoded(self._steps.line(self._scale, group))


def _operand_type(a: _Operand, b: _Operand) -> dtype:
    """The narrowest that holds all the digits of both."""
    if (a.is_fp16 or b.is_fp16) and a.suits_fp16 and b.suits_fp16:
        return float16
    return bfloat16 if max(a.digits, b.digits) <= _FORMATS[bfloat16].digits else float32


def _leaves_range(checked: list[_Operand], wanted: dtype) -> tensor:
    def by_values() -> tensor:
        return functools.reduce(operator.or_, (reduce_or(each.risks(wanted), None) for each in checked))

    if not all(each.has_narrow_values for each in checked):
        return by_values()
    in_doubt = functools.reduce(operator.or_, (each.is_in_doubt(wanted) for each in checked))
    if all(each.is_settled_by_scales(wanted) for each in checked):
        return in_doubt
    return _choose(in_doubt, by_values, lambda: filled(False, int1))


def _term_by_term(a: _Operand, b: _Operand, start: tensor) -> tensor:
    """fp64 holds the product of two values and two scales. A loop over K keeps this rare path small."""

    def step(k: tensor, total: tensor) -> list[tensor]:
        return [k + 1, total + cast(a.exact_line(k) * trans(b.exact_line(k)), float32)]

    return repeat_while([filled(0, int32), start], lambda k, _: k < a.depth, step)[1]


def _operands(op: ir.DotScaledOp, steps: Steps) -> tuple[_Operand, _Operand, tensor]:
    lhs, rhs, start, lhs_scale, rhs_scale = (
        as_tensor(x, is_unsigned=True) for x in (op.a, op.b, op.accumulator, op.a_scale, op.b_scale)
    )
    rank = len(start.shape)
    a = _Operand(steps, lhs, lhs_scale, op.a_packed_axis == rank - 1, op.is_all_e2m1)
    return a, _Operand(steps, trans(rhs), rhs_scale, op.b_packed_axis == rank - 2, op.is_all_e2m1), start


def _precision(a: _Operand, b: _Operand) -> str:
    return "tf32" if max(a.digits, b.digits) <= _FORMATS[float32].digits else "tf32x3"


def as_plain_dot(op: ir.DotScaledOp) -> tensor:
    """For values that stay in fp32's range when they are scaled."""
    a, b, start = _operands(op, Steps())
    wanted = _operand_type(a, b)
    wanted = float32 if wanted == float16 and (a.may_leave_range or b.may_leave_range) else wanted
    x, y = (cast(each.in_fp32(), wanted) for each in (a, b))
    return dot(x, trans(y), start, input_precision=_precision(a, b))


def expand(op: ir.DotScaledOp, steps: Steps) -> tensor:
    a, b, start = _operands(op, steps)
    wanted, checked = _operand_type(a, b), [each for each in (a, b) if each.may_leave_range]

    def on_tensor_cores() -> tensor:
        # The right one first, since it goes to shared memory and leaves its registers to the left.
        y, x = (each.scaled(wanted, bool(checked)) for each in (b, a))
        return dot(x, trans(y), start, input_precision=_precision(a, b))

    if not checked:
        return on_tensor_cores()
    return _choose(_leaves_range(checked, wanted), lambda: _term_by_term(a, b, start), on_tensor_cores)


EXPANSIONS: dict[type[ir.Compound], Callable[..., tensor]] = {ir.DotScaledOp: lambda op: expand(op, Steps())}
