"""Tegula: a block-level kernel language for NVIDIA GPUs and the CPU."""

from tegula import compiler, language, runtime, settings
from tegula.compiler import compile
from tegula.errors import (
    ArgumentError,
    CompilationError,
    InternalError,
    KernelFault,
    LaunchError,
    OutOfResources,
    SettingError,
    TegulaError,
    ToolchainError,
)
from tegula.language.host import next_power_of_2
from tegula.language.math import cdiv
from tegula.runtime import JITFunction, jit

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompilationError",
    "InternalError",
    "JITFunction",
    "KernelFault",
    "LaunchError",
    "OutOfResources",
    "SettingError",
    "TegulaError",
    "ToolchainError",
    "cdiv",
    "compile",
    "compiler",
    "jit",
    "language",
    "next_power_of_2",
    "runtime",
    "settings",
]
