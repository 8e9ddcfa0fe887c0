"""`triton.knobs` and Triton's environment variables, as views of `tegula.settings` and `tegula.hooks`."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tegula import hooks, settings
from tegula.backends.interface import Options
from tegula.backends.nvidia import toolchain
from tegula.backends.nvidia.architectures import OLDEST_CUDA
from tegula.compat.shims.knob_groups import HookKnob, Knob, KnobGroup, SettingKnob
from tegula.compat.shims.variable_knobs import NvidiaTool
from tegula.compiler.cache import cache_folder
from tegula.errors import ToolchainError, warn_of_no_effect
from tegula.frontend.dependencies import MISSING, Watch, raw_environment


def _flag(variable: str, setting: str, default: bool = False) -> SettingKnob:
    return SettingKnob(variable, default, setting=setting)


def _interpreting(on: bool) -> str | None:
    return "interpret" if on else None if settings.target == "interpret" else settings.target


def _folder_switch(variable: str, kind: str) -> SettingKnob:
    """Triton has a switch and a folder where we have a folder or None."""

    def folder(on: bool) -> str | None:
        usual = os.environ.get(f"TRITON_{kind.upper()}_DIR") or os.path.expanduser(f"~/.triton/{kind}")
        return (getattr(settings, f"{kind}_dir") or usual) if on else None

    return SettingKnob(variable, False, setting=f"{kind}_dir", to_setting=folder, from_setting=bool)


def _is_users_cache(folder: str) -> bool:
    """Inductor points the variable into its own temporary folder, which is no place for tuning results."""
    inductors = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return not (inductors and Path(folder).is_relative_to(inductors))


def _is_wanted_ptxas(path: str) -> bool:
    if Path(path).match("torch/bin/ptxas"):
        return False  # Inductor names PyTorch's copy unasked, which is often older than ours.
    try:
        if toolchain.release_of(path) >= OLDEST_CUDA:
            return True
    except ToolchainError:
        pass
    warn_of_no_effect(f"Triton's setting of ptxas to {path}", "Tegula needs one of CUDA 13.0 or later")
    return False


def _tool(name: str) -> NvidiaTool:
    return NvidiaTool(path=toolchain.program(name), version=toolchain.version(name).rpartition(".")[0])


def _ptxas(variable: str) -> SettingKnob:
    return SettingKnob(
        variable, setting="ptxas_path", from_setting=lambda _: _tool("ptxas"), accepts=_is_wanted_ptxas
    )


class _ToolKnob(Knob):
    def read(self) -> NvidiaTool | None:
        """None if the tool is not installed."""
        try:
            return NvidiaTool.from_path(self._value or toolchain.program(self.name.partition(".")[2]))
        except ToolchainError:
            return None


class _UncalledHooks(hooks.HookChain):
    def add(self, func: Callable[..., Any]) -> None:
        warn_of_no_effect("triton.knobs.runtime.kernel_unload_hook")


def _inert(prefix: str, names: str, default: Any = None) -> dict[str, Knob]:
    return {name: Knob(prefix + name.upper(), default) for name in names.split()}


class runtime_knobs(
    KnobGroup,
    debug=_flag("TRITON_DEBUG", "debug"),
    interpret=SettingKnob(
        "TRITON_INTERPRET",
        False,
        setting="target",
        to_setting=_interpreting,
        from_setting=lambda target: target == "interpret",
    ),
    launch_enter_hook=HookKnob(chain=hooks.before_launch),
    launch_exit_hook=HookKnob(chain=hooks.after_launch),
    kernel_load_start_hook=HookKnob(chain=hooks.before_load),
    kernel_load_end_hook=HookKnob(chain=hooks.after_load),
    jit_cache_hook=HookKnob(chain=hooks.before_compile, is_single=True),
    jit_post_compile_hook=HookKnob(chain=hooks.after_compile, is_single=True),
    kernel_unload_hook=Knob(default=_UncalledHooks()),
    add_stages_inspection_hook=Knob(),
    override_arch=Knob("TRITON_OVERRIDE_ARCH"),
): ...


class compilation_knobs(
    KnobGroup,
    always_compile=_flag("TRITON_ALWAYS_COMPILE", "always_compile"),
    store_binary_only=_flag("TRITON_STORE_BINARY_ONLY", "store_binary_only"),
    dump_ir=_folder_switch("TRITON_KERNEL_DUMP", "dump"),
    override=_folder_switch("TRITON_KERNEL_OVERRIDE", "override"),
    listener=HookKnob(chain=hooks.compile_listener, is_single=True),
    allow_non_constexpr_globals=Knob("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", True, warns=False),
    instrumentation_mode=Knob("TRITON_INSTRUMENTATION_MODE", ""),
    use_ir_loc=Knob("USE_IR_LOC"),
    dump_ir_extract_di_local_variables=Knob("LLVM_EXTRACT_DI_LOCAL_VARIABLES", False),
    **_inert("TRITON_", "enable_asan disable_line_info front_end_debugging fpsan_homomorphic_casts", False),
): ...


class cache_knobs(
    KnobGroup,
    dir=SettingKnob(
        "TRITON_CACHE_DIR",
        setting="cache_dir",
        from_setting=lambda _: str(cache_folder()),
        accepts=_is_users_cache,
    ),
    dump_dir=SettingKnob(setting="dump_dir"),
    override_dir=SettingKnob(setting="override_dir"),
    home_dir=Knob("TRITON_HOME", os.path.expanduser("~/")),
    manager_class=Knob("TRITON_CACHE_MANAGER"),
    remote_manager_class=Knob("TRITON_REMOTE_CACHE_BACKEND"),
):
    def get_triton_dir(self, dirname: str) -> str:
        return os.path.join(self.home_dir, ".triton", dirname)


class autotuning_knobs(
    KnobGroup,
    print=_flag("TRITON_PRINT_AUTOTUNING", "print_tuning"),
    cache=Knob("TRITON_CACHE_AUTOTUNING", False, warns=False),
    listener=HookKnob(chain=hooks.tuning_listener, is_single=True),
): ...


class language_knobs(
    KnobGroup,
    fp32_default=SettingKnob("TRITON_F32_DEFAULT", setting="fp32_default"),
    default_fp_fusion=_flag("TRITON_DEFAULT_FP_FUSION", "default_fp_fusion", True),
    force_disable_fp_fusion=_flag("TRITON_FORCE_DISABLE_FP_FUSION", "force_disable_fp_fusion"),
):
    def fp_fusion_enabled(self, requested: bool | None) -> bool:
        return Options.resolve({"enable_fp_fusion": requested}).enable_fp_fusion


class nvidia_knobs(
    KnobGroup,
    ptxas_blackwell=_ptxas("TRITON_PTXAS_BLACKWELL_PATH"),
    ptxas=_ptxas("TRITON_PTXAS_PATH"),
    libdevice_path=SettingKnob("TRITON_LIBDEVICE_PATH", setting="libdevice_path"),
    ptxas_options=SettingKnob("PTXAS_OPTIONS", setting="ptx_options"),
    disable_ptxas_opt=_flag("DISABLE_PTXAS_OPT", "disable_ptxas_opt"),
    cuobjdump=_ToolKnob("TRITON_CUOBJDUMP_PATH"),
    nvdisasm=_ToolKnob("TRITON_NVDISASM_PATH"),
    dump_nvptx=Knob("NVPTX_ENABLE_DUMP", False),
    dump_ptxas_log=Knob("TRITON_DUMP_PTXAS_LOG", False),
    **_inert("TRITON_", "mock_ptx_version libcuda_path"),
): ...


# These two serve only what libraries build and cache through `triton.runtime`.
class build_knobs(
    KnobGroup,
    cc=Knob("CC", warns=False),
    impl=Knob(warns=False),
    cudacrt_path=Knob("TRITON_CUDACRT_PATH", warns=False),
    cudart_path=Knob("TRITON_CUDART_PATH", warns=False),
):
    @property
    def backend_dirs(self) -> set[str]:
        return {self.cudacrt_path, self.cudart_path} - {None}


class redis_knobs(
    KnobGroup,
    host=Knob("TRITON_REDIS_HOST", "localhost"),
    port=Knob("TRITON_REDIS_PORT", 6379),
    key_format=Knob("TRITON_REDIS_KEY_FORMAT", "triton:{key}:{filename}"),
): ...


# Any assignment to these two warns.
class amd_knobs(KnobGroup): ...


class proton_knobs(KnobGroup): ...


class native_knobs(
    KnobGroup,
    **_inert(
        "", "disable_mma_v3 disable_mma_v5 mlir_enable_timing llvm_ir_enable_dump llvm_enable_timing", False
    ),
    **_inert("", "disable_llvm_opt mlir_enable_dump mlir_enable_diagnostics llvm_pass_plugin_path"),
    **_inert("TRITON_", "enable_llvm_debug reproducer_path plugin_paths default_backend"),
):
    """What Triton's C++ reads."""


