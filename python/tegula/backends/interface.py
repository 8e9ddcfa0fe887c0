"""What the compiler and the runtime need of a back end."""

from __future__ import annotations

import abc
import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from tegula import settings
from tegula.errors import SettingError, warn_of_no_effect
from tegula.language.constants import unwrap
from tegula.targets import WARP_SIZE, Target

if TYPE_CHECKING:  # Its dataclasses would add a tenth to the time of `import tegula`.
    from tegula.backends.launches import CpuLaunch, FaultSite, GpuLaunch

_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_NO_PTXAS_OPTIMISER = "--opt-level=0"

# Triton's options that tune or describe its own compiler, and change no result. Each has the values that ask
# for nothing, which libraries pass at every launch. Any other warns.
INERT_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["sched4reg", "clc", "fpsan_homomorphic_casts"], (False,)),
    **dict.fromkeys(["num_consumer_groups", "num_buffers_warp_spec", "min_shared_mem"], (0,)),
    **dict.fromkeys(["reg_dec_producer", "reg_inc_consumer", "matrix_instr_nonkdim"], (0,)),
    **dict.fromkeys(["ptx_version", "arch"], ()),
    "waves_per_eu": (0, 1),
    "kpack": (1,),
    "cluster_dims": ((1, 1, 1),),
    "warp_size": (WARP_SIZE,),
    "backend_name": ("cuda", "cpu"),
    "instrumentation_mode": ("",),
    "deprecated_fp8_dot_operand_dtypes": ((), ("fp8e4b15",)),
    "supported_fp8_dtypes": (
        *(("fp8e5", "fp8e4b15"), ("fp8e4b15", "fp8e5")),
        *(("fp8e4b15", "fp8e4nv", "fp8e5"), ("fp8e4nv", "fp8e5")),
    ),
}


