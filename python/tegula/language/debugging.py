"""Printing and assertions, at compile time and at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tegula import dialects
from tegula.errors import CompileTimeAssertionFailure
from tegula.language.casts import cast, to_numbers, to_tensor
from tegula.language.dtypes import float32, int1, uint32
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import constant_flag, constant_text, emit_effect, tensor
from tegula.language.tracing import builtin, tracer


@builtin
def static_assert(cond: Any, msg: str = "") -> None:
    """Fails the compile unless the compile-time `cond` is true."""
    if not cond:
        raise CompileTimeAssertionFailure(
            f"static assertion failed: {msg}" if msg else "static assertion failed"
        )


@builtin
def static_print(
    *values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False
) -> None:
    """Prints while compiling. A run-time value shows as its type."""
    print(*values, sep=constant_text(sep, "sep"), end=constant_text(end, "end"), flush=bool(flush))


def emit_print(prefix: str, values: Sequence[tensor], hex: bool = False, style: str | None = None) -> None:
    """`style` is for the interpreter alone, which can show whole arrays and open a debugger."""
    signs = [int(value.dtype.is_int_signed()) for value in values]
    emit_effect(dialects.PrintOp, values, prefix=prefix, is_signed=signs, hex=hex, **{"tile.style": style})


def _printable(value: Any) -> tensor:
    x = to_tensor(value)
    if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32:
        return cast(x, float32)
    return cast(x, uint32) if x.dtype.is_bool() else x


@builtin
def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Prints at run time: a line for each element, with the program id and the index."""
    label, values = constant_text(prefix, "the prefix"), [_printable(arg) for arg in args]
    if values and label:
        label = label.rstrip().removesuffix(":") + ": "
    if len({value.shape for value in values}) <= 1:
        emit_print(label, values, constant_flag(hex, "hex"))
        return
    for position, value in enumerate(values):
        emit_print(f"{label}(operand {position}) ", [value], constant_flag(hex, "hex"))


@builtin
def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """In a debug build, fails the launch if `cond` is false in a lane where `mask` is true."""
    message = constant_text(msg, "the message")
    holds = cast(cond, int1)
    if mask is not None:
        holds, active = broadcast_all(holds, cast(to_numbers(mask, "a mask"), int1))
        holds = holds | ~active
    if (tracer().debug or tracer().options.assertions) and holds.known is not True:
        emit_effect(
            dialects.AssertOp,
            [holds],
            message=f"assertion failed: {message}" if message else "assertion failed",
        )


@builtin
def debug_barrier() -> None:
    """Makes this program's earlier accesses take effect before its later ones."""
    emit_effect(dialects.BarrierOp, [])
