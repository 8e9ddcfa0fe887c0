"""Block pointers and tensor descriptors: strided arrays that are read and written a block at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import atomics, dtypes, memory
from tegula.language.casts import cast, filled, to_integers
from tegula.language.creation import arange
from tegula.language.dtypes import float32, int32, int64, storage_type, uint32
from tegula.language.gradients import with_gradient_to
from tegula.language.groups import descriptor_type, tensor_descriptor_type
from tegula.language.operators import where
from tegula.language.shapes import broadcast_to, expand_dims, item, reshape
from tegula.language.tiles import (
    Composite,
    Shape,
    constant_axis,
    constant_choice,
    constant_ints,
    constant_shape,
    describe,
    emit,
    emit_effect,
    ir_type,
    method,
    tensor,
)
from tegula.language.tracing import builtin, tracer

_Scalars = tuple[tensor, ...]


def _scalars(values: Any, role: str, rank: int, dtype: dtypes.dtype | None = None) -> _Scalars:
    """An integer for each axis, as `dtype` or else as int32 or int64."""
    values = values if isinstance(values, (tuple, list)) else (values,)
    if len(values) != rank:
        raise CompilationError(
            f"expected {rank} {role}, one for each axis of the block, but found {len(values)}"
        )
    numbers = [item(to_integers(value, f"each of the {role}")) for value in values]
    return tuple(cast(number, dtype or (int32 if number.dtype == int32 else int64)) for number in numbers)


def _check_nan_padding(element: dtypes.dtype) -> None:
    if not element.is_floating():
        raise CompilationError(f"NaN padding needs floats, but the view holds {element}")


@dataclass(frozen=True, eq=False)
class _View(Composite):
    base: tensor
    shape: _Scalars
    strides: _Scalars
    block_shape: Shape

    def parts(self) -> tuple[Any, ...]:
        # Unequal numbers would turn into run-time values where paths meet, so sizes travel as a type.
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return *fields[:3], self.block_type, *fields[4:]

    def with_parts(self, parts: Sequence[Any]) -> Any:
        return type(self)(*parts[:3], self.block_shape, *parts[4:])  # type: ignore[call-arg]

    @property
    def block_type(self) -> dtypes.block_type:
        return dtypes.block_type(memory.pointee(self.base, "a view"), self.block_shape)

    def _handle(self, aligned: bool) -> tensor:
        """A view is made at each access, so that passes never have to trace one through control flow."""
        from tegula.ir import mlir

        block = ir_type(storage_type(self.block_type.element_ty), self.block_shape)
        operands = [self.base, *(cast(value, int64) for value in self.shape + self.strides)]
        flag = mlir.UnitAttr.get() if aligned else None
        handles = [operand.handle for operand in operands]
        return tensor(
            tracer().builder.op(dialects.MakeViewOp, *handles, type=f"!tile.view<{block}>", aligned=flag),
            dtypes.void,
        )

    def _read(self, offsets: _Scalars, checked: Sequence[int], padding: str, aligned: bool) -> tensor:
        element = self.block_type.element_ty
        if padding == "nan":
            _check_nan_padding(element)
        operands, stored = [self._handle(aligned), *offsets], storage_type(element)
        return cast(
            emit(dialects.ViewLoadOp, operands, stored, self.block_shape, checked=checked, padding=padding),
            element,
        )

    def _write(self, offsets: _Scalars, value: Any, checked: Sequence[int], aligned: bool) -> None:
        stored = memory.as_stored(value, memory.pointee(self.base, "store", writes=True))
        operands = [self._handle(aligned), broadcast_to(stored, self.block_shape), *offsets]
        emit_effect(dialects.ViewStoreOp, operands, checked=checked)


def _describe_array(
    base: Any, shape: Any, strides: Any, block_shape: Any
) -> tuple[tensor, _Scalars, _Scalars, Shape]:
    memory.pointee(base, "a view")
    block = constant_shape(block_shape)
    if not block:
        raise CompilationError("a block needs at least one axis")
    return (
        item(base),
        _scalars(shape, "sizes", len(block)),
        _scalars(strides, "strides", len(block), int64),
        block,
    )


@dataclass(frozen=True, eq=False)
class block_pointer(_View):
    """A block at `offsets` in a strided array. `make_block_ptr` makes one."""

    offsets: _Scalars

    @property
    def dtype(self) -> dtypes.dtype:
        return self.base.dtype

    type = dtype

    def _checked(self, boundary_check: Any) -> list[int]:
        axes = constant_ints(() if boundary_check is None else boundary_check, "an axis in boundary_check")
        return sorted({constant_axis(axis, len(self.block_shape)) for axis in axes})

    @builtin
    def advance(self, offsets: Any) -> block_pointer:
        """A new block pointer, moved by `offsets` elements along each axis."""
        steps = _scalars(offsets, "offsets", len(self.offsets), int32)
        return dataclasses.replace(
            self, offsets=tuple(a + b for a, b in zip(self.offsets, steps, strict=True))
        )

    @builtin
    def load(self, boundary_check: Any = (), padding_option: str = "") -> tensor:
        """Reads the block. Along the axes in `boundary_check`, lanes outside the array give the padding."""
        padding = constant_choice(padding_option, "padding_option", ("", None, "zero", "nan")) or "zero"
        return self._read(self.offsets, self._checked(boundary_check), padding, aligned=False)

    @builtin
    def store(self, value: Any, boundary_check: Any = ()) -> None:
        """Writes the block. Along the axes in `boundary_check`, lanes outside the array are dropped."""
        self._write(self.offsets, value, self._checked(boundary_check), aligned=False)


@builtin
def make_block_ptr(
    base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> block_pointer:
    """A pointer to a block of a strided array. `order` lists the axes from the fastest; it is only a hint."""
    array = _describe_array(base, shape, strides, block_shape)
    rank = len(array[3])
    if sorted(axes := constant_ints(order, "an axis in order")) != list(range(rank)):
        raise CompilationError(f"order must name each of {rank} axes once, but is {list(axes)}")
    return block_pointer(*array, _scalars(offsets, "offsets", rank, int32))


@method
def advance(base: Any, offsets: Any) -> block_pointer:
    """The block pointer `base`, moved by `offsets`. The original stays where it is."""
    if not isinstance(base, block_pointer):
        raise CompilationError(f"advance needs a block pointer, but found {describe(base)}")
    return base.advance(offsets)


advance.must_use_result = block_pointer.advance.must_use_result = "assign it, as in `p = tl.advance(p, ...)`"  # type: ignore[attr-defined]


def _descriptor_atomic(update: Callable[..., tensor]) -> Callable[[tensor_descriptor, Any, Any], None]:
    def apply(self: tensor_descriptor, offsets: Any, value: Any) -> None:
        pointers, inside = self._block(self._offsets(offsets))
        update(pointers, broadcast_to(value, self.block_shape), inside, "relaxed")

    apply.__name__ = apply.__qualname__ = update.__name__
    apply.__doc__ = f"`tl.{update.__name__}` on the block at `offsets`, with relaxed order and no result."
    return builtin(apply)


@dataclass(frozen=True, eq=False)
class tensor_descriptor(_View):
    """A strided array whose blocks are checked against its bounds. `make_tensor_descriptor` makes one."""

    # Flags, so that they can become run-time values where paths that disagree meet.
    pads_with_nan: bool | tensor = False
    rounds_to_tf32: bool | tensor = False

    @property
    def dtype(self) -> dtypes.dtype:
        return self.block_type.element_ty

    @property
    def type(self) -> tensor_descriptor_type:
        return descriptor_type(self.block_type)

    def _offsets(self, offsets: Any) -> _Scalars:
        return _scalars(offsets, "offsets", len(self.block_shape), int32)

    def _lanes(self, indices: Sequence[tensor]) -> tuple[tensor, tensor]:
        """Pointers to every combination of these positions along each axis, and which are in bounds."""
        pointers, inside = self.base, cast(True, dtypes.int1)
        for axis, line in enumerate(indices):
            index = expand_dims(line, [each for each in range(len(indices)) if each != axis])
            last = axis == len(indices) - 1
            pointers += index if last else cast(index, int64) * self.strides[axis]
            inside &= (index >= 0) & (index < self.shape[axis])
        return pointers, inside

    def _block(self, starts: _Scalars) -> tuple[tensor, tensor]:
        """A start that is a tile names each row."""
        pairs = zip(starts, self.block_shape, strict=True)
        return self._lanes([start if start.shape else start + arange(0, n) for start, n in pairs])

    def _load(self, starts: _Scalars) -> tensor:
        padding = "nan" if self.pads_with_nan is True else "zero"
        block = self._read(starts, list(range(len(starts))), padding, aligned=True)
        if isinstance(self.pads_with_nan, tensor):
            block = where(self._block(starts)[1], block, self._padding())
        return self._rounded(block)

    def _rows(self, args: tuple[Any, ...]) -> tuple[tensor_descriptor, tensor, tensor]:
        """With a block that has all the rows."""
        if len(self.block_shape) != 2 or self.block_shape[0] != 1 or len(args) != 2:
            raise CompilationError(
                "gather and scatter need a block of shape [1, N], a tile of rows and a column"
            )
        rows = cast(to_integers(args[0], "the rows"), int32)
        (column,) = _scalars(args[1], "columns", 1, int32)
        rows = reshape(rows, rows.numel)
        return dataclasses.replace(self, block_shape=(*rows.shape, self.block_shape[1])), rows, column

    def _padding(self) -> tensor | None:
        if self.pads_with_nan is False:
            return None
        _check_nan_padding(self.dtype)
        return where(self.pads_with_nan, filled(float("nan"), self.dtype), filled(0, self.dtype))

    def _rounded(self, x: tensor) -> tensor:
        if self.rounds_to_tf32 is False:
            return x
        bits = cast(x, uint32, bitcast=True)
        nearest = (bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000
        rounded = with_gradient_to(x, cast(nearest, float32, bitcast=True))
        return where((x == x) & self.rounds_to_tf32, rounded, x)

    @builtin
    def load(self, offsets: Any) -> tensor:
        """Reads the block at `offsets`. Lanes outside the array give the padding."""
        return self._load(self._offsets(offsets))

    @builtin
    def store(self, offsets: Any, value: Any) -> None:
        """Writes the block at `offsets`. Lanes outside the array are dropped."""
        self._write(self._offsets(offsets), value, list(range(len(self.block_shape))), aligned=True)

    @builtin
    def gather(self, *args: Any) -> tensor:
        """`gather(rows, column)` reads a block of shape `[1, N]` from each of `rows`."""
        tall, rows, column = self._rows(args)
        return tall._load((rows, column))

    @builtin
    def scatter(self, value: Any, *args: Any) -> None:
        """`scatter(value, rows, column)` writes each row of `value` to one of `rows`."""
        tall, rows, column = self._rows(args)
        tall._write((rows, column), value, [0, 1], aligned=True)

    atomic_add = _descriptor_atomic(atomics.atomic_add)
    atomic_max = _descriptor_atomic(atomics.atomic_max)
    atomic_min = _descriptor_atomic(atomics.atomic_min)
    atomic_and = _descriptor_atomic(atomics.atomic_and)
    atomic_or = _descriptor_atomic(atomics.atomic_or)
    atomic_xor = _descriptor_atomic(atomics.atomic_xor)


@builtin
def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describes an array with a last stride of 1. Its base and other strides are multiples of 16 bytes."""
    base, sizes, steps, block = _describe_array(base, shape, strides, block_shape)
    padding = constant_choice(padding_option, "padding_option", ("", None, "zero", "nan")) or "zero"
    itemsize = storage_type(memory.pointee(base, "a view")).itemsize
    promises = [(steps[-1] == 1, "the last stride of a tensor descriptor must be 1")]
    promises += [
        (step * itemsize % 16 == 0, "the outer strides of a tensor descriptor must be multiples of 16 bytes")
        for step in steps[:-1]
    ]
    promises.append(
        (cast(base, int64) % 16 == 0, "the base of a tensor descriptor must be a multiple of 16 bytes")
    )
    for holds, message in promises:
        if holds.known is False:
            raise CompilationError(message)
        if holds.known is None and (tracer().debug or tracer().target == "interpret"):
            emit_effect(dialects.AssertOp, [holds], message=message)
    return tensor_descriptor(base, sizes, steps, block, padding == "nan")


def _descriptor(desc: Any) -> tensor_descriptor:
    if not isinstance(desc, tensor_descriptor):
        raise CompilationError(f"expected a tensor descriptor, but found {describe(desc)}")
    return desc


@builtin
def load_tensor_descriptor(desc: Any, offsets: Any) -> tensor:
    """`desc.load(offsets)`."""
    return _descriptor(desc).load(offsets)


@builtin
def store_tensor_descriptor(desc: Any, offsets: Any, value: Any) -> None:
    """`desc.store(offsets, value)`."""
    _descriptor(desc).store(offsets, value)
