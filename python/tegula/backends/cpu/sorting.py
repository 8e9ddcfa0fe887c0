"""Sorts, merges and top-k. `order-by-keys` leaves only those of signed keys, rising along the last axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, Int
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Uniform
from tegula.backends.cpu.moves import copy, fill
from tegula.backends.cpu.nests import Nest
from tegula.backends.cpu.networks import Network
from tegula.backends.cpu.scratch import Held
from tegula.language.host import next_power_of_2

_VECTORS_PER_TEST = 4
_FEWEST_CANDIDATES = 16
_SMALLEST_GROUP = 4  # With fewer keys for each candidate, sorting all of them is as fast.


def lower_merge(kernel: KernelState, op: ir.BitonicMergeOp) -> None:
    keys = kernel.allocate(op.result)
    fill(kernel, keys, op.source)
    if keys.shape[-1] > 1:
        network = Network(kernel.code, keys.element, keys.shape[-1])
        _each_row(kernel, [keys], network.merge)
    kernel.held[op.result] = keys


def lower_sort(kernel: KernelState, op: ir.SortOp | ir.TopKOp) -> None:
    code, result, size = kernel.code, kernel.allocate(op.result), ir.shape_of(op.source)[-1]
    element, count = result.element, result.shape[-1]
    candidates = max(2 * next_power_of_2(count), _FEWEST_CANDIDATES)
    selects = size >= _SMALLEST_GROUP * candidates
    network = Network(code, element, candidates if selects else max(next_power_of_2(size), 2))
    unit = max(network.size, _VECTORS_PER_TEST * network.width) if selects else network.size
    keys = _padded(kernel, op.source, -(-size // unit) * unit)
    if count == network.size:
        _each_row(kernel, [keys, result], network.sort)
        kernel.held[op.result] = result
        return
    ordered = kernel.scratch.allocate(element, (network.size,))
    selection = _Selection(kernel, network, count, keys.shape[-1], ordered) if selects else None

    def row(source: ir.Value, target: ir.Value) -> None:
        if selection:
            selection.find(source)
        else:
            network.sort(source, kernel.scratch.pointer(ordered))
        _copy_first(code, element, count, kernel.scratch.pointer(ordered), target)

    _each_row(kernel, [keys, result], row)
    kernel.held[op.result] = result


def _padded(kernel: KernelState, source: ir.Value, length: int) -> Held:
    """A copy whose rows are filled up to `length` with the largest key."""
    (*rows, size), element = ir.shape_of(source), ir.element_of(source)
    keys, zeros, ones = kernel.scratch.allocate(element, (*rows, length)), [0] * len(rows), [1] * len(rows)
    if size < length:
        padding = keys.part([*zeros, size], [*ones, 1], (*rows, length - size))
        largest = Uniform(kernel.code.constant((1 << ir.bit_width(element) - 1) - 1, element))
        Nest(kernel).everywhere(
            padding.shape,
            len(rows),
            kernel.lanes_for([]),
            lambda at: kernel.scratch.write(padding, at, largest),
        )
    fill(kernel, replace(keys, shape=(*rows, size)), source)
    return keys


def _each_row(kernel: KernelState, tiles: list[Held], body: Callable[..., None]) -> None:
    rows = math.prod(tiles[0].shape[:-1])
    matrices = [held.reshaped((rows, held.shape[-1])) for held in tiles]
    kernel.code.repeat(
        0, rows, 1, lambda row, _: body(*(kernel.scratch.pointer(x, (row, 0)) for x in matrices))
    )


def _copy_first(code: CpuBuilder, element: str, count: int, source: ir.Value, target: ir.Value) -> None:
    size = ir.size_of(element)
    width = min(code.machine.vector_bytes // size, 1 << count.bit_length() - 1)

    def move(first: Int, _: object) -> None:
        offset = code.mul(code.min(first, count - width), size)
        code.store(code.pointer(offset, target), code.load(code.pointer(offset, source), element, width))

    code.repeat(0, count, width, move)


class _Selection:
    """Finds the `count` least keys of a long row by a threshold, and sorts only those below it.

    The row is dealt into twice that many groups or more. Of their minima, the one of rank `count` has
    enough keys at or below it, and seldom many more. If the candidates run out of room, it is lowered.
    """

    def __init__(self, kernel: KernelState, network: Network, count: int, length: int, ordered: Held) -> None:
        self._kernel, self._code, self._network = kernel, kernel.code, network
        self._count, self._length, self._ordered = count, length, ordered
        self._element, self._width = network.element, network.width
        self._candidates = kernel.scratch.allocate(network.element, (network.size,))

    def find(self, row: ir.Value) -> None:
        """Leaves them at the start of `ordered`."""
        code, scratch, step = self._code, self._kernel.scratch, _VECTORS_PER_TEST * self._width
        self._find_minima(row)
        threshold = self._sort()
        # Keys that equal the threshold are never gathered. These stand in for them.
        Nest(self._kernel).everywhere(
            self._candidates.shape,
            0,
            self._width,
            lambda at: scratch.write(self._candidates, at, Uniform(threshold)),
        )

        def scan(first: Int, state: list[ir.Value]) -> list[ir.Value]:
            vectors, bound = self._read(row, first, _VECTORS_PER_TEST), code.splat(state[0], self._width)
            hit = code.any_lane(code.compare("slt", functools.reduce(code.min, vectors), bound))

            def gather() -> list[ir.Value]:
                below: Int = 0
                for at, vector in enumerate(vectors):
                    bits = code.bitcast(code.compare("slt", vector, bound), f"i{self._width}")
                    below = code.add(below, code.mul(code.resize(bits, "i64", False), 1 << at * self._width))
                return code.while_loop(
                    [below, *state], lambda x: code.test("ne", x[0], 0), lambda x: self._take(row, first, *x)
                )[1:]

            return code.if_else(hit, gather, lambda: state)

        code.repeat(0, self._length, step, scan, [threshold, code.integer(0)])
        self._sort()

    def _read(self, row: ir.Value, first: Int, count: int) -> list[ir.Value]:
        code, size = self._code, ir.size_of(self._element)
        starts = (code.mul(code.add(first, at * self._width), size) for at in range(count))
        return [code.load(code.pointer(start, row), self._element, self._width) for start in starts]

    def _find_minima(self, row: ir.Value) -> None:
        code, groups = self._code, self._network.size
        together = min(_VECTORS_PER_TEST, groups // self._width)

        def strip(first: Int, _: object) -> None:
            def step(at: Int, least: list[ir.Value]) -> list[ir.Value]:
                return list(map(code.min, least, self._read(row, code.add(at, first), together)))

            minima = code.repeat(groups, self._length, groups, step, self._read(row, first, together))
            for at, vector in enumerate(minima):
                place = self._kernel.scratch.pointer(self._candidates, [code.add(first, at * self._width)])
                code.store(place, vector)

        code.repeat(0, groups, together * self._width, strip)

    def _sort(self) -> ir.Value:
        """Sorts the candidates, and returns the one of rank `count`."""
        pointer = self._kernel.scratch.pointer
        self._network.sort(pointer(self._candidates), pointer(self._ordered))
        return self._code.load(pointer(self._ordered, [self._count - 1]), self._element)

    def _take(
        self, row: ir.Value, first: Int, below: ir.Value, threshold: ir.Value, taken: ir.Value
    ) -> list[ir.Value]:
        """Makes a candidate of the key that the lowest bit of `below` stands for."""
        code = self._code

        def keep_the_best() -> list[ir.Value]:
            lowered = self._sort()
            copy(self._kernel, self._candidates, self._ordered)
            return [lowered, code.integer(self._count)]

        position = code.add(first, code.op(ir.CountTrailingZerosOp, below))
        key = code.load(code.step(row, position, self._element), self._element)
        code.store(self._kernel.scratch.pointer(self._candidates, [taken]), key)
        taken = code.add(taken, 1)
        state = code.if_else(
            code.test("eq", taken, self._network.size), keep_the_best, lambda: [threshold, taken]
        )
        return [code.op(ir.AndIOp, below, code.sub(below, 1)), *state]
