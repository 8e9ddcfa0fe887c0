"""Spells out each way in which data passes between warps, so that `insert-barriers` sees both ends of it.

    %y = tilegpu.convert %x    =>    %scratch = tilegpu.scratch 4096
                                     tilegpu.put %x to %scratch
                                     %y = tilegpu.get %scratch

A reduction or a scan first folds what each warp holds, and passes those totals on in the same way. A gather,
a histogram and a shape operation that no layout can follow go through memory in row-major order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tegula import ir
from tegula.backends.gpu.configuration import Partition, operations_by_partition
from tegula.backends.gpu.layouts.algebra import bits_of, span, union
from tegula.backends.gpu.layouts.encoding import LayoutReader, tile_type
from tegula.backends.gpu.layouts.exchanges import plan_exchange
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.layouts.rearrangements import (
    REARRANGEMENTS,
    folding,
    in_registers,
    reduction,
    row_major,
    source_of,
)
from tegula.backends.gpu.layouts.reductions import (
    Work,
    across_warps,
    lanes_to_scatter,
    reading_totals,
    scattered,
    within_warp,
)
from tegula.backends.gpu.layouts.shuffles import prefers_shuffles
from tegula.backends.gpu.marks import KEPT
from tegula.backends.gpu.passes.rewriting import is_volatile

_KEPT_BYTES = 512


def expand_exchanges(module: ir.Module) -> None:
    # Listed first: what a combiner holds needs nothing, and may be erased before its turn.
    kinds = ir.ConvertOp, ir.Combining, ir.GatherOp, ir.HistogramOp, ir.Atomic, ir.ClockOp, ir.LoadOp
    for partition, ops in operations_by_partition(ir.kernel_of(module)):
        expander = _Expander(partition)
        for op in [op for op in ops if isinstance(op, (*kinds, ir.FlipOp, ir.CollectOp, *REARRANGEMENTS))]:
            expander.expand(op)
    kernel = ir.kernel_of(module)
    kept = (op for op in ir.find(kernel, ir.ScratchOp) if KEPT in op.attributes)
    for holder in dict.fromkeys(map(_holder_of, kept)):
        ir.Builder(holder.end, holder.location).create(ir.SyncOp, attributes={"cluster": "all"})


def _holder_of(op: ir.Operation) -> ir.HoldsBody:
    return next(outer for outer in op.ancestors() if isinstance(outer, (ir.PartitionOp, ir.FuncOp)))


def _runs_once(op: ir.Operation) -> bool:
    return not any(isinstance(outer, ir.Loop) for outer in op.ancestors())


def _size_of(value: ir.Value) -> int:
    return ir.size_of(ir.element_of(value))


def _type_like(value: ir.Value, layout: RegisterLayout) -> str:
    return tile_type(ir.element_of(value), layout) if layout.shape else ir.element_of(value)


def _scratch(builder: ir.Builder, size: int) -> ir.Value:
    return builder.op(ir.ScratchOp, type="!tilegpu.scratch", bytes=size)


def _scratch_for(builder: ir.Builder, tile: ir.Value) -> ir.Value:
    return _scratch(builder, math.prod(ir.shape_of(tile)) * _size_of(tile))


def _spill(
    builder: ir.Builder, scratch: ir.Value, tile: ir.Value, strides: list[int], start: int = 0
) -> None:
    builder.create(ir.SpillOp, [scratch, tile], attributes={"strides": strides, "start": start})


def _copy_combiner(builder: ir.Builder, source: ir.Combining, copy: ir.Combining) -> None:
    parameters = ir.arguments_of(source.body)
    block = builder.add_block(copy.regions[0], [each.type for each in parameters])
    renamed = dict(zip(parameters, block.arguments, strict=True))
    with builder.at(block):
        for op in ir.operations_of(source.body)[:-1]:
            builder.clone(op, renamed)
        builder.create(ir.GpuYieldOp, [renamed.get(value, value) for value in source.end.values])


def fold(
    builder: ir.Builder,
    op: ir.ReduceOp | ir.ScanOp,
    sources: Sequence[ir.Value],
    bits: list[int],
    partial: RegisterLayout,
) -> list[ir.Value]:
    """The part of `op` that combines along some bits of a position."""
    attributes = {"axis": op.axis, "reverse": isinstance(op, ir.ScanOp) and op.reverse, "bits": bits}
    types = [_type_like(value, partial) for value in sources]
    made = builder.create(ir.FoldOp, sources, types, attributes, regions=1)
    _copy_combiner(builder, op, made)
    return made.results


class _Expander:
    def __init__(self, partition: Partition) -> None:
        self._chip, self._layout_of = partition.chip, LayoutReader(partition)

    def expand(self, op: ir.Operation) -> None:
        if isinstance(op, ir.ConvertOp):
            self._convert(op)
        elif isinstance(op, ir.ReduceOp):
            self._reduce(op)
        elif isinstance(op, ir.ScanOp):
            self._scan(op)
        elif isinstance(op, ir.FlipOp):
            self._flip(op)
        elif isinstance(op, ir.CollectOp):
            self._collect(op)
        elif isinstance(op, ir.GatherOp):
            self._gather(op)
        elif isinstance(op, ir.HistogramOp):
            self._histogram(op)
        elif isinstance(op, REARRANGEMENTS):
            self._rearrange(op)
        elif isinstance(op, (ir.Atomic, ir.ClockOp)) or is_volatile(op):
            self._share_result(op)

    def _exchange(
        self,
        builder: ir.Builder,
        values: Sequence[ir.Value],
        target: RegisterLayout,
        flip: int | None = None,
        peers: int = 0,
    ) -> list[ir.Value]:
        """Values of one layout. They pass together, so that they share their barriers.

        With `peers`, the results are the values of each of the cluster's first so many blocks in turn.
        """
        source = self._layout_of(values[0])
        plan = plan_exchange(source, target, max(map(_size_of, values)), self._chip)
        spaces = [_scratch(builder, plan.bytes) for _ in values]
        # No block may reuse that memory, or end, while another reads it. Keeping a little spares a meeting.
        is_kept = (
            bool(peers) and plan.bytes <= _KEPT_BYTES and _runs_once(ir.made_by(spaces[0], ir.ScratchOp))
        )
        for scratch in spaces if is_kept else ():
            ir.mark(ir.made_by(scratch, ir.ScratchOp), KEPT)
        reads = list(itertools.product(range(peers) or [None], zip(spaces, values, strict=True)))
        earlier: list[list[ir.Value]] = [[] for _ in reads]
        for round in filter(source.positions.is_inside, span(bits_of(plan.rounds))):
            where = {"offsets": plan.memory.offsets, "rounds": plan.rounds, "round": round}
            for scratch, value in zip(spaces, values, strict=True):
                builder.create(ir.PutOp, [scratch, value], attributes=where)
            if peers:
                builder.create(ir.SyncOp, attributes={"cluster": "shared"})
            earlier = [
                builder.create(
                    ir.GetOp,
                    [scratch, *rest],
                    [_type_like(value, target)],
                    where | {"flip": flip, "peer": peer},
                ).results
                for (peer, (scratch, value)), rest in zip(reads, earlier, strict=True)
            ]
            if peers and not is_kept:
                builder.create(ir.SyncOp, attributes={"cluster": "all"})
        return [result for (result,) in earlier]

    def _convert(self, op: ir.ConvertOp) -> None:
        source, target = self._layout_of(op.source), self._layout_of(op.result)
        if not prefers_shuffles(source, target, _size_of(op.source), self._chip):
            ir.replace(op, *self._exchange(ir.Builder(op), [op.source], target))

    def _collect(self, op: ir.CollectOp) -> None:
        layout, peers = self._layout_of(op.sources[0]), len(op.results) // len(op.sources)
        ir.replace(op, *self._exchange(ir.Builder(op), op.sources, layout, peers=peers))

    def _flip(self, op: ir.FlipOp) -> None:
        layout = self._layout_of(op.source)
        if across := op.bits & union(layout.warps):
            (op.source,) = self._exchange(ir.Builder(op), [op.source], layout, across)
            ir.set_attribute(op, "bits", op.bits & ~across)

    def _share_result(self, op: ir.Operation) -> None:
        """Threads that saw different values could take different paths, and never meet at a barrier again."""
        if ir.is_used(op) and (layout := self._layout_of(op.result)).copy_mask:
            uses = ir.uses_of(op.result)
            (shared,) = self._exchange(ir.Builder.after(op, op), [op.result], layout)
            for use in uses:
                use.replace(shared)

    def _reduce(self, op: ir.ReduceOp) -> None:
        builder = ir.Builder(op)
        layout, wanted = self._layout_of(op.sources[0]), self._layout_of(op.results[0])
        along, lanes = layout.positions.masks[op.axis], lanes_to_scatter(op, layout)
        work = Work(sum(-(-_size_of(x) // 4) for x in op.sources), len(ir.operations_of(op.body)) - 1)
        may_gather = min(map(_size_of, op.sources)) >= self._chip.smallest_shuffled
        if union(layout.warps) & along:
            bits = bits_of(along & layout.register_mask) + bits_of(along & union(layout.lanes))
            partial = scattered(folding(layout.shape, op.axis, union(bits)).result_layout(layout), lanes)
            warps = partial.positions.padded_shape[op.axis]
            made = across_warps(wanted, warps, work) if may_gather else wanted
            totals = reading_totals(reduction(partial.shape, op.axis).source_layout(made), op.axis)
            op.sources = self._exchange(builder, fold(builder, op, op.sources, bits, partial), totals)
        else:
            made = reduction(layout.shape, op.axis).result_layout(layout)
            if made != wanted:
                made = scattered(made, lanes)
            elif may_gather:
                made = within_warp(made, lanes, work)
        for result in op.results if made != wanted else ():
            uses, type_ = ir.uses_of(result), result.type
            result.set_type(ir.make_type(_type_like(result, made)))
            if uses:
                convert = ir.Builder.after(op, op).create(ir.ConvertOp, [result], [type_])
                for use in uses:
                    use.replace(convert.result)
                self._convert(convert)

    def _scan(self, op: ir.ScanOp) -> None:
        builder, layout = ir.Builder(op), self._layout_of(op.sources[0])
        along = layout.positions.masks[op.axis]
        if not (across := union(layout.warps) & along):
            return
        bits = bits_of(along & (across & -across) - 1)
        partial = folding(layout.shape, op.axis, union(bits)).result_layout(layout)
        gathered = partial.gathered(union(partial.warps) & partial.positions.masks[op.axis])
        sources = op.sources + self._exchange(builder, fold(builder, op, op.sources, bits, partial), gathered)
        attributes = {"axis": op.axis, "reverse": op.reverse}
        scan = builder.create(ir.ScanAcrossOp, sources, [x.type for x in op.results], attributes, regions=1)
        _copy_combiner(builder, op, scan)
        ir.replace(op, *scan.results)

    def _rearrange(self, op: ir.ShapeOp | ir.ConcatOp) -> None:
        if in_registers(op, self._layout_of):
            return
        builder, shape = ir.Builder(op), ir.shape_of(source_of(op))
        strides, start = row_major(ir.shape_of(op.result)), 0
        if isinstance(op, ir.ConcatOp):
            scratch = _scratch_for(builder, op.result)
            _spill(builder, scratch, op.first, strides)
            _spill(builder, scratch, op.second, strides, shape[op.axis] * strides[op.axis])
        else:
            scratch = _scratch_for(builder, op.source)
            _spill(builder, scratch, op.source, row_major(shape))
        if isinstance(op, ir.SliceOp):
            start = sum(map(int.__mul__, op.starts, row_major(shape)))
            strides = list(map(int.__mul__, op.steps, row_major(shape)))
        ir.replace(op, builder.op(ir.FetchOp, scratch, type=op.result.type, strides=strides, start=start))

    def _gather(self, op: ir.GatherOp) -> None:
        builder, shape = ir.Builder(op), ir.shape_of(op.source)
        scratch, strides = _scratch_for(builder, op.source), row_major(shape)
        _spill(builder, scratch, op.source, strides)
        where = {"strides": strides, "start": 0, "axis": op.axis, "last": shape[op.axis] - 1}
        ir.replace(op, builder.create(ir.FetchOp, [scratch, op.indices], [op.result.type], where).result)

    def _histogram(self, op: ir.HistogramOp) -> None:
        builder, (bins,) = ir.Builder(op), ir.shape_of(op.result)
        scratch = _scratch_for(builder, op.result)
        _spill(builder, scratch, builder.constant(0, op.result.type), [1])
        builder.create(ir.CountOp, [scratch, op.source], attributes={"bins": bins})
        ir.replace(op, builder.op(ir.FetchOp, scratch, type=op.result.type, strides=[1], start=0))
