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
from tegula.backends.gpu.marks import OWNED
from tegula.backends.gpu.passes.preconditions import Preconditions
from tegula.backends.gpu.passes.rewriting import is_volatile

_BETWEEN_LANES = ir.InlineAsmOp, ir.LibCallOp, ir.FlipOp, ir.ConvertOp
"""They may read another thread's registers."""


class Site(NamedTuple):
    """An access that has been made."""

    op: ir.PlainAccess
    loop: ir.Loop | None = None
    """The outermost one around it that has since begun another iteration."""

    def after_iteration_of(self, loop: ir.Loop) -> Site:
        return self._replace(loop=loop) if loop in (self.loop or self.op).ancestors() else self


def site_of(op: ir.Operation) -> Site | None:
    return Site(op) if isinstance(op, ir.PlainAccess) and not is_volatile(op) else None


def threads_of(layout: RegisterLayout, is_owned: bool) -> Table:
    """The one that touches each element. If `is_owned`, that is the first of those that hold copies."""
    if layout.copy_mask and not is_owned:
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
        self._may_be_owned = functools.cache(self._has_idle_copies)
        self._owned: set[ir.PlainAccess] = set()
        """The loads that an answer has left to the first of the threads that would hold copies."""
        self._footprint_of = functools.cache(self._find_footprint)

    def suffices(self, pairs: Sequence[tuple[Site, Site]]) -> bool:
        """Whether each thread's own order keeps every pair in order, given `needs`, which it may add to."""
        needs, owned = self.needs, set[ir.PlainAccess]()
        for earlier, later in pairs:
            found = self._needs_of(earlier, later.op, [])
            if found is None and (loads := list(filter(self._may_be_owned, (earlier.op, later.op)))):
                found = self._needs_of(earlier, later.op, loads)
                owned.update(loads)
            if found is None:
                return False
            needs = needs if found <= needs else needs | found
        if needs is not self.needs and not self._preconditions.can_check(needs):
            return False
        self.needs = needs
        self._owned |= owned
        return True

    def require_needs(self) -> None:
        for load in self._owned:
            ir.mark(load, OWNED)
        if self.needs:
            self._preconditions.require(self.needs)

    def _needs_of(self, earlier: Site, later: ir.PlainAccess, owned: list[ir.PlainAccess]) -> Needs | None:
        both = [(op, op.writes or op in owned) for op in (earlier.op, later)]
        if all(is_owned and not self._layout_of(op).thread_mask for op, is_owned in both):
            return frozenset()  # The first thread makes both, wherever they point.
        if (first := self._footprint_of(*both[0])) is None or (
            second := self._footprint_of(*both[1])
        ) is None:
            return None
        return self._proofs.needs(first, second, earlier.loop)

    def _has_idle_copies(self, op: ir.PlainAccess) -> bool:
        """Whether it is a load that several threads would make, of which only the first stores anything."""
        if op.writes or not (idle := self._layout_of(op).copy_mask):
            return False
        pending, seen = ir.users_of(op.result), set()
        while pending:
            if (user := pending.pop()) in seen:
                continue
            seen.add(user)
            if isinstance(user, (ir.Elementwise, ir.Rearrangement)) and not isinstance(user, _BETWEEN_LANES):
                pending += (each for result in user.results for each in ir.users_of(result))
            elif not isinstance(user, ir.StoreOp) or idle & ~self._layout_of(user).copy_mask:
                return False
        return True

    @functools.cached_property
    def _has_uniform_scalars(self) -> bool:
        return not any(map(may_tell_threads_apart, self._operations))

    def _find_footprint(self, op: ir.PlainAccess, is_owned: bool) -> Footprint | None:
        if not self._has_uniform_scalars:
            return None
        return self._footprints.of(op, self._threads_of(self._layout_of(op), is_owned))

    def _stores(self) -> Iterator[Footprint]:
        stores = (op for op in self._operations if isinstance(op, ir.StoreOp))
        return filter(None, (self._footprint_of(op, True) for op in stores))
