"""MLIR's own clean-ups."""

from __future__ import annotations

from tegula import ir


def simplify(module: ir.Module) -> None:
    """Folds constants, merges equal operations and drops unused ones."""
    ir.run_pipeline(module, "canonicalize,cse")


def hoist_invariants(module: ir.Module) -> None:
    """Moves pure operations out of the loops that do not change them."""
    ir.run_pipeline(module, "loop-invariant-code-motion,cse")
