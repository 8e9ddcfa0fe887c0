"""`cvt`, between integers, floats and the packed floats of 8, 6 and 4 bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tegula.errors import CompilationError
from tegula.language import dtypes, math
from tegula.language.casts import cast, filled
from tegula.language.constants import PropagateNan
from tegula.language.dtypes import bfloat16, float16, float32, float64, uint8, uint16, uint32
from tegula.language.dtypes import dtype as DType
from tegula.language.extra import libdevice
from tegula.language.ptx import floats
from tegula.language.ptx.instructions import BYTES, INTEGERS, TYPES, U32, Instruction, Rules, Type
from tegula.language.ptx.words import bits_of, choose, concatenate, fields, reinterpret, width
from tegula.language.tiles import tensor


class _Minifloat(NamedTuple):
    """A format with no infinity and no NaN, from the OCP Microscaling Formats Specification."""

    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign_bit(self) -> int:
        return self.exponent_bits + self.mantissa_bits


_FP8 = {"e4m3x2": dtypes.float8e4nv, "e5m2x2": dtypes.float8e5}
_MINIFLOATS = {
    "e2m1x2": _Minifloat(2, 1, 6.0),
    "e2m3x2": _Minifloat(2, 3, 7.5),
    "e3m2x2": _Minifloat(3, 2, 28.0),
}
_SCALES = "ue8m0x2"
_PACKED = (*_FP8, *_MINIFLOATS, _SCALES)
_WHOLE = INTEGERS | {name: BYTES[name] for name in ("u8", "s8")}
_NAMES = (*_WHOLE, "f16", "bf16", "f32", "f64", "f16x2", "bf16x2", "tf32", *_PACKED)
_TO_WHOLE: dict[str, Callable[[tensor], tensor]] = {
    "rni": libdevice.rint,
    "rzi": libdevice.trunc,
    "rmi": math.floor,
    "rpi": math.ceil,
}
_TF32_DROPS = 13


def _is_nan(x: tensor) -> tensor:
    return x != x


def _saturated(x: tensor, dtype: DType) -> tensor:
    lowest = max(dtype.get_int_min_value(), x.dtype.get_int_min_value())
    return cast(math.clamp(x, lowest, min(dtype.get_int_max_value(), x.dtype.get_int_max_value())), dtype)


def _limited(x: tensor, exponent_bias: int, mantissa_bits: int) -> tensor:
    """`x`, or the nearest finite number of a narrower format. NaN stays."""
    largest = (2 - 2.0**-mantissa_bits) * 2.0**exponent_bias
    return math.clamp(x, -largest, largest, PropagateNan.ALL)


def _to_nearest_even(bits: tensor, dropped: int) -> tensor:
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _rounded(x: tensor, dtype: DType, rounding: str | None) -> tensor:
    if rounding in (None, "rn") or x.dtype == dtype or dtype.primitive_bitwidth > width(x):
        return cast(x, dtype)
    x = cast(x, float32) if width(x) < 32 else x
    truncated = cast(x, dtype, "rtz")
    if rounding == "rz":
        return truncated
    back = cast(truncated, x.dtype)
    falls_short = (back < x) & (x > 0) if rounding == "rp" else (back > x) & (x < 0)
    return reinterpret(bits_of(truncated) + falls_short, dtype)


def _integer_to_float(x: tensor, dtype: DType, rounding: str) -> tensor:
    if rounding == "rn":
        return cast(x, dtype)
    if width(x) < 64:
        return _rounded(cast(x, float64), dtype, rounding)
    # Rounding twice in one direction is as good as once.
    name = f"{'ll' if x.dtype.is_int_signed() else 'ull'}2double_{floats.ROUNDINGS[rounding]}"
    return _rounded(getattr(libdevice, name)(x), dtype, rounding)


def _float_to_integer(instruction: Instruction, x: tensor, dtype: DType) -> tensor:
    instruction.take("sat")
    rounding = instruction.require(*_TO_WHOLE)
    result = cast(x if rounding == "rzi" else _TO_WHOLE[rounding](x), dtype)
    if 64 not in (width(x), width(result)):
        return result
    return choose(_is_nan(x), filled(1 << width(result) - 1, dtype), result)


def _to_tf32(x: tensor, rounding: str, stays_finite: bool) -> tensor:
    bits = bits_of(_limited(x, 127, 23 - _TF32_DROPS) if stays_finite else x)
    if rounding == "rn":
        kept = _to_nearest_even(bits, _TF32_DROPS)
    else:
        kept = (bits + (1 << _TF32_DROPS - 1) if rounding == "rna" else bits) >> _TF32_DROPS
    return choose(_is_nan(x), 0x7FFFFFFF, kept << _TF32_DROPS)


def _to_minifloat(x: tensor, form: _Minifloat) -> tensor:
    size, smallest_normal = math.minimum(math.abs(x), form.largest), 2.0 ** (1 - form.bias)
    normal = _to_nearest_even(bits_of(size) - (127 - form.bias << 23), 23 - form.mantissa_bits)
    subnormal = cast(libdevice.rint(size * (2**form.mantissa_bits / smallest_normal)), dtypes.int32)
    sign = choose(_is_nan(x), 0, bits_of(x) >> 31) << form.sign_bit
    return cast(choose(size < smallest_normal, bits_of(subnormal), normal) | sign, uint8)


def _from_minifloat(byte: tensor, form: _Minifloat) -> tensor:
    bits = cast(byte, uint16)
    size = (bits & (1 << form.sign_bit) - 1) << 10 - form.mantissa_bits
    half = reinterpret(size | (bits >> form.sign_bit) << 15, float16)
    return cast(half, float32) * 2.0 ** (15 - form.bias)


def _to_scale(x: tensor, rounding: str, stays_finite: bool) -> tensor:
    bits = bits_of(math.abs(x))
    exponent = bits >> 23
    if rounding == "rp":  # The smallest scale is a subnormal fp32.
        exponent = choose(bits <= 1 << 22, 0, (bits + 0x7FFFFF) >> 23)
    return cast(choose(_is_nan(x), 255, math.minimum(exponent, 254 if stays_finite else 255)), uint8)


def _from_scale(byte: tensor) -> tensor:
    bits = choose(byte == 255, 0x7FFFFFFF, math.maximum(cast(byte, uint32) << 23, 1 << 22))
    return reinterpret(bits, float32)


def _unpack(instruction: Instruction, source: str) -> list[tensor]:
    """The numbers in a pair of small floats, the low one first."""
    if source == "e2m1x2":
        byte = instruction.read(1, Type(uint8), may_be_wider=True)
        parts = [byte & 15, byte >> 4]
    else:
        parts = fields(instruction.read(1, Type(uint16), may_be_wider=True), uint8, 2)
    if source in _FP8:
        return [cast(reinterpret(part, _FP8[source]), float32) for part in parts]
    return [
        _from_scale(part) if source == _SCALES else _from_minifloat(part, _MINIFLOATS[source])
        for part in parts
    ]


def _pack(instruction: Instruction, numbers: list[tensor], target: str) -> tensor:
    numbers = [cast(x, float32) for x in numbers]
    if target == _SCALES:
        rounding, stays_finite = instruction.require("rz", "rp"), bool(instruction.take("satfinite"))
        return concatenate([_to_scale(x, rounding, stays_finite) for x in numbers], 16)
    instruction.require("rn")
    instruction.require("satfinite")
    if target in _FP8:
        return concatenate([choose(_is_nan(x), 0x7F, bits_of(cast(x, _FP8[target]))) for x in numbers], 16)
    step = 4 if target == "e2m1x2" else 8
    return concatenate([_to_minifloat(x, _MINIFLOATS[target]) for x in numbers], 2 * step, step)


def _between_floats(instruction: Instruction, numbers: list[tensor], target: str) -> tensor:
    if target in _PACKED:
        return _pack(instruction, numbers, target)
    stays_finite = bool(instruction.take("satfinite"))
    if target == "tf32":
        return _to_tf32(cast(numbers[0], float32), instruction.require("rna", "rn", "rz"), stays_finite)
    dtype = TYPES[target].element
    if whole := instruction.take(*_TO_WHOLE):
        numbers = [_TO_WHOLE[whole](x) for x in numbers]
    narrows = dtype.primitive_bitwidth < width(numbers[0])
    rounding = instruction.require(*floats.ROUNDINGS) if narrows else instruction.take(*floats.ROUNDINGS)
    if stays_finite and dtype in (float16, bfloat16):
        numbers = [_limited(x, dtype.exponent_bias, dtype.fp_mantissa_width) for x in numbers]
    return concatenate([_rounded(x, dtype, rounding) for x in numbers], TYPES[target].bits)


def _sources(instruction: Instruction, source: str, count: int) -> list[tensor]:
    """`count` numbers, that for the low half of the result first."""
    if source == "tf32" or (count == 1 and source.endswith("x2")) or (count == 2 and source in _WHOLE):
        raise CompilationError("these types cannot be converted")
    if source in _PACKED:
        return _unpack(instruction, source)
    if source.endswith("x2"):
        return instruction.read_parts(1, TYPES[source], may_be_wider=True)
    return [instruction.read(index, TYPES[source], may_be_wider=True) for index in range(count, 0, -1)]


def _pack_integers(instruction: Instruction) -> None:
    instruction.require("sat")
    dtype = _WHOLE[instruction.require("u8", "s8", "u16", "s16")].element
    source = TYPES[instruction.require("s32")]
    parts = [_saturated(instruction.read(index, source), dtype) for index in (2, 1)]
    word = concatenate(parts, 32)
    instruction.write(word | instruction.read(3, U32) << 16 if instruction.take("b32") else word)


def _convert(instruction: Instruction) -> None:
    if instruction.take("pack"):
        return _pack_integers(instruction)
    target, source = instruction.require(*_NAMES), instruction.require(*_NAMES)
    numbers = _sources(instruction, source, 1 + ("x2" in target))
    flush = floats.flushing(instruction)
    if source == "f32":
        numbers = [flush(x) for x in numbers]
    if target in _WHOLE:
        (x,), dtype = numbers, _WHOLE[target].element
        if x.dtype.is_floating():
            result = _float_to_integer(instruction, x, dtype)
        else:
            result = _saturated(x, dtype) if instruction.take("sat") else cast(x, dtype)
    elif source in _WHOLE:
        if target not in TYPES:
            raise CompilationError("these types cannot be converted")
        rounding = instruction.require(*floats.ROUNDINGS)
        result = floats.clamped(instruction)(_integer_to_float(numbers[0], TYPES[target].element, rounding))
    else:
        clamp = floats.clamped(instruction)
        result = _between_floats(instruction, [clamp(x) for x in numbers], target)
        result = flush(result) if target == "f32" else result
    instruction.write(result, may_be_wider=True)


RULES: Rules = {"cvt": _convert}
