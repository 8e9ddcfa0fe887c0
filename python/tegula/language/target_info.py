"""What the kernel is being compiled for. Each answer is a compile-time value, and the host may ask too."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tegula.language.tiles import constant_int
from tegula.language.tracing import active, builtin
from tegula.targets import WARP_SIZE, Target


class TargetInfo(NamedTuple):
    """With the fields of Triton's `GPUTarget`."""

    backend: str
    """One of "cuda", "cpu" and "interpret"."""
    arch: int
    """The compute capability, such as 90; otherwise 0."""
    warp_size: int


find_default: list[Callable[[], Target]] = []
"""The runtime puts here how it finds the target for code outside a kernel, which takes a look at the GPUs."""


@builtin
def current_target() -> TargetInfo:
    """The kernel's target. On the host: the forced one, or else the current GPU, or else the CPU."""
    target = compiling.target if (compiling := active.get(None)) else find_default[0]()
    return TargetInfo(target.backend, target.capability, WARP_SIZE if target.is_gpu else 1)


@builtin
def is_cuda() -> bool:
    """Whether the target is an NVIDIA GPU, real or simulated."""
    return current_target().backend == "cuda"


@builtin
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether the target is an NVIDIA GPU of at least this compute capability."""
    return is_cuda() and current_target().arch >= constant_int(major, "major") * 10 + constant_int(
        minor, "minor"
    )


@builtin
def is_hip() -> bool:
    """False: there is no AMD target."""
    return False


is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_hip
