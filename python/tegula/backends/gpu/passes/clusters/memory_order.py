"""Keeps a program's accesses to global memory in order, where different blocks may make them.

    store(p + arange(0, 256), x)     =>     store(p + arange(0, 256), x)
    y = load(p)                             tilegpu.sync {cluster = "all"}
                                            y = load(p)

It works on the whole tiles, before they are split, where an address shows which block touches an element.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tegula import ir
from tegula.analysis.address.axes import AxisAnalysis
from tegula.analysis.collisions.footprints import SEVERAL, Footprint, Footprints
from tegula.analysis.collisions.polynomials import Table
from tegula.analysis.collisions.proofs import Needs, Proofs
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.passes.async_copies import names_rows
from tegula.backends.gpu.passes.clusters.choice import Step
from tegula.backends.gpu.passes.clusters.cuts import Axis, happens_once
from tegula.backends.gpu.passes.pipelining.schedule import watches_other_programs
from tegula.backends.gpu.passes.preconditions import Preconditions
from tegula.backends.gpu.passes.rewriting import is_inside

_MOST_PAIRS = 64
"""A barrier takes the place of more proofs than this for one access, which keeps the time linear."""


class _Access(NamedTuple):
    op: ir.GlobalAccess
    axis: Axis
    loop: ir.Loop | None = None
    """The outermost one around it that has since begun another iteration."""

    @property
    def is_by_first_block(self) -> bool:
        return self.axis is None and happens_once(self.op)

    def after_iteration_of(self, loop: ir.Loop) -> _Access:
        return self._replace(loop=loop) if loop in (self.loop or self.op).ancestors() else self


_Pending = dict[_Access, None]
"""Those since the last barrier. A set's order would change a kernel's preconditions from run to run."""


def _commute(a: ir.Operation, b: ir.Operation) -> bool:
    are_updates = (
        isinstance(a, ir.AtomicRMWOp) and isinstance(b, ir.AtomicRMWOp) and a.kind == b.kind != "xchg"
    )
    return are_updates and not ir.is_used(a) and not ir.is_used(b)


class _Collisions:
    """Proves that two accesses share no byte, except within one block."""

    def __init__(self, module: ir.Module, accesses: Sequence[_Access], blocks: int) -> None:
        self._kernel, self._accesses, self._blocks = ir.kernel_of(module), accesses, blocks
        self._preconditions, self._footprints = Preconditions(module), Footprints()
        self._proofs = Proofs(self._preconditions.ranges, self._stores)
        self._footprint_of = functools.cache(self._find_footprint)

    def rule_out(self, pairs: Iterable[tuple[_Access, _Access]]) -> bool:
        """If it can, a launch checks what that takes."""
        needs: Needs = frozenset()
        for earlier, later in pairs:
            if (found := self._needs_of(earlier, later)) is None:
                return False
            needs |= found
        if needs and (can_check := self._preconditions.can_check(needs)):
            self._preconditions.require(needs)
        return not needs or can_check

    def _needs_of(self, earlier: _Access, later: _Access) -> Needs | None:
        if isinstance(earlier.op, ir.ViewAccess) and isinstance(later.op, ir.ViewAccess):
            is_alike = earlier.axis == later.axis and earlier.op.view == later.op.view
            is_alike &= not names_rows(earlier.op) and not names_rows(later.op)
            is_same_view = is_alike and not (earlier.loop and is_inside(earlier.op.view, earlier.loop))
            if not is_same_view or later.axis is None:
                return None
            return self._needs_of_views((earlier.op, later.op), later.axis)
        first, second = (self._footprint_of(each.op, each.axis) for each in (earlier, later))
        return None if first is None or second is None else self._proofs.needs(first, second, earlier.loop)

    def _needs_of_views(self, both: Sequence[ir.ViewAccess], axis: int) -> Needs | None:
        """Tiles that start at multiples of their size give an index to one block, if rows do not overlap."""
        view, shape = both[0].maker, ir.shape_of(both[0].tile)
        if len(shape) > 2 or not (view.aligned or ir.constant_of(view.strides[-1]) == 1):
            return None
        for access in both:
            if not isinstance(access, (ir.ViewLoadOp, ir.ViewStoreOp)) or len(set(access.checked)) < len(
                shape
            ):
                return None
            if self._axes[access.offsets[axis]].axes[0].divisibility % shape[axis]:
                return None
        if len(shape) == 1 or view.strides[0] == view.sizes[1]:
            return frozenset()
        for ranges in self._preconditions.ranges:
            row = ranges[view.sizes[1]]
            if row.is_finite and (stride := ranges[view.strides[0]].within(row.high, math.inf)):
                return row.needs | stride.needs
        return None

    @functools.cached_property
    def _axes(self) -> AxisAnalysis:
        return AxisAnalysis(self._kernel)

    def _find_footprint(self, op: ir.GlobalAccess, axis: Axis) -> Footprint | None:
        if not isinstance(op, ir.PointerAccess):
            return None
        blocks: Table = 0 if happens_once(op) else SEVERAL
        if axis is not None:
            shape = ir.shape_of(op.pointer)
            blocks = np.indices(shape, sparse=True)[axis] // (shape[axis] // self._blocks)
        return self._footprints.of(op, blocks)

    def _stores(self) -> Iterator[Footprint]:
        return filter(None, (self._footprint_of(x.op, x.axis) for x in self._accesses if x.op.writes))


class _Order:
    def __init__(self, module: ir.Module, steps: Sequence[Step], blocks: int) -> None:
        kernel, self._accesses = ir.kernel_of(module), defaultdict[ir.Operation, list[_Access]](list)
        for step in steps:
            if isinstance(step.op, ir.GlobalAccess):
                self._accesses[step.op] = [_Access(step.op, cut.axis) for cut in step.chosen]
        self._collisions = _Collisions(
            module, [x for found in self._accesses.values() for x in found], blocks
        )
        self._effects, self._watches = EffectsAnalysis(kernel), watches_other_programs(kernel)

    def _is_fenced(self, earlier: ir.Operation, later: ir.Operation) -> bool:
        acquires = isinstance(earlier, ir.Atomic) and earlier.acquires and self._watches
        return acquires or (isinstance(later, ir.Atomic) and later.releases)

    def _may_race(self, a: ir.GlobalAccess, b: ir.GlobalAccess) -> bool:
        if not (a.writes or b.writes) or _commute(a, b):
            return False
        return self._effects.may_overlap(self._effects.origins(a.address), self._effects.origins(b.address))

    def _needs_barrier(self, op: ir.Operation, pending: _Pending) -> bool:
        pairs = [
            (earlier, later)
            for later in self._accesses[op]
            for earlier in pending
            if not (earlier.is_by_first_block and later.is_by_first_block)
        ]
        if any(self._is_fenced(earlier.op, op) for earlier, _ in pairs):
            return True
        racing = [(earlier, later) for earlier, later in pairs if self._may_race(earlier.op, later.op)]
        return len(racing) > _MOST_PAIRS or not self._collisions.rule_out(racing)

    def visit(self, block: ir.Block, pending: _Pending) -> _Pending:
        for op in ir.operations_of(block):
            if isinstance(op, ir.IfOp):
                sides = [self.visit(side, pending) for side in op.blocks]
                pending = sides[0] | (sides[1] if len(sides) > 1 else pending)
                continue
            # A loop's loads may run ahead of all that is inside it.
            if any(self._needs_barrier(each, pending) for each in (op, *ir.find(op, ir.GlobalAccess))):
                _synchronize(ir.Builder(op))
                pending = {}
            if isinstance(op, ir.Loop):
                pending = pending | self._iterate(op)
            else:
                pending = {} if isinstance(op, ir.SyncOp) else pending | dict.fromkeys(self._accesses[op])
        return pending

    def _iterate(self, loop: ir.Loop) -> _Pending:
        entering: _Pending = {}
        while True:
            pending, leaving = entering, entering
            for block in loop.blocks:
                leaving = leaving | (pending := self.visit(block, pending))
            pending = dict.fromkeys(access.after_iteration_of(loop) for access in pending)
            if pending.keys() <= entering.keys():
                return leaving
            entering = entering | pending


def _synchronize(builder: ir.Builder) -> None:
    builder.create(ir.SyncOp, attributes={"cluster": "all"})


def keep_memory_order(module: ir.Module, steps: Sequence[Step], blocks: int) -> None:
    kernel = ir.kernel_of(module)
    for barrier in ir.find(kernel, ir.BarrierOp):
        _synchronize(ir.Builder.after(barrier, barrier))
    _Order(module, steps, blocks).visit(kernel.body, {})
