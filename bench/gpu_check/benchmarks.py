"""What is timed. To time something more, add a `Benchmark` to the list at the end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import tegula
from bench.gpu_kernels import descriptor_matmul_kernel
from tegula import ops
from tegula.examples import add, attention, descriptor_matmul, layer_norm, matmul, serving, softmax

Work = Callable[[], Tensor | Sequence[Tensor]]
"""What is timed. It queues kernels, and returns their results without waiting."""
Prepare = Callable[..., Work]
"""Takes the inputs, and does whatever is not timed."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    ours: Prepare
    """Triton runs its kernels too."""
    library: Prepare
    """In float64 it is also the reference."""
    dtype: torch.dtype
    shapes: Callable[..., list[tuple[int, ...]]]
    """Of the inputs, from a size."""
    timed: tuple[int, ...]
    small: tuple[int, ...]
    """The size for the simulator."""
    flops: Callable[..., float] = lambda *size: 0
    """Those on tensor cores, from a size."""
    library_name: str = "PyTorch"


@dataclass(frozen=True)
class ServingBenchmark:
    """A launch that brings its own data and NumPy reference, and that no library call matches."""

    name: str
    make: Callable[[np.random.Generator, bool], serving.Problem]


def calling(function: Callable[..., Any]) -> Prepare:
    return lambda *inputs: functools.partial(function, *inputs)


