"""Blackwell's fp32 instructions that do the work of two: on a pair of values, or a maximum of three.

Its tensor cores are so fast that a softmax beside them is bound by the number of its instructions. Elsewhere
the pairs would only constrain ptxas's choice of registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.layouts.algebra import span
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Tile

_PAIR = "vector<2xf32>"
_Function = Callable[..., Reg]
_NAMES: dict[type[ir.Operation], str] = {
    ir.AddFOp: "llvm.fadd",
    ir.SubFOp: "llvm.fsub",
    ir.MulFOp: "llvm.fmul",
}


def pairs_of(kernel: GpuKernel, op: ir.Operation, layout: RegisterLayout) -> int:
    """The bit of a position in which the two of a pair differ, or 0 if `op` goes one by one."""
    if not kernel.uses_tensor_memory or type(op) not in _NAMES or ir.element_of(op.result) != "f32":
        return 0
    return 0 if layout.positions.padded_axes else layout.register_mask & 1


def _in_pair(kernel: GpuKernel, op: ir.Operation, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
    code = kernel.code
    vectors = (code.bitcast(code.pack(each), _PAIR) for each in operands)
    result = code.pure(_NAMES[type(op)], _PAIR, *vectors, attributes=kernel.contraction)
    return code.unpack(code.bitcast(result, "i64"), "f32")


def each_pair(kernel: GpuKernel, op: ir.Operation, bit: int, single: _Function) -> Tile:
    operands, tile = kernel.tiles_of(op.operands), dict[int, Reg]()
    for low in (register for register in operands[0] if not register & bit):
        both = [(each[low], each[low | bit]) for each in operands]
        if all(a is b for a, b in both):
            tile[low] = tile[low | bit] = single(*(a for a, _ in both))
        else:
            tile[low], tile[low | bit] = _in_pair(kernel, op, both)
    return tile


def combine_registers(
    kernel: GpuKernel,
    op: ir.Operation,
    layout: RegisterLayout,
    tile: Tile,
    bits: Sequence[int],
    single: _Function,
) -> Tile | None:
    """Reduces over a thread's own `bits` by a combiner's one operation, if that is shorter here."""
    if not kernel.uses_tensor_memory:
        return None
    groups = {
        first: [tile[first | part] for part in span(bits)] for first in layout.without(sum(bits)).registers
    }
    if isinstance(op, ir.FloatExtreme) and ir.element_of(op.result) == "f32":
        return {first: _by_threes(values, single) for first, values in groups.items()}
    if pairs_of(kernel, op, layout) not in bits:
        return None
    totals = {}
    for first, values in groups.items():
        while len(values) > 2:
            quads = (values[at : at + 4] for at in range(0, len(values), 4))
            values = [x for quad in quads for x in _in_pair(kernel, op, (quad[:2], quad[2:]))]
        totals[first] = single(*values)
    return totals


def _by_threes(values: list[Reg], single: _Function) -> Reg:
    """ptxas makes one instruction of two in a row."""
    while len(values) > 2:
        values = [*values[3:], single(single(*values[:2]), values[2])]
    return single(*values) if len(values) == 2 else values[0]
