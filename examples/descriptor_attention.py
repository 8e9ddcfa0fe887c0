"""Causal attention and its gradients through tensor descriptors, with specialised warps.

A view has the positions of one head after another's, so their number must be a multiple of the blocks.
"""

import math

import numpy as np

import tegula
import tegula.language as tl


@tegula.jit
def forward_kernel(
    q_view, k_view, v_view, out_view, lse_ptr, length, scale,
    HEAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """A program has OWN queries, and takes STEP keys at a time. The longest rows of blocks start first."""
    first, base = length - (tl.program_id(0) + 1) * OWN, tl.program_id(1) * length
    rows, q = first + tl.arange(0, OWN), q_view.load([base + first, 0])
    acc, total = tl.zeros((OWN, HEAD), tl.float32), tl.zeros((OWN,), tl.float32)
    peak = tl.full((OWN,), -float("inf"), tl.float32)
    for MASKED in tl.static_range(2):
        for start in tl.range(first * MASKED, first + OWN * MASKED, STEP, warp_specialize=SPECIALIZE):
            scores = tl.dot(q, k_view.load([base + start, 0]).T)
            if MASKED:
                scores = tl.where(rows[:, None] >= start + tl.arange(0, STEP)[None, :], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
            weights, shrink = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            total, peak = total * shrink + tl.sum(weights, axis=1), new_peak
            acc = tl.dot(weights.to(q.dtype), v_view.load([base + start, 0]), acc * shrink[:, None])
    tl.store(lse_ptr + base + rows, peak + tl.log2(total))
    out_view.store([base + first, 0], (acc * (1 / total)[:, None]).to(q.dtype))


@tegula.jit
def backward_kernel(
    q_view, k_view, v_view, dout_view, dk_view, dv_view, dq_ptr, lse_ptr, along_ptr, length, scale,
    HEAD: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """A program has OWN keys, and takes STEP queries at a time. It adds their gradient to `dq`."""
    first, base = tl.program_id(0) * OWN, tl.program_id(1) * length
    keys, k, v = first + tl.arange(0, OWN), k_view.load([base + first, 0]), v_view.load([base + first, 0])
    dk, dv = tl.zeros((OWN, HEAD), tl.float32), tl.zeros((OWN, HEAD), tl.float32)
    factor = scale * 0.6931471805599453
    for start in tl.range(first, length, STEP, warp_specialize=SPECIALIZE):
        rows = start + tl.arange(0, STEP)
        q, dout = q_view.load([base + start, 0]), dout_view.load([base + start, 0])
        weights = tl.exp2(tl.dot(k, q.T) * scale - tl.load(lse_ptr + base + rows)[None, :])
        weights = tl.where(rows[None, :] >= keys[:, None], weights, 0.0)
        dv = tl.dot(weights.to(q.dtype), dout, dv)
        dscores = (weights * (tl.dot(v, dout.T) - tl.load(along_ptr + base + rows)[None, :])).to(q.dtype)
        dk = tl.dot(dscores, q, dk)
        dq_ptrs = dq_ptr + (base + rows[:, None]) * HEAD + tl.arange(0, HEAD)[None, :]
        tl.atomic_add(dq_ptrs, tl.dot(dscores.T, k) * factor, sem="relaxed")
    dk_view.store([base + first, 0], (dk * factor).to(k.dtype))
    dv_view.store([base + first, 0], dv.to(k.dtype))


def _view(array, rows):
    return tegula.TensorDescriptor.from_tensor(array.reshape(-1, array.shape[-1]), (rows, array.shape[-1]))


def _launch(kernel, arguments, shape, block, specialize, options):
    heads, length, size = shape
    scale = math.log2(math.e) / math.sqrt(size)
    return kernel[length // block[0], heads](*arguments, length, scale, size, *block, specialize, **options)


def attention(q, k, v, out, lse, block=(128, 128), specialize=True, **options):
    """The arrays are dense, with the axes (head, position, feature). `lse` gets each row's log-sum-exp."""
    views = map(_view, (q, k, v, out), (block[0], block[1], block[1], block[0]))
    return _launch(forward_kernel, [*views, lse], q.shape, block, specialize, options)


def backward(q, k, v, dout, lse, along, dq, dk, dv, block=(128, 64), specialize=True, **options):
    """`along` is each row's `sum(out * dout)`, and `dq` is fp32 and starts at zero."""
    own, step = block
    views = map(_view, (q, k, v, dout, dk, dv), (step, own, own, step, own, own))
    return _launch(backward_kernel, [*views, dq, lse, along], q.shape, block, specialize, options)


def reference(q, k, v, dout):
    """The result, and the gradients of `q`, `k` and `v`."""
    q, k, v, dout = (array.astype(np.float64) for array in (q, k, v, dout))
    scale = 1 / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(q.shape[1], dtype=bool), q @ k.mT * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v
    dscores = weights * (dout @ v.mT - (out * dout).sum(-1, keepdims=True)) * scale
    return out, dscores @ k, dscores.mT @ q, weights.mT @ dout
