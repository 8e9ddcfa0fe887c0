"""Choosing among a kernel's configs: at its first launch, or in a sweep. See docs/tuning.md."""

from typing import TYPE_CHECKING, Any

from tegula.tuning.autotuner import Autotuner, autotune
from tegula.tuning.config import Config, SearchSpace
from tegula.tuning.heuristics import Heuristics, heuristics

if TYPE_CHECKING:
    from tegula.tuning.sweep import tune
    from tegula.tuning.table import TrialTable
    from tegula.tuning.trials import Trial

__all__ = [
    "Autotuner",
    "Config",
    "Heuristics",
    "SearchSpace",
    "Trial",
    "TrialTable",
    "autotune",
    "heuristics",
    "tune",
]

_ON_DEMAND = {"tune": "sweep", "TrialTable": "table", "Trial": "trials"}


def __getattr__(name: str) -> Any:
    import importlib

    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
