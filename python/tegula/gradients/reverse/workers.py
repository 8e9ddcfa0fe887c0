"""Runs the programs in a loop, on a few *workers*, each of which has its own tapes and copies of gradients.

The programs are cut into runs, and the workers take a run each, first in their order and then against it.
That shares out work which grows with the program's number, and keeps the order of every sum the same in each
launch.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.gradients.reverse.values import as_value
from tegula.language.casts import cast
from tegula.language.creation import num_programs, program_id
from tegula.language.dtypes import int32, int64
from tegula.language.math import clamp, maximum
from tegula.language.operators import where
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer

_RUNS_PER_WORKER = 16


def own_number() -> tensor:
    """Of the program that was launched, over all axes."""
    x, y, z = (cast(program_id(axis), int64) for axis in range(3))
    return (z * num_programs(1) + y) * num_programs(0) + x


def loop_over_programs(holder: ir.Operation, grid: Sequence[ir.Value]) -> None:
    """Moves `holder` into a loop at the builder's place. It then sees `grid` as the grid."""
    builder, sizes = tracer().builder, [as_value(size) for size in grid]
    queries = ir.find(holder, ir.GridQuery)
    worker, workers = cast(program_id(0), int64), cast(num_programs(0), int64)
    programs = sizes[0] * sizes[1] * sizes[2]
    run = maximum(programs // (workers * _RUNS_PER_WORKER), 1)

    def place_in(round_: tensor) -> tensor:
        return where(round_ % 2 == 0, worker, workers - 1 - worker)

    rounds, rest = programs // (workers * run), programs % (workers * run)
    count = rounds * run + clamp(rest - place_in(rounds) * run, 0, run)

    def run_program(index: ir.Value, _: object) -> None:
        round_, within = as_value(index) // run, as_value(index) % run
        number = (round_ * workers + place_in(round_)) * run + within
        places = number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])
        answers = [[cast(each, int32).handle for each in group] for group in (places, sizes)]
        holder.move_before(ir.made_by(builder.constant(0, "i1"), ir.Operation))
        for query in queries:
            ir.replace(query, answers[isinstance(query, ir.NumProgramsOp)][query.axis])

    builder.for_loop(builder.constant(0, "i64"), count.handle, builder.constant(1, "i64"), [], run_program)
