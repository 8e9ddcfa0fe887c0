"""Rotary position embedding. Its backward pass rotates the other way."""

from __future__ import annotations

import tegula.language as tl
from tegula.errors import ArgumentError
from tegula.ops import arrays
from tegula.ops.arrays import Array, contiguous, empty, has_values, strides
from tegula.ops.definition import Op
from tegula.runtime import jit


@jit
def rotary_kernel(
    x_ptr, cos_ptr, sin_ptr, out_ptr, heads, length, stride_b, stride_h, stride_t, table_stride, direction,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(length, BLOCK)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    batch, head = sequence // heads, sequence % heads
    positions = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside = positions < length
    x_ptrs = x_ptr + batch * stride_b + head * stride_h + positions * stride_t
    out_ptrs = out_ptr + (sequence * length + positions) * SIZE

    pairs = tl.arange(0, PAIRS)[None, :]
    angles = batch * table_stride + positions * PAIRS + pairs
    cos = tl.load(cos_ptr + angles, mask=inside, other=0.0).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=inside, other=0.0).to(tl.float32) * direction
    first = 2 * pairs if INTERLEAVED else pairs
    second = first + (1 if INTERLEAVED else PAIRS)
    a = tl.load(x_ptrs + first, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(x_ptrs + second, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptrs + first, a * cos - b * sin, mask=inside)
    tl.store(out_ptrs + second, b * cos + a * sin, mask=inside)
    if SIZE > 2 * PAIRS:
        rest = tl.arange(2 * PAIRS, SIZE)[None, :]
        tl.store(out_ptrs + rest, tl.load(x_ptrs + rest, mask=inside, other=0.0), mask=inside)


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool, direction: float) -> tuple[Array]:
    out = empty(x)
    if has_values(out):
        x, (batches, heads, length, size), pairs = arrays.with_dense_rows(x), x.shape, cos.shape[-1]
        table_stride = length * pairs if cos.ndim == 3 and cos.shape[0] > 1 else 0
        block = 16 if arrays.runs_on_gpu(x) else 32
        rotary_kernel[(batches * heads * tl.cdiv(length, block),)](
            x, contiguous(cos), contiguous(sin), out, heads, length, *strides(x)[:3], table_stride, direction,
            size, pairs, interleaved, block,
        )  # fmt: skip
    return (out,)


def forward(x: Array, cos: Array, sin: Array, interleaved: bool) -> tuple[Array]:
    arrays.check_floats("rotary_embedding", x=x, cos=cos, sin=sin)
    arrays.check_rank("rotary_embedding", 4, 4, x=x)
    arrays.check_shape("rotary_embedding", cos.shape, sin=sin)
    batches, _, length, size = x.shape
    if (
        cos.shape[:-1] not in ((length,), (batches, length), (1, length))
        or not 1 <= cos.shape[-1] <= size // 2
    ):
        raise ArgumentError(
            f"`cos` of rotary_embedding must have the shape ([{batches},] {length}, P), with P from 1 to "
            f"{size // 2}, but has {tuple(cos.shape)}"
        )
    return _rotate(x, cos, sin, interleaved, 1.0)


def backward(grad_out: Array, cos: Array, sin: Array, interleaved: bool) -> tuple[Array]:
    return _rotate(grad_out, cos, sin, interleaved, -1.0)


ROTARY_EMBEDDING = Op("rotary_embedding", forward, backward, differentiable=("x",))
