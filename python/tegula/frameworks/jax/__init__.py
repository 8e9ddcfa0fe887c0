"""Kernels inside `jax.jit`, `jax.vmap` and `jax.custom_vjp`. XLA runs them natively, without Python."""

from tegula.frameworks.jax.calls import InOut, kernel_call

__all__ = ["InOut", "kernel_call"]
