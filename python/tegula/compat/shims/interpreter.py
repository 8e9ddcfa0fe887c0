"""`triton.runtime.interpreter`."""

from __future__ import annotations

from typing import Any

from tegula.runtime import JITFunction, LaunchPlan
from tegula.targets import Target


class InterpretedFunction(JITFunction[Any]):
    """A kernel that always runs on the interpreter. `@jit` never makes one: it follows the settings."""

    def plan(self, /, *args: Any, **kwargs: Any) -> LaunchPlan:
        usual = super().plan(*args, **kwargs)
        placement = usual.binding.place(Target("interpret"))
        return LaunchPlan(self, usual.arguments, kwargs, usual.binding, placement, usual.options)
