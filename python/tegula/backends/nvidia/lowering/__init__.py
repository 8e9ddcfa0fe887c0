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
    dots,
    elementwise,
    exchanges,
    mbarriers,
    partitions,
    scaled_dots,
    shapes,
    tensor_memory,
    tma,
)
from tegula.backends.nvidia.lowering.kernel import GpuKernel

_PARTS = (
    accesses,
    atomics,
    buffers,
    combining,
    control,
    debugging,
    dots,
    elementwise,
    exchanges,
    mbarriers,
    partitions,
    scaled_dots,
    shapes,
    tensor_memory,
    tma,
)
RULES = {kind: rule for part in _PARTS for kind, rule in part.RULES.items()}

NEVER_MET: dict[type[ir.Operation], str] = {
    ir.DotOp: "stage-operands makes it one of the GPU's own dots",
    ir.Sorting: "expand-sorts replaces it",
    ir.DotScaledOp: "prepare-scaled-dots replaces it, or it becomes one of the GPU's own dots",
    **dict.fromkeys(
        [ir.GatherOp, ir.HistogramOp, ir.CollectOp], "expand-exchanges sends it through shared memory"
    ),
    ir.WaitMMAsOp: "await-mmas spells it with mbarriers",
    ir.HintOp: "measure-accesses removes it",
    **dict.fromkeys([ir.ViewLoadOp, ir.ViewStoreOp], "it becomes an access by pointers or by TMA"),
    **dict.fromkeys([ir.ModuleOp, ir.FuncOp], "the lowering starts inside it"),
    **dict.fromkeys(
        [ir.ReturnOp, ir.YieldOp, ir.GpuYieldOp, ir.ConditionOp, ir.CombinedOp],
        "it is lowered with its block",
    ),
    **dict.fromkeys(
        [ir.CountTrailingZerosOp, ir.FPToSIOp, ir.FPToUIOp, ir.ExecuteRegionOp],
        "only the CPU's lowering makes it",
    ),
}


def lower(module: ir.Module, metadata: Metadata) -> tuple[ir.Module, list[str]]:
    """A new module, and the functions that it calls. `metadata` gets what else the launcher must pass."""
    kernel = GpuKernel(module, metadata, RULES)
    return kernel.lower(), list(kernel.called)
