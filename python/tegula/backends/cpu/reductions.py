"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tegula import ir
from tegula.backends.cpu.access import active_lanes
from tegula.backends.cpu.code import Int, width_of
from tegula.backends.cpu.combiners import Combiner, Values, for_reduction
from tegula.backends.cpu.kernel_state import KernelState, last_axis
from tegula.backends.cpu.lanes import Index, Varying
from tegula.backends.cpu.mixed_axes import common_axis, loads_along
from tegula.backends.cpu.moves import step_addresses
from tegula.backends.cpu.narrow_products import NarrowProducts, find_narrow_products
from tegula.backends.cpu.nests import Nest, in_versions, vector_width
from tegula.backends.cpu.scratch import Held
from tegula.backends.cpu.stores import writer

_Prefetch = Callable[[list[Index]], None]

_CHEAP_BODY = 8  # Up to this cost, a combiner's latency would limit the loop, so several chains run.
_LARGEST_COPIED_BODY = 12
_MOST_ROWS = 8  # Each is a stream of its own, and a core reads memory fastest from several.
_STREAM_BYTES, _LONG_ROW_BYTES = 2048, 256


def _groups(values: Values, size: int) -> list[Values]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _lane_axis(kernel: KernelState, sources: Values) -> int | None:
    natural = next((axis for source in sources if (axis := kernel.natural_axis(source)) is not None), None)
    return last_axis(ir.shape_of(sources[0])) if natural is None else natural


