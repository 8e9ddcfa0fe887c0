"""Reductions and scans as steps on whole tiles, for a combiner that loops, asserts or touches memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula.language.pieces import along, cat
from tegula.language.shapes import squeeze
from tegula.language.tiles import tensor

Combine = Callable[[Sequence[tensor]], list[tensor]]
"""From a tile of each source for the left side, and then one of each for the right."""


def _take(tiles: Sequence[tensor], axis: int, span: range) -> list[tensor]:
    return [along(tile, axis, span) for tile in tiles]


def _joined(first: Sequence[tensor], second: Sequence[tensor], axis: int) -> list[tensor]:
    return [cat(a, b, dim=axis) for a, b in zip(first, second, strict=True)]


def reduce_in_pairs(tiles: Sequence[tensor], combine: Combine, axis: int) -> list[tensor]:
    """a b c d e  ->  ab cd e  ->  abcd e  ->  abcde"""
    while (size := tiles[0].shape[axis]) > 1:
        pairs = combine(_take(tiles, axis, range(0, size - 1, 2)) + _take(tiles, axis, range(1, size, 2)))
        tiles = _joined(pairs, _take(tiles, axis, range(size - 1, size)), axis) if size % 2 else pairs
    return [squeeze(tile, axis) for tile in tiles]


def scan_by_doubling(tiles: Sequence[tensor], combine: Combine, axis: int, reverse: bool) -> list[tensor]:
    """a b c d  ->  a ab bc cd  ->  a ab abc abcd"""
    size = tiles[0].shape[axis]
    order = range(size)[:: -1 if reverse else 1]
    tiles = _take(tiles, axis, order)
    for step in (1 << bit for bit in range((size - 1).bit_length())):
        longer = combine(_take(tiles, axis, range(size - step)) + _take(tiles, axis, range(step, size)))
        tiles = _joined(_take(tiles, axis, range(step)), longer, axis)
    return _take(tiles, axis, order)
