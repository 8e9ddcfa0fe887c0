"""Copies a block, and then walks it backwards with the gradient of each value.

    for i in range(n):              for i in range(n): tape[i] = s; s = f(s, i)
        s = f(s, i)           ->    for i in reversed(range(n)):
                                        s = tape[i]; f(s, i); ds = the rules of f, from ds

A block inside a branch or a loop is copied once more where its gradient is computed, so only what a loop
carries needs a tape. A loop with more iterations than slots is reversed in stretches, and runs again before
each.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import tegula.language as tl
from tegula import ir
from tegula.gradients import strategy
from tegula.gradients.reverse import helpers
from tegula.gradients.reverse.accesses import GradientArray
from tegula.gradients.reverse.activity import is_float, live_operations
from tegula.gradients.reverse.loops import (
    INERT,
    clone_block,
    is_inside,
    number_of,
    only_accumulates,
    resized,
    trip_count,
)
from tegula.gradients.reverse.pointers import FOREIGN_ADVICE, chain_of
from tegula.gradients.reverse.rules import RULES, WAY_OUT, Step
from tegula.gradients.reverse.tapes import Tape, Tapes
from tegula.gradients.reverse.tracing import is_redirection, refusal, targets_of
from tegula.gradients.reverse.values import as_value, gradient_type, zero_gradient
from tegula.language.tiles import tensor

_Gradients = dict[ir.Value, tensor]


class Sweep:
    def __init__(
        self,
        builder: ir.Builder,
        active: Container[ir.Value],
        arrays: Mapping[ir.Value, GradientArray],
        tapes: Tapes,
        unbounded: Container[int],
    ) -> None:
        self._builder, self._active, self._arrays = builder, active, arrays
        self._tapes, self._unbounded = tapes, unbounded
        self._copies: dict[ir.Value, ir.Value] = {}
        self._loop_tapes: dict[ir.Operation, list[Tape]] = {}

    def _copy_of(self, value: ir.Value) -> ir.Value:
        return self._copies.get(value, value)

    def _wants_gradient(self, value: ir.Value) -> bool:
        return value in self._active and is_float(value)

    def _array_of(self, op: ir.Operation) -> GradientArray | None:
        return self._arrays.get(chain_of(op.pointer).root) if isinstance(op, ir.PointerAccess) else None

    def _add(self, gradients: _Gradients, value: ir.Value, share: tensor | None) -> None:
        if share is not None and self._wants_gradient(value):
            share = tl.cast(share, gradient_type(value))
            gradients[value] = gradients[value] + share if value in gradients else share

    def differentiate(self, block: ir.Block, gradients: _Gradients | None = None) -> None:
        gradients = {} if gradients is None else gradients
        ops = ir.operations_of(block)[:-1]
        for op in ops:
            if isinstance(op, ir.ForOp) and INERT not in op.attributes and not only_accumulates(op):
                self._builder.location = op.location
                self._loop_tapes[op] = [self._tapes.add(each.type, [number_of(op)]) for each in op.carried]
                self._copies.update(
                    zip(op.results, self._fill_tapes(op, self._copy_of(op.upper)), strict=True)
                )
            else:
                self._builder.clone(op, self._copies)
        for op in reversed(ops):
            self._builder.location = op.location
            incoming = [gradients.pop(result, None) for result in op.results]
            if isinstance(op, ir.PointerAccess):
                self._access(op, next(iter(incoming), None), gradients)
            elif isinstance(op, (ir.ForOp, ir.IfOp)):
                self._control_flow(op, incoming, gradients)
            elif any(each is not None for each in incoming):
                self._pure(op, incoming, gradients)

    def _pure(self, op: ir.Operation, incoming: Sequence[tensor | None], gradients: _Gradients) -> None:
        operands = list(op.operands)
        if isinstance(op, ir.InlineAsmOp):
            if not is_redirection(op):
                raise refusal(op, f"cannot differentiate inline assembly. {WAY_OUT}")
            operands = targets_of(op)
            shares: Sequence[tensor | None] = helpers.pull_back(
                op, incoming, list(map(self._copy_of, operands))
            )
        else:
            (gradient,), (result, *values) = (
                incoming,
                (as_value(self._copy_of(x)) for x in (op.result, *operands)),
            )
            assert gradient is not None
            shares = RULES[type(op)](Step(op, gradient, result, values, self._tapes))
        for operand, share in zip(operands, shares, strict=True):
            self._add(gradients, operand, share)

    def _access(self, op: ir.PointerAccess, gradient: tensor | None, gradients: _Gradients) -> None:
        array, pointer = self._array_of(op), self._copy_of(op.pointer)
        mask = None if op.mask is None else self._copy_of(op.mask)
        if op.writes:
            if gradient is not None:
                raise refusal(
                    op, "cannot differentiate the result of an atomic. Pass it through tl.stop_gradient"
                )
            if array is not None:
                overwrites = not isinstance(op, ir.AtomicRMWOp) or op.kind == "xchg"
                self._add(gradients, list(op.operands)[1], array.take(pointer, mask, overwrites))
            return
        if gradient is None:
            if array is not None and array.chosen.adds == strategy.FRESH:
                array.add(pointer, mask, zero_gradient(op.result))
            return
        if array is not None:
            array.add(pointer, mask, gradient)
        elif ir.producer_of(chain_of(op.pointer).root) is not None:
            raise refusal(
                op,
                "cannot differentiate a load from an address that was made from an integer, which may lie in "
                f"any array: {FOREIGN_ADVICE}, or pass the value through tl.stop_gradient",
            )
        if isinstance(op, ir.LoadOp) and mask is not None and op.other is not None:
            self._add(gradients, op.other, tl.where(as_value(mask), 0.0, gradient))

    def _control_flow(
        self, op: ir.ForOp | ir.IfOp, incoming: Sequence[tensor | None], gradients: _Gradients
    ) -> None:
        inside = [] if INERT in op.attributes else list(live_operations(op))
        touched = [(each, array) for each in inside if (array := self._array_of(each))]
        has_work = any(
            getattr(each, "writes", False) or array.chosen.adds == strategy.FRESH for each, array in touched
        )
        if not has_work and all(each is None for each in incoming):
            return
        used = dict.fromkeys(value for each in inside for value in each.operands)
        outer = [value for value in used if self._wants_gradient(value) and not is_inside(value, op)]
        if isinstance(op, ir.IfOp):
            results = self._branch(op, incoming, outer, gradients)
        else:
            is_ordered = any(array.chosen.is_ordered for _, array in touched)
            results = self._loop(op, incoming, outer, gradients, is_ordered)
        gradients.update(zip(outer, map(as_value, results), strict=False))
        if isinstance(op, ir.ForOp):
            for place, result in zip(self._active_places(op), results[len(outer) :], strict=True):
                self._add(gradients, op.initial[place], as_value(result))

    def _active_places(self, loop: ir.ForOp) -> list[int]:
        pairs = enumerate(zip(loop.carried, loop.results, strict=True))
        return [place for place, pair in pairs if any(map(self._wants_gradient, pair))]

    @staticmethod
    def _handles(gradients: _Gradients, values: Sequence[ir.Value]) -> list[ir.Value]:
        return [(gradients[each] if each in gradients else zero_gradient(each)).handle for each in values]

    def _branch(
        self, op: ir.IfOp, incoming: Sequence[tensor | None], outer: Sequence[ir.Value], before: _Gradients
    ) -> list[ir.Value]:
        def side(position: int) -> list[ir.Value]:
            gradients = {value: before[value] for value in outer if value in before}
            for block in op.blocks[position : position + 1]:
                for value, gradient in zip(ir.terminator_of(block).values, incoming, strict=True):
                    self._add(gradients, value, gradient)
                self.differentiate(block, gradients)
            return self._handles(gradients, outer)

        return self._builder.if_else(self._copy_of(op.condition), lambda: side(0), lambda: side(1))

    def _slot(self, loop: ir.ForOp, trip: ir.Value) -> ir.Value:
        trip = resized(self._builder, trip, "i64")
        is_ring = number_of(loop) in self._unbounded
        return self._builder.op(ir.RemUIOp, trip, self._tapes.slots[number_of(loop)]) if is_ring else trip

    def _fill_tapes(self, loop: ir.ForOp, upper: ir.Value) -> list[ir.Value]:
        builder, lower, step = self._builder, self._copy_of(loop.lower), self._copy_of(loop.step)

        def iteration(index: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            slot = self._slot(loop, builder.op(ir.DivUIOp, builder.op(ir.SubIOp, index, lower), step))
            for tape, value in zip(self._loop_tapes[loop], carried, strict=True):
                tape.write(builder, [slot], value)
            return clone_block(builder, loop.body, [index, *carried], dict(self._copies))

        return builder.for_loop(lower, upper, step, list(map(self._copy_of, loop.initial)), iteration)

    def _loop(
        self,
        loop: ir.ForOp,
        incoming: Sequence[tensor | None],
        outer: Sequence[ir.Value],
        before: _Gradients,
        is_ordered: bool,
    ) -> list[ir.Value]:
        """Returns the gradients of `outer`, and then those of the first values that it carries."""
        builder, tapes = self._builder, self._loop_tapes.get(loop)
        lower, upper, step = map(self._copy_of, (loop.lower, loop.upper, loop.step))
        places = self._active_places(loop)
        wanted = [*outer, *(loop.carried[place] for place in places)]
        known = {loop.carried[place]: each for place in places if (each := incoming[place]) is not None}
        initial = self._handles(before | known, wanted)

        def iteration(index: ir.Value, state: list[ir.Value], slot: ir.Value | None = None) -> list[ir.Value]:
            if tapes is None or slot is None:  # Only the sums use them, and no gradient needs those.
                carried = [builder.constant(0, value.type) for value in loop.carried]
            else:
                carried = [tape.read(builder, [slot]) for tape in tapes]
            self._copies.update(zip(ir.arguments_of(loop.body), [index, *carried], strict=True))
            gradients = dict(zip(outer, map(as_value, state), strict=False))
            for place, gradient in zip(places, state[len(outer) :], strict=True):
                self._add(gradients, loop.end.values[place], as_value(gradient))
            self.differentiate(loop.body, gradients)
            return self._handles(gradients, wanted)

        if tapes is None and not is_ordered:  # Any order will do, and memory prefers the original one.
            return builder.for_loop(lower, upper, step, initial, iteration)
        zero, one = (builder.constant(each, lower.type) for each in (0, 1))

        def index_of(trip: tensor) -> ir.Value:
            return (as_value(lower) + trip * as_value(step)).handle

        def backwards(end: tensor, count: tensor, state: list[ir.Value]) -> list[ir.Value]:
            def visit(done: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
                trip = end - 1 - as_value(done)
                return iteration(index_of(trip), state, self._slot(loop, trip.handle))

            return builder.for_loop(zero, count.handle, one, state, visit)

        trips = as_value(trip_count(builder, lower, upper, step))
        if tapes is None or number_of(loop) not in self._unbounded:
            return backwards(trips, trips, initial)
        slots = as_value(resized(builder, self._tapes.slots[number_of(loop)], ir.element_of(lower)))

        def stretch(done: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            end = trips - as_value(done)
            self._fill_tapes(
                loop, index_of(tl.where(end == trips, 0, end))
            )  # The first is on the tape already.
            return backwards(end, tl.minimum(end, slots), state)

        return builder.for_loop(zero, trips.handle, slots.handle, initial, stretch)
