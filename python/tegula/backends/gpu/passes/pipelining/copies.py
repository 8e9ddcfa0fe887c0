"""Splits each scheduled load into a copy to a ring of buffers, which can run ahead, and a read from it.

With a depth of 2 and as many slots, once the copies have moved:

    for i in range(n):               copy(0); copy(1); wait(1)
        compute(load(i))       =>    for i in range(n):
                                         compute(read(slot i % 2))
                                         copy(i + 2) into slot i % 2; wait(1)
                                     wait(0)
"""

from __future__ import annotations

import functools

from tegula import ir
from tegula.backends.gpu.passes.async_copies import make_mbarriers, start_copy, take_from
from tegula.backends.gpu.passes.pipelining.expand import Stage
from tegula.backends.gpu.passes.pipelining.schedule import Load, Schedule, nonzero_fill, ring_type
from tegula.backends.gpu.passes.pipelining.slices import cut_dead_cycles
from tegula.backends.gpu.passes.rewriting import alloc_of, carry_more, set_next


class Copies:
    """The rings of one loop. `loop` takes the place of the schedule's, and counts through their slots."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, builder = schedule, ir.Builder(schedule.loop)
        single, self._place = schedule.read_before_refill, schedule.place_of_copies
        self._rings = {
            load: builder.op(ir.AllocOp, type=ring_type(load), slots=1 if load in single else schedule.slots)
            for load in schedule.loads
        }
        self._by_tma = [load for load in schedule.loads if isinstance(load, ir.ViewLoadOp)]
        self._mbarriers = make_mbarriers(builder, schedule.slots, len(self._by_tma)) if self._by_tma else None
        self._copied = [ring for load, ring in self._rings.items() if load not in self._by_tma]

        self._numbers = [builder.constant(number, "i32") for number in range(schedule.slots)]
        zero, last = self._numbers[0], self._numbers[-1]
        self.loop, (self._slot, self._previous, self._parity) = carry_more(schedule.loop, [zero, last, zero])

    def _mbarrier(self, builder: ir.Builder) -> ir.Value:
        assert self._mbarriers is not None
        return builder.op(ir.SlotOp, self._mbarriers, self._slot)

    def _buffer(self, builder: ir.Builder, load: Load) -> ir.Value:
        ring = self._rings[load]
        return builder.op(ir.SlotOp, ring, self._slot if alloc_of(ring).slots > 1 else self._numbers[0])

    def start(self) -> Stage:
        """Puts a copy before each load, and says where the copies belong."""
        schedule, starts = self._schedule, list[ir.Operation]()
        for load in self._rings:
            builder = ir.Builder(load)
            buffer = self._buffer(builder, load)
            starts.append(start_copy(builder, load, buffer, functools.partial(self._mbarrier, builder)))
        if self._copied:
            starts.append(ir.Builder.after(starts[-1], self.loop).create(ir.CommitOp))
        place = self._place if schedule.refills_early else self.loop.end
        if schedule.has_late_mmas:
            ir.Builder(place, self.loop.location).create(ir.WaitMMAsOp, attributes={"pending": 1})
        free = self._previous if schedule.slots > schedule.depth else self._slot
        return Stage(starts, schedule.depth, place, {self._slot: [*self._numbers[: schedule.depth], free]})

    def finish(self, loop: ir.ForOp) -> None:
        """In the expanded loop: steps through the slots, waits for the copies, and reads what they bring."""
        builder, pending = ir.Builder(loop.end, loop.location), self._schedule.depth - 1
        wraps = builder.compare("eq", self._slot, self._numbers[-1])
        advanced = builder.select(
            wraps, self._numbers[0], builder.op(ir.AddIOp, self._slot, builder.constant(1, "i32"))
        )
        flipped = builder.op(ir.XOrIOp, self._parity, builder.op(ir.ExtUIOp, wraps, type="i32"))
        set_next(loop, [self._slot, self._previous, self._parity], [advanced, self._slot, flipped])
        after = ir.Builder.after(loop, loop)
        if self._schedule.has_late_mmas:
            after.create(ir.WaitMMAsOp, attributes={"pending": 0})
        if self._copied:
            for where, left in (ir.Builder(loop), pending), (builder, pending), (after, 0):
                where.create(ir.WaitCopiesOp, self._copied, attributes={"pending": left})
        if self._mbarriers is not None:
            builder = ir.Builder(self._by_tma[0])
            builder.create(ir.MBarrierWaitOp, [self._mbarrier(builder), self._parity])
            after.create(ir.MBarrierDropOp, [self._mbarriers])
        for load in self._rings:
            read_from(load, self._buffer(ir.Builder(load), load))
        cut_dead_cycles(loop)


def read_from(load: Load, buffer: ir.Value) -> ir.ReadOp:
    """Replaces a load with what its copy has left in a buffer."""
    builder = ir.Builder(load)
    if (fill := nonzero_fill(load)) is None:
        tile = whole = take_from(builder, load, buffer)
    else:
        tile = builder.op(
            ir.ReadOp, buffer, type=load.result.type, origin=[0] * len(ir.shape_of(load.result))
        )
        whole = builder.select(fill[0], tile, fill[1])
    ir.replace(load, whole)
    return ir.made_by(tile, ir.ReadOp)
