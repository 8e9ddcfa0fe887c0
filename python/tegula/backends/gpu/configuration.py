"""What a module is compiled for, and which warps run each operation.

The module itself says so, which lets `tegula opt` run any pass alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula import ir
from tegula.backends import backend_for
from tegula.backends.gpu.chips import Chip, GpuBackend
from tegula.backends.gpu.layouts.linear import RegisterLayout, Shape
from tegula.backends.interface import Options
from tegula.errors import CompilationError
from tegula.targets import Target

_TARGET, _NUM_WARPS, _NUM_STAGES = "tilegpu.target", "tilegpu.num_warps", "tilegpu.num_stages"
_SPECIALIZE, _NUM_CTAS = "tilegpu.specialize_warps", "tilegpu.num_ctas"
_COOPERATIVE, _DEPENDENT = "tilegpu.cooperative", "tilegpu.dependent"


class Partition(NamedTuple):
    """Warps that run the same operations and meet at the same barriers."""

    chip: Chip
    num_warps: int
    registers: int
    """The most that each thread may hold."""
    first_warp: int = 0
    number: int = 0
    """From 1 in the order of a kernel's `tilegpu.partition`s, or 0 for the whole block."""

    @property
    def num_threads(self) -> int:
        return self.chip.lanes * self.num_warps

    @property
    def thread_bits(self) -> int:
        return (self.num_threads - 1).bit_length()

    def spread(self, shape: Shape, bases: Sequence[int] = ()) -> RegisterLayout:
        """The layout whose threads take these bases, as far as either goes. Further threads hold copies."""
        threads = (*bases, *[0] * self.thread_bits)[: self.thread_bits]
        return RegisterLayout(shape, threads, self.chip.lane_bits)


def configure(module: ir.Module, target: str, options: Options) -> None:
    for name, value in (_TARGET, target), (_NUM_WARPS, options.num_warps), (_NUM_STAGES, options.num_stages):
        ir.set_attribute(ir.module_op(module), name, value)
    if options.num_ctas > 1:
        set_blocks(module, options.num_ctas)
    for name, is_set in (
        (_SPECIALIZE, options.specialize_warps),
        (_COOPERATIVE, options.launch_cooperative_grid),
        (_DEPENDENT, options.launch_pdl and Target(target).overlaps_launches),
    ):
        if is_set:
            ir.mark(ir.module_op(module), name)


def set_blocks(module: ir.Module, blocks: int) -> None:
    ir.set_attribute(ir.module_op(module), _NUM_CTAS, blocks)


def set_num_warps(module: ir.Module, num_warps: int) -> None:
    ir.set_attribute(ir.module_op(module), _NUM_WARPS, num_warps)


def _module_attribute(op: ir.Operation, name: str, default: int | None = None) -> Any:
    *_, module = op.ancestors()
    return ir.attribute_of(module, name, default)


@functools.cache
def _chip_named(target: str | None) -> Chip:
    if target is None or not isinstance(backend := backend_for(target), GpuBackend):
        raise CompilationError(f"a GPU's pass needs the module's attribute {_TARGET} to name a GPU")
    return backend.chip()


def chip_of(op: ir.Operation) -> Chip:
    return _chip_named(_module_attribute(op, _TARGET))


def num_stages_of(op: ir.Operation) -> int:
    return _module_attribute(op, _NUM_STAGES, Options.num_stages)


def specializes_warps(op: ir.Operation) -> bool:
    """Whether the kernel's options ask for that, as a loop's hint can."""
    return bool(_module_attribute(op, _SPECIALIZE))


def blocks_of(op: ir.Operation) -> int:
    """How many run each program. Until `split-programs`, how many the options ask for."""
    return _module_attribute(op, _NUM_CTAS, 1)


def is_cooperative(op: ir.Operation) -> bool:
    return bool(_module_attribute(op, _COOPERATIVE))


def is_dependent(op: ir.Operation) -> bool:
    """Whether its launch may start before the one ahead of it has ended."""
    return bool(_module_attribute(op, _DEPENDENT))


def partitions_in(kernel: ir.FuncOp) -> list[ir.PartitionOp]:
    """They stand just before its return."""
    found, operations = [], ir.reversed_operations_of(kernel.body)
    next(operations)
    while isinstance(op := next(operations, None), ir.PartitionOp):
        found.append(op)
    return found[::-1]


def operations_by_partition(kernel: ir.FuncOp) -> list[tuple[Partition, list[ir.Operation]]]:
    """All that a kernel holds. What the whole block runs comes first."""
    every = partitions_in(kernel)
    outside = itertools.takewhile(lambda op: op not in every, ir.walk(kernel)) if every else ir.walk(kernel)
    return [(partition_of(kernel), list(outside)), *((partition_of(x), list(ir.walk(x))) for x in every)]


def partition_of(op: ir.Operation) -> Partition:
    """The warps that run `op`, or what it holds if it is a partition or a kernel."""
    chain, chip = (op, *op.ancestors()), chip_of(op)
    every = partitions_in(next(each for each in chain if isinstance(each, ir.FuncOp)))
    warps = [each.num_warps for each in every] or [_module_attribute(op, _NUM_WARPS, Options.num_warps)]
    registers = chip.register_budget(sum(warps))
    for position, each in enumerate(every):
        if each in chain:
            return Partition(
                chip, each.num_warps, each.registers or registers, sum(warps[:position]), position + 1
            )
    # Registers pass between whole groups, so idle warps fill up the last.
    idle = -sum(warps) % chip.group_warps if any(each.registers for each in every) else 0
    return Partition(chip, sum(warps) + idle, registers)
