"""Where the elements of a strided array lie. Plain arithmetic, with NumPy's rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


def shape_from(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, (Sequence, np.ndarray)) else (shape,)))


class Layout(NamedTuple):
    address: int
    """Of the element whose indices are all zero."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int

    @classmethod
    def dense(cls, shape: Sequence[int], itemsize: int, order: str | Sequence[int] = "C") -> Layout:
        """`order` is "C", "F", or the axes from outermost to innermost."""
        if isinstance(order, str):
            if order not in ("C", "F"):
                raise ValueError(f"the order must be 'C' or 'F', but is {order!r}")
            order = range(len(shape))[:: 1 if order == "C" else -1]
        strides, step = [0] * len(shape), itemsize
        for axis in reversed(order):
            strides[axis], step = step, step * max(1, shape[axis])
        return cls(0, tuple(shape), tuple(strides), itemsize)

    @classmethod
    def describe(cls, shape: Any, itemsize: int, strides: Any, order: str) -> Layout:
        """Checks a user's description of a new array, and puts its lowest byte at address 0."""
        layout = cls.dense(shape_from(shape), itemsize, order)
        if any(size < 0 for size in layout.shape):
            raise ValueError(f"the shape {layout.shape} has a negative size")
        if strides is not None:
            layout = layout._replace(strides=shape_from(strides))
            if len(layout.strides) != len(layout.shape):
                raise ValueError(f"the strides {layout.strides} do not match the shape {layout.shape}")
        return layout.moved(-layout.extent[0])

    @classmethod
    def of(cls, array: np.ndarray) -> Layout:
        return cls(array.ctypes.data, array.shape, array.strides, array.itemsize)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """From its lowest byte to just past its highest."""
        if not self.size:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
        return self.address + low, self.address + high + self.itemsize

    @property
    def axis_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def moved(self, by: int) -> Layout:
        return self._replace(address=self.address + by)

    def is_contiguous(self, order: str) -> bool:
        wanted = Layout.dense(self.shape, self.itemsize, order).strides
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return not self.size or all(size == 1 or has == needs for size, has, needs in axes)

    def permuted(self, axes: Sequence[int]) -> Layout:
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )

    def indexed(self, key: Any) -> Layout:
        """By integers, slices, None and `...`."""
        items = list(key) if isinstance(key, tuple) else [key]
        used = sum(item is not None and item is not Ellipsis for item in items)
        ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
        if used > len(self.shape) or len(ellipses) > 1:
            raise IndexError(f"too many indices, or more than one `...`, for the shape {self.shape}")
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * (len(self.shape) - used)

        address, axes, remaining = self.address, [], zip(self.shape, self.strides, strict=True)
        for item in items:
            size, stride = (1, 0) if item is None else next(remaining)
            if item is None or isinstance(item, slice):
                chosen = range(size)[item or slice(None)]
                axes.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
                address += stride * chosen.start if chosen else 0
            elif not isinstance(item, (int, np.integer)) or isinstance(item, bool):
                raise IndexError(f"a device array takes integers, slices, None and `...`, not {type(item)}")
            elif not -size <= item < size:
                raise IndexError(f"index {item} is out of bounds for an axis of size {size}")
            else:
                address += stride * (int(item) % size)
        return Layout(address, tuple(a[0] for a in axes), tuple(a[1] for a in axes), self.itemsize)

    def broadcast(self, shape: tuple[int, ...]) -> Layout:
        padding = len(shape) - len(self.shape)
        axes = [(1, 0)] * padding + list(zip(self.shape, self.strides, strict=True))
        extra, axes = axes[: len(axes) - len(shape)], axes[len(axes) - len(shape) :]
        wanted = [1] * len(extra) + list(shape)
        if any(size not in (1, needed) for (size, _), needed in zip(extra + axes, wanted, strict=True)):
            raise ValueError(f"the shape {self.shape} cannot be broadcast to {shape}")
        return self._replace(shape=shape, strides=tuple(stride * (size != 1) for size, stride in axes))

    def reshaped(self, shape: tuple[int, ...], order: str) -> Layout | None:
        """None if no strides can give that shape."""
        dense = Layout.dense(shape, self.itemsize, order).moved(self.address)
        if self.is_contiguous(order):
            return dense
        inward = 1 if order == "F" else -1
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1][::inward]
        # Each new axis, innermost first, takes its share of a run of evenly spaced elements.
        strides, left, step = [], 1, self.itemsize
        for size in shape[::inward]:
            while left % size:
                count, stride = old.pop(0)
                if left == 1:
                    step = stride
                elif stride != step * left:
                    return None
                left *= count
            strides.append(step)
            left, step = left // size, step * size
        return dense._replace(strides=tuple(strides[::inward]))
