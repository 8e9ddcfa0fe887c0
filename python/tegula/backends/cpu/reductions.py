"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.cpu.access import active_lanes
from tegula.backends.cpu.code import Int, width_of
from tegula.backends.cpu.kernel_state import KernelState, last_axis
from tegula.backends.cpu.lanes import Index, Varying
from tegula.backends.cpu.nests import Nest, in_versions, vector_width
from tegula.backends.cpu.stores import writer

Values = list[ir.Value]

_CHEAP_BODY = 8  # Up to this cost, a combiner's latency would limit the loop, so several chains run.
_IDENTITIES: dict[type[ir.Operation], float] = {
    **dict.fromkeys([ir.AddIOp, ir.OrIOp, ir.XOrIOp], 0),
    ir.AddFOp: -0.0,
    ir.MulFOp: 1.0,
    ir.MaxNumFOp: math.nan,
    ir.MinNumFOp: math.nan,
    ir.MaximumFOp: -math.inf,
    ir.MinimumFOp: math.inf,
}


class _VectorCombiner:
    def __init__(self, kernel: KernelState, op: ir.Combining) -> None:
        self._kernel = kernel
        self._arguments, self._combined = ir.arguments_of(op.body), op.end.values
        self._ops = ir.operations_of(op.body)[:-1]

    def __call__(self, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> Values:
        kernel, width = self._kernel, width_of(left[0])
        values = dict(zip(self._arguments, [*left, *right], strict=True))

        def read(value: ir.Value) -> ir.Value:
            return values[value] if value in values else kernel.code.splat(kernel.scalars[value], width)

        for op in self._ops:
            if isinstance(op, ir.ConstantOp):
                values[op.result] = kernel.elementwise.constant(op.value, ir.element_of(op.result), width)
            else:
                values[op.result] = kernel.elementwise.lower(op, [read(operand) for operand in op.operands])
        return [read(value) for value in self._combined]

    def where(self, mask: ir.Value | None, left: Values, right: Values) -> Values:
        """`left`, combined with `right` in the lanes of `mask`."""
        combined = self(left, right)
        if mask is None:
            return combined
        return [self._kernel.code.select(mask, new, old) for new, old in zip(combined, left, strict=True)]

    def identity(self, width: int) -> Values | None:
        """A start that changes nothing, which saves a copy of the loop's body for its first vectors."""
        if len(self._ops) != 1:
            return None
        op = self._ops[0]
        if set(op.operands) != set(self._arguments) or self._combined != op.results:
            return None
        if (number := _IDENTITIES.get(type(op))) is None:
            return None
        return [self._kernel.elementwise.constant(number, ir.element_of(op.result), width)]


def _groups(values: Values, size: int) -> list[Values]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _lane_axis(kernel: KernelState, sources: Values) -> int | None:
    natural = next((axis for source in sources if (axis := kernel.natural_axis(source)) is not None), None)
    return last_axis(ir.shape_of(sources[0])) if natural is None else natural


def lower_reduce(kernel: KernelState, op: ir.ReduceOp) -> None:
    sources, axis = op.sources, op.axis
    shape, combine = ir.shape_of(sources[0]), _VectorCombiner(kernel, op)
    riders = kernel.plan.riders.get(op, [])
    writers = [writer(kernel, rider) for rider in riders]
    lanes, lane_axis = (
        kernel.lanes_for([*sources, *(rider.value for rider in riders)]),
        _lane_axis(kernel, sources),
    )
    on_the_way = {tile: kernel.allocate(tile) for tile in kernel.plan.written_by.get(op, ())}
    targets = [kernel.allocate(result) for result in op.results] if len(shape) > 1 else []
    cost = sum(1 if source in kernel.held else kernel.plan.cost.get(source, 1) for source in sources)
    chains = 4 if cost <= _CHEAP_BODY else 1

    def build(nest: Nest) -> Values:
        scalars: Values = []

        def read(index: Index) -> Values:
            kernel.prefetcher.in_nest(op, index)
            for tile, held in on_the_way.items():
                kernel.scratch.write(held, index, nest.lanes(tile, index))
            for write in writers:
                write(nest, index)
            return [nest.dense(source, index) for source in sources]

        def finish(index: Index, values: Values) -> None:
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
                return [value for index in indices for value in read(index.moved(axis, at))]

            def step(at: Int, totals: Values) -> Values:
                pairs = zip(_groups(totals, len(sources)), _groups(read_all(at), len(sources)), strict=True)
                return [value for pair in pairs for value in combine(*pair)]

            start = combine.identity(indices[0].width)
            totals = nest.loop(
                0 if start else 1, shape[axis], 1, step, start * len(indices) if start else read_all(0)
            )
            for index, values in zip(indices, _groups(totals, len(sources)), strict=True):
                finish(index, values)

        if lane_axis is None or lane_axis == axis:
            nest.rows(
                shape,
                [axis],
                lambda row: finish(row, _along(nest, combine, read, row, axis, shape[axis], lanes, chains)),
            )
        else:
            nest.rows(
                shape,
                [axis, lane_axis],
                lambda row: nest.vectors(row, lane_axis, shape[lane_axis], lanes, across, chains),
            )
        return scalars

    scalars = in_versions(kernel, sources, build, riders)
    kernel.held |= on_the_way
    kernel.held.update(zip(op.results, targets, strict=False))
    kernel.scalars.update(zip(op.results, scalars, strict=False))


def _along(
    nest: Nest,
    combine: _VectorCombiner,
    read: Callable[[Index], Values],
    row: Index,
    axis: int,
    size: int,
    lanes: int,
    chains: int,
) -> Values:
    """Reduces one row whose elements lie along the lanes, to scalars."""
    code, width = nest.code, vector_width(size, lanes)
    if not width:
        return read(row)
    chains = max(1, min(chains, size // width))
    step = chains * width
    whole = size - size % step

    def vector(start: Int, count: int = width) -> Index:
        return nest.vector(row, axis, start, width, count)

    def read_chains(start: Int) -> list[Values]:
        return [read(vector(code.add(start, chain * width), size)) for chain in range(chains)]

    identity = combine.identity(width) if whole > step else None
    totals = [identity] * chains if identity else read_chains(0)
    count = len(totals[0])

    def advance(start: Int, carried: Values) -> Values:
        return [
            value
            for pair in zip(_groups(carried, count), read_chains(start), strict=True)
            for value in combine(*pair)
        ]

    totals = _groups(
        nest.loop(0 if identity else step, whole, step, advance, [v for t in totals for v in t]), count
    )
    while len(totals) > 1:
        totals = [*totals[2:], combine(totals[0], totals[1])]
    total = totals[0]
    for start in range(max(whole, width), size, width):
        index = vector(start, size - start)
        total = combine.where(active_lanes(code, index), total, read(index))

    live = min(size, width)
    while width > 1:
        width //= 2
        # Full-width shuffles keep to the vector forms that the combiner's lowering is best at.
        upper = [code.shuffle(v, v, [lane ^ width for lane in range(width_of(v))]) for v in total]
        paired = code.numbers([lane + width < live for lane in range(width_of(total[0]))], "i1")
        total, live = combine.where(paired if live < 2 * width else None, total, upper), min(live, width)
    return [code.lane(value, 0) for value in total]


def lower_scan(kernel: KernelState, op: ir.ScanOp) -> None:
    sources, axis, reverse = op.sources, op.axis, op.reverse
    code, shape, combine = kernel.code, ir.shape_of(sources[0]), _VectorCombiner(kernel, op)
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


def _scan_lanes(
    kernel: KernelState, combine: _VectorCombiner, values: Values, count: int, reverse: bool
) -> Values:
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
