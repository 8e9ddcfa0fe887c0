"""`@jit`: binding arguments, choosing a compiled kernel and launching it."""

from tegula.arguments.adapters import MockTensor, TensorWrapper, register_adapter, reinterpret
from tegula.arguments.binding import mangle_type
from tegula.arguments.parameters import KernelParam
from tegula.runtime import default_target  # noqa: F401
from tegula.runtime.background import AsyncCompileMode, FutureKernel
from tegula.runtime.interface import KernelInterface
from tegula.runtime.jit import JITFunction, jit
from tegula.runtime.plan import LaunchPlan

__all__ = [
    "AsyncCompileMode",
    "FutureKernel",
    "JITFunction",
    "KernelInterface",
    "KernelParam",
    "LaunchPlan",
    "MockTensor",
    "TensorWrapper",
    "jit",
    "mangle_type",
    "register_adapter",
    "reinterpret",
]
