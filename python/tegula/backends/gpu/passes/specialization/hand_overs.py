"""Writes into the sequential program the waits and arrivals that keep its order once the roles run apart.

No wait depends on an arrival that follows it there, so the roles cannot wait for each other in a ring.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tegula import ir
from tegula.backends.gpu.configuration import blocks_of, partition_of
from tegula.backends.gpu.layouts.encoding import is_tmem
from tegula.backends.gpu.marks import MULTICAST, ROLE, VECTOR
from tegula.backends.gpu.passes.async_copies import make_mbarriers, start_copy
from tegula.backends.gpu.passes.pipelining.copies import read_from
from tegula.backends.gpu.passes.pipelining.overlap import LateWaits, deferrable_waits, overlap_dot
from tegula.backends.gpu.passes.pipelining.schedule import Load, is_innermost, ring_type
from tegula.backends.gpu.passes.rewriting import accesses_to, first_user_in, holder_in
from tegula.backends.gpu.passes.specialization.channels import Channel, Signature, arrive, create
from tegula.backends.gpu.passes.specialization.dependences import Dependences
from tegula.backends.gpu.passes.specialization.loans import Shared, find_shared
from tegula.backends.gpu.passes.specialization.roles import (
    ONE_WARP_ELEMENTS,
    MemoryOrder,
    Role,
    largest_tile,
    loops_around,
    role_of,
)
from tegula.backends.gpu.passes.variables import Variables
from tegula.backends.gpu.remarks import remark

_ONE_WARP_COPIES = 256
"""The addresses of more do not fit in its registers."""


def _vectors_of(copy: ir.CopyOp) -> int:
    length: int = ir.attribute_of(copy, VECTOR, (0, 1))[1]
    return math.prod(ir.shape_of(copy.pointer)) // length


def _after(op: ir.Operation) -> ir.Builder:
    return ir.Builder.after(op, op)


def _split_load(load: Load) -> None:
    """Into a copy and a read. The buffer stands in for a TMA load's mbarrier, until there is a channel."""
    builder, loops = ir.Builder(load), loops_around(load)
    buffer = builder.op(ir.AllocOp, type=ring_type(load), slots=1)
    ir.set_attribute(start_copy(builder, load, buffer, lambda: buffer), ROLE, Role.PRODUCER)
    read = read_from(load, buffer)
    if (user := first_user_in(read.block, read.result)) is None:
        read.erase()
    elif loops and is_innermost(loops[0]):
        read.move_before(user)


def _is_async(access: ir.Operation) -> bool:
    return isinstance(access, ir.SharedAccess) and access.is_async_proxy


