"""Persistent matrix multiplication in mxfp8, mxfp4 or nvfp4, with a scale for each 32 or 16 values along K.

Scales come as a plain (rows, groups) matrix, or `swizzled` into the blocks of 128 rows by 4 groups that
Blackwell's tensor memory takes, which TMA can then copy whole. K is a multiple of the block's.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tegula
import tegula.language as tl

from .persistent_matmul import corner_of


@tegula.jit
def load_scales(
    scales, first, step, count, groups, ROWS: tl.constexpr, GROUPS: tl.constexpr, SWIZZLED: tl.constexpr
):
    if SWIZZLED:
        blocks = scales.load([0, first // 128, step * (GROUPS // 4), 0, 0])
        blocks = blocks.reshape(ROWS // 128, GROUPS // 4, 32, 4, 4).trans(0, 3, 2, 1, 4)
        return blocks.reshape(ROWS, GROUPS)
    else:
        rows = (first + tl.arange(0, ROWS))[:, None]
        own = step * GROUPS + tl.arange(0, GROUPS)[None, :]
        return tl.load(scales + rows * groups + own, rows < count, 0.0)


@tegula.jit
def scaled_kernel(
    a, b, c, a_scales, b_scales, M, N, K,
    A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr, SWIZZLED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """`b` holds the transpose of the right operand. `A` and `B` are their formats."""
    GROUPS: tl.constexpr = BLOCK_K // GROUP
    blocks, steps = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), K // BLOCK_K
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), warp_specialize=SPECIALIZE):
        row, column = corner_of(block, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
        for step in range(steps):
            left, right = a.load([row, step * a.block_shape[1]]), b.load([column, step * b.block_shape[1]])
            left_scales = load_scales(a_scales, row, step, M, steps * GROUPS, BLOCK_M, GROUPS, SWIZZLED)
            right_scales = load_scales(b_scales, column, step, N, steps * GROUPS, BLOCK_N, GROUPS, SWIZZLED)
            acc = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, acc)
        c.store([row, column], acc.to(c.dtype))


class Quantised(NamedTuple):
    """A matrix with K as its last axis."""

    values: np.ndarray
    """e4m3, or bytes with two e2m1 numbers each."""
    scales: np.ndarray
    """e8m0 bytes, or e4m3."""

    @property
    def format(self):
        return "e2m1" if self.values.dtype == np.uint8 else "e4m3"

    @property
    def per_byte(self):
        return 2 if self.format == "e2m1" else 1

    def exact(self):
        values, scales = self
        if self.format == "e2m1":
            codes = np.stack([values & 15, values >> 4], -1).reshape(len(values), -1)
            values = codes.view(ml_dtypes.float4_e2m1fn)
        scales = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
        return values.astype(np.float64) * scales.astype(np.float64).repeat(
            values.shape[1] // scales.shape[1], 1
        )


def quantise(x, name):
    """To "mxfp8", "mxfp4" or "nvfp4"."""
    element = ml_dtypes.float8_e4m3fn if name == "mxfp8" else ml_dtypes.float4_e2m1fn
    groups = x.reshape(len(x), -1, 16 if name == "nvfp4" else 32)
    wanted = np.abs(groups).max(-1) / float(ml_dtypes.finfo(element).max)
    if name == "nvfp4":
        scales = factors = wanted.clip(2.0**-9, 448).astype(ml_dtypes.float8_e4m3fn)
    else:
        exponents = np.ceil(np.log2(np.maximum(wanted, 2.0**-127)))
        scales, factors = (exponents + 127).astype(np.uint8), 2.0**exponents
    values = (groups / factors.astype(np.float64)[..., None]).reshape(x.shape).astype(element)
    codes = values.view(np.uint8)
    return Quantised(values if name == "mxfp8" else codes[:, ::2] | codes[:, 1::2] << 4, scales)


def swizzled(scales):
    """As (1, blocks of rows, blocks of groups, 2, 256), padded with zeros."""
    padded = np.pad(scales, [(0, -len(scales) % 128), (0, 0)])
    blocks = padded.reshape(-1, 4, 32, scales.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4)
    return np.ascontiguousarray(blocks).reshape(1, len(blocks), -1, 2, 256)


def arguments(a, b_transposed, out, block, swizzle):
    """Those of `scaled_kernel` up to `SWIZZLED`, with (array, block shape) for each descriptor."""
    k = a.values.shape[1] * a.per_byte
    group, sides = k // a.scales.shape[1], [(a, block[0]), (b_transposed, block[1])]
    values = [(x.values, (rows, block[2] // x.per_byte)) for x, rows in sides]
    scales = [
        (swizzled(x.scales), (1, rows // 128, block[2] // group // 4, 2, 256)) if swizzle else x.scales
        for x, rows in sides
    ]
    return [*values, (out, block[:2]), *scales, *out.shape, k, a.format, b_transposed.format, group, swizzle]


def matmul(a, b_transposed, out, programs, block=(128, 128, 128), swizzle=True, specialize=True, **options):
    given = arguments(a, b_transposed, out, block, swizzle)
    given = [tegula.TensorDescriptor.from_tensor(*x) if isinstance(x, tuple) else x for x in given]
    return scaled_kernel[(programs,)](*given, *block, specialize, **options)


def reference(a, b_transposed):
    return a.exact() @ b_transposed.exact().T