def _rows_together(op: ir.ReduceOp, state_size: int, width: int, cost: int) -> int:
    """Neighbouring rows share what is broadcast to them, and the shuffles that fold their lanes."""
    shape = ir.shape_of(op.results[0])
    if (axis := last_axis(shape)) is None or cost > _LARGEST_COPIED_BODY:
        return 1
    count = math.gcd(shape[axis], width, _MOST_ROWS if state_size == 1 else _MOST_ROWS // 2)
    return count if count >= 4 and ir.shape_of(op.sources[0])[op.axis] >= width > 0 else 1


def _rows_apart(kernel: KernelState, op: ir.ReduceOp, across: int, count: int) -> int:
    """The distance between `count` rows that go together.

    The hardware fetches ahead of one stream in a page. Where rows follow each other in memory, each of the
    `count` takes a run of them, and needs no other prefetch.
    """
    shape = ir.shape_of(op.sources[0])
    for tile, is_aligned in kernel.fused_tree(op.sources):
        if is_aligned and tile not in kernel.held and isinstance(load := ir.producer_of(tile), ir.LoadOp):
            row_bytes, apart = shape[op.axis] * ir.size_of(ir.element_of(tile)), shape[across] // count
            is_packed = kernel.plan.strides.of(load.pointer)[across] == shape[op.axis]
            if is_packed and row_bytes >= _LONG_ROW_BYTES and row_bytes * apart >= _STREAM_BYTES:
                return 1 if op in kernel.plan.written_by else apart
    return 1


def lower_reduce(kernel: KernelState, op: ir.ReduceOp) -> None:
    lane_axis = common_axis(kernel, op.sources, _lane_axis(kernel, op.sources))
    on_the_way = {tile: kernel.allocate(tile) for tile in kernel.plan.written_by.get(op, ())}
    with loads_along(kernel, op.sources, lane_axis):
        _reduce(kernel, op, lane_axis, on_the_way)
    kernel.held |= on_the_way


def _reduce(
    kernel: KernelState, op: ir.ReduceOp, lane_axis: int | None, on_the_way: dict[ir.Value, Held]
) -> None:
    sources, axis = op.sources, op.axis
    shape, combine = ir.shape_of(sources[0]), for_reduction(kernel, op)
    riders = kernel.plan.riders.get(op, [])
    writers = [writer(kernel, rider) for rider in riders]
    lanes = kernel.lanes_for([*sources, *(rider.value for rider in riders)])
    targets = [kernel.allocate(result) for result in op.results] if len(shape) > 1 else []
    cost = sum(1 if source in kernel.held else kernel.plan.cost.get(source, 1) for source in sources)
    is_across = lane_axis is not None and lane_axis != axis
    chains = 4 if cost <= (_LARGEST_COPIED_BODY if is_across else _CHEAP_BODY) else 1
    products = find_narrow_products(kernel, op, lanes) if lane_axis == axis else None
    width = products.width if products else vector_width(shape[axis], lanes)
    together = _rows_together(op, combine.state_size, width, 0 if products else cost)

    def prefetch(vectors: list[Index]) -> None:
        for index in vectors:
            kernel.prefetcher.in_nest(op, index)

    def build(nest: Nest) -> Values:
        scalars: Values = []
        if together > 1:
            step_addresses(nest, sources)

        def read(index: Index) -> Values:
            for tile, held in on_the_way.items():
                kernel.scratch.write(held, index, nest.lanes(tile, index))
            for write in writers:
                write(nest, index)
            return combine.enter([nest.dense(source, index) for source in sources])

        def finish(index: Index, state: Values) -> None:
            values = combine.leave(state)
            rest = index.coordinates[:axis] + index.coordinates[axis + 1 :]
            kept = (
                Index(rest)
                if index.axis is None
                else index._replace(coordinates=rest, axis=index.axis - (index.axis > axis))
            )
            for target, value in zip(targets, values, strict=False):
                kernel.scratch.write(target, kept, Varying(value))
            scalars[:] = [] if targets else values

        def across(indices: list[Index]) -> None:
            def read_all(at: Int) -> Values:
                moved = [index.moved(axis, at) for index in indices]
                prefetch(moved)
                return [value for index in moved for value in read(index)]

            def step(at: Int, totals: Values) -> Values:
                pairs = zip(
                    _groups(totals, combine.state_size),
                    _groups(read_all(at), combine.state_size),
                    strict=True,
                )
                return [value for pair in pairs for value in combine(*pair)]

            start = combine.identity(indices[0].width)
            totals = nest.loop(
                0 if start else 1, shape[axis], 1, step, start * len(indices) if start else read_all(0)
            )
            for index, values in zip(indices, _groups(totals, combine.state_size), strict=True):
                finish(index, values)

        def along(index: Index) -> None:
            code, count = kernel.code, index.width
            if index.axis is None:
                finish(index, rows.reduce([index], chains // widening if together == 1 else 1, prefetch))
                return
            first, apart = index.coordinates[index.axis], _rows_apart(kernel, op, index.axis, count)
            first = code.div(first, count) if apart > 1 else first
            moved = (index.moved(index.axis, code.add(first, row * apart)) for row in range(count))
            each = [Index(row.coordinates) for row in moved]
            if apart == 1:
                finish(index, rows.reduce(each, 1, partial(kernel.prefetcher.in_rows, op, across=index.axis)))
                return
            results = rows.reduce(each, 1, lambda _: None)
            for lane, row in enumerate(each):
                finish(row, [code.lane(result, lane) for result in results])

        widening = nest.widening if together == 1 and not products else 1
        rows = _Rows(nest, combine, read, axis, shape[axis], width * widening, products)
        if lane_axis is not None and is_across:
            nest.rows(
                shape,
                [axis, lane_axis],
                lambda row: nest.vectors(row, lane_axis, shape[lane_axis], lanes, across, chains),
            )
        else:
            count = together if nest.interior else min(together, chains)  # Masks make for much code.
            kept = (*shape[:axis], 1, *shape[axis + 1 :])
            nest.widening = 1
            nest.everywhere(kept, last_axis(kept) if count > 1 else None, count, along)
        return scalars

    scalars = in_versions(kernel, sources, build, riders, lane_axis, may_run=False)
    kernel.held.update(zip(op.results, targets, strict=False))
    kernel.scalars.update(zip(op.results, scalars, strict=False))


@dataclass
class _Rows:
    """Reduces rows whose elements lie along the lanes.

    The order in which a row's elements meet does not depend on how many rows go together.
    """

    nest: Nest
    combine: Combiner
    read: Callable[[Index], Values]
    axis: int
    size: int
    width: int
    products: NarrowProducts | None

    def reduce(self, rows: list[Index], chains: int, prefetch: _Prefetch) -> Values:
        """Scalars for one row, else vectors with a lane for each."""
        if not self.width:
            return self.read(rows[0])
        return self._fold_lanes(self._partial_results(rows, chains, prefetch))

    def _partial_results(self, rows: list[Index], chains: int, prefetch: _Prefetch) -> list[Values]:
        nest, combine, size, products = self.nest, self.combine, self.size, self.products
        span = products.span if products else self.width
        chains = max(1, min(chains, size // span))
        step = chains * span
        whole = size - size % step

        def vectors(start: Int) -> list[Index]:
            starts = [nest.code.add(start, chain * span) for chain in range(chains)]
            indices = [nest.vector(row, self.axis, at, span, size) for row in rows for at in starts]
            prefetch(indices)
            return indices

        def add(total: Values, index: Index) -> Values:
            if products:
                return [products.add(nest, index, total[0])]
            return combine.where(active_lanes(nest.code, index), total, self.read(index))

        identity = combine.identity(self.width) if whole > step or products else None
        totals = [identity] * (chains * len(rows)) if identity else list(map(self.read, vectors(0)))
        count = len(totals[0])

        def advance(start: Int, carried: Values) -> Values:
            pairs = zip(_groups(carried, count), vectors(start), strict=True)
            return [value for pair in pairs for value in add(*pair)]

        initial = [value for total in totals for value in total]
        bounds = 0 if identity else step, whole, step
        totals = _groups(nest.along(rows, self.axis, bounds, advance, initial), count)
        results = []
        for number, row in enumerate(rows):
            parts = totals[number * chains : (number + 1) * chains]
            while len(parts) > 1:
                parts = [*parts[2:], combine(parts[0], parts[1])]
            (total,) = parts
            for start in range(max(whole, span), size, span):
                total = add(total, nest.vector(row, self.axis, start, span, size - start))
            results.append(total)
        return results

    def _fold_lanes(self, totals: list[Values]) -> Values:
        code, width, count = self.nest.code, self.width, len(totals)
        live = min(self.size, width)
        # Full-width shuffles keep to the vector forms that the combiner's lowering is best at.
        for bit in (width >> level for level in range(1, width.bit_length())):
            if half := len(totals) // 2:
                # Two rows share a vector from here on: the second has the lanes with this bit.
                own = [lane + width * bool(lane & bit) for lane in range(width)]
                sides = own, [pick ^ bit for pick in own]
                totals = [
                    self.combine(
                        *([code.shuffle(*pair, picks) for pair in zip(a, b, strict=True)] for picks in sides)
                    )
                    for a, b in zip(totals[:half], totals[half:], strict=True)
                ]
            else:
                upper = [code.shuffle(v, v, [lane ^ bit for lane in range(width)]) for v in totals[0]]
                paired = code.numbers([lane + bit < live for lane in range(width)], "i1")
                totals = [self.combine.where(paired if live < 2 * bit else None, totals[0], upper)]
            live = min(live, bit)
        if count == 1:
            return [code.lane(value, 0) for value in totals[0]]
        return [code.shuffle(value, value, range(0, width, width // count)) for value in totals[0]]


def lower_scan(kernel: KernelState, op: ir.ScanOp) -> None:
    sources, axis, reverse = op.sources, op.axis, op.reverse
    code, shape, combine = kernel.code, ir.shape_of(sources[0]), Combiner(kernel, op)
    lanes, lane_axis, size = kernel.lanes_for(sources), last_axis(shape), shape[axis]
    targets = [kernel.allocate(result) for result in op.results]

    def build(nest: Nest) -> None:
        def emit(index: Index, carry: Values | None) -> Values:
            values = [nest.dense(source, index) for source in sources]
            if index.axis == axis:
                values = _scan_lanes(kernel, combine, values, index.valid, reverse)
            values = values if carry is None else combine(carry, values)
            for target, value in zip(targets, values, strict=True):
                kernel.scratch.write(target, index, Varying(value))
            if index.axis != axis:
                return values
            return [code.shuffle(v, v, [0 if reverse else index.valid - 1] * index.width) for v in values]

        def run(row: Index) -> None:
            # The odd piece comes first in the direction of the scan, where it needs no carry.
            width = vector_width(size, lanes) if lane_axis == axis else 0
            step = width or 1
            head = size % step or step

            def piece(done: Int, count: int) -> Index:
                start = code.sub(size - count, done) if reverse else done
                return nest.vector(row, axis, start, width, count) if width else row.moved(axis, start)

            nest.loop(
                head,
                size,
                step,
                lambda done, carry: emit(piece(done, step), carry),
                emit(piece(0, head), None),
            )

        if lane_axis is None or lane_axis == axis:
            nest.rows(shape, [axis], run)
        else:
            nest.rows(
                shape,
                [axis, lane_axis],
                lambda row: nest.vectors(row, lane_axis, shape[lane_axis], lanes, lambda at: run(at[0])),
            )

    in_versions(kernel, sources, build)
    kernel.held.update(zip(op.results, targets, strict=True))


def _scan_lanes(kernel: KernelState, combine: Combiner, values: Values, count: int, reverse: bool) -> Values:
    """Prefixes within one vector, by doubling the reach."""
    code, width = kernel.code, width_of(values[0])
    for reach in (1 << level for level in range((count - 1).bit_length())):
        sources = [lane + reach if reverse else lane - reach for lane in range(width)]
        earlier = [code.shuffle(v, v, [source % width for source in sources]) for v in values]
        reached = code.numbers([0 <= source < count for source in sources], "i1")
        values = [
            code.select(reached, new, old) for new, old in zip(combine(earlier, values), values, strict=True)
        ]
    return values
