"""Products of matrices that have a scale for each block. The right one is stored as (N, K)."""

import numpy as np

import tegula
import tegula.language as tl

from ..scaled_matmul import quantise
from .problem import BF16, FP8, Problem, exact, normal, unwritten


@tegula.jit
def fp8_block_kernel(
    a_ptr, b_ptr, c_ptr, a_scales, b_scales, M, N, K, stride_as, stride_bs,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """An fp32 scale covers 1x128 activations, or 128x128 weights."""
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)) % M
    cols = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)) % N
    ks = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows[:, None] * K + ks[None, :]
    b_ptrs = b_ptr + cols[None, :] * K + ks[:, None]
    a_scale_ptrs, b_scale_ptrs = a_scales + rows * stride_as, b_scales + (cols // 128) * stride_bs
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(0, tl.cdiv(K, BLOCK_K)):
        a = tl.load(a_ptrs, ks[None, :] < K - step * BLOCK_K, 0.0)
        b = tl.load(b_ptrs, ks[:, None] < K - step * BLOCK_K, 0.0)
        acc += (
            tl.dot(a, b)
            * tl.load(a_scale_ptrs + step * BLOCK_K // 128)[:, None]
            * tl.load(b_scale_ptrs + step * BLOCK_K // 128)[None, :]
        )
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    c_ptrs = c_ptr + rows[:, None] * N + cols[None, :]
    tl.store(c_ptrs, acc.to(c_ptr.dtype.element_ty), (rows[:, None] < M) & (cols[None, :] < N))


@tegula.jit
def mxfp8_kernel(
    a_ptr, b_ptr, c_ptr, a_scales, b_scales, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A scale is a power of two, kept as its biased exponent, and covers 32 elements along K."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ks, groups = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // 32)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        a = tl.load(a_ptr + rows[:, None] * K + k + ks[None, :])
        b = tl.load(b_ptr + cols[None, :] * K + k + ks[:, None])
        a_scale = tl.load(a_scales + rows[:, None] * (K // 32) + k // 32 + groups[None, :])
        b_scale = tl.load(b_scales + cols[:, None] * (K // 32) + k // 32 + groups[None, :])
        acc = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e4m3", acc)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc.to(c_ptr.dtype.element_ty))


@tegula.jit
def w4_scaled_kernel(
    a_ptr, b_ptr, c_ptr, b_scales, M, N, K, stride_b, stride_bs,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """bf16 activations, and e2m1 weights with a scale for each `GROUP` along K."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    a_ptrs = a_ptr + rows[:, None] * K + tl.arange(0, BLOCK_K)[None, :]
    b_ptrs = b_ptr + cols[None, :] * stride_b + tl.arange(0, BLOCK_K // 2)[:, None]
    scale_ptrs = b_scales + cols[:, None] * stride_bs + tl.arange(0, BLOCK_K // GROUP)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for _ in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, rows[:, None] < M, 0.0)
        acc = tl.dot_scaled(a, None, "bf16", tl.load(b_ptrs), tl.load(scale_ptrs), "e2m1", acc)
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K // 2
        scale_ptrs += BLOCK_K // GROUP
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc, rows[:, None] < M)


def fp8_block(rng: np.random.Generator, large: bool, rows: int) -> Problem:
    m, n, k = (rows if rows <= 16 else 2048, 16384, 4096) if large else (80, 256, 512)
    a, b = normal(rng, FP8, m, k), normal(rng, FP8, n, k)
    a_scales, b_scales = (rng.uniform(0.5, 2, (each, k // 128)).astype(np.float32) for each in (m, n // 128))
    left, right = exact(a) * a_scales.repeat(128, 1), exact(b) * b_scales.repeat(128, 0).repeat(128, 1)
    return Problem(
        fp8_block_kernel,
        (tegula.cdiv(m, rows), n // 128),
        (a, b, unwritten(BF16, m, n), a_scales, b_scales, m, n, k, k // 128, k // 128),
        {"BLOCK_M": rows, "BLOCK_N": 128, "BLOCK_K": 128},
        {"c_ptr": left @ right.T},
        tolerance=6e-3,
        flops=2 * m * n * k,
    )


def mxfp8(rng: np.random.Generator, large: bool) -> Problem:
    m, n, k = (4096, 4096, 4096) if large else (128, 256, 512)
    a, b = normal(rng, FP8, m, k), normal(rng, FP8, n, k)
    a_scales, b_scales = (rng.integers(125, 129, (each, k // 32), np.uint8) for each in (m, n))
    left = exact(a) * 2 ** (exact(a_scales) - 127).repeat(32, 1)
    right = exact(b) * 2 ** (exact(b_scales) - 127).repeat(32, 1)
    return Problem(
        mxfp8_kernel,
        (m // 128, n // 128),
        (a, b, unwritten(BF16, m, n), a_scales, b_scales, m, n, k),
        {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 128, "num_warps": 8},
        {"c_ptr": left @ right.T},
        tolerance=5e-3,
        flops=2 * m * n * k,
    )


def w4_scaled(rng: np.random.Generator, large: bool, rows: int, name: str) -> Problem:
    """`name` is "mxfp4" or "nvfp4"."""
    m, n, k = (rows if rows <= 16 else 2048, 16384, 4096) if large else (rows + 3, 256, 512)
    a, b = normal(rng, BF16, m, k), quantise(normal(rng, np.float32, n, k), name)
    groups = b.scales.shape[1]
    return Problem(
        w4_scaled_kernel,
        (tegula.cdiv(m, rows), n // 128),
        (a, b.values, unwritten(BF16, m, n), b.scales, m, n, k, k // 2, groups),
        {
            "GROUP": k // groups,
            "BLOCK_M": rows,
            "BLOCK_N": 128,
            "BLOCK_K": 128,
            "num_warps": 4 if rows <= 16 else 8,
        },
        {"c_ptr": exact(a) @ b.exact().T},
        tolerance=5e-3,
        flops=2 * m * n * k,
    )
