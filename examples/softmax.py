"""Softmax over the rows of a matrix, one row to a program."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def softmax_kernel(x_ptr, out_ptr, n_cols, stride_xr, stride_xc, stride_or, stride_oc, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    x = tl.load(x_ptr + row * stride_xr + cols * stride_xc, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + row * stride_or + cols * stride_oc, weights / tl.sum(weights, axis=0), mask=inside)


def softmax(x, out, **options):
    rows, cols = x.shape
    strides = (stride // array.itemsize for array in (x, out) for stride in array.strides)
    return softmax_kernel[(rows,)](
        x, out, cols, *strides, BLOCK=tegula.next_power_of_2(cols), num_warps=8, **options
    )


def reference(x):
    x = x.astype(np.float64)
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
