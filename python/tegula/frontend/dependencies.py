"""Everything outside its own text that a kernel reads: helpers, globals, closures and module attributes.

The front end accepts only values that `is_capturable`, and all of those are in the digest, so a
changed value can never run stale code.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tegula.frontend.signature import Constant, Group, Runtime
from tegula.language.constants import constexpr
from tegula.language.dtypes import dtype
from tegula.language.source import SourceFunction, is_constexpr_annotation
from tegula.language.tracing import is_builtin

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, dtype)
_C_ROUTINES = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)
_CLASS_CODE = (property, functools.cached_property, types.MethodType)
MISSING = object()


def is_capturable(value: Any) -> bool:
    """Whether a kernel may read this from a global. A list or an array could change unseen."""
    if isinstance(value, tuple):
        return all(map(is_capturable, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return all(is_capturable(getattr(value, field.name)) for field in dataclasses.fields(value))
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


class Watch(NamedTuple):
    """A condition that must hold for compiled code to be current. `lib/Runtime/Dispatch` tests it too.

    With a name, an item of a dict or an attribute of anything else is still `value`. With none, a
    closure cell still holds `value`, a list is empty, or a function returns True.
    """

    holder: Any
    name: str | None = None
    value: Any = MISSING

    def read(self) -> Any:
        if self.name is None:
            try:
                return self.holder.cell_contents
            except ValueError:
                return MISSING
        if type(self.holder) is dict:
            return self.holder.get(self.name, MISSING)
        return getattr(self.holder, self.name, MISSING)

    def holds(self) -> bool:
        if self.name is not None or isinstance(self.holder, types.CellType):
            return self.read() is self.value
        return not self.holder if isinstance(self.holder, list) else self.holder()


def _module_name(value: Any) -> str:
    return str(value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None))


def _is_versioned(value: Any) -> bool:
    """Whether the compiler's or Python's version already stands for what is inside `value`."""
    module = _module_name(value)
    return module in ("builtins", "math", "enum") or f"{module}.".startswith("tegula.language.")


def _is_installed(code: Any) -> bool:
    """Whether a function or class is a library's. Packages of kernels count as the user's own code."""
    module = sys.modules.get(_module_name(code))
    root = _module_name(code).partition(".")[0]
    if root in sys.stdlib_module_names:
        return getattr(module, "__name__", "__main__") != "__main__" and _is_in_python(module)
    return root in ("tegula", "numpy", "torch", "jax", "ml_dtypes")


def _is_in_python(module: Any) -> bool:
    """A user's file may have the name of a standard module."""
    return (getattr(module, "__file__", None) or sys.base_prefix).startswith(sys.base_prefix)


