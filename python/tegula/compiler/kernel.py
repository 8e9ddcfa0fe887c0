"""A compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tegula.backends.interface import Backend, Launcher, Metadata


class _Listings(dict[str, str | bytes]):
    def __init__(self, artifacts: Mapping[str, str | bytes], backend: Backend) -> None:
        super().__init__(artifacts)
        self._backend = backend

    def __missing__(self, name: str) -> str:
        listing = self[name] = self._backend.derived()[name](self)
        return listing


class CompiledKernel:
    """One specialisation of a kernel, for one target. `asm` holds what each stage made."""

    def __init__(self, key: str, metadata: Metadata, artifacts: Mapping[str, str | bytes], backend: Backend):
        self.hash = key
        self.name = metadata.name
        self.metadata = metadata
        self.asm = _Listings(artifacts, backend)
        self._backend = backend

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return self._backend.load(self.metadata, self.asm)
