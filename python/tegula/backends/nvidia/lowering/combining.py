"""Reductions and scans, one bit of the axis at a time: in registers, by shuffles, or through shared memory.

Combiners have no identity, so padding is left out by position: the upper of two groups counts only if
its first element is real.
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.backends.nvidia.layouts.linear import LANE_BITS, Layout, bits_of
from tegula.backends.nvidia.layouts.rearrangements import reduction
from tegula.backends.nvidia.lowering.elementwise import FUNCTIONS, assemble
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import Kernel, Rule, Tile
from tegula.backends.nvidia.lowering.scalars import Scalars, width_of
from tegula.backends.nvidia.lowering.transfers import exchange
from tegula.backends.nvidia.scratch import scan_steps, warp_exchange

_Row = Sequence[Reg]
"""One element of each source."""
_Rows = dict[int, _Row]

_COMMUTATIVE = {
    f"arith.{name}"
    for name in ("addi", "addf", "muli", "mulf", "andi", "ori", "xori", "maxsi", "maxui", "minsi", "minui")
    + ("maxnumf", "minnumf", "maximumf", "minimumf")
}


def _shuffle(code: Scalars, x: Reg, distance: int) -> Reg:
    if width_of(x.type) == 64:
        return code.bitcast(
            code.pack([_shuffle(code, half, distance) for half in code.unpack(code.bits(x), "i32")]), x.type
        )
    operands = code.constant(-1), code.resize(code.bits(x), "i32"), code.constant(distance), code.constant(31)
    moved = code.effect("nvvm.shfl.sync", "i32", *operands, attributes=(("kind", "#nvvm<shfl_kind bfly>"),))
    return code.bitcast(code.resize(moved, f"i{width_of(x.type)}"), x.type)


def _rows(tiles: Sequence[Tile]) -> _Rows:
    return {register: [tile[register] for tile in tiles] for register in tiles[0]}


def _tiles(rows: _Rows) -> list[Tile]:
    return [dict(zip(rows, column, strict=True)) for column in zip(*rows.values(), strict=True)]


class _Combiner:
    def __init__(self, kernel: Kernel, op: ir.Operation) -> None:
        self._kernel, self._code, self._op = kernel, kernel.code, op
        self._axis, self._reverse = ir.attribute_of(op, "axis"), ir.attribute_of(op, "reverse", False)
        block = ir.body_of(op)
        *ops, end = ir.operations_of(block)
        self._parameters, self._results = list(block.arguments), list(end.operands)
        self._steps = [
            (
                each,
                FUNCTIONS[each.name](kernel, each) if each.name in FUNCTIONS else None,
                list(each.operands),
            )
            for each in ops
        ]
        self._commutes = (
            len(ops) == 1
            and ops[0].name in _COMMUTATIVE
            and len(self._results) == 1
            and set(ops[0].operands) == set(self._parameters)
            and self._results[0] == ops[0].result
        )

    def _apply(self, left: _Row, right: _Row) -> _Row:
        known = dict(zip(self._parameters, (*left, *right), strict=True))

        def find(value: ir.Value) -> Reg:
            return known.get(value) or self._kernel.tiles[value][0]

        for op, function, operands in self._steps:
            if function:
                known[op.result] = function(*map(find, operands))
            else:
                packs = [[find(operand)] * ir.attribute_of(op, "pack") for operand in operands]
                known.update(
                    zip(op.results, (parts[0] for parts in assemble(self._kernel, op, packs)), strict=True)
                )
        return [find(result) for result in self._results]

    def _choose(self, condition: Reg, yes: _Row, no: _Row) -> _Row:
        return [self._code.select(condition, a, b) for a, b in zip(yes, no, strict=True)]

    def _merge(self, low: _Row, high: _Row, high_is_real: Reg) -> _Row:
        return self._choose(
            high_is_real, self._apply(high, low) if self._reverse else self._apply(low, high), low
        )

    def _halves(self, layout: Layout, rows: _Rows, bit: int) -> dict[int, tuple[_Row, _Row, Reg]]:
        """For each group that `bit` splits: its lower half, its upper half, and whether that is real."""
        kernel, rest = self._kernel, layout.without(bit)
        if bit in layout.threads[LANE_BITS:]:
            target = layout.gathered(bit)
            rows, layout = (
                _rows(exchange(kernel, _tiles(rows), layout, target, kernel.shared_address(self._op))),
                target,
            )
        halves = {}
        for register in rest.registers:
            low, is_real = rows[register], kernel.is_inside(rest, register | bit, [self._axis])
            if bit & layout.register_mask:
                high = rows.get(register | bit, low)
            else:
                high = [_shuffle(self._code, x, 1 << layout.threads.index(bit)) for x in low]
                if not (self._commutes and is_real.number == 1 and self._op.name == "tile.reduce"):
                    # Both lanes combine in one order, so that their copies agree to the last bit.
                    is_high = kernel.thread_bit(layout, bit)
                    low, high = self._choose(is_high, high, low), self._choose(is_high, low, high)
            halves[register] = low, high, is_real
        return halves

    def _fold_in_warp(self, layout: Layout, rows: _Rows) -> _Rows:
        along = layout.positions.masks[self._axis]
        for bit in bits_of(along & layout.register_mask) + bits_of(along & sum(layout.threads[:LANE_BITS])):
            rows = {
                register: self._merge(*pair) for register, pair in self._halves(layout, rows, bit).items()
            }
            layout = layout.without(bit)
        return rows

    def reduce(self, layout: Layout, sources: Sequence[Tile]) -> list[Tile]:
        rows = self._fold_in_warp(layout, _rows(sources))
        if between_warps := warp_exchange(layout, self._axis):
            rows = _rows(
                exchange(self._kernel, _tiles(rows), *between_warps, self._kernel.shared_address(self._op))
            )
            rows = self._fold_in_warp(between_warps[1], rows)
        kept = reduction(layout.shape, self._axis).source_positions(
            self._kernel.layout_of(self._op.results[0])
        )
        return _tiles({register: rows[position] for register, position in kept.items()})

    def scan(self, layout: Layout, sources: Sequence[Tile]) -> list[Tile]:
        """At each bit, the later half of every group takes in the total of the earlier half."""
        kernel, exchanged = self._kernel, False
        prefixes = totals = _rows(sources)
        for bit, grouped in scan_steps(layout, self._axis):
            if bit in layout.threads[LANE_BITS:]:
                if exchanged:
                    kernel.barrier()
                exchanged = True
            halves, prefixes = self._halves(grouped, totals, bit), dict(prefixes)
            for register, own in prefixes.items():
                low, high, is_real = halves[register & ~bit & ~grouped.absent]
                is_high = (
                    kernel.thread_bit(layout, bit)
                    if bit & layout.thread_mask
                    else self._code.constant(bool(register & bit), "i1")
                )
                takes = self._code.both(self._code.negate(is_high), is_real) if self._reverse else is_high
                if takes.number != 0:
                    prefixes[register] = self._choose(
                        takes, self._apply(high if self._reverse else low, own), own
                    )
            totals = {register: self._merge(*pair) for register, pair in halves.items()}
        return _tiles(prefixes)


RULES: dict[str, Rule] = {
    "tile.reduce": lambda kernel, op, *tiles: _Combiner(kernel, op).reduce(
        kernel.layout_of(op.operands[0]), tiles
    ),
    "tile.scan": lambda kernel, op, *tiles: _Combiner(kernel, op).scan(
        kernel.layout_of(op.operands[0]), tiles
    ),
}
