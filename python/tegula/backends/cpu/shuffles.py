"""Rearranges vectors in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, width_of


def transposed(code: CpuBuilder, rows: Sequence[ir.Value]) -> list[ir.Value]:
    """The columns of as many vectors as each has lanes."""
    rows, size = list(rows), len(rows)
    # Each round swaps one bit of the row with that bit of the column.
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        low = [lane if not lane & bit else size + lane - bit for lane in range(size)]
        high = [pick + bit for pick in low]
        for r in (r for r in range(size) if not r & bit):
            pair = rows[r], rows[r + bit]
            rows[r], rows[r + bit] = code.shuffle(*pair, low), code.shuffle(*pair, high)
    return rows


def transposed_in_pieces(code: CpuBuilder, rows: Sequence[ir.Value]) -> list[ir.Value]:
    """The same for each piece of as many lanes as there are vectors. A piece of 16 bytes takes one
    instruction for each shuffle, whatever its elements."""
    rows, size, width = list(rows), len(rows), width_of(rows[0])
    low = [lane - lane % size + lane % size // 2 + lane % 2 * width for lane in range(width)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [
            code.shuffle(*pair, [pick + half for pick in low]) for pair in pairs for half in (0, size // 2)
        ]
    return rows


def interleaved(code: CpuBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """One long vector: the first lane of each, then the second, and so on."""
    count, width = len(vectors), width_of(vectors[0])
    if count == 1:
        return vectors[0]
    if count % 2 == 0:
        even, odd = (interleaved(code, vectors[first::2]) for first in (0, 1))
        half = width_of(even)
        return code.shuffle(even, odd, [lane // 2 + lane % 2 * half for lane in range(2 * half)])
    # A shuffle takes two vectors of one length, so an odd number is first put end to end.
    parts = list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [code.shuffle(a, b, range(2 * width_of(a))) for a, b in pairs]
    picks = [lane // count + lane % count * width for lane in range(count * width)]
    return code.shuffle(parts[0], parts[0], picks)
