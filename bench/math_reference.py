"""True values of the approximate math functions, from SciPy and mpmath, and inputs that probe them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import mpmath as mp
import numpy as np
from scipy import special


def _sinpi(x: Any) -> Any:
    whole = np.rint(x)
    return np.where(x == whole, 0 * x, np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2)))


def _norm(*coordinates: Any) -> Any:
    return functools.reduce(np.hypot, (each.astype(np.longdouble) for each in coordinates))


def _at_infinity(function: Callable[[Any], Any], limit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """SciPy gives NaN for some limits that C defines."""
    return lambda x: np.where(np.isinf(x), limit(x), function(x))


def _erfcinv(x: Any) -> Any:
    start = special.erfcinv(max(float(x), 1e-300))
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / x), (start, start + 1e-9), verify=False)


def _erfcx(x: Any) -> Any:
    return mp.exp(x * x) * mp.erfc(x) if x < 2e3 else (1 - 0.5 / x**2 + 0.75 / x**4) / (x * mp.sqrt(mp.pi))


_SAME_NAME = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p sin sinh tan tanh"
# name: (in fp64 on arrays, in any precision on one number)
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{name: (getattr(np, name), getattr(mp, name)) for name in _SAME_NAME.split()},
    "atan2": (np.atan2, mp.atan2),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "cospi": (lambda x: _sinpi(0.5 - np.abs(x) % 2) + 0, mp.cospi),
    "cyl_bessel_i0": (_at_infinity(special.i0, np.abs), lambda x: mp.besseli(0, x)),
    "cyl_bessel_i1": (
        lambda x: np.copysign(_at_infinity(special.i1, np.abs)(x), x),
        lambda x: mp.besseli(1, x),
    ),
    "erf": (special.erf, mp.erf),
    "erfc": (special.erfc, mp.erfc),
    "erfinv": (lambda x: np.copysign(special.erfinv(x), x), mp.erfinv),
    "erfcinv": (lambda x: special.erfcinv(x) + 0, _erfcinv),
    "erfcx": (special.erfcx, _erfcx),
    "exp10": (lambda x: 10**x, lambda x: 10**x),
    "exp2": (np.exp2, lambda x: 2**x),
    "hypot": (_norm, mp.hypot),
    "j0": (_at_infinity(special.j0, np.zeros_like), mp.j0),
    "j1": (_at_infinity(special.j1, np.zeros_like), mp.j1),
    "lgamma": (_at_infinity(special.gammaln, np.abs), lambda x: mp.loggamma(x).real),
    "log2": (np.log2, lambda x: mp.log(x, 2)),
    "norm3d": (_norm, lambda *xs: mp.norm(xs)),
    "norm4d": (_norm, lambda *xs: mp.norm(xs)),
    "normcdf": (special.ndtr, mp.ncdf),
    "normcdfinv": (special.ndtri, lambda p: -mp.sqrt(2) * _erfcinv(2 * p)),
    "pow": (np.pow, mp.power),
    "rcbrt": (lambda x: 1 / np.cbrt(x), lambda x: mp.sign(x) / mp.cbrt(abs(x))),
    "rhypot": (lambda *xs: 1 / _norm(*xs), lambda *xs: 1 / mp.norm(xs)),
    "rnorm3d": (lambda *xs: 1 / _norm(*xs), lambda *xs: 1 / mp.norm(xs)),
    "rnorm4d": (lambda *xs: 1 / _norm(*xs), lambda *xs: 1 / mp.norm(xs)),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "sinpi": (_sinpi, mp.sinpi),
    "tgamma": (special.gamma, mp.gamma),
    "y0": (_at_infinity(special.y0, lambda x: 0 * np.sqrt(np.sign(x))), lambda x: mp.bessely(0, x)),
    "y1": (_at_infinity(special.y1, lambda x: 0 * np.sqrt(np.sign(x))), lambda x: mp.bessely(1, x)),
}
ARITY = {"atan2": 2, "hypot": 2, "pow": 2, "rhypot": 2, "norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}
OSCILLATING = ("j0", "j1", "y0", "y1", "lgamma")
"""Near their zeros no library keeps relative precision, so errors under 1 count in units at 1."""
# SciPy's fp64 result underflows or overflows early for these, so mpmath is asked there too.
_ENDS_EARLY = {
    "erfc": 30,
    "lgamma": 1,
    "normcdf": 40,
    "tgamma": 190,
    "cyl_bessel_i0": 720,
    "cyl_bessel_i1": 720,
}


def samples(dtype: Any, count: int, seed: int = 0) -> np.ndarray:
    """Four rows of operands: every pair of special values, then small, moderate and arbitrary numbers."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    odd = [0.0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    pairs = np.array(list(itertools.product(odd, repeat=2))).T
    shape = 4, count - pairs.shape[1]
    kinds = [
        rng.uniform(-1.1, 1.1, shape),
        rng.normal(0, 4, shape),
        rng.uniform(-1.2, 1.05, shape) * np.log(float(limits.max)),
        rng.choice([-1, 1], shape) * 2 ** rng.uniform(-12, 22, shape),
        rng.choice([-1, 1], shape) * 2 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp, shape),
    ]
    drawn = np.choose(rng.integers(0, len(kinds), shape[1]), kinds)
    return np.concatenate([np.tile(pairs, (2, 1)), drawn], axis=1).astype(dtype)


@np.errstate(all="ignore")
def true_values(name: str, operands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As a rounded fp64 part and the fraction of it that rounding lost."""
    on_arrays, on_numbers = FUNCTIONS[name]
    rows = operands[: ARITY.get(name, 1)].astype(np.float64)
    values = np.array(on_arrays(*rows), np.float64)
    lost = np.zeros_like(values)
    if operands.dtype == np.float32:
        return values, lost
    ordinary = np.isfinite(values) & (values != 0)
    ordinary |= (np.abs(rows[0]) < _ENDS_EARLY.get(name, 0)) & (rows[0] % 1 != 0)
    ordinary |= (name == "erfcinv") & (rows[0] > 0) & (rows[0] < 1)
    ordinary &= (np.isfinite(rows) & (rows != 0)).all(axis=0)

    @functools.cache
    def split(*numbers: float) -> tuple[float, float]:
        exact = mp.re(on_numbers(*map(mp.mpf, numbers)))
        near = float(exact)
        return near, float(exact / near - 1) if near and np.isfinite(near) else 0

    with mp.workprec(90):
        for index in np.flatnonzero(ordinary):
            values[index], lost[index] = split(*rows[:, index].tolist())
    return values, lost


@np.errstate(all="ignore")
def ulp_errors(name: str, found: np.ndarray, truth: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Infinite where NaN, an infinity or the sign of an exact zero is wrong."""
    (values, lost), limits = truth, np.finfo(found.dtype)
    size = np.clip(np.abs(values), 1 if name in OSCILLATING else limits.tiny, limits.max)
    unit = np.ldexp(1.0, np.frexp(size)[1] - 1 - limits.nmant)
    errors = np.abs((found - values) / unit - values / unit * lost)
    # An overflow counts as the number after the largest.
    errors = np.where(np.isinf(found), np.abs(np.copysign(limits.max, found) - values) / unit + 1, errors)
    same = (np.isinf(found) & (found == values.astype(found.dtype))) | (np.isnan(found) & np.isnan(values))
    errors = np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    flipped = (found == 0) & (values == 0) & (np.signbit(found) != np.signbit(values))
    return np.where(flipped & (name not in (*OSCILLATING, "tgamma")), np.inf, errors)
