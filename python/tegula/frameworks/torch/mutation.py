"""Which of its arguments a function that launches kernels changes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from tegula.compat.torch_effects import compile_without_data, example_of, name_arguments, written_tensors
from tegula.compiler import CompiledKernel
from tegula.errors import LaunchError
from tegula.runtime.interception import interceptor


def tensors_by_name(arguments: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in arguments.items():
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, torch.Tensor):
                yield name, item


def call_intercepted(
    handler: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, and gives each launch in it to `handler(kernel, grid, *args, **kwargs)`."""
    token = interceptor.set(handler)
    try:
        return function(*args, **kwargs)
    finally:
        interceptor.reset(token)


def drop_launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """Launches fill tensors and never reshape them, so a function without them is its own shape rule."""


def written_names(
    compiled: CompiledKernel, launched: Mapping[str, Any], inputs: Mapping[str, Any]
) -> Iterator[set[str]]:
    """For each tensor that the launch writes, the inputs that it is a view of."""
    for written in written_tensors(compiled, launched):
        if names := {
            name for name, tensor in tensors_by_name(inputs) if torch._C._is_alias_of(written, tensor)
        }:
            yield names


def unknown_effects(operator: str, compiled: CompiledKernel) -> LaunchError:
    return LaunchError(
        f"what {compiled.name} writes is unknown, because it makes pointers from integers or has impure "
        f"assembly. Give {operator} its `mutates_args`, which is () if it changes no argument"
    )


def check_launch(
    operator: str,
    allowed: Collection[str],
    compiled: CompiledKernel,
    launched: Mapping[str, Any],
    inputs: Mapping[str, Any],
) -> None:
    for names in written_names(compiled, launched, inputs):
        if names.isdisjoint(allowed):
            raise LaunchError(
                f"{compiled.name} wrote `{min(names)}`, but the schema of {operator} says that it is left "
                f"alone, and PyTorch relies on that. Pass mutates_args={sorted({*allowed, min(names)})}"
            )


def find_mutated(
    operator: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> frozenset[str]:
    """Runs `function` on tensors without data, and asks the effects analysis about each launch."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mutated: set[str] = set()

    def analyse(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        launched = name_arguments(kernel, args, kwargs)
        compiled = compile_without_data(kernel, launched)
        if not compiled.metadata.effects_known:
            raise unknown_effects(operator, compiled)
        mutated.update(*written_names(compiled, launched, call.arguments))
        return compiled

    with contextlib.ExitStack() as stack:
        for context in (_disable_current_modes, torch._C.DisableTorchFunction, torch._C._DisableFuncTorch):
            stack.enter_context(context())
        stack.enter_context(torch.inference_mode(False))  # Inference tensors count no versions.
        stack.enter_context(torch.no_grad())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        call = inspect.signature(function).bind(*tree_map(_blank, args), **tree_map(_blank, kwargs))
        call_intercepted(analyse, function, *call.args, **call.kwargs)
    # PyTorch's own in-place operators leave a count.
    return frozenset(mutated | {name for name, tensor in tensors_by_name(call.arguments) if tensor._version})


def _blank(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return example_of(value)
    sizes, strides = ([example_of(each) for each in numbers] for numbers in (value.shape, value.stride()))
    return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
