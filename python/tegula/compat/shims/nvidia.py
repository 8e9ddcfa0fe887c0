"""What libraries ask of `triton.backends.nvidia` and `triton.tools.disasm`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda import pathfinder
from tegula.backends.nvidia import toolchain
from tegula.compat.shims import knobs
from tegula.errors import SettingError, ToolchainError

# The bits of K in one tensor-core instruction.
_DEPTH_BITS = 256

libraries = ["libcuda.so.1"]
dirname = os.path.dirname(toolchain.__file__)
include_dirs = list(filter(None, [pathfinder.find_nvidia_header_directory("cudart")]))
try:
    libdevice_dir = os.path.dirname(toolchain.libdevice())
except ToolchainError:  # The module must import without the `cuda` extra too.
    libdevice_dir = dirname


def min_dot_size(target: Any) -> Callable[[Any, Any], tuple[int, int, int]]:
    """A dot may have any size here, but with a smaller K than this the tensor cores work on padding."""
    return lambda lhs_type, rhs_type: (1, 1, _DEPTH_BITS // max(8, lhs_type.scalar.primitive_bitwidth))


def get_ptxas(arch: int) -> Any:
    return knobs.nvidia.ptxas


def get_ptxas_version(arch: int = 80) -> str:
    """In the words of `ptxas --version`."""
    return f"Cuda compilation tools, release {get_ptxas(arch).version}, V{toolchain.version('ptxas')}\n"


def ptx_get_version(cuda_version: str) -> int:
    """The newest PTX of a CUDA release, such as 90 for "13.0"."""
    major, minor = map(int, cuda_version.split("."))
    if major < 10:
        raise SettingError(f"CUDA {cuda_version} is too old")
    if major == 12:
        return 80 + minor - (minor >= 6)  # 12.6 brought no new PTX.
    return {10: 63, 11: 70}.get(major, 10 * major - 40) + minor


def get_ptx_version_from_options(options: Any, arch: int) -> int:
    return int(options.ptx_version or ptx_get_version(get_ptxas(arch).version))


def sm_arch_from_capability(capability: int) -> str:
    return f"sm_{capability}{'a' * (capability >= 90)}"


def file_hash(path: str | os.PathLike[str]) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def libcuda_dirs() -> list[str]:
    """The folder of the CUDA driver, to link against."""
    return [
        knobs.nvidia.libcuda_path
        or str(Path(str(pathfinder.load_nvidia_dynamic_lib("cuda").abs_path)).parent)
    ]


def library_dirs() -> list[str]:
    return [libdevice_dir, *libcuda_dirs()]


def path_to_cuobjdump() -> str:
    return toolchain.program("cuobjdump")


def get_sass(cubin_asm: bytes, fun: str | None = None) -> str:
    """In the notation of nvdisasm."""
    listing = toolchain.disassemble(cubin_asm, "--print-code")
    if fun is None:
        return listing
    for section in listing.split("//---------------------"):
        if section.split()[:1] == [f".text.{fun}"]:
            return section.partition("\n")[2]
    raise SettingError(f"the cubin has no function named {fun!r}")


def extract(file_path: str | os.PathLike[str], fun: str | None) -> str:
    return get_sass(Path(file_path).read_bytes(), fun)
