"""Adds two vectors."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, stride_x, stride_y, stride_out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    x = tl.load(x_ptr + offsets * stride_x, mask=inside)
    y = tl.load(y_ptr + offsets * stride_y, mask=inside)
    tl.store(out_ptr + offsets * stride_out, x + y, mask=inside)


def add(x, y, out, block=4096, **options):
    n = x.shape[0]
    strides = (array.strides[0] // array.itemsize for array in (x, y, out))
    return add_kernel[(tegula.cdiv(n, block),)](x, y, out, n, *strides, BLOCK=block, **options)


def reference(x, y):
    return x.astype(np.float64) + y.astype(np.float64)
