"""Special functions that NumPy lacks, on long doubles."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

_PI = 4 * np.arctan(np.longdouble(1))
_ROOT_2 = np.sqrt(np.longdouble(2))


class _Long(ctypes.c_longdouble):
    """ctypes turns its own type into a Python float, but leaves a subclass whole."""


@functools.cache
def _c_function(name: str) -> Any:
    function = ctypes.CDLL(ctypes.util.find_library("m"))[name + "l"]
    function.restype = _Long
    return function


def _from_libm(name: str) -> Callable[..., Any]:
    def one(*operands: Any) -> Any:
        packed = (
            _Long.from_buffer_copy(x.tobytes()) if isinstance(x, np.longdouble) else int(x) for x in operands
        )
        return np.frombuffer(_c_function(name)(*packed), np.longdouble)[0]

    def each(*operands: Any) -> Any:
        columns = np.broadcast_arrays(*operands)
        results = [one(*row) for row in zip(*(column.flat for column in columns), strict=True)]
        return np.array(results, np.longdouble).reshape(columns[0].shape)

    return each


_erf, _erfc = _from_libm("erf"), _from_libm("erfc")


def _erfcx(x: Any) -> Any:
    tail = x
    for depth in range(20, 0, -1):
        tail = x + depth / 2 / tail
    return np.where(x > 10, 1 / (np.sqrt(_PI) * tail), np.exp(x * x) * _erfc(x))


def _invert_erf(value: Any, complement: Any) -> Any:
    """The y >= 0 whose erf is `value` and whose erfc is `complement`, by Newton's method."""
    y = np.sqrt(-np.log(complement)) * (value > 0.5)
    for _ in range(7):
        scaled = _erfcx(y)
        step = np.where(
            value > 0.5, (np.log(scaled / complement) - y * y) * scaled, (value - _erf(y)) * np.exp(y * y)
        )
        y = y + step * np.sqrt(_PI) / 2
    return np.where(complement == 0, np.inf, y)


def _erfcinv(x: Any) -> Any:
    return np.copysign(_invert_erf(np.abs(1 - x), np.minimum(x, 2 - x)), 1 - x)


def _modified_bessel(order: int, x: Any) -> Any:
    half = np.clip(x, -720, 720) / 2
    total = term = half**order
    for k in range(1, 40 + int(2 * np.max(np.abs(np.nan_to_num(half))))):
        term = term * half * half / (k * (k + order))
        total = total + term
    return total


def _sinpi(x: Any) -> Any:
    whole = np.rint(x)
    return np.where(x == whole, x * 0, np.sin(_PI * (x - whole)) * (1 - 2 * (whole % 2)))


def _cospi(x: Any) -> Any:
    return _sinpi(0.5 - np.abs(x) % 2) + 0


def _of_order(name: str) -> Callable[..., Any]:
    """CUDA defines no negative order."""
    return lambda n, x: np.where(n < 0, np.nan, _from_libm(name)(np.maximum(n, 0), x))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: _from_libm(name)
        for name in ("erf", "erfc", "j0", "j1", "y0", "y1", "lgamma", "tgamma", "remainder")
    },
    "cospi": _cospi,
    "cyl_bessel_i0": functools.partial(_modified_bessel, 0),
    "cyl_bessel_i1": functools.partial(_modified_bessel, 1),
    "erfcinv": _erfcinv,
    "erfcx": _erfcx,
    "erfinv": lambda x: np.copysign(_invert_erf(np.abs(x), 1 - np.abs(x)), x),
    "jn": _of_order("jn"),
    "normcdf": lambda x: _erfc(-x / _ROOT_2) / 2,
    "normcdfinv": lambda p: 0 - _ROOT_2 * _erfcinv(2 * p),
    "sinpi": _sinpi,
    "yn": _of_order("yn"),
}
