"""The parts from which Triton builds its knobs, for libraries that define knobs of their own."""

from __future__ import annotations

import contextlib
import copy
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tegula.backends.nvidia import toolchain
from tegula.errors import SettingError, ToolchainError

TRUE_WORDS = ("1", "true", "yes", "y", "on")

propagate_env = True
"""The first value of `triton.knobs.propagate_env`: whether assigning to a knob sets its variable."""


class Env:
    """Assigning `env` to a knob takes back what was assigned before."""


env = Env()


def setenv(key: str, value: str | None) -> None:
    if getattr(sys.modules.get("triton.knobs"), "propagate_env", True):
        _put(key, value)


def _put(key: str, value: str | None) -> None:
    os.environ.pop(key, None)
    if value is not None:
        os.environ[key] = value


def toenv(val: Any) -> tuple[str | None] | None:
    """The text of a variable in a tuple, or None if text cannot hold `val`."""
    if val is None or type(val) is str:
        return (val,)
    return (str(int(val)),) if type(val) in (bool, int) else None


def as_class(given: Any) -> Any:
    """A class as it is, or from text such as `package.module:Class`."""
    return pkgutil.resolve_name(given) if isinstance(given, str) else given


@dataclass
class NvidiaTool:
    path: str
    version: str

    @staticmethod
    def from_path(path: str) -> NvidiaTool | None:
        try:
            return NvidiaTool(path, "{}.{}".format(*toolchain.release_of(path)))
        except ToolchainError:
            return None


class env_base:
    """An attribute that reads its variable until something is assigned to it."""

    default: Any = None

    def __class_getitem__(cls, types: Any) -> type:
        return cls

    def __init__(self, key: str) -> None:
        self.key = key

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return self.transform(vars(instance)[self.name]) if self.name in vars(instance) else self.get()

    def __set__(self, instance: Any, value: Any) -> None:
        self.__delete__(instance)
        if not isinstance(value, Env):
            vars(instance)[self.name] = value
            if text := toenv(value):
                setenv(self.key, *text)

    def __delete__(self, instance: Any) -> None:
        vars(instance).pop(self.name, None)

    def get(self) -> Any:
        text = os.environ.get(self.key)
        try:
            return self.default if text is None else self._parse(text)
        except (ValueError, ImportError, AttributeError) as error:
            raise SettingError(f"{self.key} cannot be {text!r}: {error}") from None

    def transform(self, val: Any) -> Any:
        return val

    def _parse(self, text: str) -> Any:
        return text


class env_opt_str(env_base): ...


class env_opt_bool(env_base):
    def _parse(self, text: str) -> bool:
        return text.lower() in TRUE_WORDS


class env_str(env_base):
    def __init__(self, key: str, default: str) -> None:
        self.key, self.default = key, default


class env_bool(env_opt_bool):
    def __init__(self, key: str, default: bool = False) -> None:
        self.key, self.default = key, default


class env_int(env_base):
    def __init__(self, key: str, default: int = 0) -> None:
        self.key, self.default = key, default

    def _parse(self, text: str) -> int:
        return int(text)


class env_str_callable_default(env_base):
    def __init__(self, key: str, default_factory: Callable[[], str]) -> None:
        self.key, self.default_factory = key, default_factory

    def get(self) -> str:
        return os.environ[self.key] if self.key in os.environ else self.default_factory()


class env_class(env_base):
    def __init__(self, key: str, type: str) -> None:
        self.key, self.type = key, type

    def _parse(self, text: str) -> Any:
        found = as_class(text)
        if self.type not in [base.__name__ for base in found.__mro__]:
            raise ValueError(f"it is no {self.type}")
        return found


class env_nvidia_tool(env_base):
    def __init__(self, binary: str) -> None:
        self.key, self.binary = f"TRITON_{binary.upper().replace('-', '_')}_PATH", binary

    def get(self) -> Any:
        return self.transform(os.environ.get(self.key))

    def transform(self, path: Any) -> Any:
        given = NvidiaTool.from_path(path) if path else None
        return given or NvidiaTool.from_path(toolchain.program(self.binary.removesuffix("-blackwell")))


class base_knobs:
    @property
    def knob_descriptors(self) -> dict[str, Any]:
        return {name: each for name, each in vars(type(self)).items() if isinstance(each, env_base)}

    @property
    def knobs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.knob_descriptors}

    def copy(self) -> Any:
        return copy.copy(self)

    def reset(self) -> Any:
        for name in self.knob_descriptors:
            delattr(self, name)
        return self

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Undoes the changes that are made inside it."""
        assigned = dict(vars(self))
        variables = {each.key: os.environ.get(each.key) for each in self.knob_descriptors.values()}
        try:
            yield
        finally:
            self.__dict__ = assigned
            for key, text in variables.items():
                _put(key, text)
