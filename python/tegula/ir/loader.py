"""Loads MLIR's bindings, then our dialects, which link against them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tegula.errors import ToolchainError

try:
    mlir: Any = importlib.import_module("mlir.ir")
    passmanager: Any = importlib.import_module("mlir.passmanager")
    # The bindings would try to import a Python module for the dialect of every op that they wrap.
    importlib.import_module("mlir._mlir_libs._mlir").globals.dialect_search_modules = []
    dialects: Any = importlib.import_module("tegula._native._dialects")
except ImportError as error:
    raise ToolchainError(
        f"compiling needs MLIR's bindings and Tegula's native modules, which did not load: {error}. "
        "Reinstall Tegula, or run `make build` in a checkout."
    ) from error

if TYPE_CHECKING:
    from tegula.dialects.handles import Block, Module, Region, Type, Value
else:
    Block, Module, Region, Type, Value = mlir.Block, mlir.Module, mlir.Region, mlir.Type, mlir.Value

__all__ = ["Block", "Module", "Region", "Type", "Value", "context", "dialects", "mlir", "passmanager"]


_MOST_USES = 32
"""A context frees no type, attribute or location, so it ends after this many compiles."""
_idle: list[Any] = []


def _new_context() -> Any:
    fresh = mlir.Context(load_on_create_dialects=[])
    # A thread pool would not survive fork, and kernels are too small to gain from one.
    fresh.enable_multithreading(False)
    dialects.register_dialects(fresh)
    fresh.loaded_dialects, fresh.uses = {"builtin", "tile"}, 0
    fresh.parsed_types, fresh.pass_managers = {}, {}
    return fresh


@contextmanager
def context() -> Iterator[Any]:
    """Makes an MLIR context current in this thread, which has it to itself.

    A later compile may get the same one, because loading the dialects costs as much as most passes.
    """
    try:
        own = _idle.pop()
    except IndexError:
        own = _new_context()
    own.uses += 1
    is_kept = False
    try:
        with own, mlir.Location.unknown():
            yield own
        is_kept = own.uses < _MOST_USES and not _idle
    finally:
        if is_kept:
            _idle.append(own)
        else:
            own.parsed_types.clear()  # They refer back to it, in a cycle that the collector cannot see.
            own.pass_managers.clear()
