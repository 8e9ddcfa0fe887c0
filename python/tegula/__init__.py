"""Tegula: a block-level kernel language for NVIDIA GPUs and the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from tegula import compiler, hooks, language, runtime, settings, tuning
from tegula.errors import (
    ArgumentError,
    BundleError,
    CompilationError,
    InternalError,
    KernelFault,
    LaunchError,
    OutOfResources,
    SettingError,
    TegulaError,
    ToolchainError,
    TuningError,
)
from tegula.frameworks import torch_patches as _torch_patches
from tegula.hooks import set_allocator
from tegula.language.aggregates import aggregate
from tegula.language.host import TensorDescriptor, cdiv, next_power_of_2
from tegula.language.source import constexpr_function, must_use_result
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
from tegula.tuning import Autotuner, Config, Heuristics, SearchSpace, autotune, heuristics

if TYPE_CHECKING:
    from tegula.compiler import compile, export, load
    from tegula.gradients import derivative_of, grad

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "AsyncCompileMode",
    "Autotuner",
    "BundleError",
    "CompilationError",
    "Config",
    "FutureKernel",
    "Heuristics",
    "InternalError",
    "JITFunction",
    "KernelFault",
    "KernelInterface",
    "LaunchError",
    "MockTensor",
    "OutOfResources",
    "SearchSpace",
    "SettingError",
    "TegulaError",
    "TensorDescriptor",
    "TensorWrapper",
    "ToolchainError",
    "TuningError",
    "aggregate",
    "autotune",
    "cdiv",
    "compile",
    "compiler",
    "constexpr_function",
    "derivative_of",
    "export",
    "grad",
    "heuristics",
    "hooks",
    "jit",
    "language",
    "load",
    "must_use_result",
    "next_power_of_2",
    "register_adapter",
    "reinterpret",
    "runtime",
    "set_allocator",
    "settings",
    "tune",
    "tuning",
]

_torch_patches.apply()


def __getattr__(name: str) -> Any:
    """What few programs need is imported on first use."""
    if name in ("compile", "export", "load"):
        return getattr(compiler, name)
    if name in ("grad", "derivative_of"):
        return getattr(importlib.import_module(f"{__name__}.gradients"), name)
    if name == "tune":
        return tuning.tune
    if name in ("cuda", "ops", "sim", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
