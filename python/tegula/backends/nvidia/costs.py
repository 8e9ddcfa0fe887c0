"""What a compiled kernel spends besides its own arithmetic, by source line.

Unlike a missed fast path, a cost may be the price of a good choice: a fast matmul has barriers and few warps.
They are read from the finished `tilegpu` stage when someone asks, so no compile pays for them.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import operations_by_partition, partition_of
from tegula.backends.gpu.layouts.encoding import LayoutReader, is_buffer
from tegula.backends.gpu.marks import OFFSET, REPEATS
from tegula.backends.gpu.passes.rewriting import root_of
from tegula.backends.gpu.remarks import user_line
from tegula.backends.interface import Metadata
from tegula.backends.nvidia.architectures import LANES, architecture_named
from tegula.backends.nvidia.lowering.bank_conflicts import Conflicts, conflicts_of
from tegula.backends.nvidia.occupancy import REGISTERS, SHARED_MEMORY, Occupancy

_BARRIER_SLOTS = 20
"""A guess at the instructions that a warp could have issued while it waited. It only orders the costs."""
_DIVISION_SLOTS = {32: 20, 64: 70}
"""Roughly, by its bits, the instructions of an integer division, for which a GPU has none of its own."""
_FEWEST_MOVED = 8
"""Of a thread's elements. Fewer are the totals of a reduction, or as cheap."""


class Cost(NamedTuple):
    file: str
    line: int
    kind: str
    reason: str
    amount: int
    """Extra passes over shared memory, barriers, each thread's elements or bytes, or resident blocks."""
    rank: tuple[int, float]
    """How many loops it is in, and a rough count of the instructions that it is worth to one warp."""


def _loops(op: ir.Operation) -> list[ir.Loop]:
    """Those that run it in every iteration, from the innermost: none if it is on a branch inside a loop."""
    around = [outer for outer in op.ancestors() if isinstance(outer, (ir.Loop, ir.IfOp))]
    while around and isinstance(around[-1], ir.IfOp):
        around.pop()
    loops = [outer for outer in around if isinstance(outer, ir.Loop)]
    return loops if len(loops) == len(around) else []


def _repeated(op: ir.Operation) -> tuple[ir.Loop | None, str]:
    """The innermost loop around it, and how often that runs it."""
    loop = next((outer for outer in op.ancestors() if isinstance(outer, ir.Loop)), None)
    return loop, "every iteration" if _loops(op) else "an iteration that takes its branches"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _tile(value: ir.Value) -> str:
    element, shape = ir.element_of(value), "x".join(map(str, ir.shape_of(value)))
    return f"{shape} tile of {'pointers' if ir.is_pointer(element) else element}"


def _bank_conflicts(kernel: ir.FuncOp) -> Iterator[Cost]:
    for partition, ops in operations_by_partition(kernel):
        layout_of, found = LayoutReader(partition), defaultdict[tuple[str, int, int], list[Conflicts]](list)
        for op in ops:
            if (conflicts := conflicts_of(op, layout_of)).extra:
                found[(*user_line(op), len(_loops(op)))].append(conflicts)
        for (file, line, depth), each in found.items():
            extra, ways = sum(one.extra for one in each), max(one.ways for one in each)
            reason = (
                f"up to {ways} lanes want one bank of shared memory, which costs a block {extra} more passes"
            )
            reason += " in every iteration" * bool(depth)
            yield Cost(file, line, "bank conflicts", reason, extra, (depth, extra / partition.num_warps))


def _purpose(barrier: ir.SyncOp) -> str:
    """A barrier stands just before the access that needs it."""
    later = ir.operations_of(barrier.block)
    access = later[later.index(barrier) + 1]
    if isinstance(access, ir.ScratchAccess):
        return "passing a tile between warps"
    if isinstance(access, ir.SharedAccess):
        return "a buffer in shared memory"
    return "the order of global accesses" if isinstance(access, ir.GlobalAccess) else "what follows"


def _barriers(kernel: ir.FuncOp) -> Iterator[Cost]:
    found = defaultdict[tuple[ir.Loop, str], list[ir.SyncOp]](list)
    for barrier in ir.find(kernel, ir.SyncOp):
        loop, when = _repeated(barrier)
        if loop is not None:
            found[loop, when].append(barrier)
    for (loop, when), barriers in found.items():
        uses = Counter((user_line(each)[1], _purpose(each)) for each in barriers)
        listed = ", ".join(f"{count} for {why} at line {line}" for (line, why), count in sorted(uses.items()))
        reason = f"{when} waits at {_count(len(barriers), 'barrier')}: {listed}"
        rank = len(_loops(barriers[0])), _BARRIER_SLOTS * len(barriers)
        yield Cost(*user_line(loop), "barriers in a loop", reason, len(barriers), rank)


def _feeds_dot(value: ir.Value) -> bool:
    return any(
        isinstance(user, ir.DotLike)
        or (isinstance(user, (ir.BufferView, ir.ReadOp, ir.ConvertOp)) and _feeds_dot(user.result))
        for user in ir.users_of(value)
    )


def _operands_through_registers(kernel: ir.FuncOp) -> Iterator[Cost]:
    for write in ir.find(kernel, ir.WriteOp):
        loop, when = _repeated(write)
        if loop is not None and _feeds_dot(root_of(write.buffer)):
            producer = ir.producer_of(write.value)
            if isinstance(producer, ir.GlobalAccess):
                why = f"its load at line {user_line(producer)[1]} is not an asynchronous copy"
            elif isinstance(producer, ir.ReadOp):
                why = "the dot needs it in another order than it was copied in"
            else:
                why = f"it is computed at line {user_line(producer or write)[1]}"
            held = _held(write, write.value)
            reason = f"{when} stores a {_tile(write.value)} to shared memory for the dot, since {why}"
            yield Cost(
                *user_line(write), "operand through registers", reason, held, (len(_loops(write)), held)
            )


