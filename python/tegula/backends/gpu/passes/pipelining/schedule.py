"""The first phase: which loads run ahead, how far, and how many buffers they need."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tegula import ir
from tegula.analysis.effects import EffectsAnalysis
from tegula.backends.gpu.configuration import chip_of, num_stages_of, partition_of
from tegula.backends.gpu.layouts.encoding import buffer_type, contents_of
from tegula.backends.gpu.layouts.linear import positions
from tegula.backends.gpu.layouts.rearrangements import REARRANGEMENTS
from tegula.backends.gpu.marks import VECTOR
from tegula.backends.gpu.passes.async_copies import block_buffer_type, direct_writes
from tegula.backends.gpu.passes.pipelining.overlap import deferrable_waits
from tegula.backends.gpu.passes.pipelining.slices import is_recomputable, slice_of
from tegula.backends.gpu.passes.rewriting import (
    accesses_to,
    is_inside,
    is_volatile,
    trips_of,
)
from tegula.backends.gpu.remarks import remark

_SPARE_SLOT_BYTES = 24 << 10
"""Two slots of this size make 48 KiB, with which two blocks still share the smallest multiprocessor."""
_SMALL_SLOT_BYTES = 4 << 10
_LARGE_RESULTS = 128
"""Registers of a thread. With these, a multiprocessor holds only eight to twelve warps."""
_NARROW_DOT = 32
"""Columns. The rows of an operand then take longer to arrive than to multiply."""

Load = ir.LoadOp | ir.ViewLoadOp


@dataclass
class Schedule:
    loop: ir.ForOp
    loads: list[Load]
    indices: list[ir.LoadOp]
    """The others take their addresses from these, which run one iteration further ahead, into registers."""
    depth: int
    """How many iterations ahead the loads run."""
    slots: int
    deferred: list[ir.WaitDotsOp]
    """The waits for wgmma that move into the next iteration."""
    has_late_mmas: bool
    """Whether `tc_mma`s read the rings, which they may do until the next iteration's end."""
    staged: list[Load]
    """Those whose rings a dot reads itself."""

    @property
    def ahead(self) -> list[ir.Operation]:
        """The loads, and what computes their operands. The rest of the body stays in its own iteration."""
        return (
            slice_of(self.loop, [value for load in self.loads for value in inputs_of(load)])[0] + self.loads
        )

    @property
    def read_before_refill(self) -> list[Load]:
        """They are in registers by the time of the next copies, so one slot is enough."""
        plain = [load for load in self.loads if isinstance(load, ir.LoadOp) and load not in self.staged]
        if self.depth > 1:
            return []
        if not self.refills_early:
            return [*plain]
        # The copies wait for these reads, but still overlap every dot.
        dots = [
            op
            for op in ir.operations_of(self.loop.body)
            if isinstance(op, ir.DotLike) or ir.find(op, ir.DotLike)
        ]
        return [load for load in plain if dots and load.is_before_in_block(dots[0]) and not is_small(load)]

    @property
    def place_of_copies(self) -> ir.Operation:
        """They go before this."""
        ops = ir.operations_of(self.loop.body)
        if not self.refills_early:
            return ops[-1]
        return ops[max((ops.index(load) + 1 for load in self.read_before_refill), default=0)]

    @property
    def refills_early(self) -> bool:
        """Whether a slot is free at the start of an iteration, and not only at its end."""
        return self.slots > self.depth and not self.deferred and not self.has_late_mmas


def is_innermost(loop: ir.Loop) -> bool:
    """An inner loop that only computes, as the rare path of `dot_scaled` does, does not count."""
    work = ir.LoadOp, ir.ViewLoadOp, ir.CopyOp, ir.TMALoadOp, ir.DotLike, ir.TCMMAOp
    return not any(ir.find(inner, work) for inner in ir.find(loop, ir.Loop))


def ring_type(load: Load) -> str:
    if isinstance(load, ir.ViewLoadOp):
        return block_buffer_type(load)
    element, shape = ir.element_of(load.result), ir.shape_of(load.result)
    size, (axis, _) = ir.size_of(element), ir.attribute_of(load, VECTOR, (len(shape) - 1, 1))
    staged = (user.buffer for user in ir.users_of(load.result) if isinstance(user, ir.WriteOp))
    fitting = (ir.element_of(buffer) for buffer in staged if contents_of(buffer)[1].inner_axis == axis)
    return next(fitting, buffer_type(element, chip_of(load).buffer_layout(shape, size, axis)))


