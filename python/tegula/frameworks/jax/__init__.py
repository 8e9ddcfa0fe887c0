"""Kernels inside `jax.jit`, `jax.vmap` and `jax.custom_vjp`. XLA runs them natively, without Python."""

from tegula.frameworks.jax.calls import kernel_call
from tegula.frameworks.jax.description import InOut

__all__ = ["InOut", "kernel_call"]
