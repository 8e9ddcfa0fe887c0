"""Replaces the two functions of PyTorch that reach into Triton's compiler, when their modules load."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# module: (its function, ours in `torch_tracing`, which is passed the original first)
_PATCHES = {
    "torch._higher_order_ops.triton_kernel_wrap": ("identify_accessed_tensors", "accessed_tensors"),
    "torch._inductor.codegen.wrapper": (
        "user_defined_triton_kernel_transitive_closure_source_code",
        "source_with_globals",
    ),
}


def _patch(module: ModuleType) -> None:
    theirs, ours = _PATCHES[module.__name__]
    original = getattr(module, theirs, None)
    if original is None:
        return  # Another release of PyTorch, whose own cautious answers then apply.

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module("tegula.compat.torch_tracing"), ours)(
            original, *args, **kwargs
        )

    setattr(module, theirs, replacement)


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def apply_on_import() -> None:
    sys.meta_path.insert(0, _PatchOnImport())
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])
