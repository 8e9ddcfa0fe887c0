"""Softmax."""

from __future__ import annotations

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.ops.arrays import Array, as_rows, check_floats, contiguous, empty, has_values
from tegula.ops.definition import Op
from tegula.ops.kernels.rows import load_row, peak_and_total, row_tile
from tegula.runtime import jit


@jit
def softmax_kernel(x_ptr, out_ptr, width, stride, ONE_BLOCK: tl.constexpr, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * stride
    out_ptr += tl.program_id(0) * width
    if ONE_BLOCK:
        cols = tl.arange(0, BLOCK)
        x = load_row(x_ptr, cols, width, -float("inf"))
        weights = tl.exp(x - tl.max(x))
        tl.store(out_ptr + cols, weights * (1.0 / tl.sum(weights)), mask=cols < width)
    else:
        peak, total = peak_and_total(x_ptr, width, BLOCK)
        for start in range(0, width, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            weights = tl.exp(load_row(x_ptr, cols, width) - peak)
            tl.store(out_ptr + cols, weights * (1.0 / total), mask=cols < width)


@jit
def softmax_backward_kernel(dy_ptr, y_ptr, dx_ptr, width, dy_stride, y_stride, BLOCK: tl.constexpr):
    dy_ptr += tl.program_id(0) * dy_stride
    y_ptr += tl.program_id(0) * y_stride
    dx_ptr += tl.program_id(0) * width
    along = 0.0
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        along += tl.sum(load_row(y_ptr, cols, width) * load_row(dy_ptr, cols, width))
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        dx = load_row(y_ptr, cols, width) * (load_row(dy_ptr, cols, width) - along)
        tl.store(dx_ptr + cols, dx, mask=cols < width)


def forward(x: Array, axis: int) -> tuple[Array]:
    check_floats("softmax", x=x)
    if not -x.ndim <= axis < x.ndim:
        raise ArgumentError(f"softmax has no axis {axis} in the shape {tuple(x.shape)}")
    x = x.swapaxes(axis, -1)
    out = empty(x)
    if has_values(out):
        x, stride = as_rows(x)
        height, width = x.shape
        tile = row_tile(x, width, cpu_limit=65536, gpu_limit=16384)
        softmax_kernel[(height,)](x, out, width, stride, width <= tile["BLOCK"], **tile)
    return (_swapped_back(out, axis),)


def backward(grad_out: Array, out: Array, axis: int) -> tuple[Array]:
    out = out.swapaxes(axis, -1)
    dx = empty(out)
    if has_values(dx):
        (dy, dy_stride), (y, y_stride) = as_rows(grad_out.swapaxes(axis, -1)), as_rows(out)
        height, width = y.shape
        softmax_backward_kernel[(height,)](dy, y, dx, width, dy_stride, y_stride, **row_tile(y, width))
    return (_swapped_back(dx, axis),)


def _swapped_back(array: Array, axis: int) -> Array:
    return array if axis in (-1, array.ndim - 1) else contiguous(array.swapaxes(axis, -1))


SOFTMAX = Op("softmax", forward, backward, differentiable=("x",))
