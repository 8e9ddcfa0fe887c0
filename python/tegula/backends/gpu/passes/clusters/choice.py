"""Chooses a cut for each operation. It changes no IR.

Loads, and what follows from them and from indices alone, are *free*: they are made again for each way that
they are wanted. Every other operation has one cut. Dots choose first, and then the largest accesses and
reductions. Each takes the cut that passes the least between blocks once it has spread to its neighbours.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tegula import ir
from tegula.backends.gpu.passes.clusters.cuts import Axis, Cut, cuts_of, happens_once, is_plain_load

_TRIPS = 16
"""What a loop counts for."""
_MEETING = 256
"""Elements. An exchange costs as much as passing these, and no smaller tile is split to reduce it."""


@dataclass(eq=False)
class Step:
    """An operation, or one tile that a loop or a branch hands on."""

    op: ir.Operation
    inputs: list[tuple[ir.Use, ir.Value]]
    """Those that are tiles."""
    results: list[ir.Value]
    cuts: list[Cut]
    chosen: list[Cut] = field(default_factory=list)
    """One, unless it is free."""

    @property
    def whole(self) -> Cut:
        return Cut((None,) * len(self.inputs), None)

    @property
    def size(self) -> int:
        return max(math.prod(ir.shape_of(x)) for x in (*self.results, *(value for _, value in self.inputs)))

    @property
    def trips(self) -> int:
        return _TRIPS ** sum(isinstance(op, ir.Loop) for op in (self.op, *self.op.ancestors()))

    def giving(self, axis: Axis) -> Cut | None:
        return None if axis is None else next((cut for cut in self.cuts if cut.results == axis), None)

    def taking(self, position: int, axis: Axis) -> Cut | None:
        return None if axis is None else next((x for x in self.cuts if x.operands[position] == axis), None)


def _tile_uses(op: ir.Operation) -> list[tuple[ir.Use, ir.Value]]:
    return [(ir.Use(op, position), value) for position, value in enumerate(op.operands) if ir.shape_of(value)]


def _handed_on(op: ir.ControlFlow, blocks: int) -> Iterator[Step]:
    ends = list(map(ir.terminator_of, op.blocks))
    flows: list[tuple[list[ir.Operation], list[list[ir.Value]]]] = [([*ends], [op.results])]
    if isinstance(op, ir.ForOp):
        flows = [([op, *ends], [op.carried, op.results])]
    elif isinstance(op, ir.WhileOp):
        flows = [([op, op.end], [ir.arguments_of(op.test)]), ([op.verdict], [op.carried, op.results])]
    for givers, takers in flows:
        tiles = [[value for value in values if ir.shape_of(value)] for values in takers]
        for position, results in enumerate(zip(*tiles, strict=True)):
            axes = (axis for axis, size in enumerate(ir.shape_of(results[0])) if size % blocks == 0)
            inputs = [_tile_uses(giver)[position] for giver in givers]
            yield Step(op, inputs, list(results), [Cut((axis,) * len(inputs), axis) for axis in axes])


def _steps(kernel: ir.FuncOp, blocks: int) -> Iterator[Step]:
    for op in ir.walk(kernel):
        if isinstance(op, ir.ControlFlow):
            yield from _handed_on(op, blocks)
        elif not isinstance(op, ir.Terminator):
            inputs = _tile_uses(op)
            if inputs or any(map(ir.shape_of, op.results)) or not op.is_pure:
                yield Step(op, inputs, op.results, cuts_of(op, blocks))


def _is_anchor(step: Step) -> bool:
    return isinstance(step.op, (ir.DotLike, ir.Combining, ir.Sorting, ir.GatherOp)) or (
        isinstance(step.op, ir.GlobalAccess) and happens_once(step.op)
    )


_Trial = dict[Step, Cut]


class _Choice:
    def __init__(self, steps: list[Step]) -> None:
        self._steps, self._free = steps, set[Step]()
        self._makers = {result: step for step in steps for result in step.results}
        self._users = defaultdict[Step, list[tuple[Step, int]]](list)
        for step in steps:
            can_repeat = isinstance(step.op, (ir.Elementwise, ir.Rearrangement, ir.ArangeOp))
            makes_tiles = bool(step.results and ir.shape_of(step.results[0]))
            if (can_repeat or is_plain_load(step.op)) and makes_tiles and not self._sources(step):
                self._free.add(step)
            for position, (_, value) in enumerate(step.inputs):
                self._users[self._makers[value]].append((step, position))

    def _sources(self, step: Step) -> list[tuple[Step, int]]:
        """The makers of its inputs that are not free, each with that input's position."""
        makers = (self._makers[value] for _, value in step.inputs)
        return [(maker, position) for position, maker in enumerate(makers) if maker not in self._free]

    def _spread(self, anchor: Step, first: Cut) -> _Trial:
        trial, pending = {anchor: first}, [anchor]
        for step in pending:
            cut = trial[step]
            offers = [(maker, maker.giving(cut.operands[at])) for maker, at in self._sources(step)]
            offers += [(user, user.taking(at, cut.results)) for user, at in self._users[step]]
            for other, offer in offers:
                if offer and not other.chosen and other not in trial:
                    trial[other] = offer
                    pending.append(other)
        for step in pending:  # What is wanted whole is made whole, unless that is heavy work.
            for maker, at in self._sources(step):
                if trial[step].operands[at] is None and not (
                    maker.chosen or maker in trial or _is_anchor(maker)
                ):
                    trial[maker] = maker.whole
                    pending.append(maker)
        return trial

    def _cost(self, trial: _Trial) -> int:
        def cut_of(step: Step) -> Cut:
            return trial.get(step) or next(iter(step.chosen), step.whole)

        def is_collected(step: Step) -> bool:
            axis = cut_of(step).results
            return axis is not None and any(cut_of(x).operands[at] != axis for x, at in self._users[step])

        near = {*trial, *(maker for step in trial for maker, _ in self._sources(step))}
        cost = sum(step.trips * (_MEETING + step.size) for step in near if is_collected(step))
        return cost + sum(step.trips * _MEETING for step, cut in trial.items() if cut.is_across)

    def choose(self) -> None:
        anchors = [step for step in self._steps if step.cuts and _is_anchor(step)]
        for anchor in sorted(anchors, key=lambda x: (not isinstance(x.op, ir.DotLike), -x.trips * x.size)):
            if not anchor.chosen:
                cuts = [cut for cut in anchor.cuts if not cut.is_across or anchor.size >= _MEETING]
                trials = (self._spread(anchor, cut) for cut in cuts or [anchor.whole])
                for step, cut in min(trials, key=self._cost).items():
                    step.chosen = [cut]
        for step in self._steps:
            if not step.chosen and step not in self._free:
                step.chosen = [step.whole]
        for step in filter(self._free.__contains__, reversed(self._steps)):
            wanted = (cut.operands[at] for user, at in self._users[step] for cut in user.chosen)
            step.chosen = list(dict.fromkeys(step.giving(axis) or step.whole for axis in wanted))


def choose_cuts(kernel: ir.FuncOp, blocks: int) -> list[Step]:
    """In program order, for each operation that has a tile or is not pure."""
    steps = list(_steps(kernel, blocks))
    _Choice(steps).choose()
    return steps
