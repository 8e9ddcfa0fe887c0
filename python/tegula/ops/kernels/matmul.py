"""Matrix multiplication, with the bias and the activation applied before a block is stored."""

from __future__ import annotations

import functools
from typing import Any

import tegula.language as tl
from tegula import settings
from tegula.errors import ArgumentError
from tegula.language.host import next_power_of_2
from tegula.ops import arrays
from tegula.ops.arrays import Array, as_matrix, contiguous, empty, has_values, strides
from tegula.ops.definition import Op
from tegula.ops.kernels.activations import ACTIVATIONS, activate, activation_backward
from tegula.ops.kernels.rows import column_sum
from tegula.runtime import jit
from tegula.tuning.identity import usable_cores

_FEW_ROWS = 2
_LARGE_TILE = 128, 256, 64
_cores = functools.cache(usable_cores)


@jit
def _finish(acc, bias_ptr, out_ptr, linear_ptr, rows, cols, M, N, ACTIVATION: tl.constexpr):
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)
    inside = (rows < M) & (cols < N)
    if linear_ptr is not None:
        tl.store(linear_ptr + rows * N + cols, acc, mask=inside)
    tl.store(out_ptr + rows * N + cols, activate(acc, ACTIVATION), mask=inside)


@jit
def _corner(block, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr):
    """Neighbouring blocks go down a few rows of blocks, so that they share operands in cache."""
    per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    group, place = block // per_group, block % per_group
    height = min(tl.cdiv(M, BLOCK_M) - group * GROUP_M, GROUP_M)
    return (group * GROUP_M + place % height) * BLOCK_M, place // height * BLOCK_N


