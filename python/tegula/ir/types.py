"""Types as plain data: an element in MLIR's spelling ("f32", "!tile.ptr<i8>") and a shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula.elements import BY_MLIR_NAME, ELEMENTS
from tegula.ir.loader import Type, Value, dialects, mlir

_POINTER_PREFIX = "!tile.ptr<"
_FLOAT_WIDTHS = {each.mlir: each.bits for each in ELEMENTS if each.is_float}


def make_type(element: str | Type, shape: Sequence[int] = (), encoding: Any = None) -> Type:
    """The type that `element` spells, or a tile of it."""
    if not isinstance(element, str):
        return mlir.RankedTensorType.get(list(shape), element, encoding) if shape else element
    if encoding is not None:
        return make_type(make_type(element), shape, encoding)
    parsed, key = mlir.Context.current.parsed_types, (element, *shape)
    if (found := parsed.get(key)) is None:
        found = parsed[key] = make_type(mlir.Type.parse(element), shape)
    return found


element_of: Callable[[Value | Type], str] = dialects.element_of
shape_of: Callable[[Value | Type], tuple[int, ...]] = dialects.shape_of
"""The shape of a tile or vector; empty for anything else."""


def tile_in(holder: Type) -> Type:
    """The tile of a buffer, or the block of a view."""
    return dialects.tile_in(holder)


def bases_of(tile: Type) -> dict[str, list[list[int]]]:
    """For each input of a tile's layout, the coordinates that each of its bits leads to."""
    layout = getattr(tile, "encoding", None)
    return {} if layout is None else dialects.bases_of(layout)


def is_pointer(element: str) -> bool:
    return element.startswith(_POINTER_PREFIX)


def is_float(element: str) -> bool:
    return element in _FLOAT_WIDTHS


def pointee_of(element: str) -> str:
    return element[len(_POINTER_PREFIX) : -1]


def bit_width(element: str) -> int:
    if element.startswith("!"):
        return 64
    return _FLOAT_WIDTHS.get(element) or int(element[1:])


def numpy_dtype(element: str) -> np.dtype:
    """Of a number type. Integers are signed."""
    return BY_MLIR_NAME[element].numpy


def is_fp8(element: str) -> bool:
    return _FLOAT_WIDTHS.get(element) == 8


def size_of(element: str) -> int:
    """The bytes that it takes in memory."""
    return (bit_width(element) + 7) // 8
