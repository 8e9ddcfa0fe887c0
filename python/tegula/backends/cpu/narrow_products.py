"""Sums of products of narrow numbers, as in `tl.sum(weights.to(tl.int32) * x, 1)`.

The order of a sum is free, so a whole register of narrow elements gives one vector of partial sums:
x86 multiplies bytes or 16-bit integers and adds neighbours at once, and widens bf16 by interleaving zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.bounds import bounds_of
from tegula.backends.cpu.code import vector_type, width_of
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, in_source
from tegula.backends.cpu.nests import Nest

_MULTIPLY_PAIRS = {
    ("i8", 16): "ssse3.pmadd.ub.sw.128",
    ("i8", 32): "avx2.pmadd.ub.sw",
    ("i8", 64): "avx512.pmaddubs.w.512",
    ("i16", 16): "sse2.pmadd.wd",
    ("i16", 32): "avx2.pmadd.wd",
    ("i16", 64): "avx512.pmaddw.d.512",
}
_SMALLEST_REGISTER = 16


class NarrowProducts(NamedTuple):
    span: int
    """The elements that one call of `add` takes."""
    width: int
    """The lanes of the total."""
    add: Callable[[Nest, Index, ir.Value], ir.Value]
    """Adds the elements at an index to a total."""


def find_narrow_products(kernel: KernelState, op: ir.ReduceOp, lanes: int) -> NarrowProducts | None:
    """If `op` is such a sum, and its rows are whole registers."""
    *body, _ = ir.operations_of(op.body)
    if len(op.sources) != 1 or len(body) != 1 or not kernel.code.machine.is_x86:
        return None
    (source,), (addition,) = op.sources, body
    is_sum = set(addition.operands) == set(op.body.arguments) and op.end.values == addition.results
    if not is_sum or op in kernel.plan.written_by or kernel.plan.riders.get(op):
        return None
    finder, size = _Finder(kernel), ir.shape_of(source)[op.axis]
    if isinstance(addition, ir.AddIOp) and ir.element_of(source) == "i32":
        return finder.of_integers(source, size, lanes)
    if isinstance(addition, ir.AddFOp) and ir.element_of(source) == "f32":
        return finder.of_bf16(source, addition, size, lanes)
    return None


def _width(size: int, lanes: int, share: int) -> int | None:
    """The most 32-bit lanes, if each takes a `share` of elements and they divide `size`."""
    while 4 * lanes >= _SMALLEST_REGISTER:
        if size % (lanes * share) == 0:
            return lanes
        lanes //= 2
    return None


class _Finder:
    def __init__(self, kernel: KernelState) -> None:
        self._kernel, self._code = kernel, kernel.code

    def _fused(self, tile: ir.Value) -> ir.Operation | None:
        return None if tile in self._kernel.held else ir.producer_of(tile)

    def _terms(self, tile: ir.Value) -> list[ir.Operation | None]:
        if isinstance(op := self._fused(tile), ir.AddIOp):
            return [*self._terms(op.lhs), *self._terms(op.rhs)]
        return [op]

    def of_bf16(self, tile: ir.Value, addition: ir.Operation, size: int, lanes: int) -> NarrowProducts | None:
        code, lower, product = self._code, self._kernel.elementwise.lower, self._fused(tile)
        if not isinstance(product, ir.MulFOp) or size % (2 * lanes):
            return None
        sources = [self._bf16_source(factor) for factor in product.operands]
        if not any(sources):
            return None
        # x86 interleaves within each 16 bytes.
        halves = [[lane // 4 * 8 + lane % 4 + first for lane in range(lanes)] for first in (0, 4)]

        def half(
            nest: Nest, index: Index, factor: ir.Value, source: ir.Value | None, picks: list[int]
        ) -> ir.Value:
            vector = nest.dense(source or factor, index)
            if source is None:
                return code.shuffle(vector, vector, picks)
            pairs = [at for pick in picks for at in (pick, 2 * lanes + pick)]
            return code.bitcast(
                code.shuffle(code.constant(0, vector.type), vector, pairs), vector_type("f32", lanes)
            )

        def add(nest: Nest, index: Index, total: ir.Value) -> ir.Value:
            for picks in halves:
                factors = [
                    half(nest, index, *pair, picks) for pair in zip(product.operands, sources, strict=True)
                ]
                total = lower(addition, [total, lower(product, factors)])
            return total

        return NarrowProducts(2 * lanes, lanes, add)

    def _bf16_source(self, tile: ir.Value) -> ir.Value | None:
        op = self._fused(tile)
        return op.source if isinstance(op, ir.ExtFOp) and ir.element_of(op.source) == "bf16" else None

    def of_integers(self, tile: ir.Value, size: int, lanes: int) -> NarrowProducts | None:
        terms = self._terms(tile)
        pairs = [(term.lhs, term.rhs) for term in terms if isinstance(term, ir.MulIOp)]
        if len(pairs) < len(terms):
            return None
        bounds = {factor: bounds_of(factor) for pair in pairs for factor in pair}
        # The first of two bytes has no sign, and the sums of neighbours saturate at 16 bits.
        pairs = [(a, b) if bounds[a].fits(8, False) and bounds[b].fits(8) else (b, a) for a, b in pairs]
        are_bytes = all(bounds[a].fits(8, False) and bounds[b].fits(8) for a, b in pairs)
        largest = sum(2 * bounds[a].magnitude * bounds[b].magnitude for a, b in pairs)
        if are_bytes and largest < 1 << 15 and (width := _width(size, lanes, 4)):
            element = "i8"
        elif all(each.fits(16) for each in bounds.values()) and (width := _width(size, lanes, 2)):
            element = "i16"
        else:
            return None

        def add(nest: Nest, index: Index, total: ir.Value) -> ir.Value:
            parts = (
                self._multiply_pairs(*(self._narrow(nest, factor, index, element) for factor in pair))
                for pair in pairs
            )
            sums = functools.reduce(self._code.add, parts)
            if element == "i8":
                sums = self._multiply_pairs(sums, self._code.constant(1, sums.type))
            return self._code.op(ir.AddIOp, total, sums)

        return NarrowProducts(4 * width // ir.size_of(element), width, add)

    def _multiply_pairs(self, a: ir.Value, b: ir.Value) -> ir.Value:
        element, count = ir.element_of(a), width_of(a)
        name = _MULTIPLY_PAIRS[element, count * ir.size_of(element)]
        result = vector_type(f"i{2 * ir.bit_width(element)}", count // 2)
        return self._code.intrinsic(f"llvm.x86.{name}", [a, b], result)

    def _narrow(self, nest: Nest, tile: ir.Value, index: Index, element: str) -> ir.Value:
        """The low bits of `tile`, computed on lanes of `element` as far as that gives the same."""
        code, op, bits = self._code, self._fused(tile), ir.bit_width(element)
        if ir.bit_width(ir.element_of(tile)) > bits:
            if isinstance(op, (ir.ExtSIOp, ir.ExtUIOp)):
                source = nest.dense(op.source, index)
                return code.resize(source, element, signed=isinstance(op, ir.ExtSIOp))
            if isinstance(op, ir.ShapeOp) and source_axes(op) is not None:
                if (inner := in_source(index, op)).axis is not None:
                    return self._narrow(nest, op.source, inner, element)
            elif isinstance(op, (ir.AndIOp, ir.AddIOp, ir.SubIOp)):
                return code.op(type(op), *(self._narrow(nest, x, index, element) for x in op.operands))
            elif isinstance(op, (ir.ShRUIOp, ir.ShRSIOp)):
                places = bounds_of(op.rhs)
                if bounds_of(op.lhs).fits(bits, signed=False) and 0 <= places.low <= places.high < bits:
                    return code.op(ir.ShRUIOp, *(self._narrow(nest, x, index, element) for x in op.operands))
        return code.resize(nest.dense(tile, index), element)
