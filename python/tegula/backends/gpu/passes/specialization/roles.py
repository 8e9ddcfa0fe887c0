"""Chooses the loads that a producer makes, and the number of consumer warps."""

from __future__ import annotations

import enum
import math

from tegula import ir
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.configuration import partition_of, partitions_in, set_num_warps, specializes_warps
from tegula.backends.gpu.marks import ROLE
from tegula.backends.gpu.passes.pipelining.schedule import (
    Load,
    copy_obstacle,
    feeds_dot,
    inputs_of,
    is_innermost,
    is_small,
    watches_other_programs,
)
from tegula.backends.gpu.passes.pipelining.slices import is_recomputable
from tegula.backends.gpu.passes.rewriting import is_inside, is_volatile
from tegula.backends.gpu.passes.specialization.dependences import Dependences
from tegula.backends.gpu.remarks import remark

ONE_WARP_ELEMENTS = 1024
"""The largest tile that a role of one warp computes. It has few registers."""
_ASKS = "tile.warp_specialize"
_DOTS = ir.DotLike, ir.TCMMAOp


class Role(enum.IntEnum):
    """In the order of their partitions."""

    CONSUMER = 1
    PRODUCER = 2
    MULTIPLIER = 3
    """It starts the dots whose results stay in tensor memory."""


def role_of(op: ir.Operation) -> Role:
    return Role(ir.attribute_of(op, ROLE, Role.CONSUMER))


def is_for_every_role(op: ir.Operation) -> bool:
    """A wait for the previous launch, unless the roles would have to repeat a loop or a branch for it."""
    return isinstance(op, ir.AwaitPreviousOp) and isinstance(op.parent, (ir.FuncOp, ir.PartitionOp))


def loops_around(op: ir.Operation) -> list[ir.Loop]:
    """From the innermost."""
    return [outer for outer in op.ancestors() if isinstance(outer, ir.Loop)]


def holds_dot(op: ir.Operation) -> bool:
    return isinstance(op, _DOTS) or bool(ir.find(op, _DOTS))


def largest_tile(ops: set[ir.Operation]) -> int:
    made = (value for op in ops if not isinstance(op, ir.ControlFlow) for value in op.results)
    return max((math.prod(ir.shape_of(value)) for value in made), default=1)


class MemoryOrder:
    """Which of the consumer's operations the other roles' loads may not cross."""

    def __init__(self, kernel: ir.FuncOp) -> None:
        self.effects, self._watches = EffectsAnalysis(kernel), watches_other_programs(kernel)

    def _is_fence(self, op: ir.Operation) -> bool:
        acquires = isinstance(op, ir.Atomic) and op.acquires and self._watches
        awaits = isinstance(op, ir.AwaitPreviousOp) and not is_for_every_role(op)
        return acquires or awaits or is_volatile(op) or isinstance(op, ir.BarrierOp)

    def stops(self, op: ir.Operation, origins: frozenset[int]) -> bool:
        return bool(origins) and (
            self.effects.may_overlap(origins, self.effects.of(op).writes)
            or any(map(self._is_fence, (op, *ir.walk(op))))
        )


def _can_repeat(op: ir.Operation) -> bool:
    if isinstance(op, ir.LoadOp):
        return not op.is_volatile
    return isinstance(op, (ir.ControlFlow, ir.MakeViewOp)) or is_recomputable(op)


class _Chooser:
    def __init__(self, kernel: ir.FuncOp) -> None:
        self._kernel, self._block = kernel, partition_of(kernel)
        self._dependences, self._order = Dependences(kernel), MemoryOrder(kernel)
        self.dots = ir.find(kernel, ir.DotLike)

    def kernel_obstacle(self) -> str | None:
        chip = self._block.chip
        if not chip.can_specialize:
            return "this GPU's warps cannot hand buffers to each other"
        if self._block.num_warps > 4 * chip.group_warps:
            return "the block has no room for more warps"
        if ir.find(self._kernel, ir.AssertOp):
            return "the kernel asserts, and one role cannot stop the others"
        if chip.tensor_columns:
            steering = self._dependences.of(dot.parent for dot in self.dots)
            if not all(map(_can_repeat, steering)) or largest_tile(steering) > ONE_WARP_ELEMENTS:
                return "whether a dot runs depends on work that only the consumer can do"
        return None

    def _needs_of(self, load: Load) -> set[ir.Operation]:
        return self._dependences.of([load.parent], inputs_of(load))

    def _obstacle(self, load: Load) -> str | None:
        if obstacle := copy_obstacle(load):
            return obstacle
        if not all(map(_can_repeat, self._needs_of(load))):
            return "its address, its mask or whether it runs depends on work that only the consumer can do"
        if (loops := loops_around(load)) and is_innermost(loops[0]):
            if isinstance(load, ir.ViewLoadOp) and is_inside(load.view, loops[0]):
                return "its view is made inside the loop"
            meanwhile: list[ir.Operation] = [loops[0]]
        else:
            later = ir.operations_of(load.block)
            meanwhile = later[later.index(load) :]
            while meanwhile and not holds_dot(meanwhile[-1]):
                meanwhile.pop()
        origins = self._order.effects.origins(load.address)
        if any(self._order.stops(op, origins) for op in meanwhile):
            return "the loop writes memory that the load may read, or has a barrier, or watches a flag"
        return None

    def loads(self) -> list[Load]:
        """Those that feed dots and small ones beside them, or all of a loop that asks and has no dot."""
        tiles = [op for op in ir.walk(self._kernel) if isinstance(op, Load) and ir.shape_of(op.result)]
        wanted, beside = [], []
        for load in tiles:
            loops = loops_around(load)
            is_inner = bool(loops) and is_innermost(loops[0])
            asks = is_inner and (
                "tile.num_stages" in loops[0].attributes
                or (not holds_dot(loops[0]) and any(_ASKS in loop.attributes for loop in loops))
            )
            if not (asks or feeds_dot(load)):
                beside += [load] * (is_inner and is_small(load))
            elif not (obstacle := self._obstacle(load)):
                wanted.append(load)
            elif loops:
                remark(load, "unspecialised load", obstacle)
        blocks = [load.block for load in wanted]
        wanted += [load for load in beside if load.block in blocks and not self._obstacle(load)]
        # A role that computes with a tile loads it for itself.
        repeated = set[ir.Operation]().union(*map(self._needs_of, wanted))
        repeated |= self._dependences.of(dot.parent for dot in self.dots)
        return [load for load in wanted if load not in repeated]


def choose_roles(module: ir.Module) -> None:
    """One loop that asks specialises the whole kernel, since a warp keeps its role to the end."""
    kernel = ir.kernel_of(module)
    is_forced = specializes_warps(kernel)
    asking = [
        loop
        for loop in ir.find(kernel, ir.Loop)
        if _ASKS in loop.attributes
        or (is_forced and is_innermost(loop) and (holds_dot(loop) or "tile.num_stages" in loop.attributes))
    ]
    if not asking or partitions_in(kernel):
        return
    chooser = _Chooser(kernel)
    obstacle = chooser.kernel_obstacle()
    loads = [] if obstacle else chooser.loads()
    served = [loop for loop in asking if any(loop in loops_around(load) for load in loads)]
    for loop in asking:
        if loop not in served:
            remark(loop, "unspecialised loop", obstacle or "it has no load that a producer could make")
    if served:
        for load in loads:
            ir.set_attribute(load, ROLE, Role.PRODUCER)
        block = partition_of(kernel)
        set_num_warps(module, block.chip.consumer_warps(chooser.dots, block.num_warps))
