"""Python numbers to run-time values, and conversions between types."""

from __future__ import annotations

import math
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.dtypes import dtype as DType
from tegula.language.dtypes import float32, float64, int1, int32, int64, uint32, uint64
from tegula.language.tiles import (
    MaybeScalar,
    Shape,
    constant_choice,
    constant_dtype,
    constant_flag,
    describe,
    emit,
    ir_type,
    method,
    tensor,
    value_type,
)
from tegula.language.tracing import builtin, tracer

POINTER_ADVICE = "tl.load gives the value, and .to(tl.int64) the address"
_FLOAT32_RANGE = 2.0**-126, (2 - 2.0**-23) * 2.0**127


def fits(number: float, dtype: DType) -> bool:
    return dtype.get_int_min_value() <= number <= dtype.get_int_max_value()


def wrap_integer(number: int, dtype: DType) -> int:
    lowest = dtype.get_int_min_value()
    wrapped = (number - lowest) % (1 << dtype.int_bitwidth) + lowest
    return bool(wrapped) if dtype.is_bool() else wrapped


def type_of(value: Any) -> DType:
    """The element type of a run-time value, or the one that a Python number gets."""
    if isinstance(value, tensor):
        return value.dtype
    if isinstance(value, bool):
        return int1
    if isinstance(value, int):
        for dtype in (int32, uint32, int64, uint64):
            if fits(value, dtype):
                return dtype
        raise CompilationError(f"an integer of {value.bit_length()} bits does not fit in 64")
    if isinstance(value, float):
        ordinary = (
            value == 0 or not math.isfinite(value) or _FLOAT32_RANGE[0] <= abs(value) <= _FLOAT32_RANGE[1]
        )
        return float32 if ordinary else float64
    raise CompilationError(f"expected a number or a tile, but found {describe(value)}")


def filled(number: float, dtype: DType, shape: Shape = ()) -> tensor:
    """A Python number in every element, rounded once to `dtype`."""
    saturates = dtype.is_fp8() or (isinstance(number, float) and dtype.is_int() and not dtype.is_bool())
    if dtype.is_fp8() and number == 0 and math.copysign(1, number) > 0:
        saturates = False
    if saturates or dtype.is_ptr():
        return cast(filled(number, int64 if dtype.is_ptr() else float64, shape), dtype)
    if dtype.is_int():
        number = bool(number) if dtype.is_bool() else wrap_integer(int(number), dtype)
    tracer().count_operation()
    handle = tracer().builder.constant(number, ir_type(dtype, shape))
    known = None if shape else float(number) if dtype.is_floating() else number
    return tensor(handle, value_type(dtype, shape), known)


@builtin
def to_tensor(x: Any) -> tensor:
    """A Python number as a run-time scalar. Run-time values pass through."""
    return x if isinstance(x, tensor) else filled(x, type_of(x))


def to_numbers(x: Any, action: str) -> tensor:
    value = to_tensor(x)
    if value.dtype.is_ptr():
        raise CompilationError(f"{action} needs numbers, but found {describe(value)}: {POINTER_ADVICE}")
    return value


def to_integers(x: Any, role: str) -> tensor:
    value = to_tensor(x)
    if not value.dtype.is_int():
        raise CompilationError(f"{role} must be of an integer type, but is {describe(x)}")
    return value


def convert(value: Any, dtype: DType) -> tensor:
    """Like `cast`, but a Python number goes straight to `dtype`, with no rounding on the way."""
    type_of(value)
    return cast(value, dtype) if isinstance(value, tensor) else filled(value, dtype)


@method
def cast(
    input: Any, dtype: DType, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> MaybeScalar:
    """Converts to `dtype`, or with `bitcast` reads the same bits as `dtype`.

    Floats narrow to the nearest even value, or toward zero with `fp_downcast_rounding="rtz"`.
    Casts to fp8 and from float to integer saturate. Any non-zero value is true.
    """
    x, dtype = to_tensor(input), constant_dtype(dtype)
    rounding = constant_choice(fp_downcast_rounding, "fp_downcast_rounding", (None, "rtne", "rtz"))
    if x.dtype == dtype:
        return x
    if x.dtype.is_ptr() or dtype.is_ptr():
        return _cast_pointer(x, dtype)
    if constant_flag(bitcast, "bitcast"):
        return _bitcast(x, dtype)
    if x.dtype.is_floating() and dtype.is_floating():
        return _cast_float(x, dtype, rounding == "rtz")
    if x.dtype.is_fp8() or dtype.is_fp8():
        return cast(cast(x, float32), dtype)
    if x.dtype.is_int() and dtype.is_int() and x.known is not None:
        return filled(x.known, dtype)
    if dtype.is_bool():
        return x != filled(0, x.dtype)
    if x.dtype.is_floating():
        return emit(dialects.FloatToIntOp, [x], dtype, x.shape, is_signed=dtype.is_int_signed())
    signed = x.dtype.is_int_signed()
    if dtype.is_floating():
        return emit(dialects.SIToFPOp if signed else dialects.UIToFPOp, [x], dtype, x.shape)
    if dtype.int_bitwidth == x.dtype.int_bitwidth:
        return _bitcast(x, dtype)
    if dtype.int_bitwidth < x.dtype.int_bitwidth:
        return emit(dialects.TruncIOp, [x], dtype, x.shape)
    return emit(dialects.ExtSIOp if signed else dialects.ExtUIOp, [x], dtype, x.shape)


tensor.to = cast  # type: ignore[method-assign, assignment]


def _bitcast(x: tensor, dtype: DType) -> tensor:
    if x.dtype.primitive_bitwidth != dtype.primitive_bitwidth:
        raise CompilationError(f"a bitcast needs types of one width, but found {x.dtype} and {dtype}")
    # Widening for large arrays follows signed values, so it has to see where one stops being signed.
    ends_widening = dtype == uint32 and tracer().has_large_arrays
    if dtypes.ir_name(x.dtype) == dtypes.ir_name(dtype) and not ends_widening:
        return tensor(x.handle, value_type(dtype, x.shape))
    return emit(dialects.BitcastOp, [x], dtype, x.shape)


def _cast_float(x: tensor, dtype: DType, toward_zero: bool) -> tensor:
    before, after = x.dtype.primitive_bitwidth, dtype.primitive_bitwidth
    if before == after:
        return _cast_float(cast(x, float32), dtype, toward_zero)
    toward_zero = toward_zero and after < before
    if toward_zero or x.dtype.is_fp8() or dtype.is_fp8():
        rounding = "toward_zero" if toward_zero else "nearest_even"
        return emit(dialects.FloatCastOp, [x], dtype, x.shape, rounding=rounding)
    return emit(dialects.ExtFOp if after > before else dialects.TruncFOp, [x], dtype, x.shape)


def _cast_pointer(x: tensor, dtype: DType) -> tensor:
    if x.dtype.is_ptr() and dtype.is_ptr():
        same = dtypes.ir_name(x.dtype) == dtypes.ir_name(dtype)
        return _bitcast(x, dtype) if same else emit(dialects.PtrCastOp, [x], dtype, x.shape)
    if x.dtype.is_floating():
        raise CompilationError(f"cannot cast {x.dtype} to {dtype}: an address is an integer")
    if x.dtype.is_ptr() and dtype not in (int1, int64, uint64):
        raise CompilationError(f"cannot cast {x.dtype} to {dtype}: {POINTER_ADVICE}")
    if dtype.is_ptr():
        return emit(dialects.IntToPtrOp, [cast(x, int64)], dtype, x.shape)
    return cast(emit(dialects.PtrToIntOp, [x], int64, x.shape), dtype)
