"""`triton.compile`, and the descriptions of a target that go with it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from tegula import compiler, settings
from tegula.arguments import place
from tegula.backends.interface import OPTION_NAMES, Options
from tegula.compat.modules import VERSION as VERSION
from tegula.compat.shims.cpp_launches import compile_for_cpp, inductors_tuner, is_launched_from_cpp
from tegula.compiler.identity import compiler_digest, digest_of
from tegula.errors import SettingError
from tegula.targets import WARP_SIZE, parse_target

_Class = TypeVar("_Class")


@dataclasses.dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int


class Language(enum.Enum):
    TRITON = 0
    GLUON = 1


def _with_our_options(cls: type[_Class]) -> type[_Class]:
    """So that options which a library parses and passes on still ask for the same kernel."""
    for option in dataclasses.fields(Options):
        if option.name not in cls.__annotations__:
            cls.__annotations__[option.name] = option.type
            setattr(cls, option.name, option.default)
    return cls


@dataclasses.dataclass(frozen=True)
@_with_our_options
class CUDAOptions:
    """Triton's fields, and then our own. The CPU has the same."""

    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    warp_size: int = WARP_SIZE
    maxnreg: int | None = None
    ptx_version: int | None = None
    ptx_options: str | None = None
    ir_override: str | None = None
    enable_fp_fusion: bool = False
    sched4reg: bool = False
    enable_reflect_ftz: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    clc: bool = False
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple[str, ...] = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int | None = None
    extern_libs: Any = None
    debug: bool = False
    backend_name: str = "cuda"
    sanitize_overflow: bool = True
    arch: str | None = None
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False
    min_shared_mem: int | None = None

    enable_iisan = False

    def hash(self) -> str:
        return digest_of(repr(self))


OUR_OPTIONS = frozenset(Options.__dataclass_fields__)


def as_tritons(options: Options, target: Any) -> CUDAOptions:
    parsed = parse_target(target)
    arch = f"sm{parsed.capability}" if parsed.is_gpu else None
    return CUDAOptions(**vars(options), backend_name="cuda" if parsed.is_gpu else "cpu", arch=arch)


class BaseBackend:
    supports_native_tensor_specialization = True
    binary_ext = "object"

    def __init__(self, target: GPUTarget) -> None:
        if not self.supports_target(target):
            raise SettingError(f"Tegula compiles for cpu and cuda, but the target is {target.backend!r}")
        self.target = target

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend in ("cpu", "cuda")

    def hash(self) -> str:
        return f"{self.target.backend}-{self.target.arch}-{settings.target}-{Options.resolve({})}"

    def parse_options(self, options: Mapping[str, Any]) -> CUDAOptions:
        known = {name: value for name, value in options.items() if name in OPTION_NAMES}
        return as_tritons(Options.resolve(_without_own_arch(known, self.target)), self.target)

    def pack_metadata(self, metadata: Any) -> tuple[int, int, int]:
        return metadata.num_warps, metadata.num_ctas, metadata.shared

    def get_module_map(self) -> dict[str, ModuleType]:
        """Empty, since one `libdevice` serves every target."""
        return {}

    @staticmethod
    def parse_attr(desc: str) -> list[list[Any]]:
        return [["tt.divisibility", 16]] if "D" in desc else []

    @staticmethod
    def get_int_specialization(arg: int, **kwargs: Any) -> str:
        return "D" if kwargs.get("align") and arg % 16 == 0 else ""

    @staticmethod
    def get_tensor_specialization(arg: Any, **kwargs: Any) -> str:
        return BaseBackend.get_int_specialization(arg.data_ptr(), **kwargs)


class CUDABackend(BaseBackend):
    binary_ext = "cubin"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == "cuda"

    def parse_options(self, opts: Mapping[str, Any]) -> CUDAOptions:
        return super().parse_options(opts)

    def get_target_name(self, options: Any) -> str:
        return f"cuda:{options.arch.removeprefix('sm')}"


def make_backend(target: GPUTarget) -> BaseBackend:
    return CUDABackend(target) if target.backend == "cuda" else BaseBackend(target)


def _without_own_arch(options: Mapping[str, Any], target: Any) -> dict[str, Any]:
    """Parsed options name their target's architecture, which asks for nothing."""
    own = f"sm{parse_target(target).capability}"
    return {name: value for name, value in options.items() if name != "arch" or value != own}


def get_cache_key(src: Any, backend: BaseBackend, backend_options: Any, env_vars: Mapping[str, str]) -> str:
    parts = triton_key(), src.hash(), backend.hash(), backend_options.hash(), str(sorted(env_vars.items()))
    return "-".join(parts)


def triton_key() -> str:
    """PyTorch keys its caches with this, which keeps what we compiled apart from what Triton did."""
    return f"tegula-{compiler_digest()}"


def compile(
    src: Any, target: Any = None, options: Mapping[str, Any] | None = None, _env_vars: Any = None
) -> compiler.CompiledKernel:
    if target is None:
        from tegula.compat.shims.driver import driver

        target = driver.active.get_current_target()
    if getattr(target, "backend", None) == "cpu":
        target = place(getattr(src, "name", ""), []).target  # Host arrays go wherever TEGULA_TARGET says.
    options = _without_own_arch(options or {}, target)
    # Inductor always asks for `debug`, and means no more than that its assertions should run.
    if options.get("debug") and options.get("sanitize_overflow") is False:
        options |= {"debug": False, "assertions": True}
    if isinstance(src, compiler.ASTSource) and parse_target(target).is_gpu:
        src = _with_inductors_facts(src)
        if is_launched_from_cpp(src):
            return compile_for_cpp(src, target, options)
    return compiler.compile(src, target, options)


def _with_inductors_facts(source: compiler.ASTSource) -> compiler.ASTSource:
    """What Inductor allocates for a kernel overlaps no other argument, so its stores need no barrier."""
    tuner = inductors_tuner(source)
    mutated = getattr(tuner, "mutated_arg_names", None)
    if mutated is None or getattr(tuner, "custom_kernel", False):  # A user's own names promise nothing.
        return source
    attrs = {path: list(facts.items()) for path, facts in source.attrs.items()}
    for position, name in enumerate(source.fn.arg_names):
        if name.startswith("in_out_ptr") or (name.startswith("out_ptr") and name not in mutated):
            attrs.setdefault((position,), []).append(("tile.noalias", 1))
    return compiler.ASTSource(source.fn, source.signature, source.constants, attrs)
