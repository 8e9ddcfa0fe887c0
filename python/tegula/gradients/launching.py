"""`tegula.grad`: from a launch of the forward kernel to one of the derived kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tegula import compiler, settings
from tegula.arguments.adapters import MockTensor, adapt
from tegula.arguments.binding import specialization_key
from tegula.backends.interface import OPTION_NAMES, Buffer, Grid
from tegula.errors import ArgumentError, CompilationError, OutOfResources
from tegula.frontend.dependencies import Dependencies
from tegula.gradients.derived import DerivedFunction
from tegula.gradients.layouts import is_dense, pair_gradients
from tegula.gradients.schedules import Schedule, Scheduler, Wishes
from tegula.gradients.scratch import Scratch, size_tapes, temporary_memory
from tegula.gradients.strategy import PRIVATE, TapeSize
from tegula.gradients.surveys import Survey
from tegula.language.constants import rebuild_sequence
from tegula.language.dtypes import parse_type, uint8
from tegula.language.host import TensorDescriptor
from tegula.runtime import JITFunction, KernelInterface
from tegula.runtime.jit import under_decorators
from tegula.runtime.plan import LaunchPlan
from tegula.tuning import Autotuner, Heuristics, views, workspace
from tegula.tuning.call import TunedCall
from tegula.tuning.identity import usable_cores

_MOST_SCHEDULES = 1024
_FORWARD_OPTIONS = "num_ctas", "specialize_warps", "maxnreg", "launch_cooperative_grid", "ir_override"
"""They suit only the code that they were chosen for."""
_cores = functools.cache(usable_cores)


class _Surveyed(NamedTuple):
    survey: Survey
    parameters: list[int]
    dependencies: Dependencies
    schedules: dict[Any, tuple[Schedule, dict[str, Any]]]


class GradientKernel(KernelInterface[Any]):
    """What `tegula.grad` returns. `overloads` and the `inspect_` methods are those of the derived kernel."""

    def __init__(self, kernel: Any, accumulate: bool, scratch_bytes: int) -> None:
        forward = under_decorators(kernel)
        if not isinstance(forward, JITFunction):
            raise ArgumentError(f"tegula.grad takes a @tegula.jit function, but was given {kernel!r}")
        if isinstance(forward, DerivedFunction):
            raise ArgumentError(f"tegula.grad gives no second derivatives, and {forward.__name__} is a first")
        if not isinstance(scratch_bytes, int) or scratch_bytes < 1:
            raise ArgumentError(f"`scratch_bytes` must be a positive integer, but is {scratch_bytes!r}")
        self.kernel, self.accumulate, self.scratch_bytes = kernel, accumulate, scratch_bytes
        if "_derived" not in vars(forward):
            forward._derived = DerivedFunction(forward), {}  # type: ignore[attr-defined]
        self.fn: DerivedFunction
        self._surveys: dict[Any, _Surveyed]
        self.fn, self._surveys = vars(forward)["_derived"]
        self.__name__, self.arg_names = self.fn.__name__, forward.arg_names

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientKernel, (self.kernel, self.accumulate, self.scratch_bytes)

    def __getattr__(self, name: str) -> Any:
        if name == "overloads" or name.startswith(("inspect_", "get_")):
            return getattr(self.fn, name)
        raise AttributeError(f"the gradient of a kernel has no attribute `{name}`")

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        try:
            plan = self.plan_on(grid or (1,), args, kwargs)
            return plan.for_grid(grid or (1,), is_real=False)[0].compile() if warmup else plan.launch(grid)
        except CompilationError as error:
            raise error.with_traceback(None) from error.__cause__

    def plan(self, /, *args: Any, **kwargs: Any) -> GradientPlan:
        return self.plan_on(kwargs.pop("grid", (1,)) if "grid" not in self.arg_names else (1,), args, kwargs)

    def plan_on(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GradientPlan:
        grads = kwargs.pop("grads", None)
        if isinstance(grads, Mapping):
            grads = {name: MockTensor.wrap_dtype(each) for name, each in grads.items()}
        kwargs = with_decorators_choices(self.kernel, grid, args, kwargs)
        forward = self.fn.forward.plan(*args, **kwargs)
        return GradientPlan(self, forward, pair_gradients(forward, grads), kwargs)

    def surveyed(self, forward: LaunchPlan) -> _Surveyed:
        signature = forward.binding.signature
        key = forward.target, forward.options, specialization_key(tuple(signature.values()))
        if (found := self._surveys.get(key)) is None or found.dependencies.changed():
            dependencies, survey = forward.source.dependencies(), self.fn.survey(signature, *key[:2])
            found = self._surveys[key] = _Surveyed(survey, survey.parameters, dependencies, {})
        return found


def with_decorators_choices(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The forward launch's keywords. Another config might draw other random numbers, for one."""
    while not isinstance(kernel, JITFunction):
        if isinstance(kernel, Heuristics):
            kwargs = kernel.complete(args, dict(kwargs))
        elif isinstance(kernel, Autotuner):
            call = TunedCall(under_decorators(kernel), kernel.keys, grid, args, kwargs)
            config = kernel.config_for(call)
            kwargs = call.extended_by(config)
            # A hook gives descriptors their blocks. It may also zero an output, which is not ours to change.
            if config.pre_hook and any(
                isinstance(each, TensorDescriptor) for each in call.arguments.values()
            ):
                config.pre_hook({name: _blank(each) for name, each in (call.arguments | kwargs).items()})
        else:
            raise ArgumentError(
                f"tegula.grad knows `autotune` and `heuristics`, but not {type(kernel).__name__}"
            )
        kernel = kernel.fn
    return kwargs


