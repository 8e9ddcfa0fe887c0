"""Loads, stores and asynchronous copies of global memory, as wide as layout and alignment allow."""

from __future__ import annotations

import itertools

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, span
from tegula.backends.gpu.layouts.encoding import contents_of
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.marks import OWNED, VECTOR
from tegula.backends.gpu.passes.rewriting import is_volatile
from tegula.backends.nvidia.chip import UNIFORM
from tegula.backends.nvidia.lowering.buffers import starts_of
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile, split_address, type_of
from tegula.backends.nvidia.lowering.scalars import word_form
from tegula.backends.nvidia.lowering.transfers import Addresses


def vector_of(op: ir.PointerAccess, layout: RegisterLayout) -> list[int]:
    """The registers of one access, relative to its first."""
    axis, length = ir.attribute_of(op, VECTOR, (0, 1))
    return (
        [layout.positions.step(axis, i) for i in range(layout.vector_length(axis, length))]
        if length > 1
        else [0]
    )


def mask_tile(kernel: GpuKernel, op: ir.PointerAccess) -> Tile | None:
    return None if (mask := op.mask) is None else kernel.tiles[mask]


def is_active(kernel: GpuKernel, layout: RegisterLayout, register: int, mask: Tile | None) -> Reg:
    inside = kernel.is_inside(layout, register)
    return inside if mask is None or inside.number == 0 else kernel.code.both(inside, mask[register])


def _qualifiers(op: ir.PlainAccess) -> str:
    if is_volatile(op):
        return ".volatile.global"
    cache, eviction = op.cache, op.eviction
    # PTX takes one or the other.
    return f".global.{cache}" if cache else f".global.L1::{eviction}" if eviction else ".global"


def _load(kernel: GpuKernel, op: ir.LoadOp) -> Tile:
    pointer, mask = kernel.tiles[op.pointer], mask_tile(kernel, op)
    other = None if op.other is None else kernel.tiles[op.other]
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    vector = vector_of(op, layout)
    suffix, words = word_form(type, len(vector))
    opcode = f"ld{_qualifiers(op)}{suffix} {operand_list(0, len(words))}"
    takes_part = kernel.is_owner(layout) if OWNED in op.attributes else code.constant(1, "i1")
    result: Tile = {}
    done: dict[tuple[Reg, ...], list[Reg]] = {}
    for first in (register for register in layout.registers if not register & vector[-1]):
        fill = code.to_words([other[first | i] if other else code.constant(0, type) for i in vector])
        key = pointer[first], code.both(takes_part, is_active(kernel, layout, first, mask)), *fill
        if key not in done:
            base, address = split_address(key[0], len(words))
            loaded = kernel.guarded(key[1], f"{opcode}, {address};", words, base, otherwise=fill)
            done[key] = code.from_words(loaded, type, len(vector))
        result.update(zip((first | i for i in vector), done[key], strict=True))
    if UNIFORM in op.attributes:
        return {0: code.shuffle("idx", result[0], code.constant(0))}
    return result


def _store(kernel: GpuKernel, op: ir.StoreOp) -> None:
    pointer, value, mask = kernel.tiles[op.pointer], kernel.tiles[op.value], mask_tile(kernel, op)
    code, layout = kernel.code, kernel.layout_of(op.pointer)
    vector = vector_of(op, layout)
    suffix, words = word_form(type_of(op.value), len(vector))
    opcode = f"st{_qualifiers(op)}{suffix}"
    for first in (register for register in layout.registers if not register & vector[-1]):
        base, address = split_address(pointer[first], 0)
        active = code.both(kernel.is_owner(layout), is_active(kernel, layout, first, mask))
        data = code.to_words([value[first | i] for i in vector])
        kernel.guarded(active, f"{opcode} {address}, {operand_list(1, len(words))};", [], base, *data)


def _copy(kernel: GpuKernel, op: ir.CopyOp) -> None:
    pointer, mask = kernel.tiles[op.pointer], mask_tile(kernel, op)
    code, layout = kernel.code, kernel.layout_of(op.pointer)
    element, memory = contents_of(op.buffer)
    vector = vector_of(op, layout)
    size = len(vector) * ir.size_of(element)
    places = [
        Addresses(kernel, memory, ir.size_of(element), x, layout.threads)
        for x in starts_of(kernel, op.buffer)
    ]
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    for addresses, first in itertools.product(places, span(bits_of(layout.register_mask & ~vector[-1]))):
        to, destination = split_address(addresses.of(first), 0)
        start, source = split_address(pointer.get(first, pointer[0]), 1)
        ignored = code.negate(is_active(kernel, layout, first, mask))
        if ignored.number is None:
            kernel.guarded(
                kernel.is_owner(layout),
                f"{opcode} {destination}, {source}, {size}, $2;",
                [],
                to,
                start,
                ignored,
            )
        else:
            taken = ", 0" if ignored.number else ""
            kernel.guarded(
                kernel.is_owner(layout), f"{opcode} {destination}, {source}, {size}{taken};", [], to, start
            )


def _commit(kernel: GpuKernel, op: ir.CommitOp) -> None:
    kernel.code.assembly("cp.async.commit_group;", [])


def _wait(kernel: GpuKernel, op: ir.WaitCopiesOp) -> None:
    kernel.code.assembly(f"cp.async.wait_group {op.pending};", [])


RULES: Rules = {
    ir.LoadOp: _load,
    ir.StoreOp: _store,
    ir.CopyOp: _copy,
    ir.CommitOp: _commit,
    ir.WaitCopiesOp: _wait,
}
