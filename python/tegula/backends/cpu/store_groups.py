"""Finds stores that may fill each other's gaps, as those to `p + 2 * i` and `p + 2 * i + 1` do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tegula import ir
from tegula.analysis.address.strides import Step, StrideAnalysis
from tegula.analysis.effects import EffectsAnalysis

_SPREADS = 2, 3, 4


def spread_axis(strides: StrideAnalysis, store: ir.StoreOp) -> int | None:
    """The axis along which it leaves short gaps, if its addresses are regular and make no rows."""
    steps = strides.of(store.pointer)
    if Step.IRREGULAR in steps or 1 in steps or -1 in steps:
        return None
    return max((axis for axis, step in enumerate(steps) if step in _SPREADS), default=None)


def find_interleaved(
    ops: Iterable[ir.Operation], strides: StrideAnalysis, effects: EffectsAnalysis
) -> Iterator[list[ir.StoreOp]]:
    """Groups with a store for each place, of which the earlier may wait for the last."""
    groups: dict[ir.Block, list[ir.StoreOp]] = {}
    for op in ops:
        group = groups.setdefault(op.block, [])
        if isinstance(op, ir.StoreOp) and (axis := spread_axis(strides, op)) is not None:
            if group and _kind(group[0], strides, effects) != _kind(op, strides, effects):
                group.clear()
            group.append(op)
            if len(group) == strides.of(op.pointer)[axis]:
                yield groups.pop(op.block)
        elif group and not _may_pass(group[0], op, effects):
            group.clear()


def _kind(store: ir.StoreOp, strides: StrideAnalysis, effects: EffectsAnalysis) -> object:
    return store.pointer.type, strides.of(store.pointer), effects.origins(store.pointer)


def _may_pass(store: ir.StoreOp, op: ir.Operation, effects: EffectsAnalysis) -> bool:
    if isinstance(op, ir.LoadOp) and not op.is_volatile:
        return not effects.may_overlap(effects.origins(store.pointer), effects.origins(op.pointer))
    return isinstance(op, ir.Pure)
