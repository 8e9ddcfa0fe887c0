"""A worker's scratch memory: the carried values of loops, what loads saw, and room to scatter a tile.

Each tape has a slot for each iteration of its loops. A write is kept only if `prune` finds a read, so tapes
get their places last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tegula import ir
from tegula.gradients.reverse.loops import resized, spread
from tegula.gradients.strategy import TAPE_ALIGNMENT, TapeSize

READS, WRITES = "gradient.reads", "gradient.writes"
"""Marks with the name of some memory. An operation that writes it is needed if one that reads it is."""


def row_major(builder: ir.Builder, coordinates: Sequence[ir.Value], shape: Sequence[int]) -> ir.Value:
    """The offsets of the elements at these coordinates, in a dense array of `shape`."""
    offsets = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        offsets = builder.op(ir.MulIOp, offsets, builder.constant(size, offsets.type))
        offsets = builder.op(ir.AddIOp, offsets, coordinate)
    return offsets


def coordinates_in(builder: ir.Builder, shape: Sequence[int]) -> list[ir.Value]:
    found = []
    for axis, size in enumerate(shape):
        line, sizes = builder.op(ir.ArangeOp, type=ir.make_type("i32", [size]), start=0), [size]
        for other in (each for each in range(len(shape)) if each != axis):
            sizes.insert(other, 1)
            line = builder.op(ir.ExpandDimsOp, line, type=ir.make_type("i32", sizes), axis=other)
        if sizes != list(shape):
            line = builder.op(ir.BroadcastOp, line, type=ir.make_type("i32", shape))
        found.append(line)
    return found


class Tape:
    def __init__(self, tapes: Tapes, type_: ir.Type, loops: Sequence[int], is_log: bool) -> None:
        self._tapes, self._type, self.name = tapes, type_, f"tape {len(tapes.all)}"
        self._element = "i8" if ir.element_of(type_) == "i1" else ir.element_of(type_)
        self._count = math.prod(ir.shape_of(type_))
        self.size = TapeSize(self._count * ir.size_of(self._element), tuple(loops), is_log)
        self.start = tapes.entry.constant(0, "i64")
        """In bytes. It stands in until `Tapes.lay_out`."""

    def pointers(
        self, builder: ir.Builder, trips: Sequence[ir.Value], offsets: ir.Value | None = None
    ) -> ir.Value:
        assert self._tapes.memory is not None, "the survey has told the launch that there may be tapes"
        shape = ir.shape_of(self._type)
        first = builder.op(ir.AddPtrOp, self._tapes.memory, self.start)
        first = builder.op(ir.PtrCastOp, first, type=f"!tile.ptr<{self._element}>")
        first = builder.op(ir.HintOp, first, kind="divisibility", values=[16])
        slot = builder.constant(0, "i64")
        for loop, trip in zip(self.size.loops, trips, strict=True):
            earlier = builder.op(ir.MulIOp, slot, self._tapes.slots[loop])
            slot = builder.op(ir.AddIOp, earlier, resized(builder, trip, "i64"))
        first = builder.op(
            ir.AddPtrOp, first, builder.op(ir.MulIOp, slot, builder.constant(self._count, "i64"))
        )
        if not shape:
            return first
        offsets = row_major(builder, coordinates_in(builder, shape), shape) if offsets is None else offsets
        return builder.op(ir.AddPtrOp, spread(builder, first, ir.shape_of(offsets)), offsets)

    def write(self, builder: ir.Builder, trips: Sequence[ir.Value], value: ir.Value) -> None:
        if ir.element_of(value) == "i1":
            value = builder.op(ir.ExtUIOp, value, type=builder.like(value, "i8"))
        builder.create(ir.StoreOp, [self.pointers(builder, trips), value], attributes={WRITES: self.name})

    def read(self, builder: ir.Builder, trips: Sequence[ir.Value]) -> ir.Value:
        type_ = ir.make_type(self._element, ir.shape_of(self._type))
        value = builder.create(ir.LoadOp, [self.pointers(builder, trips)], [type_], {READS: self.name}).result
        return value if type_ == self._type else builder.compare("ne", value, builder.constant(0, type_))


class Tapes:
    def __init__(self, entry: ir.Builder, memory: ir.Value | None, slots: Sequence[ir.Value]) -> None:
        """`entry` inserts near the start of the kernel. `slots` has each loop's number, as an i64."""
        self.entry, self.memory, self.slots = entry, memory, slots
        self.all: list[Tape] = []

    def add(self, type_: ir.Type, loops: Sequence[int] = (), is_log: bool = False) -> Tape:
        self.all.append(Tape(self, type_, loops, is_log))
        return self.all[-1]

    def lay_out(self, builder: ir.Builder, used: Sequence[Tape], worker: ir.Value) -> None:
        """As `tape_bytes` does on the host."""
        starts = [builder.constant(0, "i64")]
        for tape in used:
            size = builder.constant(tape.size.slot_bytes, "i64")
            for loop in tape.size.loops:
                size = builder.op(ir.MulIOp, size, self.slots[loop])
            size = builder.op(ir.AddIOp, size, builder.constant(TAPE_ALIGNMENT - 1, "i64"))
            size = builder.op(ir.AndIOp, size, builder.constant(-TAPE_ALIGNMENT, "i64"))
            starts.append(builder.op(ir.AddIOp, starts[-1], size))
        own = builder.op(ir.MulIOp, worker, starts[-1])
        for tape, start in zip(used, starts, strict=False):
            tape.start.replace_all_uses_with(builder.op(ir.AddIOp, own, start))
