"""Has Triton compile and launch our own kernels, from the same source with the same configuration."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import tegula
import tegula.language as tl
from tegula.language.extra import libdevice
from tegula.runtime.interface import KernelInterface


def _global_in_triton(value: Any) -> Any:
    import triton
    import triton.language.extra.libdevice

    if isinstance(value, tegula.JITFunction):
        return translated(value.fn)
    if isinstance(value, (tl.constexpr, int, float, str)):
        return triton.language.constexpr(getattr(value, "value", value))
    modules = {tegula: triton, tl: triton.language, libdevice: triton.language.extra.libdevice}
    return modules.get(value, value) if isinstance(value, types.ModuleType) else value


@functools.cache
def translated(function: types.FunctionType) -> Any:
    """The same code with other globals, as a Triton kernel."""
    import triton

    used = {"tl", *function.__code__.co_names} & function.__globals__.keys()
    scope = {name: _global_in_triton(function.__globals__[name]) for name in used}
    copy = types.FunctionType(function.__code__, scope | {"__name__": function.__module__})
    copy.__defaults__ = function.__defaults__
    constants = [name for name, kind in function.__annotations__.items() if "constexpr" in str(kind)]
    copy.__annotations__ = dict.fromkeys(constants, triton.language.constexpr)
    return triton.jit(copy)


def _argument_in_triton(value: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(value, tegula.TensorDescriptor):
        return TensorDescriptor(value.base, *map(list, (value.shape, value.strides, value.block_shape)))
    return value


@contextlib.contextmanager
def launching_with_triton(device: str) -> Iterator[None]:
    """Inside it `kernel[grid](...)` goes to Triton in every thread, since autograd has threads of its own."""
    import triton

    launched = []

    def launch(kernel: Any, grid: Any, *args: Any, **kwargs: Any) -> None:
        launched.append(kernel)
        kwargs.pop("assertions", None)  # Triton has them only in debug builds.
        kwargs.pop("specialize_warps", None)  # It has only the hint on a loop.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        translated(kernel.fn)[grid](*map(_argument_in_triton, args), **kwargs)

    with mock.patch.object(KernelInterface, "__getitem__", lambda *given: functools.partial(launch, *given)):
        yield
    if not launched:
        raise tegula.TegulaError("no kernel reached Triton")
