"""Keeps the packages' launches and Triton's builds on disk, and makes the missing ones in child processes."""

from __future__ import annotations

import ast
import json
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from .builds import Build
from .launches import Launch, digest, write

PACKAGES = {"liger": ["liger-kernel"], "fla": ["fla-core"], "inductor": ["torch", "transformers"]}
_HERE = Path(__file__).parent


def _child(module: str, *arguments: str, given: str = "") -> None:
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    subprocess.run(command, input=given, text=True, check=True, cwd=_HERE.parents[1])


class Cache:
    def __init__(self, folder: Path) -> None:
        """Call it before `import triton` gives Tegula, which reports a version of its own."""
        self.folder, self.triton_version = folder.resolve(), metadata.version("triton")
        self._theirs = self.folder / f"triton-{self.triton_version}"

    def launches_of(self, package: str, arch: str) -> tuple[list[Launch], list[str]]:
        """And what went wrong in collecting them."""
        try:
            versions = [metadata.version(each) for each in PACKAGES[package]]
        except metadata.PackageNotFoundError as error:
            return [], [f"{package} is left out, since {error.name} is not installed"]
        if package == "inductor":  # It is slow, and its kernels barely depend on the GPU.
            arch = "sm_90"
        workloads = ast.dump(ast.parse((_HERE / "workloads" / f"{package}.py").read_text()))
        path = self._theirs / f"{package}-{arch}-{digest([versions, workloads])}.json"
        if not path.exists():
            _child("collect", package, arch, str(path))
        found = json.loads(path.read_text())
        return [Launch(**each) for each in found["launches"]], found["problems"]

    def _path(self, launch: Launch, arch: str) -> Path:
        return self._theirs / arch / f"{launch.key}.json"

    def has(self, launch: Launch, arch: str) -> bool:
        return self._path(launch, arch).exists()

    def builds_of(self, launches: Sequence[Launch], arch: str) -> Iterator[Build]:
        missing = {str(self._path(each, arch)): asdict(each) for each in launches if not self.has(each, arch)}
        while missing := {path: each for path, each in missing.items() if not Path(path).exists()}:
            try:
                _child(
                    "theirs", given=json.dumps({"arch": arch, "cache": str(self.folder), "launches": missing})
                )
            except subprocess.CalledProcessError as error:
                if error.returncode != -signal.SIGABRT:
                    raise
                reached = next(path for path in map(Path, missing) if not path.exists())
                write(reached, json.dumps(asdict(Build(error="an assertion of its compiler fails"))))
        return (Build(**json.loads(self._path(each, arch).read_text())) for each in launches)
