"""Loop nests over a tile, and the evaluation of fused tiles inside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu import access
from tegula.backends.cpu.bounds import bounds_of
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.elementwise import lowered_element
from tegula.backends.cpu.interior import Interior
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import (
    Index,
    LaneValues,
    Linear,
    Scattered,
    Uniform,
    Varying,
    dense,
    in_source,
    symbolic,
)
from tegula.backends.cpu.runs import Runs
from tegula.backends.cpu.scratch import Held
from tegula.backends.cpu.splits import Split, bit_split_of, flipped_lanes, split_lanes
from tegula.backends.cpu.stretches import SHORT_ROW, Stretches


@dataclass
class _Level:
    """The body of one loop, or what surrounds the nest."""

    inner_loop: ir.Operation | None = None
    results: dict[tuple[ir.Value, Index], LaneValues] = field(default_factory=dict)


def vector_width(size: int, lanes: int) -> int:
    """Lanes for an axis of `size` elements: no more than cover it, and 0 for a scalar."""
    return 0 if size == 1 else min(lanes, 1 << (size - 1).bit_length())


class Nest:
    """One version of a nest. Each fused value is computed once, in the outermost loop that can hold it."""

    def __init__(
        self,
        kernel: KernelState,
        interior: Interior | None = None,
        runs: Runs | None = None,
        stretches: Stretches | None = None,
    ) -> None:
        self.kernel = kernel
        self.code = kernel.code
        self.interior = interior
        self.runs = runs
        self.stretches = stretches
        self.widening = 1
        """A factor for the lanes of a vector along the rows."""
        self._known_masks: dict[tuple[ir.Value, Index], bool] = {}
        self.corners: dict[ir.Value, tuple[ir.Value, list[Int]]] = {}
        """For some tiles of pointers, the first address and the strides in bytes."""
        self._run_start: Int = 0
        self._splits: dict[tuple[ir.Value, Index], Split] = {}
        """Those that the present run was cut for, by the tile and where in it the run starts."""
        self._steady: Container[tuple[ir.Value, Index]] = ()
        self._true_masks: Container[tuple[ir.Value, Index]] = ()
        self._levels = [_Level()]
        self._depths: dict[ir.Value, int] = {}

    def loop(
        self, start: Int, stop: Int, step: int, body: Callable[..., Any], initial: Sequence[Any] = ()
    ) -> Any:
        """Like `CpuBuilder.repeat`, for a loop whose index becomes a coordinate."""

        def enter(coordinate: Int, carried: list[ir.Value]) -> Any:
            if isinstance(coordinate, int):
                return body(coordinate, carried)
            with self._inside(coordinate):
                return body(coordinate, carried)

        return self.code.repeat(start, stop, step, enter, initial)

    def along(
        self,
        rows: Sequence[Index],
        axis: int,
        bounds: tuple[int, Int, int],
        body: Callable[..., Any],
        initial: Sequence[Any] = (),
        is_trimmed: bool = False,
    ) -> Any:
        """A `loop` along some rows, by stretches if it can. One that `is_trimmed` ends with its mask."""
        if not self.stretches or self.stretches.axis != axis:
            return self.loop(*bounds, body, initial)
        first, middle, last = parts = list(self.stretches.along(rows, *bounds, self.dense))
        if is_trimmed and not self.stretches.joins:
            parts = [first, middle._replace(stop=last.stop)]
        for start, stop, self._known_masks in parts:
            initial = self.loop(start, stop, bounds[2], body, initial)
        self._known_masks = {}
        return initial

    @contextmanager
    def _inside(self, coordinate: ir.Value) -> Iterator[None]:
        """Around the body of the loop whose argument is `coordinate`."""
        self._levels[-1].inner_loop = ir.holder_of(ir.block_of(coordinate))
        self._depths[coordinate] = len(self._levels)
        self._levels.append(_Level())
        yield
        self._levels.pop()
        self._levels[-1].inner_loop = None

    def rows(self, shape: Sequence[Int], skipped: Iterable[int | None], body: Callable[[Index], Any]) -> None:
        """Loops over every axis but the `skipped` ones, whose coordinates stay 0."""
        axes = [axis for axis in range(len(shape)) if axis not in skipped]

        def descend(index: Index, remaining: list[int]) -> None:
            if not remaining:
                body(index)
                return
            axis, *rest = remaining
            self.loop(0, shape[axis], 1, lambda at, _: descend(index.moved(axis, at), rest))

        descend(Index((0,) * len(shape)), axes)

    def vectors(
        self,
        row: Index,
        axis: int,
        size: int,
        lanes: int,
        body: Callable[[list[Index]], Any],
        together: int = 1,
        live: Int = None,
    ) -> None:
        """Loops along one axis, handing `body` up to `together` neighbouring vectors at a time."""
        width = vector_width(size, lanes)
        step = max(width, 1) * together
        whole = size - size % step

        def run(start: Int, count: int) -> None:
            body(
                [
                    self.vector(row, axis, self.code.add(start, at), width, count - at)
                    for at in range(0, count, width or 1)
                ]
            )

        is_trimmed = live is not None and not (isinstance(live, int) and live == size)
        bounds = 0, self.code.min(whole, live) if is_trimmed else whole, step
        self.along([row], axis, bounds, lambda start, _: run(start, step), is_trimmed=is_trimmed)
        if whole < size:
            run(whole, size - whole)

    @staticmethod
    def vector(row: Index, axis: int, start: Int, width: int, count: int) -> Index:
        index = row.moved(axis, start)
        return Index(index.coordinates, axis, width, min(count, width)) if width else index

    def everywhere(
        self,
        shape: Sequence[int],
        axis: int | None,
        lanes: int,
        body: Callable[[Index], Any],
        live: Sequence[Int] = (),
    ) -> None:
        """Calls `body` for each vector along `axis`, or with no axis for each element.

        Vectors past the `live` sizes may be left out.
        """
        live = live or shape
        if axis is None:
            self.rows(live, (), body)
            return

        def along(row: Index) -> None:
            if self.runs:
                self._by_runs(self.runs, row, shape[axis], vector_width(shape[axis], lanes), body)
            else:
                self.vectors(
                    row, axis, shape[axis], lanes * self.widening, lambda at: body(at[0]), live=live[axis]
                )

        self.rows(live, [axis], along)

    def _by_runs(self, runs: Runs, row: Index, size: int, width: int, body: Callable[[Index], Any]) -> None:
        code, axis = self.code, runs.axis

        def run(start: ir.Value) -> ir.Value:
            origin = row.moved(axis, start)
            self._run_start, self._splits = start, runs.splits_from(origin)
            self._steady = runs.steady_from(origin)
            is_wanted, length = runs.guarded(origin, size, self.dense)
            end = code.min(size, code.add(start, code.min(length, runs.length(origin, size, self.dense))))
            first, last = (code.add(start, distance) for distance in runs.unmasked(origin, size, self.dense))
            last = code.sub(code.min(last, end), width)

            def visit(at: ir.Value, is_masked: bool, width: int = width) -> list[ir.Value]:
                index = self.vector(row, axis, at, width, width)
                if is_masked:
                    left = code.splat(code.resize(code.sub(end, at), "i32"), width)
                    index = index._replace(
                        inside=code.compare("slt", code.numbers(range(width), "i32"), left)
                    )
                self._true_masks = runs.guards_from(origin) | ({} if is_masked else runs.bounds_from(origin))
                with self._inside(at):
                    body(index)
                return [code.add(at, width)]

            def step(state: list[ir.Value]) -> list[ir.Value]:
                (at,) = state

                def plain() -> list[ir.Value]:
                    has_two = runs.is_widened and code.test("sle", code.add(at, width), last)
                    return code.choose(has_two, lambda: visit(at, False, 2 * width), lambda: visit(at, False))

                is_plain = code.all_of([code.test("sle", first, at), code.test("sle", at, last)])
                return code.if_else(is_plain, plain, lambda: visit(at, True))

            wanted = end if is_wanted is True else code.select(is_wanted, end, start)
            code.while_loop([start], lambda state: code.test("slt", state[0], wanted), step)
            return end

        def advance(state: list[ir.Value]) -> list[ir.Value]:
            with self._inside(state[0]):
                return [run(state[0])]

        code.while_loop([code.integer(0)], lambda state: code.test("slt", state[0], size), advance)

    def dense(self, tile: ir.Value, index: Index) -> ir.Value:
        return dense(self.code, self.lanes(tile, index), index.width)

    def lanes(self, tile: ir.Value, index: Index) -> LaneValues:
        if not ir.shape_of(tile):
            return Uniform(self.kernel.scalars[tile])
        innermost = len(self._levels) - 1
        depths = (self._depths.get(at, innermost) for at in index.coordinates if not isinstance(at, int))
        level = self._levels[max(depths, default=0)]
        if (tile, index) not in level.results:
            with self.code.at(level.inner_loop) if level.inner_loop is not None else nullcontext():
                level.results[tile, index] = self._evaluate(tile, index)
        return level.results[tile, index]

    def mask(self, tile: ir.Value, index: Index) -> LaneValues | None:
        """None if every lane is true."""
        lanes = self.lanes(tile, index)
        return None if _truth_of(lanes) else lanes

    def _evaluate(self, tile: ir.Value, index: Index) -> LaneValues:
        if tile in self.corners:
            address, strides = self.corners[tile]
            for coordinate, stride in zip(index.coordinates, strides, strict=True):
                address = self.code.add(address, self.code.mul(coordinate, stride))
            stride = 0 if index.axis is None else strides[index.axis]
            return Uniform(address) if isinstance(stride, int) and not stride else Linear(address, stride)
        if self._known_masks and index.axis is not None:
            truth = self._known_masks.get((tile, Index(index.moved(index.axis, 0).coordinates)))
            if truth is not None:
                return Uniform(self.code.constant(int(truth), "i1"))
        if self.runs:
            if index.axis is not None and (known := self._in_run(tile, index, index.axis)):
                return known
            if tile in self.runs.recomputed:
                return self.compute(ir.made_by(tile, ir.Operation), index)
        if self.interior:
            if tile in self.interior.true_masks:
                return Uniform(self.code.constant(1, "i1"))
            if tile in self.interior.unwrapped:
                return self._unwrapped(tile, self.interior.unwrapped[tile], index)
        if tile in self.kernel.held:
            return self.kernel.scratch.read(self.kernel.held[tile], index)
        return self.compute(ir.made_by(tile, ir.Operation), index)

    def _in_run(self, tile: ir.Value, index: Index, axis: int) -> LaneValues | None:
        start = Index(index.moved(axis, self._run_start).coordinates)
        if (tile, start) in self._true_masks:
            return Uniform(self.code.constant(1, "i1"))
        if (tile, start) in self._steady:
            return Uniform(self.dense(tile, start))
        if (split := self._splits.get((tile, start))) is None:
            return None
        first = self.dense(tile, start)
        if not split.is_remainder:
            return Uniform(first)
        moved = self.code.sub(index.coordinates[axis], self._run_start)
        return Linear(self.code.add(first, self.code.resize(moved, ir.element_of(tile))), 1)

    def _unwrapped(self, tile: ir.Value, amount: Int, index: Index) -> LaneValues:
        code, element, op = self.code, ir.element_of(tile), ir.producer_of(tile)
        amount = code.integer(code.resize(amount, element), element)
        if isinstance(op, ir.Quotient):
            return Uniform(amount)
        assert isinstance(op, (ir.Remainder, ir.ExtUIOp))
        lanes = self.lanes(op.lhs if isinstance(op, ir.Remainder) else op.source, index)
        if isinstance(lanes, Linear):
            return Linear(
                code.sub(code.resize(lanes.base, element), amount), code.resize(lanes.stride, element)
            )
        if isinstance(lanes, Uniform):
            return Uniform(code.sub(code.resize(lanes.value, element), amount))
        vector = code.resize(dense(code, lanes, index.width), element)
        return Varying(code.sub(vector, code.splat(amount, index.width)))

    def compute(self, op: ir.Operation, index: Index) -> LaneValues:
        """The result of a fusible operation."""
        code, kernel = self.code, self.kernel
        if isinstance(op, ir.ConstantOp):
            return Uniform(kernel.elementwise.constant(op.value, ir.element_of(op.result), 0))
        if isinstance(op, ir.SplatOp):
            return Uniform(kernel.scalars[op.source])
        if isinstance(op, ir.ArangeOp):
            first = code.integer(code.add(code.resize(index.coordinates[0], "i32"), op.start), "i32")
            return Uniform(first) if index.axis is None else Linear(first, 1)
        if isinstance(op, ir.ShapeOp) and source_axes(op) is not None:
            return self.lanes(op.source, in_source(index, op))
        if isinstance(op, ir.LoadOp):
            mask = self.mask(op.mask, index) if op.mask else None
            other = self.lanes(op.other, index) if mask and op.other else None
            if mask and other and _truth_of(mask) is False:
                return other
            element = lowered_element(ir.element_of(op.result))
            address = self.lanes(op.pointer, index)
            if mask is None and isinstance(address, Scattered) and self._is_in_table(op.pointer, index):
                return access.look_up(code, address, element, index)
            return access.load(code, address, element, index, mask, other)
        if isinstance(op, (ir.ReshapeOp, ir.SliceOp)):
            return kernel.scratch.read(self._view(op), index)
        if isinstance(op, ir.GatherOp):
            return self._gather(op, index)
        return self._elementwise(op, index)

    def _is_in_table(self, pointers: ir.Value, index: Index) -> bool:
        """Whether they are one address plus a few bits, such as a 4-bit code."""
        op = None if pointers in self.kernel.held else ir.producer_of(pointers)
        if not isinstance(op, ir.AddPtrOp):
            return False
        start, offsets = op.operands
        low, high = bounds_of(offsets)
        return low >= 0 and high < access.TABLE_SIZE and isinstance(self.lanes(start, index), Uniform)

    def _view(self, op: ir.Operation) -> Held:
        """Where the result lies within a held tile."""
        assert isinstance(op, (ir.ReshapeOp, ir.SliceOp))
        source = self.kernel.held.get(op.source) or self._view(ir.made_by(op.source, ir.Operation))
        shape = ir.shape_of(op.result)
        return (
            source.part(op.starts, op.steps, shape) if isinstance(op, ir.SliceOp) else source.reshaped(shape)
        )

    def _elementwise(self, op: ir.Operation, index: Index) -> LaneValues:
        if isinstance(op, ir.SelectOp) and (truth := _truth_of(self.lanes(op.condition, index))) is not None:
            return self.lanes(op.if_true if truth else op.if_false, index)
        if isinstance(op, ir.AndIOp):
            for one, other in (op.lhs, op.rhs), (op.rhs, op.lhs):
                if (truth := _truth_of(self.lanes(one, index))) is not None:
                    return self.lanes(other if truth else one, index)
        operands = [self.lanes(operand, index) for operand in op.operands]
        lower = self.kernel.elementwise.lower
        if all(isinstance(lanes, Uniform) for lanes in operands):
            return Uniform(lower(op, [dense(self.code, lanes, 0) for lanes in operands]))
        known = None
        if bit_split_of(op):
            is_plain = self.interior is not None and op in self.interior.rounding_down
            known = split_lanes(self.code, op, operands[0], index.width, is_plain)
        elif isinstance(op, ir.XOrIOp):
            known = flipped_lanes(self.code, op, operands[0], index.width)

        def on_vectors() -> ir.Value:
            return lower(op, [dense(self.code, lanes, index.width) for lanes in operands])

        return known or symbolic(self.code, op, operands, on_vectors) or Varying(on_vectors())

    def _gather(self, op: ir.GatherOp, index: Index) -> LaneValues:
        code, scratch = self.code, self.kernel.scratch
        source, axis = self.kernel.held[op.source], op.axis
        picks = self.lanes(op.indices, index)
        width = 0 if isinstance(picks, Uniform) else index.width
        chosen = dense(code, picks, width)
        chosen = code.op(ir.MinUIOp, chosen, code.constant(source.shape[axis] - 1, chosen.type))
        if not width:
            at = index.moved(axis, code.resize(chosen, "i64"))
            return scratch.read(source, Index(at.coordinates) if index.axis == axis else at)
        size = ir.size_of(source.element)
        offsets = code.mul(chosen, source.strides[axis] // size)
        if index.axis is not None and index.axis != axis:
            apart = source.strides[index.axis] // size
            offsets = code.add(offsets, code.numbers([lane * apart for lane in range(width)], "i32"))
        return scratch.read(
            source, index, Scattered(scratch.offset(source, index.moved(axis, 0).coordinates), offsets, size)
        )


def _truth_of(lanes: LaneValues) -> bool | None:
    """Of a mask that is a constant."""
    if not isinstance(lanes, Uniform) or ir.element_of(lanes.value) != "i1":
        return None
    constant = ir.constant_of(lanes.value)
    return None if constant is None else bool(constant)


def in_versions(
    kernel: KernelState,
    roots: Sequence[ir.Value],
    build: Callable[[Nest], Any],
    stores: Sequence[ir.PointerAccess] = (),
    axis: int | None = None,
    may_run: bool = True,
) -> list[ir.Value]:
    """Builds a nest for the interior and one for the edges, and picks between them at run time.

    A `build` that names its `axis` gets nests that go by stretches. One that only calls `everywhere`
    may also get one that goes by runs.
    """
    roots = [*roots, *(each for store in stores for each in store.operands)]
    code, interior = kernel.code, Interior(kernel, roots, stores)
    runs = Runs(kernel, roots, axis, stores) if may_run and axis is not None else None
    if runs and runs.is_worthwhile:

        def by_runs() -> list[ir.Value]:
            return code.choose(
                runs.are_long(), lambda: build(Nest(kernel, runs=runs)), lambda: build(Nest(kernel))
            )

        is_one_run = all(tile in interior.unwrapped for tile, _ in runs.splits) and interior.holds
        return code.choose(is_one_run, lambda: build(Nest(kernel, interior)), by_runs)

    shape = ir.shape_of(roots[0]) if roots else ()
    stretches = (
        Stretches(kernel, roots, axis, stores) if axis is not None and shape[axis] >= SHORT_ROW else None
    )

    def version(interior: Interior | None) -> Any:
        is_split = stretches and stretches.is_worthwhile and not (interior and interior.is_complete)
        nest = Nest(kernel, interior, stretches=stretches if is_split else None)
        nest.widening = stretches.widening if stretches else 1
        return build(nest)

    # One row's first stretch is as good as its interior.
    if (
        stretches
        and stretches.is_complete
        and stretches.is_worthwhile
        and math.prod(shape) == shape[stretches.axis]
    ):
        return code.choose(True, lambda: version(None))
    return code.choose(interior.holds, lambda: version(interior), lambda: version(None))
