"""Tegula: a block-level kernel language for NVIDIA GPUs and the CPU."""

from tegula import compiler, hooks, language, runtime, settings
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
from tegula.hooks import set_allocator
from tegula.language.host import next_power_of_2
from tegula.language.math import cdiv
from tegula.runtime import (
    AsyncCompileMode,
    FutureKernel,
    JITFunction,
    KernelInterface,
    MockTensor,
    TensorWrapper,
    jit,
    register_adapter,
    reinterpret,
)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "AsyncCompileMode",
    "CompilationError",
    "FutureKernel",
    "InternalError",
    "JITFunction",
    "KernelFault",
    "KernelInterface",
    "LaunchError",
    "MockTensor",
    "OutOfResources",
    "SettingError",
    "TegulaError",
    "TensorWrapper",
    "ToolchainError",
    "cdiv",
    "compile",
    "compiler",
    "hooks",
    "jit",
    "language",
    "next_power_of_2",
    "register_adapter",
    "reinterpret",
    "runtime",
    "set_allocator",
    "settings",
]
