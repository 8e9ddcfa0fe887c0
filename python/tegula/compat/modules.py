"""Triton's module paths, and where each name in them comes from."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tegula.compat import internals

VERSION = "3.9.0"

_SHIMS = "tegula.compat.shims"
_EVERYTHING = "*"
_KERNELS = "JITFunction KernelInterface MockTensor TensorWrapper reinterpret"
_TUNING = "Autotuner Config Heuristics autotune heuristics"
_COMPILER = {
    "tegula.compiler": "ASTSource CompilationError CompiledKernel IRSource LazyDict",
    f"{_SHIMS}.compiler": "compile make_backend",
    f"{_SHIMS}.driver": "max_shared_mem",
}
_LAUNCH_ERRORS = (
    "OutOfResources TritonError=TegulaError PTXASError=ToolchainError "
    "InterpreterError=KernelFault AutotunerError=TuningError"
)

# path: {our module: its names}. `Theirs=Ours` renames.
_FACADES: dict[str, dict[str, str]] = {
    "triton": {
        "tegula": "CompilationError aggregate cdiv constexpr_function jit must_use_result next_power_of_2 "
        "set_allocator",
        "tegula.errors": _LAUNCH_ERRORS,
        "tegula.runtime": f"{_KERNELS} AsyncCompileMode FutureKernel",
        "tegula.tuning": "Config autotune heuristics",
        f"{_SHIMS}.compiler": "compile",
    },
    "triton.errors": {"tegula.errors": "TritonError=TegulaError"},
    "triton.knobs": {
        f"{_SHIMS}.knobs": "amd autotuning build cache compilation language nvidia proton redis runtime "
        "refresh_knobs",
        "tegula.hooks": "HookChain",
    },
    "triton.testing": {"tegula.testing": _EVERYTHING, f"{_SHIMS}.driver": "get_dram_gbps"},
    "triton.language.core": {
        "tegula.language": _EVERYTHING,
        "tegula": "_aggregate=aggregate must_use_result",
        f"{_SHIMS}.language": _EVERYTHING,
    },
    "triton.language.standard": {
        "tegula.language": _EVERYTHING,
        f"{_SHIMS}.language": _EVERYTHING,
    },
    "triton.runtime": {
        "tegula.errors": _LAUNCH_ERRORS,
        "tegula.runtime": _KERNELS,
        "tegula.tuning": _TUNING,
        f"{_SHIMS}.driver": "driver",
    },
    "triton.runtime.autotuner": {
        "tegula.errors": _LAUNCH_ERRORS,
        "tegula.runtime": "JITFunction KernelInterface",
        "tegula.tuning": _TUNING,
    },
    "triton.runtime.cache": {
        f"{_SHIMS}.cache": "CacheManager FileCacheManager get_cache_manager",
        f"{_SHIMS}.compiler": "triton_key",
    },
    "triton.runtime.driver": {f"{_SHIMS}.driver": "DriverBase DriverConfig driver"},
    "triton.runtime.errors": {"tegula.errors": _LAUNCH_ERRORS},
    "triton.runtime.interpreter": {f"{_SHIMS}.interpreter": "InterpretedFunction"},
    "triton.runtime.jit": {
        "tegula": "constexpr_function",
        "tegula.runtime": f"{_KERNELS} KernelParam jit mangle_type",
        "tegula.language.source": "ConstexprFunction JITCallable=SourceFunction",
        f"{_SHIMS}.driver": "driver",
    },
    "triton.compiler": _COMPILER,
    "triton.compiler.compiler": _COMPILER
    | {f"{_SHIMS}.compiler": "BaseBackend GPUTarget compile make_backend triton_key"},
    "triton.compiler.errors": {
        "tegula.errors": "CompilationError CompileTimeAssertionFailure=CompilationError "
        "UnsupportedLanguageConstruct=CompilationError"
    },
    "triton.backends": {
        f"{_SHIMS}.compiler": "BaseBackend",
        f"{_SHIMS}.driver": "Backend DriverBase backends",
    },
    "triton.backends.compiler": {f"{_SHIMS}.compiler": "BaseBackend GPUTarget"},
    "triton.backends.driver": {f"{_SHIMS}.driver": "DriverBase"},
    "triton.tools": {},
    "triton.tools.tensor_descriptor": {"tegula": "TensorDescriptor"},
}
_FACADES |= {path: {} for path in internals.NAMES if path not in _FACADES and ".language" not in path}

_LANGUAGE = [f"triton.language{name}" for name in ("", ".semantic", ".extra.cuda.gdc", ".extra.cuda.utils")]


def _our_module_for(path: str) -> str | None:
    """The language and its submodules are ours as they stand."""
    ours = path.replace("triton", "tegula", 1)
    if path in _FACADES or not f"{path}.".startswith("triton.language."):
        return None
    try:
        return ours if ours in sys.modules or importlib.util.find_spec(ours) else None
    except ModuleNotFoundError:
        return None


def exists(path: str) -> bool:
    return path in _FACADES or _our_module_for(path) is not None


def spec_for(path: str, loader: importlib.abc.Loader) -> ModuleSpec:
    spec = ModuleSpec(path, loader, origin=__file__, is_package=True)
    spec.has_location = True
    return spec


def load(module: ModuleType) -> None:
    """Fills a module that is being imported. `triton` brings all of its submodules, as the real one does."""
    path = module.__name__
    if our_name := _our_module_for(path):
        sys.modules[path] = importlib.import_module(our_name)  # The import then gives this instead.
        internals.add_to(sys.modules[path], path)
        return
    if path == "triton":
        for submodule in [*_LANGUAGE, *list(_FACADES)[1:]]:
            importlib.import_module(submodule)
        vars(module)["__version__"] = VERSION
        vars(sys.modules["triton.runtime.cache"])["knobs"] = module.knobs
        # The object hides its module, in Triton too.
        module.runtime.driver = sys.modules["triton.runtime.driver"].driver
        module.knobs.refresh_knobs()
        sys.modules[f"{_SHIMS}.language"].spell_dtypes_as_triton()
    for home, names in _FACADES[path].items():
        ours = importlib.import_module(home)
        for entry in ours.__all__ if names == _EVERYTHING else names.split():
            theirs, _, renamed = entry.partition("=")
            setattr(module, theirs, getattr(ours, renamed or theirs))
    internals.add_to(module, path)
