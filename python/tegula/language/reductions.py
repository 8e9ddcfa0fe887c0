"""Reductions along an axis, or over a whole tile."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import math, trees
from tegula.language.casts import cast, convert, to_integers, to_numbers, to_tensor
from tegula.language.creation import positions
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import float32, int32, integer_type
from tegula.language.lanes import apply_to_tiles
from tegula.language.operators import binary, where
from tegula.language.shapes import broadcast_all, broadcast_to, expand_dims, ravel
from tegula.language.tiles import (
    MaybeScalar,
    Shape,
    constant_axis,
    constant_flag,
    constant_int,
    constant_shape,
    emit,
    ir_type,
    method,
    tensor,
    value_type,
)
from tegula.language.tracing import builtin, tracer


def may_combine(op: dialects.Operation) -> bool:
    """Whether back ends can apply this operation to many pairs at once, as they do a combine function."""
    if isinstance(op, (dialects.AddPtrOp, dialects.AddressCast)):
        return False
    return isinstance(op, (dialects.Elementwise, dialects.IfOp, dialects.Terminator))


def _is_simple(combining: dialects.Combining) -> bool:
    """Whether back ends can take it as it is."""
    from tegula import ir

    is_simple = True
    for op in reversed(list(ir.walk(combining))):
        # Code that only asked for a type, as `(a + tl.zeros((1,), tl.int1)).dtype` does, is harmless.
        if op.results and not ir.is_used(op) and not op.regions and op.is_pure:
            op.erase()
        elif not may_combine(op) or any(ir.shape_of(result) for result in op.results):
            is_simple = False
    return is_simple


def emit_combining(
    kind: type[dialects.Combining],
    sources: Sequence[tensor],
    shape: Shape,
    combine_fn: Any,
    **attributes: Any,
) -> list[tensor]:
    """A reduction or scan whose region is `combine_fn`, with results of `shape`."""
    elements = [source.dtype for source in sources]
    if any(element.is_ptr() for element in elements):
        raise CompilationError("pointers cannot be reduced or scanned")
    builder = tracer().builder
    results = [ir_type(element, shape) for element in elements]
    op = builder.create(kind, [source.handle for source in sources], results, attributes, regions=1)
    block = builder.add_block(op.regions[0], [ir_type(element) for element in elements * 2])
    with builder.at(block):
        scalars = [tensor(*pair) for pair in zip(block.arguments, elements * 2, strict=True)]
        combined = tracer().call(combine_fn, scalars, {})
        combined = combined if isinstance(combined, tuple) else (combined,)
        if len(combined) != len(sources) or any(to_tensor(value).shape for value in combined):
            raise CompilationError(f"combine_fn must return {len(sources)} scalars, but returned {combined}")
        builder.create(
            dialects.CombinedOp, [convert(*pair).handle for pair in zip(combined, elements, strict=True)]
        )
    if _is_simple(op):
        return [tensor(result, value_type(e, shape)) for result, e in zip(op.results, elements, strict=True)]
    in_steps: Any = trees.scan_by_doubling if kind is dialects.ScanOp else trees.reduce_in_pairs
    tiles = in_steps(sources, lambda sides: apply_to_tiles(block, sides, elements), **attributes)
    op.erase()
    return tiles


def as_sources(input: Any, action: str) -> list[tensor]:
    """One tile or a tuple of them, in one shape."""
    if isinstance(input, tuple) and not input:
        raise CompilationError(f"{action} needs at least one tile")
    return broadcast_all(*(to_tensor(each) for each in (input if isinstance(input, tuple) else (input,))))


@method
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Combines a tile, or a tuple of tiles, along `axis` with a jit function, in any order."""
    values = as_sources(input, "reduce")
    rank = len(values[0].shape)
    axes = tuple(range(rank)) if axis is None else (constant_axis(axis, rank),)
    if axis is None and rank > 1:
        values = [ravel(value) for value in values]
    if axes:
        before = values[0].shape
        after = before[: axes[0]] + before[axes[0] + 1 :]
        values = emit_combining(dialects.ReduceOp, values, after, combine_fn, axis=axes[0])
    if constant_flag(keep_dims, "keep_dims"):
        values = [expand_dims(value, axes) for value in values]
    return tuple(values) if isinstance(input, tuple) else values[0]


def combiner(symbol: str) -> Callable[[tensor, tensor], tensor]:
    """An operator as a combine function. A sum in one bit wraps like any other, so it is the parity."""
    return builtin(lambda a, b: binary("^" if symbol == "+" and a.dtype.is_bool() else symbol, a, b))


