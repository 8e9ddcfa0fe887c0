"""Which values need a gradient: those on a path from an array in `grads` to a store into one.

A path also runs through the bits of a float, so that a kernel which computes on them is refused and not given
zero.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from tegula import ir
from tegula.gradients.reverse import library
from tegula.gradients.reverse.loops import INERT
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.reverse.tracing import is_redirection, targets_of

FLAT = (
    *(ir.Comparison, ir.FloorOp, ir.CeilOp, ir.FloatToIntOp, ir.IntToFloat),
    *(ir.HistogramOp, ir.AddPtrOp, ir.AddressCast),
)
"""A small change to an operand leaves their results as they are."""


def is_float(value: ir.Value) -> bool:
    return ir.is_float(ir.element_of(value))


def live_operations(op: ir.Operation) -> Iterator[ir.Operation]:
    """Those inside it, but for combiners' bodies and for loops that only count."""
    for block in op.blocks:
        for inner in ir.operations_of(block):
            if isinstance(inner, ir.ControlFlow) and INERT in inner.attributes:
                continue
            yield inner
            if isinstance(inner, ir.ControlFlow):
                yield from live_operations(inner)


def _edges(op: ir.Operation) -> Iterable[tuple[ir.Value, ir.Value]]:
    sources: Iterable[ir.Value] = op.operands
    if isinstance(op, ir.ControlFlow):
        return op.forwarded()
    if isinstance(op, ir.Combining):
        inside = [value for inner in ir.walk(op) for value in inner.operands]
        return [(a, b) for a in (*op.sources, *inside) for b in op.results if is_float(a) == is_float(b)]
    if isinstance(op, ir.InlineAsmOp) and is_redirection(op):
        sources = filter(is_float, targets_of(op))
    elif isinstance(op, ir.LoadOp):
        sources = [] if op.other is None else [op.other]
    elif isinstance(op, ir.SelectOp):
        sources = op.if_true, op.if_false
    elif isinstance(op, ir.GatherOp):
        sources = [op.source]
    elif isinstance(op, ir.LibCallOp):
        sources = library.smooth_inputs(op)
    elif isinstance(op, (*FLAT, ir.GlobalAccess)):
        return ()
    return [(source, result) for source in sources for result in op.results]


def _reach(start: Iterable[ir.Value], edges: Mapping[ir.Value, list[ir.Value]]) -> set[ir.Value]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def active_values(
    holder: ir.Operation,
    arguments: Container[ir.Value],
    with_gradient: Container[ir.Value],
    read_back: Iterable[tuple[ir.Value, ir.Value]] = (),
    constant: Container[ir.Value] = (),
) -> set[ir.Value]:
    """`read_back` has more edges: from an integer that is stored, to each load that may see it."""
    users, sources = defaultdict(list), defaultdict(list)
    loaded, stored = [], []
    edges = list(read_back)
    for op in live_operations(holder):
        edges += _edges(op)
        if isinstance(op, ir.PointerAccess):
            root = chain_of(op.pointer).root
            if root in with_gradient:
                loaded += op.results
                stored += list(op.operands)[1:2] if op.writes else []
            elif root not in arguments:  # It may point into any array.
                loaded += filter(is_float, op.results)
    for source, result in edges:
        if result not in constant:
            users[source].append(result)
            sources[result].append(source)
    return _reach(loaded, users) & _reach(stored, sources)
