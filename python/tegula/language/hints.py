"""Promises about values, which let the compiler use wider accesses. A false one gives wrong results."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language.tiles import constant_ints, emit, tensor
from tegula.language.tracing import builtin


def _promise(kind: str, x: Any, values: Any) -> Any:
    numbers = constant_ints(values, f"a {kind} hint")
    if not isinstance(x, tensor) or x.known is not None:
        return x
    if len(numbers) != max(1, len(x.shape)) or min(numbers) < 1:
        raise CompilationError(f"a {kind} hint needs one positive number per axis of {x}, but got {numbers}")
    return emit("tile.hint", [x], x.dtype, x.shape, kind=kind, values=numbers)


@builtin
def multiple_of(input: Any, values: Any) -> Any:
    """Promises that each run of consecutive values starts at a multiple of `values` (bytes for pointers)."""
    return _promise("divisibility", input, values)


@builtin
def max_contiguous(input: Any, values: Any) -> Any:
    """Promises that each aligned group of `values` elements counts up by one."""
    return _promise("contiguity", input, values)


@builtin
def max_constancy(input: Any, values: Any) -> Any:
    """Promises that each aligned group of `values` elements is equal."""
    return _promise("constancy", input, values)
