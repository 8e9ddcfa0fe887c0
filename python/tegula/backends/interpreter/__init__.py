"""Runs the tile dialect on NumPy: the reference for every other back end."""

from __future__ import annotations

from collections.abc import Mapping

from tegula.backends.interface import Backend, Launcher, Metadata, Options, Stage


class InterpreterBackend(Backend):
    target = "interpret"

    def fingerprint(self, options: Options) -> str:
        return ""

    def stages(self) -> dict[str, Stage]:
        return {}

    def load(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> Launcher:
        from tegula.backends.interpreter.program import Program

        return Program(metadata, str(artifacts["tile"])).launch


def create_backend(architecture: str) -> Backend:
    return InterpreterBackend()
