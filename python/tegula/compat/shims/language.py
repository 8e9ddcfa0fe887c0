"""Helpers that libraries take from `triton.language.core` and `triton.language.standard`."""

from __future__ import annotations

from typing import Any

from tegula import language
from tegula.errors import CompilationError
from tegula.language.constants import unwrap
from tegula.language.tracing import builtin


@builtin
def get_int_dtype(bitwidth: int, signed: bool) -> Any:
    bitwidth, signed = unwrap((bitwidth, signed))
    if bitwidth not in (1, 8, 16, 32, 64):
        raise CompilationError(f"there is no integer type of {bitwidth} bits")
    return getattr(language, f"int{bitwidth}" if signed or bitwidth == 1 else f"uint{bitwidth}")


@builtin
def _unwrap_if_constexpr(value: Any) -> Any:
    return unwrap(value)


@builtin
def _log2(number: int) -> int:
    return max(int(number).bit_length() - 1, 0)


@builtin
def _is_power_of_two(number: int) -> bool:
    return int(number).bit_count() == 1 and number > 0


def spell_dtypes_as_triton() -> None:
    """Code generators write a dtype's `repr` into files that import only `triton`."""
    ours = language.dtype.__repr__
    language.dtype.__repr__ = lambda self: ours(self).replace("tegula.", "triton.", 1)  # type: ignore[method-assign]
