"""Carries out a schedule: the derived kernel's launch, and the copies before and after it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from tegula.arguments.adapters import adapt
from tegula.arguments.buffers import as_buffer
from tegula.arguments.placement import Placement
from tegula.backends.interface import Buffer, Grid
from tegula.gradients.schedules import Schedule
from tegula.gradients.scratch import Scratch, temporary_memory, zero
from tegula.language.constants import rebuild_sequence
from tegula.runtime import JITFunction

if TYPE_CHECKING:
    from tegula.compiler import CompiledKernel


def with_arrays(arguments: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """With `arrays` in place of those that have their names, also inside tuples and descriptors."""

    def replaced(name: str, value: Any) -> Any:
        if name in arrays or not any(each.startswith(f"{name}[") for each in arrays):
            return arrays.get(name, value)
        items = adapt(value)
        return rebuild_sequence(items, [replaced(f"{name}[{at}]", item) for at, item in enumerate(items)])

    return {name: replaced(name, value) for name, value in arguments.items()} if arrays else dict(arguments)


def buffer_of(array: Any) -> Buffer:
    buffer = as_buffer(adapt(array))
    assert buffer is not None
    return buffer


class Execution(NamedTuple):
    """Its methods take the forward kernel's arguments, and then arrays by the names of the survey."""

    derived: JITFunction[Any]
    schedule: Schedule
    forward_grid: Grid
    options: Mapping[str, Any]
    spelled_strategy: str

    @property
    def grid(self) -> Grid:
        return (self.schedule.workers, 1, 1) if self.schedule.workers else self.forward_grid

    def arguments(
        self, forward: Mapping[str, Any], copies: Mapping[str, Any], gradients: Mapping[str, Any], tape: Any
    ) -> list[Any]:
        """Those of the derived kernel."""
        schedule, names = self.schedule, [each.name for each in self.schedule.strategy.gradients]
        return [
            *with_arrays(forward, copies).values(),
            tuple(gradients[name] for name in names),
            tape if schedule.needs_tape else None,
            (*schedule.slots, *(schedule.shares[name] for name in names if name in schedule.shares)),
            self.forward_grid,
            self.spelled_strategy,
        ]

    def prepare(
        self,
        forward: Mapping[str, Any],
        arrays: Mapping[str, Any],
        gradients: Mapping[str, Any],
        scratch: Scratch,
    ) -> list[Any]:
        """The same, with scratch memory wherever the schedule wants it."""
        schedule, stand_ins, originals = self.schedule, dict(gradients), {**arrays, **gradients}
        copies: dict[str, Buffer] = {}
        for staging in schedule.argument_copies:
            copies |= scratch.stage(staging, {name: buffer_of(arrays[name]) for name in staging.offsets})
        for staging in schedule.stagings:
            stand_ins |= scratch.stage(
                staging, {name: buffer_of(originals[name]) for name in staging.offsets}
            )
        tape = scratch.array("u8", schedule.workers * schedule.tape_bytes) if schedule.needs_tape else None
        return self.arguments(forward, copies, stand_ins, tape)

    def run(
        self,
        forward: Mapping[str, Any],
        arrays: Mapping[str, Any],
        gradients: Mapping[str, Any],
        placement: Placement,
    ) -> CompiledKernel:
        for name in self.schedule.zeroed:
            zero(buffer_of(gradients[name]))
        with ExitStack() as cleanup:
            scratch = Scratch(placement, temporary_memory(placement, cleanup))
            arguments = self.prepare(forward, arrays, gradients, scratch)
            compiled: CompiledKernel = self.derived.run(
                *arguments, grid=self.grid, warmup=False, **self.options
            )
            scratch.finish()
        return compiled
