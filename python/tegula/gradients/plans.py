"""A launch of a gradient that is worked out, but not yet scheduled or run."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tegula import compiler, settings
from tegula.arguments.adapters import MockTensor
from tegula.arguments.binding import specialization_key
from tegula.backends.interface import OPTION_NAMES, Buffer, Grid, Options
from tegula.errors import OutOfResources
from tegula.frontend.dependencies import Dependencies
from tegula.gradients.derived import DerivedFunction
from tegula.gradients.executions import Execution, with_arrays
from tegula.gradients.layouts import is_dense
from tegula.gradients.schedules import Schedule, Scheduler, Wishes
from tegula.gradients.scratch import Scratch, size_tapes, zero
from tegula.gradients.strategy import TapeSize
from tegula.gradients.surveys import Survey
from tegula.language.dtypes import parse_type, uint8
from tegula.runtime.plan import LaunchPlan
from tegula.tuning import workspace
from tegula.tuning.identity import usable_cores

_MOST_EXECUTIONS = 1024
_FORWARD_OPTIONS = (
    "num_ctas",
    "specialize_warps",
    "maxnreg",
    "launch_cooperative_grid",
    "launch_pdl",
    "ir_override",
)
"""They suit only the code that they were chosen for."""
_cores = functools.cache(usable_cores)


class Surveyed(NamedTuple):
    """One specialisation of the forward kernel."""

    survey: Survey
    parameters: list[int]
    dependencies: Dependencies
    executions: dict[Any, Execution]


def _geometry(arrays: Collection[Buffer]) -> tuple[Any, ...]:
    """All that a schedule depends on, of where these lie."""
    described: list[tuple[Any, ...]] = []
    end = first = 0
    for place, array in sorted(enumerate(arrays), key=lambda pair: pair[1].storage):
        first = first if array.storage[0] < end else array.storage[0]
        end = max(end, array.storage[1])
        places = (each - first for each in (array.address, *array.extent, *array.storage))
        described.append((place, first, array.dtype, *places))
    groups: dict[int, int] = {}
    return tuple((groups.setdefault(first, place), *rest) for place, first, *rest in sorted(described))


class GradientPlan:
    """Its grid is still open. As a source for `export`, it serves any grid and any sizes."""

    def __init__(
        self,
        derived: DerivedFunction,
        surveys: dict[Any, Surveyed],
        forward: LaunchPlan,
        keywords: Mapping[str, Any],
        scratch_bytes: int,
    ) -> None:
        self.derived, self.forward, self.target = derived, forward, forward.target
        self._surveys, self._scratch_bytes = surveys, scratch_bytes
        self.gradients: dict[str, Buffer] = {}
        self.overwritten: list[str] = []
        self.cleared: list[str] = []
        """`Wishes` says what these two are."""
        names = keywords.keys() & OPTION_NAMES - {*_FORWARD_OPTIONS, *forward.arguments}
        self._options = {name: keywords[name] for name in names}

    @functools.cached_property
    def options(self) -> Options:
        return Options.resolve(self._options | {"debug": self.forward.options.debug})

    @functools.cached_property
    def source(self) -> compiler.ASTSource:
        types = {name: gradient.dtype for name, gradient in self.gradients.items()}
        return self.derived.general_source(self.forward.binding.signature, types, self.target, self.options)

    def compile(self) -> compiler.CompiledKernel:
        return compiler.compile(self.source, self.target, self.options)

    def replace_arrays(self, arrays: Mapping[str, Buffer]) -> None:
        """With copies of what they held at the forward launch."""
        if arrays:
            self.forward = self.forward.function.plan(
                **with_arrays(self.forward.arguments, arrays), **self._options
            )

    def surveyed(self) -> Surveyed:
        forward, signature = self.forward, self.forward.binding.signature
        key = forward.target, forward.options, specialization_key(tuple(signature.values()))
        if (found := self._surveys.get(key)) is None or found.dependencies.changed():
            dependencies, survey = forward.source.dependencies(), self.derived.survey(signature, *key[:2])
            found = self._surveys[key] = Surveyed(survey, survey.parameters, dependencies, {})
        return found

    def execution(self, grid: Grid) -> Execution:
        binding, surveyed = self.forward.binding, self.surveyed()
        threads = (settings.num_threads or _cores()) if self.target.backend == "cpu" else None
        wishes = Wishes(tuple(self.overwritten), tuple(self.cleared), self._scratch_bytes, threads)
        numbers = tuple(binding.values[position] for position in surveyed.parameters)
        geometry = _geometry([*self.forward.buffers.values(), *self.gradients.values()])
        density = tuple(is_dense(self.gradients[name]) for name in self.overwritten)
        key = grid, wishes, numbers, tuple(self.gradients), geometry, density
        if (found := surveyed.executions.get(key)) is None:
            scheduler = Scheduler(binding.kernel_name, surveyed.survey, binding.names, binding.values, grid)
            found = self._fit(scheduler.schedule(self.gradients, wishes), grid, wishes)
            if len(surveyed.executions) >= _MOST_EXECUTIONS:
                surveyed.executions.clear()
            surveyed.executions[key] = found
        return found

    def _fit(self, schedule: Schedule, grid: Grid, wishes: Wishes) -> Execution:
        """Compiles, to learn the tapes. A gradient holds more tiles, so it may have room for fewer stages."""
        schedule.slots = [1] * len(schedule.trips)
        draft = Execution(self.derived, schedule, grid, self._options, schedule.strategy.spell())
        for stages in reversed(range(1, max(self.forward.options.num_stages, 1) + 1)):
            try:
                compiled = self._with_mocks(draft).compile()
                if self.target.is_gpu:
                    compiled.load()
                break
            except OutOfResources as error:
                if "shared" not in error.name or stages == 1:
                    raise
                draft = draft._replace(options=self._options | {"num_stages": stages - 1})
        size_tapes(
            schedule,
            [TapeSize(*each) for each in compiled.metadata.backend["tapes"]],
            math.prod(grid),
            wishes,
        )
        return draft._replace(spelled_strategy=schedule.strategy.spell())

    def _with_mocks(self, execution: Execution) -> LaunchPlan:
        """In place of scratch memory."""
        device = "cpu" if self.forward.device is None else f"cuda:{self.forward.device}"
        staged = {
            name: MockTensor(parse_type(staging.dtype), device=device)
            for staging in execution.schedule.stagings
            for name in staging.offsets
        }
        tape = MockTensor(uint8, device=device)
        arguments = execution.arguments(self.forward.arguments, {}, self.gradients | staged, tape)
        return self.derived.plan(*arguments, **execution.options)

    def _execution_for(self, grid: Any) -> Execution:
        x, y, z = (max(size, 1) for size in self.forward.sizes(grid))
        return self.execution((x, y, z))

    def warm_up(self, grid: Any) -> compiler.CompiledKernel:
        return self._with_mocks(self._execution_for(grid)).compile()

    def for_grid(self, grid: Any) -> tuple[LaunchPlan, Grid]:
        """The derived kernel alone, as a tuner times it."""

        def reserve(size: int) -> tuple[int, Any]:
            block = workspace.allocate(size, self.forward.device, self.gradients.values())
            return block.address, block.owner

        forward, execution = self.forward, self._execution_for(grid)
        scratch = Scratch(forward.placement, reserve)
        arguments = execution.prepare(forward.arguments, forward.buffers, self.gradients, scratch)
        sizes = forward.sizes(grid)
        return self.derived.plan(*arguments, **execution.options), sizes if 0 in sizes else execution.grid

    def launch(self, grid: Grid) -> compiler.CompiledKernel | None:
        forward = self.forward
        if 0 not in grid:
            return self.execution(grid).run(
                forward.arguments, forward.buffers, self.gradients, forward.placement
            )
        for name in set(self.overwritten) - {each.name for each in forward.effects()[0] if each.written}:
            zero(self.gradients[name])
        return None
