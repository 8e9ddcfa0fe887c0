"""Python's `print` and `breakpoint()` in kernels."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.frontend.frames import Frame
from tegula.language.debugging import device_print, emit_print
from tegula.language.tiles import constant_text, tensor
from tegula.language.tracing import tracer


def show(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False, hex: bool = False) -> None:
    """The interpreter prints whole tiles, as NumPy does. Compiled code prints as `device_print`."""
    if tracer().target != "interpret" or hex:
        first = next((at for at, value in enumerate(values) if isinstance(value, tensor)), len(values))
        words = [
            value
            for at, value in enumerate(values)
            if at < first or not isinstance(value, (tensor, int, float))
        ]
        numbers = [value for value in values[first:] if isinstance(value, (tensor, int, float))]
        device_print(" ".join(map(str, words)), *numbers, hex=hex)
        return
    text = ""
    for position, value in enumerate(values):
        text += constant_text(sep, "sep") if position else ""
        if isinstance(value, tensor):
            emit_print(constant_text(text, "text"), [value], style="array")
        text = "" if isinstance(value, tensor) else text + str(value)
    emit_print(constant_text(text + constant_text(end, "end"), "text"), [], style="array")


def pause(frame: Frame) -> None:
    if tracer().target != "interpret":
        raise CompilationError("breakpoint() works in the interpreter: set TEGULA_TARGET=interpret")
    for name, value in frame.variables.items():
        if name.startswith("$"):
            continue
        if isinstance(value, tensor):
            emit_print(name, [value], style="variable")
        elif isinstance(value, (int, float, str, type(None))):
            emit_print(f"{name}={value!a}", [], style="variable")
    emit_print(frame.function.__name__, [], style="breakpoint")
