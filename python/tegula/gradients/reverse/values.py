"""IR values as values of `tl`, in which the rules are written."""

from __future__ import annotations

from tegula import ir
from tegula.elements import BY_MLIR_NAME
from tegula.language.casts import cast, filled
from tegula.language.dtypes import dtype, float32, float64, parse_type
from tegula.language.operators import where
from tegula.language.tiles import tensor, value_type


def dtype_of(element: str) -> dtype:
    return parse_type(BY_MLIR_NAME[element].signature)


def as_value(value: ir.Value) -> tensor:
    return tensor(value, value_type(dtype_of(ir.element_of(value)), ir.shape_of(value)))


def gradient_type(value: ir.Value) -> dtype:
    """Narrow floats have gradients in fp32, so that no sum of them loses digits."""
    return float64 if ir.element_of(value) == "f64" else float32


def wide(x: tensor) -> tensor:
    return cast(x, gradient_type(x.handle)) if x.dtype.is_floating() else x


def zero_gradient(value: ir.Value) -> tensor:
    return filled(0, gradient_type(value), ir.shape_of(value))


def unless_unused(gradient: tensor, share: tensor) -> tensor:
    """`share` of `gradient`. A lane that no result depends on may hold anything, and 0 * NaN is not 0."""
    return where(gradient == 0, 0.0, share)
