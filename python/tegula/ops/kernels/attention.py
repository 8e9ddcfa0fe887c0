"""Flash attention: a running softmax over blocks of keys, and a backward pass that recomputes the weights.

Scores are kept in powers of two. Each loop is split in two, so that only the blocks on the diagonal
or at the end pay for masks. If causal, query `i` sees the keys up to `i + keys - queries`.
"""

from __future__ import annotations

import math
from typing import Any

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.language.host import next_power_of_2
from tegula.ops import arrays
from tegula.ops.arrays import Array, empty, has_values, strides, with_dense_rows
from tegula.ops.definition import Op
from tegula.runtime import jit

_LOG2_E = math.log2(math.e)
_LARGEST_HEAD = 512


@jit
def _head(ptr, steps, batch, head):
    return ptr + batch * steps[0] + head * steps[1]


@jit
def _load_rows(ptr, step, rows, length, SIZE: tl.constexpr, MASKED: tl.constexpr = True):
    ptrs = ptr + rows[:, None] * step + tl.arange(0, SIZE)[None, :]
    return tl.load(ptrs, mask=rows[:, None] < length, other=0.0) if MASKED else tl.load(ptrs)


@jit
def _store_rows(ptr, step, rows, length, values, SIZE: tl.constexpr):
    tl.store(ptr + rows[:, None] * step + tl.arange(0, SIZE)[None, :], values, mask=rows[:, None] < length)


