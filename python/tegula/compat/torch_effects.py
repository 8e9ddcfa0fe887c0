"""Which tensors a launch reads and writes, even where PyTorch is only tracing and they hold no data."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tegula.compiler import CompiledKernel
from tegula.runtime import JITFunction, MockTensor, TensorWrapper

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(number: Any) -> Any:
    """The value that a symbolic number had when tracing began. Unlike `int()`, this adds no guard."""
    if not isinstance(number, SYMBOLIC_NUMBERS):
        return number
    hint = number.node.hint
    return number.node.pytype(2 if hint is None else hint)


def name_arguments(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}


def compile_without_data(kernel: Any, arguments: Mapping[str, Any]) -> CompiledKernel:
    """Compiles what this launch would run, with the first configuration if the kernel is tuned."""
    arguments = dict(arguments)
    while not isinstance(kernel, JITFunction):
        for config in getattr(kernel, "configs", [])[:1]:
            arguments = config.all_kwargs() | arguments
        for name, heuristic in getattr(kernel, "values", {}).items():
            arguments[name] = heuristic(arguments)
        kernel = kernel.fn
    return kernel.plan(**{name: _stand_in(value) for name, value in arguments.items()}).compile()


def mock_tensor(dtype: torch.dtype, device: torch.device) -> MockTensor:
    """A model for a GPU can be exported where there is none."""
    return MockTensor(dtype, device=device if device.type == "cuda" and torch.cuda.is_available() else "cpu")


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return mock_tensor(value.dtype, value.device)
    if isinstance(value, TensorWrapper):
        return mock_tensor(value.dtype, value.base.device)
    if isinstance(value, tuple):
        items = [_stand_in(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if hasattr(value, "block_shape"):
        descriptor = copy.copy(value)
        descriptor.base = _stand_in(value.base)
        descriptor.shape = [example_of(size) for size in value.shape]
        descriptor.strides = [example_of(stride) for stride in value.strides]
        return descriptor
    return example_of(value)


@functools.cache
def path_of(parameter: str) -> tuple[str, tuple[int, ...]]:
    """The argument and tuple positions behind a launch parameter: `("pair", (1,))` for "pair[1]"."""
    return re.split(r"[.\[]", parameter)[0], tuple(map(int, re.findall(r"\[(\d+)\]", parameter)))


def written_tensors(compiled: CompiledKernel, arguments: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for parameter in compiled.metadata.parameters:
        if parameter.written:
            name, positions = path_of(parameter.name)
            value = arguments.get(name)
            for position in positions:
                value = value[position] if isinstance(value, tuple) else value
            if not isinstance(value, torch.Tensor):
                value = getattr(value, "base", None)  # A descriptor, or a reinterpreted tensor.
            if isinstance(value, torch.Tensor):
                yield value
