"""Triton's module paths, and where each name in them comes from."""

from __future__ import annotations

import functools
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
    f"{_SHIMS}.compiler": "compile get_cache_key make_backend",
    f"{_SHIMS}.driver": "max_shared_mem",
}
_LAUNCH_ERRORS = (
    "OutOfResources TritonError=TegulaError PTXASError=AssemblerError "
    "InterpreterError=KernelFault AutotunerError=TuningError"
)
_KNOB_GROUPS = "amd autotuning build cache compilation language nvidia proton redis runtime"
_REMOTE_CACHES = "RedisRemoteCacheBackend RemoteCacheBackend"
_PATHS = "find_paths_if get_iterable_path is_namedtuple type_canonicalisation_dict"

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
    "triton._utils": {
        f"{_SHIMS}.utilities": f"{_PATHS} apply_with_path canonicalize_dtype canonicalize_ptr_dtype "
        "get_primitive_bitwidth is_iterable is_power_of_two validate_block_shape",
        "tegula.language": "TRITON_MAX_TENSOR_NUMEL",
    },
    "triton.knobs": {
        f"{_SHIMS}.knobs": f"{_KNOB_GROUPS} {_KNOB_GROUPS.replace(' ', '_knobs ')}_knobs refresh_knobs",
        f"{_SHIMS}.variable_knobs": "Env NvidiaTool base_knobs env env_base env_bool env_class env_int "
        "env_nvidia_tool env_opt_bool env_opt_str env_str env_str_callable_default propagate_env setenv "
        "toenv",
        "tegula.compiler": "CompileTimes",
        "tegula.hooks": "HookChain",
    },
    "triton.testing": {
        "tegula.testing": _EVERYTHING,
        f"{_SHIMS}.testing": "_quantile _summarize_statistics cuda_graph_without_gc cuda_memcheck "
        "get_dram_gbps get_max_simd_tflops get_max_tensorcore_tflops nvsmi set_gpu_clock",
    },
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
        f"{_SHIMS}.cache": _REMOTE_CACHES,
        f"{_SHIMS}.driver": "driver",
    },
    "triton.runtime._allocation": {
        "tegula": "set_allocator",
        f"{_SHIMS}.allocation": "Allocator Buffer NullAllocator _NULL_ALLOCATOR _allocator",
    },
    "triton.runtime._async_compile": {
        "tegula.runtime.background": "AsyncCompileMode FutureKernel active_mode"
    },
    "triton.runtime.build": {
        f"{_SHIMS}.build": "_build _find_compiler compile_module_from_file compile_module_from_src "
        "compile_so_from_file compile_so_from_src platform_key"
    },
    "triton.runtime.autotuner": {
        "tegula.errors": _LAUNCH_ERRORS,
        "tegula.runtime": "JITFunction KernelInterface",
        "tegula.tuning": _TUNING,
        f"{_SHIMS}.driver": "driver",
    },
    "triton.runtime.cache": {
        f"{_SHIMS}.cache": f"{_REMOTE_CACHES} CacheManager FileCacheManager RemoteCacheManager _base32 "
        "get_cache_manager get_dump_manager get_override_manager make_so_cache_key",
        f"{_SHIMS}.compiler": "get_cache_key triton_key",
    },
    "triton.runtime.driver": {f"{_SHIMS}.driver": "DriverBase DriverConfig driver"},
    "triton.runtime.errors": {"tegula.errors": _LAUNCH_ERRORS},
    "triton.runtime.interpreter": {f"{_SHIMS}.interpreter": "InterpretedFunction"},
    "triton.runtime.jit": {
        "tegula": "constexpr_function",
        "tegula.runtime": f"{_KERNELS} KernelParam jit mangle_type",
        "tegula.language.source": "ConstexprFunction JITCallable=SourceFunction",
        "tegula.runtime.variants": "JitFunctionInfo",
        f"{_SHIMS}.binders": "compute_cache_key create_function_from_signature native_specialize_impl",
        f"{_SHIMS}.members": "GLUON_MODULE TRITON_MODULE get_def_col_number get_def_line_number "
        "get_full_name",
        f"{_SHIMS}.utilities": f"{_PATHS} convert_to_tuple_if_list",
        f"{_SHIMS}.driver": "driver",
    },
    "triton.compiler": _COMPILER,
    "triton.compiler.compiler": _COMPILER
    | {
        "tegula.compiler.kernel": "AsmDict=Listings",
        "tegula.errors": "OutOfResources",
        f"{_SHIMS}.compiler": "BaseBackend GPUTarget Language compile get_cache_key make_backend triton_key",
    },
    "triton.compiler.make_launcher": {},
    "triton.compiler.errors": {
        "tegula.errors": "CompilationError CompileTimeAssertionFailure "
        "UnsupportedLanguageConstruct=CompilationError"
    },
    "triton.backends": {
        f"{_SHIMS}.compiler": "BaseBackend",
        f"{_SHIMS}.driver": "Backend DriverBase backends",
    },
    "triton.backends.compiler": {f"{_SHIMS}.compiler": "BaseBackend GPUTarget Language"},
    "triton.backends.driver": {f"{_SHIMS}.driver": "Benchmarker DriverBase GPUDriver"},
    "triton.backends.nvidia": {},
    "triton.backends.nvidia.compiler": {
        f"{_SHIMS}.compiler": "CUDABackend CUDAOptions GPUTarget",
        f"{_SHIMS}.nvidia": "file_hash get_ptx_version_from_options get_ptxas get_ptxas_version min_dot_size "
        "ptx_get_version sm_arch_from_capability",
    },
    "triton.backends.nvidia.driver": {
        f"{_SHIMS}.driver": "CudaDriver CudaUtils ty_to_cpp",
        f"{_SHIMS}.nvidia": "dirname include_dirs libcuda_dirs libdevice_dir libraries library_dirs",
    },
    "triton.experimental": {},
    "triton.tools": {},
    "triton.tools.disasm": {f"{_SHIMS}.nvidia": "extract get_sass path_to_cuobjdump"},
    "triton.tools.mxfp": {f"{_SHIMS}.mxfp": "MXFP4Tensor MXScaleTensor fp8e8m0_to_float32"},
    "triton.tools.ragged_tma": {
        f"{_SHIMS}.ragged": "atomic_add_ragged create_ragged_descriptor load_ragged store_ragged "
        "to_ragged_indices"
    },
    "triton.tools.tensor_descriptor": {"tegula": "TensorDescriptor"},
}
_FACADES |= {path: {} for path in internals.NAMES if path not in _FACADES and ".language" not in path}
# Importing these gives members to our classes or to `tl`, or PyTorch looks for them in `sys.modules`.
_IMPORTED_AT_ONCE = (
    "language language.core language.standard knobs errors testing tools tools.tensor_descriptor "
    "backends.compiler runtime.autotuner runtime.cache runtime.driver runtime.errors runtime.interpreter "
    "runtime.jit compiler.compiler compiler.errors language.semantic language.extra.cuda.gdc "
    "language.extra.cuda.utils"
)
# These get placeholders. For others Gluon stays absent, so that those which look for it choose other kernels.
_ALWAYS_IMPORT_GLUON = ("vllm",)