class Dependencies:
    """A digest of some values and all that they reach, and a quick test that it still holds."""

    def __init__(self, *roots: Any) -> None:
        import hashlib  # It loads OpenSSL, which `import tegula` should not wait for.

        self._watches: dict[tuple[int, str | None], Watch] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._places: list[Any] = []
        self._words: set[str] = set()
        self._submodules: list[tuple[str, types.ModuleType]] = []
        described = [self._describe(roots)]
        # Every module holds others. Only those that some reached function mentions can be read.
        while named := next((pair for pair in self._submodules if pair[0] in self._words), None):
            self._submodules.remove(named)
            described.append((named[0], self._describe(named[1])))
        self.watches = tuple(self._watches.values())
        self.portable_digest = hashlib.sha256(repr(described).encode()).hexdigest()
        """The same wherever the sources lie."""
        self.digest = hashlib.sha256(repr((self.portable_digest, self._places)).encode()).hexdigest()
        """Covers files and line numbers too, which compiled code names in its reports."""

    def changed(self) -> bool:
        return not all(watch.holds() for watch in self.watches)

    def _watch(self, holder: Any, name: str | None) -> Any:
        if isinstance(holder, types.ModuleType) and type(holder) is types.ModuleType and name in vars(holder):
            holder = vars(holder)
        watch = Watch(holder, name)
        value = watch.read()
        if watch.read() is value:
            self._watches[id(holder), name] = watch._replace(value=value)
        else:  # A property or a bound method, made afresh at each read.
            self._watches[id(holder), name] = Watch(lambda: _is_equal(watch.read(), value))
        return value

    def _watch_name(self, function: types.FunctionType, name: str) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return self._watch(cells[name], None)
        value = self._watch(function.__globals__, name)
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def _describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name, self._describe(value.value)
        if isinstance(value, (*_PLAIN, Runtime)):
            return type(value).__name__, repr(value)
        if isinstance(value, constexpr):
            return self._describe(self._watch(value, "value"))
        if isinstance(value, Constant):
            return self._describe(value.value)
        if isinstance(value, Group):
            return self._describe(value.kind), self._describe(value.items)
        if isinstance(value, tuple):
            kind = self._describe(type(value)) if type(value) is not tuple else None
            return kind, [self._describe(item) for item in value]
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, (list, dict, set, frozenset, np.ndarray)):
            return self._describe_container(value)
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__))
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        if name and (_is_versioned(value) or value is sys.modules["tegula"]):
            return _module_name(value), name, self._describe(getattr(value, "__self__", None))
        if isinstance(value, SourceFunction):
            return self._describe_function(value)
        if isinstance(value, types.FunctionType):
            return self._describe_python(value)
        if isinstance(value, _C_ROUTINES):
            return _module_name(value), name
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords))
        if isinstance(value, (type, types.ModuleType)):
            return name, self._describe_members(value)
        if hasattr(value, "__wrapped__"):
            return name, self._describe(value.__wrapped__)
        if _is_installed(type(value)) and not isinstance(value, types.SimpleNamespace):
            # A library's object, such as a logger or a PyTorch dtype, can lead to the whole heap.
            return type(value).__qualname__, re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        return self._describe(type(value)), self._describe_members(value)

    def _describe_container(self, container: Any) -> Any:
        def contents() -> list[Any]:
            if isinstance(container, np.ndarray):
                return [str(container.dtype), container.shape, container.tobytes()]
            if isinstance(container, dict):
                return [part for item in container.items() for part in item]
            return list(container) if isinstance(container, list) else sorted(container, key=repr)

        items = contents()
        self._watches[id(container), None] = Watch(lambda: _is_equal(contents(), items))
        return type(container).__name__, [self._describe(item) for item in items]

    def _describe_members(self, owner: Any) -> Any:
        """A module, class or object that is used whole: any attribute that a kernel could read."""
        members = []
        is_class, is_module = isinstance(owner, type), isinstance(owner, types.ModuleType)
        for name in sorted(vars(owner)) if is_module else dir(owner):
            # An object's class stands for its methods and properties, which may make objects without end.
            if not is_class and not is_module and isinstance(getattr(type(owner), name, None), _CLASS_CODE):
                continue
            value = getattr(owner, name, None)
            is_code = isinstance(value, (SourceFunction, types.FunctionType))
            if name.startswith("__") and not (is_class and (is_code or name == "__aggregate_fields__")):
                continue
            if isinstance(value, (property, functools.cached_property)):
                members.append(
                    (name, self._describe(value.fget if isinstance(value, property) else value.func))
                )
            elif isinstance(value, types.ModuleType):
                self._submodules.append((name, self._watch(owner, name)))
            elif isinstance(value, _C_ROUTINES):
                members.append((name, value.__qualname__))
            elif is_capturable(value) or not is_module:
                members.append((name, self._describe(self._watch(owner, name))))
        return members

    def _describe_function(self, function: SourceFunction) -> Any:
        parameters = function.signature.parameters.values()
        declared = [
            (is_constexpr_annotation(p.annotation), p.default is not p.empty and p.default)
            for p in parameters
        ]
        lines = self._watch(vars(function), "lines")
        # What runs as Python at compile time can read any value, where a kernel is refused it.
        runs_as_python = getattr(function, "runs_as_python", False)
        own = local_names(function) - shadowed_constants(function).keys()
        for node in ast.walk(function.tree):
            word = getattr(node, "attr", None) or (isinstance(node, ast.Constant) and node.value)
            self._words.add(word if isinstance(word, str) else "")
        reached = []
        for path in sorted(_dotted_paths(function.tree.body)):
            if path[0] in own and not runs_as_python:
                continue
            value = self._watch_name(function.fn, path[0])
            for attribute in path[1:]:
                if not isinstance(value, (types.ModuleType, type)) or _is_versioned(value):
                    break
                value = self._watch(value, attribute)
            readable = value is not MISSING and (runs_as_python or is_capturable(value))
            reached.append((path, self._describe(value) if readable else None))
        self._places.append((function.filename, function.tree.lineno))
        text = lines[function.tree.lineno - function.first_line :]
        return text, self._describe(tuple(declared)), reached

    def _describe_python(self, function: types.FunctionType) -> Any:
        """An ordinary function, which a constexpr function may call."""
        codes = list(_nested_code(function.__code__))
        constants = [each for code in codes for each in code.co_consts if not inspect.iscode(each)]
        text = [(code.co_code, code.co_names) for code in codes], self._describe(tuple(constants))
        if _is_installed(function):
            return _module_name(function), function.__qualname__, text
        words = sorted({word for code in codes for word in code.co_names} | {*function.__code__.co_freevars})
        reached = []
        pending = [(word, self._watch_name(function, word)) for word in words]
        modules = set()
        for word, value in pending:
            if not isinstance(value, types.ModuleType):
                reached.append((word, None if value is MISSING else self._describe(value)))
            elif value not in modules and not _is_versioned(value):
                modules.add(value)
                pending += [(each, self._watch(value, each)) for each in words if each in vars(value)]
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return text, self._describe(defaults), reached


def _is_equal(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if isinstance(now, (list, tuple)):
        return len(now) == len(before) and all(map(_is_equal, now, before))
    return repr(now) == repr(before) if isinstance(now, _PLAIN) else (now == before) is True


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _nested_code(constant)


def shadowed_constants(function: SourceFunction) -> dict[str, constexpr]:
    """The `constexpr` globals that `function` also assigns. It may read them first, as in `N = N * 2`."""
    scope, assigned = getattr(function.fn, "__globals__", {}), local_names(function) - set(function.arg_names)
    return {name: scope[name] for name in sorted(assigned) if isinstance(scope.get(name), constexpr)}


def global_names(function: SourceFunction) -> set[str]:
    """The names that `function` reads from outside itself."""
    mentioned = {path[0] for path in _dotted_paths(function.tree.body)}
    return (mentioned - local_names(function)) | shadowed_constants(function).keys()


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
