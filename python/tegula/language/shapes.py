"""Broadcasting, and every way to rearrange a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import to_tensor
from tegula.language.tiles import (
    MaybeScalar,
    Shape,
    constant_axis,
    constant_ints,
    constant_shape,
    emit,
    method,
    tensor,
)
from tegula.language.tracing import builtin


def common_shape(*shapes: Sequence[int]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    if any(len(set(sizes) - {1}) > 1 for sizes in zip(*padded, strict=True)):
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise CompilationError(f"shapes {listed} do not broadcast: sizes must be equal or 1")
    return tuple(max(sizes) for sizes in zip(*padded, strict=True))


def broadcast_all(*values: tensor) -> list[tensor]:
    shape = common_shape(*(value.shape for value in values))
    return [broadcast_to(value, shape) for value in values]


@builtin
def broadcast(input: Any, other: Any) -> tuple[tensor, ...]:
    """Both values, in their common shape."""
    return tuple(broadcast_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Any, *shape: Any) -> tensor:
    """Repeats `input` along new leading axes and along its axes of size 1."""
    x, target = to_tensor(input), constant_shape(shape)
    if x.shape == target:
        return x
    if not x.shape:
        return emit(dialects.SplatOp, [x], x.dtype, target)
    if common_shape(x.shape, target) != target:
        raise CompilationError(f"cannot broadcast shape {list(x.shape)} to {list(target)}")
    x = expand_dims(x, tuple(range(len(target) - len(x.shape))))
    return x if x.shape == target else emit(dialects.BroadcastOp, [x], x.dtype, target)


@method
def expand_dims(input: Any, axis: Any) -> tensor:
    """Inserts axes of size 1, at positions counted in the result."""
    x, requested = to_tensor(input), constant_ints(axis, "an axis")
    axes = sorted(constant_axis(each, len(x.shape) + len(requested)) for each in requested)
    if len(set(axes)) != len(axes):
        raise CompilationError(f"expand_dims got an axis twice: {list(requested)}")
    for each in axes:
        shape = (*x.shape[:each], 1, *x.shape[each:])
        x = emit(dialects.ExpandDimsOp, [x], x.dtype, shape, axis=each) if x.shape else broadcast_to(x, shape)
    return x


@method
def reshape(input: Any, *shape: Any, can_reorder: bool = False) -> tensor:
    """The same elements in another shape. Their row-major order is always kept."""
    x, target = to_tensor(input), constant_shape(shape)
    if math.prod(target) != x.numel:
        raise CompilationError(f"cannot reshape {list(x.shape)} to {list(target)}: the element counts differ")
    if x.shape == target or not x.shape:
        return broadcast_to(x, target)
    return emit(dialects.ReshapeOp if target else dialects.ItemOp, [x], x.dtype, target)


@method
def item(input: Any) -> MaybeScalar:
    """The only element of a tile, as a scalar."""
    return reshape(input, ())


@method
def squeeze(x: Any, dim: int) -> tensor:
    """Removes an axis of size 1."""
    shape = to_tensor(x).shape
    axis = constant_axis(dim, len(shape))
    if shape[axis] != 1:
        raise CompilationError(f"squeeze needs an axis of size 1, but axis {axis} of {x} has {shape[axis]}")
    return reshape(x, shape[:axis] + shape[axis + 1 :])


@method
def unsqueeze(x: Any, dim: int) -> tensor:
    """Inserts an axis of size 1."""
    return expand_dims(x, dim)


@method
def view(input: Any, *shape: Any) -> tensor:
    """Another name for `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: Any, can_reorder: bool = False) -> tensor:
    """The elements along one axis."""
    return reshape(x, to_tensor(x).numel)


@method
def permute(input: Any, *dims: Any) -> tensor:
    """Axis `i` of the result is axis `dims[i]` of `input`."""
    x = to_tensor(input)
    order = [constant_axis(axis, len(x.shape)) for axis in constant_ints(dims, "an axis")]
    if sorted(order) != list(range(len(x.shape))):
        raise CompilationError(f"permute needs each of {len(x.shape)} axes once, but got {order}")
    if order == sorted(order):
        return x
    return emit(dialects.PermuteOp, [x], x.dtype, [x.shape[axis] for axis in order], order=order)


@method
def trans(input: Any, *dims: Any) -> tensor:
    """Like `permute`; with no `dims`, swaps the last two axes."""
    rank = len(to_tensor(input).shape)
    if not dims and rank < 2:
        raise CompilationError(f"trans needs two axes or more, but found {input}")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))
