"""What the compiler needs to know about each NVIDIA architecture."""

from __future__ import annotations

from typing import NamedTuple

from tegula.errors import SettingError

MAX_THREADS = 1024
MAX_REGISTERS = 255
_REGISTERS_PER_BLOCK = 64 << 10


def register_budget(num_warps: int) -> int:
    """The most registers that each thread of a block can have."""
    return min(MAX_REGISTERS, _REGISTERS_PER_BLOCK // (32 * num_warps))


class Architecture(NamedTuple):
    sm: int
    shared_bytes: int
    """The most that one block may ask for."""
    ptx_version: int
    """The lowest that has every instruction that we use on it."""

    @property
    def has_wgmma(self) -> bool:
        return self.sm == 90

    @property
    def has_tma(self) -> bool:
        return self.sm >= 90

    @property
    def builds_tensor_maps(self) -> bool:
        """`tensormap.replace` exists only in targets such as sm_90a, whose code runs on no later chip."""
        return self.processor.endswith("a")

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89

    @property
    def has_fp8_mma(self) -> bool:
        """Hopper multiplies fp8 only by wgmma."""
        return self.has_fp8 and not self.has_wgmma

    @property
    def processor(self) -> str:
        return f"sm_{self.sm}{'a' if self.has_wgmma else ''}"


ARCHITECTURES = {
    each.sm: each
    for each in (
        Architecture(80, 163 << 10, 75),
        Architecture(86, 99 << 10, 75),
        Architecture(87, 163 << 10, 75),
        Architecture(89, 99 << 10, 84),
        Architecture(90, 227 << 10, 83),
        Architecture(100, 227 << 10, 86),
        Architecture(103, 227 << 10, 88),
        Architecture(110, 227 << 10, 90),
        Architecture(120, 99 << 10, 87),
        Architecture(121, 99 << 10, 88),
    )
}


def architecture_named(name: str) -> Architecture:
    known = {f"sm_{sm}": each for sm, each in ARCHITECTURES.items()}
    if (found := known.get(name.removesuffix("a"))) is None:
        raise SettingError(f"unknown GPU architecture {name!r}: write cuda: and one of {', '.join(known)}")
    return found
