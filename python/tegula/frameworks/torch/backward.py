"""The backward pass of `custom_op(autograd=True)`: a second operator, which runs the function again to record
it.

So a graph holds two opaque operators, and only the inputs are kept between them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tegula.errors import LaunchError
from tegula.frameworks.torch.recording import pull_back

_AUTOGRAD_KEYS = "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
_PLACEHOLDER = torch.empty(0, device="meta")


def _map_tensors(change: Callable[[torch.Tensor], Any], args: Sequence[Any], others: Any = ...) -> list[Any]:
    """An argument is a tensor, a list of tensors, or something that becomes `others` if that is given."""

    def visit(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(isinstance(item, torch.Tensor) for item in value):
            return [None if item is None else change(item) for item in value]
        return change(value) if isinstance(value, torch.Tensor) else value if others is ... else others

    return list(map(visit, args))


def _tensors_in(args: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def _above_autograd() -> Iterator[None]:
    """An operator's implementation runs with these keys switched off."""
    with contextlib.ExitStack() as guards:
        for key in _AUTOGRAD_KEYS:
            guards.enter_context(
                torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, key), False)
            )
        yield


def _without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """The same values and strides, as a view of a tensor in which no two elements share an address."""
    span, overlaps = 1, False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        overlaps |= size > 1 and stride < span
        span += stride * (size - 1)
    if not overlaps or not tensor.numel():
        return tensor
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _random_state(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, {x.device for x in tensors if x.is_cuda})]


def _as_promised(
    gradients: Sequence[Any], inputs: Sequence[torch.Tensor], taken: Sequence[Any]
) -> list[torch.Tensor]:
    """Each laid out as the fake implementation says, in memory of its own."""
    storages, results = {each.untyped_storage().data_ptr() for each in taken}, []
    for gradient, tensor in zip(gradients, inputs, strict=True):
        if gradient is None:
            gradient = torch.zeros_like(tensor)
        storage, strides = (
            gradient.untyped_storage().data_ptr(),
            torch.empty_like(tensor, device="meta").stride(),
        )
        if storage in storages or gradient.stride() != strides or gradient.storage_offset():
            gradient = torch.empty_like(tensor).copy_(gradient)
        storages.add(storage)
        results.append(gradient.detach())
    return results


def register_derived_gradient(
    name: str, operator: torch.library.CustomOpDef, function: Callable[..., Any], schema: str
) -> None:
    def backward(
        incoming: Sequence[Any], needed: Sequence[bool], /, *args: Any, **kwargs: Any
    ) -> list[torch.Tensor]:
        tensors, flags, leaves = _tensors_in(args), iter(needed), []

        def watch(tensor: torch.Tensor) -> torch.Tensor:
            if not next(flags):
                return tensor.detach()
            leaves.append(tensor.detach().requires_grad_())
            return _without_overlap(leaves[-1])

        before = _random_state(tensors)
        with _above_autograd():
            with torch.enable_grad():
                watched = _map_tensors(watch, args)
            gradients = pull_back(name, lambda: function(*watched, **kwargs), leaves, incoming)
        if not all(map(torch.equal, before, _random_state(tensors))):
            raise LaunchError(
                f"{name} draws random numbers, and its gradient would draw others. Draw a seed outside, and "
                "pass it in"
            )
        return _as_promised(gradients, [each.detach() for each in leaves], _tensors_in((incoming, args)))

    parameters = schema[1 : schema.rindex(") ->")]
    derived = torch.library.custom_op(
        f"{name}_derived_backward",
        backward,
        mutates_args=(),
        schema=f"(Tensor?[] incoming_gradients, bool[] needed_gradients, {parameters}) -> Tensor[]",
    )

    @derived.register_fake
    def _(incoming: Any, needed: Sequence[bool], /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        return [
            torch.empty_like(x) for x, is_needed in zip(_tensors_in(args), needed, strict=True) if is_needed
        ]

    def keep(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        tensors = _tensors_in(inputs)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.needed, ctx.keywords = [each.requires_grad for each in tensors], keyword_only_inputs or {}
        ctx.arguments = _map_tensors(lambda tensor: _PLACEHOLDER, inputs)

    def differentiate(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        saved, flags = iter(ctx.saved_tensors), iter(ctx.needed)
        args = _map_tensors(lambda _: next(saved), ctx.arguments)
        flat = [item for each in incoming for item in (each if isinstance(each, (list, tuple)) else (each,))]
        gradients = iter(derived(flat, ctx.needed, *args, **ctx.keywords))
        return tuple(_map_tensors(lambda _: next(gradients) if next(flags) else None, args, others=None))

    operator.register_autograd(differentiate, setup_context=keep)