def _bytes_of(load: Load) -> int:
    return positions(ir.shape_of(load.result)).count * ir.size_of(ir.element_of(load.result))


def is_small(load: Load) -> bool:
    """Whether one vector in each thread would hold more."""
    partition = partition_of(load)
    return _bytes_of(load) < partition.num_threads * partition.chip.vector_bytes


def _is_left_operand(op: ir.Operation) -> bool:
    return isinstance(op, ir.TMemStoreOp) and any(
        isinstance(user, ir.TCMMAOp) and user.a == op.buffer for user in ir.users_of(op.buffer)
    )


def feeds_dot(load: Load) -> bool:
    """As an operand. A small tile that is broadcast on its way is only a scale."""
    pending: list[ir.Operation] = [load]
    seen = set()
    while pending:
        for value, user in ((x, user) for x in pending.pop().results for user in ir.users_of(x)):
            is_operand = isinstance(user, ir.DotLike) and value != user.accumulator
            if is_operand or isinstance(user, ir.WriteOp) or _is_left_operand(user):
                return True
            is_passed_on = isinstance(user, (ir.Elementwise, *REARRANGEMENTS))
            if (
                is_passed_on
                and not (isinstance(user, ir.BroadcastOp) and is_small(load))
                and user not in seen
            ):
                seen.add(user)
                pending.append(user)
    return False


def loop_obstacle(loop: ir.ForOp) -> str | None:
    step = ir.constant_of(loop.step)
    if step is None or step >= 1 << 24 or loop.is_unsigned:
        return "its step is not a small constant"
    ops = list(ir.walk(loop))
    ordered = any(
        isinstance(op, (ir.AssertOp, ir.BarrierOp, ir.AwaitPreviousOp)) or is_volatile(op) for op in ops
    )
    acquires = any(isinstance(op, ir.Atomic) and op.acquires for op in ops)
    if ordered or (acquires and watches_other_programs(loop)):
        return "loads may not move across its assertion, barrier, atomic or volatile load"
    return None


def watches_other_programs(op: ir.Operation) -> bool:
    """A kernel that never looks at a flag cannot know what an acquire of its own has synchronised with."""
    kernel = next(outer for outer in (op, *op.ancestors()) if isinstance(outer, ir.FuncOp))
    return any(
        (isinstance(each, ir.Atomic) or is_volatile(each)) and ir.is_used(each) for each in ir.walk(kernel)
    )


def inputs_of(load: Load) -> list[ir.Value]:
    """What its copy needs."""
    if isinstance(load, ir.ViewLoadOp):
        return [load.view, *load.offsets]
    return [value for value in (load.pointer, load.mask) if value is not None]


def copy_obstacle(load: Load) -> str | None:
    smallest, size = chip_of(load).smallest_copy, ir.size_of(ir.element_of(load.result))
    if is_volatile(load):
        return "the load is volatile"
    if isinstance(load, ir.LoadOp) and ir.attribute_of(load, VECTOR, (0, 1))[1] * size < smallest:
        return f"an asynchronous copy needs {smallest} consecutive, aligned bytes under one mask"
    return None


def _load_obstacle(loop: ir.ForOp, load: Load, effects: EffectsAnalysis) -> str | None:
    if load.parent != loop:
        return "the load is inside a branch"
    if isinstance(load, ir.ViewLoadOp) and is_inside(load.view, loop):
        return "its view is made inside the loop"
    return copy_obstacle(load) or order_obstacle(loop, load, effects)


def order_obstacle(loop: ir.ForOp, load: Load, effects: EffectsAnalysis) -> str | None:
    ahead, _ = slice_of(loop, inputs_of(load))
    if any(not isinstance(op, ir.LoadOp) and not is_recomputable(op) for op in ahead):
        return "its address or mask depends on work that cannot run ahead"
    written = effects.of(loop).writes
    if any(effects.may_overlap(effects.of(op).reads, written) for op in (load, *ahead)):
        return "the loop writes memory that the load may read"
    return None


