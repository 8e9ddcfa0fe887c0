"""Ready-made kernels for NumPy arrays and PyTorch tensors, forward and backward. See docs/ops.md."""

from tegula.ops.dispatch import vjp
from tegula.ops.functional import (
    attention,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    matmul,
    rms_norm,
    rotary_embedding,
    softmax,
    swiglu,
)

__all__ = [
    "attention",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "matmul",
    "rms_norm",
    "rotary_embedding",
    "softmax",
    "swiglu",
    "vjp",
]
