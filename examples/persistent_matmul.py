"""Matrix multiplication by a few programs that each take many blocks, with specialised warps.

A producer loads the next block's operands while the consumers finish this one. Launch one program for each
multiprocessor, or for each pair of them with `num_ctas=2`.
"""

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def corner_of(block, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr = 8):
    """Blocks that run together come from a few rows of blocks, so that they share operands in cache."""
    per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first, place = block // per_group * GROUP_M, block % per_group
    height = min(tl.cdiv(M, BLOCK_M) - first, GROUP_M)
    return (first + place % height) * BLOCK_M, place // height * BLOCK_N


@tegula.jit
def persistent_kernel(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """`b` holds the transpose of the right operand."""
    blocks = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), warp_specialize=SPECIALIZE):
        row, column = corner_of(block, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
        for k in range(0, K, BLOCK_K):
            acc = tl.dot(a.load([row, k]), b.load([column, k]).T, acc)
        c.store([row, column], acc.to(c.dtype))


@tegula.jit
def grouped_kernel(
    a_ptr, b_ptr, c_ptr, ends_ptr, groups, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """Each group is some rows of `a`, up to its entry in `ends`, and has a transposed `b` of its own."""
    block, start = tl.program_id(0), 0
    for group in range(groups):
        M = tl.load(ends_ptr + group) - start
        a = tl.make_tensor_descriptor(a_ptr + start * K, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
        b = tl.make_tensor_descriptor(b_ptr + group * N * K, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
        c = tl.make_tensor_descriptor(c_ptr + start * N, [M, N], [N, 1], [BLOCK_M, BLOCK_N])
        blocks = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
        for own in tl.range(block, blocks, tl.num_programs(0), warp_specialize=SPECIALIZE):
            row, column = corner_of(own, M, N, BLOCK_M, BLOCK_N)
            acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
            for k in range(0, K, BLOCK_K):
                acc = tl.dot(a.load([row, k]), b.load([column, k]).T, acc)
            c.store([row, column], acc.to(c.dtype))
        block += tl.cdiv(max(blocks - block, 0), tl.num_programs(0)) * tl.num_programs(0) - blocks
        start += M


def matmul(a, b_transposed, out, programs, block=(128, 256, 64), specialize=True, **options):
    (m, k), n = a.shape, len(b_transposed)
    shapes = (block[0], block[2]), block[1:], block[:2]
    views = map(tegula.TensorDescriptor.from_tensor, (a, b_transposed, out), shapes)
    return persistent_kernel[(programs,)](*views, m, n, k, *block, specialize, **options)


def grouped_matmul(a, b_transposed, out, ends, programs, block=(128, 128, 64), specialize=True, **options):
    groups, n, k = b_transposed.shape
    return grouped_kernel[(programs,)](
        a, b_transposed, out, ends, groups, n, k, *block, specialize, **options
    )


def reference(a, b_transposed):
    return a.astype(np.float64) @ b_transposed.astype(np.float64).T


def grouped_reference(a, b_transposed, ends):
    return np.concatenate([*map(reference, np.split(a, ends[:-1]), b_transposed)])
