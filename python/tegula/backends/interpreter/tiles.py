"""The operations that make, rearrange and combine whole tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula import ir
from tegula.backends.interpreter.values import Rule, Rules, numpy_type, unsigned

Combiner = Callable[[Sequence[Any]], Sequence[Any]]


def _to_shape(function: Callable[[Any, tuple[int, ...]], Any]) -> Rule:
    def rule(op: ir.Operation) -> Callable[..., Any]:
        shape = ir.shape_of(op.result)
        return lambda x: function(x, shape)

    return rule


def _arange(op: ir.ArangeOp) -> Callable[..., Any]:
    values = (np.arange(ir.shape_of(op.result)[0]) + op.start).astype(np.int32)
    return lambda: values


def _permute(op: ir.PermuteOp) -> Callable[..., Any]:
    order = op.order
    return lambda x: np.transpose(x, order)


def _slice(op: ir.SliceOp) -> Callable[..., Any]:
    axes = zip(op.starts, op.steps, ir.shape_of(op.result), strict=True)
    index = np.ix_(*(start + step * np.arange(count) for start, step, count in axes))
    return lambda x: x[index]


def _concat(op: ir.ConcatOp) -> Callable[..., Any]:
    axis = op.axis
    return lambda first, second: np.concatenate([first, second], axis)


def _gather(op: ir.GatherOp) -> Callable[..., Any]:
    axis = op.axis
    return lambda x, indices: np.take_along_axis(x, np.clip(indices, 0, x.shape[axis] - 1), axis)


def _dot(op: ir.DotOp) -> Callable[..., Any]:
    total = numpy_type(op.result)
    wide = np.int64 if total.kind == "i" else np.float64
    left, right = (unsigned if each else np.asarray for each in (op.a_unsigned, op.b_unsigned))

    def multiply(a: Any, b: Any, start: Any) -> Any:
        return (start.astype(wide) + left(a).astype(wide) @ right(b).astype(wide)).astype(total)

    return multiply


def _scaled(x: Any, scales: Any, packed_axis: int | None, k_axis: int) -> Any:
    """In fp64, whose range holds the product of two values and two scales of fp32."""
    import ml_dtypes

    if packed_axis is not None:
        codes = np.stack([unsigned(x) & 15, unsigned(x) >> 4], packed_axis + 1)
        x = codes.view(ml_dtypes.float4_e2m1fn).reshape(
            *x.shape[:packed_axis], -1, *x.shape[packed_axis + 1 :]
        )
    scales = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.int8 else scales
    factors = scales.astype(np.float64).repeat(x.shape[k_axis] // scales.shape[-1], -1)
    return x.astype(np.float64) * factors.swapaxes(k_axis, -1)


def _dot_scaled(op: ir.DotScaledOp) -> Callable[..., Any]:
    a_axis, b_axis = op.a_packed_axis, op.b_packed_axis
    signless = [op.is_all_e2m1 and ir.element_of(each) == "f8E4M3FN" for each in (op.a_scale, op.b_scale)]

    def multiply(a: Any, b: Any, start: Any, *scales: Any) -> Any:
        a_scale, b_scale = (np.abs(x) if drops else x for x, drops in zip(scales, signless, strict=True))
        return (start + _scaled(a, a_scale, a_axis, -1) @ _scaled(b, b_scale, b_axis, -2)).astype(np.float32)

    return multiply


def _sorter(op: ir.Sorting) -> Callable[[Any, int], Any]:
    is_float, is_unsigned, descending = ir.is_float(ir.element_of(op.source)), op.is_unsigned, op.descending

    def sort(x: Any, axis: int) -> Any:
        numbers = x.astype(np.float64) if is_float else unsigned(x) if is_unsigned else x
        # NumPy puts NaN last too, but only the sign tells the two zeros apart.
        order = np.lexsort([~np.signbit(numbers), numbers], axis)
        return np.take_along_axis(x, np.flip(order, axis) if descending else order, axis)

    return sort


def _sort_or_topk(op: ir.Sorting) -> Callable[..., Any]:
    sort, axis, kept = _sorter(op), op.axis, range(ir.shape_of(op.result)[op.axis])
    return lambda x: np.take(sort(x, axis), kept, axis)


def _bitonic_merge(op: ir.BitonicMergeOp) -> Callable[..., Any]:
    sort, axis, shape = _sorter(op), op.axis, ir.shape_of(op.result)

    def merge(x: Any) -> Any:
        for level in range(shape[axis].bit_length() - 1):
            x = sort(x.reshape(*shape[:axis], 1 << level, 2, -1), axis + 1)
        return x.reshape(shape)

    return merge


def _histogram(x: Any, shape: tuple[int, ...]) -> Any:
    return np.bincount(x[(x >= 0) & (x < shape[0])], minlength=shape[0]).astype(np.int32)


def _combine(combiner: Combiner, left: list[Any], right: list[Any]) -> list[Any]:
    return [np.broadcast_to(result, left[0].shape) for result in combiner([*left, *right])]


def reduce(combiner: Combiner, sources: Sequence[Any], axis: int) -> list[Any]:
    """Combines neighbours in rounds, which keeps their order and float sums accurate."""
    rows = [np.moveaxis(source, axis, 0) for source in sources]
    while (count := len(rows[0])) > 1:
        pairs = _combine(combiner, [x[: count - 1 : 2] for x in rows], [x[1::2] for x in rows])
        rows = [np.concatenate([pair, x[count - count % 2 :]]) for pair, x in zip(pairs, rows, strict=True)]
    return [x[0] for x in rows]


def scan(combiner: Combiner, sources: Sequence[Any], axis: int, reverse: bool) -> list[Any]:
    direction = -1 if reverse else 1
    rows = [np.moveaxis(source, axis, 0)[::direction] for source in sources]
    reach = 1
    while reach < len(rows[0]):
        later = _combine(combiner, [x[:-reach] for x in rows], [x[reach:] for x in rows])
        rows = [np.concatenate([x[:reach], rest]) for x, rest in zip(rows, later, strict=True)]
        reach *= 2
    return [np.moveaxis(x[::direction], 0, axis) for x in rows]


RULES: Rules = {
    ir.ArangeOp: _arange,
    ir.SplatOp: _to_shape(np.broadcast_to),
    ir.BroadcastOp: _to_shape(np.broadcast_to),
    ir.ItemOp: _to_shape(np.reshape),
    ir.ExpandDimsOp: _to_shape(np.reshape),
    ir.ReshapeOp: _to_shape(np.reshape),
    ir.PermuteOp: _permute,
    ir.SliceOp: _slice,
    ir.ConcatOp: _concat,
    ir.GatherOp: _gather,
    ir.DotOp: _dot,
    ir.DotScaledOp: _dot_scaled,
    ir.SortOp: _sort_or_topk,
    ir.TopKOp: _sort_or_topk,
    ir.BitonicMergeOp: _bitonic_merge,
    ir.HistogramOp: _to_shape(_histogram),
}
