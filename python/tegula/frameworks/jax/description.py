"""A traced kernel call: all that it depends on but the contents of its arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tegula.arguments.adapters import MockTensor, register_adapter
from tegula.backends.interface import Buffer, Grid
from tegula.runtime import JITFunction

BUFFER_ALIGNMENT = 16
"""XLA aligns every buffer at least so. The handler checks it."""


@dataclass(frozen=True)
class InOut:
    """An array that the kernel may write. Its new value is a result, and XLA reuses its memory if it can."""

    array: Any


@dataclass(frozen=True)
class Array:
    """An array argument, as one item of a batch sees it. It is an operand, a result, or both in place."""

    shape: tuple[int, ...]
    dtype: np.dtype
    operand: int | None
    result: int | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StandIn(MockTensor):
    """What grids, heuristics and the compiler are given for an array."""

    def __init__(self, array: Array, device: str, aligned: bool = True) -> None:
        super().__init__(array.dtype, array.shape, device)
        self.array, self.size, self.ndim = array, math.prod(array.shape), len(array.shape)
        self.alignment = BUFFER_ALIGNMENT if aligned else array.dtype.itemsize

    def _buffer(self) -> Buffer:
        buffer, start = super()._buffer(), self.alignment
        extent = start, start + self.array.nbytes
        return buffer._replace(address=start, extent=extent, storage=extent)


register_adapter(StandIn, StandIn._buffer)


class FlatArguments(NamedTuple):
    """Those of a launch, flattened. Each leaf is an `Array` or a static value."""

    structure: Any
    leaves: tuple[Any, ...]
    keywords: tuple[str, ...]

    @property
    def arrays(self) -> list[Array]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Array)]

    def fill(self, make: Callable[[Array], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, values = self.structure.unflatten(make(x) if isinstance(x, Array) else x for x in self.leaves)
        return args, dict(zip(self.keywords, values, strict=True))


@dataclass(frozen=True)
class KernelCall:
    """Equal calls lower alike, so JAX may reuse what it compiled for one."""

    kernel: JITFunction
    grid: Grid = field(compare=False)
    arguments: FlatArguments = field(compare=False)
    identity: Any
    batch: tuple[int, ...] = ()
    """The size of each `vmap` around the call, outermost first."""
    mapped: tuple[tuple[bool, ...], ...] = ()
    """For each of those, which operands have its axis. Every result has them all."""
    takes_numbers: bool = False
    """Whether a last operand holds the grid and the scalars, in place of those that are given here."""

    def __repr__(self) -> str:
        return f"{self.kernel.__name__}[{self.grid}]"

    @property
    def results(self) -> list[Array]:
        return [array for array in self.arguments.arrays if array.result is not None]

    def axes_of(self, array: Array) -> Sequence[bool]:
        return [array.operand is None or operands[array.operand] for operands in self.mapped]

    def shape_of(self, array: Array) -> tuple[int, ...]:
        """Of its whole buffer."""
        return *(size for size, has in zip(self.batch, self.axes_of(array), strict=True) if has), *array.shape

    def strides_of(self, array: Array) -> list[int]:
        """The bytes from one item to the next, along each axis of the batch."""
        strides, step = [], array.nbytes
        for size, has in reversed(list(zip(self.batch, self.axes_of(array), strict=True))):
            strides.append(step if has and size > 1 else 0)
            step *= size if has else 1
        return strides[::-1]

    def stand_in(self, array: Array, device: str) -> StandIn:
        return StandIn(
            array, device, all(stride % BUFFER_ALIGNMENT == 0 for stride in self.strides_of(array))
        )
