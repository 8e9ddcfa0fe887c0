"""`@jit`: binding arguments, choosing a compiled kernel and launching it."""

from tegula.runtime.jit import JITFunction, jit

__all__ = ["JITFunction", "jit"]
