"""The third phase: a prologue starts the first iterations' copies, and each iteration starts a later one's.

With a depth of 2 and as many slots:

    copy(0); copy(1); wait(1)
    for i in range(n):
        compute(slot i % 2)
        copy(i + 2) into slot i % 2; wait(1)
    wait(0)

A copy for an iteration past the end is masked off, so there is no epilogue and any trip count works.
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.nvidia.passes.pipelining.copies import Copies
from tegula.backends.nvidia.passes.pipelining.schedule import Schedule, is_pure, slice_of
from tegula.backends.nvidia.passes.rewriting import Loop, builder_after, users_of


def index_limit(builder: ir.Builder, loop: Loop, distance: int) -> ir.Value:
    """An index below this has `distance` more iterations after it. It saturates, and never wraps."""
    _, upper, step = list(loop.op.operands)[:3]
    reach = distance * ir.constant_of(step)
    floor = builder.constant(reach - (1 << ir.bit_width(ir.element_of(step)) - 1), step.type)
    return builder.op(
        "arith.subi", builder.op("arith.maxsi", upper, floor), builder.constant(reach, step.type)
    )


def expand(schedule: Schedule) -> None:
    loop, depth = schedule.loop, schedule.depth
    lower, _, step = list(loop.op.operands)[:3]
    builder, index = ir.Builder(loop.op), loop.body.arguments[0]
    copies = Copies(builder, schedule)
    following = [loop.next(value) for value in schedule.carried]

    def start(
        now: ir.Value, distance: int, bound: ir.Value, state: list[ir.Value], slot: ir.Value
    ) -> list[ir.Value]:
        later = builder.op("arith.addi", now, builder.constant(distance * ir.constant_of(step), step.type))
        renamed = {index: later, **dict(zip(schedule.carried, state, strict=True))}
        copies.start(builder, renamed, builder.compare("slt", now, bound), slot)
        return [renamed.get(value, value) for value in following]

    state = [loop.initial(value) for value in schedule.carried]
    for stage in range(depth):
        state = start(lower, stage, index_limit(builder, loop, stage), state, builder.constant(stage, "i32"))
    copies.wait(builder, depth - 1)
    bound = index_limit(builder, loop, depth)
    zero, one, last = (builder.constant(number, "i32") for number in (0, 1, schedule.slots - 1))
    slot, previous, parity, *state = loop.carry([zero, last, zero, *state])

    builder = ir.Builder(
        ir.operations_of(loop.body)[0] if schedule.refills_early else loop.end, loop.op.location
    )
    loop.set_next(state, start(index, depth, bound, state, previous if schedule.slots > depth else slot))
    builder = ir.Builder(loop.end, loop.op.location)
    wraps = builder.compare("eq", slot, last)
    advanced = builder.select(wraps, zero, builder.op("arith.addi", slot, one))
    flipped = builder.op("arith.xori", parity, builder.op("arith.extui", wraps, type="i32"))
    loop.set_next([slot, previous, parity], [advanced, slot, flipped])
    copies.wait(builder, depth - 1)
    copies.replace_loads(slot, parity)
    copies.finish(builder_after(loop.op, loop.op))
    _cut_dead_cycles(loop)


def _cut_dead_cycles(loop: Loop) -> None:
    """Stops updating the carried values that now serve nothing but their own next value."""
    effects = [op for op in ir.operations_of(loop.body)[:-1] if op.name != "tile.load" and not is_pure(op)]
    used = [value for op in effects for each in (op, *ir.walk(op)) for value in each.operands]
    used += [value for value, result in zip(loop.carried, loop.op.results, strict=True) if users_of(result)]
    _, live = slice_of(loop, used)
    dead = [value for value in loop.carried if value not in live]
    loop.set_next(dead, dead)
