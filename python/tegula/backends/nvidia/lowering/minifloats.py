"""e2m1 and e4m3 become 16-bit floats by moving their bits, two at a time.

With its sign at the top of a bf16, and its other bits at the foot of that one's exponent, an e2m1 reads as a
number that is 2**126 times less, even where it is subnormal. One multiplication then mends that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.fields import Field, field_of, word_of
from tegula.backends.nvidia.lowering.scalars import Scalars
from tegula.elements import BY_MLIR_NAME


class Minifloat(NamedTuple):
    bits: int
    mantissa_bits: int
    exponent_bias: int


E2M1, E4M3 = Minifloat(4, 1, 1), Minifloat(8, 3, 7)
_ABOVE_E4M3 = 2.0**119 * 1.09375
"""Times this, the 480 that a NaN's bits would stand for overflows bf16, and the largest number does not."""


def _sign_extended(code: Scalars, fields: Sequence[Field]) -> Reg:
    """A word in whose halves each field ends at bit 7, with its sign above that."""
    words, selector = [], code.constant(0)
    for half, field in enumerate(fields):
        if field.moved and not field.moved.ones % 8:  # A whole number of bytes, which the selector can skip.
            skipped = code.bitwise("lshr", code.resize(field.moved, "i32"), 3)
            selector, field = (
                code.add(selector, code.mul(skipped, 0x11 << 8 * half)),
                field._replace(moved=None),
            )
        byte, top = divmod(field.start + field.width - 1, 8)
        words.append(code.bitwise("shl", word_of(code, field), 7 - top))
        selector = code.add(selector, (4 * half + byte) * 0x11 + 0x80 << 8 * half)
    return code.instruction("prmt.b32", "i32", *words, selector)


def _pair(form: Minifloat, code: Scalars, fields: Sequence[Field], type: str) -> Reg:
    wide, vector = BY_MLIR_NAME[type], f"vector<2x{type}>"
    foot = wide.mantissa_bits - form.mantissa_bits
    moved = code.bitwise("shl", _sign_extended(code, fields), foot - (8 - form.bits))
    bits = code.bitwise("and", moved, (0x8000 | (1 << form.bits - 1) - 1 << foot) * 0x10001)

    def twice(number: float) -> Reg:
        return code.bitcast(code.pack([code.constant(number, type)] * 2), vector)

    def times(numbers: Reg, factor: float) -> Reg:
        return code.pure("llvm.fmul", vector, numbers, twice(factor))

    numbers = times(code.bitcast(bits, vector), 2.0 ** (wide.exponent_bias - form.exponent_bias))
    if form == E4M3:
        numbers = code.intrinsic("fma", times(numbers, _ABOVE_E4M3), twice(0), numbers)
    return code.bitcast(numbers, "i32")


_PAIRS = {form: functools.partial(_pair, form) for form in (E2M1, E4M3)}


def from_minifloat(code: Scalars, x: Reg, form: Minifloat, type: str) -> Reg:
    """From the low bits of a byte. e4m3 goes only to bf16."""
    field = field_of(code.bitwise("and", x, (1 << form.bits) - 1), is_signed=False)
    if field is None or field.width != form.bits or field.addend or field.is_signed:
        field = Field(x, 0, form.bits, False)
    result = code.unpack(_pair(form, code, [field, field], type), type)[0]
    code.pairings[result] = _PAIRS[form], field
    return result
