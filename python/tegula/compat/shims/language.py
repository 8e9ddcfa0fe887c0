"""What libraries take from `triton.language.core` and `triton.language.standard`, besides `tl` itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tegula import language as tl
from tegula.errors import CompilationError
from tegula.language import extensions, tracing
from tegula.language.constants import base_type, base_value, unwrap
from tegula.language.creation import positions
from tegula.language.extensions import builtin
from tegula.language.externs import extern_elementwise
from tegula.language.groups import slice_type, tensor_descriptor_type
from tegula.language.reductions import combiner
from tegula.language.shapes import item
from tegula.language.tiles import constant_axis
from tegula.language.tracing import also_on_host

__all__ = [
    "CONSTEXPR_0",
    "TRITON_BUILTIN",
    "_argmax_combine_tie_break_fast",
    "_argmax_combine_tie_break_left",
    "_argmin_combine_tie_break_fast",
    "_argmin_combine_tie_break_left",
    "_elementwise_max",
    "_elementwise_min",
    "_get_int_dtype",
    "_is_power_of_two",
    "_log2",
    "_or_combine",
    "_prod_combine",
    "_reduce_with_indices",
    "_sum_combine",
    "_unwrap_if_constexpr",
    "_unwrap_iterable",
    "_unwrap_shape",
    "_xor_combine",
    "base_type",
    "base_value",
    "binary_op_type_legalization",
    "builtin",
    "builtin_max",
    "builtin_min",
    "extern",
    "extern_elementwise",
    "get_int_dtype",
    "is_builtin",
    "is_negative_zero",
    "item",
    "slice_type",
    "sort_impl",
    "tensor_descriptor_base",
    "tensor_descriptor_base_type",
]

CONSTEXPR_0 = tl.constexpr(0)
TRITON_BUILTIN = "__triton_builtin__"
extern = builtin
tensor_descriptor_base, tensor_descriptor_base_type = tl.tensor_descriptor, tensor_descriptor_type


def is_builtin(fn: Any) -> bool:
    return tracing.is_builtin(fn) or extensions.is_extension(fn)


@also_on_host
def get_int_dtype(bitwidth: int, signed: bool) -> Any:
    bitwidth, signed = unwrap((bitwidth, signed))
    if bitwidth not in (1, 8, 16, 32, 64):
        raise CompilationError(f"there is no integer type of {bitwidth} bits")
    return getattr(tl, f"int{bitwidth}" if signed or bitwidth == 1 else f"uint{bitwidth}")


_get_int_dtype = get_int_dtype


@also_on_host
def _unwrap_if_constexpr(o: Any) -> Any:
    return list(unwrap(o)) if isinstance(o, list) else unwrap(o)


@also_on_host
def _unwrap_shape(shape: Any) -> list[Any]:
    return list(unwrap(shape))


@also_on_host
def _unwrap_iterable(x: Any) -> Any:
    """The items of `*args` that were given one by one, or as one sequence."""
    x = unwrap(x)
    return x[0] if len(x) == 1 and isinstance(x[0], tuple) else x


@also_on_host
def _log2(i: int) -> int:
    return max(int(i).bit_length() - 1, 0)


@also_on_host
def _is_power_of_two(i: int) -> bool:
    return int(i).bit_count() == 1 and int(i) > 0


@also_on_host
def is_negative_zero(x: float) -> bool:
    return float(x) == 0 and math.copysign(1, x) < 0


def binary_op_type_legalization(lhs: Any, rhs: Any, semantic: Any) -> Any:
    return semantic.binary_op_type_checking_impl(lhs, rhs)


def _as_kernels_have_it(function: Callable[..., Any]) -> Callable[..., Any]:
    return tracing.builtin(lambda *args, **options: tracing.tracer().call(function, args, options))


builtin_max, builtin_min = _as_kernels_have_it(max), _as_kernels_have_it(min)
_elementwise_max, _elementwise_min = tl.maximum, tl.minimum
_sum_combine, _prod_combine, _xor_combine, _or_combine = map(combiner, "+*^|")


def _indexed_combiner(is_better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def combine(value1: Any, index1: Any, value2: Any, index2: Any) -> Any:
        keeps_first = is_better(value1, value2) | ((value1 == value2) & (index1 < index2))
        return tl.where(keeps_first, value1, value2), tl.where(keeps_first, index1, index2)

    return tracing.builtin(combine)


_argmax_combine_tie_break_left = _argmax_combine_tie_break_fast = _indexed_combiner(tl.tensor.__gt__)
_argmin_combine_tie_break_left = _argmin_combine_tie_break_fast = _indexed_combiner(tl.tensor.__lt__)


@tracing.builtin
def _reduce_with_indices(input: Any, axis: int, combine_fn: Any, keep_dims: bool = False) -> Any:
    x = tl.to_tensor(input)
    return tl.reduce((x, positions(x.shape, constant_axis(axis, len(x.shape)))), axis, combine_fn, keep_dims)


@tracing.builtin
def sort_impl(
    x: Any, k: int | None = None, dim: int | None = None, descending: Any = CONSTEXPR_0
) -> tl.tensor:
    return tl.sort(x, dim, descending) if k is None else tl.topk(x, k, dim, descending)


def spell_dtypes_as_triton() -> None:
    """Code generators write a dtype's `repr` into files that import only `triton`."""
    ours = tl.dtype.__repr__
    tl.dtype.__repr__ = lambda self: ours(self).replace("tegula.", "triton.", 1)  # type: ignore[method-assign]
