"""The ops as users call them. All compute in fp32, and return the type of their first argument."""

from __future__ import annotations

import numpy as np

from tegula.errors import ArgumentError
from tegula.ops.arrays import Array
from tegula.ops.dispatch import apply, is_numpy, will_differentiate
from tegula.ops.kernels.activations import GELU, SWIGLU
from tegula.ops.kernels.attention import ATTENTION
from tegula.ops.kernels.cross_entropy import CROSS_ENTROPY
from tegula.ops.kernels.dropout import DROPOUT
from tegula.ops.kernels.matmul import MATMUL
from tegula.ops.kernels.norms import LAYER_NORM, RMS_NORM
from tegula.ops.kernels.rotary import ROTARY_EMBEDDING
from tegula.ops.kernels.softmax import SOFTMAX

_LARGEST_SEED = 2**63 - 1


def matmul(a: Array, b: Array, bias: Array | None = None, activation: str | None = None) -> Array:
    """`activation(a @ b + bias)` for the shapes (..., K), (K, N) and (N,), with any strides.

    The activations are "relu", "gelu", "gelu_tanh" and "silu".
    """
    training = will_differentiate(a, b, bias)
    return apply(MATMUL, {"a": a, "b": b, "bias": bias}, activation or "none", training)[0]


def softmax(x: Array, axis: int = -1) -> Array:
    return apply(SOFTMAX, {"x": x}, axis)[0]


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """Normalises the last axis to mean 0 and variance 1, then scales and shifts it."""
    return apply(LAYER_NORM, {"x": x, "weight": weight, "bias": bias}, float(eps))[0]


def rms_norm(
    x: Array, weight: Array | None = None, residual: Array | None = None, eps: float = 1e-6
) -> Array:
    """Divides the last axis by its root mean square, then scales it.

    With a `residual`, it normalises `x + residual`, and returns the result and that sum.
    """
    outputs = apply(RMS_NORM, {"x": x, "weight": weight, "residual": residual}, float(eps))
    return outputs[0] if residual is None else (outputs[0], outputs[1])


def attention(q: Array, k: Array, v: Array, causal: bool = False, scale: float | None = None) -> Array:
    """`softmax(q @ k.T * scale) @ v` on the axes (batch, head, position, feature), with no score matrix.

    `k` and `v` may have fewer heads, each serving a group of neighbouring query heads. If `causal`, the
    queries are the last positions of the keys, as they are with a cache.
    """
    return apply(ATTENTION, {"q": q, "k": k, "v": v}, bool(causal), None if scale is None else float(scale))[
        0
    ]


def rotary_embedding(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """Rotates pairs of features of `x`, on the axes (batch, head, position, feature).

    The tables have the axes ([batch,] position, pair). Of P pairs, pair `i` is the features `i` and
    `i + P`, or `2i` and `2i + 1` if `interleaved`. Features past the pairs are copied.
    """
    if getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False):
        raise ArgumentError("rotary_embedding has no gradient for `cos` and `sin`: detach them")
    return apply(ROTARY_EMBEDDING, {"x": x, "cos": cos, "sin": sin}, bool(interleaved))[0]


def swiglu(gate: Array, up: Array) -> Array:
    """`silu(gate) * up`."""
    return apply(SWIGLU, {"gate": gate, "up": up})[0]


def gelu(x: Array, bias: Array | None = None, approximate: str = "none") -> Array:
    """`gelu(x + bias)`, exact or with `approximate="tanh"`."""
    return apply(GELU, {"x": x, "bias": bias}, approximate)[0]


def cross_entropy(
    logits: Array,
    target: Array,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The fp32 loss of `logits`, with classes on the last axis, against the class numbers `target`."""
    arrays = {"logits": logits, "target": target}
    return apply(CROSS_ENTROPY, arrays, ignore_index, reduction, float(label_smoothing))[0]


def dropout(x: Array, p: float = 0.5, seed: int | None = None) -> Array:
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`. No mask is stored.

    A seed gives the same mask on every target. By default it comes from the framework's global generator.
    """
    if seed is not None and not 0 <= seed <= _LARGEST_SEED:
        raise ArgumentError(f"`seed` of dropout must be from 0 to 2**63 - 1, but is {seed}")
    if is_numpy("dropout", x=x):
        drawn = np.random.randint(_LARGEST_SEED, dtype=np.int64) if seed is None else seed
        key = np.array([drawn], np.int64)
    else:
        import torch

        # As a tensor, the seed is drawn afresh inside a compiled or captured graph too.
        if seed is None:
            key = torch.randint(_LARGEST_SEED, (1,), device=x.device)
        else:
            key = torch.full((1,), seed, dtype=torch.int64, device=x.device)
    return apply(DROPOUT, {"x": x, "seed": key}, float(p))[0]


DEFINITIONS = (
    ATTENTION, CROSS_ENTROPY, DROPOUT, GELU, LAYER_NORM, MATMUL, RMS_NORM, ROTARY_EMBEDDING, SOFTMAX, SWIGLU,
)  # fmt: skip
