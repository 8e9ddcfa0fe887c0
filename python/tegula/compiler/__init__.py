"""Compiling without launching: sources, the stage driver, the cache and the result."""

from tegula.compiler.driver import compile
from tegula.compiler.kernel import CompiledKernel
from tegula.compiler.sources import ASTSource
from tegula.errors import CompilationError

__all__ = ["ASTSource", "CompilationError", "CompiledKernel", "compile"]
