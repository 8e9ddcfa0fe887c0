"""Values made from nothing: the program's position, ranges and filled tiles."""

from __future__ import annotations

from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import convert, fits, to_tensor
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import int32
from tegula.language.shapes import broadcast_to, expand_dims, reshape
from tegula.language.tiles import (
    MaybeScalar,
    Shape,
    constant_choice,
    constant_dtype,
    constant_int,
    constant_shape,
    emit,
    tensor,
)
from tegula.language.tracing import builtin


def _query_grid(kind: type[dialects.GridQuery], axis: Any) -> tensor:
    axis = constant_choice(constant_int(axis, "the grid axis"), "the grid axis", (0, 1, 2))
    return emit(kind, [], int32, (), axis=axis)


@builtin
def program_id(axis: int) -> MaybeScalar:
    """This program's position along `axis` of the grid."""
    return _query_grid(dialects.ProgramIdOp, axis)


@builtin
def num_programs(axis: int) -> MaybeScalar:
    """The size of the grid along `axis`."""
    return _query_grid(dialects.NumProgramsOp, axis)


@builtin
def arange(start: int, end: int) -> tensor:
    """The int32 values from `start` up to, but without, `end`. Any positive length will do."""
    start, end = constant_int(start, "the start of arange"), constant_int(end, "the end of arange")
    if end <= start:
        raise CompilationError(f"arange needs start < end, but got {start} and {end}")
    if not fits(start, int32) or not fits(end - 1, int32):
        raise CompilationError(f"arange({start}, {end}) does not fit in int32")
    return emit(dialects.ArangeOp, [], int32, (end - start,), start=start)


def positions(shape: Shape, axis: int) -> tensor:
    """0, 1, 2 and so on along `axis`, ready to broadcast to `shape`."""
    return expand_dims(arange(0, shape[axis]), [each for each in range(len(shape)) if each != axis])


@builtin
def full(shape: Any, value: Any, dtype: DType) -> tensor:
    """A tile with the scalar `value` in every element."""
    scalar = convert(value, constant_dtype(dtype))
    if scalar.numel != 1:
        raise CompilationError(f"full needs a scalar value, but found {scalar}")
    return broadcast_to(reshape(scalar, ()), constant_shape(shape))


@builtin
def zeros(shape: Any, dtype: DType) -> tensor:
    """A tile of zeros."""
    return full(shape, 0, dtype)


@builtin
def zeros_like(input: Any) -> tensor:
    """Zeros of the shape and type of `input`."""
    x = to_tensor(input)
    return zeros(x.shape, x.dtype)
