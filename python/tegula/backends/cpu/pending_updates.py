"""Scattered atomics whose old values nobody reads. A thread merges those to one address before it makes them.

A histogram then costs an atomic instruction for each bin, and threads do not fight over its cache lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tegula import ir
from tegula.analysis.address.strides import Step
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.plan import FusionPlan
from tegula.backends.cpu.row_locks import row_axis
from tegula.backends.cpu.scratch import Scratch

_FEWEST_ELEMENTS = 16
_ENTRIES = 8192
_FETCHED_AHEAD = 16
_FEWEST_REPEATS = 4

Combine = Callable[[ir.Value, ir.Value], ir.Value]
Apply = Callable[[ir.Value, ir.Value], Any]
"""Makes one atomic update, given a pointer and a value."""


def is_mergeable(plan: FusionPlan, op: ir.Operation) -> bool:
    if not isinstance(op, ir.AtomicRMWOp) or ir.is_used(op) or op.kind == "xchg":
        return False
    if op.kind == "fadd" and ir.size_of(ir.element_of(op.result)) < 4:  # Each step's rounding would show.
        return False
    shape = ir.shape_of(op.pointer)
    may_repeat = any(
        size > 1 and stride in (0, Step.IRREGULAR)
        for size, stride in zip(shape, plan.strides.of(op.pointer), strict=True)
    )
    return may_repeat and math.prod(shape) >= _FEWEST_ELEMENTS and row_axis(plan, op) is None


def lasting_update(plan: FusionPlan) -> ir.AtomicRMWOp | None:
    """One that may stay pending from program to program, because nothing can see it or wait for it."""
    atomics = [op for op in plan.ops if isinstance(op, ir.Atomic)]
    if len(atomics) != 1 or plan.waiting.loops or not is_mergeable(plan, update := atomics[0]):
        return None
    assert isinstance(update, ir.AtomicRMWOp)
    origins = plan.effects.origins(update.pointer)
    others = (op for op in plan.ops if isinstance(op, ir.PointerAccess) and op != update)
    is_seen = any(plan.effects.may_overlap(origins, plan.effects.origins(op.pointer)) for op in others)
    # Batches of programs follow the clock, and on one thread a sum must be the same in every launch.
    return None if is_seen or update.scope == "sys" or update.kind == "fadd" else update


class PendingUpdates:
    """A list of addresses and values. A table says where in it to look, and may hold anything at first."""

    def __init__(self, code: CpuBuilder, scratch: Scratch, element: str, until: int = 0) -> None:
        self._code, self._scratch, self._element = code, scratch, element
        self.is_lasting = until > 0
        self._places, self._addresses, self._values = (
            scratch.allocate(each, (_ENTRIES + _FETCHED_AHEAD,), until) for each in ("i16", "i64", element)
        )
        self._count = scratch.pointer(scratch.allocate("i64", (1,), until))
        code.store(self._count, code.integer(0))

    def pays(self, sampled: Sequence[ir.Value], elements: int) -> ir.Value:
        """Whether a tile with these among its addresses is likely to repeat them often enough."""
        code, most = self._code, _ENTRIES if self.is_lasting else min(_ENTRIES, elements // _FEWEST_REPEATS)
        span = code.sub(reduce(code.max, sampled), reduce(code.min, sampled))
        return code.test("ult", span, most * ir.size_of(self._element))

    def add(self, pointer: ir.Value, value: ir.Value, combine: Combine, apply: Apply) -> None:
        code, at = self._code, self._scratch.pointer
        address, count = code.address(pointer), code.load(self._count, "i64")
        slot = at(self._places, [code.rem(code.div(address, ir.size_of(self._element)), _ENTRIES)])
        place = code.rem(code.resize(code.load(slot, "i16"), "i64", signed=False), _ENTRIES)

        def merge() -> None:
            cell = at(self._values, [place])
            code.store(cell, combine(code.load(cell, self._element), value))

        def append() -> None:
            code.store(slot, code.resize(count, "i16"))
            code.store(at(self._addresses, [count]), address)
            code.store(at(self._values, [count]), value)
            code.store(self._count, code.add(count, 1))
            code.if_else(code.test("eq", count, _ENTRIES - 1), lambda: self.flush(apply))

        is_same = code.test("eq", code.load(at(self._addresses, [place]), "i64"), address)
        code.if_else(code.all_of([code.test("slt", place, count), is_same]), merge, append)

    def flush(self, apply: Apply) -> None:
        code, at = self._code, self._scratch.pointer

        def target(place: Int) -> ir.Value:
            return code.pointer(code.load(at(self._addresses, [place]), "i64"))

        def update(place: Int, _: object) -> None:
            code.prefetch(target(code.add(place, _FETCHED_AHEAD)), 3, write=True)
            apply(target(place), code.load(at(self._values, [place]), self._element))

        code.repeat(0, code.load(self._count, "i64"), 1, update)
        code.store(self._count, code.integer(0))
