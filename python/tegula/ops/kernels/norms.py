"""Layer norm, and RMS norm with a residual."""

from __future__ import annotations

import tegula.language as tl
from tegula.ops import arrays
from tegula.ops.arrays import Array, as_rows, contiguous, empty, has_values, runs_on_gpu, zeros
from tegula.ops.definition import Op
from tegula.ops.kernels.rows import column_sum, load_row, row_tile
from tegula.runtime import jit

_CPU_PROGRAMS, _GPU_PROGRAMS = 64, 512
"""Of a backward pass. Each sums the weight's gradient over its own rows, so no atomics are needed."""


@jit
def layer_norm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, mean_ptr, rstd_ptr, stride, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    x_ptr += row * stride
    total = 0.0
    for start in range(0, WIDTH, BLOCK):
        total += tl.sum(load_row(x_ptr, start + tl.arange(0, BLOCK), WIDTH))
    mean = total / WIDTH
    squares = 0.0
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        centred = tl.where(cols < WIDTH, load_row(x_ptr, cols, WIDTH) - mean, 0.0)
        squares += tl.sum(centred * centred)
    rstd = tl.rsqrt(squares / WIDTH + eps)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        y = (load_row(x_ptr, cols, WIDTH) - mean) * rstd
        if weight_ptr is not None:
            y *= load_row(weight_ptr, cols, WIDTH)
        if bias_ptr is not None:
            y += load_row(bias_ptr, cols, WIDTH)
        tl.store(out_ptr + row * WIDTH + cols, y, mask=cols < WIDTH)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)


@jit
def rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, summed_ptr, rstd_ptr, x_stride, residual_stride, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    x_ptr += row * x_stride
    squares = 0.0
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = load_row(x_ptr, cols, WIDTH)
        if residual_ptr is not None:
            x += load_row(residual_ptr + row * residual_stride, cols, WIDTH)
            tl.store(summed_ptr + row * WIDTH + cols, x, mask=cols < WIDTH)
        squares += tl.sum(x * x)
    rstd = tl.rsqrt(squares / WIDTH + eps)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        if residual_ptr is not None:
            y = load_row(summed_ptr + row * WIDTH, cols, WIDTH) * rstd
        else:
            y = load_row(x_ptr, cols, WIDTH) * rstd
        if weight_ptr is not None:
            y *= load_row(weight_ptr, cols, WIDTH)
        tl.store(out_ptr + row * WIDTH + cols, y, mask=cols < WIDTH)
    tl.store(rstd_ptr + row, rstd)


@jit
def _accumulate(ptr, cols, width, values):
    tl.store(ptr + cols, load_row(ptr, cols, width) + values, mask=cols < width)


