"""Everything outside its own text that a kernel reads: helpers, globals, closures and module attributes.

The front end accepts only values that `is_capturable`, and all of those are in the digest, so a
changed value can never run stale code.
"""

from __future__ import annotations

import ast
import enum
import hashlib
import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tegula.frontend.signature import Constant, Group, Runtime
from tegula.language.constants import constexpr
from tegula.language.dtypes import dtype
from tegula.language.source import SourceFunction
from tegula.language.tracing import is_builtin

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, dtype)
_MISSING = object()


def is_capturable(value: Any) -> bool:
    """Whether a kernel may read this from a global. A list or an array could change unseen."""
    if isinstance(value, tuple):
        return all(map(is_capturable, value))
    code = (constexpr, enum.Enum, SourceFunction, types.ModuleType, type)
    return isinstance(value, _PLAIN + code) or inspect.isroutine(value) or is_builtin(value)


def local_names(function: SourceFunction) -> frozenset[str]:
    return frozenset(function.arg_names) | assigned_names(function.tree.body)


def assigned_names(statements: list[ast.stmt]) -> frozenset[str]:
    """Names that the statements may rebind, which `x[0] = ...` and `x.a = ...` do too."""
    names = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, (ast.Subscript, ast.Attribute)):
                node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return frozenset(names)


def _is_versioned(value: Any) -> bool:
    """Whether the compiler's or Python's version already stands for what is inside `value`."""
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return (
        str(module).partition(".")[0] in ("builtins", "math", "enum")
        or module == "tegula"
        or (str(module).startswith("tegula.language"))
    )


def _resolve(function: SourceFunction, name: str) -> Any:
    try:
        return function.resolve(name)
    except KeyError:
        return _MISSING


class Dependencies:
    """A digest of some values and all that they reach, and a quick test that it still holds."""

    def __init__(self, *roots: Any) -> None:
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[int, int] = {}
        self.digest = hashlib.sha256(repr(self._describe(roots)).encode()).hexdigest()

    def changed(self) -> bool:
        return any(read() is not value for read, value in self._watched)

    def _watch(self, read: Callable[[], Any]) -> Any:
        self._watched.append((read, value := read()))
        return value

    def _describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name, self._describe(value.value)
        if isinstance(value, (*_PLAIN, Runtime)):
            return type(value).__name__, repr(value)
        if isinstance(value, (constexpr, Constant)):
            return self._describe(value.value)
        if isinstance(value, Group):
            return self._describe(value.kind), self._describe(value.items)
        if isinstance(value, (tuple, list)):
            return getattr(value, "_fields", None), [self._describe(item) for item in value]
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        if id(value) in self._seen:
            return "seen", self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, SourceFunction):
            return self._describe_function(value)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        if name and (_is_versioned(value) or inspect.isroutine(value)):
            return getattr(value, "__module__", None), name
        return name or type(value).__qualname__, self._describe_members(value)

    def _describe_members(self, owner: Any) -> Any:
        """A module, class or object that is used whole: any attribute that a kernel could read."""
        members = []
        for name in dir(owner):
            if name.startswith("__"):
                continue
            value = self._watch(partial(inspect.getattr_static, owner, name, _MISSING))
            if isinstance(value, (staticmethod, classmethod)):
                value = value.__func__
            elif hasattr(type(value), "__get__") and not isinstance(owner, (type, types.ModuleType)):
                value = getattr(owner, name, _MISSING)
            if is_capturable(value) and not isinstance(value, types.ModuleType):
                members.append((name, self._describe(value)))
        return members

    def _describe_function(self, function: SourceFunction) -> Any:
        defaults = [p.default for p in function.signature.parameters.values() if p.default is not p.empty]
        own = local_names(function)
        reached = []
        for path in sorted(_dotted_paths(function.tree.body)):
            if path[0] in own:
                continue
            value = self._watch(partial(_resolve, function, path[0]))
            for attribute in path[1:]:
                if not isinstance(value, (types.ModuleType, type)) or _is_versioned(value):
                    break
                value = self._watch(partial(getattr, value, attribute, _MISSING))
            reached.append((path, self._describe(value) if is_capturable(value) else None))
        # Compiled code names its file and lines in reports, so those are part of it.
        return function.filename, function.first_line, function.lines, self._describe(defaults), reached


def _dotted_paths(statements: list[ast.stmt]) -> set[tuple[str, ...]]:
    """Each longest `a.b.c` that is read."""
    paths = set()
    pending: list[ast.AST] = list(statements)
    while pending:
        node = pending.pop()
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            paths.add((node.id, *attributes))
        else:
            pending.extend(ast.iter_child_nodes(node))
    return paths
