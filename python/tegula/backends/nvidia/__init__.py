"""The NVIDIA back end. Importing it loads neither MLIR nor CUDA."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tegula.backends.gpu.chips import Chip, GpuBackend
from tegula.backends.interface import Artifact, Backend, Launcher, Metadata, Options, Stage
from tegula.backends.nvidia import toolchain
from tegula.backends.nvidia.architectures import architecture_named
from tegula.errors import SettingError, ToolchainError


class NvidiaBackend(GpuBackend):
    def __init__(self, architecture: str) -> None:
        self._architecture = architecture_named(architecture)
        self.target = f"cuda:sm_{self._architecture.sm}"

    def fingerprint(self, options: Options) -> str:
        toolchain.check_ptxas(self._architecture)
        digests = []
        for name, path in options.extern_libs:
            try:
                digests.append(hashlib.sha256(Path(path).read_bytes()).hexdigest())
            except OSError as error:
                raise SettingError(f"the library {name!r} of extern_libs cannot be read: {error}") from None
        # A flag may name a file of more flags.
        words = re.split("[=,]", ",".join(shlex.split(options.ptx_options or "")))
        with contextlib.suppress(ToolchainError):  # Only a kernel that calls it needs it.
            words.append(toolchain.libdevice())
        digests += (
            hashlib.sha256(Path(word).read_bytes()).hexdigest() for word in words if os.path.isfile(word)
        )
        return " ".join([f"ptxas {toolchain.version('ptxas')}", *digests])

    def stages(self) -> dict[str, Stage]:
        def stage(name: str) -> Stage:
            def run(artifact: Artifact, metadata: Metadata) -> Artifact:
                from tegula.backends.nvidia import stages

                return getattr(stages, f"make_{name}")(self._architecture, artifact, metadata)

            return run

        return {name: stage(name) for name in ("tilegpu", "llvm", "ptx", "cubin")}

    def chip(self) -> Chip:
        from tegula.backends.nvidia.chip import NvidiaChip

        return NvidiaChip.of(self._architecture)

    def load(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> Launcher:
        from tegula.backends.nvidia.launcher import CudaLauncher

        return CudaLauncher(metadata, artifacts)

    def derived(self) -> dict[str, Callable[[Mapping[str, Any]], str]]:
        return {
            "sass": lambda artifacts: toolchain.disassemble(artifacts["cubin"], "-c"),
            "sass_cfg": lambda artifacts: toolchain.disassemble(artifacts["cubin"], "-cfg"),
        }

    def toolchain(self) -> dict[str, str]:
        found = {}
        for name in ("ptxas", "nvdisasm", "libdevice"):
            try:
                is_library = name == "libdevice"
                found[name] = (
                    toolchain.libdevice()
                    if is_library
                    else f"{toolchain.version(name)} at {toolchain.program(name)}"
                )
            except ToolchainError as error:
                found[name] = str(error)
        return found


def create_backend(architecture: str) -> Backend:
    return NvidiaBackend(architecture)
