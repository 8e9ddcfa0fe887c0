"""How much a kernel may ask of the compiler. Each limit is far above real use, and refused quickly."""

from __future__ import annotations

import contextlib
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tegula.errors import CompilationError
from tegula.language.tiles import check_constant_size

MAX_CALL_DEPTH = 48
MAX_UNROLLED_ITERATIONS = 1 << 14
MAX_OPERATIONS = 100_000
MAX_WIDENING_DEPTH = 6
_FORECAST_FROM = MAX_OPERATIONS // 10
_PYTHON_FRAMES = 5000
"""A jit call inside a few branches and loops takes about 50, so Python's default of 1,000 is too few."""
_recursion_lock = threading.Lock()
_outer_recursion_limits: list[int] = []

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


@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    """Raises Python's recursion limit, which all threads share, until the last compile ends."""
    with _recursion_lock:
        _outer_recursion_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
    try:
        yield
    finally:
        with _recursion_lock:
            outer = _outer_recursion_limits.pop()
            if sys.getrecursionlimit() == _PYTHON_FRAMES:
                sys.setrecursionlimit(outer)


class Budget:
    """Shared by a whole kernel, so that nested loops and recursion cannot multiply past it."""

    def __init__(self) -> None:
        self._iterations = self._operations = self._repeating = 0
        self.decisions = 0
        """How many branches were chosen at compile time. Iterations that choose may differ in cost."""
        self.loop_types: dict[Any, Any] = {}
        """For each loop, the types that it ended up carrying, which saves building it twice the next time."""

    @contextlib.contextmanager
    def attempt(self, is_repeat: bool) -> Iterator[Callable[[], None]]:
        """Around one try at a loop. What it gives takes back the cost of a try that is thrown away."""
        before = self._iterations, self._operations

        def refund() -> None:
            self._iterations, self._operations = before

        self._repeating += is_repeat
        if self._repeating > MAX_WIDENING_DEPTH:
            raise CompilationError(
                f"more than {MAX_WIDENING_DEPTH} nested loops each widen a variable that inner ones read, "
                "which is the limit: start the variables with their final types and shapes"
            )
        yield refund
        self._repeating -= is_repeat

    def unroll(self, iterations: int) -> None:
        self._iterations += iterations
        if self._iterations > MAX_UNROLLED_ITERATIONS:
            raise CompilationError(
                f"this unrolls to more than {MAX_UNROLLED_ITERATIONS} iterations and calls, which is the "
                "limit: use a run-time loop"
            )

    @property
    def operations(self) -> int:
        return self._operations

    def count_operation(self, count: int = 1) -> None:
        self._operations += count
        if self._operations > MAX_OPERATIONS:
            _refuse_operations()

    def forecasting(self, items: Sequence[Any]) -> Iterator[Any]:
        """The items of an unrolled loop. If its iterations are all alike, it is refused without the wait."""
        last_cost, decisions = None, self.decisions
        for done, item in enumerate(items, 1):
            before = self._operations
            yield item
            cost = self._operations - before
            is_steady = (
                cost == last_cost and decisions == self.decisions and self._operations > _FORECAST_FROM
            )
            if is_steady and self._operations + cost * (len(items) - done) > MAX_OPERATIONS:
                _refuse_operations()
            last_cost = cost


def _refuse_operations() -> None:
    raise CompilationError(
        f"this kernel needs more than {MAX_OPERATIONS} operations, which is the limit: unroll less"
    )


def _size(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(1 if isinstance(item, int) else _size(item) or 1 for item in value)
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, (str, bytes)) else 0


def checked_size(value: Any) -> Any:
    check_constant_size(_size(value))
    return value


def check_growth(function: Callable[..., Any], args: Sequence[Any]) -> None:
    """Refuses a call on constants that Python would work on for as long as memory lasts."""
    numbers = [arg for arg in args if isinstance(arg, int)]
    name = getattr(function, "__name__", "")
    if len(numbers) == len(args) == 2 and function in (operator.pow, operator.lshift, operator.mul):
        bits, right = numbers[0].bit_length(), numbers[1]
        sizes = {
            "pow": (bits - 1) * right,
            "lshift": bits and bits + right,
            "mul": bits + right.bit_length() - 1,
        }
        check_constant_size(sizes[name] if bits else 0)
    elif function is operator.mul:
        check_constant_size(sum(_size(arg) for arg in args if not isinstance(arg, int)) * math.prod(numbers))
    elif name in _SIZED_BY_ARGUMENT:
        check_constant_size(max(map(abs, numbers[name == "round" :]), default=0))
    elif name in ("format", "mod"):
        formats = args[1:] if function is format else [getattr(function, "__self__", None), *args[:1]]
        for text in (each for each in formats if isinstance(each, str)):
            widths = re.findall(r"(?:^|[%:])[^\s\d]{0,4}(?:\d*\.)?(\d{5,18})", text)
            check_constant_size(max(map(int, widths), default=0))
