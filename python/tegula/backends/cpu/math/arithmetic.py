"""Arithmetic that LLVM leaves undefined for some operands, or does slowly."""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.math import avx512
from tegula.backends.cpu.math.lanes import Lanes, branch, call_libm, libm_where, where


def _quotient(a: Lanes, b: Lanes, signed: bool) -> Lanes:
    """No CPU divides vectors of integers, but a float quotient truncates to the exact answer."""

    def natively() -> Lanes:
        return a.op(ir.DivSIOp if signed else ir.DivUIOp, b)

    def through(element: str) -> Lanes:
        return (a.to(element, signed) / b.to(element, signed)).to(a.element, signed)

    if not a.count:
        return natively()
    if a.width < 32:
        return through("f32")
    if not a.emitter.has_avx512:
        return natively()
    magnitudes = abs(a) | abs(b) if signed else a | b
    return branch(magnitudes.compare("uge", 1 << 52).any(), natively, lambda: through("f64"))


def _quotient_of_words(a: Lanes, b: Lanes, signed: bool) -> Lanes:
    """By the reciprocal, which LLVM takes out of a loop. A divisor of -1, 0 or 1 multiplies.

    Raised by a trifle, it leaves no product short of a whole quotient, and takes none up to the next.
    """
    is_unit = (b + 1).compare("ule", 2) if signed else b.compare("ule", 1)
    divisor = where(is_unit, 2, b).to("f64", signed)
    product = a.to("f64", signed) * (divisor.like(1 + 2.0**-40) / divisor)
    return where(is_unit, a * b, product.to(a.element, signed))


def divide(a: Lanes, b: Lanes, signed: bool, remainder: bool, divisor: int | None = None) -> Lanes:
    """Truncating division that never traps: by zero it gives zero, and `INT_MIN / -1` wraps."""
    if a.width == 1:
        return a.like(0) if remainder else a & b
    if divisor is not None and divisor not in (0, -1):
        if remainder:
            return a.op(ir.RemSIOp if signed else ir.RemUIOp, divisor)
        return a.op(ir.DivSIOp if signed else ir.DivUIOp, divisor)
    if a.count:
        a, b = a.op("llvm.freeze"), b.op("llvm.freeze")
    if a.count and a.width == 32:
        quotient = _quotient_of_words(a, b, signed)
        return where(b.equals(0), 0, a - quotient * b) if remainder else quotient
    by_zero = b.equals(0)
    traps = by_zero | (b.equals(-1) & a.equals(1 << a.width - 1)) if signed else by_zero
    b = where(traps, 1, b)
    quotient = _quotient(a, b, signed)
    return a - quotient * b if remainder else where(by_zero, 0, quotient)


def fmod(a: Lanes, b: Lanes) -> Lanes:
    if a.width == 64:
        return call_libm("fmod", a, b)
    # For a quotient under 2**28, fp64 truncates it correctly and holds its product with `b` exactly.
    wide_a, wide_b = a.to("f64"), b.to("f64")
    quotient = (wide_a / wide_b).intrinsic("trunc")
    rest = (wide_a - quotient * wide_b).to("f32").with_sign_of(a)
    # Infinities and zero divisors give NaN by themselves, which is right unless only `b` is infinite.
    hard = (abs(quotient) >= 2.0**28) & b.compare("one", 0)
    return libm_where(hard, "fmod", [a, b], where(abs(a) < abs(b), a, rest))


def shift(kind: type[ir.Shift], x: Lanes, places: Lanes) -> Lanes:
    """An oversized shift moves every bit out."""
    if kind is ir.ShRSIOp:
        return x.op(kind, places.op(ir.MinUIOp, x.width - 1))
    return where(places.compare("ult", x.width), x.op(kind, places), 0)


def high_product(a: Lanes, b: Lanes, signed: bool = False) -> Lanes:
    double = f"i{2 * a.width}"
    return ((a.to(double, signed) * b.to(double, signed)) >> a.width).to(a.element)


def _quieted(x: Lanes) -> Lanes:
    """A signalling NaN would make a running maximum forget all before it. Arithmetic never yields one."""
    computed = isinstance(ir.producer_of(x.value), (ir.AddFOp, ir.SubFOp, ir.MulFOp, ir.DivFOp))
    return x if computed else avx512.quieted(x)


def extreme(a: Lanes, b: Lanes, larger: bool, skips_nan: bool = True, known: float | None = None) -> Lanes:
    """The larger or the smaller float, with +0 above -0. `known` is the value of a constant `b`."""
    if not a.emitter.machine.is_x86:
        if skips_nan:
            return a.intrinsic("maximumnum" if larger else "minimumnum", b)
        return a.intrinsic("maximum" if larger else "minimum", b)
    # x86's plain instruction gives its second operand for NaN and for two zeros.
    if known is not None and (abs(known) > 0 or (skips_nan and repr(known) == ("0.0" if larger else "-0.0"))):
        if skips_nan:
            return where(a > b if larger else a < b, a, b)
        return a.at_least(b) if larger else a.at_most(b)
    if a.emitter.has_avx512 and a.count:
        if skips_nan:
            return avx512.extreme(_quieted(a), _quieted(b), larger=larger)
        return where(a.compare("uno", b), float("nan"), avx512.extreme(a, b, larger=larger))
    chosen = where((b if skips_nan else a).is_nan(), a, where(a > b if larger else a < b, a, b)).bits()
    tied = a.equals(b).to(chosen.element)
    return (chosen & (a.bits() | ~tied) if larger else chosen | (a.bits() & tied)).as_float()
