"""Finds the buffers that several roles touch, and where each passes from one role to another."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tegula import ir
from tegula.backends.gpu.configuration import chip_of, num_stages_of
from tegula.backends.gpu.layouts.encoding import bytes_of, columns_of, is_tmem
from tegula.backends.gpu.passes.pipelining.schedule import is_innermost
from tegula.backends.gpu.passes.rewriting import accesses_to, holder_in, trips_of
from tegula.backends.gpu.passes.specialization.roles import Role, holds_dot, loops_around, role_of


@dataclass(eq=False)
class Shared:
    """Buffers of one block that change hands together. They belong to the role that touches them first."""

    allocs: list[ir.AllocOp]
    accesses: list[ir.Operation]
    owner: Role
    slots: int = 1

    @property
    def block(self) -> ir.Block:
        return self.allocs[0].block

    @property
    def borrowers(self) -> list[Role]:
        return sorted(set(map(role_of, self.accesses)) - {self.owner})

    def by(self, role: Role) -> list[ir.Operation]:
        return [op for op in self.accesses if role_of(op) == role]

    def steps(self, block: ir.Block) -> list[tuple[ir.Operation, set[Role]]]:
        """The operations of a block that touch them, each with the roles that do so there."""
        roles = defaultdict[ir.Operation | None, set[Role]](set)
        for access in self.accesses:
            roles[holder_in(block, access)].add(role_of(access))
        return [(op, roles[op]) for op in ir.operations_of(block) if op in roles]

    def span(self, role: Role) -> tuple[ir.Operation, ir.Operation]:
        own = [op for op, roles in self.steps(self.block) if role in roles]
        return own[0], own[-1]


def _slots_for_loads(alloc: ir.AllocOp) -> int:
    loops = loops_around(alloc)
    if not loops or not is_innermost(loops[0]):
        return 1
    asked = (ir.attribute_of(loop, "tile.num_stages") for loop in loops)
    stages = next((each for each in asked if each is not None), num_stages_of(alloc))
    trips = trips_of(loops[0]) if len(loops) == 1 and isinstance(loops[0], ir.ForOp) else None
    return max(1, min(stages, trips or stages))


def _dot_served(shared: Shared) -> ir.Operation | None:
    """The first that follows a use of the buffers, or else the last."""
    first = next(op for op, roles in shared.steps(shared.block) if roles != {shared.owner})
    dots = [op for op in ir.operations_of(shared.block) if holds_dot(op)]
    return next((dot for dot in dots if not dot.is_before_in_block(first)), dots[-1] if dots else None)


def _is_lent_once(shared: Shared) -> bool:
    roles = [each for _, each in shared.steps(shared.block)]
    return all(len(each) == 1 for each in roles) and sum(map(set.__ne__, roles, roles[1:])) == 1


def _top_level_span(shared: Shared, top: Sequence[ir.Operation]) -> range:
    places = [top.index(holder_in(top[0].block, op) or op) for op in shared.accesses]
    return range(min(places), max(places) + 1)


def _double_results(kernel: ir.FuncOp, every: list[Shared]) -> None:
    """With two buffers for a result, the next dot runs while the consumer reads the last."""
    top, matrices = ir.operations_of(kernel.body), [each for each in every if is_tmem(each.allocs[0].result)]
    spans = {each: _top_level_span(each, top) for each in matrices}
    landing = max((columns_of(op.landing) for op in ir.find(kernel, ir.TCScaledMMAOp)), default=0)

    def columns(owner: Role, place: int) -> int:
        live = (each for each in matrices if each.owner == owner and place in spans[each])
        return sum(each.slots * columns_of(each.allocs[0].result) for each in live)

    def fits() -> bool:
        places = {span.start for span in spans.values()}
        need = sum(max(columns(owner, place) for place in places) for owner in Role)
        return need + landing <= chip_of(kernel).tensor_columns

    for shared in sorted(matrices, key=lambda each: -len(loops_around(each.allocs[0]))):
        loops = [loop for op in shared.accesses for loop in loops_around(op)]
        is_allowed = not any("tile.disallow_acc_multi_buffer" in loop.attributes for loop in loops)
        is_repeated = bool(loops_around(shared.allocs[0]))
        if shared.owner == Role.MULTIPLIER and is_repeated and is_allowed and _is_lent_once(shared):
            shared.slots = 2
            shared.slots -= not fits()


def _fit_rings(kernel: ir.FuncOp, loaded: list[Shared]) -> None:
    """An ordinary pipeline may have a slot fewer, and what fits there must fit here."""
    needs = Counter[ir.Block]()
    for shared in loaded:
        needs[shared.block] += shared.slots * sum(bytes_of(alloc.result) for alloc in shared.allocs)
    for shared in loaded:
        shared.slots -= shared.slots > 1 and needs[shared.block] >= chip_of(kernel).shared_bytes


def _each_buffer(kernel: ir.FuncOp) -> Iterator[Shared]:
    times = {op: time for time, op in enumerate(ir.walk(kernel))}
    for alloc in ir.find(kernel, ir.AllocOp):
        accesses = sorted(accesses_to(alloc.result), key=times.__getitem__)
        if len(set(map(role_of, accesses))) > 1:
            yield Shared([alloc], accesses, role_of(accesses[0]))


def find_shared(kernel: ir.FuncOp) -> list[Shared]:
    """The loads for one dot go together, which saves mbarriers. Those for the next are returned apart."""
    found, loaded = [], dict[object, Shared]()
    for shared in _each_buffer(kernel):
        if shared.owner == Role.PRODUCER:
            shared.slots = _slots_for_loads(shared.allocs[0])
            if (first := loaded.setdefault((shared.block, _dot_served(shared)), shared)) is not shared:
                first.allocs += shared.allocs
                first.accesses += shared.accesses
                continue
        found.append(shared)
    _fit_rings(kernel, list(loaded.values()))
    _double_results(kernel, found)
    return found
