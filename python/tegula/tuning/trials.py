"""What came of trying one config."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.errors import TuningError
from tegula.language.constants import unwrap
from tegula.runtime import JITFunction
from tegula.tuning.config import Config

# The statuses of a trial.
OK = "ok"
DROPPED = "dropped"
UNTIMED = "untimed"
UNTRIED = "untried"
FAILED = "failed"
WRONG = "wrong"
CRASHED = "crashed"
HUNG = "hung"
LOST = "lost"
TIMED = (OK, DROPPED)
FAILURES = (FAILED, WRONG, CRASHED, HUNG)
STATUSES = (*TIMED, UNTIMED, UNTRIED, *FAILURES, LOST)


@dataclass(frozen=True)
class Trial:
    """One config on one device. docs/tuning.md lists the statuses."""

    config: dict[str, Any]
    status: str
    ms: float | None = None
    """The time of a launch, with the slower half of the measurements left out."""
    runs: int = 0
    checked: bool = False
    """Whether its output was compared with a reference."""
    reason: str = ""
    device: str = ""

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.config.items())


def plain(value: Any) -> Any:
    """`value` as JSON can hold it, spelled alike in every process."""
    value = unwrap(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, (bool, int, str, type(None))):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (tuple, list)):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, JITFunction):
        return f"{value.__name__}:{value.cache_key[:16]}"
    return getattr(value, "__qualname__", None) or str(value)


def describe_config(config: Config) -> dict[str, Any]:
    hook = {"pre_hook": config.pre_hook} if config.pre_hook else {}
    described: dict[str, Any] = plain(config.kwargs | config.all_kwargs() | hook)
    return described


def identify(described: Mapping[str, Any]) -> str:
    return json.dumps(described, sort_keys=True)


def rank(trials: Iterable[Trial]) -> list[Trial]:
    """The timed ones, best first. A dropped config's few runs never outrank a full measurement."""
    timed = (trial for trial in trials if trial.status in TIMED)
    return sorted(timed, key=lambda trial: (trial.status != OK, trial.ms))


def none_works(kernel_name: str, trials: Iterable[Trial]) -> TuningError:
    by_reason: dict[str, list[Trial]] = {}
    for trial in trials:
        by_reason.setdefault(trial.reason or trial.status, []).append(trial)
    lines = [f"no config of {kernel_name} works:"]
    for reason, sharing in by_reason.items():
        lines += [f"- {trial.label}" for trial in sharing]
        lines += [f"    {line}" for line in reason.splitlines()]
    return TuningError("\n".join(lines))
