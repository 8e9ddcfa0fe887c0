"""Builds a derived kernel, step by step."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from typing import Any

from tegula import ir
from tegula.backends.interface import Options
from tegula.frontend.limits import room_to_recurse
from tegula.frontend.signature import Signature, map_runtime, runtime_arguments
from tegula.gradients.reverse import refusals
from tegula.gradients.reverse.accesses import GradientArray
from tegula.gradients.reverse.activity import active_values, live_operations
from tegula.gradients.reverse.combiners import expand_combiners
from tegula.gradients.reverse.forward import Forward, traced_forward
from tegula.gradients.reverse.loops import INERT, NUMBER, count_first, remove_marks, resized
from tegula.gradients.reverse.pruning import prune
from tegula.gradients.reverse.replay import integers_read_back, replay
from tegula.gradients.reverse.shifts import cheapen, idle_maxima
from tegula.gradients.reverse.survey import survey
from tegula.gradients.reverse.sweep import Sweep
from tegula.gradients.reverse.tapes import READS, WRITES, Tapes
from tegula.gradients.reverse.tracing import gradient_tracer, remove_redirections
from tegula.gradients.reverse.workers import loop_over_programs, own_number
from tegula.gradients.strategy import OWNED, PRIVATE, Strategy, tape_bytes
from tegula.gradients.surveys import Survey
from tegula.language.source import SourceFunction
from tegula.passes.simplify import simplify
from tegula.targets import Target


def take_survey(function: SourceFunction, signature: Signature, target: Target, options: Options) -> Survey:
    with ir.context(), room_to_recurse(), traced_forward(function, signature, target, options) as forward:
        return survey(forward)


def derive(
    function: SourceFunction, signature: Signature, added: Sequence[str], target: Target, options: Options
) -> ir.Module:
    """`added` names the parameters that `DerivedFunction` puts after the forward kernel's."""
    spelled: Any = signature[added[-1]]
    # Gradients take their arrays' offsets, and ours have 64 bits, so no added array calls for wider ones.
    small = map_runtime({name: signature[name] for name in added}, lambda each: each._replace(is_large=False))
    signature = {**signature, **small}
    with traced_forward(function, signature, target, options) as forward:
        names = [name for name, _ in runtime_arguments(signature)]
        arguments = dict(zip(names, ir.arguments_of(forward.kernel.body), strict=True))
        groups = [
            [each for name, each in arguments.items() if name.partition("[")[0] == own] for own in added[:-1]
        ]
        _reverse(forward, Strategy.parse(spelled.value), arguments, *groups)
    simplify(forward.module)
    return forward.module


def _holder(builder: ir.Builder) -> ir.IfOp:
    """A branch that is always taken, to keep some operations together until the last clean-up."""
    builder.if_else(always := builder.constant(1, "i1"), tuple)
    (holder,) = ir.users_of(always)
    assert isinstance(holder, ir.IfOp)
    return holder


def _reverse(
    forward: Forward,
    strategy: Strategy,
    arguments: dict[str, ir.Value],
    gradients: list[ir.Value],
    memory: list[ir.Value],
    sizes: list[ir.Value],
    grid: list[ir.Value],
) -> None:
    kernel, tracer = forward.kernel, gradient_tracer()
    *original, end = ir.operations_of(kernel.body)
    tracer.builder = builder = ir.Builder(end)
    worker = own_number().handle
    sizes, grid = ([resized(builder, each, "i64") for each in group] for group in (sizes, grid))
    slots = (
        [builder.constant(strategy.slots, "i64")] * forward.loops
        if strategy.slots
        else sizes[: forward.loops]
    )
    shares, arrays = iter(sizes[forward.loops :]), {}
    for chosen, base in zip(strategy.gradients, gradients, strict=True):
        share = next(shares) if chosen.adds in (PRIVATE, OWNED) else None
        if share is not None and chosen.adds == PRIVATE:
            base = builder.op(ir.AddPtrOp, base, builder.op(ir.MulIOp, worker, share))
        arrays[arguments[chosen.name]] = GradientArray(base, chosen, share, tracer.target.is_gpu)
    derived, source = _holder(builder), _holder(builder)
    for op in original:
        op.move_before(ir.terminator_of(source.blocks[0]))
    tapes = Tapes(ir.Builder(derived), next(iter(memory), None), slots)

    passed, replayed = set(arguments.values()), {arguments[name] for name in strategy.replayed}
    refusals.check_accesses(source, passed, arrays, replayed)

    def find_active(constant: Container[ir.Value] = ()) -> set[ir.Value]:
        return active_values(source, passed, arrays, integers_read_back(source, replayed), constant)

    with builder.at(ir.terminator_of(derived.blocks[0])):
        if replayed:
            replay(builder, source, replayed, strategy.unbounded, tapes)
        while loop := next((op for op in live_operations(source) if isinstance(op, ir.WhileOp)), None):
            count_first(loop)
        active = find_active()
        if expand_combiners(source, active):
            active = find_active()
        if idle := idle_maxima(source, active, arrays):
            active = find_active(idle)
            cheapen([] if tracer.target.is_gpu else list(idle))
        for array in arrays.values():
            array.start_program()
        Sweep(builder, active, arrays, tapes, strategy.unbounded).differentiate(source.blocks[0])
    source.erase()
    remove_redirections(kernel)
    read = prune(derived, set(gradients))
    refusals.check_repeatable(derived, {*gradients, *memory})

    used = [tape for tape in tapes.all if tape.name in read]
    tapes.lay_out(tapes.entry, used, worker)
    if grid and (used or strategy.needs_workers):
        loop_over_programs(derived, grid)
    remove_marks(kernel, READS, WRITES, NUMBER, INERT)
    notes: dict[str, Any] = {"tapes": [tape.size for tape in used]}
    if strategy.slots:
        notes["tape_bytes"] = tape_bytes(notes["tapes"], [strategy.slots] * forward.loops)
    ir.set_attribute(kernel, "tile.notes", json.dumps(notes))
