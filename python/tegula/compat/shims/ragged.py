"""`triton.tools.ragged_tma`: one descriptor whose bounds checks serve any slice of a tensor's rows.

The ragged axis claims 2**30 rows, and a slice is addressed so that it ends where they do, which is the one
bound that a descriptor checks. Two more axes in front move the address back: one by the slice's end, and one
by 2**30 rows, through a stride that wraps around 2**64.
"""

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.language.host import TensorDescriptor
from tegula.runtime import jit

_ROWS = 1 << 30
_WRAPPING_STRIDE = (1 << 64) // _ROWS
_ANY_INDEX = (1 << 31) - (1 << 16)
_MOST_AXES = 3  # TMA has five.


def create_ragged_descriptor(T, block_shape, ragged_dim=0):
    shape, strides = list(T.shape), list(T.stride())
    axis = ragged_dim + len(shape) * (ragged_dim < 0)
    if len(shape) > _MOST_AXES or not 0 <= axis < len(shape) - 1 or shape[axis] > _ROWS:
        raise ArgumentError(
            f"a ragged descriptor takes up to {_MOST_AXES} axes, and its ragged one is not the last and has "
            "up "
            f"to 2**30 rows, unlike axis {ragged_dim} of {shape}"
        )
    shape[axis], row = _ROWS, strides[axis]
    return TensorDescriptor(
        T, [_ANY_INDEX, _ANY_INDEX, *shape], [_WRAPPING_STRIDE - row, row, *strides], [1, 1, *block_shape]
    )


@jit
def to_ragged_indices(slice_off, slice_size, row):
    """The indices of the two axes in front, and that of the ragged one."""
    return _ROWS, slice_off + slice_size, row + (_ROWS - slice_size)


@jit
def _position(slice_off, slice_size, coords, axis: tl.constexpr):
    back, end, row = to_ragged_indices(slice_off, slice_size, coords[axis])
    return (back, end) + tuple(coords[:axis]) + (row,) + tuple(coords[axis + 1 :])


@jit
def load_ragged(TMA, slice_off, slice_size, coords, ragged_dim: tl.constexpr = 0):
    """A block of `T[slice_off : slice_off + slice_size]`, with zeros past the slice's end."""
    block = TMA.load(_position(slice_off, slice_size, coords, ragged_dim))
    return block.reshape(block.shape[2:])


@jit
def store_ragged(TMA, slice_off, slice_size, coords, data, ragged_dim: tl.constexpr = 0):
    TMA.store(_position(slice_off, slice_size, coords, ragged_dim), data[None, None])


@jit
def atomic_add_ragged(TMA, slice_off, slice_size, coords, data, ragged_dim: tl.constexpr = 0):
    TMA.atomic_add(_position(slice_off, slice_size, coords, ragged_dim), data[None, None])
