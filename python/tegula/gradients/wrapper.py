"""`tegula.grad`: from a launch of the forward kernel to one of the derived kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tegula.arguments.dispatch import present_state
from tegula.errors import ArgumentError, CompilationError
from tegula.gradients.derived import DerivedFunction
from tegula.gradients.layouts import pair_gradients
from tegula.gradients.plans import GradientPlan, Surveyed
from tegula.gradients.warm import Call, WarmLaunches
from tegula.language.host import TensorDescriptor
from tegula.runtime import JITFunction, KernelInterface
from tegula.runtime.jit import under_decorators
from tegula.tuning import Autotuner, Heuristics, views
from tegula.tuning.call import TunedCall


class _Shared(NamedTuple):
    """By all gradients of one jit function, which holds it."""

    derived: DerivedFunction
    surveys: dict[Any, Surveyed]
    warm: WarmLaunches


class GradientKernel(KernelInterface[Any]):
    """What `tegula.grad` returns. `overloads` and the `inspect_` methods are those of the derived kernel."""

    def __init__(self, kernel: Any, accumulate: bool, clear: tuple[str, ...], scratch_bytes: int) -> None:
        forward = under_decorators(kernel)
        if not isinstance(forward, JITFunction):
            raise ArgumentError(f"tegula.grad takes a @tegula.jit function, but was given {kernel!r}")
        if isinstance(forward, DerivedFunction):
            raise ArgumentError(f"tegula.grad gives no second derivatives, and {forward.__name__} is a first")
        if not isinstance(scratch_bytes, int) or scratch_bytes < 1:
            raise ArgumentError(f"`scratch_bytes` must be a positive integer, but is {scratch_bytes!r}")
        if unknown := [name for name in clear if str(name).partition("[")[0] not in forward.arg_names]:
            raise ArgumentError(f"{forward.__name__} has no parameter `{unknown[0]}` to clear")
        self.kernel, self.accumulate, self.clear, self.scratch_bytes = (
            kernel,
            accumulate,
            clear,
            scratch_bytes,
        )
        if "_derived" not in vars(forward):
            vars(forward)["_derived"] = _Shared(DerivedFunction(forward), {}, WarmLaunches(forward))
        self._shared: _Shared = vars(forward)["_derived"]
        self.fn = self._shared.derived
        self.__name__, self.arg_names = self.fn.__name__, forward.arg_names

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientKernel, (self.kernel, self.accumulate, self.clear, self.scratch_bytes)

    def __getattr__(self, name: str) -> Any:
        if name == "overloads" or name.startswith(("inspect_", "get_")):
            return getattr(self.fn, name)
        raise AttributeError(f"the gradient of a kernel has no attribute `{name}`")

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, grads: Any = None, **kwargs: Any) -> Any:
        kwargs = with_decorators_choices(self.kernel, grid or (1,), args, kwargs)
        try:
            if warmup:
                return self._plan(args, kwargs, grads).warm_up(grid or (1,))
            call = self._shared.warm.describe(
                grid, args, kwargs, grads, (self.accumulate, self.clear, self.scratch_bytes)
            )
            return (call and self._shared.warm.launch(call)) or self._launch_cold(
                grid, args, kwargs, grads, call
            )
        except CompilationError as error:
            raise error.with_traceback(None) from error.__cause__

    def _launch_cold(
        self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grads: Any, call: Call | None
    ) -> Any:
        state, plan = present_state(), self._plan(args, kwargs, grads)
        forward = plan.forward
        compiled = plan.launch(sizes := forward.sizes(grid))
        if call and compiled and not forward.binding.has_pinned:
            watches = *state, *plan.surveyed().dependencies.watches
            self._shared.warm.remember(
                call, plan.execution(sizes), forward.placement, list(forward.buffers), watches
            )
        return compiled

    def plan(self, /, *args: Any, grads: Any = None, **kwargs: Any) -> GradientPlan:
        return self._plan(args, with_decorators_choices(self.kernel, (1,), args, kwargs), grads)

    def plan_for(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GradientPlan:
        """For a framework, which fills in the gradients."""
        return self._plan(args, with_decorators_choices(self.kernel, grid, args, kwargs), {})

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], grads: Any) -> GradientPlan:
        forward = self.fn.forward.plan(*args, **kwargs)
        plan = GradientPlan(self.fn, self._shared.surveys, forward, kwargs, self.scratch_bytes)
        plan.gradients = pair_gradients(forward, grads)
        plan.overwritten = [] if self.accumulate else list(plan.gradients)
        plan.cleared = [name for name in plan.gradients if {name, name.partition("[")[0]} & {*self.clear}]
        return plan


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
