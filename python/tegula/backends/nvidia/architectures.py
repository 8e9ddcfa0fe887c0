"""What the compiler needs to know about each NVIDIA architecture."""

from __future__ import annotations

from typing import NamedTuple

from tegula.errors import SettingError

OLDEST_CUDA = 13, 0
"""Of ptxas and of the driver. docs/toolchain-bugs.md lists the wrong code that earlier ones make."""
MAX_THREADS = 1024
LANES = 32
TMEM_COLUMNS = 512

PIECE_BYTES = 16
"""TMA moves whole, aligned pieces of this size."""
MOST_ELEMENTS, STRIDE_LIMIT = 1 << 31, 1 << 40
"""A tensor map's sizes go from 1 to the first, and its strides from 0 to under the second, in bytes."""
TENSOR_MAP_BYTES = 128


class Architecture(NamedTuple):
    sm: int
    shared_bytes: int
    """The most that one block may ask for."""
    oldest_cuda: tuple[int, int] = OLDEST_CUDA
    """The first version whose ptxas we use for it."""

    @property
    def ptx_version(self) -> int:
        """That of `OLDEST_CUDA`, so that an older driver refuses our PTX wherever it is taken."""
        return 90

    @property
    def has_wgmma(self) -> bool:
        return self.sm == 90

    @property
    def has_tcgen05(self) -> bool:
        return self.sm in (100, 103, 110)

    @property
    def has_scaled_mma(self) -> bool:
        """`mma.sync` with a scale for each block."""
        return self.sm in (120, 121)

    @property
    def gathers_rows(self) -> bool:
        """By TMA, four at a time (PTX ISA, "cp.async.bulk.tensor")."""
        return self.sm >= 100

    @property
    def scatters_rows(self) -> bool:
        return self.has_tcgen05

    @property
    def has_tma(self) -> bool:
        return self.sm >= 90

    @property
    def cluster_blocks(self) -> int:
        """CUDA calls this size portable."""
        return 8 if self.sm >= 90 else 1

    @property
    def multicasts(self) -> bool:
        """The PTX ISA warns that `.multicast::cluster` is slow on the others."""
        return self.has_wgmma or self.has_tcgen05

    @property
    def builds_tensor_maps(self) -> bool:
        """`tensormap.replace` exists only in targets such as sm_90a, whose code runs on no later chip."""
        return self.processor.endswith("a")

    @property
    def moves_registers(self) -> bool:
        """Between the warps of a block, by `setmaxnreg`. It needs such a target too."""
        return self.processor.endswith("a")

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89

    @property
    def has_fp8_mma(self) -> bool:
        """Hopper multiplies fp8 only by wgmma."""
        return self.has_fp8 and not self.has_wgmma

    @property
    def has_narrow_fp8_sums(self) -> bool:
        """Ada's and Hopper's tensor cores keep about 14 bits of a sum of fp8 products."""
        return self.sm in (89, 90)

    @property
    def processor(self) -> str:
        return f"sm_{self.sm}{'a' if self.sm >= 90 and self.sm != 107 else ''}"

    @property
    def ptx_target(self) -> str:
        """LLVM 22 does not know sm_107, which has all that we use of sm_100."""
        return "sm_100" if self.sm == 107 else self.processor


ARCHITECTURES = {
    each.sm: each
    for each in (
        Architecture(80, 163 << 10),
        Architecture(86, 99 << 10),
        Architecture(87, 163 << 10),
        Architecture(88, 99 << 10),
        Architecture(89, 99 << 10),
        Architecture(90, 227 << 10),
        Architecture(100, 227 << 10),
        Architecture(103, 227 << 10),
        Architecture(107, 227 << 10, oldest_cuda=(13, 4)),
        Architecture(110, 227 << 10),
        Architecture(120, 99 << 10),
        Architecture(121, 99 << 10),
    )
}


def architecture_named(name: str) -> Architecture:
    known = {f"sm_{sm}": each for sm, each in ARCHITECTURES.items()}
    if (found := known.get(name.removesuffix("a"))) is None:
        raise SettingError(f"unknown GPU architecture {name!r}: write cuda: and one of {', '.join(known)}")
    return found
