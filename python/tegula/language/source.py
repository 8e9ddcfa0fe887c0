"""A function's source, captured when it is decorated. `tegula.runtime` adds launching."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Callable
from typing import Any, TypeVar

from tegula.errors import CompilationError, SourceSpan
from tegula.language import tracing
from tegula.language.constants import unwrap
from tegula.language.extensions import among_wrapped
from tegula.language.source_files import definition_lines
from tegula.language.tiles import static_value

_Function = TypeVar("_Function", bound=Callable[..., Any])


class SourceFunction:
    """A function that is compiled from its source. Calling it in a kernel inlines it."""

    __name__: str
    __iter__ = None  # Or Python would iterate for ever over `kernel[0]`, `kernel[1]` and so on.

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = inspect.unwrap(fn)
        if not inspect.isfunction(self.fn) or self.fn.__name__ == "<lambda>":
            raise CompilationError(f"@jit takes a function defined with `def`, not {fn!r}")
        functools.update_wrapper(self, self.fn)
        self.signature = inspect.signature(self.fn)
        self.arg_names = list(self.signature.parameters)
        self.filename = self.fn.__code__.co_filename
        self.lines, self.first_line = definition_lines(self.fn)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition, with the line and column numbers that it has in its file."""
        text = "".join(self.lines)
        # Dedenting would move columns and change multi-line strings, so nest it in a block instead.
        nested = text[:1].isspace()
        above = self.first_line - 1 - nested
        module = ast.parse("\n" * above + "if 1:\n" * nested + text)
        if above < 0:
            ast.increment_lineno(module, above)
        definition = module.body[0].body[0] if nested else module.body[0]  # type: ignore[attr-defined]
        if not isinstance(definition, ast.FunctionDef):
            raise CompilationError(f"{self.__name__} must be a plain `def`")
        return definition

    def resolve(self, name: str) -> Any:
        """The present value of a closure variable, global or Python builtin. Raises KeyError."""
        code = self.fn.__code__
        if name in code.co_freevars:
            try:
                return self.fn.__closure__[code.co_freevars.index(name)].cell_contents
            except ValueError:
                raise KeyError(name) from None
        if name in self.fn.__globals__:
            return self.fn.__globals__[name]
        return self.fn.__builtins__[name]

    def span(self, node: Any) -> SourceSpan:
        text = self.lines[node.lineno - self.first_line].rstrip()
        encoded = text.encode()  # The AST counts UTF-8 bytes.
        end = node.end_col_offset if node.end_lineno == node.lineno else len(encoded)
        columns = (len(encoded[:offset].decode(errors="ignore")) for offset in (node.col_offset, end))
        return SourceSpan(self.__name__, self.filename, node.lineno, text, *columns)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing.active.get(None) is None:
            raise CompilationError(f"{self.__name__} is a kernel: launch it as {self.__name__}[grid](...)")
        return tracing.tracer().call(self, args, kwargs)


class ConstexprFunction(SourceFunction):
    """A Python function that kernels call while they compile. Its source is kept for the cache's key."""

    runs_as_python = True

    @property
    def src(self) -> str:
        return textwrap.dedent("".join(self.lines[self.tree.lineno - self.first_line :]))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        known = {name: _compile_time(value) for name, value in kwargs.items() if name != "_semantic"}
        return among_wrapped(self.__wrapped__, *map(_compile_time, args), **known)  # type: ignore[attr-defined]


def _compile_time(value: Any) -> Any:
    value = unwrap(value)
    if type(value) is tuple:
        return tuple(map(_compile_time, value))
    return static_value(value)


def constexpr_function(fn: _Function) -> _Function:
    """Lets kernels call any Python function on compile-time values. It still works on the host."""
    made = ConstexprFunction(fn)
    made.__wrapped__ = fn  # type: ignore[attr-defined]
    return made  # type: ignore[return-value]


def must_use_result(x: Any, s: str | bool = True) -> Any:
    """Makes it an error to call a function in a kernel and drop its result. It can take a message."""
    if isinstance(x, str):
        return lambda function: must_use_result(function, x)
    x.must_use_result = s
    return x


def is_constexpr_annotation(annotation: Any) -> bool:
    """Whether an annotation, which may be an object or its source text, is `tl.constexpr`."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return text.strip("'\"").rpartition(".")[2] == "constexpr"