runtime, compilation, cache, autotuning = (
    runtime_knobs(),
    compilation_knobs(),
    cache_knobs(),
    autotuning_knobs(),
)
language, nvidia, build, redis = language_knobs(), nvidia_knobs(), build_knobs(), redis_knobs()
amd, proton = amd_knobs(), proton_knobs()


class KnobsModule(ModuleType):
    """`triton.knobs`, where assigning a copy of a group puts it in force."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, KnobGroup) and isinstance(live := vars(self).get(name), KnobGroup):
            value.take_over(live)
            globals()[name] = value
        super().__setattr__(name, value)


_GROUPS = runtime, compilation, cache, autotuning, language, nvidia, build, redis, native_knobs()
_WATCHED = (
    *(b"TRITON_F32_DEFAULT", b"TRITON_DEFAULT_FP_FUSION", b"TRITON_FORCE_DISABLE_FP_FUSION"),
    *(b"TRITON_LIBDEVICE_PATH", b"PTXAS_OPTIONS"),
)
"""Those that can change a result, which even a warm launch looks at."""
_environment: dict[Any, Any] = {}


def _follow_environment() -> list[Watch]:
    """Libraries set these variables after `import triton`, since Triton reads them when it compiles."""
    global _environment
    variables = raw_environment()
    if variables != _environment:
        now = dict(variables)
        for group in _GROUPS:
            group.follow_variables()
        _environment = now
    return [Watch(variables, name, variables.get(name, MISSING)) for name in _WATCHED]


def refresh_knobs() -> None:
    settings.add_source(_follow_environment)
    settings.refresh()
