"""Loads, stores and asynchronous copies of global memory, as wide as layout and alignment allow."""

from __future__ import annotations

from tegula import ir
from tegula.backends.nvidia.configuration import RUN
from tegula.backends.nvidia.layouts.encoding import contents_of, size_of
from tegula.backends.nvidia.layouts.linear import Layout, bits_of, span
from tegula.backends.nvidia.lowering.emitter import Reg, operand_list
from tegula.backends.nvidia.lowering.kernel import Kernel, Rule, Tile, split_address, type_of
from tegula.backends.nvidia.lowering.scalars import word_form
from tegula.backends.nvidia.lowering.transfers import Addresses, from_owners


def vector_of(op: ir.Operation, layout: Layout) -> list[int]:
    """The registers of one access, relative to its first."""
    axis, run = ir.attribute_of(op, RUN, (0, 1))
    return [layout.positions.step(axis, i) for i in range(layout.run(axis, run))] if run > 1 else [0]


def is_active(kernel: Kernel, layout: Layout, register: int, mask: Tile | None) -> Reg:
    inside = kernel.is_inside(layout, register)
    return inside if mask is None or inside.number == 0 else kernel.code.both(inside, mask[register])


def _qualifiers(op: ir.Operation) -> str:
    if "is_volatile" in op.attributes:
        return ".volatile.global"
    cache, eviction = ir.attribute_of(op, "cache"), ir.attribute_of(op, "eviction")
    # PTX takes one or the other.
    return f".global.{cache}" if cache else f".global.L1::{eviction}" if eviction else ".global"


def _load(
    kernel: Kernel, op: ir.Operation, pointer: Tile, mask: Tile | None = None, other: Tile | None = None
) -> Tile:
    code, layout, type = kernel.code, kernel.layout_of(op.result), type_of(op.result)
    vector = vector_of(op, layout)
    suffix, words = word_form(type, len(vector))
    opcode = f"ld{_qualifiers(op)}{suffix} {operand_list(0, len(words))}"
    result: Tile = {}
    done: dict[tuple[Reg, ...], list[Reg]] = {}
    for first in (register for register in layout.registers if not register & vector[-1]):
        fill = code.to_words([other[first | i] if other else code.constant(0, type) for i in vector])
        key = pointer[first], is_active(kernel, layout, first, mask), *fill
        if key not in done:
            base, address = split_address(key[0], len(words))
            loaded = kernel.guarded(key[1], f"{opcode}, {address};", words, base, otherwise=fill)
            done[key] = code.from_words(loaded, type, len(vector))
        result.update(zip((first | i for i in vector), done[key], strict=True))
    return from_owners(kernel, op, result)


def _store(kernel: Kernel, op: ir.Operation, pointer: Tile, value: Tile, mask: Tile | None = None) -> None:
    code, layout = kernel.code, kernel.layout_of(op.operands[0])
    vector = vector_of(op, layout)
    suffix, words = word_form(type_of(op.operands[1]), len(vector))
    opcode = f"st{_qualifiers(op)}{suffix}"
    for first in (register for register in layout.registers if not register & vector[-1]):
        base, address = split_address(pointer[first], 0)
        active = code.both(kernel.is_owner(layout), is_active(kernel, layout, first, mask))
        data = code.to_words([value[first | i] for i in vector])
        kernel.guarded(active, f"{opcode} {address}, {operand_list(1, len(words))};", [], base, *data)


def _copy(kernel: Kernel, op: ir.Operation, pointer: Tile, mask: Tile, buffer: Tile) -> None:
    code, layout = kernel.code, kernel.layout_of(op.operands[0])
    element, memory = contents_of(op.operands[2])
    vector = vector_of(op, layout)
    size = len(vector) * size_of(element)
    addresses = Addresses(kernel, memory, size_of(element), buffer[0], layout.threads)
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    for first in span(bits_of(layout.register_mask & ~vector[-1])):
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


def _commit(kernel: Kernel, op: ir.Operation) -> None:
    kernel.code.assembly("cp.async.commit_group;", [])


def _wait(kernel: Kernel, op: ir.Operation, *buffers: Tile) -> None:
    kernel.code.assembly(f"cp.async.wait_group {ir.attribute_of(op, 'pending')};", [])


RULES: dict[str, Rule] = {
    "tile.load": _load,
    "tile.store": _store,
    "tilegpu.copy": _copy,
    "tilegpu.commit": _commit,
    "tilegpu.wait_copies": _wait,
}
