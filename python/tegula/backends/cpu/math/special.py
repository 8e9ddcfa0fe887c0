"""The error function, its relatives and inverses, and modified Bessel functions."""

from __future__ import annotations

import math
from fractions import Fraction

from tegula.backends.cpu.math import avx512
from tegula.backends.cpu.math.coefficients import ERF, ERF_PIECES, ERF_STEP, ERFCX
from tegula.backends.cpu.math.exponentials import exp, moderate_expm1
from tegula.backends.cpu.math.lanes import Lanes, multiply_add, on_registers, polynomial, repeat, where
from tegula.backends.cpu.math.logarithms import log

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


@on_registers
def _erf_by_pieces(x: Lanes) -> Lanes:
    size = abs(x).at_most(3.99)
    shifted = multiply_add(size, 1 / ERF_STEP, x.rounder)
    rest = multiply_add(shifted - x.rounder, -ERF_STEP, size)
    return polynomial(rest, [avx512.look_up(terms, shifted.bits()) for terms in ERF_PIECES]).times_sign_of(x)


def erf(x: Lanes) -> Lanes:
    if x.emitter.has_avx512 and x.width == 32:
        return _erf_by_pieces(x)
    size = abs(x).at_most(4 if x.width == 32 else 6)
    exponent = multiply_add(size, polynomial(size, [-term for term in ERF[x.width]]), -size)
    return moderate_expm1(exponent, saturating=True).with_sign_of(x)


def _gaussian(x: Lanes, factor: float) -> Lanes:
    """`exp(factor * x * x)` for a power of two as `factor`, with what the square's rounding lost put back."""
    x = abs(x).at_most(40)
    square = x * x
    if x.emitter.machine.has_fma:
        lost = multiply_add(x, x, -square)
    else:
        high = (x.bits() & -(1 << x.precision // 2 + 1)).as_float()
        lost = (high * high - square) + (x - high) * (x + high)
    return exp(square * factor) * multiply_add(lost, factor, 1)


def _positive_erfcx(x: Lanes) -> Lanes:
    moderate = x.at_most(2.0**60)
    excess = polynomial((moderate - 3) / (moderate + 3), ERFCX[x.width])
    return multiply_add(excess, 0.5, 0.5) / (x + 0.5)


def erfcx(x: Lanes) -> Lanes:
    positive = _positive_erfcx(abs(x))
    return where(x < 0, multiply_add(_gaussian(x, 1), 2, -positive), positive)


def erfc(x: Lanes) -> Lanes:
    tail = _positive_erfcx(abs(x)) * _gaussian(x, -1)
    return where(x < 0, 2 - tail, tail)


def normcdf(x: Lanes) -> Lanes:
    tail = _positive_erfcx(abs(x) * math.sqrt(0.5)) * 0.5 * _gaussian(x, -0.5)
    return where(x > 0, 1 - tail, tail)


def _invert_erf(value: Lanes, complement: Lanes) -> Lanes:
    """The fp64 y >= 0 whose erf is `value` and whose erfc is `complement`, by Newton's method."""
    in_tail, depth = value > 0.5, -log(complement)

    def improve(y: Lanes) -> Lanes:
        scaled = _positive_erfcx(y)
        # In the tail the logarithm of erfc is nearly a parabola, and never underflows.
        tail = (log(scaled) + multiply_add(-y, y, depth)) * scaled
        return multiply_add(where(in_tail, tail, (value - erf(y)) * exp(y * y)), _HALF_ROOT_PI, y)

    guess = where(in_tail, (depth - 0.5 * log(1 + 2.2 * depth)).sqrt(), value * _HALF_ROOT_PI)
    return where(complement.equals(0), math.inf, repeat(4, improve, guess))


def erfinv(x: Lanes) -> Lanes:
    return _invert_erf(abs(x), 1 - abs(x)).with_sign_of(x)


def erfcinv(x: Lanes) -> Lanes:
    return _invert_erf(abs(1 - x), where(x > 1, 2 - x, x)).with_sign_of(1 - x)


def normcdfinv(p: Lanes) -> Lanes:
    return 0 - erfcinv(p + p) * math.sqrt(2)


def modified_bessel(order: int, x: Lanes) -> Lanes:
    """Of an fp64, by the power series up to 20 and the asymptotic one beyond."""
    size = abs(x).at_most(720)
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = polynomial(size * size * 0.25, series)
    asymptotic = [Fraction(1 / math.sqrt(2 * math.pi))]
    for k in range(1, 26):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    root = exp(size * 0.5)
    far = polynomial(1 / size, [float(term) for term in asymptotic]) / size.sqrt() * root * root
    return (
        where(size > 20, far, near * (size * 0.5)).with_sign_of(x) if order else where(size > 20, far, near)
    )
