"""Spells out a reduction or a scan with the user's own combine function, so that the ordinary rules apply.

    reduce(x[0:4])   ->   x = f(x[0::2], x[1::2]); f(x[0], x[1])
    scan(x[0:4])     ->   x = cat(x[:1], f(x[:-1], x[1:])); cat(x[:2], f(x[:-2], x[2:]))

The gradient is that of one expression, so its shares add up even where the function has a kink.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tegula import ir
from tegula.gradients.reverse.activity import is_float, live_operations
from tegula.gradients.reverse.values import as_value
from tegula.language import trees
from tegula.language.lanes import apply_to_tiles
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer


def simple_combiner(op: ir.Combining) -> ir.Operation | None:
    """The one operation of a sum, a maximum, a minimum or a running sum."""
    only, *rest = ir.operations_of(op.body)
    kinds = (ir.AddFOp, ir.FloatExtreme) if isinstance(op, ir.ReduceOp) else ir.AddFOp
    is_simple = (
        len(rest) == len(op.sources) == 1 and isinstance(only, kinds) and op.end.values == only.results
    )
    return only if is_simple and set(only.operands) == set(ir.arguments_of(op.body)) else None


def _expand(op: ir.Combining) -> list[tensor]:
    sources = [as_value(source) for source in op.sources]

    def combine(sides: Sequence[tensor]) -> list[tensor]:
        return apply_to_tiles(op.body, sides, [source.dtype for source in sources])

    if isinstance(op, ir.ScanOp):
        return trees.scan_by_doubling(sources, combine, op.axis, op.reverse)
    return trees.reduce_in_pairs(sources, combine, op.axis)


def expand_combiners(holder: ir.Operation, active: Container[ir.Value]) -> bool:
    """Tells whether there was any."""
    wanted = [
        op
        for op in live_operations(holder)
        if isinstance(op, ir.Combining)
        and any(result in active and is_float(result) for result in op.results)
        and simple_combiner(op) is None
    ]
    builder = tracer().builder
    for op in wanted:
        with builder.at(op):
            builder.location = op.location
            values = _expand(op)
        ir.replace(op, *(value.handle for value in values))
    return bool(wanted)
