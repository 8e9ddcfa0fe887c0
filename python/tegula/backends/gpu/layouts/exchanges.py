"""Conversions between layouts through shared memory."""

from __future__ import annotations

from typing import NamedTuple

from tegula.backends.gpu.chips import Chip
from tegula.backends.gpu.layouts.algebra import bits_of, log2
from tegula.backends.gpu.layouts.linear import RegisterLayout, SharedLayout

EXCHANGE_BYTES = 16 << 10
"""A larger tile passes through in several rounds, where its layouts allow that."""


class Exchange(NamedTuple):
    """How a tile passes through scratch memory from one layout to another."""

    memory: SharedLayout
    rounds: int
    """The register bits that take turns in the same memory."""
    size: int
    """Of an element, in bytes."""

    @property
    def bytes(self) -> int:
        return self.size << sum(1 for offset in self.memory.offsets if offset)


def plan_exchange(source: RegisterLayout, target: RegisterLayout, size: int, chip: Chip) -> Exchange:
    """Both sides move the registers that they share as one vector, and neither meets a bank conflict.

    The lanes that the hardware serves together must reach different banks. The reader's lanes become the
    bank bits of the offset; a writer's lane that is not among them is XORed onto one that it does not use.
    """
    common = bits_of(source.register_mask & target.register_mask)
    present, longest = source.positions.count - 1, log2(chip.vector_bytes // size)
    # A shorter vector, down to a word, is worth it if the other bits then make rounds enough.
    left = len(common) - log2(max(1, source.positions.count * size // EXCHANGE_BYTES))
    vector = common[: min(left, longest) if left >= 0 and size << left >= 4 else longest]
    rounds, spare = 0, common[len(vector) :]
    while spare and size << (present & ~rounds).bit_count() > EXCHANGE_BYTES:
        rounds |= spare.pop()
    rest = [bit for bit in bits_of(present & ~rounds) if bit not in vector]
    writers = source.threads[: log2(chip.bank_row_bytes // max(4, size << len(vector)))]
    held = [bit for bit in rest if bit & target.register_mask]
    if not vector:
        # With nothing in common, the reader can still take what neighbouring lanes wrote as one vector.
        vector = [bit for bit in held if bit in writers]
        # Or what different warps wrote, while their few lanes still reach different banks.
        vector += [bit for bit in held if bit in source.warps][: writers.count(0)]
        vector = vector[: log2(chip.vector_bytes // size)]
    while size << len(vector) < 4 and (others := [bit for bit in held + rest if bit not in vector]):
        vector.append(others[0])
    rest = [bit for bit in rest if bit not in vector]

    bank_bits = log2(chip.bank_row_bytes // max(4, size << len(vector)))
    readers = [bit for bit in target.threads[:bank_bits] if bit in rest]
    writers = tuple(bit for bit in writers if bit in rest)
    order = list(dict.fromkeys([*vector, *readers, *writers, *rest]))
    offsets = {bit: 1 << i for i, bit in enumerate(order)}
    banks = order[len(vector) : len(vector) + bank_bits]
    unused = (bit for bit in banks if bit not in writers)
    for writer, bank in zip((bit for bit in writers if bit not in banks), unused, strict=False):
        offsets[writer] ^= offsets[bank]
    every = bits_of(present)
    return Exchange(SharedLayout(source.shape, tuple(offsets.get(bit, 0) for bit in every)), rounds, size)
