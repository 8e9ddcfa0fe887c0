"""Layer normalisation over the rows of a matrix, one row to a program."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def layer_norm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, n_cols, eps,
    stride_xr, stride_xc, stride_w, stride_b, stride_or, stride_oc,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    x = tl.load(x_ptr + row * stride_xr + cols * stride_xc, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, axis=0) / n_cols, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / n_cols + eps)
    weight = tl.load(weight_ptr + cols * stride_w, mask=inside)
    bias = tl.load(bias_ptr + cols * stride_b, mask=inside)
    tl.store(out_ptr + row * stride_or + cols * stride_oc, centred * scale * weight + bias, mask=inside)


def layer_norm(x, weight, bias, out, eps=1e-5, **options):
    rows, cols = x.shape
    strides = (stride // array.itemsize for array in (x, weight, bias, out) for stride in array.strides)
    block = tegula.next_power_of_2(cols)
    return layer_norm_kernel[(rows,)](
        x, weight, bias, out, cols, eps, *strides, BLOCK=block, num_warps=8, **options
    )


def reference(x, weight, bias, eps=1e-5):
    x, weight, bias = (array.astype(np.float64) for array in (x, weight, bias))
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias
