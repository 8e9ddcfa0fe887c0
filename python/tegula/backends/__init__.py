"""The back ends, each behind `interface.Backend`. Importing one loads no MLIR; its stages do."""

from __future__ import annotations

import importlib

from tegula.backends.interface import Backend
from tegula.errors import SettingError

_BACKENDS = {"cpu": "cpu", "interpret": "interpreter", "cuda": "nvidia"}


def backend_for(target: str) -> Backend:
    """The back end of "cpu", "interpret" or "cuda:sm_90". What follows a colon is the architecture."""
    kind, _, architecture = target.partition(":")
    if kind not in _BACKENDS:
        raise SettingError(f"unknown target {target!r}: expected cpu, interpret, or cuda:sm_90 and the like")
    backend: Backend = importlib.import_module(f"{__name__}.{_BACKENDS[kind]}").create_backend(architecture)
    return backend