def accumulate(input: Any, dtype: DType | None, action: str, run: Callable[[tensor], tensor]) -> tensor:
    """Applies `run` in the types that sums and products use."""
    x = to_numbers(input, action)
    if dtype is None and x.dtype.is_int():
        dtype = integer_type(builtins.max(32, x.dtype.int_bitwidth), x.dtype.is_int_signed())
    x = x if dtype is None else cast(x, dtype)
    small_float = x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32
    return cast(run(cast(x, float32) if small_float else x), x.dtype)


@method
def sum(
    input: Any, axis: int | None = None, keep_dims: bool = False, dtype: DType | None = None
) -> MaybeScalar:
    """The sum along `axis`. Integers under 32 bits widen to 32, and small floats add in fp32."""
    return accumulate(input, dtype, "sum", lambda x: reduce(x, axis, combiner("+"), keep_dims))


@method
def xor_sum(input: Any, axis: int | None = None, keep_dims: bool = False) -> MaybeScalar:
    """The exclusive or of the integers along `axis`."""
    return reduce(to_integers(input, "the input of xor_sum"), axis, combiner("^"), keep_dims)


@method
def reduce_or(input: Any, axis: int | None, keep_dims: bool = False) -> MaybeScalar:
    """The bitwise or of the integers along `axis`."""
    return reduce(to_integers(input, "the input of reduce_or"), axis, combiner("|"), keep_dims)


def widened(input: Any) -> tensor:
    x = to_tensor(input)
    return x if x.dtype.primitive_bitwidth >= 32 else cast(x, float32 if x.dtype.is_floating() else int32)


def _extreme(choose: Any, input: Any, axis: int | None, with_index: Any, keep_dims: bool) -> Any:
    x = widened(input)
    if not constant_flag(with_index, "return_indices"):
        return reduce(x, axis, choose, keep_dims)
    # Two plain reductions vectorise on every target, which one over (value, index) pairs does not.
    flat, along = (ravel(x), 0) if axis is None else (x, constant_axis(axis, len(x.shape)))
    best = reduce(flat, along, choose)
    spread = expand_dims(best, along)
    found = (flat == spread) | (spread != spread) if x.dtype.is_floating() else flat == spread
    index = reduce(where(found, positions(flat.shape, along), flat.shape[along]), along, math.minimum)
    kept = (
        (tuple(range(len(x.shape))) if axis is None else along)
        if constant_flag(keep_dims, "keep_dims")
        else ()
    )
    return expand_dims(cast(best, to_tensor(input).dtype), kept), expand_dims(index, kept)


@method
def max(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The largest element along `axis`, skipping NaN. Types under 32 bits widen to 32.

    With `return_indices`, a pair: the element in its own type, and its lowest index.
    """
    return _extreme(math.maximum, input, axis, return_indices, keep_dims)


@method
def min(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The smallest element along `axis`, skipping NaN. Types under 32 bits widen to 32.

    With `return_indices`, a pair: the element in its own type, and its lowest index.
    """
    return _extreme(math.minimum, input, axis, return_indices, keep_dims)


@method
def argmax(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> MaybeScalar:
    """The lowest index of the element that `max` gives."""
    return _extreme(math.maximum, input, axis, True, keep_dims)[1]


@method
def argmin(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> MaybeScalar:
    """The lowest index of the element that `min` gives."""
    return _extreme(math.minimum, input, axis, True, keep_dims)[1]


@method
def softmax(
    x: Any, dim: int | None = None, *, keep_dims: bool | None = None, ieee_rounding: bool = False
) -> tensor:
    """The softmax along `dim`, by default the first axis. Small floats give fp32; `keep_dims` is ignored."""
    axis = 0 if dim is None else dim
    weights = math.exp(widened(x) - max(x, axis, keep_dims=True))
    return math.fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)


@method
def histogram(input: Any, num_bins: int, mask: Any = None) -> tensor:
    """How many elements equal 0, 1, 2 and so on. Others, and those where `mask` is false, are dropped."""
    x, (bins,) = (
        to_integers(input, "the input of histogram"),
        constant_shape(constant_int(num_bins, "num_bins")),
    )
    values = cast(x, int32)
    if x.dtype.int_bitwidth > 32:
        values = where((x >= 0) & (x < bins), values, -1)
    if mask is not None:
        values = where(broadcast_to(mask, x.shape), values, -1)
    return emit(dialects.HistogramOp, [ravel(values)], int32, (bins,))
