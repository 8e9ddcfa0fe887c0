"""Which tensor maps the launcher encodes, and which the kernel builds in its global scratch space."""

from __future__ import annotations

from typing import Any

from tegula import ir
from tegula.backends.gpu.marks import BY_ROWS, MULTICAST, UNSWIZZLED
from tegula.backends.gpu.passes.async_copies import sliced_axis
from tegula.backends.launches import TensorMapRecipe
from tegula.backends.nvidia.architectures import TENSOR_MAP_BYTES
from tegula.backends.nvidia.passes.use_tma import host_operands
from tegula.errors import CompilationError


def box_of(op: ir.TensorMapOp) -> dict[str, Any]:
    """All of a `tilegpu.tensor_map` that is known at compile time. A box is a panel, or a slice of one."""
    view = op.maker
    element, width = ir.pointee_of(ir.element_of(view.base)), op.width
    *rows, _ = ir.shape_of(ir.tile_in(view.result.type))
    if MULTICAST in op.attributes:
        rows[sliced_axis(rows)] //= ir.attribute_of(op, MULTICAST)
    return {
        "box": [*([1] if BY_ROWS in op.attributes else rows), width // ir.size_of(element)],
        "element": element,
        "swizzle": width if width > 16 and UNSWIZZLED not in op.attributes else 0,
        "fill": op.padding,
    }


class TensorMaps:
    def __init__(self, kernel: ir.FuncOp) -> None:
        self.passed: list[TensorMapRecipe] = []
        self.positions: dict[ir.TensorMapOp, int] = {}
        """Among `passed`."""
        self.built: list[ir.TensorMapOp] = []
        for op in ir.find(kernel, ir.TensorMapOp):
            if op.draft is not None:
                self.built.append(op)
                continue
            if (known := host_operands(op.maker)) is None:
                raise CompilationError("a tensor map that no launch can encode needs the pass complete-tma")
            base, *fields = known
            assert isinstance(base, dict), "a pointer is never a constant"
            sizes, strides = fields[: len(fields) // 2], fields[len(fields) // 2 : -1]
            view = {"base": base["parameter"], "sizes": sizes, "strides": [*strides, 1]}
            entry = TensorMapRecipe.from_json(view | box_of(op))
            if entry not in self.passed:
                self.passed.append(entry)
            self.positions[op] = self.passed.index(entry)
        self.scratch_bytes = TENSOR_MAP_BYTES * len(self.built)
