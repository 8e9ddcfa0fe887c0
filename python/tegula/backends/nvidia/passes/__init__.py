"""From the tile dialect to the `tilegpu` stage."""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.passes.allocate_shared import allocate_shared
from tegula.backends.gpu.passes.assign_layouts import assign_layouts
from tegula.backends.gpu.passes.clusters import split_programs
from tegula.backends.gpu.passes.expand_exchanges import expand_exchanges
from tegula.backends.gpu.passes.fold_accumulators import fold_accumulators
from tegula.backends.gpu.passes.insert_barriers import insert_barriers
from tegula.backends.gpu.passes.measure_accesses import measure_accesses
from tegula.backends.gpu.passes.pipelining import pipeline_loops, show_schedules
from tegula.backends.gpu.passes.pipelining.early_bytes import load_bytes_early
from tegula.backends.gpu.passes.pipelining.persistence import overlap_epilogues
from tegula.backends.gpu.passes.specialization import choose_roles, specialize_warps
from tegula.backends.gpu.passes.staging import stage_plain_dots
from tegula.backends.gpu.passes.unroll_sorts import unroll_sorts
from tegula.backends.nvidia.passes.alternate_groups import alternate_groups
from tegula.backends.nvidia.passes.await_mmas import await_mmas
from tegula.backends.nvidia.passes.await_previous_launch import await_previous_launch
from tegula.backends.nvidia.passes.broadcast_scalars import broadcast_scalars
from tegula.backends.nvidia.passes.carry_transposes import carry_transposes
from tegula.backends.nvidia.passes.complete_tma import complete_tma
from tegula.backends.nvidia.passes.orient_dots import orient_dots
from tegula.backends.nvidia.passes.pair_blocks import pair_blocks
from tegula.backends.nvidia.passes.prefetch_fragments import prefetch_fragments
from tegula.backends.nvidia.passes.prepare_scaled_dots import prepare_scaled_dots
from tegula.backends.nvidia.passes.reserve_tensor_memory import reserve_tensor_memory
from tegula.backends.nvidia.passes.split_dots import split_dots
from tegula.backends.nvidia.passes.stage_operands import stage_operands
from tegula.backends.nvidia.passes.stage_scaled_dots import stage_scaled_dots
from tegula.backends.nvidia.passes.synchronize_blocks import synchronize_blocks
from tegula.backends.nvidia.passes.use_tensor_memory import use_tensor_memory
from tegula.backends.nvidia.passes.use_tma import tma_filter, use_tma
from tegula.passes.expand_compounds import expand_sorts
from tegula.passes.expand_views import expand_views
from tegula.passes.pipelines import Pass, Pipeline
from tegula.passes.scalarize_pointers import scalarize_pointers
from tegula.passes.simplify import hoist_invariants, simplify


def expand_views_without_tma(module: ir.Module) -> None:
    expand_views(module, keep=tma_filter(module))


to_tilegpu = Pipeline(
    Pass(split_programs, "First: every later pass sees the kernel of one block."),
    Pass(unroll_sorts),
    Pass(expand_sorts),
    Pass(expand_views_without_tma),
    Pass(scalarize_pointers, "ptxas then needs fewer registers for a loop's addresses."),
    Pass(simplify),
    Pass(hoist_invariants, "Before staging, so that an operand that no loop changes is staged once."),
    Pass(measure_accesses, "Before pipelining, whose copies keep the marks, and staging, which reads them."),
    Pass(prepare_scaled_dots, "It reads those marks too, and may put a dot in a branch."),
    Pass(choose_roles, "Before any dot gets an instruction, since it may give them more warps."),
    Pass(orient_dots, "It reads the accesses' marks, and may give fp8 an instruction."),
    Pass(split_dots),
    Pass(hoist_invariants, "Again, for what the last five have added."),
    Pass(carry_transposes),
    Pass(use_tensor_memory),
    Pass(stage_scaled_dots),
    Pass(stage_operands),
    Pass(stage_plain_dots),
    Pass(pair_blocks, "Once it is known which dots use tcgen05, and before loads become copies."),
    Pass(specialize_warps),
    Pass(load_bytes_early),
    Pass(pipeline_loops),
    Pass(overlap_epilogues),
    Pass(use_tma),
    Pass(prefetch_fragments),
    Pass(simplify, "The last time: folders know nothing of layouts."),
    Pass(assign_layouts, "After pipelining, so that all that runs ahead is laid out for its copy."),
    Pass(fold_accumulators, "The layouts decide what one thread holds."),
    Pass(expand_exchanges, "The layouts decide what leaves its warp."),
    Pass(complete_tma, "Once no pass moves or folds a TMA operation."),
    Pass(broadcast_scalars),
    Pass(reserve_tensor_memory),
    Pass(allocate_shared),
    Pass(await_mmas, "After allocation, which decides what overlaps."),
    Pass(insert_barriers, "The same."),
    Pass(synchronize_blocks, "Once each block's own waits and barriers stand where they will."),
    Pass(await_previous_launch),
    Pass(alternate_groups, "Once it is known which loops have barriers."),
)

REPORTS = (Pass(show_schedules),)
"""Only `tegula opt` runs these."""
