"""Operations that go through memory one element at a time: atomics, volatile loads and histograms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.backends.cpu.code import byte_size, vector_type, width_of
from tegula.backends.cpu.elementwise import carrier
from tegula.backends.cpu.kernel_state import Kernel
from tegula.backends.cpu.lanes import Index, Linear, Uniform, Varying
from tegula.backends.cpu.nests import Nest

# The LLVM dialect's numbers for orderings and for updates.
_ORDERINGS = {"relaxed": 2, "acquire": 4, "release": 5, "acq_rel": 6}
_UPDATES = {"xchg": 0, "add": 1, "and": 3, "or": 5, "xor": 6, "max": 7, "min": 8, "umax": 9, "umin": 10}
_FLOAT_UPDATES = {"fadd": "arith.addf", "fmax": "arith.maxnumf", "fmin": "arith.minnumf"}


def _each_element(
    kernel: Kernel, op: ir.Operation, inputs: int, apply: Callable[..., Any], width: int = 0
) -> None:
    """Applies a function to the first `inputs` operands, wherever the mask that follows them is true.

    With a `width`, it gets vectors of that many elements wherever they are whole and aligned in memory.
    """
    code, shape = kernel.code, ir.shape_of(op.operands[0])
    target = kernel.allocate(op.result) if shape and len(op.results) else None

    def keep(index: Index, olds: list[ir.Value]) -> None:
        for old in olds:
            if target:
                kernel.scratch.write(target, index, Varying(old))
            else:
                kernel.scalars[op.result] = old

    def visit(nest: Nest, index: Index) -> None:
        address, *rest = (nest.dense(operand, index) for operand in op.operands)
        values, masking = rest[: inputs - 1], rest[inputs - 1 :]

        def skip() -> list[ir.Value]:
            return masking[1:] or [kernel.elementwise.constant(0, ir.element_of(r), 0) for r in op.results]

        active = masking[0] if masking else True
        keep(index, code.choose(active, lambda: apply(code.pointer(address), *values), skip))

    def visit_vector(nest: Nest, index: Index) -> None:
        address, axis = nest.lanes(op.operands[0], index), index.axis or 0
        rest = [nest.dense(operand, index) for operand in list(op.operands)[1:]]
        size = byte_size(ir.element_of(op.result))

        def one_by_one() -> None:
            start, single = index.coordinates[axis], Index(index.coordinates)
            code.repeat(
                0,
                index.valid or 1,
                1,
                lambda at, _: visit(Nest(kernel), single.moved(axis, code.add(start, at))),
            )

        if not isinstance(address, Linear) or address.stride != size or index.valid < width:
            one_by_one()
            return
        aligned = code.test("eq", code.rem(address.base, size * width), 0)
        whole = code.all_of([aligned, *map(code.every_lane, rest[inputs - 1 :])])
        code.if_else(
            whole, lambda: keep(index, apply(code.pointer(address.base), *rest[: inputs - 1])), one_by_one
        )

    nest, axis = Nest(kernel), kernel.plan.strides.contiguous_axis(op.operands[0])
    if width and axis is not None:
        nest.everywhere(shape, axis, width, lambda index: visit_vector(nest, index))
    else:
        nest.rows(shape, (), lambda index: visit(nest, index))
    if target:
        kernel.held[op.result] = target


def _bits(element: str) -> str:
    return f"i{8 * byte_size(element)}"


def _swap(kernel: Kernel, ordering: int, pointer: ir.Value, expected: ir.Value, new: ir.Value) -> ir.Value:
    bits = ir.element_of(expected)
    on_failure = _ORDERINGS[
        "acquire" if ordering in (_ORDERINGS["acquire"], _ORDERINGS["acq_rel"]) else "relaxed"
    ]
    attributes = {"success_ordering": ordering, "failure_ordering": on_failure}
    pair = kernel.code.op(
        "llvm.cmpxchg", pointer, expected, new, type=f"!llvm.struct<({bits}, i1)>", **attributes
    )
    return kernel.code.op("llvm.extractvalue", pair, type=bits, position=[0])


def _read(kernel: Kernel, pointer: ir.Value, bits: str, ordering: int) -> ir.Value:
    return kernel.code.op("llvm.load", pointer, type=bits, alignment=byte_size(bits), ordering=ordering)


def lower_update(kernel: Kernel, op: ir.Operation) -> None:
    code, element, kind = kernel.code, ir.element_of(op.result), ir.attribute_of(op, "kind")
    ordering, held = _ORDERINGS[ir.attribute_of(op, "ordering")], carrier(element)
    wide, convert = "f64" if element == "f64" else "f32", kernel.elementwise.convert

    def update_natively(pointer: ir.Value, value: ir.Value) -> list[ir.Value]:
        bits = code.bitcast(value, _bits(element))
        old = code.op(
            "llvm.atomicrmw", pointer, bits, type=bits.type, bin_op=_UPDATES[kind], ordering=ordering
        )
        return [code.bitcast(old, held)]

    def update_floats(pointer: ir.Value, value: ir.Value) -> list[ir.Value]:
        width = width_of(value)
        numbers, bits = vector_type(held, width), f"i{ir.bit_width(element) * (width or 1)}"

        def attempt(state: list[ir.Value]) -> list[ir.Value]:
            operands = code.bitcast(state[0], numbers), value
            new = code.op(_FLOAT_UPDATES[kind], *(convert(x, element, wide) for x in operands))
            found = _swap(
                kernel, ordering, pointer, state[0], code.bitcast(convert(new, wide, element), bits)
            )
            return [found, code.compare("ne", found, state[0])]

        # Only a guess, which the swap checks, so it need not be read atomically.
        start = [code.bitcast(code.load(pointer, held, width), bits), code.constant(1, "i1")]
        return [code.bitcast(code.while_loop(start, lambda state: state[1], attempt)[0], numbers)]

    if kind in _UPDATES:
        _each_element(kernel, op, 2, update_natively)
    else:
        # A locked instruction costs the same for 16 bytes as for 4.
        _each_element(
            kernel, op, 2, update_floats, 16 // byte_size(element) if "cx16" in code.machine.features else 0
        )


def lower_compare_and_swap(kernel: Kernel, op: ir.Operation) -> None:
    code, element = kernel.code, ir.element_of(op.result)
    ordering = _ORDERINGS[ir.attribute_of(op, "ordering")]

    def swap(pointer: ir.Value, *values: ir.Value) -> list[ir.Value]:
        old = _swap(kernel, ordering, pointer, *(code.bitcast(value, _bits(element)) for value in values))
        return [code.bitcast(old, carrier(element))]

    _each_element(kernel, op, 3, swap)


def lower_ordered_load(kernel: Kernel, op: ir.Operation) -> None:
    """An atomic load, or a volatile one."""
    element, ordering = ir.element_of(op.result), _ORDERINGS[ir.attribute_of(op, "ordering", "acquire")]
    _each_element(
        kernel,
        op,
        1,
        lambda at: [kernel.code.bitcast(_read(kernel, at, _bits(element), ordering), carrier(element))],
    )


def lower_ordered_store(kernel: Kernel, op: ir.Operation) -> None:
    code, element = kernel.code, ir.element_of(op.operands[1])
    attributes = {"alignment": byte_size(element), "ordering": _ORDERINGS[ir.attribute_of(op, "ordering")]}

    def write(pointer: ir.Value, value: ir.Value) -> None:
        code.create("llvm.store", [code.bitcast(value, _bits(element)), pointer], attributes=attributes)

    _each_element(kernel, op, 2, write)


def lower_histogram(kernel: Kernel, op: ir.Operation) -> None:
    code, scratch, counts = kernel.code, kernel.scratch, kernel.allocate(op.result)
    nest, zero = Nest(kernel), Uniform(kernel.code.constant(0, "i32"))
    nest.everywhere(counts.shape, 0, kernel.lanes_for([]), lambda index: scratch.write(counts, index, zero))

    def count(index: Index) -> None:
        value = nest.dense(op.operands[0], index)

        def increment() -> None:
            cell = scratch.pointer(counts, [code.resize(value, "i64")])
            code.store(cell, code.add(code.load(cell, "i32"), 1))

        code.if_else(code.compare("ult", value, code.constant(counts.shape[0], "i32")), increment)

    nest.rows(ir.shape_of(op.operands[0]), (), count)
    kernel.held[op.result] = counts
