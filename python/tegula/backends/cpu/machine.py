"""The CPU that code is made for: the host, or a narrower or foreign one."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tegula.backends import llvm
from tegula.errors import SettingError

_SSE = frozenset({"cx16", "sse2", "ssse3", "sse4.1", "sse4.2"})
_AVX2 = _SSE | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}
# name: (architecture, LLVM's CPU, features)
_LEVELS = {
    "sse4": ("x86_64", "x86-64-v2", _SSE),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx512": ("x86_64", "x86-64-v4", _AVX512),
    "neon": ("aarch64", "generic", frozenset({"neon"})),
}


class Caches(NamedTuple):
    """Sizes in bytes. The defaults are for a CPU that is not at hand, or that does not tell."""

    second: int = 1 << 20
    last: int = 32 << 20


@functools.cache
def host_caches() -> Caches:
    folder = Path("/sys/devices/system/cpu/cpu0/cache")
    sizes = {
        int(size.with_name("level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in folder.glob("index*/size")
    }
    return Caches(sizes[2], sizes[max(sizes)]) if 2 in sizes else Caches()


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()
    """Features that LLVM would assume of `cpu`, but that this one has switched off."""
    caches: Caches = field(default_factory=Caches)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.features >= _AVX512 else 32 if self.features >= _AVX2 else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def has_vnni(self) -> bool:
        return {64: "avx512vnni", 32: "avxvnni"}.get(self.vector_bytes) in self.features

    @property
    def prefetches_fill_first_cache(self) -> bool:
        """Whichever level they ask for."""
        return self.cpu in ("znver1", "znver2", "znver3")

    @property
    def feature_string(self) -> str:
        return ",".join(sorted([f"+{name}" for name in self.features] + [f"-{name}" for name in self.absent]))

    def for_llvm(self) -> Any:
        return llvm.load().Machine(self.triple, self.cpu, self.feature_string)

    def runs_here(self) -> bool:
        return not find_machine("").lacks(self.triple, self.features)

    def lacks(self, triple: str, features: Iterable[str]) -> str:
        """What keeps this CPU from running code that was made for another; empty if nothing does."""
        architecture = triple.partition("-")[0]
        if architecture != self.triple.partition("-")[0]:
            return f"the {architecture} architecture"
        return ", ".join(sorted(set(features) - self.features))


@functools.cache
def find_machine(level: str) -> Machine:
    """The host for an empty `level`, else any CPU with "sse4", "avx2", "avx512" or "neon"."""
    if not level:
        host = llvm.load().host_machine()
        flags = host.features.split(",")
        present, absent = (frozenset(flag[1:] for flag in flags if flag[:1] == sign) for sign in "+-")
        return Machine(host.triple, host.cpu, present, absent)
    if level not in _LEVELS:
        raise SettingError(f"unknown CPU features {level!r}: expected one of {', '.join(_LEVELS)}")
    architecture, cpu, features = _LEVELS[level]
    return Machine(f"{architecture}-unknown-linux-gnu", cpu, features)
