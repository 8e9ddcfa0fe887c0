"""Decides which tiles are held in scratch memory, and until when.

Any other tile is *fused*: the loop nest that needs it computes it, one vector at a time. Nests are
made by *anchors*: stores, reductions, dots, loop boundaries and held tiles.

    %x = tile.load %p        // fused: it is cheap to compute again
    %e = math.exp %x         // held: it is costly and used twice
    %s = tile.reduce %e      // an anchor, whose nest loads x and writes e on its way
    %y = arith.divf %e, ...  // fused: it is used once
    tile.store %q, %y        // an anchor, whose nest reads e and divides

`tegula opt -p show-plan` prints the decisions.
"""

from __future__ import annotations

import bisect
import enum
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.strides import StrideAnalysis, source_axes
from tegula.analysis.effects import EffectsAnalysis
from tegula.analysis.waiting import Waiting
from tegula.backends.cpu.elementwise import has_rule
from tegula.backends.cpu.splits import bit_split_of, repeats_a_row
from tegula.backends.cpu.store_groups import find_interleaved

READS_HELD_SOURCE = ir.SliceOp, ir.GatherOp, ir.ReshapeOp
_SOURCES = ir.ConstantOp, ir.ArangeOp, ir.SplatOp
FUSIBLE = *_SOURCES, *READS_HELD_SOURCE, ir.PermuteOp, ir.BroadcastOp, ir.ExpandDimsOp
"""Beside elementwise operations and loads. `Nest.compute` evaluates them."""
ADDS = "cpu.adds"
"""The mark of a store that adds each lane to memory, as `add-without-locks` makes it."""
_FENCES = ir.BarrierOp, ir.Atomic
_INDEX_ARITHMETIC = ir.Wrapping, ir.Division, ir.Resize, ir.CmpIOp, ir.AndIOp, ir.HintOp, ir.AddPtrOp
_SLOW = ir.Division, ir.DivFOp, ir.RemFOp, ir.MathFunction, ir.LibCallOp, ir.FloatCastOp

# Costs are in vector instructions, roughly. Holding a tile costs a store and a load.
_COSTLY = 12
_WORTH_HOLDING = 7
_WORTH_HOLDING_IF_BROADCAST = 3
_MOST_ACCESSES = 64  # Beyond that, stores keep their own nests: each is compared with all.
_DEEPEST_FUSION = 64  # Evaluation recurses. The sum over a 7x7 window fits.


class Hold(enum.Enum):
    """Why a tile is held."""

    TOO_DEEP = "it ends a long chain of fused operations"
    READ_OUT_OF_ORDER = "a slice, gather or reshape reads it"
    OVERWRITTEN = "its memory may change before its last use"
    USED_IN_LOOP = "a loop would compute it in each iteration"
    BROADCAST = "a broadcast would compute it many times"
    USED_TWICE = "it is costly and used twice"


class Fuse(enum.Enum):
    """Why a tile is fused."""

    INDEX = "it is index arithmetic"
    RENAMES_AXES = "it only renames axes"
    USED_ONCE = "it is used once"
    CHEAP = "it is cheap to compute again"
    TESTED = "its store compares their addresses first"


class Sink(NamedTuple):
    """One evaluation of a tile."""

    anchor: ir.Operation
    operand: int = 0
    """Tells apart the nests of an anchor that has several."""
    path: tuple[ir.Operation, ...] = ()
    """The operations on the way that change which element is wanted."""


def is_fusible(op: ir.Operation) -> bool:
    return not op.is_volatile if isinstance(op, ir.LoadOp) else has_rule(op) or isinstance(op, FUSIBLE)


def needs_held_source(op: ir.Operation) -> bool:
    return isinstance(op, READS_HELD_SOURCE) and source_axes(op) is None