@jit
def norm_backward_kernel(
    dy_ptr, x_ptr, weight_ptr, mean_ptr, rstd_ptr, bypass_ptr, dx_ptr, dweight_ptr, dbias_ptr,
    height, rows_each, dy_stride, x_stride, bypass_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Without `mean_ptr` it serves RMS norm. `bypass_ptr` is a gradient that is added to that of `x`."""
    pid = tl.program_id(0)
    for row in range(pid * rows_each, min((pid + 1) * rows_each, height)):
        rstd = tl.load(rstd_ptr + row)
        mean = 0.0
        if mean_ptr is not None:
            mean = tl.load(mean_ptr + row)
        along, total = 0.0, 0.0
        for start in range(0, WIDTH, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            normal = (load_row(x_ptr + row * x_stride, cols, WIDTH) - mean) * rstd
            dy = load_row(dy_ptr + row * dy_stride, cols, WIDTH)
            if dweight_ptr is not None:
                _accumulate(dweight_ptr + pid * WIDTH, cols, WIDTH, dy * normal)
            if dbias_ptr is not None:
                _accumulate(dbias_ptr + pid * WIDTH, cols, WIDTH, dy)
            if weight_ptr is not None:
                dy *= load_row(weight_ptr, cols, WIDTH)
            along += tl.sum(dy * normal)
            if mean_ptr is not None:
                total += tl.sum(dy)
        for start in range(0, WIDTH, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            normal = (load_row(x_ptr + row * x_stride, cols, WIDTH) - mean) * rstd
            dy = load_row(dy_ptr + row * dy_stride, cols, WIDTH)
            if weight_ptr is not None:
                dy *= load_row(weight_ptr, cols, WIDTH)
            dx = (dy - normal * (along / WIDTH) - total / WIDTH) * rstd
            if bypass_ptr is not None:
                dx += load_row(bypass_ptr + row * bypass_stride, cols, WIDTH)
            tl.store(dx_ptr + row * WIDTH + cols, dx, mask=cols < WIDTH)


def _check(op: str, x: Array, **vectors: Array) -> None:
    arrays.check_floats(op, x=x, **vectors)
    arrays.check_rank(op, 1, x=x)
    arrays.check_shape(op, x.shape[-1:], **vectors)


def layer_norm_forward(x: Array, weight: Array | None, bias: Array | None, eps: float) -> tuple[Array, ...]:
    _check("layer_norm", x, weight=weight, bias=bias)
    out, mean, rstd = empty(x), empty(x, x.shape[:-1], "float32"), empty(x, x.shape[:-1], "float32")
    if has_values(out):
        x, stride = as_rows(x)
        height, width = x.shape
        layer_norm_kernel[(height,)](
            x, contiguous(weight), contiguous(bias), out, mean, rstd, stride, eps, width, **row_tile(x, width)
        )
    return out, mean, rstd


def rms_norm_forward(x: Array, weight: Array | None, residual: Array | None, eps: float) -> tuple[Array, ...]:
    _check("rms_norm", x, weight=weight)
    arrays.check_shape("rms_norm", x.shape, residual=residual)
    arrays.check_same_type("rms_norm", x=x, residual=residual)
    out, rstd = empty(x), empty(x, x.shape[:-1], "float32")
    summed = None if residual is None else empty(residual)
    if has_values(out):
        (x, x_stride), (residual, residual_stride) = as_rows(x), as_rows(residual)
        height, width = x.shape
        rms_norm_kernel[(height,)](
            x, residual, contiguous(weight), out, summed, rstd, x_stride, residual_stride, eps,
            width, **row_tile(x, width),
        )  # fmt: skip
    return out, summed, rstd


def _backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    rstd: Array,
    bypass: Array,
    wants_weight: bool,
) -> tuple[Array, Array, Array]:
    dx, summed_into = empty(x), (weight if wants_weight else None, bias)
    if not has_values(dx):
        dweight, dbias = (None if like is None else zeros(like) for like in summed_into)
        return dx, dweight, dbias
    (dy, dy_stride), (x, x_stride), (bypass, bypass_stride) = as_rows(dy), as_rows(x), as_rows(bypass)
    height, width = x.shape
    rows_each = tl.cdiv(height, _GPU_PROGRAMS if runs_on_gpu(x) else _CPU_PROGRAMS)
    programs = tl.cdiv(height, rows_each)
    partials = [None if like is None else zeros(x, (programs, width), "float32") for like in summed_into]
    norm_backward_kernel[(programs,)](
        dy, x, contiguous(weight), contiguous(mean), contiguous(rstd), bypass, dx, *partials,
        height, rows_each, dy_stride, x_stride, bypass_stride, width, **row_tile(x, width, gpu_limit=4096),
    )  # fmt: skip
    dweight, dbias = (
        None if like is None else column_sum(partial, like)
        for partial, like in zip(partials, summed_into, strict=True)
    )
    return dx, dweight, dbias


def layer_norm_backward(
    grad_out: Array, x: Array, weight: Array | None, bias: Array | None, mean: Array, rstd: Array,
    wants_weight: bool, wants_bias: bool,
) -> tuple[Array, ...]:  # fmt: skip
    return _backward(grad_out, x, weight, bias if wants_bias else None, mean, rstd, None, wants_weight)


def rms_norm_backward(
    grad_out: Array, grad_summed: Array | None, normalised: Array, weight: Array | None, rstd: Array,
    has_residual: bool, wants_weight: bool,
) -> tuple[Array, ...]:  # fmt: skip
    bypass = grad_summed if has_residual else None
    dx, dweight, _ = _backward(grad_out, normalised, weight, None, None, rstd, bypass, wants_weight)
    return dx, dweight


def _what_was_normalised(call: dict[str, Array]) -> dict[str, Array]:
    has_residual = call["residual"] is not None
    return {"normalised": call["summed" if has_residual else "x"], "has_residual": has_residual}


LAYER_NORM = Op(
    "layer_norm", layer_norm_forward, layer_norm_backward, ("x", "weight", "bias"), extras=("mean", "rstd")
)
RMS_NORM = Op(
    "rms_norm",
    rms_norm_forward,
    rms_norm_backward,
    differentiable=("x", "weight"),
    results=("out", "summed"),
    extras=("rstd",),
    derive=_what_was_normalised,
    same_gradient={"residual": "x"},
)
