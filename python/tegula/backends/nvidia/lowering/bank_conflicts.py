"""Counts the bank conflicts of the instructions that an access to shared memory is lowered to.

The reads of a dot by FMA, and the accesses whose addresses are data, as in a gather, are not counted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, image, span
from tegula.backends.gpu.layouts.encoding import LayoutReader, contents_of
from tegula.backends.gpu.layouts.linear import RegisterLayout, SharedLayout
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.lowering.accesses import vector_of
from tegula.backends.nvidia.lowering.transfers import _choose_form, in_whole_words

_BANK_BYTES, _ROW_BYTES = 4, 128
_MATRIX_ROWS, _MATRIX_ROW_BYTES = 8, 16


class Conflicts(NamedTuple):
    extra: int = 0
    """Passes beyond those without conflicts, summed over the warps, each time that the operation runs."""
    ways: int = 1
    """The most passes that take the place of one."""


def _of_instruction(addresses: Mapping[int, int], size: int) -> Conflicts:
    """From each active lane's address. A pass serves one row of the banks, so wide accesses take turns."""
    size = max(size, _BANK_BYTES)
    together, depths = _ROW_BYTES // size, [1]
    for first in range(0, LANES, together):
        units = {address // size for lane, address in addresses.items() if first <= lane < first + together}
        depths.append(max(Counter(unit % together for unit in units).values(), default=1))
    return Conflicts(sum(depths) - len(depths), max(depths))


def _of_linear(
    memory: SharedLayout, size: int, threads: Sequence[int], width: int, count: int, idle: int
) -> Conflicts:
    """Of `count` instructions. A thread with a bit of `idle` takes no part.

    The addresses of the other warps and instructions differ by an XOR, which only renames the banks.
    """
    offsets = [memory.offset(basis) * size for basis in threads]
    one = _of_instruction({lane: image(offsets, lane) for lane in range(LANES) if not lane & idle}, width)
    warps = (1 << len(threads)) // LANES >> (idle // LANES).bit_count()
    return Conflicts(one.extra * count * warps, one.ways)


def _of_transfer(
    op: ir.Operation, layout: RegisterLayout, memory: SharedLayout, size: int, writes: bool
) -> Conflicts:
    rounds, turn = (op.rounds, op.round) if isinstance(op, ir.ByRounds) else (0, 0)
    matrices = not writes or (architecture_of(op).sm >= 90 and not layout.copy_mask)
    layout = layout if writes or rounds else in_whole_words(layout, memory, size)
    form = _choose_form(layout, memory, size, rounds, matrices)
    moved, idle = span(form.registers)[-1], layout.copy_mask if writes else 0
    registers = span(bits_of(layout.register_mask)) if writes else layout.registers
    count = sum(not register & moved and register & rounds == turn for register in registers)
    width = size << len(form.registers)
    if form.matrix:  # Each lane gives the address of a row, for as many matrices as a lane gets words.
        width, idle = _MATRIX_ROW_BYTES, LANES - _MATRIX_ROWS * width // _BANK_BYTES
    return _of_linear(memory, size, form.threads, width, count, idle)


def _of_strided(op: ir.ByStrides, layout: RegisterLayout, size: int, idle: int) -> Conflicts:
    where, each = layout.positions, [Conflicts()]
    for first in range(0, 1 << len(layout.threads), LANES):
        lanes = {
            lane: image(layout.threads, first + lane) for lane in range(LANES) if not (first + lane) & idle
        }
        for register in layout.registers:
            addresses = {
                lane: size * (op.start + sum(map(int.__mul__, where.coordinates(own | register), op.strides)))
                for lane, own in lanes.items()
                if where.is_inside(own | register)
            }
            each.append(_of_instruction(addresses, size))
    return Conflicts(sum(one.extra for one in each), max(one.ways for one in each))


def conflicts_of(op: ir.Operation, layout_of: LayoutReader) -> Conflicts:
    if isinstance(op, ir.CopyOp):
        layout, (element, memory) = layout_of(op.pointer), contents_of(op.buffer)
        size, length = ir.size_of(element), len(vector_of(op, layout))
        count = (1 << layout.register_mask.bit_count()) // length
        return _of_linear(memory, size, layout.threads, size * length, count, layout.copy_mask)
    if isinstance(op, (ir.WriteOp, ir.PutOp, ir.SpillOp)):
        tile, writes = op.value, True
    elif isinstance(op, (ir.ReadOp, ir.GetOp)) or (isinstance(op, ir.FetchOp) and op.indices is None):
        tile, writes = op.result, False
    else:
        return Conflicts()
    layout, size = layout_of(tile), ir.size_of(ir.element_of(tile))
    if isinstance(op, ir.ByStrides):
        return _of_strided(op, layout, size, layout.copy_mask if writes else 0)
    if isinstance(op, ir.ByRounds):
        return _of_transfer(op, layout, SharedLayout(layout.shape, op.offsets), size, writes)
    return _of_transfer(op, layout, contents_of(op.buffer)[1].part(layout.shape), size, writes)
