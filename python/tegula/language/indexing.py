"""`x[...]` on tiles, to read and to assign."""

from __future__ import annotations

from typing import Any, NamedTuple

from tegula.errors import CompilationError
from tegula.language.casts import cast, convert, filled, to_integers
from tegula.language.creation import positions
from tegula.language.debugging import device_assert
from tegula.language.dtypes import int1, int32
from tegula.language.math import clamp
from tegula.language.operators import where
from tegula.language.pieces import cat, gather, resized, strided
from tegula.language.shapes import broadcast_to, expand_dims, reshape
from tegula.language.tiles import Shape, constant_int, describe, static_value, tensor
from tegula.language.tracing import tracer


class _Selection(NamedTuple):
    picks: list[range | tensor]
    """For each axis of the tile: positions, or one that is known only at run time."""
    sizes: Shape
    """How many are picked along each axis."""
    kept: Shape
    """The same, without the axes that an integer removes."""
    added: tuple[int, ...]
    """Where `None` puts new axes in the result."""


def _select(x: tensor, index: Any) -> _Selection:
    items = list(index) if isinstance(index, tuple) else [index]
    if not x.shape:  # Generated code gives a scalar the `[:, None]` that a row would need.
        items = [item for item in items if not _is_whole_axis(item)]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    named = sum(item is not None and item is not ... for item in items)
    if named > len(x.shape) or len(ellipses) > 1:
        raise CompilationError(f"too many indices for {x}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(x.shape) - named)

    picks: list[range | tensor] = []
    kept: list[int] = []
    added: list[int] = []
    for item in items:
        if item is None:
            added.append(len(kept) + len(added))
        elif isinstance(item, slice):
            picks.append(span := _span(item, x.shape[len(picks)]))
            kept.append(len(span))
        else:
            picks.append(_position(item, x.shape[len(picks)]))
    sizes = tuple(len(pick) if isinstance(pick, range) else 1 for pick in picks)
    return _Selection(picks, sizes, tuple(kept), tuple(added))


def _is_whole_axis(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _span(item: slice, size: int) -> range:
    parts = item.start, item.stop, item.step
    start, stop, step = (
        None if part is None else constant_int(part, "each part of a slice") for part in parts
    )
    if step == 0:
        raise CompilationError("the step of a slice must not be zero")
    if not (span := range(size)[start:stop:step]):
        raise CompilationError(f"this slice of an axis of size {size} is empty, and a tile cannot be")
    return span


def _position(item: Any, size: int) -> range | tensor:
    item = static_value(item)
    if type(item) is int:
        if not -size <= item < size:
            raise CompilationError(f"index {item} is outside an axis of size {size}")
        return range(item % size, item % size + 1)
    if not isinstance(item, tensor) or item.shape or item.dtype.is_bool():
        raise CompilationError(
            f"an index must be an integer scalar, a slice, None or `...`, but is {describe(item)}"
            + ": use tl.gather or tl.where" * isinstance(item, tensor)
        )
    position = cast(to_integers(item, "an index"), int32)
    position = where(position < 0, position + size, position)
    if tracer().debug:
        device_assert((position >= 0) & (position < size), f"an index is outside an axis of size {size}")
    return position


def subscript(x: tensor, index: Any) -> tensor:
    picks, _, kept, added = _select(x, index)
    x = strided(
        x, [pick if isinstance(pick, range) else range(n) for pick, n in zip(picks, x.shape, strict=True)]
    )
    for axis, pick in enumerate(picks):
        if isinstance(pick, tensor):
            x = gather(x, broadcast_to(pick, (1,) * len(x.shape)), axis)
    return expand_dims(reshape(x, kept), added)


def with_item(x: tensor, index: Any, value: Any) -> tensor:
    """A copy of `x` in which `x[index]` is `value`, converted to the type of `x`."""
    picks, sizes, kept, added = _select(x, index)
    new = convert(value, x.dtype)
    if new.shape:
        selected = list(kept)
        for axis in added:
            selected.insert(axis, 1)
        new = reshape(broadcast_to(new, selected), sizes)
    chosen = filled(True, int1)
    for axis, (pick, size) in enumerate(zip(picks, x.shape, strict=True)):
        lane = positions(x.shape, axis)
        if isinstance(pick, tensor):
            chosen &= lane == pick
        elif pick != range(size):
            low, high = sorted((pick[0], pick[-1]))
            chosen &= (lane >= low) & (lane <= high)
            if len(pick) > 1 and abs(pick.step) > 1:
                chosen &= (lane - low) % abs(pick.step) == 0
            if new.shape and len(pick) > 1:
                new = _place(new, axis, pick, size)
    return where(chosen, new, x)


def _place(values: tensor, axis: int, span: range, size: int) -> tensor:
    """Stretches `axis` to `size`, with the values at the positions of `span` and anything elsewhere."""
    if span.step != 1:
        lane = positions(resized(values.shape, axis, size), axis)
        return gather(values, clamp((lane - span.start) // span.step, 0, len(span) - 1), axis)
    if span.start:
        values = cat(filled(0, values.dtype, resized(values.shape, axis, span.start)), values, dim=axis)
    if after := size - span.stop:
        values = cat(values, filled(0, values.dtype, resized(values.shape, axis, after)), dim=axis)
    return values
