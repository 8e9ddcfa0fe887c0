"""Printing and assertions, at compile time and at run time."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language.tiles import emit_effect
from tegula.language.tracing import builtin


@builtin
def static_assert(cond: Any, msg: str = "") -> None:
    """Fails the compile unless the compile-time `cond` is true."""
    if not cond:
        raise CompilationError(f"static assertion failed: {msg}" if msg else "static assertion failed")


@builtin
def static_print(
    *values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False
) -> None:
    """Prints while compiling. A run-time value shows as its type."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


@builtin
def debug_barrier() -> None:
    """Makes this program's earlier accesses take effect before its later ones."""
    emit_effect("tile.barrier", [])