def _blank(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.empty_like(value)
    return value.new_empty(value.shape) if views.is_tensor(value) else value


def _replaced(name: str, value: Any, arrays: Mapping[str, Any]) -> Any:
    if name in arrays:
        return arrays[name]
    if not any(each.startswith(f"{name}[") for each in arrays):
        return value
    items = adapt(value)
    return rebuild_sequence(
        items, [_replaced(f"{name}[{at}]", item, arrays) for at, item in enumerate(items)]
    )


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
    """A launch whose grid is still open. As a source for `export`, it serves any grid and any sizes."""

    def __init__(
        self,
        kernel: GradientKernel,
        forward: LaunchPlan,
        gradients: dict[str, Buffer],
        keywords: Mapping[str, Any],
    ) -> None:
        self._kernel, self.forward, self.gradients = kernel, forward, gradients
        self.derived = kernel.fn
        self.overwritten: list[str] = [] if kernel.accumulate else list(gradients)
        self.cleared: list[str] = []
        """`Wishes` says what these two are."""
        names = keywords.keys() & OPTION_NAMES - {*_FORWARD_OPTIONS, *kernel.arg_names}
        self._options = {name: keywords[name] for name in names}
        self.target = forward.target

    @functools.cached_property
    def options(self) -> Any:
        return type(self.forward.options).resolve(self._options | {"debug": self.forward.options.debug})

    @functools.cached_property
    def source(self) -> compiler.ASTSource:
        types = {name: gradient.dtype for name, gradient in self.gradients.items()}
        return self.derived.general_source(self.forward.binding.signature, types, self.target, self.options)

    def compile(self) -> compiler.CompiledKernel:
        return compiler.compile(self.source, self.target, self.options)

    def replace_arrays(self, arrays: Mapping[str, Buffer]) -> None:
        """With copies of what they held at the forward launch."""
        if arrays:
            arguments = (_replaced(name, value, arrays) for name, value in self.forward.arguments.items())
            self.forward = self.forward.function.plan(
                **dict(zip(self.forward.arguments, arguments, strict=True)), **self._options
            )

    def schedule(self, sizes: Grid) -> tuple[Schedule, dict[str, Any]]:
        """With the options of the derived kernel."""
        kernel, binding = self._kernel, self.forward.binding
        surveyed = kernel.surveyed(self.forward)
        threads = (settings.num_threads or _cores()) if self.target.backend == "cpu" else None
        wishes = Wishes(tuple(self.overwritten), tuple(self.cleared), kernel.scratch_bytes, threads)
        numbers = tuple(binding.values[position] for position in surveyed.parameters)
        geometry = _geometry([*self.forward.buffers.values(), *self.gradients.values()])
        density = tuple(is_dense(self.gradients[name]) for name in self.overwritten)
        key = sizes, wishes, numbers, tuple(self.gradients), geometry, density
        if (found := surveyed.schedules.get(key)) is None:
            scheduler = Scheduler(binding.kernel_name, surveyed.survey, binding.names, binding.values, sizes)
            schedule = scheduler.schedule(self.gradients, wishes)
            options = self._fit(schedule, sizes, wishes)
            if len(surveyed.schedules) >= _MOST_SCHEDULES:
                surveyed.schedules.clear()
            found = surveyed.schedules[key] = schedule, options
        return found

    def _fit(self, schedule: Schedule, sizes: Grid, wishes: Wishes) -> dict[str, Any]:
        """Compiles, to learn the tapes. A gradient holds more tiles, so it may have room for fewer stages."""
        schedule.slots = [1] * len(schedule.trips)
        options = dict(self._options)
        while True:
            try:
                compiled = self._stand_in_plan(schedule, sizes, options).compile()
                if self.target.is_gpu:
                    compiled.load()
                break
            except OutOfResources as error:
                stages = options.get("num_stages") or self.forward.options.num_stages
                if "shared" not in error.name or stages <= 1:
                    raise
                options["num_stages"] = stages - 1
        tapes = [TapeSize(*each) for each in compiled.metadata.backend["tapes"]]
        size_tapes(schedule, tapes, math.prod(sizes), wishes)
        return options

    def arguments(
        self,
        schedule: Schedule,
        sizes: Grid,
        copies: Mapping[str, Any],
        gradients: Mapping[str, Any],
        tape: Any,
    ) -> list[Any]:
        """Those of the derived kernel, given what stands in for each array."""
        strides = {name: staging.stride for staging in schedule.stagings for name in staging.offsets}
        chosen = schedule.strategy.gradients
        return [
            *(
                _replaced(name, value, copies) if copies else value
                for name, value in self.forward.arguments.items()
            ),
            tuple(gradients[each.name] for each in chosen),
            tape if schedule.needs_tape else None,
            (*schedule.slots, *(strides[each.name] for each in chosen if each.adds == PRIVATE)),
            sizes,
            schedule.strategy.spell(),
        ]

    def _stand_in_plan(self, schedule: Schedule, sizes: Grid, options: Mapping[str, Any]) -> LaunchPlan:
        device = "cpu" if self.forward.device is None else f"cuda:{self.forward.device}"
        staged = {
            name: MockTensor(parse_type(staging.dtype), device=device)
            for staging in schedule.stagings
            for name in staging.offsets
        }
        tape = MockTensor(uint8, device=device)
        return self.derived.plan(
            *self.arguments(schedule, sizes, {}, self.gradients | staged, tape), **options
        )

    def _prepare(self, schedule: Schedule, sizes: Grid, scratch: Scratch) -> list[Any]:
        arrays, gradients = self.forward.buffers, dict(self.gradients)
        copies: dict[str, Buffer] = {}
        for staging in schedule.argument_copies:
            copies |= scratch.stage(staging, arrays)
        for staging in schedule.stagings:
            gradients |= scratch.stage(staging, arrays | self.gradients)
        tape = scratch.array("u8", schedule.workers * schedule.tape_bytes) if schedule.needs_tape else None
        return self.arguments(schedule, sizes, copies, gradients, tape)

    def for_grid(self, grid: Any, is_real: bool = True) -> tuple[LaunchPlan, Grid]:
        """The derived kernel alone, as a tuner times it."""
        sizes = self.forward.sizes(grid)
        schedule, options = self.schedule(sizes if 0 not in sizes else (1, 1, 1))
        if not is_real:
            return self._stand_in_plan(schedule, sizes, options), sizes

        def reserve(size: int) -> tuple[int, Any]:
            block = workspace.allocate(size, self.forward.device, self.gradients.values())
            return block.address, block.owner

        arguments = self._prepare(schedule, sizes, Scratch(self.forward.placement, reserve))
        return self.derived.plan(*arguments, **options), schedule.grid_for(sizes)

    def launch(self, grid: Any) -> compiler.CompiledKernel | None:
        sizes = self.forward.sizes(grid)
        if 0 in sizes:
            written = {each.name for each in self.forward.effects()[0] if each.written}
            for name in set(self.overwritten) - written:
                views.zero_original(self.gradients[name])
            return None
        schedule, options = self.schedule(sizes)
        for name in schedule.zeroed:
            views.zero_original(self.gradients[name])
        with ExitStack() as cleanup:
            scratch = Scratch(self.forward.placement, temporary_memory(self.forward.placement, cleanup))
            arguments = self._prepare(schedule, sizes, scratch)
            launched = schedule.grid_for(sizes)
            compiled: compiler.CompiledKernel = self.derived.run(
                *arguments, grid=launched, warmup=False, **options
            )
            scratch.finish()
        return compiled
