"""Where a dot's operands come from, and which instruction can take them."""

from __future__ import annotations

import math
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import num_stages_of, partition_of
from tegula.backends.gpu.layouts.encoding import TMEM_ROWS
from tegula.backends.gpu.layouts.linear import padded_size
from tegula.backends.gpu.marks import VECTOR
from tegula.backends.gpu.passes.pipelining.schedule import is_innermost
from tegula.backends.gpu.passes.staging import origins_of
from tegula.backends.nvidia.architectures import TMEM_COLUMNS
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.elements import ELEMENTS

_TENSOR_CORE_TYPES = {
    ("i8", "i32"),
    ("f64", "f64"),
    *((each.mlir, "f32") for each in ELEMENTS if each.is_float and each.bits <= 32),
}
"""The elements of operands and result."""
BY_GROUPS = "wgmma", "tcgen05"
"""The instructions that read their operands from shared memory."""


def transposes(instruction: str, element: str) -> bool:
    """Whether one of `BY_GROUPS` takes an operand that is not contiguous along K."""
    return ir.size_of(element) == 2 or (instruction == "tcgen05" and ir.size_of(element) == 1)


def group_warps(shape: tuple[int, ...], num_warps: int) -> list[int]:
    rows = min(num_warps, padded_size(shape[0]) // 16)
    return [rows, num_warps // max(rows, 1)]


def tcgen05_obstacle(dot: ir.DotLike, swapped: bool = False) -> str | None:
    element, shape = ir.element_of(dot.a), ir.shape_of(dot.result)
    if len(shape) != 2:
        return "it takes matrices, with no batch axis"
    rows, columns = map(padded_size, shape[::-1] if swapped else shape)
    if element == "f64" or (element == "i8" and isinstance(dot, ir.DotOp) and architecture_of(dot).sm == 103):
        return f"this GPU's has no {element}"
    if rows < 64 or columns < 8 or partition_of(dot).num_warps < 4:
        return "it needs at least 4 warps, and a result of over 32 rows and 4 columns"
    if max(rows, TMEM_ROWS) * columns > TMEM_ROWS * TMEM_COLUMNS:
        return "the result does not fit in tensor memory"
    *_, kernel, _ = dot.ancestors()
    if ir.find(kernel, ir.AssertOp):
        return "the kernel asserts, and a block that stops early would keep its tensor memory"
    return None


def choose_instruction(dot: ir.DotOp, swapped: bool = False) -> str:
    """With `swapped`, for the transpose of its result."""
    a, shape, architecture = dot.a, ir.shape_of(dot.result), architecture_of(dot)
    element, shape = ir.element_of(a), shape[::-1] if swapped else shape
    exact = element == "f32" and dot.precision != "tf32"
    shallow = padded_size(ir.shape_of(a)[-1]) * ir.size_of(element) < MMA_K_BYTES
    if exact or shallow or (element, ir.element_of(dot.result)) not in _TENSOR_CORE_TYPES:
        return "fma"
    if architecture.has_tcgen05 and not tcgen05_obstacle(dot, swapped):
        return "tcgen05"
    if architecture.has_wgmma and len(shape) == 2 and element != "f64":
        rows, columns = group_warps(shape, partition_of(dot).num_warps)
        if rows >= 4 and padded_size(shape[1]) >= 16 * columns:
            return "wgmma"
    return "fma" if ir.is_fp8(element) and not architecture.has_fp8_mma else "mma"


def is_chained(operand: ir.Value) -> bool:
    return any(isinstance(op, (ir.DotLike, ir.WaitDotsOp)) for op in origins_of(operand))


class Source(NamedTuple):
    """The largest of the loads that a matrix is computed from."""

    is_along_k: bool
    """Whether its neighbours in memory lie along K."""
    is_narrow: bool
    """Whether it is widened on its way, as quantised weights are, in the dot's own loop."""
    is_computed: bool
    is_pipelined: bool
    """Whether it is likely to arrive in shared memory, from which any layout can be read."""


def _bytes_of(value: ir.Value) -> int:
    return math.prod(ir.shape_of(value)) * ir.size_of(ir.element_of(value))


def _loop_of(op: ir.Operation) -> ir.Loop | None:
    return next((outer for outer in op.ancestors() if isinstance(outer, ir.Loop)), None)


def loaded_source(dot: ir.DotOp, operand: ir.Value, k_axis: int) -> Source | None:
    """None if a tile as large as the operand comes from anywhere else. It only ever guides a choice."""
    if len(shape := ir.shape_of(operand)) != 2:
        return None
    loads: dict[ir.Operation, int] = {}
    pending, seen, is_computed = [(operand, k_axis)], set(), False
    while pending:
        value, axis = pending.pop()
        if value in seen or not ir.shape_of(value):
            continue
        seen.add(value)
        op = ir.producer_of(value)
        if isinstance(op, (ir.LoadOp, ir.ViewLoadOp, ir.ReadOp)):
            loads[op] = axis
        elif isinstance(op, (ir.Elementwise, ir.Rearrangement)):
            is_computed |= isinstance(op, ir.Elementwise)
            flips = isinstance(op, ir.PermuteOp) and op.order == (1, 0)
            pending += ((each, 1 - axis if flips else axis) for each in op.operands)
        elif math.prod(ir.shape_of(value)) >= math.prod(shape):
            return None
    if not loads:
        return None
    largest = max(loads, key=lambda load: _bytes_of(load.result))
    last = len(ir.shape_of(largest.result)) - 1
    contiguous = ir.attribute_of(largest, VECTOR, (last,))[0]
    is_narrow = sum(_bytes_of(load.result) for load in loads) < _bytes_of(operand)
    loop = _loop_of(dot)
    return Source(
        (contiguous == last) == bool(loads[largest]),
        is_narrow and _loop_of(largest) == loop,
        is_computed,
        isinstance(loop, ir.ForOp)
        and is_innermost(loop)
        and largest.parent == loop
        and num_stages_of(dot) > 1,
    )
