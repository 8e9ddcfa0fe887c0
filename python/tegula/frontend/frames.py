"""One call of a jit function while it is being compiled."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tegula.errors import CompilationError
from tegula.frontend.dependencies import is_capturable, local_names, shadowed_constants
from tegula.frontend.limits import Budget
from tegula.ir import Builder, mlir
from tegula.language.constants import constexpr, rebuild_sequence
from tegula.language.source import SourceFunction
from tegula.language.tiles import Undefined, describe

# `break`, `continue` and `return` become these variables, so the IR holds only structured control flow.
SKIP = "$skip"  # The rest of this iteration, or of the function, does not run.
STOP = "$stop"  # The loop runs no further iteration.
RETURNED = "$returned"
RESULT = "$result"
NO_JUMP = {SKIP: False, STOP: False, RETURNED: False}

# Triton lets a kernel call these until it assigns to the name, as in `max = max(a, b)`.
_OFTEN_SHADOWED = {each.__name__: each for each in (min, max, len, range, float, int, list)}


def plain(value: Any) -> Any:
    """A compile-time value as kernels see it: no wrappers, and Python's own numbers."""
    value = value.value if isinstance(value, constexpr) else value
    if isinstance(value, (tuple, list)):
        return rebuild_sequence(value, [plain(item) for item in value])
    return value.item() if isinstance(value, np.generic) else value


def capture(name: str, value: Any) -> Any:
    if not is_capturable(value):
        raise CompilationError(
            f"a kernel cannot read `{name}`, {describe(value)}: globals must be numbers, strings, tuples, "
            "dtypes or jit functions. Pass it as an argument."
        )
    return plain(value)


class Frame:
    def __init__(
        self, function: SourceFunction, arguments: dict[str, Any], builder: Builder, budget: Budget
    ) -> None:
        self.function = function
        self.builder = builder
        self.budget = budget
        self.variables: dict[str, Any] = arguments | NO_JUMP
        self.loop_depth = 0
        self.declared_constants: set[str] = set()
        """After `N: tl.constexpr` with no value, the next assignment to `N` keeps its constant."""
        self.under_construction = (
            function.arg_names[0] if function.__name__ == "__init__" and function.arg_names else None
        )
        """In an aggregate's `__init__`, the name of the instance."""
        self._own_names = local_names(function)
        # As in Triton, `BLOCK = BLOCK * 2` starts from a global constexpr.
        if any(isinstance(function.fn.__globals__.get(name), constexpr) for name in self._own_names):
            self.variables |= {name: plain(value) for name, value in shadowed_constants(function).items()}
        called = builder.location.is_a_file() or builder.location.is_a_callsite()
        self._callers = [builder.location] if called else None

    def read(self, name: str) -> Any:
        if name in self._own_names:
            if (
                name not in self.variables
                and name in _OFTEN_SHADOWED
                and name not in self.function.fn.__globals__
            ):
                return _OFTEN_SHADOWED[name]
            value = self.variables.get(name, Undefined("it has not been assigned yet"))
            if isinstance(value, Undefined):
                raise CompilationError(f"`{name}` cannot be used here: {value.reason}")
            return value
        try:
            return capture(name, self.function.resolve(name))
        except KeyError:
            raise CompilationError(f"`{name}` is not defined") from None

    def is_bare_global(self, name: str) -> bool:
        return name not in self._own_names and not isinstance(self.function.resolve(name), constexpr)

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Gives new operations the place of `node`, and errors too unless a part of it was to blame."""
        outer = self.builder.location
        here = mlir.Location.file(self.function.filename, node.lineno, node.col_offset + 1)
        self.builder.location = mlir.Location.callsite(here, self._callers) if self._callers else here
        try:
            yield
        except CompilationError as error:
            self.blame(node, error)
            raise
        finally:
            self.builder.location = outer

    def blame(self, node: ast.expr | ast.stmt, error: CompilationError) -> None:
        if error.__dict__.get("_blamed_frame") != id(self):
            error.__dict__["_blamed_frame"] = id(self)
            error.spans = (self.function.span(node), *error.spans)
