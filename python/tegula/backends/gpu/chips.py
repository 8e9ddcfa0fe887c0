"""What the shared passes may ask of a GPU."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tegula.backends.interface import Backend

if TYPE_CHECKING:
    from tegula import ir
    from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape, SharedLayout


@dataclass(frozen=True)
class Chip(abc.ABC):
    lanes: int
    """The threads of a warp."""
    shared_bytes: int
    """The most that one block may ask for."""
    thread_registers: int
    block_registers: int
    vector_bytes: int
    """The widest access of one thread."""
    sector_bytes: int
    """The least that global memory moves."""
    line_bytes: int
    """Of its cache. A warp gains nothing from reading more than that in one piece."""
    bank_row_bytes: int
    """One 4-byte word in each bank of shared memory."""
    buffer_alignment: int
    """In bytes. The pattern of `buffer_layout` repeats after it."""
    smallest_copy: int
    """The bytes of the narrowest asynchronous copy."""
    smallest_shuffled: int
    """The bytes of the narrowest element that a conversion may move by shuffles."""

    group_warps: ClassVar[int] = 4
    """A warp of each scheduler. They get their registers together."""

    @property
    def can_specialize(self) -> bool:
        """Whether it has mbarriers, through which partitions hand buffers to each other."""
        return False

    @property
    def moves_registers(self) -> bool:
        """Whether one partition can give registers to another."""
        return False

    @property
    def cluster_blocks(self) -> int:
        """The most blocks that can run one program, and reach each other's shared memory."""
        return 1

    @property
    def multicasts(self) -> bool:
        """Whether its copy engine can fill a buffer in each block of a cluster at once."""
        return False

    @property
    def tensor_columns(self) -> int:
        """Of its tensor memory, if it has any."""
        return 0

    @property
    def lane_bits(self) -> int:
        return self.lanes.bit_length() - 1

    def register_budget(self, num_warps: int) -> int:
        """The most registers that each thread of a block can have."""
        warps = -(-num_warps // self.group_warps) * self.group_warps
        return min(self.thread_registers, self.block_registers // (self.lanes * warps))

    def consumer_warps(self, dots: Sequence[ir.DotLike], num_warps: int) -> int:
        """How many run the dots of a specialised kernel that was given `num_warps`."""
        return num_warps

    def tmem_layout(self, shape: Shape, size: int, num_warps: int) -> RegisterLayout:
        """In which a matrix of `size`-byte elements passes between tensor memory and registers."""
        raise NotImplementedError("a chip with tensor memory gives this")

    @abc.abstractmethod
    def atomic_length(self, op: ir.Atomic) -> int:
        """How many neighbouring elements one instruction can update."""

    @abc.abstractmethod
    def buffer_layout(self, shape: Shape, size: int, axis: int) -> SharedLayout:
        """For a tile of `size`-byte elements that is copied along `axis`, and that a dot may then read."""

    @abc.abstractmethod
    def dot_layouts(self, op: ir.TensorCoreDot) -> list[RegisterLayout]:
        """Those of the operands that are in registers. The result has the accumulator's."""


class GpuBackend(Backend):
    @abc.abstractmethod
    def chip(self) -> Chip:
        """This may load MLIR."""
