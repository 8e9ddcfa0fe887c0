"""The forward kernel, in the form that both the survey and the reverse sweep read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tegula import ir
from tegula.frontend.kernel import build_kernel
from tegula.frontend.signature import Signature
from tegula.gradients.reverse.loops import number_loops, remove_marks, solve_counters
from tegula.gradients.reverse.pointers import separate_pointers
from tegula.gradients.reverse.tracing import GradientTracer
from tegula.language import tracing
from tegula.language.source import SourceFunction
from tegula.passes.expand_compounds import expand_with, scaled_dots
from tegula.passes.expand_views import expand_views
from tegula.passes.flatten_combiners import flatten_combiners
from tegula.passes.simplify import hoist_invariants, simplify
from tegula.passes.widen_offsets import SIGNED, UNCHECKED, widen_offsets
from tegula.targets import Target

_LOOP_HINTS = "tile.num_stages", "tile.loop_unroll_factor", "tile.flatten", "tile.warp_specialize"
"""They suit only the code that they were chosen for."""


class Forward(NamedTuple):
    module: ir.Module
    kernel: ir.FuncOp
    loops: int


@contextmanager
def traced_forward(
    function: SourceFunction, signature: Signature, target: Target, options: tracing.LanguageOptions
) -> Iterator[Forward]:
    """Meanwhile, functions of `tl` emit into its module."""
    tracers: list[GradientTracer] = []

    def make_tracer(*args: Any) -> GradientTracer:
        tracers.append(GradientTracer(*args))
        return tracers[0]

    module = build_kernel(function, signature, target, options, make_tracer)
    # From here on, index arithmetic is our own and needs neither checks nor widening.
    (tracer,) = tracers
    tracer.debug = tracer.has_large_arrays = False
    tracer.count_operation = lambda count=1: None
    token = tracing.active.set(tracer)
    try:
        yield Forward(module, ir.kernel_of(module), _normalise(module))
    finally:
        tracing.active.reset(token)


def _depth_of(op: ir.Operation) -> int:
    return len(list(op.ancestors()))


def _normalise(module: ir.Module) -> int:
    kernel = ir.kernel_of(module)
    flatten_combiners(module)
    widen_offsets(module)
    # The forward launch saw to these.
    for op in ir.find(kernel, (ir.PrintOp, ir.AssertOp, ir.BarrierOp, ir.LaunchOrder)):
        op.erase()
    remove_marks(kernel, SIGNED, UNCHECKED, *_LOOP_HINTS)
    expand_views(module)
    expand_with(module, dict.fromkeys(ir.find(kernel, ir.DotScaledOp), scaled_dots.as_plain_dot))
    simplify(module)
    # Inner loops first: once solved, each is one more move for the loop around it.
    for depth in sorted(set(map(_depth_of, ir.find(kernel, ir.ForOp))), reverse=True):
        hoist_invariants(module)  # It may erase loops, or move them outwards.
        for loop in ir.find(kernel, ir.ForOp):
            if _depth_of(loop) == depth:
                solve_counters(loop)
    simplify(module)
    separate_pointers(kernel)
    return number_loops(kernel)
