"""Reductions along an axis, or over a whole tile."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from tegula.errors import CompilationError
from tegula.language import math
from tegula.language.casts import cast, convert, to_tensor
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import float32, int32, integer_type
from tegula.language.shapes import broadcast_all, expand_dims, ravel
from tegula.language.tiles import Shape, constant_axis, ir_type, method, tensor, value_type
from tegula.language.tracing import builtin, tracer


def emit_combining(
    name: str, sources: Sequence[tensor], shape: Shape, combine_fn: Any, **attributes: Any
) -> list[tensor]:
    """A reduction or scan whose region is `combine_fn`, with results of `shape`."""
    elements = [source.dtype for source in sources]
    if any(element.is_ptr() for element in elements):
        raise CompilationError("pointers cannot be reduced or scanned")
    builder = tracer().builder
    results = [ir_type(element, shape) for element in elements]
    op = builder.create(name, [source.handle for source in sources], results, attributes, regions=1)
    block = builder.add_block(op.regions[0], [ir_type(element) for element in elements * 2])
    with builder.at(block):
        scalars = [tensor(*pair) for pair in zip(block.arguments, elements * 2, strict=True)]
        combined = tracer().call(combine_fn, scalars, {})
        combined = combined if isinstance(combined, tuple) else (combined,)
        if len(combined) != len(sources) or any(to_tensor(value).shape for value in combined):
            raise CompilationError(f"combine_fn must return {len(sources)} scalars, but returned {combined}")
        builder.create("tile.yield", [convert(*pair).handle for pair in zip(combined, elements, strict=True)])
    return [tensor(result, value_type(e, shape)) for result, e in zip(op.results, elements, strict=True)]


@method
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Combines a tile, or a tuple of tiles, along `axis` with a jit function, in any order."""
    several = isinstance(input, tuple)
    if several and not input:
        raise CompilationError("reduce needs at least one tile")
    values = broadcast_all(*(to_tensor(each) for each in (input if several else (input,))))
    rank = len(values[0].shape)
    axes = tuple(range(rank)) if axis is None else (constant_axis(axis, rank),)
    if axis is None and rank > 1:
        values = [ravel(value) for value in values]
    if axes:
        before = values[0].shape
        after = before[: axes[0]] + before[axes[0] + 1 :]
        values = emit_combining("tile.reduce", values, after, combine_fn, axis=axes[0])
    if keep_dims:
        values = [expand_dims(value, axes) for value in values]
    return tuple(values) if several else values[0]


@builtin
def _add(a: tensor, b: tensor) -> tensor:
    return a + b


@method
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: DType | None = None) -> tensor:
    """The sum along `axis`. Integers under 32 bits widen to 32, and small floats add in fp32."""
    x = to_tensor(input)
    if dtype is None and x.dtype.is_int():
        dtype = integer_type(builtins.max(32, x.dtype.int_bitwidth), x.dtype.is_int_signed())
    x = x if dtype is None else cast(x, dtype)
    small_float = x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32
    return cast(reduce(cast(x, float32) if small_float else x, axis, _add, keep_dims), x.dtype)


def _widened(input: Any) -> tensor:
    x = to_tensor(input)
    return x if x.dtype.primitive_bitwidth >= 32 else cast(x, float32 if x.dtype.is_floating() else int32)


@method
def max(input: Any, axis: int | None = None, *, keep_dims: bool = False) -> tensor:
    """The largest element along `axis`, skipping NaN. Types under 32 bits widen to 32."""
    return reduce(_widened(input), axis, math.maximum, keep_dims)


@method
def min(input: Any, axis: int | None = None, *, keep_dims: bool = False) -> tensor:
    """The smallest element along `axis`, skipping NaN. Types under 32 bits widen to 32."""
    return reduce(_widened(input), axis, math.minimum, keep_dims)
