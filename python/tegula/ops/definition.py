"""An op as two plain functions, from which both the NumPy and the PyTorch side are derived."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tegula.ops.arrays import Array

OPTIONAL = ("bias", "weight", "residual")
"""The arrays that may be None."""


@dataclass(frozen=True)
class Op:
    """The parameters of `backward` say by name what it needs.

    They are inputs of `forward`, its `results` and `extras`, `grad_NAME` for the gradient of a result,
    and `wants_NAME` for whether that of an input is needed.
    """

    name: str
    forward: Callable[..., tuple[Array, ...]]
    """Returns the results and then the extras. Any may be None."""
    backward: Callable[..., tuple[Array, ...]]
    """Returns a gradient, or None, for each input in `differentiable`."""
    differentiable: tuple[str, ...]
    results: tuple[str, ...] = ("out",)
    extras: tuple[str, ...] = ()
    derive: Callable[[dict[str, Any]], dict[str, Any]] = lambda call: {}
    """More names for `backward`, from the inputs and outputs, so that it need not keep those alive."""
    same_gradient: Mapping[str, str] = field(default_factory=dict)
    """Inputs whose gradient is that of another."""
    has_dots: bool = False
    """Then it follows PyTorch's autocast, and its precision for fp32."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.forward).parameters)

    @cached_property
    def backward_inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.backward).parameters)

    def kept(self, inputs: tuple[Any, ...], outputs: tuple[Array, ...]) -> dict[str, Any]:
        """What `backward` needs of one call."""
        call = dict(zip(self.inputs + self.results + self.extras, (*inputs, *outputs), strict=True))
        return {
            name: value for name, value in (call | self.derive(call)).items() if name in self.backward_inputs
        }

    def pull_back(
        self,
        backward: Callable[..., Any],
        kept: Mapping[str, Any],
        gradients: Sequence[Array],
        wanted: Collection[str],
    ) -> dict[str, Array]:
        """The gradients of the `wanted` inputs, by `self.backward` or a framework's wrapper of it."""
        known = {f"grad_{name}": gradient for name, gradient in zip(self.results, gradients, strict=False)}
        known |= {f"wants_{name}": name in wanted for name in self.differentiable}
        found = backward(*(kept[name] if name in kept else known.get(name) for name in self.backward_inputs))
        named = dict(zip(self.differentiable, found, strict=True))
        named |= {name: named[other] for name, other in self.same_gradient.items()}
        return {name: gradient for name, gradient in named.items() if name in wanted}
