"""Describes the surface of the real Triton, as a table from dotted paths to entries."""

import ast
import enum
import importlib
import inspect
import os
import tempfile
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tools.triton_surface.scope import is_left_out
from tools.triton_surface.uses import Uses

REQUIRED, UNCOMPARED = "<required>", "<object>"
_PLAIN = (type(None), bool, int, float, str)
# What a class has for Python's sake, whoever wrote it.
_MACHINERY = {
    *("__init__", "__new__", "__post_init__", "__init_subclass__", "__class_getitem__", "__subclasshook__"),
    *("__reduce__", "__setstate__", "__getstate__", "__getnewargs__", "__del__", "__getattr__"),
}


class Parameter(NamedTuple):
    name: str
    kind: str
    default: Any


class Entry(NamedTuple):
    kind: str
    home: str = ""
    """Where it is defined, if this path only repeats it."""
    parameters: tuple[Parameter, ...] | None = None
    bases: tuple[str, ...] = ()


def kind_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return "module"
    if isinstance(value, type):
        return "exception" if issubclass(value, BaseException) else "class"
    if inspect.isroutine(value) or (callable(value) and hasattr(value, "__name__")):
        return "function"
    return next(
        (each.__name__ for each in (bool, int, float, str, dict) if isinstance(value, each)), "object"
    )


def parameters_of(function: Any) -> tuple[Parameter, ...] | None:
    """Without the private ones, such as `_semantic`, and with any name for `self`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    return tuple(
        Parameter(each.name, each.kind.name, _default(each.default))
        for each in signature.parameters.values()
        if not (each.name.startswith("_") and each.default is not each.empty)
    )


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(value, enum.Enum):
        return value.name
    value = value.value if type(value).__name__ == "constexpr" else value
    return value if isinstance(value, _PLAIN) else UNCOMPARED


def resolve(path: str) -> Any:
    """As `from a.b import c` does, and then attributes. Raises AttributeError."""
    names = path.split(".")
    for count in range(len(names), 0, -1):
        try:
            value = importlib.import_module(".".join(names[:count]))
        except ImportError:
            continue
        if 1 < count < len(names) and not hasattr(value, names[count]):
            continue  # A package may hide a submodule behind an object of the same name.
        for name in names[count:]:
            value = getattr(value, name)
        return value
    raise AttributeError(path)


def describe_triton(used: Uses) -> dict[str, Entry]:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        from tools.triton_surface import samples

        instances = samples.instances()
    surface = _Surface(used.members)
    for name, file in _public_modules():
        surface.add_module(name, file)
    for path in sorted(used.paths):
        surface.add_used(path)
    for path, instance in instances.items():
        surface.add_attributes(path, instance)
    return {path: entry for path, entry in sorted(surface.entries.items()) if not is_left_out(path)}


def _public_modules() -> Iterator[tuple[str, Path]]:
    root = Path(importlib.import_module("triton").__path__[0])
    for file in sorted(root.rglob("*.py")):
        parts = [part for part in file.relative_to(root.parent).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts) and not is_left_out(name := ".".join(parts)):
            yield name, file


def _home(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _is_tritons(value: Any) -> bool:
    return _home(value).startswith("triton.")


class _Surface:
    def __init__(self, private_members: set[str]) -> None:
        self.entries: dict[str, Entry] = {}
        self._private_members = private_members
        self._described: set[int] = set()

    def add_module(self, name: str, file: Path) -> None:
        """What it defines, what `__all__` lists, and what a package takes from its modules."""
        self.entries[name] = Entry("module")
        statements = ast.parse(file.read_text(encoding="utf-8")).body
        names = [each for statement in statements for each in _bound(statement, file.stem == "__init__")]
        names = [each for each in names if not each.startswith("_")]
        try:
            module = importlib.import_module(name)
        except ImportError:  # It needs a package that is not installed, so only its names are known.
            self.entries |= {f"{name}.{each}": Entry("object") for each in names}
            return
        for each in dict.fromkeys([*names, *getattr(module, "__all__", ())]):
            value = vars(module).get(each, typing.Any)
            if getattr(type(value), "__module__", "") not in ("typing", "types") and value is not typing.Any:
                self.add(f"{name}.{each}", value)

    def add_used(self, path: str) -> None:
        """As much of the path as Triton has: libraries also look for the names of other versions."""
        names = path.split(".")
        for count in range(2, len(names) + 1):
            prefix = ".".join(names[:count])
            try:
                value = resolve(prefix)
            except Exception:  # Such as the active driver, without a GPU.
                return
            if prefix not in self.entries and not names[count - 1].startswith("__"):
                self.add(prefix, value)
            if kind_of(value) in ("function", "str", "int", "dict"):
                return

    def add(self, path: str, value: Any) -> None:
        kind = kind_of(value)
        home = _home(value) if kind in ("class", "exception", "function") and _is_tritons(value) else ""
        if kind in ("class", "exception") and home:
            bases = tuple(_home(base) for base in value.__mro__[1:] if _is_tritons(base))
            is_made = not issubclass(value, enum.Enum) and not getattr(value, "_is_protocol", False)
            self.entries[path] = Entry(kind, home, parameters_of(value) if is_made else None, bases)
            if home == path or "._" in home:
                self._add_members(path, value)
        elif kind == "function":
            self.entries[path] = Entry(kind, home, parameters_of(getattr(value, "fn", value)))
        else:
            self.entries[path] = Entry(kind)
            if kind == "object" and _is_tritons(type(value)) and id(value) not in self._described:
                self._described.add(id(value))
                if path.startswith("triton.knobs."):
                    self.add_attributes(path, value, [name for name in dir(value) if name[0] != "_"])

    def _is_wanted(self, name: str) -> bool:
        return not name.startswith("_") or name in self._private_members

    def _add_members(self, path: str, owner: type) -> None:
        if id(owner) in self._described or (path.startswith("triton.knobs.") and path.endswith("_knobs")):
            return  # Knobs are checked on their groups.
        self._described.add(id(owner))
        for name in dir(owner):
            definer = next((each for each in owner.__mro__ if name in vars(each)), object)
            if not _is_tritons(definer) or name in _MACHINERY:
                continue
            member = getattr(owner, name)
            is_operator = name.startswith("__") and inspect.isfunction(member)
            if is_operator:
                self.entries[f"{path}.{name}"] = Entry("object")
            elif self._is_wanted(name) and not name.startswith("__"):
                is_method = callable(member) and kind_of(member) == "function"
                home = f"{_home(definer)}.{name}"
                parameters = parameters_of(getattr(member, "fn", member)) if is_method else None
                self.entries[f"{path}.{name}"] = Entry(
                    "function" if is_method else "member", home, parameters
                )

    def add_attributes(self, path: str, instance: Any, names: list[str] | None = None) -> None:
        for name in names or getattr(instance, "_fields", None) or vars(instance):
            if self._is_wanted(name):
                self.entries.setdefault(f"{path}.{name}", Entry("attribute"))


def _bound(statement: ast.stmt, with_imports: bool) -> list[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    if isinstance(statement, ast.ImportFrom) and with_imports:
        is_own = statement.level or str(statement.module).startswith("triton")
        return [each.asname or each.name for each in statement.names if is_own]
    return []
