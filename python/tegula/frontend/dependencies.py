"""Everything outside its own text that a kernel reads: helpers, globals, closures and module attributes.

The front end accepts only values that `is_capturable`, and all of those are in the digest. Python that runs
at compile time, such as a constexpr function, can read anything. The walk follows it through the user's own
code and values, and says where it may go further: the cache then keys on what the front end makes.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from tegula.frontend import purity
from tegula.frontend.names import names_of
from tegula.frontend.purity import is_python_or_framework, is_versioned, module_name
from tegula.frontend.signature import Constant, Group, Runtime
from tegula.language.constants import constexpr
from tegula.language.dtypes import dtype
from tegula.language.extensions import is_extension
from tegula.language.source import SourceFunction, is_constexpr_annotation
from tegula.language.tracing import is_builtin

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, dtype)
_C_ROUTINES = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)
_CLASS_CODE = (property, functools.cached_property, types.MethodType)
_CONTAINERS = (list, dict, set, frozenset, np.ndarray)
MISSING = object()

# The walk is bounded in these units: one for an item, and more for what takes longer to describe.
_BUDGET, _OBJECT_COST, _FUNCTION_COST, _ARRAY_BYTES_PER_UNIT = 200_000, 20, 200, 16
_MAX_DEPTH, _LONGEST_SHOWN = 40, 1000


def is_capturable(value: Any) -> bool:
    """Whether a kernel may read this from a global. A list or an array could change unseen."""
    if isinstance(value, tuple):
        return all(map(is_capturable, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return all(is_capturable(getattr(value, field.name)) for field in dataclasses.fields(value))
    code = (constexpr, enum.Enum, SourceFunction, types.ModuleType, type)
    return (
        isinstance(value, _PLAIN + code)
        or inspect.isroutine(value)
        or is_builtin(value)
        or is_extension(value)
    )


def local_names(function: SourceFunction) -> frozenset[str]:
    return frozenset(function.arg_names) | names_of(function.tree).assigned


class Watch(NamedTuple):
    """A condition that must hold for compiled code to be current. `lib/Runtime/Dispatch` tests it too.

    With a name, an item of a dict or an attribute of anything else is still `value`. With none, a
    closure cell still holds `value`, a list is empty, or a function returns True.
    """

    holder: Any
    name: Any = None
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


def raw_environment() -> dict[Any, Any]:
    """The dict of bytes behind `os.environ`, which is slow to read since it decodes each item in Python."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]  # Tests may put a dict there.


def _environment_watch() -> Watch:
    variables = raw_environment()
    return Watch(functools.partial(variables.__eq__, dict(variables)))


