"""Gives each role a partition, with its own operations and a copy of all that they depend on."""

from __future__ import annotations

from collections.abc import Mapping

from tegula import ir
from tegula.backends.gpu.chips import Chip
from tegula.backends.gpu.configuration import chip_of
from tegula.backends.gpu.marks import ROLE
from tegula.backends.gpu.passes.specialization.dependences import Dependences
from tegula.backends.gpu.passes.specialization.roles import Role, is_for_every_role, role_of

_SCALAR_REGISTERS, _COPYING_REGISTERS = 40, 72
"""For a role of one warp and of several: the fewest with which ptxas spilt in none of `bench.sass`'s rows."""


def _registers(chip: Chip, warps: Mapping[Role, int]) -> dict[Role, int]:
    """The consumer gets all that the others can spare. Nothing moves if it could have no more."""
    group, consumer = chip.group_warps, warps[Role.CONSUMER]
    helpers = {role: count for role, count in warps.items() if role != Role.CONSUMER}
    groups = -(-sum(warps.values()) // group)
    start, most = chip.register_budget(groups * group) // 8 * 8, chip.thread_registers // 8 * 8
    if not chip.moves_registers or start >= most or consumer % group:
        return {}
    own = {role: _SCALAR_REGISTERS if count == 1 else _COPYING_REGISTERS for role, count in helpers.items()}
    left = start * groups - sum(set(own.values()))  # The roles of one warp share a group.
    return own | {Role.CONSUMER: min(most, left // (consumer // group) // 8 * 8)}


def _has_effect(op: ir.Operation) -> bool:
    if isinstance(op, ir.LoadOp):
        return op.is_volatile
    return not op.is_pure and not isinstance(op, (ir.ControlFlow, ir.AllocOp, ir.TensorMapOp))


def _keep(block: ir.Block, needed: set[ir.Operation]) -> None:
    """What only a loop or a branch still hands on becomes poison, and `simplify` then drops it."""
    for op in reversed(ir.operations_of(block)[:-1]):
        if op not in needed:
            for result in filter(ir.users_of, op.results):
                result.replace_all_uses_with(ir.Builder(op).op(ir.PoisonOp, type=result.type))
            op.erase()
        elif isinstance(op, ir.ControlFlow):
            for inner in reversed(op.blocks):
                _keep(inner, needed)


def split(kernel: ir.FuncOp, first: ir.Operation, warps: Mapping[Role, int]) -> list[ir.PartitionOp]:
    """All from `first` on goes into the partitions."""
    *ops, end = ir.operations_of(kernel.body)
    ops, registers, partitions = ops[ops.index(first) :], _registers(chip_of(kernel), warps), []
    for role, count in warps.items():
        builder = ir.Builder(end, kernel.location)
        attributes = {"num_warps": count, "registers": registers.get(role)}
        partitions.append(partition := builder.create(ir.PartitionOp, attributes=attributes, regions=1))
        renamed: dict[ir.Value, ir.Value] = {}
        with builder.at(builder.add_block(partition.regions[0])):
            for op in ops:
                builder.clone(op, renamed)
            builder.create(ir.GpuYieldOp)
        own = [
            op
            for op in ir.walk(partition)
            if _has_effect(op) and (role_of(op) == role or is_for_every_role(op))
        ]
        _keep(partition.body, Dependences(partition).of(own))
        for op in own:
            if ROLE in op.attributes:
                del op.attributes[ROLE]
    for op in reversed(ops):
        op.erase()
    return partitions
