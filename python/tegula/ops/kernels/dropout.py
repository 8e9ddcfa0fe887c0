"""Dropout. The backward pass draws the same mask again from the seed."""

from __future__ import annotations

import math

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.ops.arrays import Array, check_floats, contiguous, empty, has_values
from tegula.ops.definition import Op
from tegula.ops.kernels.rows import load_row
from tegula.runtime import jit

_BLOCK = 512
"""Decides which random number an element gets, so it is the same on every target."""


@jit
def dropout_kernel(x_ptr, seed_ptr, out_ptr, size, p, scale, BLOCK: tl.constexpr):
    # One round of Philox gives four numbers, so a program takes four blocks.
    draws = tl.rand4x(tl.load(seed_ptr), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    for part in tl.static_range(4):
        offsets = (tl.program_id(0) * 4 + part) * BLOCK + tl.arange(0, BLOCK)
        kept = load_row(x_ptr, offsets, size) * tl.where(draws[part] >= p, scale, 0.0)
        tl.store(out_ptr + offsets, kept, mask=offsets < size)


def forward(x: Array, seed: Array, p: float) -> tuple[Array]:
    check_floats("dropout", x=x)
    if not 0 <= p <= 1:
        raise ArgumentError(f"`p` of dropout must be from 0 to 1, but is {p}")
    out = empty(x)
    if has_values(out):
        size, scale = math.prod(x.shape), 1 / (1 - p) if p < 1 else 0.0
        dropout_kernel[(tl.cdiv(size, 4 * _BLOCK),)](contiguous(x), seed, out, size, p, scale, _BLOCK)
    return (out,)


def backward(grad_out: Array, seed: Array, p: float) -> tuple[Array]:
    return forward(grad_out, seed, p)


DROPOUT = Op("dropout", forward, backward, differentiable=("x",))
