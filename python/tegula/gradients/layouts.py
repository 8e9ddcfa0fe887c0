"""Pairs the entries of `grads` with a launch's arrays, and checks that each is laid out like its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tegula.arguments.adapters import MockTensor, adapt, is_mock
from tegula.arguments.buffers import Unusable, as_buffer
from tegula.backends.interface import Buffer
from tegula.elements import BY_SIGNATURE
from tegula.errors import ArgumentError
from tegula.language.host import DescriptorParts, TensorDescriptor
from tegula.runtime.plan import LaunchPlan
from tegula.tuning.views import layout_of


def _axes(array: Buffer) -> list[tuple[int, int]]:
    """Each size and stride in elements. Axes that are one run through memory count as one."""
    shape, strides, dtype = layout_of(array)
    if strides is None or 0 in shape:
        return [(math.prod(shape), 1)] * (math.prod(shape) != 1)
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, (stride // dtype.itemsize for stride in strides), strict=True):
        if size > 1 and axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return axes


def is_dense(array: Buffer) -> bool:
    """Whether its elements fill its extent, in any order."""
    filled = 1
    for size, stride in sorted(_axes(array), key=lambda axis: abs(axis[1])):
        if abs(stride) != filled:
            return False
        filled *= size
    return True


def _describe(array: Buffer) -> str:
    shape, strides, dtype = layout_of(array)
    steps = "" if strides is None else f" and the strides {tuple(each // dtype.itemsize for each in strides)}"
    return f"the shape {tuple(shape)}{steps}"


def _leaves(name: str, given: Any, argument: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(argument, (TensorDescriptor, DescriptorParts)):
        yield f"{name}[0]", given.base if isinstance(given, TensorDescriptor) else given
    elif isinstance(given := adapt(given), (tuple, list)) and not isinstance(given, Buffer):
        items = dict(enumerate(adapt(argument))) if isinstance(adapt(argument), tuple) else {}
        for place, item in enumerate(given):
            yield from _leaves(f"{name}[{place}]", item, items.get(place))
    else:
        yield name, given


def pair_gradients(forward: LaunchPlan, grads: Any) -> dict[str, Buffer]:
    """By the names of their arrays."""
    kernel, arrays, gradients = forward.function.__name__, forward.buffers, {}
    if not isinstance(grads, Mapping):
        raise ArgumentError(
            f"the gradient of {kernel} needs `grads=`, a dict from its parameters' names to arrays"
        )
    for key, entry in grads.items():
        for name, given in _leaves(key, entry, forward.arguments.get(key)):
            if given is None and (name in arrays or key in forward.arguments):
                continue
            if name not in arrays:
                raise ArgumentError(
                    f"`grads` has `{name}`, but the arrays of {kernel} are {', '.join(arrays)}"
                )
            try:
                gradients[name] = _checked(as_buffer(adapt(MockTensor.wrap_dtype(given))), arrays[name])
            except Unusable as reason:
                raise ArgumentError(f"the gradient of `{name}` of {kernel} {reason}") from None
    return gradients


def _checked(gradient: Buffer | None, array: Buffer) -> Buffer:
    if not BY_SIGNATURE[array.dtype].is_float:
        raise Unusable(f"does not exist, since its elements are {array.dtype}")
    if gradient is None or not BY_SIGNATURE[gradient.dtype].is_float:
        raise Unusable("must be an array of floats")
    if not is_mock(array) and not is_mock(gradient) and _axes(gradient) != _axes(array):
        raise Unusable(
            f"has {_describe(gradient)}, but its array has {_describe(array)}. The kernel uses one set of "
            "offsets for both"
        )
    return gradient
