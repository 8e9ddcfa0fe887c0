"""A function's source, captured when it is decorated. `tegula.runtime` adds launching."""

from __future__ import annotations

import ast
import functools
import inspect
import tokenize
from collections.abc import Callable
from typing import Any

from tegula.errors import CompilationError, SourceSpan
from tegula.language import tracing


class SourceFunction:
    """A function that is compiled from its source. Calling it in a kernel inlines it."""

    __name__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = inspect.unwrap(fn)
        if not inspect.isfunction(self.fn) or self.fn.__name__ == "<lambda>":
            raise CompilationError(f"@jit takes a function defined with `def`, not {fn!r}")
        functools.update_wrapper(self, self.fn)
        self.signature = inspect.signature(self.fn)
        self.arg_names = list(self.signature.parameters)
        self.filename = self.fn.__code__.co_filename
        try:
            self.lines, self.first_line = inspect.getsourcelines(self.fn)
        except (OSError, SyntaxError, tokenize.TokenError) as error:
            raise CompilationError(
                f"the source of {self.fn.__name__} cannot be read ({error}). "
                "A kernel must be defined in a file or a notebook cell."
            ) from None

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition, with the line and column numbers that it has in its file."""
        text = "".join(self.lines)
        # Dedenting would move columns and change multi-line strings, so nest it in a block instead.
        nested = text[:1].isspace()
        module = ast.parse("if 1:\n" + text if nested else text)
        ast.increment_lineno(module, self.first_line - 1 - nested)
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


def is_constexpr_annotation(annotation: Any) -> bool:
    """Whether an annotation, which may be an object or its source text, is `tl.constexpr`."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return text.strip("'\"").rpartition(".")[2] == "constexpr"
