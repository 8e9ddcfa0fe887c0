"""What the CPU does to tile IR before it plans and lowers it."""

from __future__ import annotations

from tegula import ir
from tegula.backends.cpu.plan import ADDS, FusionPlan
from tegula.backends.cpu.reduce_early import reduce_early
from tegula.backends.cpu.skip_exact_roundings import skip_exact_roundings
from tegula.backends.cpu.sort_keys import order_by_keys
from tegula.backends.cpu.unroll_windows import unroll_windows
from tegula.passes.expand_compounds import expand_scaled_dots
from tegula.passes.expand_views import expand_views
from tegula.passes.pipelines import Pass, Pipeline
from tegula.passes.scalarize_pointers import scalarize_pointers
from tegula.passes.simplify import hoist_invariants, simplify


def add_without_locks(module: ir.Module) -> None:
    """One thread runs a program, so a sum that no other program shares needs no atomic.

    tile.atomic_rmw "fadd" %p, %x {tile.exclusive}   ->   tile.store %p, %x {cpu.adds}
    """
    for op in ir.find(ir.module_op(module), ir.AtomicRMWOp):
        if op.EXCLUSIVE in op.attributes and op.kind == "fadd" and not ir.is_used(op):
            ir.mark(ir.Builder(op).create(ir.StoreOp, op.operands), ADDS)
            op.erase()


before_lowering = Pipeline(
    Pass(add_without_locks),
    Pass(order_by_keys),
    Pass(expand_scaled_dots),
    Pass(expand_views, "Early, so that one way of finding strides serves views and pointer tiles."),
    Pass(scalarize_pointers, "A tile that a loop carries is held in memory, and hides its strides."),
    Pass(unroll_windows),
    Pass(reduce_early),
    Pass(skip_exact_roundings),
    Pass(simplify),
    Pass(hoist_invariants),
)


def show_plan(module: ir.Module) -> None:
    """Marks each operation that makes a tile with whether that is held or fused, and why.

    %e = math.exp %x    ->    %e = math.exp %x {cpu.cost = 13, cpu.held = "it is costly and used twice"}
    """
    for kernel in ir.find(ir.module_op(module), ir.FuncOp):
        if kernel.blocks:
            _mark(FusionPlan(kernel))


def _mark(plan: FusionPlan) -> None:
    for op in plan.ops:
        for tile in filter(ir.shape_of, op.results):
            decision = plan.decisions.get(tile)
            reason = decision.value if decision else "an anchor makes it"
            ir.set_attribute(op, "cpu.held" if plan.is_held(tile) else "cpu.fused", reason)
            if cost := plan.cost.get(tile):
                ir.set_attribute(op, "cpu.cost", cost)
    for tiles in plan.written_by.values():
        for tile in tiles:
            ir.mark(ir.made_by(tile, ir.Operation), "cpu.written_by_reduction")


REPORTS = (Pass(show_plan),)
"""Only `tegula opt` runs these."""
