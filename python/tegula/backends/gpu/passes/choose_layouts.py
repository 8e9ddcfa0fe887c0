"""Decides the layout in which each operation takes and gives its tiles. It changes no IR.

A tile that is only index arithmetic and broadcasts is *free*: it is computed again in each layout that
wants it. The other tiles form classes, joined by elementwise operations and control flow, and a class
has one layout. Dots set theirs first, then the largest accesses, and each choice spreads through
shape operations and reductions before the next is made.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tegula import ir
from tegula.backends.gpu.configuration import partition_of
from tegula.backends.gpu.layouts import anchors
from tegula.backends.gpu.layouts.algebra import union
from tegula.backends.gpu.layouts.encoding import contents_of
from tegula.backends.gpu.layouts.exchanges import EXCHANGE_BYTES
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.layouts.rearrangements import bit_mapping_of, reduction
from tegula.backends.gpu.layouts.reductions import lanes_to_scatter, scattered
from tegula.backends.gpu.marks import CONTIGUITY, VECTOR
from tegula.backends.gpu.passes.measure_accesses import element_size

_KEEP_LAYOUT = (
    ir.FlipOp,
    ir.CollectOp,
    ir.Elementwise,
    ir.ScanOp,
    ir.PrintOp,
    ir.AssertOp,
    ir.WaitDotsOp,
    ir.WriteOp,
    ir.ReadOp,
)
"""All of their tiles have one layout."""
CONTROL_OPS = ir.ControlFlow, ir.YieldOp, ir.ConditionOp


class OpLayouts(NamedTuple):
    """A layout for each operand and result that is a tile."""

    operands: Sequence[RegisterLayout]
    results: Sequence[RegisterLayout]


def tiles(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in values if ir.shape_of(value)]


def _is_short_row(read: ir.ReadOp) -> bool:
    shape = ir.shape_of(read.result)
    return math.prod(shape) == max(shape) <= partition_of(read).num_threads


def free_operand_layout(op: ir.Operation, result: RegisterLayout) -> RegisterLayout:
    mapping = bit_mapping_of(op)
    return mapping.source_layout(result) if mapping else result


class LayoutChoice:
    def __init__(self, holder: ir.Operation) -> None:
        """`holder` is a kernel or one of its partitions. No tile enters or leaves either."""
        self.plans: dict[ir.Operation, OpLayouts] = {}
        self.free: dict[ir.Value, list[RegisterLayout]] = {}
        """The layouts in which each free tile is wanted."""
        self._partition = partition_of(holder)
        self._chip = self._partition.chip
        self._parents: dict[ir.Value, ir.Value] = {}
        self._chosen: dict[ir.Value, RegisterLayout] = {}
        self._decided: deque[ir.Value] = deque()
        self._tiles: dict[ir.Operation, tuple[list[ir.Value], list[ir.Value]]] = {}
        self._edges: list[tuple[ir.Value, ir.Value]] = []
        self._classify(holder)

        self._neighbours: dict[ir.Value, list[ir.Operation]] = defaultdict(list)
        for op, (operands, results) in self._tiles.items():
            for value in (*operands, *results):
                self._neighbours[self._root(value)].append(op)
        self._entering: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for source, destination in self._edges:
            self._entering[self._root(destination)].append(source)

        dots = [op for op in self._tiles if isinstance(op, (ir.DotLike, ir.TMemTransfer))]
        for op in (each for each in dots if each.results):
            self._offer(op.result, self._dot(op).results[0])
        for op in (*dots, *sorted(self._tiles, key=self._urgency)):
            self._decide(op, insist=True)
            self._spread()
        for _, destination in self._edges:
            self._offer(destination, self._default(destination))
            self._spread()

    def layout_of(self, value: ir.Value) -> RegisterLayout | None:
        """That of the value's class."""
        return self._chosen.get(self._root(value))

    def _classify(self, holder: ir.Operation) -> None:
        for op in ir.walk(holder):
            if isinstance(op, ir.ControlFlow):
                self._edges += [edge for edge in op.forwarded() if ir.shape_of(edge[0])]
            if isinstance(op, ir.Loop):
                # These share a type even when only free tiles flow into them.
                for pair in zip(tiles(op.carried), tiles(op.results), strict=True):
                    self._join(list(pair))
            if isinstance(op, CONTROL_OPS):
                continue
            operands, results = tiles(op.operands), tiles(op.results)
            bound = [value for value in operands if value not in self.free]
            if len(results) == 1 and self._is_free(op, bool(bound)):
                self.free[results[0]] = []
            elif operands or results:
                self._tiles[op] = operands, results
                if isinstance(op, _KEEP_LAYOUT):
                    self._join(bound + results)
                elif isinstance(op, ir.ReduceOp):
                    self._join(bound)
                    self._join(results)
        for source, destination in self._edges:
            if source not in self.free:
                self._join([source, destination])

    @staticmethod
    def _is_free(op: ir.Operation, has_bound_operand: bool) -> bool:
        if isinstance(op, (ir.ArangeOp, ir.SplatOp, ir.BroadcastOp)):
            return True
        if isinstance(op, ir.ReadOp):  # A row of scales is read again in each layout that it is broadcast to.
            return _is_short_row(op)
        if has_bound_operand or isinstance(op, (ir.SliceOp, ir.InlineAsmOp)):
            return False
        return isinstance(op, ir.Elementwise) or bit_mapping_of(op) is not None

    def _root(self, value: ir.Value) -> ir.Value:
        path = []
        while value in self._parents:
            path.append(value)
            value = self._parents[value]
        self._parents.update(dict.fromkeys(path, value))
        return value

    def _join(self, values: list[ir.Value]) -> None:
        for value in values[1:]:
            if (root := self._root(value)) != (first := self._root(values[0])):
                self._parents[root] = first

    def _urgency(self, op: ir.Operation) -> tuple[int, ...]:
        size = max(math.prod(ir.shape_of(value)) for values in self._tiles[op] for value in values)
        anchored = isinstance(op, (ir.PointerAccess, ir.ReadOp, ir.WriteOp))
        return -size, not anchored, isinstance(op, ir.ReadOp), -ir.attribute_of(op, VECTOR, (0, 0))[1]

    def _offer(self, value: ir.Value, layout: RegisterLayout) -> None:
        pending = [(value, layout)]
        while pending:
            value, layout = pending.pop()
            if value not in self.free:
                if (root := self._root(value)) not in self._chosen:
                    self._chosen[root] = layout
                    self._decided.append(root)
            elif layout not in self.free[value]:
                self.free[value].append(layout)
                op = ir.made_by(value, ir.Operation)
                pending += [(operand, free_operand_layout(op, layout)) for operand in tiles(op.operands)]

    def _spread(self) -> None:
        while self._decided:
            root = self._decided.popleft()
            for source in self._entering[root]:
                self._offer(source, self._chosen[root])
            for op in self._neighbours[root]:
                self._decide(op, insist=False)

    def _decide(self, op: ir.Operation, insist: bool) -> None:
        if op not in self.plans and (plan := self._plan(op, insist)):
            self.plans[op] = plan
            for values, layouts in zip(self._tiles[op], plan, strict=True):
                for value, layout in zip(values, layouts, strict=True):
                    self._offer(value, layout)

    def _known(self, values: Iterable[ir.Value]) -> RegisterLayout | None:
        return next(filter(None, map(self.layout_of, values)), None)

    def _default(self, value: ir.Value) -> RegisterLayout:
        layout = anchors.coalesced(ir.shape_of(value), self._partition, length=4)
        return self._for_scans([value], layout, len(layout.shape) - 1, 1)

    def _for_scans(
        self, data: list[ir.Value], layout: RegisterLayout, axis: int, line: int
    ) -> RegisterLayout:
        """Suits a layout to the first scan of the data's class."""
        ops = (op for value in data for op in self._neighbours[self._root(value)])
        scan = next((op for op in ops if isinstance(op, ir.ScanOp)), None)
        return layout if scan is None else anchors.for_scan(layout, scan.axis, axis, line)

    def _known_or_default(self, alike: Sequence[ir.Value], insist: bool) -> RegisterLayout | None:
        return self._known(alike) or (self._default(alike[0]) if insist else None)

    def _plan(self, op: ir.Operation, insist: bool) -> OpLayouts | None:
        """From the layouts that are known by now. If they do not decide it, only when told to insist."""
        operands, results = self._tiles[op]
        layout: RegisterLayout | None
        if isinstance(op, (ir.DotLike, ir.TMemTransfer)):
            return self._dot(op)
        if isinstance(op, ir.PointerAccess):
            layout = self._access(op, insist)
        elif isinstance(op, ir.MappedBlock):
            layout = anchors.row_numbers(ir.shape_of(operands[0]), self._partition)
        elif isinstance(op, _KEEP_LAYOUT):
            layout = self._known([*results, *operands])
            if layout is None and insist:
                layout = self._for_buffer(op) if isinstance(op, (ir.ReadOp, ir.WriteOp)) else None
                layout = layout or self._default((results or operands)[0])
        elif isinstance(op, ir.ReduceOp):
            return self._reduction(op, insist)
        else:
            return self._rearrangement(op, insist)
        return OpLayouts([layout] * len(operands), [layout] * len(results)) if layout else None

    def _reduction(self, op: ir.ReduceOp, insist: bool) -> OpLayouts | None:
        """Threads share out the results, unless something has asked for them in another layout by the end."""
        operands, results = self._tiles[op]
        if not (source := self._known_or_default(operands, insist)):
            return None
        rows = reduction(source.shape, op.axis).result_layout(source)
        known = self._known(results)
        leaves_warp = union(source.warps) & source.positions.masks[op.axis]
        if rows.register_mask and rows.copy_mask and not known:
            if not insist:
                return None
            rows = self._default(results[0]) if leaves_warp else scattered(rows, lanes_to_scatter(op, source))
        return OpLayouts([source] * len(operands), [known or rows] * len(results))

    def _rearrangement(self, op: ir.Operation, insist: bool) -> OpLayouts | None:
        operands, results = self._tiles[op]
        if mapping := bit_mapping_of(op):
            # A slice never chooses for its source: a small result would put all of it in every thread.
            layout = None if isinstance(op, ir.SliceOp) else self._known(results)
            if layout is None:
                if not (source := self._known_or_default(operands, insist)):
                    return None
                layout = mapping.result_layout(source)
                if mapping.source_layout(layout) != source:
                    return OpLayouts([source], [self._known(results) or self._default(results[0])])
            return OpLayouts([mapping.source_layout(layout)] * len(operands), [layout])
        if not insist:
            return None
        if isinstance(op, ir.GatherOp):
            picked = self._known([op.result, op.indices]) or self._default(op.result)
            return OpLayouts([self.layout_of(op.source) or self._default(op.source), picked], [picked])
        return OpLayouts(
            *([self._known([v]) or self._default(v) for v in values] for values in (operands, results))
        )

    def _for_buffer(self, op: ir.ReadOp | ir.WriteOp) -> RegisterLayout:
        element, memory = contents_of(op.buffer)
        shape = ir.shape_of(op.result) if isinstance(op, ir.ReadOp) else memory.shape
        return anchors.coalesced(
            shape, self._partition, memory.inner_axis, self._chip.vector_bytes // ir.size_of(element)
        )

    def _access(self, op: ir.PointerAccess, insist: bool) -> RegisterLayout | None:
        """The layout of the access's data if that is good enough, and otherwise the coalesced one."""
        operands, results = self._tiles[op]
        shape, size = ir.shape_of(op.pointer), element_size(op)
        axis, length = ir.attribute_of(op, VECTOR, (len(shape) - 1, 1))
        if isinstance(op, ir.CopyOp):
            least, line = max(1, self._chip.smallest_copy // size), self._chip.line_bytes // size
            # Further lines of a row cost no address arithmetic only if they are known to follow the first.
            is_solid = length > 1 and ir.attribute_of(op, CONTIGUITY, 1) >= shape[axis]
            return anchors.coalesced(shape, self._partition, axis, length, least, line * is_solid)
        stored = [op.value] if isinstance(op, (ir.StoreOp, ir.AtomicStoreOp, ir.AtomicRMWOp)) else []
        best = anchors.coalesced(shape, self._partition, axis, length)
        best = self._for_scans(stored + results, best, axis, self._chip.line_bytes // size)
        data = self._known([op.expected, *results] if isinstance(op, ir.AtomicCASOp) else stored + results)
        if VECTOR not in op.attributes:
            return data or self._known(operands) or (best if insist else None)
        if data is None:
            return best if insist else None
        if best.copy_mask or not best.register_mask or (data.copy_mask and isinstance(op, ir.LoadOp)):
            return data
        near = {
            data.positions.step(axis, 1 << i) for i in range((self._chip.sector_bytes // size).bit_length())
        } - {0}
        if self._partition.number and length > 1 and math.prod(shape) * size > EXCHANGE_BYTES:
            # The rings stay full meanwhile. With a row's further lines in registers, it can pass in rounds.
            best = anchors.coalesced(shape, self._partition, axis, length, line=self._chip.line_bytes // size)
        together = not near.isdisjoint(data.lanes) or near.isdisjoint(best.lanes)
        return (
            data
            if together and data.vector_length(axis, length) >= best.vector_length(axis, length)
            else best
        )

    def _dot(self, op: ir.DotLike | ir.TMemTransfer) -> OpLayouts:
        if isinstance(op, ir.TMemTransfer):
            tile = ir.tile_in(op.buffer.type)
            size = ir.size_of(ir.element_of(tile))
            layout = self._chip.tmem_layout(ir.shape_of(tile), size, self._partition.num_warps)
            return OpLayouts(*([layout] * len(values) for values in self._tiles[op]))
        if isinstance(op, ir.TensorCoreDot):
            operands = self._chip.dot_layouts(op)
        else:
            operands = [anchors.fma_result(ir.shape_of(op.result), self._partition)]
        return OpLayouts(operands, [operands[len(tiles([op.a, op.b]))]])
