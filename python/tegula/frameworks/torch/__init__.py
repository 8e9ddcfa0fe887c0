"""Kernels as PyTorch operators."""

from tegula.frameworks.torch.operators import KernelOp, custom_op

__all__ = ["KernelOp", "custom_op"]
