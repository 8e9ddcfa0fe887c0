"""Compares arrays of any framework."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_TOLERANCES = {"float64": 1e-7, "float32": 1e-3, "float16": 1e-2, "bfloat16": 2e-2}
_FP8_TOLERANCE = 0.25


def to_numpy(value: Any) -> np.ndarray:
    """The values on the host. It may share memory with `value`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        name = str(value.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            import ml_dtypes

            return np.asarray(value.float().numpy().astype(getattr(ml_dtypes, name)))
        return np.asarray(value.resolve_conj().resolve_neg().numpy())
    if hasattr(value, "__cuda_array_interface__"):
        from tegula import cuda

        return np.asarray(cuda.as_cuda_array(value).copy_to_host())
    return np.asarray(value)


def default_tolerance(dtype: np.dtype[Any]) -> float:
    """Loose enough for sums in another order, which is how configs differ."""
    return _TOLERANCES.get(dtype.name, _FP8_TOLERANCE if "float" in dtype.name else 0.0)


def difference(found: np.ndarray, expected: np.ndarray, atol: float, rtol: float) -> str | None:
    """Says how two arrays differ by more than `atol + rtol * abs(expected)`. NaN matches NaN."""
    if found.shape != expected.shape and found.ndim and expected.ndim:
        return f"the shape is {found.shape}, but {expected.shape} is expected"
    found, expected = np.broadcast_arrays(found, expected)
    kinds = found.dtype.kind + expected.dtype.kind
    if set(kinds) <= set("iub") and not atol and not rtol:
        wrong = found != expected  # float64 cannot tell large integers apart.
    else:
        wide = np.complex128 if "c" in kinds else np.float64
        wrong = ~np.isclose(found.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(int(index) for index in np.unravel_index(np.argmax(wrong), wrong.shape))
    return (
        f"{wrong.sum()} of {wrong.size} values differ (atol={atol:g}, rtol={rtol:g}): "
        f"the first, at {first}, is {found[first]}, but {expected[first]} is expected"
    )
