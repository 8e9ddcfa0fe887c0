"""Software pipelining: a loop loads the tiles of later iterations while it computes on the present ones."""

from __future__ import annotations

from tegula import ir
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.passes.pipelining.copies import Copies
from tegula.backends.gpu.passes.pipelining.expand import Stage, expand
from tegula.backends.gpu.passes.pipelining.overlap import overlap_dot
from tegula.backends.gpu.passes.pipelining.schedule import Schedule, is_innermost, schedule


def _schedules(module: ir.Module) -> list[Schedule]:
    kernel = ir.kernel_of(module)
    loops = [op for op in ir.find(kernel, ir.Loop) if is_innermost(op)]
    effects = EffectsAnalysis(kernel) if loops else None
    return [found for op in loops if effects and (found := schedule(op, effects))]


def show_schedules(module: ir.Module) -> None:
    """Only the first phase: marks what would run ahead, and how far."""
    for found in _schedules(module):
        ir.set_attribute(found.loop, "tilegpu.slots", found.slots)
        for op in found.ahead:
            ir.set_attribute(op, "tilegpu.ahead", found.depth)


def pipeline_loops(module: ir.Module) -> None:
    for found in _schedules(module):
        if found.indices:
            found.loop = expand(found.loop, Stage(found.indices, 1, found.loop.end, given={}))
        copies = Copies(found)
        loop = expand(copies.loop, copies.start())
        copies.finish(loop)
        for wait in found.deferred:
            overlap_dot(loop, wait)
