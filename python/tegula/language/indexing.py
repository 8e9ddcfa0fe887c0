"""`x[...]` on tiles."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language.shapes import expand_dims
from tegula.language.tiles import describe, tensor


def subscript(x: tensor, index: Any) -> tensor:
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        if item is not None and not (isinstance(item, slice) and item == slice(None)):
            raise CompilationError(f"a tile takes `:` and None as indices, but got {describe(item)}")
    if sum(item is not None for item in items) > len(x.shape):
        raise CompilationError(f"too many indices for {x}")
    return expand_dims(x, tuple(axis for axis, item in enumerate(items) if item is None))
