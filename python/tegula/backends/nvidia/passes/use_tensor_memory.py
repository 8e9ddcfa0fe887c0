"""Gives dots to `tcgen05.mma`, and keeps their results in tensor memory from one dot to the next.

    %sum = scf.for (%total = zeros)          %m = tilegpu.alloc : tmem
      yield tile.dot %a, %b, %total    =>    scf.for: tilegpu.tc_mma %buffer_a, %buffer_b, %m, %not_first
                                             %sum = tilegpu.tmem_load %m

A result, and the values that loops and branches make of it, form a *class* with one matrix. At first each is
stored there just before it is needed and loaded just after it is made, which is right for any classes.
Then `tmem_forwarding` drops the stores of what the matrix already holds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tegula import ir
from tegula.backends.gpu.layouts.encoding import columns_of, tmem_type
from tegula.backends.gpu.layouts.linear import SharedLayout, padded_size
from tegula.backends.gpu.passes.allocate_shared import Block, place
from tegula.backends.gpu.passes.rewriting import holder_in
from tegula.backends.gpu.passes.staging import signs_of, staged
from tegula.backends.gpu.remarks import remark
from tegula.backends.nvidia.architectures import TMEM_COLUMNS
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.fragments import MMA_K_BYTES
from tegula.backends.nvidia.passes.block_scaling import landing_columns
from tegula.backends.nvidia.passes.operands import choose_instruction, is_chained, loaded_source, transposes
from tegula.backends.nvidia.passes.stage_scaled_dots import start_scaled_mma
from tegula.backends.nvidia.passes.tmem_forwarding import forward
from tegula.backends.nvidia.swizzles import row_width, swizzled


@dataclass(eq=False)
class _Class:
    dots: list[ir.DotLike]
    slots: dict[ir.ForOp | ir.IfOp, int] = field(default_factory=dict)
    """Which of its results each loop or branch hands on in the matrix."""

    def ends(self) -> tuple[ir.Operation, ir.Operation]:
        """The first and the last operation that concern it, in the innermost block that holds them all."""
        sites: list[ir.Operation] = [*self.dots, *self.slots]
        blocks = (op.block for op in (sites[0], *sites[0].ancestors()))
        block = next(each for each in blocks if all(holder_in(each, site) for site in sites))
        holders = {holder_in(block, site) for site in sites}
        ops = [op for op in ir.operations_of(block) if op in holders]
        return ops[0], ops[-1]


def _handed_on(op: ir.ForOp | ir.IfOp, slot: int) -> list[ir.Value]:
    return [ir.terminator_of(block).values[slot] for block in op.blocks]


def _branch_for(select: ir.SelectOp) -> None:
    """The folder makes a select of `if done: total = zeros`."""
    values = ir.Builder(select).if_else(select.condition, lambda: [select.if_true], lambda: [select.if_false])
    ir.replace(select, *values)


def _join_classes(kernel: ir.FuncOp, dots: Sequence[ir.DotLike]) -> list[_Class]:
    members = {dot.result: _Class([dot]) for dot in dots}

    def merge(kept: _Class, value: ir.Value) -> None:
        if (other := members.get(value, kept)) is not kept and kept.slots.keys().isdisjoint(other.slots):
            kept.dots, kept.slots = kept.dots + other.dots, kept.slots | other.slots
            members.update({each: kept for each, found in members.items() if found is other})

    count = 0
    while count < (count := len(members)):
        for user in {user for value in members for user in ir.users_of(value)}:
            if isinstance(user, ir.SelectOp) and not ir.shape_of(user.condition):
                _branch_for(user)
        for op in reversed(ir.find(kernel, (ir.ForOp, ir.IfOp))):
            assert isinstance(op, (ir.ForOp, ir.IfOp))
            for slot, result in enumerate(op.results):
                found = next(filter(None, map(members.get, _handed_on(op, slot))), None)
                if found is not None and result not in members and op not in found.slots:
                    found.slots[op], members[result] = slot, found
                    if isinstance(op, ir.ForOp):
                        members[op.carried[slot]] = found
    for dot in dots:
        merge(members[dot.result], dot.accumulator)
    for op, slot in [pair for each in dict.fromkeys(members.values()) for pair in each.slots.items()]:
        for value in [op.initial[slot]] if isinstance(op, ir.ForOp) else _handed_on(op, slot):
            merge(members[op.results[slot]], value)
    return list(dict.fromkeys(members.values()))


def _is_left_computed(dot: ir.DotOp) -> bool:
    """Then it goes from registers to tensor memory, which spares shared memory its traffic."""
    source = loaded_source(dot, dot.a, 1)
    return ir.block_of(dot.a) == dot.block and (is_chained(dot.a) or bool(source and source.is_narrow))


def _fits(kernel: ir.FuncOp, classes: Sequence[_Class], left: Sequence[ir.DotOp]) -> bool:
    times = {op: time for time, op in enumerate(ir.walk(kernel))}

    def block(tile: ir.Value, first: ir.Operation, last: ir.Operation) -> Block:
        size = columns_of(tile)
        return Block(size, size, times[first], max(times[op] for op in (last, *ir.walk(last))))

    blocks = [block(each.dots[0].result, *each.ends()) for each in classes]
    for dot in ir.find(kernel, ir.DotScaledOp):
        size = padded_size(landing_columns(dot))
        blocks.append(Block(size, size, times[dot], times[dot]))
    return place(blocks + [block(dot.a, dot, dot) for dot in left]) <= TMEM_COLUMNS


def _load(builder: ir.Builder, matrix: ir.Value, replaced: ir.Value) -> None:
    replaced.replace_all_uses_with(builder.op(ir.TMemLoadOp, matrix, type=replaced.type))


def _hand_on_in(matrix: ir.Value, op: ir.ForOp | ir.IfOp, slot: int) -> None:
    def store(user: ir.Operation, values: list[ir.Value]) -> list[ir.Value]:
        builder = ir.Builder(user, op.location)
        builder.create(ir.TMemStoreOp, [matrix, values[slot]])
        return [*values[:slot], builder.op(ir.PoisonOp, type=values[slot].type), *values[slot + 1 :]]

    _load(ir.Builder.after(op, op), matrix, op.results[slot])
    if isinstance(op, ir.ForOp):
        op.initial = store(op, op.initial)
        _load(ir.Builder.after(op.index, op), matrix, op.carried[slot])
    for end in map(ir.terminator_of, op.blocks):
        end.values = store(end, end.values)


def _stage(dot: ir.DotLike, value: ir.Value, k_axis: int) -> ir.Value:
    def choose(tile: ir.Value, k_axis: int, axis: int) -> SharedLayout:
        element, shape = ir.element_of(tile), ir.shape_of(tile)
        size = ir.size_of(element)
        if axis != k_axis and not (
            transposes("tcgen05", element) and row_width(shape, size, axis) >= MMA_K_BYTES
        ):
            remark(
                dot, "transposed operand", f"tcgen05 needs this {element} operand to be contiguous along K"
            )
            axis = k_axis
        return swizzled(shape, size, axis)

    return staged(dot, value, k_axis, choose)


def _alloc(place: ir.Operation, tile: ir.Value) -> ir.Value:
    return ir.Builder(place).op(ir.AllocOp, type=tmem_type(tile), slots=1)


def use_tensor_memory(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not architecture_of(kernel).has_tcgen05:
        return
    plain = [dot for dot in ir.find(kernel, ir.DotOp) if choose_instruction(dot) == "tcgen05"]
    dots: list[ir.DotOp | ir.DotScaledOp] = [*plain, *ir.find(kernel, ir.DotScaledOp)]
    if not dots:
        return
    computed = list(filter(_is_left_computed, plain))
    choices = itertools.product(
        [_join_classes(kernel, dots), [_Class([dot]) for dot in dots]], [computed, []]
    )
    classes, left = next(choice for choice in choices if _fits(kernel, *choice))

    matrices = [_alloc(each.ends()[0], each.dots[0].result) for each in classes]
    totals = {dot: matrix for each, matrix in zip(classes, matrices, strict=True) for dot in each.dots}
    plans = [(dot, dot in left, totals[dot]) for dot in dots]
    for each, matrix in zip(classes, matrices, strict=True):
        for op, slot in each.slots.items():
            _hand_on_in(matrix, op, slot)
    for dot, is_computed, total in plans:
        builder = ir.Builder(dot)
        if isinstance(dot, ir.DotScaledOp):
            builder.create(ir.TMemStoreOp, [total, dot.accumulator])
            start_scaled_mma(dot, total, functools.partial(_stage, dot))
        else:
            a = _alloc(dot, dot.a) if is_computed else _stage(dot, dot.a, 1)
            b = _stage(dot, dot.b, 0)
            if is_computed:
                builder.create(ir.TMemStoreOp, [a, dot.a])
            builder.create(ir.TMemStoreOp, [total, dot.accumulator])
            builder.create(ir.TCMMAOp, [a, b, total, builder.constant(1, "i1")], attributes=signs_of(dot))
        _load(builder, total, dot.result)
        dot.erase()
    forward(kernel, matrices)
