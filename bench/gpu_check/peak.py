"""The benchmarks of specialised warps and clusters. Their names are those of `bench.sass`'s set `peak`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tegula import TensorDescriptor, cuda
from tegula.examples import descriptor_attention, persistent_matmul, scaled_matmul

from .benchmarks import Benchmark, Work, attention_benchmark, backward_of, calling, product_benchmark

_GROUPS = 4


@dataclass(frozen=True)
class _Way:
    is_specialised: bool
    blocks: int
    """Of a cluster. Each keeps the tile that one block has alone."""

    def name(self, kernel: str) -> str:
        return f"peak.{kernel}{' specialised' * self.is_specialised}{' in clusters' * (self.blocks > 1)}"

    @property
    def has_room(self) -> bool:
        """In shared memory, for the largest tiles."""
        return cuda.get_current_device().MAX_SHARED_MEMORY_PER_BLOCK_OPTIN > 200 << 10

    @property
    def programs(self) -> int:
        return cuda.get_current_device().MULTIPROCESSOR_COUNT // self.blocks

    def options(self, stages: int) -> dict[str, Any]:
        is_doubled = self.is_specialised and cuda.get_current_device().target.capability == 90
        warps = {"num_warps": 4 if is_doubled else 8, "num_ctas": self.blocks}
        return {"specialize": self.is_specialised, "num_stages": stages, **warps}

    def persistent(self, a: Tensor, b: Tensor) -> Work:
        out = a.new_full((len(a), len(b)), torch.nan, dtype=torch.bfloat16)
        columns, step = (256, 128) if self.has_room else (128, 64)
        block, programs = (128 * self.blocks, columns, step // a.itemsize), self.programs
        options = self.options(3)
        return lambda: (persistent_matmul.matmul(a, b, out, programs, block, **options), out)[1]

    def scaled(self, name: str, a: Tensor, b: Tensor) -> Work:
        out, block = a.new_full((len(a), len(b)), torch.nan), (128 * self.blocks, 128, 128)
        left, right = (_quantised(each, name) for each in (a, b))
        given = scaled_matmul.arguments(left, right, out, block, swizzle=True)
        views = [
            TensorDescriptor.from_tensor(array if array is out else _beside(out, array), shape)
            for array, shape in given[:5]
        ]
        options, grid = self.options(3 if self.has_room else 2), (self.programs,)
        arguments = *views, *given[5:], *block, options.pop("specialize")
        return lambda: (scaled_matmul.scaled_kernel[grid](*arguments, **options), out)[1]

    def grouped(self, a: Tensor, b: Tensor) -> Work:
        out, ends = a.new_full((len(a), b.shape[1]), torch.nan), torch.tensor(_ends(a), device=a.device).int()
        block, programs = (128 * self.blocks, 128, 64 if self.has_room else 32), self.programs
        options = self.options(3)
        return lambda: (persistent_matmul.grouped_matmul(a, b, out, ends, programs, block, **options), out)[1]

    def attention(self, *inputs: Tensor) -> Work:
        block, options = (128 * self.blocks, 128 if self.has_room else 32), self.options(2)
        return lambda: _Attention.apply(*inputs, block, options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, block: tuple[int, int], options: dict
    ) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        descriptor_attention.attention(q, k, v, out, lse, block, **options)
        context.save_for_backward(q, k, v, out, lse)
        context.block, context.options = (block[0], min(block[1], 64)), options
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = context.saved_tensors
        dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
        inputs = q, k, v, dout.contiguous(), lse, (out.float() * dout).sum(-1)
        descriptor_attention.backward(*inputs, dq, dk, dv, context.block, **context.options)
        return dq.to(q.dtype), dk, dv, None, None


def _ends(a: Tensor) -> list[int]:
    """Uneven groups, which end inside tiles."""
    return [len(a) * share // 16 - 8 for share in (3, 4, 11)] + [len(a)]


def _by_groups(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([*map(F.linear, a.tensor_split(_ends(a)[:-1]), b)])


def _fp8_linear(a: Tensor, b: Tensor) -> Work:
    if a.dtype == torch.float64:
        return lambda: F.linear(a, b)
    one = torch.ones((), device=a.device)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _quantised(x: Tensor, name: str) -> scaled_matmul.Quantised:
    return scaled_matmul.quantise(x.cpu().float().numpy(), name)


def _beside(other: Tensor, array: np.ndarray) -> Tensor:
    return torch.tensor(array.view(np.uint8), device=other.device).view(getattr(torch, array.dtype.name))


def _dequantised_linear(name: str, *inputs: Tensor) -> Work:
    a, b = (torch.tensor(_quantised(each, name).exact()).to(each) for each in inputs)
    return lambda: F.linear(a, b)


def _benchmarks(way: _Way) -> Iterator[Benchmark]:
    yield (bf16 := product_benchmark(way.name("persistent bf16"), way.persistent, torch.bfloat16, F.linear))
    yield replace(bf16, name=way.name("persistent fp8"), library=_fp8_linear, dtype=torch.float8_e4m3fn)
    for name in ("mxfp8", "nvfp4"):
        sides = {"ours": partial(way.scaled, name), "library": partial(_dequantised_linear, name)}
        yield replace(bf16, name=way.name(f"persistent {name}"), library_name="cuBLAS in bf16", **sides)
    grouped = replace(bf16, name=way.name("grouped"), ours=way.grouped, library=calling(_by_groups))
    yield replace(grouped, shapes=lambda n: [(n, n), (_GROUPS, n, n)])
    yield attention_benchmark(way.name("attention"), way.attention, 128)
    backward = backward_of(attention_benchmark("", way.attention, 64), 2.5)
    yield replace(backward, name=way.name("attention backward"))


PEAK = [each for way in itertools.product((False, True), (1, 2)) for each in _benchmarks(_Way(*way))]