def _held(op: ir.Operation, tile: ir.Value) -> int:
    return len(LayoutReader(partition_of(op))(tile).registers)


def _divisions(kernel: ir.FuncOp) -> Iterator[Cost]:
    for op in ir.find(kernel, ir.Division):
        if ir.shape_of(op.result) and ir.constant_of(op.rhs) is None and (held := _held(op, op.result)) > 1:
            count = held // math.prod(ir.attribute_of(op, REPEATS, ())) or 1
            slots = count * _DIVISION_SLOTS[max(32, ir.bit_width(ir.element_of(op.result)))]
            reason = (
                f"each thread divides up to {_count(count, 'element')} by a run-time number, in about "
                f"{slots // count} instructions each; a tl.constexpr divisor takes a few"
            )
            yield Cost(*user_line(op), "integer division", reason, count, (len(_loops(op)), slots))


def _exchanges(kernel: ir.FuncOp) -> Iterator[Cost]:
    for op in ir.find(kernel, ir.PutOp):
        if not op.round and (held := _held(op, op.value)) >= _FEWEST_MOVED:
            reason = (
                f"a {_tile(op.value)} passes through shared memory, since other threads need its elements"
            )
            rank = len(_loops(op)), held + _BARRIER_SLOTS
            yield Cost(*user_line(op), "tile changes threads", reason, held, rank)


def _largest_buffer(kernel: ir.FuncOp) -> tuple[ir.Operation, str]:
    def bytes_at(op: ir.Operation) -> int:
        return ir.attribute_of(op, OFFSET)[1]

    def first_use(op: ir.Operation) -> ir.Operation:
        """A ring is allocated at its loop's line, and filled at its load's."""
        uses = (
            x
            for x in ir.find(kernel, ir.SharedAccess)
            if op.result in map(root_of, filter(is_buffer, x.operands))
        )
        return next(uses, op)

    largest = max(ir.find(kernel, ir.SharedAllocation), key=bytes_at)
    slots = largest.slots if isinstance(largest, ir.AllocOp) else 1
    ring = f", as a ring of {slots} tiles that fewer num_stages would shorten" * (slots > 1)
    return first_use(largest), f"{bytes_at(largest)} are for this line{ring}"


def _largest_tile(kernel: ir.FuncOp) -> tuple[ir.Operation, str]:
    """Of those that are loaded or multiplied, which a thread holds whole. The rest may never be."""
    sizes = [
        (len(LayoutReader(partition)(op.result).registers) * ir.size_of(ir.element_of(op.result)) // 4, op)
        for partition, ops in operations_by_partition(kernel)
        for op in ops
        if isinstance(op, (ir.DotLike, ir.LoadOp, ir.ReadOp, ir.GetOp)) and ir.shape_of(op.result)
    ]
    if not sizes:
        return kernel, "it loads no tile"
    registers, op = max(sizes, key=lambda each: each[0])
    return op, f"this line's {_tile(op.result)} takes {registers}, and more warps would share it out"


def _spills(kernel: ir.FuncOp, spilled: int) -> Iterator[Cost]:
    if spilled:
        op, share = _largest_tile(kernel)
        reason = f"each thread keeps {spilled} bytes in memory for want of registers; {share}"
        yield Cost(*user_line(op), "spilled registers", reason, spilled, (len(_loops(op)), spilled / 2))


def _low_occupancy(kernel: ir.FuncOp, occupancy: Occupancy) -> Iterator[Cost]:
    """Only below half of the warps, since more seldom hide more latency."""
    if 2 * occupancy.blocks * occupancy.block_warps >= occupancy.most_warps:
        return
    for resource, used, find in (
        (REGISTERS, f"a thread has {occupancy.registers} registers", _largest_tile),
        (SHARED_MEMORY, f"a block has {occupancy.shared} bytes of shared memory", _largest_buffer),
    ):
        if resource in occupancy.limits:
            (op, share), room = find(kernel), occupancy.room_for_one_more(resource)
            reason = f"{used}, and at most {room} would let another block in; {share}"
            yield Cost(*user_line(op), "low occupancy", reason, occupancy.blocks, (1, 0))


def occupancy_of(metadata: Metadata) -> Occupancy:
    assert metadata.gpu is not None
    architecture, warps = architecture_named(metadata.target.architecture), metadata.gpu.threads // LANES
    columns = metadata.backend.get("tensor_columns", 0)
    return Occupancy(architecture, warps, metadata.backend["registers"], metadata.shared, columns)


def costs_of(metadata: Metadata, tilegpu: str) -> list[Cost]:
    """The largest first."""
    with ir.context():
        module = ir.parse_module(tilegpu)
        kernel = ir.kernel_of(module)
        found = [*_bank_conflicts(kernel), *_barriers(kernel), *_operands_through_registers(kernel)]
        found += [*_divisions(kernel), *_exchanges(kernel), *_spills(kernel, metadata.backend["spill_bytes"])]
        found += _low_occupancy(kernel, occupancy_of(metadata))
    return sorted(dict.fromkeys(found), key=lambda cost: cost.rank, reverse=True)
