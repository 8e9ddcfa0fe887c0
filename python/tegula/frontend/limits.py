"""How much a kernel may ask of the compiler. Each limit is far above real use, and refused quickly."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from tegula.errors import CompilationError

MAX_CALL_DEPTH = 48
MAX_UNROLLED_ITERATIONS = 1 << 14
MAX_OPERATIONS = 100_000
MAX_CONSTANT_SIZE = 1 << 16

_SIZED_BY_ARGUMENT = {
    "ljust",
    "rjust",
    "center",
    "zfill",
    "expandtabs",
    "to_bytes",
    "factorial",
    "comb",
    "perm",
    "round",
}


class Budget:
    """Shared by a whole kernel, so that nested loops and recursion cannot multiply past it."""

    def __init__(self) -> None:
        self._iterations = self._operations = 0

    def unroll(self, iterations: int) -> None:
        self._iterations += iterations
        if self._iterations > MAX_UNROLLED_ITERATIONS:
            raise CompilationError(
                f"this unrolls to more than {MAX_UNROLLED_ITERATIONS} iterations and calls, which is the "
                "limit: use a run-time loop"
            )

    def count_operation(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise CompilationError(
                f"this kernel needs more than {MAX_OPERATIONS} operations, which is the limit: unroll less"
            )


def _require_small(size: int) -> None:
    if size > MAX_CONSTANT_SIZE:
        raise CompilationError(
            f"this constant would pass the limit of {MAX_CONSTANT_SIZE} bits, characters or items"
        )


def _size(value: Any) -> int:
    if isinstance(value, tuple):
        return 1 + sum(map(_size, value))
    return len(value) if isinstance(value, (str, bytes)) else 0


def checked_size(value: Any) -> Any:
    _require_small(_size(value))
    return value


def check_growth(function: Callable[..., Any], args: Sequence[Any]) -> None:
    """Refuses a call on constants that Python would work on for as long as memory lasts."""
    numbers = [arg for arg in args if isinstance(arg, int)]
    name = getattr(function, "__name__", "")
    if len(numbers) == len(args) == 2 and function in (operator.pow, operator.lshift, operator.mul):
        bits, right = numbers[0].bit_length(), numbers[1]
        sizes = {"pow": (bits - 1) * right, "lshift": bits and bits + right, "mul": bits + right.bit_length()}
        _require_small(sizes[name] if bits else 0)
    elif function is operator.mul:
        _require_small(max(map(_size, args)) * math.prod(numbers))
    elif name in _SIZED_BY_ARGUMENT:
        _require_small(max(map(abs, numbers[name == "round" :]), default=0))
    elif name in ("format", "mod"):
        formats = args[1:] if function is format else [getattr(function, "__self__", None), *args[:1]]
        for text in (each for each in formats if isinstance(each, str)):
            widths = re.findall(r"(?:^|[%:])[^\s\d]{0,4}(?:\d*\.)?(\d{5,18})", text)
            _require_small(max(map(int, widths), default=0))
