"""How many blocks of a kernel one multiprocessor holds, and which resource decides that."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tegula.backends.nvidia.architectures import LANES, TMEM_COLUMNS, Architecture

_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 16 << 10
_REGISTER_STEP, _SHARED_STEP = 8, 128
_RESERVED_BYTES = 1 << 10
"""The shared memory that the driver adds to each block."""
_MOST_WARPS_AND_BLOCKS = {
    **dict.fromkeys((80, 90, 100, 103), (64, 32)),
    **dict.fromkeys((86, 87, 88), (48, 16)),
    **dict.fromkeys((89, 110, 120, 121), (48, 24)),
    107: (32, 16),
}
REGISTERS, SHARED_MEMORY = "registers", "shared memory"


class Occupancy(NamedTuple):
    architecture: Architecture
    block_warps: int
    registers: int
    shared: int
    tensor_columns: int = 0

    @property
    def most_warps(self) -> int:
        return _MOST_WARPS_AND_BLOCKS[self.architecture.sm][0]

    @property
    def allowed(self) -> dict[str, int]:
        """The blocks that each resource has room for."""
        registers = -(-max(1, self.registers) // _REGISTER_STEP) * _REGISTER_STEP
        shared = -(-self.shared // _SHARED_STEP) * _SHARED_STEP + _RESERVED_BYTES
        return {
            "threads": self.most_warps // self.block_warps,
            "its slots for blocks": _MOST_WARPS_AND_BLOCKS[self.architecture.sm][1],
            REGISTERS: _SCHEDULER_REGISTERS // (LANES * registers) * _SCHEDULERS // self.block_warps,
            SHARED_MEMORY: (self.architecture.shared_bytes + _RESERVED_BYTES) // shared,
        } | ({"tensor memory": TMEM_COLUMNS // self.tensor_columns} if self.tensor_columns else {})

    @property
    def blocks(self) -> int:
        return min(self.allowed.values())

    @property
    def limits(self) -> list[str]:
        return [resource for resource, blocks in self.allowed.items() if blocks == self.blocks]

    def room_for_one_more(self, resource: str) -> int:
        """The most registers of a thread, or bytes of a block, that would let one more block in."""
        if resource == REGISTERS:
            warps = -(-(self.blocks + 1) * self.block_warps // _SCHEDULERS)
            return _SCHEDULER_REGISTERS // (warps * LANES) // _REGISTER_STEP * _REGISTER_STEP
        share = (self.architecture.shared_bytes + _RESERVED_BYTES) // (self.blocks + 1)
        return share // _SHARED_STEP * _SHARED_STEP - _RESERVED_BYTES


@functools.lru_cache(maxsize=256)
def register_steps(architecture: Architecture, warps: int, shared: int, limit: int) -> dict[int, int]:
    """The most registers, up to `limit`, for each number of resident blocks, and that number. They ascend."""
    counts = [*range(_REGISTER_STEP, limit, _REGISTER_STEP), limit]
    most = {Occupancy(architecture, warps, count, shared).blocks: count for count in counts}
    return {count: blocks for blocks, count in most.items()}
