"""The grid of a launch."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from tegula.backends.interface import Grid
from tegula.errors import ArgumentError

MAX_GRID_SIZE = 2**31 - 1


def resolve_grid(grid: Any, kernel_name: str, arguments: Mapping[str, Any]) -> Grid:
    """Three sizes, from one to three of them or from a function of the arguments."""
    given = grid(arguments) if callable(grid) else grid
    try:
        sizes = [operator.index(size) for size in (given if isinstance(given, (tuple, list)) else (given,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or not all(0 <= size <= MAX_GRID_SIZE for size in sizes):
        raise ArgumentError(
            f"the grid of {kernel_name} must be one to three integers from 0 to {MAX_GRID_SIZE}, "
            f"but is {given!r}"
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
