"""Names that make sense only inside Triton's own compiler.

They import, so that a library which only mentions one still loads. Using one raises an error with the reason.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, NoReturn

from tegula.errors import TritonInternalError

_FRONT_END = "it belongs to Triton's front end, which builds IR that Tegula does not have"
_BACK_END = "it is a step of Triton's back end, whose passes and stages Tegula does not have"
_LAUNCHER = "it belongs to Triton's launcher, which passes arguments to kernels as Triton compiles them"
_INTERPRETER = "it belongs to Triton's interpreter, which patches the language; Tegula's runs the compiled IR"
_SANITIZER = "it serves a sanitizer in Triton's compiler; Tegula's simulator checks races"
_LISTINGS = "it parses Triton's own listings"
_BUILD = "it generates a part of Triton's own source"
_NATIVE = "it comes from triton._C"
_LINKER = "it generates Triton's C; `tegula export` writes Tegula's"
_NO_E4B15 = "it converts to or from float8e4b15, which no value can have"

# module: {reason: names}. `Class.member` is a member of one of our classes.
NAMES: dict[str, dict[str, str]] = {
    "triton.compiler.code_generator": {
        _FRONT_END: "ASTFunction BoundJITMethod CodeGenerator ContainsReturnChecker ast_to_ttir "
        "check_identifier_legality enter_sub_region flatten_values_to_ir mangle_fn normalize_value "
        "unflatten_ir_values"
    },
    "triton.language.core": {_FRONT_END: "check_bit_width dispatch"},
    "triton.language.semantic": {
        _FRONT_END: "TritonSemantic.associative_scan TritonSemantic.atom_red_typechecking_impl "
        "TritonSemantic.binary_op_sanitize_overflow_impl TritonSemantic.check_ptr_type_impl "
        "TritonSemantic.deduce_scale_factor TritonSemantic.map_elementwise TritonSemantic.reduction "
        "TritonSemantic.validate_store_like TritonSemantic.verify_scaled_shape"
    },
    "triton.language.extra.cuda": {_NO_E4B15: "convert_custom_float8_sm70 convert_custom_float8_sm80"},
    "triton.language.extra.cuda.utils": {
        _NO_E4B15: "convert_custom_float8 convert_custom_float8_sm70 convert_custom_float8_sm80 "
        "convert_float16_to_fp8e4b15 convert_fp8e4b15_to_float16"
    },
    "triton.backends.compiler": {_BACK_END: "BaseBackend.add_stages BaseBackend.load_dialects"},
    "triton.backends.driver": {
        _LAUNCHER: "DriverBase.allocate_default_profile_scratch decompose_descriptor expand_signature "
        "wrap_handle_tensordesc_impl"
    },
    "triton.backends.nvidia.compiler": {
        _BACK_END: "CUDABackend.get_codegen_implementation CUDABackend.gluon_to_ttgir CUDABackend.make_cubin "
        "CUDABackend.make_llir CUDABackend.make_ptx CUDABackend.make_ttgir CUDABackend.make_ttir "
        "get_features get_llvm_flags instrument"
    },
    "triton.backends.nvidia.driver": {
        _LAUNCHER: "ARG_CONSTEXPR ARG_KERNEL ARG_TUPLE CudaDriver.launcher_cls CudaLauncher PyCUtensorMap "
        "PyKernelArg TMA_DTYPE_DEVICE_TO_HOST TMA_TF32 annotate_arguments make_kernel_signature "
        "make_tensordesc_arg wrap_handle_tensordesc"
    },
    "triton.compiler.compiler": {
        _FRONT_END: "ASTSource.make_ir IRSource.make_ir filter_traceback",
        _BACK_END: "CompileTimer",
        _LISTINGS: "arg_type_pattern convert_type_repr parse prototype_pattern ptx_arg_type_pattern "
        "ptx_prototype_pattern",
    },
    "triton.experimental.gsan": {
        _SANITIZER: "ShareableHandleType configure create_mem_pool freeze_config get_allocator "
        "has_live_allocations reset"
    },
    "triton.experimental.gsan.graph": {
        _SANITIZER: "Completion GraphLaunch GraphNode GraphPlan KernelLaunch acquire_completions "
        "dependency_frontiers record_completion"
    },
    "triton.experimental.gsan.symmetric_memory": {
        _SANITIZER: "GSanSymmetricMemoryHandle configure empty rendezvous"
    },
    "triton.runtime.interpreter": {
        _INTERPRETER: "ASTTransformer ExtraFunctions FunctionRewriter GridExecutor "
        "InterpretedFunction.rewrite InterpretedFunction.rewritten_fn InterpreterBuilder InterpreterOptions "
        "ReduceOps ReduceScanOpInterface ScanOps TensorDescHandle TensorHandle _patch_lang "
        "interpreter_builder interpreter_semantic np_erf_fp32 np_erf_fp64 np_umulhi_u64"
    },
    "triton.runtime.jit": {
        _FRONT_END: "BoundConstexprFunction DependenciesFinder INDENT_PATTERN serialize_specialization_data"
    },
    "triton.testing": {_NATIVE: "cublas"},
    "triton.tools": {_NATIVE: "LinearLayout"},
    "triton.tools.build_extern": {
        _BUILD: "ExternLibrary LLVMDisassembler Libdevice Symbol build convert_type extern_libs to_unsigned"
    },
    "triton.tools.compile": {_LINKER: "CompileArgs compile_kernel desc main"},
    "triton.tools.disasm": {_LISTINGS: "BRA_RE FLINE_RE FNAME_RE SLINE_RE parseCtrl processSassLines"},
    "triton.tools.gsan": {_SANITIZER: "main"},
    "triton.tools.link": {
        _LINKER: "HeaderParser KernelLinkerMeta LinkerError desc gen_signature gen_signature_with_full_args "
        "make_algo_decls make_default_algo_kernel make_func_pointers make_get_num_algos_decl "
        "make_get_num_algos_def make_global_decl make_kernel_hints_dispatcher make_kernel_load_def "
        "make_kernel_meta_const_dispatcher"
    },
}


class _Refusing(type):
    def __getattr__(cls, name: str) -> NoReturn:
        if name in ("path", "reason"):
            raise AttributeError(name)
        raise AttributeError(f"Tegula has no {cls.path}.{name}: {cls.reason}")


class _Internal(metaclass=_Refusing):
    """A class, so that it can be subclassed, patched and given to `isinstance`."""

    path: str
    reason: str

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TritonInternalError(f"Tegula has no {cls.path}: {cls.reason}")


@functools.cache
def _stand_in(path: str, reason: str) -> type:
    return _Refusing(path.rpartition(".")[2], (_Internal,), {"path": path, "reason": reason})


def add_to(module: ModuleType, path: str) -> None:
    """`module` is what `import path` gives."""
    for reason, names in NAMES.get(path, {}).items():
        for name in names.split():
            owner, _, member = name.rpartition(".")
            setattr(getattr(module, owner) if owner else module, member, _stand_in(f"{path}.{name}", reason))


def reason_for(value: Any) -> str | None:
    """Why `value` only raises an error, if it does."""
    return getattr(value, "reason", None) if isinstance(value, type) and _Internal in value.__mro__ else None
