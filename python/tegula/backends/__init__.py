"""The back ends, each behind `interface.Backend`. Importing one loads no MLIR; its stages do."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from tegula.backends.interface import Backend
from tegula.errors import SettingError

ENTRY_POINT_GROUP = "tegula.backends"
BUILT_IN = {"cpu": "cpu", "interpret": "interpreter", "cuda": "nvidia"}


@functools.cache
def plugins() -> dict[str, Any]:
    """Other packages' back ends: entry points, each a function from an architecture to a `Backend`."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def target_name(target: Any) -> str:
    """A target as text, from text or from an object with `backend` and `arch`, as Triton's `GPUTarget` is."""
    if isinstance(target, str):
        return "cuda" + target[3:] if target.startswith("sim:") else target
    if not hasattr(target, "backend") or not hasattr(target, "arch"):
        raise SettingError(f"a target is text such as 'cpu' or 'cuda:sm_90', not {target!r}")
    architecture = str(target.arch or "")
    if target.backend == "cuda" and architecture[:1].isdigit():
        architecture = f"sm_{architecture}"
    return f"{target.backend}:{architecture}" if architecture else str(target.backend)


def backend_for(target: Any) -> Backend:
    """The back end of "cpu", "interpret" or "cuda:sm_90". What follows a colon is the architecture."""
    kind, _, architecture = target_name(target).partition(":")
    if kind in BUILT_IN:
        create = importlib.import_module(f"{__name__}.{BUILT_IN[kind]}").create_backend
    elif kind in plugins():
        create = plugins()[kind].load()
    else:
        known = ", ".join(["cpu", "interpret", *plugins()])
        raise SettingError(f"unknown target {target!r}: expected {known}, or cuda:sm_90 and the like")
    backend: Backend = create(architecture)
    return backend
