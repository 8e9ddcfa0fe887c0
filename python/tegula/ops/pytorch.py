"""Importing this registers each op as `torch.ops.tegula.NAME`, with autograd through `NAME_backward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import _C as _state
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from tegula import settings
from tegula.arguments.dispatch import tensor_layouts
from tegula.frameworks.torch import custom_op
from tegula.ops import replay
from tegula.ops.arrays import dot_precision
from tegula.ops.definition import OPTIONAL, Op
from tegula.ops.functional import DEFINITIONS

__all__: list[str] = []

_TYPES = {
    "Array": torch.Tensor,
    "Array | None": Optional[torch.Tensor],  # noqa: UP045
    "bool": bool,
    "float": float,
    "float | None": Optional[float],  # noqa: UP045
    "int": int,
    "str": str,
}


def _operator(name: str, function: Callable[..., tuple[Any, ...]], autocast: bool) -> Any:
    def run(*inputs: Any) -> Any:
        # An operator cannot return None, so an empty tensor stands for it.
        like = next(each for each in inputs if isinstance(each, torch.Tensor))
        return [like.new_empty(0) if each is None else each for each in function(*inputs)]

    parameters = inspect.signature(function).parameters.values()
    run.__name__ = run.__qualname__ = name
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(annotation=_TYPES[parameter.annotation]) for parameter in parameters],
        return_annotation=list[torch.Tensor],
    )
    operator = custom_op(f"tegula::{name}", mutates_args=(), autocast=autocast)(run)
    # These write only what they allocate, so they can do without the check of each launch.
    operator.register_kernel(None, run)
    return operator


def _register(op: Op) -> Any:
    forward = _operator(op.name, op.forward, op.has_dots)
    backward = _operator(f"{op.name}_backward", op.backward, False)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = op.kept(inputs, tuple(output))
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.tensor_names))
        ctx.options = kept
        ctx.mark_non_differentiable(*output[len(op.results) :])

    def differentiate(ctx: Any, gradients: Any) -> tuple[Any, ...]:
        kept = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        wanted = [name for name, needed in zip(op.inputs, ctx.needs_input_grad, strict=True) if needed]
        return tuple(map(op.pull_back(backward, kept, gradients, wanted).get, op.inputs))

    forward.register_autograd(differentiate, setup_context=setup_context)
    return getattr(torch.ops.tegula, op.name).default


OPERATORS = {op.name: _register(op) for op in DEFINITIONS}

_layouts_of = tensor_layouts(torch)
_MOST_REPLAYS = 1024
_replays: dict[tuple[Any, ...], replay.Forward | None] = {}
"""None for a layout that has come once. Where a size grows with each call, recording would be wasted."""


def call_directly(op: Op, arrays: dict[str, Any], options: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None unless PyTorch's dispatcher would do nothing but call the op, which takes many times as long."""
    if (
        is_compiling()
        or _state._len_torch_dispatch_stack()
        or _state._is_torch_function_mode_enabled()
        or _state._are_functorch_transforms_active()
        or _state._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or (op.has_dots and _state._is_any_autocast_enabled())
    ):
        return None
    if (layouts := _layouts_of(arrays, torch.is_grad_enabled())) is None:
        return None
    # The text of the options tells 1 from True, and 0.0 from -0.0.
    key: tuple[Any, ...] = op.name, layouts, options and repr(options), settings.target, settings.num_threads
    if op.has_dots:
        key += (dot_precision(next(iter(arrays.values()))),)
    if forward := _replays.get(key):
        return forward(*arrays.values(), *options)
    if any(array is None and name not in OPTIONAL for name, array in arrays.items()):
        return None
    if key in _replays:
        outputs, _replays[key] = replay.record(op.forward, (*arrays.values(), *options))
        return outputs
    if len(_replays) >= _MOST_REPLAYS:
        _replays.clear()
    _replays[key] = None
    return op.forward(*arrays.values(), *options)
