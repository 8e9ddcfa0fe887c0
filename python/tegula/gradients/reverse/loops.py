"""Brings loops into the form that the reverse sweep takes: `scf.for`, with no counter among what it carries.

    for i in range(0, n, 4):          for i in range(0, n, 4):
        x = load(p)              ->       x = load(start + i // 4 * step)
        p += step

A `while` loop becomes a copy of itself that only counts its iterations, and then a `for` loop of as many.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir

NUMBER = "gradient.loop"
"""The mark that tells a launch which loop a tape belongs to."""
INERT = "gradient.inert"
"""The mark of a loop that only counts."""


def number_of(loop: ir.Operation) -> int:
    return ir.attribute_of(loop, NUMBER)


def remove_marks(holder: ir.Operation, *marks: str) -> None:
    for op in ir.walk(holder):
        for mark in marks:
            if mark in op.attributes:
                del op.attributes[mark]


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    holder = ir.holder_of(ir.block_of(value))
    return holder == op or op in holder.ancestors()


def resized(builder: ir.Builder, value: ir.Value, element: str) -> ir.Value:
    """A signed integer, in another width."""
    before, after = ir.bit_width(ir.element_of(value)), ir.bit_width(element)
    if before == after:
        return value
    return builder.op(ir.ExtSIOp if before < after else ir.TruncIOp, value, type=builder.like(value, element))


def spread(builder: ir.Builder, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """A scalar, in every element."""
    if not shape or ir.shape_of(value):
        return value
    return builder.op(ir.SplatOp, value, type=ir.make_type(ir.element_of(value), shape))


def trip_count(builder: ir.Builder, lower: ir.Value, upper: ir.Value, step: ir.Value) -> ir.Value:
    zero, one = (builder.constant(each, lower.type) for each in (0, 1))
    last = builder.op(ir.DivUIOp, builder.op(ir.SubIOp, builder.op(ir.SubIOp, upper, lower), one), step)
    return builder.select(builder.compare("slt", lower, upper), builder.op(ir.AddIOp, last, one), zero)


def trip_in(builder: ir.Builder, loop: ir.Loop, block: ir.Block) -> ir.Value:
    """How many iterations came before the present one, in a block of the loop."""
    if isinstance(loop, ir.ForOp):
        return builder.op(ir.DivUIOp, builder.op(ir.SubIOp, loop.index, loop.lower), loop.step)
    return ir.arguments_of(block)[-1]


def number_loops(kernel: ir.FuncOp) -> int:
    """Also has each `while` loop carry its trip last. No clean-up may run afterwards."""
    loops = ir.find(kernel, ir.Loop)
    for number, loop in reversed(list(enumerate(loops))):
        ir.set_attribute(_with_counter(loop) if isinstance(loop, ir.WhileOp) else loop, NUMBER, number)
    return len(loops)


def _with_counter(loop: ir.WhileOp) -> ir.WhileOp:
    builder, blocks = ir.Builder(loop), loop.blocks
    one, types = builder.constant(1, "i64"), [result.type for result in loop.results]
    new = builder.rebuild(loop, [*loop.initial, builder.constant(0, "i64")], [*types, one.type])
    for block, region in zip(blocks, new.regions, strict=True):
        trip, end = block.add_argument(one.type, loop.location), ir.terminator_of(block)
        with builder.at(end):
            following = trip if isinstance(end, ir.ConditionOp) else builder.op(ir.AddIOp, trip, one)
            builder.rebuild(end, [*end.operands, following], [])
        end.erase()
        block.append_to(region)
    ir.replace(loop, *new.results[:-1])
    return new


def clone_block(
    builder: ir.Builder, block: ir.Block, arguments: Sequence[ir.Value], names: dict[ir.Value, ir.Value]
) -> list[ir.Value]:
    """Copies all but its terminator, and gives what that hands on."""
    names.update(zip(ir.arguments_of(block), arguments, strict=True))
    for op in ir.operations_of(block)[:-1]:
        builder.clone(op, names)
    return [names.get(value, value) for value in ir.terminator_of(block).values]


def count_first(loop: ir.WhileOp) -> None:
    builder = ir.Builder(loop)
    counting = builder.clone(loop, {})
    ir.mark(counting, INERT)
    zero, one = builder.constant(0, "i64"), builder.constant(1, "i64")

    def iteration(trip: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        passed = clone_block(builder, loop.test, [*carried[:-1], trip], {})
        return clone_block(builder, loop.body, passed, {})

    final = builder.for_loop(zero, counting.results[-1], one, loop.initial, iteration)
    counted = ir.made_by(final[-1], ir.ForOp)
    ir.set_attribute(counted, NUMBER, number_of(loop))
    ir.replace(loop, *clone_block(builder, loop.test, final, {}))
    solve_counters(counted)


def _moves(loop: ir.ForOp, position: int) -> list[tuple[ir.Operation, ir.Value]] | None:
    """The additions that each iteration applies to a carried value, if they add the same each time."""
    carried, value = loop.carried[position], loop.end.values[position]
    moves: list[tuple[ir.Operation, ir.Value]] = []
    while value != carried:
        if not isinstance(op := ir.producer_of(value), (ir.AddIOp, ir.SubIOp, ir.AddPtrOp)):
            return None
        value, amount = op.operands
        if isinstance(op, ir.AddIOp) and is_inside(amount, loop):
            value, amount = amount, value
        if is_inside(amount, loop) or ir.element_of(value) == "i1":
            return None
        moves.append((op, amount))
    return moves


def _times(builder: ir.Builder, amount: ir.Value, trips: ir.Value, element: str) -> ir.Value:
    """A uniform amount is multiplied as a scalar, so that address analyses see a tile move as a whole."""
    shape, producer = ir.shape_of(amount), ir.producer_of(amount)
    if isinstance(producer, ir.SplatOp):
        amount = producer.source
    elif isinstance(producer, ir.ConstantOp):
        amount = builder.constant(producer.value, ir.element_of(amount))
    factor = spread(builder, resized(builder, trips, element), ir.shape_of(amount))
    return spread(builder, builder.op(ir.MulIOp, resized(builder, amount, element), factor), shape)


def solve_counters(loop: ir.ForOp) -> None:
    """Computes from the index each carried integer or pointer that is affine in it."""
    builder, first = ir.Builder(loop), ir.operations_of(loop.body)[0]

    def after(trips: ir.Value, value: ir.Value, moves: list[tuple[ir.Operation, ir.Value]]) -> ir.Value:
        for op, amount in moves:
            element = "i64" if isinstance(op, ir.AddPtrOp) else ir.element_of(amount)
            value = builder.op(type(op), value, _times(builder, amount, trips, element))
        return value

    for position, (start, carried) in enumerate(zip(loop.initial, loop.carried, strict=True)):
        if not (moves := _moves(loop, position)):
            continue
        count = trip_count(builder, loop.lower, loop.upper, loop.step)
        loop.results[position].replace_all_uses_with(after(count, start, moves))
        with builder.at(first):
            carried.replace_all_uses_with(after(trip_in(builder, loop, loop.body), start, moves))
        ir.Use(loop.end, position).replace(carried)


def only_accumulates(loop: ir.ForOp) -> bool:
    """Whether no value in its body depends on an earlier iteration, but for the sums that it hands on."""

    def is_summed(value: ir.Value, position: int) -> bool:
        while uses := ir.uses_of(value):
            (user, place), *others = uses
            if others or user.block != loop.body:
                return False
            if user == loop.end:
                return place == position
            is_term = isinstance(user, (ir.AddFOp, ir.AddIOp, ir.FloatConversion))
            is_term |= isinstance(user, ir.SubFOp) and place == 0
            if not is_term and not (isinstance(user, ir.DotOp) and user.accumulator == value):
                return False
            value = user.result
        return False

    return all(is_summed(value, position) for position, value in enumerate(loop.carried))
