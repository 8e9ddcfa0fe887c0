"""Repeats an op's allocations and launches for tensors that are laid out like an earlier call's.

On one short row, checking and laying out the arguments takes several times as long as the launch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tegula.ops import arrays
from tegula.runtime.interception import interceptor

Forward = Callable[..., tuple[Any, ...]]
_CONSTANTS = type(None), bool, int, float, str


def record(forward: Forward, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], Forward]:
    """Calls `forward`. Also gives its replay, or itself if it does more than allocate and launch."""
    allocated: list[torch.Tensor] = []
    launches = []
    outer = interceptor.get()

    def launch(kernel: Any, grid: Any, *args: Any, **options: Any) -> Any:
        launches.append((kernel, grid, args, options))
        interceptor.set(outer)
        compiled = kernel[grid](*args, **options)
        interceptor.set(launch)
        return compiled

    tokens = interceptor.set(launch), arrays.allocations.set(allocated)
    try:
        outputs = forward(*inputs)
    finally:
        interceptor.reset(tokens[0])
        arrays.allocations.reset(tokens[1])
    try:
        return outputs, _replay(inputs, allocated, launches, outputs)
    except LookupError:
        return outputs, forward


def _identity(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    """All that a kernel sees of it."""
    return tensor.data_ptr(), tensor.dtype


def _replay(
    inputs: Sequence[Any], allocated: list[torch.Tensor], launches: list[Any], outputs: tuple[Any, ...]
) -> Forward:
    """Raises LookupError for a value of unknown origin, such as a copy that was made contiguous."""
    tensors = [(f"v{at}", x) for at, x in enumerate([*inputs, *allocated]) if isinstance(x, torch.Tensor)]
    names = {_identity(tensor): name for name, tensor in tensors}
    if len(names) < len(tensors):
        raise LookupError
    known: dict[str, Any] = {}

    def constant(value: Any) -> str:
        known[name := f"c{len(known)}"] = value
        return name

    def spell(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return names[_identity(value)]
        if isinstance(value, tuple):
            return f"({''.join(f'{spell(item)},' for item in value)})"
        if not isinstance(value, _CONSTANTS):
            raise LookupError
        return constant(value)

    # A result may be a view of its allocation, and then is made in that layout at once.
    layouts = {spell(tensor): tensor for tensor in allocated}
    for output in outputs:
        if output is not None:
            if layouts[spell(output)].numel() != output.numel():
                raise LookupError
            layouts[spell(output)] = output

    # Straight-line code, since a loop over steps would cost as much as the launch.
    lines = [f"def replay({', '.join(f'v{at}' for at in range(len(inputs)))}):"]
    for name, layout in layouts.items():
        make, model = _maker(inputs, layout)
        lines.append(f"{name} = {constant(make)}(v{model})")
    for kernel, grid, args, options in launches:
        passed = [*map(spell, args), *(f"{name}={spell(value)}" for name, value in options.items())]
        lines.append(f"{constant(kernel)}[{constant(grid)}]({', '.join(passed)})")
    exec("\n ".join([*lines, f"return {spell(outputs)}"]), known)
    return known["replay"]


def _maker(inputs: Sequence[Any], wanted: torch.Tensor) -> tuple[Callable[[Any], torch.Tensor], int]:
    """What allocates a tensor like `wanted`, and which input it takes."""
    layout = wanted.shape, wanted.stride(), wanted.dtype
    for at, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and (x.shape, x.stride(), x.dtype, x.device) == (
            *layout,
            wanted.device,
        ):
            return torch.empty_like, at
    return operator.methodcaller("new_empty_strided", *layout[:2], dtype=wanted.dtype), 0