class HandOvers:
    def __init__(self, kernel: ir.FuncOp, loads: Sequence[Load]) -> None:
        self._kernel, self._variables, block = kernel, Variables(kernel), partition_of(kernel)
        for load in loads:
            _split_load(load)
        for mma in ir.find(kernel, ir.TCMMAOp):
            ir.set_attribute(mma, ROLE, Role.MULTIPLIER)
        self._helping = [op for op in ir.walk(kernel) if ROLE in op.attributes]
        dependences = Dependences(kernel)
        self._repeated = dependences.of(self._helping)
        produced = dependences.of(op for op in self._helping if role_of(op) == Role.PRODUCER)
        copies = sum(map(_vectors_of, (op for op in self._helping if isinstance(op, ir.CopyOp))))
        is_light = largest_tile(produced) <= ONE_WARP_ELEMENTS and copies <= _ONE_WARP_COPIES
        self.warps = {
            Role.CONSUMER: block.num_warps,
            Role.PRODUCER: 1 if is_light else block.chip.group_warps,
        }
        if Role.MULTIPLIER in map(role_of, self._helping):
            self.warps[Role.MULTIPLIER] = 1
        self._lanes = block.chip.lanes
        self._channels: dict[Shared, Channel] = {}

    def write(self) -> ir.Operation:
        """Returns the first operation that belongs to the roles. All warps run those before it."""
        kernel = self._kernel
        first = ir.made_by(ir.Builder(ir.operations_of(kernel.body)[0]).constant(0, "i1"), ir.ConstantOp)
        self._start = ir.Builder(first, kernel.location)
        every, rebuilt = find_shared(kernel), ir.find(kernel, ir.TensorMapOp)
        self._keep_memory_order()
        self._open_channels(every)
        self._share_counts()
        late = self._defer_dots()
        self._close_channels()
        self._await_loads_before(rebuilt)
        for shared, channel in self._channels.items():
            for position, alloc in enumerate(shared.allocs):
                alloc.result.replace_all_uses_with(channel.buffer(ir.Builder(alloc), position))
            if shared.owner == Role.PRODUCER:
                self._lend_loaded(shared, late.get(shared))
            else:
                self._lend_computed(shared, shared.block)
        for alloc in (alloc for shared in every for alloc in shared.allocs):
            alloc.erase()
        self._variables.resolve()
        return first

    def _signature(self, shared: Shared) -> Signature:
        lent = self.warps[shared.owner]
        if shared.owner == Role.PRODUCER:
            # Every warp takes part, or one could fall two phases behind the rest.
            fills = shared.by(Role.PRODUCER)
            by_tma = sum(isinstance(fill, ir.TMALoadOp) for fill in fills)
            lent = by_tma + (lent * self._lanes if by_tma < len(fills) else lent * (lent > 1))
        types = tuple(ir.element_of(alloc.result) for alloc in shared.allocs)
        blocks = max(ir.attribute_of(op, MULTICAST, 1) for op in shared.accesses)
        returned = blocks * sum(map(self.warps.__getitem__, shared.borrowers))
        return Signature(shared.owner, types, shared.slots, lent, returned, blocks > 1)

    def _open_channels(self, every: list[Shared]) -> None:
        latest: dict[tuple[Signature, int], tuple[list[ir.Loop], Channel]] = {}
        for shared in every:
            signature, loops = self._signature(shared), loops_around(shared.allocs[0])[:1]
            for key in zip(itertools.repeat(signature), itertools.count()):
                earlier, channel = latest.get(key) or (
                    loops,
                    Channel(self._start, self._variables, signature),
                )
                if key not in latest or _follows(earlier, loops):
                    break
            latest[key] = loops, channel
            self._channels[shared] = channel

    def _share_counts(self) -> None:
        leaders: dict[object, Channel] = {}
        for channel in dict.fromkeys(self._channels.values()):
            users = [shared for shared, used in self._channels.items() if used is channel]
            places = frozenset((shared.block, shared.slots) for shared in users)
            ends_blocks = channel.owner == Role.PRODUCER and all(x.block != self._kernel.body for x in users)
            if ends_blocks and (leader := leaders.setdefault(places, channel)) is not channel:
                channel.keep_step_with(leader)

    def _behind(self, ops: Iterable[ir.Operation]) -> ir.Builder:
        """At the kernel's top level."""
        top = ir.operations_of(self._kernel.body)
        holders = {holder_in(self._kernel.body, op) for op in ops}
        return ir.Builder(top[1 + max(place for place, op in enumerate(top) if op in holders)])

    def _close_channels(self) -> None:
        """Each owner takes its slots back, and the consumer learns when the last dot has ended."""
        channels = list(dict.fromkeys(self._channels.values()))
        if Role.MULTIPLIER in self.warps:
            builder, ended = self._behind(self._helping), make_mbarriers(self._start, 1, 1)
            arrive(Role.MULTIPLIER, builder, ended)
            builder.create(ir.SyncOp)
            rings = [ring for channel in channels for ring in channel.rings]
            builder.create(ir.MBarrierWaitOp, [ended, builder.constant(0, "i32"), *rings])
        for channel in channels:
            users = (shared for shared, used in self._channels.items() if used is channel)
            channel.drain(builder := self._behind(op for shared in users for op in shared.accesses))
            if channel.owner == Role.PRODUCER:  # TMA may be the next to fill that memory.
                create(Role.PRODUCER, builder, ir.ProxyFenceOp)

    def _await_loads_before(self, maps: list[ir.TensorMapOp]) -> None:
        """A tensor map that is built again in a loop must outlast the loads that use it."""
        is_paired = any(mma.paired for mma in ir.find(self._kernel, ir.TCMMAOp))
        for op in filter(loops_around, maps):
            users = ir.users_of(op.result)
            using = (channel for each, channel in self._channels.items() if set(users) & set(each.accesses))
            # Only a slot's return shows that a load has ended in another block.
            is_seen_elsewhere = is_paired or MULTICAST in op.attributes
            for channel in dict.fromkeys(using):
                (channel.drain if is_seen_elsewhere else channel.await_fills)(ir.Builder(op))

    def _defer_dots(self) -> dict[Shared, LateWaits]:
        """For the buffers whose last dot runs on into the next iteration."""
        late: dict[Shared, LateWaits] = {}
        for loop in filter(is_innermost, ir.find(self._kernel, ir.ForOp)):
            own = [each for each in self._channels if each.block == loop.body and each.slots > 1]
            rings = {a.result: self._channels[x].rings[i] for x in own for i, a in enumerate(x.allocs)}
            for wait in deferrable_waits(loop, set(rings)) if own else ():
                users = [each for each in own if wait in each.accesses]
                if all(each.span(Role.CONSUMER)[1] == wait for each in users):
                    wait.buffers = [rings.get(buffer, buffer) for buffer in wait.buffers]
                    late |= dict.fromkeys(users, overlap_dot(loop, wait))
                    for shared in self._channels:
                        shared.accesses = [op for alloc in shared.allocs for op in accesses_to(alloc.result)]
        return late

    def _lend_loaded(self, shared: Shared, late: LateWaits | None) -> None:
        channel, fills = self._channels[shared], shared.by(Role.PRODUCER)
        by_tma = [fill for fill in fills if isinstance(fill, ir.TMALoadOp)]
        first, last = shared.span(Role.PRODUCER)
        channel.acquire(ir.Builder(first))
        for load in by_tma:
            load.mbarrier = channel.lent(ir.Builder(load))
        builder = _after(last)
        if has_copies := len(by_tma) < len(fills):
            create(Role.PRODUCER, builder, ir.MBarrierArriveOp, [channel.lent(builder)], by="copies")
        elif self.warps[Role.PRODUCER] > 1:
            arrive(Role.PRODUCER, builder, channel.lent(builder))

        spans = {role: shared.span(role) for role in shared.borrowers}
        is_top = shared.block == self._kernel.body
        channel.advance(
            _after(shared.steps(shared.block)[-1][0])
            if is_top
            else ir.Builder(ir.terminator_of(shared.block))
        )
        for role, (first, last) in spans.items():
            builder, kinds = ir.Builder(first), set(map(_is_async, shared.by(role)))
            channel.borrow(role, builder)
            if has_copies and True in kinds:
                create(role, builder, ir.ProxyFenceOp)
            builder = _after(last)
            if by_tma and False in kinds:
                create(role, builder, ir.ProxyFenceOp)
            if late is None:
                channel.give_back(role, builder)
                continue
            loop, inside, after = late
            builder = _after(inside)
            channel.give_back_previous(role, builder, builder.compare("ne", loop.index, loop.lower))
            builder = _after(after)
            ran = builder.compare("ult" if loop.is_unsigned else "slt", loop.lower, loop.upper)
            channel.give_back_previous(role, builder, ran)

    def _lend_computed(self, shared: Shared, block: ir.Block) -> None:
        """Between the consumer and the multiplier, in either direction and at any depth."""
        channel, owner, (borrower,) = self._channels[shared], shared.owner, shared.borrowers
        is_held, latest = False, None
        for roles, steps in itertools.groupby(shared.steps(block), key=lambda step: step[1]):
            ops = [op for op, _ in steps]
            if roles == {owner}:
                channel.acquire(ir.Builder(ops[0]))
            elif roles == {borrower}:
                # As early as the owner can: right after it last had a hand in them.
                builder = ir.Builder(ops[0]) if latest is None or not is_held else _after(latest)
                if not is_held:
                    channel.acquire(builder)
                if not is_tmem(shared.allocs[0].result):
                    create(owner, builder, ir.ProxyFenceOp)
                arrive(owner, builder, channel.lent(builder))
                channel.borrow(borrower, ir.Builder(ops[0]))
                builder = _after(ops[-1])
                channel.give_back(borrower, builder)
                channel.advance(builder)
            else:
                for inner in (inner for op in ops for inner in op.blocks):
                    self._lend_computed(shared, inner)
            is_held, latest = roles == {owner}, ops[-1]

    def _keep_memory_order(self) -> None:
        """All roles meet before and after the consumer does what their loads may not cross."""
        order, top = MemoryOrder(self._kernel), ir.operations_of(self._kernel.body)

        def origins(kinds: tuple[type[ir.GlobalAccess], ...]) -> frozenset[int]:
            loads = (op for op in self._repeated if isinstance(op, kinds))
            return frozenset[int]().union(*(order.effects.origins(op.address) for op in loads))

        loaded, read = origins((ir.LoadOp,)), origins((ir.GlobalAccess,))
        helped = [place for place, op in enumerate(top) if op in self._repeated]
        places: list[ir.Operation] = []

        def visit(ops: Sequence[ir.Operation]) -> None:
            for is_repeated, run in itertools.groupby(ops, key=self._repeated.__contains__):
                if is_repeated:
                    for block in (x for op in run if isinstance(op, ir.ControlFlow) for x in op.blocks):
                        visit(ir.operations_of(block))
                elif stops := [op for op in run if order.stops(op, read)]:
                    following = ir.operations_of(stops[-1].block)
                    places.extend([stops[0], following[following.index(stops[-1]) + 1]])
                    if loops_around(stops[0]):
                        remark(stops[0], "stalled producer", "it may write what is loaded, or orders memory")

        visit(top[: helped[-1] + 1])
        # By then the consumer has seen every copy end, but another role may yet have a bound to load.
        # Of another block's copies it has seen nothing.
        is_split = blocks_of(self._kernel) > 1
        places += [op for op in top[helped[-1] + 1 :] if order.stops(op, read if is_split else loaded)][:1]
        if places:
            met, parity = make_mbarriers(self._start, 1, len(self.warps)), self._variables.new(0)
            for builder in map(ir.Builder, places):
                self._meet(builder, met, parity)
                if is_split:
                    builder.create(ir.SyncOp, attributes={"cluster": "all"})
                    self._meet(builder, met, parity)

    def _meet(self, builder: ir.Builder, mbarrier: ir.Value, parity: int) -> None:
        now = self._variables.read(builder, parity)
        for role in self.warps:
            create(role, builder, ir.MBarrierArriveOp, [mbarrier])
            create(role, builder, ir.MBarrierWaitOp, [mbarrier, now])
        self._variables.write(builder, parity, builder.op(ir.XOrIOp, now, builder.constant(1, "i32")))


def _follows(earlier: list[ir.Loop], later: list[ir.Loop]) -> bool:
    """Whether both are a loop, and neither is or holds the other."""
    return bool(earlier and later) and not any(
        a[0] in (b[0], *b[0].ancestors()) for a, b in ((earlier, later), (later, earlier))
    )
