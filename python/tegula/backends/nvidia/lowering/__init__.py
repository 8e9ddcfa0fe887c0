"""From the `tilegpu` stage to MLIR's `llvm` and `nvvm` dialects: the code of one thread."""

from __future__ import annotations

from tegula import ir
from tegula.backends.interface import Metadata
from tegula.backends.nvidia.lowering import (
    accesses,
    atomics,
    buffers,
    combining,
    control,
    debugging,
    elementwise,
    products,
    shapes,
    tma,
)
from tegula.backends.nvidia.lowering.kernel import Kernel

_PARTS = accesses, atomics, buffers, combining, control, debugging, elementwise, products, shapes, tma
_RULES = {name: rule for part in _PARTS for name, rule in part.RULES.items()}


def lower(module: ir.Module, metadata: Metadata) -> ir.Module:
    """A new module. What the launcher must pass besides the parameters is noted in `metadata`."""
    return Kernel(module, metadata, _RULES).lower()
