"""NVIDIA's assembler, disassembler and math library, from their wheels or the user's toolkit."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tegula import settings
from tegula.backends.nvidia.architectures import OLDEST_CUDA, Architecture
from tegula.errors import AssemblerError, ToolchainError

_ADVICE = "Install it with `pip install 'tegula[cuda]'`, or set CUDA_HOME to a CUDA toolkit."
_MALLOC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.tcache_count=60000"
"""ptxas makes many small objects. With these it has a quarter of the page faults, and a sixth less time."""


class Assembled(NamedTuple):
    cubin: bytes
    usage: dict[str, int]
    warnings: list[str]


def program(name: str) -> str:
    if name == "ptxas" and settings.ptxas_path:
        return os.fspath(settings.ptxas_path)
    from cuda import pathfinder

    if (path := pathfinder.find_nvidia_binary_utility(name)) is None:
        raise ToolchainError(f"{name} was not found. {_ADVICE}")
    return str(path)


def libdevice() -> str:
    return os.fspath(settings.libdevice_path or _installed_libdevice())


@functools.cache
def _installed_libdevice() -> str:
    from cuda import pathfinder

    try:
        return str(pathfinder.find_bitcode_lib("device"))
    except pathfinder.BitcodeLibNotFoundError:
        raise ToolchainError(f"libdevice was not found. {_ADVICE}") from None


def _run(path: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    tunables = ":".join(filter(None, [_MALLOC_TUNABLES, os.environ.get("GLIBC_TUNABLES")]))
    environment = os.environ | {"GLIBC_TUNABLES": tunables}
    try:
        return subprocess.run(
            [path, *arguments], capture_output=True, text=True, errors="replace", check=False, env=environment
        )
    except OSError as error:
        raise ToolchainError(f"{path} does not run: {error}. {_ADVICE}") from None


def version(name: str) -> str:
    return _version_of(program(name))


@functools.cache
def _version_of(path: str) -> str:
    if not (found := re.search(r"V(\d+\.\d+\.\d+)", _run(path, "--version").stdout)):
        raise ToolchainError(f"{path} does not report a version. {_ADVICE}")
    return found[1]


def release_of(path: str) -> tuple[int, ...]:
    return tuple(map(int, _version_of(path).split(".")))


def check_ptxas(architecture: Architecture) -> None:
    found = release_of(program("ptxas"))
    if found < architecture.oldest_cuda:
        reason = "miscompiles some kernels" if found < OLDEST_CUDA else "does not know that chip"
        raise ToolchainError(
            "sm_{} needs ptxas {}.{} or later".format(architecture.sm, *architecture.oldest_cuda)
            + f", but {program('ptxas')} is {version('ptxas')}, which {reason}. "
            "Run `pip install --upgrade nvidia-cuda-nvcc`, or name a newer one in TEGULA_PTXAS_PATH."
        )


def _with_version_asked_for(ptx: str, log: str) -> str:
    """Our own code needs only the oldest PTX. Inline assembly may use all that this ptxas knows."""
    asked = [(int(major), int(minor)) for major, minor in re.findall(r"PTX ISA \.version (\d+)\.(\d+)", log)]
    if not asked:
        return ptx
    return re.sub(r"^\.version .*", ".version {}.{}".format(*max(asked)), ptx, count=1, flags=re.M)


def assemble(ptx: str, processor: str, flags: Sequence[str] = ()) -> Assembled:
    with tempfile.TemporaryDirectory(prefix="tegula-") as folder:
        source, output = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        done = _run(program("ptxas"), "-v", "-lineinfo", f"-arch={processor}", *flags, source, "-o", output)
        log = done.stderr.replace(str(source), "kernel.ptx")
        if done.returncode or not output.exists():
            if (newer := _with_version_asked_for(ptx, log)) != ptx:
                return assemble(newer, processor, flags)
            raise AssemblerError(f"ptxas {version('ptxas')} refused the kernel:\n{log.strip()}")
        patterns = {
            "registers": r"Used (\d+) registers",
            "spill_bytes": r"(\d+) bytes spill stores",
            "local_bytes": r"(\d+) bytes stack frame",
            "constant_bytes": r"(\d+) bytes cmem\[3\]",
        }
        usage = {
            name: max(map(int, re.findall(pattern, log)), default=0) for name, pattern in patterns.items()
        }
        warnings = [line.split(":", 1)[-1].strip() for line in log.splitlines() if "Performance Loss" in line]
        return Assembled(output.read_bytes(), usage, warnings)


def disassemble(cubin: bytes, *flags: str) -> str:
    with tempfile.TemporaryDirectory(prefix="tegula-") as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        done = _run(program("nvdisasm"), *flags, path)
    if done.returncode:
        raise ToolchainError(f"nvdisasm failed: {done.stderr.strip()}")
    return done.stdout
