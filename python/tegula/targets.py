"""What a kernel is compiled for. The text that a user gives is parsed here, and nowhere else."""

from __future__ import annotations

import functools
import re
from typing import Any

from tegula import settings
from tegula.errors import SettingError

WARP_SIZE = 32


class Target(str):
    """Such as "cpu", "cpu:avx2", "cuda:sm_90" or "sim:sm_90". It equals its name, and cannot be changed."""

    backend: str
    """One of "cpu", "interpret" and "cuda", which a simulated GPU is too, or the name of a plug-in."""
    architecture: str
    """What follows the colon."""
    is_gpu: bool
    is_simulated: bool
    capability: int
    """90 for sm_90 and sm_90a, and 0 for all but a GPU."""

    def __new__(cls, name: str) -> Target:
        target = super().__new__(cls, name)
        kind, colon, architecture = name.partition(":")
        is_simulated = kind == "sim" and bool(colon)
        is_gpu = is_simulated or kind == "cuda"
        number = re.fullmatch(r"sm_([0-9]+)a?", architecture) if is_gpu else None
        vars(target).update(
            backend="cuda" if is_gpu else kind,
            architecture=architecture,
            is_gpu=is_gpu,
            is_simulated=is_simulated,
            capability=int(number[1]) if number else 0,
        )
        return target

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a target's `{name}` cannot be changed")

    def __reduce__(self) -> Any:
        return Target, (str(self),)


_named = functools.lru_cache(maxsize=64)(Target)

CPU = Target("cpu")
OLDEST_GPU, DEFAULT_GPU = Target("cuda:sm_80"), Target("cuda:sm_90")
SIMULATED = tuple(Target(f"sim:sm_{capability}") for capability in (80, 89, 90, 100, 103, 120))
DEFAULT_SIMULATED = Target(f"sim:{DEFAULT_GPU.architecture}")
FORCEABLE = ("cpu", "interpret", "cuda", *SIMULATED)
"""What `TEGULA_TARGET` may be, besides a plug-in."""


def parse_target(given: Any) -> Target:
    """From text, or from an object with `backend` and `arch`, as Triton's `GPUTarget` is."""
    if isinstance(given, str):
        return _named(given)
    if not hasattr(given, "backend") or not hasattr(given, "arch"):
        raise SettingError(f"a target is text such as 'cpu' or '{DEFAULT_GPU}', not {given!r}")
    architecture = str(given.arch or "")
    if given.backend == "cuda" and architecture[:1].isdigit():
        architecture = f"sm_{architecture}"
    return _named(f"{given.backend}:{architecture}" if architecture else str(given.backend))


def forced_target() -> Target | None:
    """`settings.target`."""
    return None if settings.target is None else _named(str(settings.target))


def forces_gpu() -> bool:
    return (forced := forced_target()) is not None and forced.is_gpu


def forced_simulator() -> Target | None:
    return forced if (forced := forced_target()) and forced.is_simulated else None