class Dependencies:
    """A digest of some values and all that they reach, and a quick test that it still holds."""

    def __init__(self, *roots: Any) -> None:
        import hashlib  # It loads OpenSSL, which `import tegula` should not wait for.

        self.is_complete = True
        """False if compile-time Python may read something that the digests do not cover."""
        self._watches: dict[tuple[int, str | None], Watch] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._places: list[Any] = []
        self._words: set[str] = set()
        self._functions: list[SourceFunction] = []
        self._submodules: list[tuple[str, types.ModuleType]] = []
        self._too_deep: collections.deque[Any] = collections.deque()
        self._details: collections.deque[Any] = collections.deque()
        self._budget, self._depth = _BUDGET, 0
        described = [self._describe(roots), *self._describe_postponed()]
        self.portable_digest = hashlib.sha256(repr(described).encode()).hexdigest()
        """The same wherever the sources lie. Tuning results and bundles store it."""
        details = self._describe_details()
        self.digest = hashlib.sha256(repr((self.portable_digest, self._places, details)).encode()).hexdigest()
        """Also covers files and line numbers, which compiled code names in its reports, and rarer inputs."""
        self.watches = (*self._watches.values(), *([] if self.is_complete else [_environment_watch()]))

    def changed(self) -> bool:
        return not all(watch.holds() for watch in self.watches)

    def _describe_postponed(self) -> list[Any]:
        described = []
        while True:
            if self._too_deep:
                described.append(self._describe(self._too_deep.popleft()))
            # Every module holds others. Only those that some reached function mentions can be read.
            elif named := next((pair for pair in self._submodules if pair[0] in self._words), None):
                self._submodules.remove(named)
                described.append((named[0], self._describe(named[1])))
            else:
                return described

    def _describe_details(self) -> list[Any]:
        """What decorates, inherits or is bound to the values so far, and attributes of jit functions."""
        described, given = [], set()
        while True:
            while self._details:
                described += [self._describe(self._details.popleft()), *self._describe_postponed()]
            for function in self._functions:
                for name in sorted(vars(function).keys() & self._words - {"hash", "fn"}):
                    if (id(function), name) not in given and is_capturable(vars(function)[name]):
                        given.add((id(function), name))
                        self._details.append((name, self._watch(vars(function), name)))
            if not self._details:
                return described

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

    def _is_library(self, code: Any) -> bool:
        """Packages of kernels count as the user's own code."""
        if is_python_or_framework(code):
            return True
        package = purity.package_of(code)
        return purity.is_installed(code) and all(purity.package_of(f) != package for f in self._functions)

    def _spend(self, cost: int) -> bool:
        if is_affordable := cost <= self._budget:
            self._budget -= cost
        self.is_complete &= is_affordable
        return is_affordable

    def _describe(self, value: Any) -> Any:
        if self._depth >= _MAX_DEPTH:
            self._too_deep.append(value)
            return "postponed"
        self._depth += 1
        try:
            return self._describe_value(value)
        except Exception:  # A descriptor, `__dir__` or `__repr__` may raise anything.
            self.is_complete = False
            return "unreadable"
        finally:
            self._depth -= 1

    def _describe_if_used(self, value: Any, is_used: bool) -> Any:
        """A local variable or an attribute may only share its name with a builtin."""
        is_complete, described = self.is_complete, self._describe(value)
        if not is_used and isinstance(value, _C_ROUTINES):
            self.is_complete = is_complete
        return described

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, (enum.Enum, *_PLAIN, *_CONTAINERS)) and not is_versioned(type(value)):
            self._details.append(type(value))
            if hasattr(value, "__dict__"):
                self._details.append(tuple(item for item in vars(value).items() if item[0][0] != "_"))
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name, self._describe(value.value)
        if isinstance(value, (*_PLAIN, Runtime)):
            return type(value).__name__, repr(value)
        if isinstance(value, constexpr):
            return self._describe(self._watch(value, "value")) if self._spend(1) else "too large"
        if isinstance(value, Constant):
            return self._describe(value.value)
        if isinstance(value, Group):
            return self._describe(value.kind), self._describe(value.items)
        if isinstance(value, tuple):
            if not self._spend(len(value)):
                return "too large"
            kind = self._describe(type(value)) if type(value) is not tuple else None
            return kind, [self._describe(item) for item in value]
        self.is_complete &= not purity.is_impure_routine(value)
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, SourceFunction):
            return self._describe_function(value)
        if value is sys.modules or value is os.environ or not self._spend(_OBJECT_COST):
            self.is_complete = False
            return type(value).__name__
        return (
            self._describe_container(value)
            if isinstance(value, _CONTAINERS)
            else self._describe_object(value)
        )

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__))
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        if name and (is_versioned(value) or value is sys.modules["tegula"]):
            self.is_complete &= value is not sys.modules["tegula"]
            return module_name(value), name, self._describe(getattr(value, "__self__", None))
        if isinstance(value, types.FunctionType):
            return self._describe_python(value)
        if isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
            self._details += [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        if isinstance(value, type) and issubclass(value, BaseException):
            return name, self._describe_members(value)
        if isinstance(value, _C_ROUTINES) or (name and callable(value) and purity.is_pure(value)):
            return module_name(value), name
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords))
        if isinstance(value, (type, types.ModuleType)):
            # Of a module, only what a kernel can read is described, and Python can read the rest.
            self.is_complete &= isinstance(value, type) and not self._is_library(value)
            if self._is_library(value):
                return module_name(value), name
            if isinstance(value, type):
                self._details += _methods_of(value)
            return name, self._describe_members(value)
        if hasattr(value, "__wrapped__"):
            self.is_complete = False  # It may remember results, as `functools.cache` does.
            return name, self._describe(value.__wrapped__)
        if is_python_or_framework(type(value)) and not isinstance(value, types.SimpleNamespace):
            # A library's object, such as a logger or a tensor, can lead to the whole heap.
            self.is_complete &= purity.is_constant(value)
            is_long = isinstance(value, Sized) and not hasattr(value, "shape") and len(value) > _LONGEST_SHOWN
            self.is_complete &= not is_long
            return type(value).__qualname__, "" if is_long else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        return self._describe(type(value)), self._describe_members(value)

    def _describe_container(self, container: Any) -> Any:
        is_array = isinstance(container, np.ndarray)
        if not self._spend(container.nbytes // _ARRAY_BYTES_PER_UNIT if is_array else 2 * len(container)):
            return "too large"
        self.is_complete &= not (is_array and container.dtype.hasobject)
        if isinstance(container, collections.defaultdict):
            self._details.append(container.default_factory)

        def contents() -> list[Any]:
            if is_array:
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
        names = sorted(vars(owner)) if is_module else dir(owner)
        names = [name for name in names if name not in purity.LAZY_ANNOTATIONS]
        for name in names if self._spend(len(names)) else ():
            # An object's class stands for its methods and properties, which may make objects without end.
            if not is_class and not is_module and isinstance(getattr(type(owner), name, None), _CLASS_CODE):
                continue
            value = getattr(owner, name, None)
            is_code = isinstance(value, (SourceFunction, types.FunctionType))
            if name.startswith("__") and not (is_class and (is_code or name == "__aggregate_fields__")):
                continue
            if name == "__getattribute__" and is_versioned(value):
                continue  # Stored tuning results hold digests of aggregates, which never covered ours.
            if isinstance(value, (property, functools.cached_property)):
                # What a cached property holds may date from before a change.
                self.is_complete &= isinstance(value, property)
                members.append(
                    (name, self._describe(value.fget if isinstance(value, property) else value.func))
                )
            elif isinstance(value, types.ModuleType):
                self.is_complete &= is_versioned(value)
                self._submodules.append((name, self._watch(owner, name)))
            elif isinstance(value, _C_ROUTINES):
                members.append((name, value.__qualname__))
                self._details.append(value)
            elif is_capturable(value) or not is_module:
                members.append((name, self._describe(self._watch(owner, name))))
        return members

    def _describe_function(self, function: SourceFunction) -> Any:
        self._functions.append(function)
        parameters = function.signature.parameters.values()
        declared = [
            (is_constexpr_annotation(p.annotation), p.default is not p.empty and p.default)
            for p in parameters
        ]
        lines = self._watch(vars(function), "lines")
        # What runs as Python at compile time can read any value, where a kernel is refused it.
        runs_as_python = getattr(function, "runs_as_python", False)
        if runs_as_python:
            self._details.append(function.__wrapped__)  # type: ignore[attr-defined]
        own = local_names(function) - shadowed_constants(function).keys()
        self._words |= names_of(function.tree).words
        reached = []
        for path in sorted(names_of(function.tree).paths):
            if path[0] in own and not runs_as_python:
                continue
            value = self._watch_name(function.fn, path[0])
            for attribute in path[1:]:
                if not isinstance(value, (types.ModuleType, type)) or is_versioned(value):
                    break
                value = self._watch(value, attribute)
            readable = value is not MISSING and (runs_as_python or is_capturable(value))
            reached.append((path, self._describe_if_used(value, path[0] not in own) if readable else None))
        if "derivative" in vars(function):
            self._details.append(self._watch(vars(function), "derivative"))
        self._places.append((function.filename, function.tree.lineno))
        text = lines[function.tree.lineno - function.first_line :]
        return text, self._describe(tuple(declared)), reached

    def _describe_python(self, function: types.FunctionType) -> Any:
        """An ordinary function, which a constexpr function may call."""
        codes = list(purity.nested_code(function.__code__))
        constants = [each for code in codes for each in code.co_consts if not inspect.iscode(each)]
        text = [(code.co_code, code.co_names) for code in codes], self._describe(tuple(constants))
        if self._is_library(function) or not self._spend(_FUNCTION_COST):
            self.is_complete &= purity.is_pure(function)
            self._details += [] if function.__closure__ is None else [_closure_of(function)]
            return module_name(function), function.__qualname__, text
        paths = self._follow_reads(function)
        words = sorted({word for code in codes for word in code.co_names} | {*function.__code__.co_freevars})
        words = [word for word in words if not purity.is_from_pytest(word)]
        reached = []
        pending = [(word, self._watch_name(function, word)) for word in words]
        modules = set()
        for word, value in pending:
            if not isinstance(value, types.ModuleType):
                reached.append((word, None if value is MISSING else self._describe_if_used(value, False)))
            elif value not in modules and not is_versioned(value):
                modules.add(value)
                # In a library, a word may name something by chance, which would seem to be used.
                kinds = _C_ROUTINES if is_python_or_framework(value) else object
                named = [each for each in words if isinstance(vars(value).get(each, MISSING), kinds)]
                pending += [(each, self._watch(value, each)) for each in named if each in vars(value)]
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        self._details += [*paths, tuple(sorted(vars(function).items()))]
        for name in ("__code__", "__defaults__"):
            self._watch(function, name)
        return text, self._describe(defaults), reached

    def _follow_reads(self, function: types.FunctionType) -> list[Any]:
        """The value at the end of each chain of modules. One that ends at a module hands it on whole."""
        paths, ends = purity.outer_reads(function), []
        self.is_complete &= paths is not None
        for first, *attributes in paths or ():
            value = self._watch_name(function, first)
            while attributes and isinstance(value, types.ModuleType):
                value = self._watch(value, attributes.pop(0))
            self.is_complete &= value is not builtins
            if value is not MISSING and not (_is_generated(function) and isinstance(value, _C_ROUTINES)):
                ends.append(value)
        return ends


def _is_generated(function: types.FunctionType) -> bool:
    """`dataclasses` writes these methods, which call `hash` and `id` to no effect on a kernel."""
    return (
        function.__name__ in ("__hash__", "__repr__")
        and inspect.unwrap(function).__code__.co_filename[0] == "<"
    )


def _closure_of(function: types.FunctionType) -> tuple[Any, ...]:
    """The functions that a library's decorator wraps."""
    contents = (Watch(cell).read() for cell in function.__closure__ or ())
    return tuple(each for each in contents if isinstance(each, (types.FunctionType, SourceFunction)))


def _methods_of(cls: type) -> list[Any]:
    """The code that `dir` does not list: that of bases and the metaclass, setters, and an enum's methods."""
    found: list[Any] = [*cls.__bases__, type(cls)]
    for name, member in sorted(vars(cls).items()):
        if isinstance(member, property):
            found += [member.fget, member.fset]
        elif isinstance(member, (classmethod, staticmethod)):
            found.append(member.__func__)
        elif isinstance(member, (types.FunctionType, SourceFunction)) and name not in purity.LAZY_ANNOTATIONS:
            found.append(member)
    return found


def _is_equal(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if isinstance(now, (list, tuple)):
        return len(now) == len(before) and all(map(_is_equal, now, before))
    return repr(now) == repr(before) if isinstance(now, _PLAIN) else (now == before) is True


def shadowed_constants(function: SourceFunction) -> dict[str, constexpr]:
    """The `constexpr` globals that `function` also assigns. It may read them first, as in `N = N * 2`."""
    scope, assigned = getattr(function.fn, "__globals__", {}), local_names(function) - set(function.arg_names)
    return {name: scope[name] for name in sorted(assigned) if isinstance(scope.get(name), constexpr)}


def global_names(function: SourceFunction) -> set[str]:
    """The names that `function` reads from outside itself."""
    mentioned = {path[0] for path in names_of(function.tree).paths}
    return (mentioned - local_names(function)) | shadowed_constants(function).keys()
