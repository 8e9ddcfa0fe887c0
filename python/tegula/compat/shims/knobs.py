"""`triton.knobs`, as views of `tegula.settings` and `tegula.hooks`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tegula import hooks, settings
from tegula.compiler.cache import cache_folder


class _Knob(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _setting(name: str) -> _Knob:
    return _Knob(lambda: getattr(settings, name), lambda value: setattr(settings, name, value))


def _hook(chain: hooks.HookChain) -> _Knob:
    """Older code assigns one function, or None, where newer code calls `add`."""

    def assign(hook: Any) -> None:
        if hook is not chain:
            for each in list(chain.calls):
                chain.remove(each)
            for each in getattr(hook, "calls", [hook] if hook else []):
                chain.add(each)

    return _Knob(lambda: chain, assign)


def _single_hook(chain: hooks.HookChain) -> _Knob:
    return _Knob(lambda: chain.calls[-1] if chain else None, _hook(chain).write)


def _interpret(on: bool) -> None:
    if on or settings.target == "interpret":
        settings.target = "interpret" if on else None


class _Group:
    """A knob that is given a plain value has no counterpart here. It keeps what is assigned, and warns."""

    _knobs: dict[str, _Knob]
    _name: str

    def __init__(self, name: str, **knobs: Any) -> None:
        live = {key: knob for key, knob in knobs.items() if isinstance(knob, _Knob)}
        vars(self).update({key: knobs[key] for key in knobs.keys() - live.keys()}, _name=name, _knobs=live)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_knobs", ()):
            raise AttributeError(f"triton.knobs has no knob `{name}` here in Tegula")
        return self._knobs[name].read()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._knobs:
            self._knobs[name].write(value)
            return
        if value != vars(self).get(name):
            warnings.warn(f"triton.knobs.{self._name}.{name} has no effect in Tegula", stacklevel=2)
        vars(self)[name] = value

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Undoes the changes that are made inside it."""
        plain, saved = dict(vars(self)), {}
        for name, knob in self._knobs.items():
            saved[name] = value = knob.read()
            if isinstance(value, hooks.HookChain):
                saved[name] = hooks.HookChain()
                saved[name].calls = list(value.calls)
        target = settings.target
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(plain)
            for name, knob in self._knobs.items():
                if knob.read() != saved[name]:
                    knob.write(saved[name])
            if "interpret" in saved:
                settings.target = target


runtime = _Group(
    "runtime",
    debug=_setting("debug"),
    interpret=_Knob(lambda: settings.target == "interpret", _interpret),
    launch_enter_hook=_hook(hooks.before_launch),
    launch_exit_hook=_hook(hooks.after_launch),
    kernel_load_start_hook=_hook(hooks.before_load),
    kernel_load_end_hook=_hook(hooks.after_load),
    jit_cache_hook=_single_hook(hooks.before_compile),
    jit_post_compile_hook=_single_hook(hooks.after_compile),
    override_arch=None,
)
compilation = _Group(
    "compilation",
    always_compile=_setting("always_compile"),
    store_binary_only=_setting("store_binary_only"),
    listener=_single_hook(hooks.compile_listener),
    allow_non_constexpr_globals=True,
    disable_line_info=False,
    front_end_debugging=False,
    instrumentation_mode="",
)
cache = _Group(
    "cache",
    dir=_Knob(lambda: str(cache_folder()), _setting("cache_dir").write),
    dump_dir=_setting("dump_dir"),
    override_dir=_setting("override_dir"),
    manager_class=None,
)
autotuning = _Group("autotuning", print=_setting("print_tuning"), cache=False, listener=None)
language = _Group("language", default_fp_fusion=True, fp32_default=None)
nvidia = _Group("nvidia", libdevice_path=None, disable_ptxas_opt=False, dump_nvptx=False)

_VARIABLES = {
    "TRITON_DEBUG": (runtime, "debug"),
    "TRITON_ALWAYS_COMPILE": (compilation, "always_compile"),
    "TRITON_PRINT_AUTOTUNING": (autotuning, "print"),
    "TRITON_INTERPRET": (runtime, "interpret"),
}


def refresh_knobs() -> None:
    """Reads Triton's environment variables. TEGULA_TARGET outranks TRITON_INTERPRET."""
    for variable, (group, name) in _VARIABLES.items():
        wanted = os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")
        if wanted and not (name == "interpret" and settings.target):
            setattr(group, name, True)
