"""Conversions between number types, each rounded exactly once."""

from __future__ import annotations

from tegula import ir
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.fields import field_of, is_narrow, to_halves, to_single
from tegula.backends.nvidia.lowering.kernel import GpuKernel
from tegula.backends.nvidia.lowering.minifloats import E4M3, from_minifloat
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of
from tegula.elements import BY_MLIR_NAME, Element

_LARGEST_FP8 = {"e4m3": 448.0, "e5m2": 57344.0}
"""Conversions saturate at these."""


def _made_odd(code: Scalars, truncated: Reg, inexact: Reg) -> Reg:
    """An fp32 that was rounded to odd can be rounded again, to a narrower type, as if for the first time."""
    return code.bitcast(code.bitwise("or", code.bits(truncated), code.resize(inexact, "i32")), "f32")


def widened(code: Scalars, x: Reg) -> Reg:
    """A 16-bit float as an fp32. A bf16 is the upper half of one, so a pair needs only a shift and a mask."""
    if x.name == "llvm.extractelement" and x.operands[0].type == "vector<2xbf16>":
        word, is_upper = code.bitcast(x.operands[0], "i32"), x.operands[1].number
        return code.bitcast(
            code.bitwise("and", word, -1 << 16) if is_upper else code.bitwise("shl", word, 16), "f32"
        )
    return code.pure("llvm.fpext", "f32", x)


def convert_float(kernel: GpuKernel, x: Reg, source: str, target: str, toward_zero: bool = False) -> Reg:
    code = kernel.code
    if (source, target) == ("f8E4M3FN", "bf16") and not kernel.architecture.has_fp8:
        return from_minifloat(code, x, E4M3, target)
    if ir.is_fp8(source):
        x = _from_fp8(kernel, x, BY_MLIR_NAME[source])
    if x.type == target:
        return x
    if width_of(x.type) == 16:
        x = widened(code, x)
    if target == "f64" or x.type == target:
        return x if x.type == target else code.pure("llvm.fpext", "f64", x)
    if x.type == "f64" and (toward_zero or target not in ("f32", "f16")):
        near = code.instruction("cvt.rz.f32.f64", "f32", x)
        x = (
            near
            if toward_zero
            else _made_odd(code, near, code.compare("one", code.pure("llvm.fpext", "f64", near), x))
        )
    if ir.is_fp8(target):
        return _to_fp8(kernel, x, BY_MLIR_NAME[target], toward_zero)
    if x.type == target:
        return x
    return (
        code.instruction(f"cvt.rz.{target}.f32", target, x)
        if toward_zero
        else code.pure("llvm.fptrunc", target, x)
    )


