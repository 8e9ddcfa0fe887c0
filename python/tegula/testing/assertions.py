"""Assertions on arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.tuning.compare import difference, to_numpy

_Tolerance = float | Callable[[Any], float] | None


def assert_close(x: Any, y: Any, atol: _Tolerance = None, rtol: _Tolerance = None, err_msg: str = "") -> None:
    """Asserts that `abs(x - y) <= atol + rtol * abs(y)` everywhere, with NaN equal to NaN.

    It takes numbers, lists, and arrays of any framework on any device. The tolerances default to
    0.01 and 0, and may be functions of the dtype of `x`.
    """
    __tracebackhide__ = True
    found, expected = to_numpy(x), to_numpy(y)

    def resolve(tolerance: _Tolerance, default: float) -> float:
        if callable(tolerance):
            return tolerance(getattr(x, "dtype", found.dtype))
        return default if tolerance is None else tolerance

    if problem := difference(found, expected, resolve(atol, 1e-2), resolve(rtol, 0.0)):
        raise AssertionError(f"{err_msg}: {problem}" if err_msg else problem)
