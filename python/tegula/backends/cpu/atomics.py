"""Atomics, volatile loads and histograms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tegula import ir
from tegula.backends.cpu import access
from tegula.backends.cpu.code import Int, vector_type, width_of
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Linear, Uniform, Varying, dense
from tegula.backends.cpu.nests import Nest, in_versions
from tegula.backends.cpu.pending_updates import Apply, Combine, PendingUpdates, is_mergeable, lasting_update
from tegula.backends.cpu.prefetch import LINE_BYTES
from tegula.backends.cpu.row_locks import GUARDED_BYTES, row_axis

# The LLVM dialect's numbers for orderings and for updates.
_ORDERINGS = {"relaxed": 2, "acquire": 4, "release": 5, "acq_rel": 6}
_UPDATES = {"xchg": 0, "add": 1, "and": 3, "or": 5, "xor": 6, "max": 7, "min": 8, "umax": 9, "umin": 10}
_FLOAT_UPDATES = {"fadd": ir.AddFOp, "fmax": ir.MaxNumFOp, "fmin": ir.MinNumFOp}
_INTEGER_UPDATES = {
    **{"add": ir.AddIOp, "and": ir.AndIOp, "or": ir.OrIOp, "xor": ir.XOrIOp},
    **{"max": ir.MaxSIOp, "min": ir.MinSIOp, "umax": ir.MaxUIOp, "umin": ir.MinUIOp},
}
_MOST_FETCHED_BYTES = 32 << 10
_SAMPLES = 6


@dataclass
class _Access:
    """Applies a function to each pointer and its elements of `values`, wherever the mask is true."""

    kernel: KernelState
    op: ir.PointerAccess
    values: Sequence[ir.Value]

    def __post_init__(self) -> None:
        self._code, self._shape = self.kernel.code, ir.shape_of(self.op.pointer)
        self._size = ir.size_of(ir.pointee_of(ir.element_of(self.op.pointer)))
        self._target = self.kernel.allocate(self.op.result) if self._shape and ir.is_used(self.op) else None

    def emit(self, apply: Callable[..., Any], width: int = 0, combine: Combine | None = None) -> None:
        """With a `width`, `apply` gets vectors of that many elements wherever they are whole and aligned.

        With a way to `combine` old and given vectors, rows go under locks, if the launch has those.
        """
        kernel, op, has_locks = self.kernel, self.op, self.kernel.locks.apply_to(self.op)

        def guarded(pointer: ir.Value, *inputs: ir.Value) -> Any:
            def under_lock() -> Any:
                with kernel.locks.taking(kernel.scratch) as take:
                    take(self._code.address(pointer))
                    return apply(pointer, *inputs)

            return self._code.choose(has_locks, under_lock, lambda: apply(pointer, *inputs))

        if combine and has_locks is not False and (axis := row_axis(kernel.plan, op)) is not None:
            self._code.if_else(
                has_locks, lambda: self._by_rows(combine, axis), lambda: self._by_instructions(apply, width)
            )
        elif combine and is_mergeable(kernel.plan, op):
            self._merged(combine, guarded, width)
        else:
            self._by_instructions(guarded, width)
        if self._target:
            kernel.held[op.result] = self._target

    def _keep(self, index: Index, olds: list[ir.Value]) -> None:
        for old in olds:
            if self._target:
                self.kernel.scratch.write(self._target, index, Varying(old))
            elif not self._shape:
                self.kernel.scalars[self.op.result] = old

    def _visit(self, nest: Nest, index: Index, apply: Callable[..., Any]) -> None:
        op = self.op
        address, *inputs = (nest.dense(tile, index) for tile in (op.pointer, *self.values))
        active = True if op.mask is None else nest.dense(op.mask, index)
        masked = [nest.dense(op.other, index)] if isinstance(op, ir.LoadOp) and op.other else []

        def skip() -> list[ir.Value]:
            return masked or [self.kernel.elementwise.constant(0, ir.element_of(r), 0) for r in op.results]

        self._keep(
            index, self._code.choose(active, lambda: apply(self._code.pointer(address), *inputs), skip)
        )

    def _one_by_one(self, index: Index, apply: Callable[..., Any]) -> None:
        code, axis = self._code, index.axis or 0
        start, single = index.coordinates[axis], Index(index.coordinates)

        def visit(lane: Int, _: object) -> None:
            at = single.moved(axis, code.add(start, lane))
            is_inside = index.inside is None or code.lane(index.inside, lane)
            code.choose(is_inside, lambda: self._visit(Nest(self.kernel), at, apply))

        code.repeat(0, index.valid or 1, 1, visit)

    def _by_instructions(self, apply: Callable[..., Any], width: int) -> None:
        code, op, nest = self._code, self.op, Nest(self.kernel)

        def visit_vector(index: Index) -> None:
            address = nest.lanes(op.pointer, index)
            if not isinstance(address, Linear) or address.stride != self._size or index.valid < width:
                self._one_by_one(index, apply)
                return
            inputs = [nest.dense(tile, index) for tile in self.values]
            aligned = code.test("eq", code.rem(address.base, self._size * width), 0)
            code.if_else(
                code.all_of([aligned, op.mask is None or code.every_lane(nest.dense(op.mask, index))]),
                lambda: self._keep(index, apply(code.pointer(address.base), *inputs)),
                lambda: self._one_by_one(index, apply),
            )

        if width and (axis := self.kernel.plan.strides.contiguous_axis(op.pointer)) is not None:
            nest.everywhere(self._shape, axis, width, visit_vector)
        else:
            nest.rows(self._shape, (), lambda index: self._visit(nest, index, apply))

    def _merged(self, combine: Combine, apply: Apply, width: int) -> None:
        kernel, element = self.kernel, lowered_element(ir.element_of(self.op.result))
        pending = kernel.pending_updates or PendingUpdates(self._code, kernel.scratch, element)

        def note(pointer: ir.Value, value: ir.Value) -> list[ir.Value]:
            pending.add(pointer, value, combine, apply)
            return [value]

        def merge() -> None:
            self._by_instructions(note, 0)
            if not pending.is_lasting:
                pending.flush(apply)

        count, nest = math.prod(self._shape), Nest(kernel)
        places = (np.unravel_index((count - 1) * n // (_SAMPLES - 1), self._shape) for n in range(_SAMPLES))
        sampled = [nest.dense(self.op.pointer, Index(tuple(map(int, place)))) for place in places]
        self._code.if_else(pending.pays(sampled, count), merge, lambda: self._by_instructions(apply, width))

    def _by_rows(self, combine: Combine, axis: int) -> None:
        kernel, code, op, size = self.kernel, self._code, self.op, self._size
        element, (tile,) = lowered_element(ir.element_of(op.result)), self.values

        def update_one(pointer: ir.Value, value: ir.Value) -> list[ir.Value]:
            take(code.address(pointer))
            old = code.load(pointer, element)
            code.store(pointer, combine(old, value))
            return [old]

        def update(nest: Nest, index: Index) -> None:
            first, is_row = access.as_row(code, nest.lanes(op.pointer, index), size, index.width)
            value, mask = nest.dense(tile, index), nest.mask(op.mask, index) if op.mask else None

            def together() -> None:
                take(first)
                old = dense(code, access.load(code, Linear(first, size), element, index, mask), index.width)
                access.store(code, Linear(first, size), Varying(combine(old, value)), index, mask)
                self._keep(index, [old])

            has_one_lock = code.test(
                "sle", code.rem(first, GUARDED_BYTES), GUARDED_BYTES - size * index.valid
            )
            code.choose(
                code.all_of([is_row, has_one_lock]), together, lambda: self._one_by_one(index, update_one)
            )

        def build(nest: Nest) -> None:
            nest.widening = 1
            nest.everywhere(self._shape, axis, kernel.lanes_for([tile]), partial(update, nest))

        if math.prod(self._shape) * size <= _MOST_FETCHED_BYTES:
            self._prefetch(axis)
            kernel.prefetcher.at_once()
        with kernel.locks.taking(kernel.scratch) as take:
            in_versions(kernel, [], build, [op], axis)

    def _prefetch(self, axis: int) -> None:
        """Each lock would wait for the misses of the row before it."""
        code, nest = self._code, Nest(self.kernel)

        def fetch(address: Int) -> None:
            code.prefetch(code.pointer(address), 3, write=True)

        def along(row: Index) -> None:
            fetch(self.kernel.locks.lock_of(nest.dense(self.op.pointer, row)))
            step = LINE_BYTES // self._size
            nest.loop(
                0,
                self._shape[axis],
                step,
                lambda at, _: fetch(nest.dense(self.op.pointer, row.moved(axis, at))),
            )

        nest.rows(self._shape, [axis], along)


def _bits(element: str) -> str:
    return f"i{8 * ir.size_of(element)}"


def _swap(
    kernel: KernelState, ordering: int, pointer: ir.Value, expected: ir.Value, new: ir.Value
) -> ir.Value:
    bits = ir.element_of(expected)
    on_failure = _ORDERINGS[
        "acquire" if ordering in (_ORDERINGS["acquire"], _ORDERINGS["acq_rel"]) else "relaxed"
    ]
    attributes = {"success_ordering": ordering, "failure_ordering": on_failure}
    pair = kernel.code.op(
        "llvm.cmpxchg", pointer, expected, new, type=f"!llvm.struct<({bits}, i1)>", **attributes
    )
    return kernel.code.op("llvm.extractvalue", pair, type=bits, position=[0])


def _read(kernel: KernelState, pointer: ir.Value, bits: str, ordering: int) -> ir.Value:
    return kernel.code.op("llvm.load", pointer, type=bits, alignment=ir.size_of(bits), ordering=ordering)


def _ways_to_update(kernel: KernelState, op: ir.AtomicRMWOp) -> tuple[Apply, Combine]:
    """In memory, and on values."""
    code, element, kind = kernel.code, ir.element_of(op.result), op.kind
    ordering, held = _ORDERINGS[op.ordering], lowered_element(element)
    wide, convert = "f64" if element == "f64" else "f32", kernel.elementwise.convert

    def combine(old: ir.Value, value: ir.Value) -> ir.Value:
        if kind not in _FLOAT_UPDATES:
            return value if kind == "xchg" else code.op(_INTEGER_UPDATES[kind], old, value)
        new = code.op(_FLOAT_UPDATES[kind], *(convert(x, element, wide) for x in (old, value)))
        return convert(new, wide, element)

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
            new = combine(code.bitcast(state[0], numbers), value)
            found = _swap(kernel, ordering, pointer, state[0], code.bitcast(new, bits))
            return [found, code.compare("ne", found, state[0])]

        # Only a guess, which the swap checks, so it need not be read atomically.
        start = [code.bitcast(code.load(pointer, held, width), bits), code.constant(1, "i1")]
        return [code.bitcast(code.while_loop(start, lambda state: state[1], attempt)[0], numbers)]

    return update_natively if kind in _UPDATES else update_floats, combine


def lower_update(kernel: KernelState, op: ir.AtomicRMWOp) -> None:
    apply, combine = _ways_to_update(kernel, op)
    # A locked instruction costs the same for 16 bytes as for 4.
    is_wide = op.kind not in _UPDATES and "cx16" in kernel.code.machine.features
    per_swap = 16 // ir.size_of(ir.element_of(op.result)) if is_wide else 0
    _Access(kernel, op, [op.value]).emit(apply, per_swap, combine)


@contextmanager
def merging_updates(kernel: KernelState) -> Iterator[None]:
    """Around the loop over programs."""
    if (op := lasting_update(kernel.plan)) is not None:
        element, end = lowered_element(ir.element_of(op.result)), len(kernel.plan.ops)
        kernel.pending_updates = PendingUpdates(kernel.code, kernel.scratch, element, end)
    yield
    if op is not None and kernel.pending_updates:
        kernel.pending_updates.flush(_ways_to_update(kernel, op)[0])


def lower_compare_and_swap(kernel: KernelState, op: ir.AtomicCASOp) -> None:
    code, element = kernel.code, ir.element_of(op.result)
    ordering = _ORDERINGS[op.ordering]

    def swap(pointer: ir.Value, *values: ir.Value) -> list[ir.Value]:
        old = _swap(kernel, ordering, pointer, *(code.bitcast(value, _bits(element)) for value in values))
        return [code.bitcast(old, lowered_element(element))]

    _Access(kernel, op, [op.expected, op.value]).emit(swap)


def lower_ordered_load(kernel: KernelState, op: ir.AtomicLoadOp | ir.LoadOp) -> None:
    """An atomic load, or a volatile one."""
    element = ir.element_of(op.result)
    ordering = _ORDERINGS[op.ordering if isinstance(op, ir.Atomic) else "acquire"]
    _Access(kernel, op, []).emit(
        lambda at: [
            kernel.code.bitcast(_read(kernel, at, _bits(element), ordering), lowered_element(element))
        ],
    )


def lower_ordered_store(kernel: KernelState, op: ir.AtomicStoreOp) -> None:
    code, element = kernel.code, ir.element_of(op.value)
    attributes = {"alignment": ir.size_of(element), "ordering": _ORDERINGS[op.ordering]}

    def write(pointer: ir.Value, value: ir.Value) -> None:
        code.create("llvm.store", [code.bitcast(value, _bits(element)), pointer], attributes=attributes)

    _Access(kernel, op, [op.value]).emit(write)


def lower_histogram(kernel: KernelState, op: ir.HistogramOp) -> None:
    code, scratch, counts = kernel.code, kernel.scratch, kernel.allocate(op.result)
    nest, zero = Nest(kernel), Uniform(kernel.code.constant(0, "i32"))
    nest.everywhere(counts.shape, 0, kernel.lanes_for([]), lambda index: scratch.write(counts, index, zero))

    def count(index: Index) -> None:
        value = nest.dense(op.source, index)

        def increment() -> None:
            cell = scratch.pointer(counts, [code.resize(value, "i64")])
            code.store(cell, code.add(code.load(cell, "i32"), 1))

        code.if_else(code.compare("ult", value, code.constant(counts.shape[0], "i32")), increment)

    nest.rows(ir.shape_of(op.source), (), count)
    kernel.held[op.result] = counts
