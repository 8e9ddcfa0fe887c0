"""Activations and their slopes, and the ops `activation(x + bias) * up`: GELU and SwiGLU."""

from __future__ import annotations

import math
from typing import Any

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.ops import arrays
from tegula.ops.arrays import Array, contiguous, empty, has_values
from tegula.ops.definition import Op
from tegula.ops.kernels.rows import column_sum, load_row, row_tile
from tegula.runtime import jit

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu")

_SQRT_HALF = math.sqrt(0.5)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x**3), since 1 + tanh(u) = 2 * sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


@jit
def activate(x, KIND: tl.constexpr):
    if KIND == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif KIND == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * _SQRT_HALF))
    elif KIND == "gelu_tanh":
        x = x / (1.0 + tl.exp(x * (-_LINEAR - _CUBIC * (x * x))))
    elif KIND == "silu":
        x = x / (1.0 + tl.exp(-x))
    return x


@jit
def slope(x, KIND: tl.constexpr):
    if KIND == "relu":
        result = tl.where(x <= 0.0, 0.0, 1.0)
    elif KIND == "gelu":
        result = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF) + x * _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":
        gate = tl.sigmoid(x * (_LINEAR + _CUBIC * (x * x)))
        result = gate + gate * (1.0 - gate) * x * (_LINEAR + 3 * _CUBIC * (x * x))
    else:
        gate = tl.sigmoid(x)
        result = gate + gate * (1.0 - gate) * x
    return result


@jit
def _own_block(width, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@jit
def activation_kernel(
    x_ptr, bias_ptr, up_ptr, out_ptr, width, x_stride, up_stride, KIND: tl.constexpr, BLOCK: tl.constexpr
):
    row, cols = _own_block(width, BLOCK)
    x = load_row(x_ptr + row * x_stride, cols, width)
    if bias_ptr is not None:
        x += load_row(bias_ptr, cols, width)
    y = activate(x, KIND)
    if up_ptr is not None:
        y *= load_row(up_ptr + row * up_stride, cols, width)
    tl.store(out_ptr + row * width + cols, y, mask=cols < width)


@jit
def activation_backward_kernel(
    dy_ptr, x_ptr, bias_ptr, up_ptr, dx_ptr, dup_ptr, width, dy_stride, x_stride, up_stride,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, cols = _own_block(width, BLOCK)
    dy = load_row(dy_ptr + row * dy_stride, cols, width)
    x = load_row(x_ptr + row * x_stride, cols, width)
    if bias_ptr is not None:
        x += load_row(bias_ptr, cols, width)
    dx = dy * slope(x, KIND)
    if up_ptr is not None:
        dx *= load_row(up_ptr + row * up_stride, cols, width)
        tl.store(dup_ptr + row * width + cols, dy * activate(x, KIND), mask=cols < width)
    tl.store(dx_ptr + row * width + cols, dx, mask=cols < width)


def _lay_out(bias: Array, *operands: Array) -> tuple[tuple[int], int, list[Array], list[int], dict[str, Any]]:
    """Operands as rows: one long row, if no bias needs the columns and no operand has gaps."""
    matrices: list[Array] = [
        None if each is None else arrays.with_dense_rows(arrays.as_matrix(each[None])) for each in operands
    ]
    height, width = matrices[0].shape
    steps = [0 if each is None else arrays.strides(each)[0] for each in matrices]
    if bias is None and all(
        each is None or step == width for each, step in zip(matrices, steps, strict=True)
    ):
        height, width = 1, height * width
    tile = row_tile(matrices[0], width, cpu_limit=4096, gpu_limit=2048)
    return (height * tl.cdiv(width, tile["BLOCK"]),), width, matrices, steps, tile


def _forward(kind: str, x: Array, bias: Array = None, up: Array = None) -> Array:
    out = empty(x)
    if has_values(out):
        grid, width, (x, up), steps, tile = _lay_out(bias, x, up)
        activation_kernel[grid](x, contiguous(bias), up, out, width, *steps, kind, **tile)
    return out


def activation_backward(
    kind: str, dy: Array, x: Array, bias: Array = None, up: Array = None
) -> tuple[Array, Array]:
    dx, dup = empty(x), None if up is None else empty(up)
    if has_values(dx):
        grid, width, (dy, x, up), steps, tile = _lay_out(bias, dy, x, up)
        activation_backward_kernel[grid](dy, x, contiguous(bias), up, dx, dup, width, *steps, kind, **tile)
    return dx, dup


def _gelu_kind(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'`approximate` of gelu must be "none" or "tanh", but is {approximate!r}')
    return "gelu" if approximate == "none" else "gelu_tanh"


def gelu_forward(x: Array, bias: Array | None, approximate: str) -> tuple[Array]:
    arrays.check_floats("gelu", x=x, bias=bias)
    arrays.check_shape("gelu", x.shape[-1:] or (1,), bias=bias)
    return (_forward(_gelu_kind(approximate), x, bias),)


def gelu_backward(
    grad_out: Array, x: Array, bias: Array | None, approximate: str, wants_bias: bool
) -> tuple[Array, Array]:
    dx, _ = activation_backward(_gelu_kind(approximate), grad_out, x, bias)
    return dx, column_sum(dx[None], bias) if wants_bias else None


def swiglu_forward(gate: Array, up: Array) -> tuple[Array]:
    arrays.check_floats("swiglu", gate=gate, up=up)
    arrays.check_shape("swiglu", gate.shape, up=up)
    return (_forward("silu", gate, up=up),)


def swiglu_backward(grad_out: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    return activation_backward("silu", grad_out, gate, up=up)


GELU = Op("gelu", gelu_forward, gelu_backward, differentiable=("x", "bias"))
SWIGLU = Op("swiglu", swiglu_forward, swiglu_backward, differentiable=("gate", "up"))