@jit
def _own_block(heads, length, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """With a causal mask some blocks have far more work, and those go first."""
    blocks = tl.cdiv(length, BLOCK)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    return sequence // heads, sequence % heads, block * BLOCK


@jit
def _key_ranges(first, queries, keys, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Where the whole blocks of keys that every query of a block sees end, and where all that any sees do."""
    if CAUSAL:
        seen_by_all = first + keys - queries + 1
        return seen_by_all // BLOCK_N * BLOCK_N, min(seen_by_all - 1 + BLOCK_M, keys)
    return keys // BLOCK_N * BLOCK_N, keys


@jit
def _sees(rows, cols, queries, keys, CAUSAL: tl.constexpr):
    return cols <= rows + (keys - queries) if CAUSAL else cols < keys


@jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, q_steps, k_steps, v_steps, out_steps,
    heads, group, queries, keys, scale, SIZE: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    batch, head, first = _own_block(heads, queries, BLOCK_M, CAUSAL)
    rows = first + tl.arange(0, BLOCK_M)
    q = _load_rows(_head(q_ptr, q_steps, batch, head), q_steps[2], rows, queries, SIZE)
    k_ptr, v_ptr = _head(k_ptr, k_steps, batch, head // group), _head(v_ptr, v_steps, batch, head // group)

    acc = tl.zeros((BLOCK_M, SIZE), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    middle, end = _key_ranges(first, queries, keys, CAUSAL, BLOCK_M, BLOCK_N)
    for MASKED in tl.static_range(2):
        for start in range(middle if MASKED else 0, end if MASKED else middle, BLOCK_N):
            cols = start + tl.arange(0, BLOCK_N)
            k = _load_rows(k_ptr, k_steps[2], cols, keys, SIZE, MASKED)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * (scale * _LOG2_E)
            if MASKED:
                scores = tl.where(
                    _sees(rows[:, None], cols[None, :], queries, keys, CAUSAL), scores, -float("inf")
                )
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            weights = tl.exp2(scores - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            total = total * shrink + tl.sum(weights, axis=1)
            v = _load_rows(v_ptr, v_steps[2], cols, keys, SIZE, MASKED)
            acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision=PRECISION)
            peak = new_peak

    out = acc * (1.0 / total)[:, None]
    _store_rows(_head(out_ptr, out_steps, batch, head), out_steps[2], rows, queries, out, SIZE)
    tl.store(lse_ptr + (batch * heads + head) * queries + rows, peak + tl.log2(total), mask=rows < queries)


@jit
def attention_query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, dout_ptr, lse_ptr, along_ptr, dq_ptr,
    q_steps, k_steps, v_steps, out_steps, dout_steps, dq_steps,
    heads, group, queries, keys, scale, SIZE: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Also leaves each row's `sum(out * dout)` at `along_ptr`, for the keys' gradient."""
    batch, head, first = _own_block(heads, queries, BLOCK_M, CAUSAL)
    rows = first + tl.arange(0, BLOCK_M)
    q = _load_rows(_head(q_ptr, q_steps, batch, head), q_steps[2], rows, queries, SIZE)
    out = _load_rows(_head(out_ptr, out_steps, batch, head), out_steps[2], rows, queries, SIZE)
    dout = _load_rows(_head(dout_ptr, dout_steps, batch, head), dout_steps[2], rows, queries, SIZE)
    k_ptr, v_ptr = _head(k_ptr, k_steps, batch, head // group), _head(v_ptr, v_steps, batch, head // group)
    places = (batch * heads + head) * queries + rows
    lse = tl.load(lse_ptr + places, mask=rows < queries, other=0.0)
    along = tl.sum(out.to(tl.float32) * dout.to(tl.float32), axis=1)
    tl.store(along_ptr + places, along, mask=rows < queries)

    dq = tl.zeros((BLOCK_M, SIZE), tl.float32)
    middle, end = _key_ranges(first, queries, keys, CAUSAL, BLOCK_M, BLOCK_N)
    for MASKED in tl.static_range(2):
        for start in range(middle if MASKED else 0, end if MASKED else middle, BLOCK_N):
            cols = start + tl.arange(0, BLOCK_N)
            k = _load_rows(k_ptr, k_steps[2], cols, keys, SIZE, MASKED)
            v = _load_rows(v_ptr, v_steps[2], cols, keys, SIZE, MASKED)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            weights = tl.exp2(scores * (scale * _LOG2_E) - lse[:, None])
            if MASKED:
                weights = tl.where(_sees(rows[:, None], cols[None, :], queries, keys, CAUSAL), weights, 0.0)
            dscores = weights * (tl.dot(dout, tl.trans(v), input_precision=PRECISION) - along[:, None])
            dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=PRECISION)
    _store_rows(_head(dq_ptr, dq_steps, batch, head), dq_steps[2], rows, queries, dq * scale, SIZE)


@jit
def attention_key_gradient_kernel(
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, along_ptr, dk_ptr, dv_ptr,
    q_steps, k_steps, v_steps, dout_steps, dk_steps, dv_steps,
    heads, group, queries, keys, scale, SIZE: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program has BLOCK_M keys, and visits the queries of their whole group of heads, BLOCK_N at a time."""
    batch, shared_head, first = _own_block(heads // group, keys, BLOCK_M, False)
    cols = first + tl.arange(0, BLOCK_M)
    k = _load_rows(_head(k_ptr, k_steps, batch, shared_head), k_steps[2], cols, keys, SIZE)
    v = _load_rows(_head(v_ptr, v_steps, batch, shared_head), v_steps[2], cols, keys, SIZE)
    begin, middle = 0, 0
    if CAUSAL:
        begin = max(first - (keys - queries), 0)
        middle = min(begin + tl.cdiv(BLOCK_M, BLOCK_N) * BLOCK_N, queries)

    dk = tl.zeros((BLOCK_M, SIZE), tl.float32)
    dv = tl.zeros((BLOCK_M, SIZE), tl.float32)
    for head in range(shared_head * group, (shared_head + 1) * group):
        for MASKED in tl.static_range(2 if CAUSAL else 1):
            for start in range(begin if MASKED else middle, middle if MASKED else queries, BLOCK_N):
                rows = start + tl.arange(0, BLOCK_N)
                q = _load_rows(_head(q_ptr, q_steps, batch, head), q_steps[2], rows, queries, SIZE)
                dout = _load_rows(
                    _head(dout_ptr, dout_steps, batch, head), dout_steps[2], rows, queries, SIZE
                )
                places = (batch * heads + head) * queries + rows
                lse = tl.load(lse_ptr + places, mask=rows < queries, other=0.0)
                along = tl.load(along_ptr + places, mask=rows < queries, other=0.0)
                scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
                weights = tl.exp2(scores * (scale * _LOG2_E) - lse[None, :])
                if MASKED:
                    weights = tl.where(
                        _sees(rows[None, :], cols[:, None], queries, keys, CAUSAL), weights, 0.0
                    )
                dv = tl.dot(weights.to(dout.dtype), dout, dv, input_precision=PRECISION)
                dscores = weights * (tl.dot(v, tl.trans(dout), input_precision=PRECISION) - along[None, :])
                dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=PRECISION)
    _store_rows(_head(dk_ptr, dk_steps, batch, shared_head), dk_steps[2], cols, keys, dk * scale, SIZE)
    _store_rows(_head(dv_ptr, dv_steps, batch, shared_head), dv_steps[2], cols, keys, dv, SIZE)


def _tile(q: Array, length: int, is_backward: bool) -> dict[str, Any]:
    """For a program that owns a block of `length` positions."""
    padded = next_power_of_2(length)
    if not arrays.runs_on_gpu(q):
        return {"BLOCK_M": min(max(padded, 4), 64), "BLOCK_N": 64}
    if padded >= 128 and 32 < q.shape[3] <= 128 and arrays.large_gpu_of(q):
        # Two groups of warps with 64 rows each. Going forward, one's softmax runs during the other's dots.
        tile = {"BLOCK_M": 128, "BLOCK_N": 64 if is_backward else 128, "num_warps": 8, "num_stages": 2}
        return tile if is_backward else tile | {"specialize_warps": True}
    # Two stages of keys and values, beside the queries, fit in 96 KB of shared memory.
    row_bytes = next_power_of_2(q.shape[3]) * (4 if arrays.dtype_name(q) == "float32" else 2)
    most = min(max(16384 // row_bytes // (2 if is_backward else 1), 16 if row_bytes <= 1024 else 8), 64)
    return {
        "BLOCK_M": min(max(padded, 16), most),
        "BLOCK_N": most,
        "num_stages": 2 if row_bytes <= 1024 else 1,
    }


def _empty_in_order_of(x: Array) -> Array:
    """If the heads of a position lie together in `x`, they do in the result, so merging them is free."""
    if strides(x)[1] < strides(x)[2]:
        return empty(x.swapaxes(1, 2)).swapaxes(1, 2)
    return empty(x)


def _steps(*operands: Array) -> list[tuple[int, ...]]:
    return [strides(each)[:3] for each in operands]


def _problem(q: Array, k: Array, causal: bool, scale: float | None) -> tuple[Any, ...]:
    _, heads, queries, size = q.shape
    scale = size**-0.5 if scale is None else scale
    return heads, heads // k.shape[1], queries, k.shape[2], scale, size, causal, arrays.dot_precision(q)


def _grid(x: Array, tile: dict[str, Any]) -> tuple[int]:
    return (x.shape[0] * x.shape[1] * tl.cdiv(x.shape[2], tile["BLOCK_M"]),)


def _check(q: Array, k: Array, v: Array, causal: bool) -> None:
    arrays.check_floats("attention", q=q, k=k, v=v)
    arrays.check_same_type("attention", q=q, k=k, v=v)
    arrays.check_rank("attention", 4, 4, q=q, k=k, v=v)
    (batches, heads, queries, size), (_, shared_heads, keys, _) = q.shape, k.shape
    arrays.check_shape("attention", (batches, shared_heads, keys, size), k=k, v=v)
    if shared_heads == 0 or heads % shared_heads:
        raise ArgumentError(f"attention cannot share {shared_heads} key heads among {heads} query heads")
    if (causal and keys < queries) or (keys == 0 and queries > 0):
        raise ArgumentError(f"attention with {queries} queries and {keys} keys leaves a query with no key")
    if size > _LARGEST_HEAD:
        raise ArgumentError(f"attention takes up to {_LARGEST_HEAD} features a head, but there are {size}")


def forward(q: Array, k: Array, v: Array, causal: bool, scale: float | None) -> tuple[Array, Array]:
    _check(q, k, v, causal)
    out, lse = _empty_in_order_of(q), empty(q, q.shape[:3], "float32")
    if has_values(out):
        q, k, v = map(with_dense_rows, (q, k, v))
        tile = _tile(q, q.shape[2], is_backward=False)
        attention_kernel[_grid(q, tile)](
            q, k, v, out, lse, *_steps(q, k, v, out), *_problem(q, k, causal, scale), **tile
        )
    return out, lse


def backward(
    grad_out: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, causal: bool, scale: float | None
) -> tuple[Array, Array, Array]:
    dq, dk, dv = map(_empty_in_order_of, (q, k, v))
    if has_values(dq):
        q, k, v, out, dout = map(with_dense_rows, (q, k, v, out, grad_out))
        lse, along, problem = arrays.contiguous(lse), empty(lse), _problem(q, k, causal, scale)
        tile = _tile(q, q.shape[2], is_backward=True)
        attention_query_gradient_kernel[_grid(q, tile)](
            q, k, v, out, dout, lse, along, dq, *_steps(q, k, v, out, dout, dq), *problem, **tile
        )
        tile = _tile(k, k.shape[2], is_backward=True)
        attention_key_gradient_kernel[_grid(k, tile)](
            q, k, v, dout, lse, along, dk, dv, *_steps(q, k, v, dout, dk, dv), *problem, **tile
        )
    elif arrays.is_real(dq):
        dk[...] = dv[...] = 0
    return dq, dk, dv


ATTENTION = Op("attention", forward, backward, differentiable=("q", "k", "v"), extras=("lse",), has_dots=True)