def into(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Prepare:
    """For a function that is written for NumPy's `strides`, and writes an array shaped like its first."""

    def prepare(*inputs: Tensor) -> Work:
        out = torch.full_like(inputs[0], torch.nan)
        for tensor in (*inputs, out):
            tensor.strides = tuple(stride * tensor.itemsize for stride in tensor.stride())

        def work() -> Tensor:
            function(*inputs, out, *args, **kwargs)
            return out

        return work

    return prepare


def backward_of(forward: Benchmark, flops_factor: float = 0) -> Benchmark:
    def differentiating(prepare: Prepare) -> Prepare:
        def prepare_backward(*inputs: Tensor) -> Work:
            leaves = [each.detach().requires_grad_() for each in inputs]
            out = prepare(*leaves)()
            # Small whole numbers are the same in every type, so the reference gets the same ones.
            generator = torch.Generator(out.device).manual_seed(0)
            weights = torch.randint(1, 9, out.shape, generator=generator, device=out.device)
            weights = (weights - 4.5).to(out.dtype)
            return lambda: torch.autograd.grad(out, leaves, weights, retain_graph=True)

        return prepare_backward

    return replace(
        forward,
        name=f"{forward.name} backward",
        ours=differentiating(forward.ours),
        library=differentiating(forward.library),
        flops=lambda *size: flops_factor * forward.flops(*size),
    )


def _rows(name: str, ours: Prepare, library: Prepare, matrices: int = 1, vectors: int = 0) -> Benchmark:
    def shapes(rows: int, columns: int) -> list[tuple[int, ...]]:
        return [(rows, columns)] * matrices + [(columns,)] * vectors

    dtype = torch.bfloat16 if name.startswith("ops.") else torch.float16
    return Benchmark(name, ours, library, dtype, shapes, (16384, 4096), (4, 4096))


def product_benchmark(
    name: str,
    ours: Prepare,
    dtype: torch.dtype = torch.float16,
    library: Callable[..., Tensor] = torch.matmul,
) -> Benchmark:
    shapes, flops = lambda n: [(n, n)] * 2, lambda n: 2 * n**3
    return Benchmark(name, ours, calling(library), dtype, shapes, (4096,), (256,), flops, "cuBLAS")


def _causal_attention(*inputs: Tensor) -> Tensor:
    """PyTorch's fused kernels need all four axes."""
    batched = [each if each.ndim == 4 else each[None] for each in inputs]
    return F.scaled_dot_product_attention(*batched, is_causal=True).view_as(inputs[0])


def attention_benchmark(name: str, ours: Prepare, head: int, batch: tuple[int, ...] = ()) -> Benchmark:
    return Benchmark(
        name,
        ours,
        calling(_causal_attention),
        torch.float16,
        shapes=lambda heads, length: [(*batch, heads, length, head)] * 3,
        timed=(32, 4096),
        small=(1, 256),
        flops=lambda heads, length: 2 * heads * length**2 * head,
    )


def _host_descriptor_matmul(
    a: Tensor, b: Tensor, out: Tensor, block: tuple[int, ...], **options: int
) -> None:
    (m, k), n, (rows, columns, depth) = a.shape, b.shape[0], block
    blocks = (a, [rows, depth]), (b, [columns, depth]), (out, [rows, columns])
    views = [tegula.TensorDescriptor.from_tensor(*each) for each in blocks]
    descriptor_matmul_kernel[tegula.cdiv(m, rows), tegula.cdiv(n, columns)](
        *views, m, n, k, *block, **options
    )


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _cross_entropy(function: Callable[..., Tensor]) -> Prepare:
    def prepare(logits: Tensor) -> Work:
        classes = torch.arange(len(logits), device=logits.device) * 7919 % logits.shape[1]
        return lambda: function(logits, classes, reduction="none")

    return prepare


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


_SMALL_TILE = {"block": (128, 128, 32), "num_warps": 4, "num_stages": 4}
_LARGE_TILE = {"block": (128, 256, 64), "num_warps": 8, "num_stages": 3}
_SOFTMAX, _LAYER_NORM = calling(lambda x: x.softmax(-1)), calling(_layer_norm)

_EXAMPLES = [
    Benchmark(
        "add",
        into(add.add, 1024),
        calling(torch.add),
        torch.float32,
        lambda n: [(n,)] * 2,
        (1 << 26,),
        (4096,),
    ),
    _rows("softmax", into(softmax.softmax), _SOFTMAX),
    _rows("layer norm", into(layer_norm.layer_norm), _LAYER_NORM, vectors=2),
    product_benchmark("matmul 128x128x32", into(matmul.matmul, **_SMALL_TILE)),
    product_benchmark("matmul 128x256x64", into(matmul.matmul, **_LARGE_TILE)),
    product_benchmark("matmul 128x256x64 in bf16", into(matmul.matmul, **_LARGE_TILE), torch.bfloat16),
    product_benchmark(
        "TMA matmul 128x256x64", into(_host_descriptor_matmul, **_LARGE_TILE), library=F.linear
    ),
    product_benchmark(
        "descriptor matmul 128x256x64", into(descriptor_matmul.descriptor_matmul, **_LARGE_TILE)
    ),
    attention_benchmark("attention 64", into(attention.attention, (128, 64), num_warps=4, num_stages=3), 64),
    attention_benchmark(
        "attention 128", into(attention.attention, (128, 64), num_warps=8, num_stages=3), 128
    ),
]
_OPS = [
    product_benchmark("ops.matmul", calling(ops.matmul), torch.bfloat16),
    attention_benchmark(
        "ops.attention", calling(functools.partial(ops.attention, causal=True)), 128, batch=(1,)
    ),
    _rows("ops.softmax", calling(ops.softmax), _SOFTMAX),
    _rows("ops.layer_norm", calling(ops.layer_norm), _LAYER_NORM, vectors=2),
    _rows(
        "ops.rms_norm",
        calling(ops.rms_norm),
        calling(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
        vectors=1,
    ),
    _rows("ops.swiglu", calling(ops.swiglu), calling(lambda gate, up: F.silu(gate) * up), matrices=2),
    _rows("ops.gelu", calling(ops.gelu), calling(lambda x, bias: F.gelu(x + bias)), vectors=1),
    _rows("ops.cross_entropy", _cross_entropy(ops.cross_entropy), _cross_entropy(F.cross_entropy)),
]
_BACKWARD_FLOPS = {"ops.matmul": 2, "ops.attention": 2.5}

BENCHMARKS: list[Benchmark | ServingBenchmark] = [
    *_EXAMPLES,
    *_OPS,
    Benchmark(
        "ops.rotary_embedding",
        calling(ops.rotary_embedding),
        calling(_rotate),
        torch.bfloat16,
        shapes=lambda heads, length: [(4, heads, length, 128), (length, 64), (length, 64)],
        timed=(32, 4096),
        small=(2, 16),
    ),
    *(backward_of(each, _BACKWARD_FLOPS.get(each.name, 0)) for each in _OPS),
    *(ServingBenchmark(f"serving.{name}", make) for name, make in serving.PROBLEMS.items()),
]
