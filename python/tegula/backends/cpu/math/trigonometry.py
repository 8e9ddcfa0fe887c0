"""Circular functions and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from tegula.backends.cpu.math.coefficients import ATAN, SIN
from tegula.backends.cpu.math.lanes import Lanes, libm_where, multiply_add, polynomial, where
from tegula.backends.cpu.math.logarithms import is_odd

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LARGEST_REDUCED = 2.0**19


def _parts_of_pi(bits: int, count: int) -> list[float]:
    parts, rest = [], _PI
    for _ in range(count):
        scale = Fraction(2) ** (bits - math.frexp(rest)[1])
        parts.append(float(round(rest * scale) / scale))
        rest -= Fraction(parts[-1])
    return parts


def _subtract_half_turns(x: Lanes, n: Lanes) -> Lanes:
    """`x - n * pi`. Without a fused multiply-add, each part of pi is short enough for an exact product."""
    if x.emitter.machine.has_fma:
        rest, parts = x, _parts_of_pi(x.precision + 1, 3)
    else:
        rest, n, parts = x.to("f64"), n.to("f64"), _parts_of_pi(33, x.width // 16)
    for part in parts:
        rest = multiply_add(n, -part, rest)
    return rest.to(x.element)


def _odd_series(r: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    square = r * r
    return multiply_add(r * square, polynomial(square, coefficients), r)


def _wave(size: Lanes, cosine: bool) -> Lanes:
    """The sine or cosine of a moderate positive angle, as a sine within a quarter turn of zero."""
    if cosine:
        shifted = multiply_add(size, 1 / math.pi, 0.5) + size.rounder
        n = shifted - size.rounder - 0.5
    else:
        shifted = multiply_add(size, 1 / math.pi, size.rounder)
        n = shifted - size.rounder
    sine = _odd_series(_subtract_half_turns(size, n), SIN[size.width]).at_least(-1).at_most(1)
    return (sine.bits() ^ (shifted.bits() << size.width - 1)).as_float()


def _or_libm(name: str, x: Lanes, moderate: Lanes) -> Lanes:
    """Huge angles need hundreds of bits of pi, which the C library has."""
    return libm_where(abs(x) > _LARGEST_REDUCED, name, [x], moderate)


def sin(x: Lanes) -> Lanes:
    return _or_libm("sin", x, _wave(abs(x), cosine=False).times_sign_of(x))


def cos(x: Lanes) -> Lanes:
    return _or_libm("cos", x, _wave(abs(x), cosine=True))


def tan(x: Lanes) -> Lanes:
    return _or_libm("tan", x, (_wave(abs(x), cosine=False) / _wave(abs(x), cosine=True)).times_sign_of(x))


def _half_turns(whole: Lanes, rest: Lanes) -> Lanes:
    """`sin(pi * (whole + rest))`, with +0 for no rest."""
    sine = _odd_series(rest * math.pi, SIN[rest.width]).at_least(-1).at_most(1)
    return where(is_odd(whole), 0 - sine, sine)


def sinpi(x: Lanes) -> Lanes:
    whole = abs(x).intrinsic("roundeven")
    return _half_turns(whole, abs(x) - whole).times_sign_of(x)


def cospi(x: Lanes) -> Lanes:
    whole = x.intrinsic("roundeven")
    return _half_turns(whole, 0.5 - abs(x - whole))


def _angle(rise: Lanes, run: Lanes) -> Lanes:
    """In the first quadrant."""
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise.equals(run), where(run.equals(0), run, 1.0), slope)
    angle = _odd_series(slope, ATAN[slope.width])
    return where(steep, math.pi / 2 - angle, angle)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    angle = _angle(abs(y), abs(x))
    return where(x.has_sign(), math.pi - angle, angle).with_sign_of(y)


def atan(x: Lanes) -> Lanes:
    return _angle(abs(x), x.like(1)).with_sign_of(x)


def _other_leg(x: Lanes) -> Lanes:
    return (multiply_add(-x, x, 1) if x.emitter.machine.has_fma else (1 - x) * (1 + x)).sqrt()


def asin(x: Lanes) -> Lanes:
    return _angle(abs(x), _other_leg(x)).with_sign_of(x)


def acos(x: Lanes) -> Lanes:
    return atan2(_other_leg(x), x)
