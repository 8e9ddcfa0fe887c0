"""The layouts that tensor instructions ask for (PTX ISA, "Matrix Fragments for mma.m16n8k16").

In a warp's 16x8 block of results, lane 6 holds columns 4 and 5 of rows 1 and 9:

    column = 2 * (lane % 4) + register % 2        row = lane // 4 + 8 * (register // 2)
"""

from __future__ import annotations

import functools
import math

from tegula.backends.gpu.layouts.algebra import LANE, REGISTER, WARP, LinearMap, identity, log2, zeros
from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape, positions

MMA_K_BYTES = 32
"""The depth of one `mma.sync` or `wgmma`."""
WARP_ROWS = 16
"""Of the result of either, in each warp."""
_ROW, _COLUMN = -2, -1

Warps = tuple[int, ...]
"""How many lie along each axis of a result."""


def split_warps(shape: Shape, num_warps: int, by_rows: bool) -> list[int]:
    """How many warps of `mma.sync` lie along each axis. With `by_rows`, a warp keeps whole rows if it can."""
    *batch, rows, columns = positions(shape).padded_shape
    warps = [min(size, num_warps) for size in batch] + [1, 1]
    while math.prod(warps) < num_warps:
        tall, wide = rows // warps[-2], columns // warps[-1]
        warps[-2 if (tall > 16 and (by_rows or tall >= wide)) or wide <= 8 else -1] *= 2
    return warps


def _block(along: int, across: int, word: int) -> LinearMap:
    """Four lanes lie along one axis, with `word` neighbours each, and eight such groups lie across."""
    return identity(REGISTER, along, word) * identity(LANE, along, 4) * identity(LANE, across, 8)


def _rows(word: int, adjacent: bool) -> LinearMap:
    """Sixteen of them, two in each thread."""
    block, pair = _block(_COLUMN, _ROW, word), identity(REGISTER, _ROW, 2)
    return pair * block if adjacent else block * pair


def _with_batch(shape: Shape, matrix: LinearMap, warps: Warps) -> RegisterLayout:
    batch = (identity(WARP, axis, count) for axis, count in enumerate(warps[:-2]))
    return RegisterLayout.of(shape, functools.reduce(LinearMap.product, batch, matrix))


@functools.lru_cache(maxsize=256)
def accumulator(shape: Shape, warps: Warps, grouped: bool, adjacent: bool = False) -> RegisterLayout:
    """With `grouped`, as for wgmma, a warp holds a solid range of columns."""
    blocks = positions(shape).padded_shape[_COLUMN] // (8 * warps[_COLUMN]) if grouped else 1
    warp = _rows(2, adjacent) * identity(REGISTER, _COLUMN, blocks)
    return _with_batch(
        shape, warp * identity(WARP, _ROW, warps[_ROW]) * identity(WARP, _COLUMN, warps[_COLUMN]), warps
    )


@functools.lru_cache(maxsize=256)
def operand_a(shape: Shape, word: int, warps: Warps, adjacent: bool = False) -> RegisterLayout:
    """A thread holds `word` neighbours along K, which normally fill 4 bytes."""
    warp = _rows(word, adjacent)
    return _with_batch(shape, warp * identity(WARP, _ROW, warps[_ROW]) * zeros(WARP, warps[_COLUMN]), warps)


@functools.lru_cache(maxsize=256)
def operand_b(shape: Shape, word: int, warps: Warps) -> RegisterLayout:
    warp = _block(_ROW, _COLUMN, word)
    return _with_batch(
        shape, warp * zeros(WARP, warps[_ROW]) * identity(WARP, _COLUMN, warps[_COLUMN]), warps
    )


@functools.lru_cache(maxsize=256)
def tensor_memory(shape: Shape, size: int, num_warps: int) -> RegisterLayout:
    """Warp w reaches the rows from 32 * (w % 4) of tensor memory (PTX ISA, "Data Movement Shape").

    From 128 rows on, a thread holds one. A matrix of 64 has 16 there for each warp, which holds them as
    `mma.sync` would. Further groups of warps take further blocks of rows, and then parts of the columns.
    """
    where = positions(shape)
    rows, columns = where.bits(_ROW), where.bits(_COLUMN)
    if len(rows) > 6:
        threads = rows
    else:
        word = log2(max(2, 4 // size))
        threads = [*columns[word : word + 2], *rows[:3], *rows[4:]]
    threads += reversed(columns[log2(MMA_K_BYTES // size) :])
    count = 5 + log2(num_warps)
    return RegisterLayout(shape, (*threads, *[0] * count)[:count], 5)


@functools.lru_cache(maxsize=256)
def block_scales(shape: Shape, result: RegisterLayout, axis: int) -> RegisterLayout:
    """For the rows or the columns of a result (PTX ISA, "Block Scaling"). A thread holds all groups of one.

    An instruction takes its scales from two lanes of each four, or from one. The others hold those of others.
    """
    where, own = result.positions, positions(shape)

    def moved(basis: int) -> int:
        *batch, row, column = where.coordinates(basis)
        return own.of([*batch, row if axis == _ROW else column, 0])

    later = [bit for bit in where.bits(axis)[3:] if bit & result.register_mask]
    lanes = (*later, 0, 0)[:2] + tuple(where.step(axis, distance) for distance in (1, 2, 4))
    return RegisterLayout(shape, tuple(map(moved, (*lanes, *result.warps))), len(lanes))
