"""Runs code that was written for Triton: after `install()`, `import triton` gives Tegula."""

from tegula.compat.alias import TRITON_VERSION, install, is_installed

__all__ = ["TRITON_VERSION", "install", "is_installed"]
