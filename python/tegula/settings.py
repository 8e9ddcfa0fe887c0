"""Every setting. Assign to one here, or set its environment variable before Tegula is imported."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from tegula.errors import SettingError

_Value = TypeVar("_Value")


def _read(variable: str, parse: Callable[[str], _Value], expected: str) -> _Value | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        return parse(text)
    except (KeyError, ValueError):
        raise SettingError(f"{variable} must be {expected}, but is {text!r}") from None


def _text(variable: str) -> str | None:
    return _read(variable, str, "text")


def _flag(variable: str) -> bool:
    words = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(
        ["0", "false", "no", "off"], False
    )
    return bool(_read(variable, lambda text: words[text.lower()], "1 or 0"))


def _count(variable: str) -> int | None:
    def parse(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    return _read(variable, parse, "a positive whole number")


target: str | None = _text("TEGULA_TARGET")
"""Forces the target of every launch. By default a kernel runs where its arrays live."""

cache_dir: str | None = _text("TEGULA_CACHE_DIR")
"""The folder of the compile cache. By default, the user's cache folder."""

num_threads: int | None = _count("TEGULA_NUM_THREADS")
"""Threads of a CPU launch. By default, as many as affinity and the CPU quota allow."""

cpu_features: str | None = _text("TEGULA_CPU_FEATURES")
"""Narrows the instructions that CPU code may use, such as `avx2`."""

debug: bool = _flag("TEGULA_DEBUG")
"""Compiles run-time checks into every kernel."""

sim_devices: int = _count("TEGULA_SIM_DEVICES") or 1
"""How many GPUs the simulator presents."""

sim_global_races: bool = _flag("TEGULA_SIM_GLOBAL_RACES")
"""Makes the simulator check global memory for races too, within and between programs."""
