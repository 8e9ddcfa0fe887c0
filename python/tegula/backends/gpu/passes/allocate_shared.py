"""Places buffers and scratch space in shared memory. Two of them share bytes only if never live together.

%a = tilegpu.alloc       => %a = tilegpu.alloc {tilegpu.offset = [0, 8192]}       (start and size)
... last use of %a          ...
%s = tilegpu.scratch 512    %s = tilegpu.scratch 512 {tilegpu.offset = [0, 512]}
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tegula import ir
from tegula.backends.gpu.chips import Chip
from tegula.backends.gpu.configuration import chip_of, operations_by_partition
from tegula.backends.gpu.layouts.encoding import bytes_of, columns_of, is_buffer, is_tmem
from tegula.backends.gpu.marks import KEPT, MULTICAST, OFFSET, OWNER, SHARED
from tegula.backends.gpu.passes.rewriting import root_of
from tegula.errors import OutOfResources

_PRIVATE_BYTES = 2 << 10
"""A kernel that needs no more in all reuses nothing, which saves the barrier before each reuse."""
_STAGGERED_BYTES = 8 << 10
"""Up to this, which costs no resident block, two exchanges in a row use different bytes for that reason."""
ALL_TENSOR_MEMORY = range(-1 << 16, 0)


@dataclass
class Block:
    size: int
    alignment: int
    first: float
    last: float
    partition: int = 0
    is_lent: bool = False
    """Whether other partitions use it meanwhile."""
    returned: float = math.inf
    """When the first partition last does. It is the last to see what the others put there."""
    offset: int = 0

    def outlasts(self, other: Block) -> bool:
        if self.partition == other.partition or not self.partition or not other.partition:
            return other.first <= self.last
        return other.first <= self.returned or other.is_lent or other.partition != 1


def _block_of(op: ir.AllocOp | ir.ScratchOp, chip: Chip, time: int, partition: int) -> Block:
    if isinstance(op, ir.ScratchOp):
        alignment = chip.bank_row_bytes if op.bytes >= chip.bank_row_bytes else chip.vector_bytes
        return Block(op.bytes, alignment, time, math.inf if KEPT in op.attributes else time, partition)
    size = columns_of(op.result) if is_tmem(op.result) else bytes_of(op.result)
    alignment = min(size, chip.buffer_alignment)
    if owner := ir.attribute_of(op, OWNER):
        return Block(size * op.slots, alignment, math.inf, 0, owner, is_lent=True)
    return Block(size * op.slots, alignment, time, time, partition)


def live_blocks(kernel: ir.FuncOp, stores_overlap: bool = False) -> dict[ir.Operation, Block]:
    """In both memories."""
    ops = [(op, partition.number) for partition, inside in operations_by_partition(kernel) for op in inside]
    starts, chip = {op: time for time, (op, _) in enumerate(ops)}, chip_of(kernel)
    blocks: dict[ir.Operation, Block] = {}
    for time, (op, partition) in enumerate(ops):
        if isinstance(op, (ir.AllocOp, ir.ScratchOp)):
            blocks[op] = _block_of(op, chip, time, partition)
        for buffer in filter(is_buffer, op.operands):
            block = blocks[ir.made_by(root_of(buffer), ir.SharedAllocation)]
            # A TMA store goes on reading its buffer during the next iteration, if nothing else needs it.
            is_kept = block.is_lent or (stores_overlap and isinstance(op, ir.TMAStoreOp))
            loops = [
                x for x in op.ancestors() if isinstance(x, ir.Loop) and (is_kept or starts[x] > block.first)
            ]
            first = starts[loops[-1]] if loops else time
            last = first + sum(1 for _ in ir.walk(loops[-1])) if loops else time
            if block.partition == partition:
                block.first, block.last = min(block.first, first), max(block.last, last)
            elif not block.is_lent:
                block.last = len(ops)
            elif partition == 1:
                block.returned = last
            if block.is_lent and MULTICAST in op.attributes:
                block.first = 0  # Another block may start to fill it at any time.
    return blocks


def place(blocks: Sequence[Block], apart: bool = False) -> int:
    """First fit, from the largest block down. Returns the room needed."""
    placed: list[Block] = []
    for block in sorted(blocks, key=lambda block: -block.size):
        for other in sorted(placed, key=lambda other: other.offset):
            overlap = other.offset < block.offset + block.size and block.offset < other.offset + other.size
            if overlap and (apart or (block.outlasts(other) and other.outlasts(block))):
                block.offset = -(-(other.offset + other.size) // block.alignment) * block.alignment
        placed.append(block)
    return max((block.offset + block.size for block in blocks), default=0)


def _staggered(blocks: dict[ir.Operation, Block]) -> dict[ir.Operation, Block]:
    """Each scratch space lasts through the next, whose barrier then also frees it."""
    spaces = {op: block for op, block in blocks.items() if isinstance(op, ir.ScratchOp)}
    return {
        op: replace(
            block,
            offset=0,
            last=next((x.last for x in spaces.values() if op in spaces and x.first > block.last), block.last),
        )
        for op, block in blocks.items()
    }


def allocate_shared(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    limit = chip_of(kernel).shared_bytes
    for stores_overlap in (True, False):
        blocks = {op: x for op, x in live_blocks(kernel, stores_overlap).items() if not is_tmem(op.result)}
        is_small = sum(block.size for block in blocks.values()) <= _PRIVATE_BYTES
        if (total := place(list(blocks.values()), apart=is_small)) <= limit:
            break
    else:
        raise OutOfResources(total, limit, "shared memory", "Reduce the block sizes or num_stages.")
    if not is_small and total <= _STAGGERED_BYTES:
        staggered = _staggered(blocks)
        if (room := place(list(staggered.values()))) <= _STAGGERED_BYTES:
            blocks, total = staggered, room
    for op, block in blocks.items():
        ir.set_attribute(op, OFFSET, [block.offset, block.size])
    ir.set_attribute(ir.module_op(module), SHARED, total)


def extent_of(buffer: ir.Value) -> range:
    """Of its allocation, once that is placed. Tensor memory counts as lying below shared memory."""
    start, size = ir.attribute_of(ir.made_by(root_of(buffer), ir.SharedAllocation), OFFSET)
    start += ALL_TENSOR_MEMORY.start if is_tmem(buffer) else 0
    return range(start, start + size)


def extents_overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