class FusionPlan:
    def __init__(self, kernel: ir.FuncOp) -> None:
        self.strides = StrideAnalysis(kernel)
        self.effects = EffectsAnalysis(kernel)
        self.waiting = Waiting(kernel)
        self.reads, self.writes = self.effects.of(kernel)
        self.ops = list(ir.walk(kernel))
        self.position = {op: position for position, op in enumerate(self.ops)}
        self.decisions: dict[ir.Value, Hold | Fuse] = {}
        """For each tile that a fusible operation makes. Any other tile is held."""
        self.written_by: dict[ir.ReduceOp, list[ir.Value]] = {}
        """Held tiles that a reduction writes on its way, in place of a nest of their own."""
        self.tested_by: dict[ir.StoreOp, list[ir.LoadOp]] = {}
        """Loads that are fused into a store that may overwrite them. It compares their addresses first."""
        self.riders: dict[ir.Operation, list[ir.StoreOp]] = {}
        """Stores that a later store or reduction makes on its way, so that they share what they compute."""
        self.interleaved: dict[ir.StoreOp, list[ir.StoreOp]] = {}
        """Stores that fill each other's gaps, by the last of them, which makes them all."""
        self.host: dict[ir.Operation, ir.Operation] = {}
        self.cost: dict[ir.Value, int] = {}
        self.has_fences = any(isinstance(op, _FENCES) for op in self.ops)
        self._fusible = {op for op in self.ops if is_fusible(op) and ir.shape_of(op.result)}
        self._indices: set[ir.Value] = set()
        self._sinks: dict[ir.Value, set[Sink]] = {}
        self._writes = [op for op in self.ops if isinstance(op, (ir.StoreOp, *_FENCES))]
        self._write_positions = [self.position[op] for op in self._writes]
        self._estimate_costs()
        self._group_stores()
        self._find_riders()
        for op in reversed(self.ops):
            if op in self._fusible:
                self._decide(op)

    def end(self, op: ir.Operation) -> int:
        """The position of the last operation inside `op`."""
        return self.position[ir.terminator_of(blocks[-1]) if (blocks := op.blocks) else op]

    def is_held(self, tile: ir.Value) -> bool:
        return not isinstance(self.decisions.get(tile), Fuse)

    def is_index(self, tile: ir.Value) -> bool:
        """Whether this is index arithmetic, which is recomputed wherever it is needed."""
        return tile in self._indices

    def last_read(self, tile: ir.Value) -> int:
        block = ir.block_of(tile)
        return max((self._reach(sink.anchor, block) for sink in self._uses(tile)), default=0)

    def _enclosing_loop(self, op: ir.Operation, block: ir.Block) -> ir.Operation | None:
        """The outermost loop around `op` that lies in `block`."""
        loop = None
        while op.block != block:
            op = op.parent
            loop = op if isinstance(op, ir.Loop) else loop
        return loop

    def _reach(self, anchor: ir.Operation, block: ir.Block) -> int:
        loop = self._enclosing_loop(anchor, block)
        return self.position[anchor] if loop is None else self.end(loop)

    def _estimate_costs(self) -> None:
        depths: dict[ir.Value, int] = {}
        for op in self.ops:
            if op not in self._fusible:
                continue
            result, tiles = op.result, [operand for operand in op.operands if ir.shape_of(operand)]
            renames = source_axes(op) is not None
            # What a broadcast repeats is judged by itself, so `loaded[:, None] + arange` stays symbolic.
            starts = isinstance(op, (*_SOURCES, ir.BroadcastOp))
            is_bit_split = bit_split_of(op) is not None
            is_arithmetic = is_bit_split or isinstance(op, _INDEX_ARITHMETIC)
            goes_on = (renames or is_arithmetic) and self._indices.issuperset(tiles)
            if starts or goes_on or ir.is_pointer(ir.element_of(result)):
                self._indices.add(result)

            if result in self._indices:
                self.cost[result] = _COSTLY if isinstance(op, ir.Division) and not is_bit_split else 0
            elif needs_held_source(op):
                self.cost[result] = _COSTLY if isinstance(op, ir.GatherOp) else 2
            else:
                inherited = sum(self.cost.get(tile, 1) for tile in set(tiles))
                self.cost[result] = min(inherited + (0 if renames else self._own_cost(op)), 1000)

            depths[result] = 1 + max((depths.get(tile, 0) for tile in tiles), default=0)
            if depths[result] > _DEEPEST_FUSION:
                self.decisions[result] = Hold.TOO_DEEP
                depths[result] = 0

    def _group_stores(self) -> None:
        for group in find_interleaved(self.ops, self.strides, self.effects):
            wrapping = ir.Remainder, ir.ExtUIOp
            if all(ADDS not in op.attributes and self._never_wraps(op.pointer, wrapping) for op in group):
                self.interleaved[group[-1]] = group
                self.host |= dict.fromkeys(group[:-1], group[-1])

    def _find_riders(self) -> None:
        """Only a row to an array that nothing else touches can wait, and only for the next nest of its
        size."""
        accesses = [
            (op, self.effects.origins(op.pointer)) for op in self.ops if isinstance(op, ir.PointerAccess)
        ]
        if self.has_fences or len(accesses) > _MOST_ACCESSES or ir.find(self.ops[0].parent, ir.AssertOp):
            return
        following: dict[ir.Block, ir.Operation | None] = {}
        for op in reversed(self.ops):
            if op in self.host or op in self.interleaved:
                following[op.block] = None
                continue
            if not isinstance(op, (ir.StoreOp, ir.ReduceOp)):
                if op.regions or isinstance(op, ir.DotOp):
                    following[op.block] = None
                continue
            host = following.get(op.block)
            if (
                isinstance(op, ir.StoreOp)
                and host is not None
                and self.strides.of(op.pointer) == (1,)
                and ir.shape_of(op.pointer) == ir.shape_of(next(iter(host.operands)))
                and not any(
                    other != op and self.effects.may_overlap(origins, self.effects.origins(op.pointer))
                    for other, origins in accesses
                )
            ):
                self.host[op] = host
                self.riders.setdefault(host, []).append(op)
            elif ir.shape_of(next(iter(op.operands))):
                following[op.block] = op

    def _own_cost(self, op: ir.Operation) -> int:
        if isinstance(op, ir.LoadOp):
            is_row = self.strides.contiguous_axis(op.pointer) is not None
            return 1 if is_row or repeats_a_row(self.strides, op.pointer) else _COSTLY
        return _COSTLY if isinstance(op, _SLOW) else 1

    def _uses(self, tile: ir.Value) -> set[Sink]:
        sinks: set[Sink] = set()
        for user, position in ir.uses_of(tile):
            if user not in self._fusible:
                one_nest = isinstance(user, (ir.StoreOp, ir.Combining))
                sinks.add(Sink(self.host.get(user, user), 0 if one_nest else position))
            elif isinstance(user, READS_HELD_SOURCE) or source_axes(user) is not None:
                # Two steps tell evaluations apart well enough, and keep these sets small.
                sinks |= {sink._replace(path=(user, *sink.path[-1:])) for sink in self._sinks[user.result]}
            else:
                sinks |= self._sinks[user.result]
        return sinks

    def _decide(self, op: ir.Operation) -> None:
        tile, sinks = op.result, self._uses(op.result)
        if tile not in self.decisions:
            self.decisions[tile] = self._require(op, sinks) or self._weigh(op, sinks)
        if not self.is_held(tile):
            self._sinks[tile] = sinks
            return
        first = min((sink.anchor for sink in sinks), key=self.position.__getitem__, default=op)
        if (
            isinstance(first, ir.ReduceOp)
            and first.block == op.block
            and not any(sink.path for sink in sinks if sink.anchor == first)
            and not (isinstance(op, ir.LoadOp) and self._is_overwritten(op, self.position[first]))
        ):
            self.written_by.setdefault(first, []).append(tile)
            self._sinks[tile] = {Sink(first)}
        else:
            self._sinks[tile] = {Sink(op)}

    def _require(self, op: ir.Operation, sinks: set[Sink]) -> Hold | Fuse | None:
        """What a right result needs, if anything."""
        tile = op.result
        is_view = isinstance(op, (ir.ReshapeOp, ir.SliceOp)) and needs_held_source(op)
        for user in ir.users_of(tile):
            if is_view and isinstance(user, ir.SliceOp):
                continue
            if isinstance(user, READS_HELD_SOURCE) and user.source == tile and needs_held_source(user):
                return Hold.READ_OUT_OF_ORDER
        if not isinstance(op, ir.LoadOp) or not sinks:
            return None
        if store := self._testing_store(op, sinks):
            self.tested_by.setdefault(store, []).append(op)
            return Fuse.TESTED
        ends = (
            self._reach(sink.anchor, op.block) - (self._updates_in_place(op, sink) or self._feeds(op, sink))
            for sink in sinks
        )
        return Hold.OVERWRITTEN if self._is_overwritten(op, max(ends)) else None

    def _weigh(self, op: ir.Operation, sinks: set[Sink]) -> Hold | Fuse:
        """What is faster."""
        cost = self.cost[op.result]
        if cost == 0:
            return Fuse.INDEX
        if source_axes(op) is not None:  # Its source is judged next.
            return Fuse.RENAMES_AXES
        if not ir.is_float(ir.element_of(op.result)):
            # A check of integers is mostly settled from their bounds, which a held tile would hide.
            sinks = {sink for sink in sinks if not isinstance(sink.anchor, ir.AssertOp)}
        if any(self._enclosing_loop(sink.anchor, op.block) is not None for sink in sinks):
            return Hold.USED_IN_LOOP
        if any(isinstance(step, ir.BroadcastOp) for sink in sinks for step in sink.path):
            return Hold.BROADCAST if cost >= _WORTH_HOLDING_IF_BROADCAST else Fuse.CHEAP
        if len(sinks) > 1:
            return Hold.USED_TWICE if cost >= _WORTH_HOLDING else Fuse.CHEAP
        return Fuse.USED_ONCE

    def _updates_in_place(self, load: ir.LoadOp, sink: Sink) -> bool:
        """Whether `sink` stores each element just where it was loaded from, and nowhere twice."""
        store, pointers = sink.anchor, load.pointer
        if not isinstance(store, ir.StoreOp) or sink.path or store.block != load.block:
            return False
        is_row = store.pointer == pointers and self.strides.of(pointers) in ((1,), (-1,))
        return is_row and self._never_wraps(pointers)

    def _feeds(self, load: ir.LoadOp, sink: Sink) -> bool:
        """Whether `sink` is an update that may read it element by element: no program that it releases
        can write there."""
        is_update = isinstance(sink.anchor, ir.AtomicRMWOp) and sink.anchor.block == load.block
        return is_update and not self.effects.may_overlap(self.effects.origins(load.pointer), self.writes)

    def _testing_store(self, load: ir.LoadOp, sinks: set[Sink]) -> ir.StoreOp | None:
        """The one store that evaluates the load, if only that may overwrite it."""
        store, *others = {sink.anchor for sink in sinks}
        if others or not isinstance(store, ir.StoreOp) or store.block != load.block:
            return None
        if not self._is_overwritten(load, self.position[store]) or isinstance(self._weigh(load, sinks), Hold):
            return None
        is_in_place = all(self._updates_in_place(load, sink) for sink in sinks)
        first = self.interleaved.get(store, [store])[0]
        if is_in_place or self.position[first] < self.position[load]:
            return None
        # A tile that is transposed passes through scratch memory anyway.
        is_hopeless = load.pointer == store.pointer or any(
            self._is_turned(load, store, sink) for sink in sinks
        )
        return None if is_hopeless or self._is_overwritten(load, self.position[first] - 1) else store

    def _is_turned(self, load: ir.LoadOp, store: ir.StoreOp, sink: Sink) -> bool:
        if sink.path:
            return any(isinstance(step, ir.PermuteOp) for step in sink.path)
        axes = {self.strides.contiguous_axis(op.pointer) for op in (load, store)}
        return len(axes - {None}) > 1

    def is_plain_row(self, pointers: ir.Value) -> bool:
        return self.strides.of(pointers) == (1,) and self._never_wraps(pointers)

    def is_read_in_step(self, load: ir.LoadOp) -> bool:
        """Whether a fused load is evaluated only at its store's own index."""
        return not any(sink.path for sink in self._sinks[load.result])

    @staticmethod
    def _never_wraps(pointers: ir.Value, wrapping: tuple[type[ir.Operation], ...] = (ir.Remainder,)) -> bool:
        pending, seen = [pointers], set()
        while pending:
            if (
                ir.shape_of(tile := pending.pop())
                and (op := ir.producer_of(tile)) is not None
                and op not in seen
            ):
                seen.add(op)
                pending += op.operands
        return not any(isinstance(op, wrapping) for op in seen)

    def _is_overwritten(self, load: ir.LoadOp, until: int) -> bool:
        """Whether its memory may change by `until`. A load reads before any later store."""
        origins = self.effects.origins(load.pointer)
        first = bisect.bisect_right(self._write_positions, self.position[load])
        return any(
            not isinstance(write, (ir.StoreOp, ir.AtomicRMWOp))
            or (isinstance(write, ir.AtomicRMWOp) and write.ordering != "relaxed")
            or self.effects.may_overlap(origins, self.effects.origins(write.pointer))
            for write in self._writes[first : bisect.bisect_right(self._write_positions, until)]
        )