def _our_module_for(path: str) -> str | None:
    """The language and its submodules are ours as they stand."""
    ours = path.replace("triton", "tegula", 1)
    if path in _FACADES or not f"{path}.".startswith("triton.language."):
        return None
    try:
        return ours if ours in sys.modules or importlib.util.find_spec(ours) else None
    except ModuleNotFoundError:
        return None


def _is_gluon(path: str) -> bool:
    return f"{path}.".startswith("triton.experimental.gluon.")


def exists(path: str) -> bool:
    if _is_gluon(path):
        return any(package in sys.modules for package in _ALWAYS_IMPORT_GLUON)
    return path in _FACADES or _our_module_for(path) is not None


def spec_for(path: str, loader: importlib.abc.Loader) -> ModuleSpec:
    spec = ModuleSpec(path, loader, origin=__file__, is_package=True)
    spec.has_location = True
    return spec


def load(module: ModuleType) -> None:
    """Fills a module that is being imported. A submodule is also imported when it is first read."""
    path = module.__name__
    if our_name := _our_module_for(path):
        sys.modules[path] = importlib.import_module(our_name)  # The import then gives this instead.
        internals.add_to(sys.modules[path], path)
        return
    if _is_gluon(path):
        importlib.import_module(f"{_SHIMS}.gluon").fill(module)
        return
    if path == "triton":
        for submodule in _IMPORTED_AT_ONCE.split():
            importlib.import_module(f"triton.{submodule}")
        module.knobs.__class__ = sys.modules[f"{_SHIMS}.knobs"].KnobsModule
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
    vars(module)["__getattr__"] = functools.partial(_submodule, path)


def _submodule(parent: str, name: str) -> ModuleType:
    if f"{parent}.{name}" not in _FACADES:
        raise AttributeError(f"module {parent!r} has no attribute {name!r}")
    return importlib.import_module(f"{parent}.{name}")
