"""Exponentials and hyperbolic functions. Each splits its argument into a power of two and a small rest."""

from __future__ import annotations

import math
from fractions import Fraction

from tegula.backends.cpu.math import avx512
from tegula.backends.cpu.math.coefficients import EXP, EXPM1
from tegula.backends.cpu.math.lanes import Lanes, multiply_add, on_registers, polynomial, rarely, where

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
LOG10_2 = Fraction("0.301029995663981195213738894724493026768189881462108")


def _subtract_multiple(x: Lanes, n: Lanes, step: Fraction) -> Lanes:
    """`x - n * step`. The step's high part is short, so that its product with `n` is exact."""
    if step == 1:
        return x - n
    high = Fraction(round(step * 2 ** (x.precision - 11)), 2 ** (x.precision - 11))
    return multiply_add(n, float(high - step), multiply_add(n, float(-high), x))


def _in_steps(x: Lanes, step: Fraction, plus: Lanes | float) -> Lanes:
    return x + plus if step == 1 else multiply_add(x, float(1 / step), plus)


def power_of_two(biased: Lanes) -> Lanes:
    """From a float whose low bits hold a biased exponent."""
    return (biased.bits() << biased.precision).as_float()


@on_registers
def _by_table(x: Lanes, *, step: Fraction, halved: bool) -> Lanes:
    """Ten instructions: 32nds of an octave come from a table, and a parabola does the rest.

    A huge `x` needs no clamp. Its rest is garbage, but the parabola is positive and the scaling overflows.
    """
    shifted = _in_steps(x, step, x.rounder / 32)
    n = shifted - x.rounder / 32
    rest, unit = _subtract_multiple(x, n, step), float(LN2 / step)
    start = avx512.look_up([2 ** (index / 32 - halved) for index in range(32)], shifted.bits())
    slope = multiply_add(rest, unit * unit / 2, unit * (1 + (math.log(2) / 64) ** 2 / 8))
    # Lanes that would underflow to zero are switched off, since some CPUs take microcode to do that.
    return avx512.scale(multiply_add(start * rest, slope, start), n, x.compare("uge", float(-150 * step)))


def _by_polynomial(x: Lanes, step: Fraction, halved: bool) -> Lanes:
    # The polynomial is scaled down and the power of two up, so that their product reaches the denormals.
    # At the clamp the power is exactly zero, so exp(-inf) never underflows.
    margin = x.precision + 1
    rounder, clamped = x.rounder + x.bias + margin, x.at_least(float(-(x.bias + margin) * step))
    shifted = _in_steps(clamped, step, rounder)
    rest, unit = _subtract_multiple(clamped, shifted - rounder, step), LN2 / step
    terms = [Fraction(term) * unit**power for power, term in enumerate((1, *EXP[x.width]))]
    small = polynomial(rest, [float(term / 2 ** (margin + halved)) for term in terms])
    usual, is_huge = small * power_of_two(shifted), x > float((x.bias - margin) * step)

    def near_overflow() -> Lanes:
        huge = small * power_of_two(shifted - 2 * margin) * 2.0 ** (2 * margin)
        return where(is_huge, where(x > float((x.bias + 3) * step), math.inf, huge), usual)

    return rarely(is_huge, near_overflow, usual)


def _exponential(x: Lanes, step: Fraction, halved: bool = False) -> Lanes:
    """`2 ** (x / step)`."""
    if x.emitter.has_avx512 and x.width == 32:
        return _by_table(x, step=step, halved=halved)
    return _by_polynomial(x, step, halved)


def exp(x: Lanes) -> Lanes:
    return _exponential(x, LN2)


def exp2(x: Lanes) -> Lanes:
    return _exponential(x, Fraction(1))


def exp10(x: Lanes) -> Lanes:
    return _exponential(x, LOG10_2)


def moderate_expm1(x: Lanes, saturating: bool = False, halved: bool = False) -> Lanes:
    """For an `x` whose exponential is a normal number. `saturating` callers hide errors at large `x`."""
    rounder = x.rounder + x.bias - halved
    shifted = _in_steps(x, LN2, rounder)
    n, scale = shifted - rounder, power_of_two(shifted)
    rest = multiply_add(n, -float(LN2), x) if saturating else _subtract_multiple(x, n, LN2)
    small = multiply_add(rest * rest, polynomial(rest, EXPM1[x.width]), rest)
    return multiply_add(small, scale, scale - (0.5 if halved else 1))


def expm1(x: Lanes) -> Lanes:
    half = moderate_expm1(x.at_least(-40).at_most((x.bias + 1.25) * math.log(2)), halved=True)
    return where(abs(x) < 2.0**-60, x, half + half)


def tanh(x: Lanes) -> Lanes:
    size = abs(x).at_most(20)
    grown = moderate_expm1(size + size, saturating=True)
    return (grown / (grown + 2)).times_sign_of(x)


def cosh(x: Lanes) -> Lanes:
    half = _exponential(abs(x), LN2, halved=True)
    return half + 0.25 / half


def sinh(x: Lanes) -> Lanes:
    size = abs(x)
    grown = moderate_expm1(size.at_most(20))
    moderate = (grown + grown / (grown + 1)) * 0.5
    return where(size > 20, _exponential(size, LN2, halved=True), moderate).with_sign_of(x)
