"""Writes sorts and scaled dots with simpler operations, for a back end that has nothing better.

    %y = tile.sort %x                    ->   %y = scf.while: put each element in order with a gathered one
    %d = tile.dot_scaled %a by %s, ...   ->   %d = scf.if (a scaled value is extreme) { loop over K in fp64 }
                                                   else { tile.dot (%a * %s), ... }

Each expansion is written in `tl`, which supplies its casts and broadcasts.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

from tegula import ir
from tegula.frontend.limits import Budget
from tegula.language import tracing
from tegula.language.tiles import tensor
from tegula.passes.expand_compounds import scaled_dots, sorting
from tegula.passes.simplify import simplify

_EXPANSIONS = sorting.EXPANSIONS | scaled_dots.EXPANSIONS


def expand_compounds(module: ir.Module) -> None:
    expand_with(module, {op: _EXPANSIONS[type(op)] for op in ir.find(ir.module_op(module), ir.Compound)})


def expand_scaled_dots(module: ir.Module) -> None:
    """For a back end that sorts in its own way."""
    expand_with(module, {op: _EXPANSIONS[type(op)] for op in ir.find(ir.module_op(module), ir.DotScaledOp)})


def expand_sorts(module: ir.Module) -> None:
    """For one that takes scaled dots in its own way."""
    expand_with(module, {op: _EXPANSIONS[type(op)] for op in ir.find(ir.module_op(module), ir.Sorting)})


def expand_with(module: ir.Module, expansions: Mapping[Any, Callable[..., tensor]]) -> None:
    """Replaces each operation with what a function in `tl` makes of it."""
    if not expansions:
        return
    # No option changes an expansion, and its own indices need neither checks nor widening.
    tracer: Any = types.SimpleNamespace(
        debug=False,
        has_large_arrays=False,
        count_operation=Budget().count_operation,
        call=lambda function, args, kwargs: function(*args, **kwargs),
    )
    token = tracing.active.set(tracer)
    try:
        for op, expand in expansions.items():
            tracer.builder = ir.Builder(op)
            ir.replace(op, expand(op).handle)
    finally:
        tracing.active.reset(token)
    simplify(module)
