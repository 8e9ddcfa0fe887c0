"""A dot of a few rows, as in decoding. Each element of B is used at once, so packing would cost the most.

B is read along whichever axis is contiguous. Along N, a row of the result gathers multiples of B's rows.
Along K, each element of the result is a vector of partial sums, whose lanes are added at the end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tegula import ir
from tegula.backends.cpu import microkernel
from tegula.backends.cpu.code import Int, vector_type, width_of
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Varying, dense
from tegula.backends.cpu.live_extents import live_depth, live_result
from tegula.backends.cpu.moves import Conversion
from tegula.backends.cpu.nests import Nest, in_versions, vector_width
from tegula.backends.cpu.scratch import Held

_CHAINS = 4  # For each row, which hides the latency of a multiply-add.
_PADDED_ROWS = 64


def _lanes(kernel: KernelState, op: ir.DotOp) -> int:
    return kernel.code.machine.vector_bytes // ir.size_of(ir.element_of(op.result))


def _runs_along_k(kernel: KernelState, op: ir.DotOp) -> bool:
    return kernel.natural_axis(op.b) == len(ir.shape_of(op.b)) - 2


def is_thin(kernel: KernelState, op: ir.DotOp, rows: int) -> bool:
    """Whether the chains of so many rows fit in half of the registers."""
    fits = 2 * rows * _CHAINS <= kernel.code.machine.vector_registers
    return fits and _has_whole_vectors(kernel, op)


def may_have_one_row(kernel: KernelState, op: ir.DotOp) -> bool:
    """Whether it is as low as the tiles to which a GPU's kernel pads a single row."""
    return ir.shape_of(op.a)[-2] <= _PADDED_ROWS and _has_whole_vectors(kernel, op)


def _has_whole_vectors(kernel: KernelState, op: ir.DotOp) -> bool:
    return ir.shape_of(op.a)[-1] % _lanes(kernel, op) == 0 or not _runs_along_k(kernel, op)


@dataclass
class ThinDot:
    """Adds to `height` rows of `result`. A lies at `rows`, contiguous along K and of the result's type."""

    kernel: KernelState
    op: ir.DotOp
    rows: ir.Value
    strides: list[Int]
    convert: Conversion | None
    result: Held
    height: int

    def __post_init__(self) -> None:
        self._code, self._total = self.kernel.code, ir.element_of(self.op.result)
        *self._batches, self._depth, self._width = ir.shape_of(self.op.b)
        self._lanes = _lanes(self.kernel, self.op)
        self._k_axis, self._n_axis = len(self._batches), len(self._batches) + 1
        self._live_depth = live_depth(self.kernel, self.op)
        self._live_columns = live_result(self.kernel, self.op)[-1]

    def emit(self) -> None:
        matrix = self._along_k if _runs_along_k(self.kernel, self.op) else self._along_n

        def build(nest: Nest) -> None:
            nest.rows(ir.shape_of(self.op.b), [self._k_axis, self._n_axis], lambda at: matrix(nest, at))

        in_versions(self.kernel, [self.op.b], build)

    def _step(
        self, nest: Nest, at: list[Index], k: Int, width: int, totals: list[ir.Value]
    ) -> list[ir.Value]:
        """Multiplies B's vectors `at` by `width` elements of each row, or by one for a width of 0."""
        code, arithmetic = self._code, microkernel.Arithmetic(self._total, self._total, "")
        right = [nest.dense(self.op.b, index) for index in at]
        right = list(map(self.convert, right)) if self.convert else right
        remaining, updated = iter(totals), []
        for row in range(self.height):
            offset: Int = 0
            for position, stride in zip((*at[0].coordinates[:-2], row, k), self.strides, strict=True):
                offset = code.add(offset, code.mul(position, stride))
            left = code.load(code.pointer(offset, self.rows), self._total, width)
            left = left if width else code.splat(left, at[0].width)
            updated += [microkernel.accumulate(code, arithmetic, next(remaining), left, x, 0) for x in right]
        return updated

    def _prefetch(self, matrix: Index, step: Int, steps: int) -> None:
        first = self._code.mul(matrix.coordinates[0], steps) if self._batches else 0
        for rows in self.kernel.prefetcher.in_dot(
            self.op, self._code.add(first, step), steps * math.prod(self._batches), None
        ):
            rows.fetch(self._code)

    def _read_result(self, index: Index) -> ir.Value:
        return dense(self._code, self.kernel.scratch.read(self.result, index), index.width)

    def _along_n(self, nest: Nest, matrix: Index) -> None:
        code, k_axis = self._code, self._k_axis
        chains = 2 * _CHAINS if self.height == 1 else _CHAINS
        span = max(vector_width(self._width, self._lanes), 1) * chains
        steps = -(-self._width // span) * self._depth

        def columns(at: list[Index]) -> None:
            cells = [index.moved(k_axis, row) for row in range(self.height) for index in at]
            done = code.mul(code.div(at[0].coordinates[-1], span), self._depth)

            def step(k: Int, totals: list[ir.Value]) -> list[ir.Value]:
                self._prefetch(matrix, code.add(done, k), steps)
                return self._step(nest, [index.moved(k_axis, k) for index in at], k, 0, totals)

            totals = nest.loop(0, self._live_depth, 1, step, list(map(self._read_result, cells)))
            for cell, total in zip(cells, totals, strict=True):
                self.kernel.scratch.write(self.result, cell, Varying(total))

        nest.vectors(matrix, self._n_axis, self._width, self._lanes, columns, chains, self._live_columns)

    def _along_k(self, nest: Nest, matrix: Index) -> None:
        code, lanes, k_axis, n_axis = self._code, self._lanes, self._k_axis, self._n_axis
        count = math.gcd(self._width, _CHAINS, lanes)

        def columns(first: Int, _: object) -> None:
            self._prefetch(matrix, code.div(first, count), self._width // count)
            tops = [matrix.moved(n_axis, code.add(first, column)) for column in range(count)]

            def step(k: Int, totals: list[ir.Value]) -> list[ir.Value]:
                return self._step(
                    nest, [nest.vector(x, k_axis, k, lanes, lanes) for x in tops], k, lanes, totals
                )

            zeros = [code.constant(0, vector_type(self._total, lanes))] * (self.height * count)
            totals = nest.loop(0, self._live_depth, lanes, step, zeros)
            for row in range(self.height):
                cell = nest.vector(matrix.moved(k_axis, row), n_axis, first, count, count)
                sums = self._sum_lanes(totals[row * count : (row + 1) * count])
                self.kernel.scratch.write(
                    self.result, cell, Varying(self._add(self._read_result(cell), sums))
                )

        nest.loop(0, self._live_columns, count, columns)

    def _add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._code.op(ir.AddFOp if ir.is_float(self._total) else ir.AddIOp, a, b)

    def _sum_lanes(self, vectors: list[ir.Value]) -> ir.Value:
        """The sum of each vector's lanes, as one lane of the result."""
        code, count, lanes = self._code, len(vectors), width_of(vectors[0])
        # Each round merges pairs, after which lane i holds a part of the sum of vector i % (2 * bit).
        for bit in (1 << level for level in range(count.bit_length() - 1)):
            own = [lanes + lane if lane & bit else lane for lane in range(lanes)]
            other = [pick ^ bit for pick in own]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._add(code.shuffle(a, b, own), code.shuffle(a, b, other)) for a, b in pairs]
        (total,) = vectors
        while (half := width_of(total) // 2) >= count:
            total = self._add(*(code.shuffle(total, total, range(at, at + half)) for at in (0, half)))
        return total
