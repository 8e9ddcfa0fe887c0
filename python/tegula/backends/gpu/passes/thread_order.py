"""Finds the loads and stores that need no barrier between them, because no two threads meet in them.

    x = load(p + arange(0, 512))          Each thread writes the elements that it read,
    store(p + arange(0, 512), x + 1)      if both have one layout and that has no copies.

One thread's ordinary accesses to an address take effect in the order of its instructions, whatever their
widths and cache hints: in PTX's memory model, program order is part of causality order. Asynchronous copies
are outside program order, and atomics and volatile loads talk to other programs, so they keep their barriers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tegula import ir
from tegula.analysis.collisions.footprints import SEVERAL, Footprint, Footprints
from tegula.analysis.collisions.polynomials import Table
from tegula.analysis.collisions.proofs import Needs, Proofs
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts.encoding import LayoutReader
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.passes.preconditions import Preconditions
from tegula.backends.gpu.passes.rewriting import is_volatile


class Site(NamedTuple):
    """An access that has been made."""

    op: ir.PlainAccess
    loop: ir.Loop | None = None
    """The outermost one around it that has since begun another iteration."""

    def after_iteration_of(self, loop: ir.Loop) -> Site:
        return self._replace(loop=loop) if loop in (self.loop or self.op).ancestors() else self


def site_of(op: ir.Operation) -> Site | None:
    return Site(op) if isinstance(op, ir.PlainAccess) and not is_volatile(op) else None


def threads_of(layout: RegisterLayout, writes: bool) -> Table:
    """The one that touches each element. All that hold copies load it, but only the first stores it."""
    if layout.copy_mask and not writes:
        return SEVERAL
    where = sum(
        x << shift
        for x, shift in zip(np.indices(layout.shape, sparse=True), layout.positions.shifts, strict=True)
    )
    return sum((where & basis != 0) << bit for bit, basis in enumerate(layout.threads) if basis)


def may_tell_threads_apart(op: ir.Operation) -> bool:
    """By a special register, such as `%tid`. A scalar is then no longer one number."""
    return isinstance(op, ir.InlineAsmOp) and ("%" in op.text or not op.is_pure)


class ThreadOrder:
    def __init__(self, module: ir.Module, operations: Sequence[ir.Operation]) -> None:
        self.needs: Needs = frozenset()
        """Of the answers so far."""
        self._operations = operations
        self._preconditions = Preconditions(module)
        self._proofs = Proofs(self._preconditions.ranges, self._stores)
        self._footprints, self._reader_for = Footprints(), functools.cache(LayoutReader)
        self._layout_of = functools.cache(lambda op: self._reader_for(partition_of(op))(op.pointer))
        self._threads_of = functools.cache(threads_of)
        self._footprint_of = functools.cache(self._find_footprint)

    def suffices(self, pairs: Sequence[tuple[Site, Site]]) -> bool:
        """Whether each thread's own order keeps every pair in order, given `needs`, which it may add to."""
        needs = self.needs
        for earlier, later in pairs:
            if (found := self._needs_of(earlier, later.op)) is None:
                return False
            needs = needs if found <= needs else needs | found
        if needs is not self.needs and not self._preconditions.can_check(needs):
            return False
        self.needs = needs
        return True

    def require_needs(self) -> None:
        if self.needs:
            self._preconditions.require(self.needs)

    def _needs_of(self, earlier: Site, later: ir.PlainAccess) -> Needs | None:
        if all(op.writes and not self._layout_of(op).thread_mask for op in (earlier.op, later)):
            return frozenset()  # The first thread makes both, wherever they point.
        if (first := self._footprint_of(earlier.op)) is None or (second := self._footprint_of(later)) is None:
            return None
        return self._proofs.needs(first, second, earlier.loop)

    @functools.cached_property
    def _has_uniform_scalars(self) -> bool:
        return not any(map(may_tell_threads_apart, self._operations))

    def _find_footprint(self, op: ir.PlainAccess) -> Footprint | None:
        if not self._has_uniform_scalars:
            return None
        return self._footprints.of(op, self._threads_of(self._layout_of(op), op.writes))

    def _stores(self) -> Iterator[Footprint]:
        return filter(None, (self._footprint_of(op) for op in self._operations if isinstance(op, ir.StoreOp)))
