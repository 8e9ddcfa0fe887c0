"""Compiling without launching: sources, the stage driver, the cache and the result."""

from tegula.compiler import cache
from tegula.compiler.bundles import Bundle, BundledKernel, load
from tegula.compiler.cache import CacheWarning
from tegula.compiler.driver import CompileTimes, compile
from tegula.compiler.exporting import export
from tegula.compiler.identity import target_fingerprint
from tegula.compiler.ir_files import IRSource
from tegula.compiler.kernel import CompiledKernel, LazyDict, LowOccupancyWarning
from tegula.compiler.sources import ASTSource
from tegula.errors import CompilationError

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
