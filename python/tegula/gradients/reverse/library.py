"""The derivative of each math function, by its name in C's library."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import tegula.language as tl
from tegula import ir
from tegula.language.extra import libdevice as lib
from tegula.language.extra.catalogue import BY_SYMBOL
from tegula.language.tiles import tensor

_LN2, _LN10, _PI = math.log(2), math.log(10), math.pi
_ERF_PEAK, _NORMAL_PEAK = 2 / math.sqrt(_PI), 1 / math.sqrt(2 * _PI)
_DIGAMMA_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12
"""B(2k) / 2k, for the Bernoulli numbers B. From 10 on, the next term is under 1e-16."""
_DIGAMMA_SHIFT = 10


def sign(x: tensor) -> tensor:
    return tl.cast(x > 0, x.dtype) - tl.cast(x < 0, x.dtype)


def _digamma(x: tensor) -> tensor:
    z = tl.where(x < 0.5, 1 - x, x)
    far = z + _DIGAMMA_SHIFT
    inverse_square, series = 1 / (far * far), tl.zeros_like(x)
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * inverse_square
    steps = functools.reduce(operator.add, (1 / (z + step) for step in range(_DIGAMMA_SHIFT)))
    return (
        tl.log(far) - 0.5 / far - series - steps - tl.where(x < 0.5, _PI * lib.cospi(x) / lib.sinpi(x), 0.0)
    )


def _power(y: tensor, base: tensor, exponent: tensor) -> tuple[tensor, tensor]:
    by_base = tl.where(exponent == 0, 0.0, tl.cast(exponent, y.dtype) * lib.pow(base, exponent - 1))
    return by_base, tl.where((base == 0) & (exponent >= 0), 0.0, y * tl.log(base))


def _length(y: tensor, *sides: tensor) -> tuple[tensor, ...]:
    return tuple(tl.where(y == 0, 0.0, side / y) for side in sides)


def _inverse_length(y: tensor, *sides: tensor) -> tuple[tensor, ...]:
    return tuple(-(side * y) * y * y for side in sides)


def _angle(y: tensor, up: tensor, along: tensor) -> tuple[tensor, tensor]:
    inverse = lib.rhypot(up, along)
    return along * inverse * inverse, -up * inverse * inverse


def _remainder(y: tensor, a: tensor, b: tensor) -> tuple[float, tensor]:
    return 1.0, lib.rint((y - a) / b)


def _first_order(x: tensor, y: tensor, order_zero: tensor) -> tensor:
    return tl.where(x == 0, 0.5, order_zero - y / x)


def _bessel(function: Callable[..., tensor]) -> Callable[..., tuple[None, tensor]]:
    def slopes(y: tensor, n: tensor, x: tensor) -> tuple[None, tensor]:
        below = function(tl.abs(n - 1), x)
        return None, (tl.where(n == 0, -below, below) - function(n + 1, x)) / 2

    return slopes


def _times_power_of_two(y: tensor, x: tensor, n: tensor) -> tuple[tensor, None]:
    return lib.ldexp(tl.full(x.shape, 1.0, x.dtype), n), None


SLOPES: dict[str, Callable[..., Any]] = {
    "abs": lambda y, x: sign(x),
    "acos": lambda y, x: -tl.rsqrt((1 - x) * (1 + x)),
    "acosh": lambda y, x: tl.rsqrt(x - 1) * tl.rsqrt(x + 1),
    "add": lambda y, a, b: (1.0, 1.0),
    "asin": lambda y, x: tl.rsqrt((1 - x) * (1 + x)),
    "asinh": lambda y, x: lib.rhypot(x, 1.0),
    "atan": lambda y, x: 1 / (1 + x * x),
    "atan2": _angle,
    "atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "cbrt": lambda y, x: 1 / (3 * y * y),
    "convert": lambda y, x: 1.0,
    "copysign": lambda y, a, b: (sign(a) * sign(y), None),
    "cos": lambda y, x: -tl.sin(x),
    "cosh": lambda y, x: lib.sinh(x),
    "cospi": lambda y, x: -_PI * lib.sinpi(x),
    "cyl_bessel_i0": lambda y, x: lib.cyl_bessel_i1(x),
    "cyl_bessel_i1": lambda y, x: _first_order(x, y, lib.cyl_bessel_i0(x)),
    "erf": lambda y, x: _ERF_PEAK * tl.exp(-x * x),
    "erfc": lambda y, x: -_ERF_PEAK * tl.exp(-x * x),
    "erfcinv": lambda y, x: tl.exp(y * y) * (-1 / _ERF_PEAK),
    "erfcx": lambda y, x: 2 * x * y - _ERF_PEAK,
    "erfinv": lambda y, x: tl.exp(y * y) * (1 / _ERF_PEAK),
    "exp": lambda y, x: y,
    "exp10": lambda y, x: y * _LN10,
    "exp2": lambda y, x: y * _LN2,
    "expm1": lambda y, x: tl.exp(x),
    "fdim": lambda y, a, b: (sign(y), -sign(y)),
    "fma": lambda y, a, b, c: (b, a, 1.0),
    "fmod": _remainder,
    "hypot": _length,
    "j0": lambda y, x: -lib.j1(x),
    "j1": lambda y, x: _first_order(x, y, lib.j0(x)),
    "jn": _bessel(lib.jn),
    "ldexp": _times_power_of_two,
    "lgamma": lambda y, x: _digamma(x),
    "log": lambda y, x: 1 / x,
    "log10": lambda y, x: (1 / _LN10) / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "log2": lambda y, x: (1 / _LN2) / x,
    "mul": lambda y, a, b: (b, a),
    "nextafter": lambda y, a, b: (1.0, None),
    "norm3d": _length,
    "norm4d": _length,
    "normcdf": lambda y, x: _NORMAL_PEAK * tl.exp(-0.5 * x * x),
    "normcdfinv": lambda y, x: tl.exp(0.5 * y * y) * (1 / _NORMAL_PEAK),
    "pow": _power,
    "rcbrt": lambda y, x: y / (-3 * x),
    "rcp": lambda y, x: -y * y,
    "remainder": _remainder,
    "rhypot": _inverse_length,
    "rnorm3d": _inverse_length,
    "rnorm4d": _inverse_length,
    "rsqrt": lambda y, x: -0.5 * y * y * y,
    "rsqrt_rn": lambda y, x: -0.5 * y * y * y,
    "saturatef": lambda y, x: tl.cast(x == y, x.dtype),
    "scalbn": _times_power_of_two,
    "sin": lambda y, x: tl.cos(x),
    "sinh": lambda y, x: lib.cosh(x),
    "sinpi": lambda y, x: _PI * lib.cospi(x),
    "sqrt": lambda y, x: 0.5 / y,
    "sub": lambda y, a, b: (1.0, -1.0),
    "tan": lambda y, x: 1 + y * y,
    "tanh": lambda y, x: (1 - y) * (1 + y),
    "tgamma": lambda y, x: y * _digamma(x),
    "y0": lambda y, x: -lib.y1(x),
    "y1": lambda y, x: lib.y0(x) - y / x,
    "yn": _bessel(lib.yn),
}
"""From the result and the operands to the slope along each operand. `div` has the rule of `/`."""

STEPS = frozenset(
    [
        "ceil",
        "floor",
        "ilogb",
        "isfinite",
        "isinf",
        "isnan",
        "llrint",
        "llround",
        "logb",
        "nearbyint",
        "rint",
        "round",
        "signbit",
        "to_unsigned",
        "trunc",
    ]
)
"""Their slopes are zero."""


def operation_of(op: ir.LibCallOp) -> str | None:
    """None for a function of the user's own library."""
    return BY_SYMBOL[op.symbol].operation if op.symbol in BY_SYMBOL else None


def smooth_inputs(op: ir.LibCallOp) -> list[ir.Value]:
    """Those that its result may vary with: smoothly, or through their bits."""
    operation, floats = operation_of(op), [each for each in op.inputs if ir.is_float(ir.element_of(each))]
    if operation in STEPS or (operation == "convert" and not ir.is_float(ir.element_of(op.result))):
        return []
    return floats if operation in SLOPES else op.inputs
