"""Matrix multiplication, one block of the result to a program."""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K,
    stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take blocks from a few rows of blocks, so that they share operands in cache.
    pid = tl.program_id(0)
    per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_m = pid // per_group * GROUP_M
    group_rows = min(tl.cdiv(M, BLOCK_M) - first_m, GROUP_M)
    rows = (first_m + pid % per_group % group_rows) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = (pid % per_group // group_rows) * BLOCK_N + tl.arange(0, BLOCK_N)

    # Rows and columns past the edge wrap around: what they compute is never stored.
    ks = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + (rows % M)[:, None] * stride_am + ks[None, :] * stride_ak
    b_ptrs = b_ptr + ks[:, None] * stride_bk + (cols % N)[None, :] * stride_bn
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, mask=ks[None, :] < K - k, other=0.0)
        b = tl.load(b_ptrs, mask=ks[:, None] < K - k, other=0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk

    c_ptrs = c_ptr + rows[:, None] * stride_cm + cols[None, :] * stride_cn
    tl.store(c_ptrs, acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


def matmul(a, b, out, block=(128, 128, 32), **options):
    (m, k), n = a.shape, b.shape[1]
    strides = (stride // array.itemsize for array in (a, b, out) for stride in array.strides)
    grid = (tegula.cdiv(m, block[0]) * tegula.cdiv(n, block[1]),)
    return matmul_kernel[grid](a, b, out, m, n, k, *strides, *block, GROUP_M=8, **options)


def reference(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)
