"""Rewrites of tile IR that serve every target. A pass is a function that changes a module in place."""

from __future__ import annotations

from collections.abc import Callable

from tegula import ir
from tegula.passes.expand_views import expand_views
from tegula.passes.flatten_combiners import flatten_combiners
from tegula.passes.fuse_accumulators import fuse_accumulators
from tegula.passes.insert_checks import insert_checks
from tegula.passes.scalarize_pointers import scalarize_pointers
from tegula.passes.simplify import hoist_invariants, simplify
from tegula.passes.widen_offsets import widen_offsets

PASSES: dict[str, Callable[[ir.Module], None]] = {
    "expand-views": expand_views,
    "flatten-combiners": flatten_combiners,
    "fuse-accumulators": fuse_accumulators,
    "hoist-invariants": hoist_invariants,
    "scalarize-pointers": scalarize_pointers,
    "insert-checks": insert_checks,
    "simplify": simplify,
    "widen-offsets": widen_offsets,
}


def prepare(module: ir.Module) -> None:
    """From what the front end emits to the `tile` stage, where every back end starts."""
    flatten_combiners(module)  # Back ends apply a combiner to many lanes at once, so it cannot branch.
    widen_offsets(module)  # These two read marks that folding would drop.
    insert_checks(module)  # After widening, so that an offset that is provided for is no overflow.
    simplify(module)
    fuse_accumulators(module)  # After folding, which turns `tl.zeros` into the constant that it looks for.
    simplify(module)
