"""Short ways to a total whose terms may come in any order: within a thread, and across a whole warp."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of

REDUX: dict[type[ir.Operation], str] = {
    **{ir.AddIOp: "add.s32", ir.AndIOp: "and.b32", ir.OrIOp: "or.b32", ir.XOrIOp: "xor.b32"},
    **{ir.MinSIOp: "min.s32", ir.MinUIOp: "min.u32", ir.MaxSIOp: "max.s32", ir.MaxUIOp: "max.u32"},
}
_LONGEST_CHAIN = 8
"""Longer ones would save little more, and lose accuracy and overlap."""


def _is_masked(term: Reg) -> bool:
    """Whether it is `where(mask, x, -0.0)`, which changes no sum where the mask is false."""
    otherwise = term.operands[2].number if term.name == "llvm.select" else None
    return otherwise == 0 and math.copysign(1, otherwise) < 0


def is_fusible(term: Reg) -> bool:
    """Whether its last step can be part of the instruction that adds it."""
    return term.name == "llvm.fmul" or _is_masked(term)


def sum_in_chains(code: Scalars, terms: Sequence[Reg], add: Callable[[Reg, Reg], Reg]) -> Reg:
    """A tree could fuse only every other term with its addition. There are a power of two of them."""
    if len(terms) > _LONGEST_CHAIN:
        half = len(terms) // 2
        return add(sum_in_chains(code, terms[:half], add), sum_in_chains(code, terms[half:], add))

    def extend(total: Reg, term: Reg) -> Reg:
        if _is_masked(term):
            return code.select(term.operands[0], add(total, term.operands[1]), total)
        return add(total, term)

    return functools.reduce(extend, terms)


def has_redux(operation: str, type: str) -> bool:
    return width_of(type) <= 32 or operation[:3] not in ("min", "max")


def redux(code: Scalars, operation: str, x: Reg) -> Reg:
    """One instruction combines the 32-bit integers of all lanes (PTX ISA, "redux.sync")."""

    def of(word: Reg, is_signed: bool = False) -> Reg:
        text = f"redux.sync.{operation} $0, $1, 0xffffffff;"
        (total,) = code.assembly(text, ["i32"], code.resize(word, "i32", is_signed))
        return code.resize(total, x.type)

    if width_of(x.type) <= 32:
        return of(x, operation.endswith("s32"))
    if 0 <= x.ones < (1 << 32) // LANES:
        return of(x)
    # In a sum, the low word goes as halves, which leave room for their carries.
    pieces = [(0, 16), (16, 16), (32, 32)] if operation.startswith("add") else [(0, 32), (32, 32)]
    totals = (
        code.bitwise("shl", of(code.bitwise("and", code.bitwise("lshr", x, start), (1 << bits) - 1)), start)
        for start, bits in pieces
    )
    return functools.reduce(code.add, totals)
