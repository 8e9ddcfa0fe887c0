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
from tegula.frameworks.torch import custom_op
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
    forward = _operator(op.name, op.forward, op.autocast)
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

_PLAIN = torch.Tensor, torch.nn.Parameter


def goes_unobserved(op: Op, arrays: dict[str, Any]) -> bool:
    """Whether PyTorch's dispatcher would do nothing but call the op, which takes it many times as long."""
    if is_compiling():
        return False
    for name, array in arrays.items():
        if type(array) not in _PLAIN:
            if array is not None or name not in OPTIONAL:
                return False
        elif (array.requires_grad and torch.is_grad_enabled()) or array.is_neg():
            return False
    return not (
        _state._len_torch_dispatch_stack()
        or _state._is_torch_function_mode_enabled()
        or _state._are_functorch_transforms_active()
        or _state._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or (op.autocast and _state._is_any_autocast_enabled())
    )


_MOST_PREPARED = 1024
_prepared: dict[tuple[Any, ...], Callable[..., tuple[Any, ...]]] = {}


def call_directly(op: Op, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """On one short row, checking and laying out the arguments would take longer than the launch."""
    if op.prepare is None:
        return op.forward(*inputs)
    layouts = [
        (x.shape, x.is_contiguous(), x.dtype, x.is_cpu or x.device) if type(x) in _PLAIN else repr(x)
        for x in inputs
    ]
    if forward := _prepared.get(key := (op.name, settings.target, *layouts)):
        return forward(*inputs)
    outputs = op.forward(*inputs)
    if len(_prepared) >= _MOST_PREPARED:
        _prepared.clear()
    _prepared[key] = op.prepare(*inputs) or op.forward
    return outputs
