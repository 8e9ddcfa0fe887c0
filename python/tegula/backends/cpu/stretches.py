"""Splits the long rows of a masked tile into *stretches*, of which only a short one computes masks.

A row of 768 in a block of 1024 never lies in the interior. But `offsets < n` is true on its first stretch
and false on its last, where each load is just its `other`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.interior import Interior, Turn
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Path, in_source
from tegula.backends.cpu.plan import needs_held_source

SHORT_ROW, _LONG_ROW = 64, 128
_CHEAPEST_SHORT_WIDENED, _MOST_WIDENED_TILES = 13, 64


class Stretch(NamedTuple):
    start: Int
    stop: Int
    known: dict[tuple[ir.Value, Index], bool]
    """Masks by where their row starts."""


class Stretches:
    """Of the rows along `axis`, for a nest that evaluates `roots`."""

    def __init__(
        self, kernel: KernelState, roots: Sequence[ir.Value], axis: int, stores: Sequence[ir.PointerAccess]
    ) -> None:
        self._kernel, self._roots, self.axis = kernel, roots, axis
        self._is_long = ir.shape_of(roots[0])[axis] >= _LONG_ROW
        self._interior = Interior(kernel, [])
        self._seen: set[tuple[ir.Value, Path, bool]] = set()
        self._bounds: dict[tuple[ir.Value, Path], Turn] = {}
        self._steady: dict[tuple[ir.Value, Path], None] = {}
        """Parts of masks that do not change along a row."""
        self.is_complete = True
        """Whether the first stretch has no masks, and only rows and scalars to read and write."""
        self.joins = False
        """Whether an access starts within a row, as the second part of a concatenation does."""
        for store in stores:
            self._visit_access(store, axis, ())
        for root in roots:
            self._visit(root, axis, ())

    @property
    def is_worthwhile(self) -> bool:
        return self.joins or (self._is_long and bool(self._bounds))

    @property
    def widening(self) -> int:
        """By how much a vector should have more lanes than a register has words.

        Where registers are narrow, two at once halve a loop's own work and hide each other's latency.
        But LLVM makes poor code for masks of that width.
        """
        kernel = self._kernel
        cost = sum(kernel.plan.cost.get(root, 1) for root in self._roots if root not in kernel.held)
        is_narrow = kernel.code.machine.vector_registers == 16
        is_plain = self.is_complete and (self._is_long or self.joins or cost >= _CHEAPEST_SHORT_WIDENED)
        data = [tile for tile, _ in kernel.fused_tree(self._roots) if not kernel.plan.is_index(tile)]
        if not is_plain or len(data) > _MOST_WIDENED_TILES:
            return 1
        if self._is_long and set(map(ir.element_of, data)) - {"i1"} == {"i8"}:
            return 4
        return 2 if is_narrow else 1

    def along(
        self,
        rows: Sequence[Index],
        start: int,
        stop: Int,
        step: int,
        read: Callable[[ir.Value, Index], ir.Value],
    ) -> Iterator[Stretch]:
        """For a loop over these rows together. `start` and the cuts are multiples of `step`."""
        code = self._kernel.code

        def located(notes: Iterable[tuple[ir.Value, Path]]) -> list[tuple[ir.Value, Index]]:
            return [(tile, reduce(in_source, path, row)) for tile, path in notes for row in rows]

        def cut(position: Int) -> Int:
            return code.max(start, code.min(stop, code.mul(code.div(position, step), step)))

        def known(is_first: bool) -> dict[tuple[ir.Value, Index], bool]:
            truths = {key: turn.starts_true == is_first for key, turn in self._bounds.items()}
            return {place: truth for key, truth in truths.items() for place in located([key])}

        earliest, latest, _ = zip(*self._bounds.values(), strict=True)
        first, last = cut(reduce(code.min, earliest)), cut(code.add(reduce(code.max, latest), step - 1))
        steady = dict.fromkeys(located(self._steady), True)
        if steady:
            holds = code.all_of([read(*each) for each in steady])
            first = code.select(holds, code.integer(first), code.integer(start))
        yield Stretch(start, first, known(True) | steady)
        yield Stretch(first, last, {})
        yield Stretch(last, stop, known(False))

    def _visit_access(self, access: ir.PointerAccess, axis: int, path: Path) -> None:
        if self._kernel.plan.strides.of(access.pointer)[axis] not in (0, 1):
            self.is_complete = False
        if access.mask:
            self._visit(access.mask, axis, path, is_mask=True)

    def _visit(self, tile: ir.Value, axis: int, path: Path, is_mask: bool = False) -> None:
        if not ir.shape_of(tile) or (tile, path, is_mask) in self._seen:
            return
        self._seen.add((tile, path, is_mask))
        op = None if tile in self._kernel.held else ir.producer_of(tile)
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            if (behind := axes[axis]) is not None:
                self._visit(op.source, behind, (*path, op), is_mask)
            elif is_mask:
                self._steady[tile, path] = None
        elif isinstance(op, ir.CmpIOp) and (turn := self._interior.turn(op, axis)):
            self._bounds[tile, path] = turn
            self.joins |= is_mask and not turn.starts_true
        elif is_mask and isinstance(op, (ir.SplatOp, ir.ConstantOp)):
            self._steady[tile, path] = None
        elif is_mask and isinstance(op, ir.AndIOp):
            for operand in op.operands:
                self._visit(operand, axis, path, is_mask)
        else:
            if is_mask or isinstance(op, (ir.Division, ir.GatherOp)):
                self.is_complete = False
            if isinstance(op, ir.LoadOp):
                self._visit_access(op, axis, path)
            for operand in op.operands if op is not None and not needs_held_source(op) else ():
                self._visit(operand, axis, path)