def schedule(loop: ir.Loop, effects: EffectsAnalysis) -> Schedule | None:
    """Takes the loads that feed dots and small ones beside them, or all if the loop sets `num_stages`."""
    asked = ir.attribute_of(loop, "tile.num_stages")
    depth = (num_stages_of(loop) if asked is None else asked) - 1
    tiles = [op for op in ir.walk(loop) if isinstance(op, Load) and ir.shape_of(op.result)]
    wanted = [load for load in tiles if asked is not None or feeds_dot(load)]
    if depth < 1 or not wanted:
        return None
    if not isinstance(loop, ir.ForOp):
        remark(loop, "unpipelined loop", "it is a `while` loop, or it can end early")
        return None
    if ir.find(loop, ir.MBarrierWaitOp):
        remark(loop, "unpipelined loop", "loads may not move across its wait for another partition")
        return None
    if obstacle := loop_obstacle(loop):
        remark(loop, "unpipelined loop", obstacle)
        return None
    loads = []
    for load in wanted:
        if obstacle := _load_obstacle(loop, load, effects):
            remark(load, "unpipelined load", obstacle)
        else:
            loads.append(load)
    if not loads:
        return None

    rings = {
        w.buffer for load in loads if not nonzero_fill(load) for w in direct_writes(load, ring_type(load))
    }
    deferred = deferrable_waits(loop, rings)
    # With no spare slot, a copy starts only when the iteration has read its own; alone, it overlaps nothing.
    has_late_mmas = any(isinstance(op, ir.TCMMAOp) for ring in rings for op in accesses_to(ring))
    operands = [ring for ring in rings if any(isinstance(op, ir.DotLike) for op in accesses_to(ring))]
    read_late = (
        bool(deferred)
        or has_late_mmas
        or (len(operands) == len(loads) and any(map(_is_long, ir.find(loop, ir.WaitDotsOp))))
    )

    def behind(users: list[Load]) -> list[ir.LoadOp]:
        inputs, _ = slice_of(loop, [value for load in users for value in inputs_of(load)])
        return [op for op in inputs if isinstance(op, ir.LoadOp)]

    others = [load for load in tiles if load not in wanted and is_small(load) and load not in behind(loads)]
    loads = [
        load
        for load in tiles
        if load in loads or (load in others and not _load_obstacle(loop, load, effects))
    ]
    indices = [load for load in behind(loads) if is_small(load)]
    loads = [load for load in loads if load not in indices]
    is_indirect = any(behind([load]) for load in loads if not is_small(load))
    spare = read_late or (depth == 1 and sum(map(_bytes_of, loads)) <= _spare_bytes(loop))
    depth = max(1, depth - is_indirect)  # The indices take one of the stages.
    depth = max(1, min(depth, (trips_of(loop) or depth + spare) - spare))  # A further slot would stay empty.
    staged = [load for load in loads if not nonzero_fill(load) and direct_writes(load, ring_type(load))]
    return Schedule(loop, loads, indices, depth, depth + spare, deferred, has_late_mmas, staged)


def _spare_bytes(loop: ir.ForOp) -> int:
    """Where warps multiply small tiles themselves, further resident blocks hide a copy as well as a slot."""
    results = sum(math.prod(ir.shape_of(dot.result)) for dot in ir.find(loop, ir.MMAOp))
    has_many_blocks = 0 < results < _LARGE_RESULTS * partition_of(loop).num_threads
    return _SMALL_SLOT_BYTES if has_many_blocks else _SPARE_SLOT_BYTES


def _is_long(wait: ir.WaitDotsOp) -> bool:
    """A narrow dot is over too soon for a slot to be worth spending on what runs beside it."""
    return ir.shape_of(wait.result)[-1] > _NARROW_DOT


def _is_zero(value: ir.Value) -> bool:
    """In all of its bits. Conversions keep that so."""
    while isinstance(
        op := ir.producer_of(value),
        (ir.FloatConversion, ir.FloatToIntOp, ir.IntToFloat, ir.Resize, ir.ShapeOp),
    ):
        value = op.source
    return str(ir.constant_of(value)) in ("0", "0.0")


def nonzero_fill(load: Load) -> tuple[ir.Value, ir.Value] | None:
    """Its mask and `other`, unless masked-off lanes give the zeros that a copy leaves there."""
    if isinstance(load, ir.ViewLoadOp) or (mask := load.mask) is None or (other := load.other) is None:
        return None
    return None if _is_zero(other) else (mask, other)
