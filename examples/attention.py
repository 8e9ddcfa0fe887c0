"""Causal flash attention: a running softmax over blocks of keys, so that no score matrix is stored."""

import math

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def attend(
    acc, total, peak, q, k_ptrs, v_ptrs, stride_kt, stride_vt, rows, start, end, length, scale,
    BLOCK_N: tl.constexpr, ON_DIAGONAL: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        if ON_DIAGONAL:
            k = tl.load(k_ptrs + first * stride_kt, mask=keys[None, :] < length, other=0.0)
            v = tl.load(v_ptrs + first * stride_vt, mask=keys[:, None] < length, other=0.0)
            scores = tl.where(rows[:, None] >= keys[None, :], tl.dot(q, k) * scale, -float("inf"))
        else:
            k = tl.load(k_ptrs + first * stride_kt)
            v = tl.load(v_ptrs + first * stride_vt)
            scores = tl.dot(q, k) * scale
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])
        peak = new_peak
    return acc, total, peak


@tegula.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, length, scale,
    stride_qh, stride_qt, stride_qd, stride_kh, stride_kt, stride_kd,
    stride_vh, stride_vt, stride_vd, stride_oh, stride_ot, stride_od,
    HEAD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK_M % BLOCK_N == 0, "blocks of keys must end where the diagonal begins")
    first_row, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = first_row + tl.arange(0, BLOCK_M)
    keys = tl.arange(0, BLOCK_N)
    dims = tl.arange(0, HEAD)
    q_ptrs = q_ptr + head * stride_qh + rows[:, None] * stride_qt + dims[None, :] * stride_qd
    k_ptrs = k_ptr + head * stride_kh + keys[None, :] * stride_kt + dims[:, None] * stride_kd
    v_ptrs = v_ptr + head * stride_vh + keys[:, None] * stride_vt + dims[None, :] * stride_vd
    q = tl.load(q_ptrs, mask=rows[:, None] < length, other=0.0)

    acc = tl.zeros((BLOCK_M, HEAD), dtype=tl.float32)
    total = tl.zeros((BLOCK_M,), dtype=tl.float32)
    peak = tl.full((BLOCK_M,), -float("inf"), dtype=tl.float32)
    # Every row sees all keys before the block's first row, so only the diagonal needs masks.
    acc, total, peak = attend(
        acc, total, peak, q, k_ptrs, v_ptrs, stride_kt, stride_vt,
        rows, 0, first_row, length, scale, BLOCK_N, False,
    )  # fmt: skip
    acc, total, peak = attend(
        acc, total, peak, q, k_ptrs, v_ptrs, stride_kt, stride_vt,
        rows, first_row, first_row + BLOCK_M, length, scale, BLOCK_N, True,
    )  # fmt: skip

    out_ptrs = out_ptr + head * stride_oh + rows[:, None] * stride_ot + dims[None, :] * stride_od
    tl.store(out_ptrs, acc / total[:, None], mask=rows[:, None] < length)


def attention(q, k, v, out, block=(64, 64), **options):
    """All four arrays have the axes (head, position, feature)."""
    heads, length, size = q.shape
    strides = (stride // array.itemsize for array in (q, k, v, out) for stride in array.strides)
    scale = math.log2(math.e) / math.sqrt(size)
    grid = (tegula.cdiv(length, block[0]), heads)
    return attention_kernel[grid](q, k, v, out, length, scale, *strides, size, *block, **options)


def reference(q, k, v):
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v
