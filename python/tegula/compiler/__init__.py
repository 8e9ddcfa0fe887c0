"""Compiling without launching: sources, the stage driver, the cache, the result and its export.

Each name is imported on first use, so that `import tegula` pays for none of them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tegula.errors import CompilationError

if TYPE_CHECKING:
    from tegula.compiler import cache
    from tegula.compiler.bundles import Bundle, BundledKernel, load
    from tegula.compiler.cache import CacheWarning
    from tegula.compiler.driver import CompileTimes, compile
    from tegula.compiler.exporting import export
    from tegula.compiler.identity import target_fingerprint
    from tegula.compiler.ir_files import IRSource
    from tegula.compiler.kernel import CompiledKernel, LazyDict, LowOccupancyWarning
    from tegula.compiler.sources import ASTSource

__all__ = [
    "ASTSource",
    "Bundle",
    "BundledKernel",
    "CacheWarning",
    "CompilationError",
    "CompileTimes",
    "CompiledKernel",
    "IRSource",
    "LazyDict",
    "LowOccupancyWarning",
    "cache",
    "compile",
    "export",
    "load",
    "target_fingerprint",
]

_HOMES = {
    "bundles": ("Bundle", "BundledKernel", "load"),
    "cache": ("CacheWarning", "cache"),
    "driver": ("CompileTimes", "compile"),
    "exporting": ("export",),
    "identity": ("target_fingerprint",),
    "ir_files": ("IRSource",),
    "kernel": ("CompiledKernel", "LazyDict", "LowOccupancyWarning"),
    "sources": ("ASTSource",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            module = importlib.import_module(f"{__name__}.{home}")
            return globals().setdefault(name, module if name == home else getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
