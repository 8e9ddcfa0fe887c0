"""From the tile dialect to the `tilegpu` stage."""

from __future__ import annotations

from collections.abc import Callable

from tegula import ir
from tegula.backends.nvidia.passes.allocate_shared import allocate_shared
from tegula.backends.nvidia.passes.assign_layouts import assign_layouts
from tegula.backends.nvidia.passes.insert_barriers import insert_barriers
from tegula.backends.nvidia.passes.measure_accesses import measure_accesses
from tegula.backends.nvidia.passes.pipelining import pipeline_loops, show_schedules
from tegula.backends.nvidia.passes.pipelining.persistence import overlap_epilogues
from tegula.backends.nvidia.passes.prefetch_fragments import prefetch_fragments
from tegula.backends.nvidia.passes.split_products import split_products
from tegula.backends.nvidia.passes.stage_operands import stage_operands
from tegula.backends.nvidia.passes.use_tma import tma_filter, use_tma
from tegula.passes.expand_views import expand_views
from tegula.passes.scalarize_pointers import scalarize_pointers
from tegula.passes.simplify import hoist_invariants, simplify

PASSES: dict[str, Callable[[ir.Module], None]] = {
    "allocate-shared": allocate_shared,
    "assign-layouts": assign_layouts,
    "insert-barriers": insert_barriers,
    "measure-accesses": measure_accesses,
    "overlap-epilogues": overlap_epilogues,
    "pipeline-loops": pipeline_loops,
    "prefetch-fragments": prefetch_fragments,
    "show-schedules": show_schedules,
    "split-products": split_products,
    "stage-operands": stage_operands,
    "use-tma": use_tma,
}


def to_tilegpu(module: ir.Module) -> None:
    expand_views(module, keep=tma_filter(module))
    split_products(module)
    scalarize_pointers(module)  # ptxas then needs fewer registers for a loop's addresses.
    simplify(module)
    hoist_invariants(module)  # Before staging, so that an operand that no loop changes is staged once.
    measure_accesses(
        module
    )  # Before pipelining, whose copies keep the marks, and staging, which follows them.
    stage_operands(module)
    pipeline_loops(module)
    overlap_epilogues(module)
    use_tma(module)
    prefetch_fragments(module)
    simplify(module)  # The last time: folders know nothing of layouts.
    assign_layouts(module)  # After pipelining, so that all that runs ahead is laid out for its copy.
    allocate_shared(module)
    insert_barriers(module)  # After allocation, which decides what overlaps.
