"""Placeholders for Gluon. Its kernels can be defined, and launching one raises an error."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from tegula import language
from tegula.errors import CompilationError
from tegula.language.source import constexpr_function
from tegula.runtime import JITFunction


class GluonKernel(JITFunction):
    def is_gluon(self) -> bool:
        return True

    def build_module(self, *_: Any) -> NoReturn:
        raise CompilationError(f"{self.__name__} is written in Gluon, which Tegula does not compile")


class _Placeholder:
    """Modules make layouts and the like while they are imported, and only Gluon's kernels use them."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> _Placeholder:
        if name.startswith("__") or name == "_path":
            raise AttributeError(name)
        return _Placeholder(f"{self._path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> _Placeholder:
        return self

    def __repr__(self) -> str:
        return f"<a placeholder for {self._path}>"


def _jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return functools.partial(GluonKernel, **options) if fn is None else GluonKernel(fn, **options)


def fill(module: ModuleType) -> None:
    def member(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "language":
            return importlib.import_module(f"{module.__name__}.language")
        shared = getattr(language, name, None)
        is_plain = name == "constexpr" or isinstance(shared, language.dtype)
        return shared if is_plain else _Placeholder(f"{module.__name__}.{name}")

    vars(module).update(jit=_jit, constexpr_function=constexpr_function, __getattr__=member)