@dataclass(frozen=True)
class Options:
    """Compile options. Every target takes all of them, so one launch line works everywhere."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    """The blocks over which a GPU with clusters splits each program."""
    specialize_warps: bool = False
    """As if every loop with a dot had the hint `warp_specialize`."""
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    """Lets a launch start before the one ahead of it has ended, and run as far as `gdc_wait`."""
    extern_libs: tuple[tuple[str, str], ...] = ()
    debug: bool = False
    assertions: bool = False
    """Keeps `device_assert`, without the other checks of `debug`."""
    ptx_options: str | None = None
    """More flags for ptxas."""
    default_dot_input_precision: str = "tf32"
    """For an fp32 `dot` that names none."""
    fp32_default: str | None = None
    """For an fp32 `dot` with no `input_precision`. It outranks `allow_tf32` and the option above."""
    enable_reflect_ftz: bool = False
    """Lets libdevice's functions flush denormals to zero."""
    keeps_denormals: bool = False
    """Stops `tl.exp2` from flushing them. Spelling out `enable_reflect_ftz=False` sets it."""
    sanitize_overflow: bool = True
    """Whether the checks of `debug` include signed overflow."""
    max_num_imprecise_acc_default: int | None = None
    """For an fp8 `dot` that names no `max_num_imprecise_acc`."""
    without_preconditions: bool = False
    """Makes code that relies on no fact that a launch would have to check."""
    ir_override: str | None = None
    """A file that replaces the stage that its extension names."""

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Options:
        """The options of a new compile: those given, and what the settings add or impose."""
        settings.refresh()
        chosen = {name: value for name, value in given.items() if unwrap(value) is not None}
        if not settings.default_fp_fusion:
            chosen.setdefault("enable_fp_fusion", False)
        if settings.force_disable_fp_fusion:
            chosen["enable_fp_fusion"] = False
        if not unwrap(chosen.get("enable_reflect_ftz", True)):
            chosen.setdefault("keeps_denormals", True)
        if settings.debug:
            chosen["debug"] = True
        for name in ("fp32_default", "ptx_options"):
            if value := getattr(settings, name):
                chosen.setdefault(name, value)
        flags = str(unwrap(chosen.get("ptx_options", "")))
        if settings.disable_ptxas_opt and not flags.endswith(_NO_PTXAS_OPTIMISER):
            chosen["ptx_options"] = f"{flags} {_NO_PTXAS_OPTIMISER}".lstrip()
        return cls.parse(chosen) if chosen else cls()

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [option.name for option in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in OPTION_NAMES]:
            raise SettingError(f"unknown option {unknown[0]!r}: the options are {', '.join(known)}")
        plain = {name: unwrap(value) for name, value in given.items() if name in known}
        chosen = {name: value for name, value in plain.items() if value is not None}
        for name in given.keys() & INERT_OPTIONS.keys():
            if unwrap(given[name]) not in (None, *INERT_OPTIONS[name]):
                warn_of_no_effect(f"the option {name}")
        if "tf32" not in (unwrap(given.get("allowed_dot_input_precisions")) or _PRECISIONS):
            chosen.setdefault("fp32_default", "ieee")
        if not chosen.get("debug"):
            chosen.pop("sanitize_overflow", None)  # Inductor always gives it, and needs no variant for that.
        for name, lowest in (
            ("num_warps", 1),
            ("num_stages", 0),
            ("num_ctas", 1),
            ("maxnreg", 1),
            ("max_num_imprecise_acc_default", 0),
        ):
            if not isinstance(value := chosen.get(name, lowest), numbers.Integral) or int(value) < lowest:
                raise SettingError(f"{name} must be an integer of at least {lowest}, but is {value!r}")
            if name in chosen:
                chosen[name] = int(value)
        if (warps := chosen.get("num_warps", 1)) & (warps - 1):
            raise SettingError(f"num_warps must be a power of two, but is {warps}")
        for name in ("default_dot_input_precision", "fp32_default"):
            if (precision := str(chosen.get(name, "tf32")).lower()) not in _PRECISIONS:
                raise SettingError(f"{name} must be one of {', '.join(_PRECISIONS)}, but is {chosen[name]!r}")
            if name in chosen:
                chosen[name] = precision
        for name in chosen.keys() & {
            "enable_fp_fusion",
            "specialize_warps",
            "launch_cooperative_grid",
            "launch_pdl",
            "debug",
            "assertions",
            "without_preconditions",
            "enable_reflect_ftz",
            "keeps_denormals",
            "sanitize_overflow",
        }:
            chosen[name] = bool(chosen[name])
        for name in chosen.keys() & {"ptx_options", "ir_override"}:
            chosen[name] = str(chosen[name])
        try:
            paths = dict(chosen.get("extern_libs", ()))
            libraries = tuple(sorted((str(name), os.fspath(path)) for name, path in paths.items()))
        except (TypeError, ValueError):
            raise SettingError(
                f"extern_libs must map names to paths, but is {chosen['extern_libs']!r}"
            ) from None
        chosen["extern_libs"] = libraries
        return cls(**chosen)


OPTION_NAMES = frozenset({*INERT_OPTIONS, "allowed_dot_input_precisions", *Options.__dataclass_fields__})
"""The keywords that a launch takes besides the kernel's parameters."""


class Parameter(NamedTuple):
    """One value that a launch passes."""

    name: str
    type: str
    """As a signature spells it: "i32", "fp32", "*bf16"."""
    read: bool
    written: bool
    """Whether the kernel may write it, even if only through an address that cannot be traced."""


