"""The operations that make, rearrange and combine whole tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula import ir
from tegula.backends.interpreter.values import Rule, numpy_type

Combiner = Callable[[Sequence[Any]], Sequence[Any]]


def _to_shape(function: Callable[[Any, tuple[int, ...]], Any]) -> Rule:
    def rule(op: ir.Operation) -> Callable[..., Any]:
        shape = ir.shape_of(op.result)
        return lambda x: function(x, shape)

    return rule


def _with_attribute(name: str, function: Callable[..., Any]) -> Rule:
    def rule(op: ir.Operation) -> Callable[..., Any]:
        value = ir.attribute_of(op, name)
        return lambda *operands: function(*operands, value)

    return rule


def _arange(op: ir.Operation) -> Callable[..., Any]:
    values = (np.arange(ir.shape_of(op.result)[0]) + ir.attribute_of(op, "start")).astype(np.int32)
    return lambda: values


def _slice(op: ir.Operation) -> Callable[..., Any]:
    axes = zip(
        ir.attribute_of(op, "starts"), ir.attribute_of(op, "steps"), ir.shape_of(op.result), strict=True
    )
    index = np.ix_(*(start + step * np.arange(count) for start, step, count in axes))
    return lambda x: x[index]


def _gather(source: Any, indices: Any, axis: int) -> Any:
    return np.take_along_axis(source, np.clip(indices, 0, source.shape[axis] - 1), axis)


def _dot(op: ir.Operation) -> Callable[..., Any]:
    total = numpy_type(op.result)
    wide = np.int64 if total.kind == "i" else np.float64
    return lambda a, b, start: (start.astype(wide) + a.astype(wide) @ b.astype(wide)).astype(total)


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


RULES: dict[str, Rule] = {
    "tile.arange": _arange,
    "tile.splat": _to_shape(np.broadcast_to),
    "tile.broadcast": _to_shape(np.broadcast_to),
    "tile.item": _to_shape(np.reshape),
    "tile.expand_dims": _to_shape(np.reshape),
    "tile.reshape": _to_shape(np.reshape),
    "tile.permute": _with_attribute("order", np.transpose),
    "tile.slice": _slice,
    "tile.concat": _with_attribute("axis", lambda first, second, axis: np.concatenate([first, second], axis)),
    "tile.gather": _with_attribute("axis", _gather),
    "tile.dot": _dot,
    "tile.histogram": _to_shape(_histogram),
}
