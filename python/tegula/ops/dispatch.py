"""Sends an op to NumPy or to PyTorch, and differentiates the NumPy side."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from tegula.errors import ArgumentError
from tegula.ops.arrays import Array, check_shape
from tegula.ops.definition import OPTIONAL, Op

_Call = tuple[Op, tuple[Any, ...], tuple[Array, ...]]
_tape: contextvars.ContextVar[list[_Call] | None] = contextvars.ContextVar("tape", default=None)


def is_numpy(op: str, **arrays: Array) -> bool:
    """Whether the arrays are all NumPy's, as opposed to all PyTorch's."""
    first = next(iter(arrays))
    numpy = isinstance(arrays[first], np.ndarray)
    for name, array in arrays.items():
        if array is None and name in OPTIONAL:
            continue
        if not isinstance(array, np.ndarray) and not hasattr(array, "requires_grad"):
            raise ArgumentError(
                f"`{name}` of {op} must be a NumPy array or a PyTorch tensor, but is a {type(array).__name__}"
            )
        if isinstance(array, np.ndarray) != numpy:
            raise ArgumentError(f"`{name}` and `{first}` of {op} must belong to the same framework")
    return numpy


def will_differentiate(*arrays: Array) -> bool:
    if isinstance(arrays[0], np.ndarray):
        return _tape.get() is not None
    if not any(getattr(array, "requires_grad", False) for array in arrays):
        return False
    import torch

    return bool(torch.is_grad_enabled())


def apply(op: Op, arrays: dict[str, Array], *options: Any) -> tuple[Array, ...]:
    if hasattr(next(iter(arrays.values())), "requires_grad"):
        import tegula.ops.pytorch

        if outputs := tegula.ops.pytorch.call_directly(op, arrays, options):
            return outputs
    inputs = (*arrays.values(), *options)
    if not is_numpy(op.name, **arrays):
        return tuple(tegula.ops.pytorch.OPERATORS[op.name](*inputs))
    outputs = op.forward(*inputs)
    if (tape := _tape.get()) is not None:
        tape.append((op, inputs, outputs))
    return outputs


def vjp(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Array]]]:
    """Calls one of these ops on NumPy arrays, and returns its result and a pullback.

    The pullback takes the gradient of each result, and returns those of the inputs by name.
    """
    tape: list[_Call] = []
    token = _tape.set(tape)
    try:
        result = op(*args, **kwargs)
    finally:
        _tape.reset(token)
    results = result if isinstance(result, tuple) else (result,)
    if len(tape) != 1 or getattr(op, "__module__", None) != "tegula.ops.functional":
        raise ArgumentError("vjp takes one function of tegula.ops and NumPy arrays; tensors have autograd")
    definition, inputs, outputs = tape[0]
    wanted = [name for name, value in zip(definition.inputs, inputs, strict=True) if value is not None]
    kept = definition.kept(inputs, outputs)

    def pullback(*gradients: Array) -> dict[str, Array]:
        if len(gradients) != len(results):
            raise ArgumentError(f"{definition.name} has {len(results)} results, not {len(gradients)}")
        gradients = tuple(
            np.asarray(gradient, each.dtype) for gradient, each in zip(gradients, results, strict=True)
        )
        for gradient, each in zip(gradients, results, strict=True):
            check_shape(f"the pullback of {definition.name}", each.shape, gradient=gradient)
        return definition.pull_back(definition.backward, kept, gradients, wanted)

    return result, pullback
