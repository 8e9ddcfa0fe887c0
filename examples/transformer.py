"""Trains a small transformer whose fused kernels have only forward source, beside the same model in PyTorch.

python -m examples.transformer [steps]
"""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import tegula
import tegula.language as tl
from tegula.frameworks.torch import custom_op

TEXT = (
    b"A tegula is a flat Roman roof tile with raised edges. A curved tile, the imbrex, covered each joint. "
)
VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 128, 48, 64, 2, 2, 4
BLOCK = 32


@tegula.jit
def rms_norm_kernel(x_ptr, weight_ptr, out_ptr, WIDTH: tl.constexpr):
    cols = tl.arange(0, WIDTH)
    x = tl.load(x_ptr + tl.program_id(0) * WIDTH + cols)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-6) * tl.load(weight_ptr + cols)
    tl.store(out_ptr + tl.program_id(0) * WIDTH + cols, y)


@tegula.jit
def swiglu_kernel(x_ptr, gate_ptr, up_ptr, out_ptr, M, K: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    """Two matmuls and their activation, with nothing stored in between."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    gate, up = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        ks = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + rows * K + ks[None, :], rows < M, 0.0)
        gate += tl.dot(x, tl.load(gate_ptr + ks[:, None] * N + cols))
        up += tl.dot(x, tl.load(up_ptr + ks[:, None] * N + cols))
    tl.store(out_ptr + rows * N + cols, gate * tl.sigmoid(gate) * up, rows < M)


@tegula.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, out_ptr, length, stride, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    """Causal. The inputs are views of one array, with `stride` from one position to the next."""
    first, dims = tl.program_id(2) * length, tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    q = tl.load(q_ptr + (first + rows) * stride + dims, rows < length, 0.0) * HEAD**-0.5
    peak = tl.full((BLOCK, 1), -float("inf"), tl.float32)
    total, acc = tl.zeros((BLOCK, 1), tl.float32), tl.zeros((BLOCK, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)[:, None]
        k = tl.load(k_ptr + (first + keys) * stride + dims, keys < length, 0.0)
        v = tl.load(v_ptr + (first + keys) * stride + dims, keys < length, 0.0)
        scores = tl.where(rows >= keys.T, tl.dot(q, k.T), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, shrink = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights, v, acc * shrink)
    tl.store(out_ptr + (first + rows) * tl.num_programs(1) * HEAD + dims, acc / total, rows < length)


@tegula.jit
def cross_entropy_kernel(logits_ptr, target_ptr, loss_ptr, CLASSES: tl.constexpr):
    row = logits_ptr + tl.program_id(0) * CLASSES
    logits = tl.load(row + tl.arange(0, CLASSES))
    peak, expected = tl.max(logits), tl.load(row + tl.load(target_ptr + tl.program_id(0)))
    tl.store(loss_ptr + tl.program_id(0), peak + tl.log(tl.sum(tl.exp(logits - peak))) - expected)


@custom_op("transformer::rms_norm", autograd=True)
def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    rms_norm_kernel[(x.numel() // len(weight),)](x.contiguous(), weight, out, len(weight))
    return out


@custom_op("transformer::swiglu", autograd=True)
def swiglu(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    (k, n), m = gate.shape, x.numel() // len(gate)
    out = x.new_empty(*x.shape[:-1], n)
    swiglu_kernel[tegula.cdiv(m, BLOCK), n // BLOCK](x.contiguous(), gate, up, out, m, k, n, BLOCK)
    return out


@custom_op("transformer::attention", autograd=True)
def attention(qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = qkv.contiguous().chunk(3, -1)
    out, (batch, length, width) = q.new_empty(q.shape), q.shape
    attention_kernel[tegula.cdiv(length, BLOCK), HEADS, batch](
        q, k, v, out, length, 3 * width, width // HEADS, BLOCK
    )
    return out


@custom_op("transformer::cross_entropy", autograd=True)
def cross_entropy(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    losses = logits.new_empty(len(target))
    cross_entropy_kernel[(len(target),)](logits.contiguous(), target.contiguous(), losses, logits.shape[1])
    return losses.mean()


def eager_attention(qkv):
    q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


FUSED = SimpleNamespace(rms_norm=rms_norm, swiglu=swiglu, attention=attention, cross_entropy=cross_entropy)
EAGER = SimpleNamespace(
    rms_norm=lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    swiglu=lambda x, gate, up: F.silu(x @ gate) * (x @ up),
    attention=eager_attention,
    cross_entropy=F.cross_entropy,
)


def loss_of(ops, tables, layers, tokens):
    words, positions, last_norm, head = tables
    x = words[tokens[:, :-1]] + positions
    for first_norm, qkv, merge, second_norm, gate, up, down in layers:
        x = x + ops.attention(ops.rms_norm(x, first_norm) @ qkv) @ merge
        x = x + ops.swiglu(ops.rms_norm(x, second_norm), gate, up) @ down
    return ops.cross_entropy((ops.rms_norm(x, last_norm) @ head).flatten(0, 1), tokens[:, 1:].flatten())


def train(ops, steps):
    """The loss at each step."""
    torch.manual_seed(0)

    def weights(*shapes):
        values = (
            torch.randn(shape) * shape[0] ** -0.5 if shape[1:] else torch.ones(shape) for shape in shapes
        )
        return list(map(torch.nn.Parameter, values))

    w = WIDTH
    tables = weights((VOCABULARY, w), (LENGTH, w), (w,), (w, VOCABULARY))
    layers = [
        weights((w,), (w, 3 * w), (w, w), (w,), (w, 2 * w), (w, 2 * w), (2 * w, w)) for _ in range(LAYERS)
    ]
    optimizer, losses = torch.optim.AdamW([*tables, *(each for layer in layers for each in layer)], 3e-3), []
    windows = torch.tensor(list(TEXT * 2)).unfold(0, LENGTH + 1, 1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(ops, tables, layers, windows[torch.randint(len(TEXT), (BATCH,))])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps="60"):
    for step, (fused, eager) in enumerate(
        zip(*(train(ops, int(steps)) for ops in (FUSED, EAGER)), strict=True)
    ):
        print(f"step {step:3}: loss {fused:.5f} with derived gradients, {eager:.5f} in PyTorch")


if __name__ == "__main__":
    main(*sys.argv[1:])