def _from_fp8(kernel: GpuKernel, x: Reg, form: Element) -> Reg:
    """As fp16, which holds every fp8 value."""
    code = kernel.code
    word, index = code.resize(x, "i16"), 0
    if x.name == "llvm.extractelement":  # It came from a packed word, so its neighbour is converted with it.
        vector, index = x.operands[0], x.operands[1].number
        word = code.bitcast(vector, "i32" if vector.type == "vector<4xi8>" else "i16")
    if form.ptx == "e4m3" and kernel.architecture.has_fp8:
        pair = code.instruction("cvt.rn.f16x2.e4m3x2", "i32", code.unpack(word, "i16")[index // 2])
    else:
        selector = code.constant(0x3424 if index > 1 else 0x1404)
        pair = code.instruction("prmt.b32", "i32", code.resize(word, "i32"), code.constant(0), selector)
        pair = _from_high_e4m3(code, pair) if form.ptx == "e4m3" else pair
    return code.unpack(pair, "f16")[index % 2]


def _from_high_e4m3(code: Scalars, pair: Reg) -> Reg:
    """From the upper byte of each half. One bit lower, an e4m3 reads as an fp16 that is 256 times less."""
    magnitudes = code.bitwise("and", code.bitwise("lshr", pair, 1), 0x3F803F80)
    # Only a NaN's bits are all set, so only it carries into the exponent's top bit.
    nans = code.bitwise("and", code.add(magnitudes, 0x00800080), 0x40004000)
    bits = code.bitwise("or", code.bitwise("or", magnitudes, nans), code.bitwise("and", pair, 0x80008000))
    factors = code.bitcast(code.pack([code.constant(256.0, "f16")] * 2), "vector<2xf16>")
    return code.bitcast(
        code.pure("llvm.fmul", factors.type, code.bitcast(bits, factors.type), factors), "i32"
    )


def _to_fp8(kernel: GpuKernel, x: Reg, form: Element, toward_zero: bool) -> Reg:
    code = kernel.code
    if kernel.architecture.has_fp8 and not toward_zero:
        return code.half_of(f"cvt.rn.satfinite.{form.ptx}x2.f32", x)
    size = code.intrinsic("minnum", code.intrinsic("fabs", x), code.constant(_LARGEST_FP8[form.ptx], "f32"))
    dropped, rebiased = 23 - form.mantissa_bits, code.add(code.bits(size), (form.exponent_bias - 127) << 23)
    unit = 2.0 ** (1 - form.exponent_bias - form.mantissa_bits)
    if toward_zero:
        subnormal = float_to_int(
            code, code.pure("llvm.fmul", "f32", size, code.constant(1 / unit, "f32")), "i32", True
        )
    else:
        odd = code.bitwise("and", code.bitwise("lshr", rebiased, dropped), 1)
        rebiased = code.add(code.add(rebiased, odd), (1 << dropped - 1) - 1)
        # Beside this constant, an fp32's last place is the unit of the subnormals, so the sum rounds to it.
        subnormal = code.bits(code.pure("llvm.fadd", "f32", size, code.constant(unit * 2**23, "f32")))
    is_normal = code.compare("oge", size, 2.0 ** (1 - form.exponent_bias))
    magnitude = code.select(is_normal, code.bitwise("lshr", rebiased, dropped), subnormal)
    magnitude = code.select(code.compare("ord", x, x), magnitude, 0x7F)
    sign = code.bitwise("and", code.bitwise("lshr", code.bits(x), 24), 0x80)
    return code.resize(code.bitwise("or", magnitude, sign), "i8")


def float_to_int(code: Scalars, x: Reg, type: str, signed: bool) -> Reg:
    x = widened(code, x) if width_of(x.type) == 16 else x
    width, sign = width_of(type), "s" if signed else "u"
    wide = max(32, width)
    whole = code.instruction(f"cvt.rzi.{sign}{wide}.{x.type}", f"i{wide}", x)
    if wide == 64 or x.type == "f64":
        whole = code.select(code.compare("ord", x, x), whole, 0)  # Here `cvt` makes NaN the lowest integer.
    if width < wide:
        whole = code.intrinsic(f"{sign}min", whole, code.constant((1 << width - signed) - 1))
        whole = code.intrinsic("smax", whole, code.constant(-(1 << width - 1))) if signed else whole
    return code.resize(whole, type)


def int_to_float(code: Scalars, x: Reg, type: str, signed: bool) -> Reg:
    if x.name == "llvm.sub" and signed and (terms := _difference_of_fields(x)):
        return code.pure("llvm.fsub", type, *(int_to_float(code, term, type, True) for term in terms))
    if (field := field_of(x, signed)) is None or not is_narrow(field) or type == "f64":
        return _by_instruction(code, x, type, signed)
    if type == "f32":
        return to_single(code, field)
    result = code.pure("llvm.fptrunc", type, to_single(code, field))
    code.pairings[result] = to_halves, field
    return result


def _difference_of_fields(x: Reg) -> tuple[Reg, ...] | None:
    """A weight and its zero point, if every float type holds both and their difference cannot wrap."""
    fields = [field_of(term, is_signed=True) for term in x.operands]
    largest = [max(-each.lowest, each.lowest + (1 << each.width) - 1) for each in fields if each]
    fits = len(largest) == 2 and max(largest) <= 256 and sum(largest) < 1 << width_of(x.type) - 1
    return x.operands if fits else None


def _by_instruction(code: Scalars, x: Reg, type: str, signed: bool) -> Reg:
    name, width = "llvm.sitofp" if signed else "llvm.uitofp", width_of(x.type)
    if type != "bf16":
        return code.pure(name, type, x)
    if width <= 16:
        return code.pure("llvm.fptrunc", type, code.pure(name, "f32", x))
    integer = f"{'s' if signed else 'u'}{width}"
    near = code.instruction(f"cvt.rz.f32.{integer}", "f32", x)
    inexact = code.compare("ne", code.instruction(f"cvt.rzi.{integer}.f32", x.type, near), x)
    return code.pure("llvm.fptrunc", type, _made_odd(code, near, inexact))