@dataclass
class Metadata:
    """All that a launch needs besides the binary. It is stored as JSON."""

    name: str
    """The kernel's symbol."""
    target: Target
    options: Options
    parameters: list[Parameter] = field(default_factory=list)
    effects_known: bool = True
    """False if the kernel may also touch memory that no parameter accounts for."""
    writes_only_arguments: bool = False
    """If the effects are not known: whether that is so only of what it reads."""
    prints: bool = False
    launch: CpuLaunch | GpuLaunch | None = None
    faults: list[FaultSite] = field(default_factory=list)
    backend: dict[str, Any] = field(default_factory=dict)
    """What a back end reports, such as remarks and registers, and all that another package's one needs."""
    preconditions: list[Any] = field(default_factory=list)
    """What the code takes for granted of the integers and the grid, as steps of `analysis.formulas`."""

    @property
    def cpu(self) -> CpuLaunch:
        return cast("CpuLaunch", self.launch)

    @property
    def gpu(self) -> GpuLaunch:
        return cast("GpuLaunch", self.launch)

    @property
    def shared(self) -> int:
        """Bytes of shared memory that a program needs on a GPU."""
        return getattr(self.launch, "shared_bytes", 0)

    def __getattr__(self, name: str) -> Any:
        """Options read as fields too: `metadata.num_warps`."""
        if name in Options.__dataclass_fields__:
            return getattr(self.options, name)
        raise AttributeError(f"a kernel's metadata has no `{name}`")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Metadata:
        from tegula.backends.launches import FaultSite, launch_from_json

        typed = {
            "target": Target(fields["target"]),
            "options": Options.parse(fields["options"]),
            "parameters": [Parameter(*parameter) for parameter in fields["parameters"]],
            "launch": fields["launch"] and launch_from_json(fields["launch"]),
            "faults": [FaultSite(**site) for site in fields["faults"]],
        }
        return cls(**{**fields, **typed})


class Buffer(NamedTuple):
    """An array argument, from any framework."""

    address: int
    """Of its first element."""
    dtype: str
    """As a signature spells it: "fp32"."""
    device: int | None
    """A CUDA ordinal, or None for host memory."""
    extent: tuple[int, int]
    """The addresses from the lowest byte of its elements to just past the highest."""
    storage: tuple[int, int]
    """The same for the allocation that it is a view of, where that is known."""
    readonly: bool
    owner: Any
    """Keeps the memory alive."""
    stream: int | None = None
    """The CUDA stream on which its framework is working."""


Grid: TypeAlias = tuple[int, int, int]
Artifact: TypeAlias = Any
"""What a stage makes: an MLIR module, text or bytes."""
Stage: TypeAlias = Callable[[Artifact, Metadata], Artifact]
Launcher: TypeAlias = Callable[[Grid, Sequence[Buffer | int | float], int | None], None]
"""Takes a grid with no zero, a value for each `Parameter` (a pointer may be an address), and a stream."""


class Backend(abc.ABC):
    target: str
    """In full, such as "cuda:sm_90"."""
    idle_options: frozenset[str] = frozenset()
    """Those that its stages never read. Kernels that differ only in them are compiled once."""

    @abc.abstractmethod
    def fingerprint(self, options: Options) -> str:
        """Whatever else decides the binary: tool versions, CPU features, the contents of linked files."""

    @abc.abstractmethod
    def stages(self) -> dict[str, Stage]:
        """The steps after `tile`, in order, each named for what it makes.

        They run in one MLIR context. A stage may change the module that it is given, and `Metadata`.
        """

    @abc.abstractmethod
    def load(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> Launcher:
        """Makes a compiled kernel ready to launch."""

    def derived(self) -> dict[str, Callable[[Mapping[str, str | bytes]], str]]:
        """Listings that are made only when someone asks, such as `sass`."""
        return {}

    def essential(self, artifacts: Mapping[str, str | bytes]) -> dict[str, str | bytes]:
        """The artifacts that `load` needs: the last one, and PTX for drivers that cannot use a cubin."""
        last = list(artifacts)[-1]
        return {stage: content for stage, content in artifacts.items() if stage in (last, "ptx")}

    def toolchain(self) -> dict[str, str]:
        """The outside tools that it uses, each with its version or why it is missing."""
        return {}