@jit
def matmul_kernel(
    a_ptr, b_ptr, bias_ptr, out_ptr, linear_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    row, col = _corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M)
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows[:, None] * stride_am + ks[None, :] * stride_ak
    b_ptrs = b_ptr + ks[:, None] * stride_bk + cols[None, :] * stride_bn
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, mask=(rows[:, None] < M) & (ks[None, :] < K - start), other=0.0)
        b = tl.load(b_ptrs, mask=(ks[:, None] < K - start) & (cols[None, :] < N), other=0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk

    _finish(acc, bias_ptr, out_ptr, linear_ptr, rows[:, None], cols[None, :], M, N, ACTIVATION)


@jit
def _view(ptr, size, K, stride, stride_k, ALONG_K: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    if ALONG_K:
        return tl.make_tensor_descriptor(ptr, [size, K], [stride, 1], [BLOCK, BLOCK_K])
    return tl.make_tensor_descriptor(ptr, [K, size], [stride_k, 1], [BLOCK_K, BLOCK])


@jit
def persistent_matmul_kernel(
    a_ptr, b_ptr, bias_ptr, out_ptr, linear_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    ACTIVATION: tl.constexpr, A_ALONG_K: tl.constexpr, B_ALONG_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    """One program for each multiprocessor. The next block's operands arrive during an epilogue."""
    a_view = _view(a_ptr, M, K, stride_am, stride_ak, A_ALONG_K, BLOCK_M, BLOCK_K)
    b_view = _view(b_ptr, N, K, stride_bn, stride_bk, B_ALONG_K, BLOCK_N, BLOCK_K)
    blocks = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), warp_specialize=True):
        row, col = _corner(block, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            a = a_view.load([row, k]) if A_ALONG_K else a_view.load([k, row]).T
            b = b_view.load([col, k]).T if B_ALONG_K else b_view.load([k, col])
            acc = tl.dot(a, b, acc)
        rows, cols = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N)
        _finish(acc, bias_ptr, out_ptr, linear_ptr, rows[:, None], cols[None, :], M, N, ACTIVATION)


@jit
def vector_matrix_kernel(
    a_ptr, b_ptr, bias_ptr, out_ptr, linear_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    ACTIVATION: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For a few rows, as in decoding. Each element of `b` is used once, so staging it for a dot is waste."""
    row = tl.program_id(0) % M
    cols = tl.program_id(0) // M * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + row * stride_am + ks * stride_ak, mask=ks < K, other=0.0).to(tl.float32)
        if TRANSPOSED:
            k, n = ks[None, :], cols[:, None]
        else:
            k, n = ks[:, None], cols[None, :]
        b = tl.load(b_ptr + k * stride_bk + n * stride_bn, mask=(k < K) & (n < N), other=0.0).to(tl.float32)
        acc += tl.sum(a[None, :] * b, axis=1) if TRANSPOSED else tl.sum(a[:, None] * b, axis=0)
    _finish(acc, bias_ptr, out_ptr, linear_ptr, row, cols, M, N, ACTIVATION)


def _cover(size: int, lowest: int, highest: int) -> int:
    return min(max(next_power_of_2(size), lowest), highest)


def _tile(a: Array, m: int, n: int, k: int) -> dict[str, Any]:
    if not arrays.runs_on_gpu(a):
        return _cpu_tile(m, n, k, settings.num_threads or _cores())
    # Three stages take at most 96 KB of shared memory, which every GPU since sm_80 has.
    side, depth = (64, 32) if arrays.dtype_name(a) == "float32" else (128, 64)
    rows, cols = _cover(m, 16, side), _cover(n, 32, side)
    blocks = {"BLOCK_M": rows, "BLOCK_N": cols, "BLOCK_K": _cover(k, 16, depth)}
    return blocks | {"GROUP_M": 8, "num_warps": 8 if rows * cols > 8192 else 4}


@functools.lru_cache(maxsize=1024)
def _cpu_tile(m: int, n: int, k: int, threads: int) -> dict[str, Any]:
    """About 256x192x128, the best on GPT-2's shapes on Zen 5, but with little padding and no idle core."""
    cols = 64 if n <= 64 else min((192, 256, 128), key=lambda block: max(-n % block, n // 16))
    parts = max(tl.cdiv(m, 256), min(tl.cdiv(2 * threads, tl.cdiv(n, cols)), m // 64))
    rows = _cover(m, 4, 32) if m <= 32 else tl.cdiv(m, 32 * parts) * 32
    return {"BLOCK_M": rows, "BLOCK_N": cols, "BLOCK_K": _cover(k, 32, 128), "GROUP_M": 8}


def _vector_tile(b: Array, transposed: bool) -> tuple[int, int]:
    if arrays.runs_on_gpu(b):
        return (8, 512) if transposed else (32, 128)
    return (16, 256) if transposed else (128, 32)


def _persistent_programs(a: Array, b: Array) -> int:
    """None unless large tiles would fill the GPU."""
    if not (gpu := arrays.large_gpu_of(a)) or not (arrays.suits_tma(a) and arrays.suits_tma(b)):
        return 0
    (m, k), n, (rows, cols, _) = a.shape, b.shape[1], _LARGE_TILE
    is_large = (
        m >= rows and n >= cols and k > 0 and tl.cdiv(m, rows) * tl.cdiv(n, cols) >= gpu.MULTIPROCESSOR_COUNT
    )
    return gpu.MULTIPROCESSOR_COUNT if is_large else 0


def _multiply(
    a: Array, b: Array, out: Array, bias: Array = None, activation: str = "none", linear: Array = None
) -> Array:
    if not has_values(out):
        return out
    a = as_matrix(a)
    (m, k), n = a.shape, b.shape[1]
    problem = a, b, contiguous(bias), out, linear, m, n, k, *strides(a), *strides(b), activation
    if m <= _FEW_ROWS:
        transposed = strides(b)[0] < strides(b)[1]
        block_n, block_k = _vector_tile(b, transposed)
        vector_matrix_kernel[(m * tl.cdiv(n, block_n),)](*problem, transposed, block_n, block_k)
    elif programs := _persistent_programs(a, b):
        along_k = strides(a)[1] == 1, strides(b)[0] == 1
        # Narrow stores may pass through shared memory all at once, which takes the room of a stage.
        options = {"num_warps": 8, "num_stages": 3 if n % 16 else 4}
        persistent_matmul_kernel[(programs,)](*problem, *along_k, *_LARGE_TILE, 8, **options)
    else:
        tile = _tile(a, m, n, k)
        programs = tl.cdiv(m, tile["BLOCK_M"]) * tl.cdiv(n, tile["BLOCK_N"])
        matmul_kernel[(programs,)](*problem, arrays.dot_precision(a), **tile)
    return out


def forward(a: Array, b: Array, bias: Array | None, activation: str, training: bool) -> tuple[Array, Array]:
    arrays.check_floats("matmul", a=a, b=b, bias=bias)
    arrays.check_same_type("matmul", a=a, b=b)
    arrays.check_rank("matmul", 1, a=a)
    arrays.check_rank("matmul", 2, 2, b=b)
    arrays.check_shape("matmul", (a.shape[-1], b.shape[1]), b=b)
    arrays.check_shape("matmul", b.shape[1:], bias=bias)
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"`activation` of matmul must be one of {ACTIVATIONS}, but is {activation!r}")
    out = empty(a, (*a.shape[:-1], b.shape[1]))
    linear = empty(out) if training and activation != "none" else None
    return _multiply(a, b, out, bias, activation, linear), linear


def backward(
    grad_out: Array, a: Array, b: Array, bias: Array | None, linear: Array, activation: str, training: bool,
    wants_a: bool, wants_b: bool, wants_bias: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    if activation != "none":
        if not training:  # A graph that was captured for inference kept nothing.
            linear = _multiply(a, b, empty(grad_out), bias)
        grad_out, _ = activation_backward(activation, grad_out, linear)
    dy = arrays.with_dense_rows(as_matrix(grad_out)) if arrays.is_real(grad_out) else as_matrix(grad_out)
    return (
        _multiply(dy, b.T, empty(a)) if wants_a else None,
        _gradient_of_b(as_matrix(a), b, dy) if wants_b else None,
        column_sum(dy, bias) if wants_bias else None,
    )


def _gradient_of_b(a: Array, b: Array, dy: Array) -> Array:
    """In the layout of `b`, so that a transposed weight, such as a linear layer's, needs no copy of it."""
    if strides(b)[0] < strides(b)[1]:
        return _multiply(dy.T, a, empty(b.T)).T
    return _multiply(a.T, dy, empty(b))


MATMUL = Op("matmul", forward, backward, differentiable=("a", "b", "bias"), extras=("linear",), has_dots=True)
