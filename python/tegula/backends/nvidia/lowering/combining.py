"""Reductions and scans, one bit of the axis at a time: in registers or by shuffles.

Combiners have no identity, so padding is left out by position: the upper of two groups counts only if
its first element is real.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, log2, span, union
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.layouts.rearrangements import BitMapping, folding, reduction
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.lowering.elementwise import FUNCTIONS, assemble
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.pairs import combine_registers
from tegula.backends.nvidia.lowering.scalars import width_of
from tegula.backends.nvidia.lowering.totals import REDUX, has_redux, is_fusible, redux, sum_in_chains
from tegula.errors import CompilationError

_Row = Sequence[Reg]
"""One element of each source."""
_Rows = dict[int, _Row]
_Halves = dict[int, tuple[_Row, _Row, Reg]]

_COMMUTATIVE = ir.AddIOp, ir.AddFOp, ir.MulIOp, ir.MulFOp, ir.Bitwise, ir.IntegerExtreme, ir.FloatExtreme
_IDENTITIES: dict[type[ir.Operation], float] = {ir.AddIOp: 0, ir.AddFOp: -0.0, ir.MulIOp: 1, ir.MulFOp: 1.0}


def _rows(tiles: Sequence[Tile]) -> _Rows:
    return {register: [tile[register] for tile in tiles] for register in tiles[0]}


def _tiles(rows: _Rows) -> list[Tile]:
    return [dict(zip(rows, column, strict=True)) for column in zip(*rows.values(), strict=True)]


class _Combiner:
    def __init__(self, kernel: GpuKernel, op: ir.Combining) -> None:
        self._kernel, self._code, self._op = kernel, kernel.code, op
        self._axis, self._reverse = (
            op.axis,
            isinstance(op, (ir.ScanOp, ir.FoldOp, ir.ScanAcrossOp)) and op.reverse,
        )
        self._layout, self._sources = kernel.layout_of(op.sources[0]), kernel.tiles_of(op.sources)
        *ops, _ = ir.operations_of(op.body)
        self._parameters, self._results = ir.arguments_of(op.body), op.end.values
        self._steps = [(self._function_of(each), list(each.operands), each.results) for each in ops]
        self._identity = _IDENTITIES.get(type(ops[0])) if ops else None
        self._commutes = (
            len(ops) == 1
            and isinstance(ops[0], _COMMUTATIVE)
            and len(self._results) == 1
            and set(ops[0].operands) == set(self._parameters)
            and self._results[0] == ops[0].result
        )
        self._redux = REDUX.get(type(ops[0])) if self._commutes else None

    def _function_of(self, op: ir.Operation) -> Callable[[_Row], _Row]:
        if isinstance(op, ir.InlineAsmOp):
            return lambda row: [
                parts[0] for parts in assemble(self._kernel, op, [[x] * op.pack for x in row])
            ]
        function = FUNCTIONS[type(op)](self._kernel, op)
        return lambda row: [function(*row)]

    def _apply(self, left: _Row, right: _Row) -> _Row:
        known = dict(zip(self._parameters, (*left, *right), strict=True))

        def find(value: ir.Value) -> Reg:
            return known.get(value) or self._kernel.tiles[value][0]

        for function, operands, results in self._steps:
            known.update(zip(results, function([find(each) for each in operands]), strict=True))
        return [find(result) for result in self._results]

    def _choose(self, condition: Reg, yes: _Row, no: _Row) -> _Row:
        return [self._code.select(condition, a, b) for a, b in zip(yes, no, strict=True)]

    def _merge(self, low: _Row, high: _Row, high_is_real: Reg) -> _Row:
        return self._choose(
            high_is_real, self._apply(high, low) if self._reverse else self._apply(low, high), low
        )

    def _halves(self, layout: RegisterLayout, rows: _Rows, bit: int, in_every_lane: bool = True) -> _Halves:
        """For each group that `bit` splits: its lower half, its upper half, and whether that is real.

        Without `in_every_lane`, they may be right only in the lower of two lanes.
        """
        kernel, rest = self._kernel, layout.without(bit)
        halves = {}
        for register in rest.registers:
            low, is_real = rows[register], kernel.is_inside(rest, register | bit, [self._axis])
            if bit & layout.register_mask:
                high = rows.get(register | bit, low)
            else:
                if bit not in layout.lanes:
                    raise CompilationError(f"a {self._op.NAME} across warps needs the pass expand-exchanges")
                high = [
                    self._code.shuffle("bfly", x, self._code.constant(1 << layout.lanes.index(bit)))
                    for x in low
                ]
                self._code.force(high)  # Level by level, so that the shuffles of different rows overlap.
                if self._commutes and is_real.number == 1:
                    # Order does not matter, and a scan takes the other lane's half.
                    low, high = (low, high) if self._reverse else (high, low)
                elif in_every_lane:
                    # Both lanes combine in one order, so that their copies agree to the last bit.
                    is_high = kernel.thread_bit(layout, bit)
                    low, high = self._choose(is_high, high, low), self._choose(is_high, low, high)
            halves[register] = low, high, is_real
        return halves

    def _swapped_halves(self, layout: RegisterLayout, rows: _Rows, bit: int, row: int) -> _Halves:
        """Of two rows, the lower of two lanes gets both halves of one, and the upper those of the other."""
        kernel, code, rest = self._kernel, self._code, layout.without(bit)
        is_high, distance = kernel.thread_bit(layout, bit), code.constant(1 << layout.lanes.index(bit))
        halves: _Halves = {}
        for register in rest.without(row).registers:
            first, second = rows[register], rows[register | row]
            received = [code.shuffle("bfly", x, distance) for x in self._choose(is_high, first, second)]
            is_real = kernel.is_inside(rest, register | bit, [self._axis])
            if self._commutes and is_real.number == 1:
                halves[register] = self._choose(is_high, second, first), received, is_real
            else:
                low, high = self._choose(is_high, received, first), self._choose(is_high, second, received)
                halves[register] = low, high, is_real
            code.force(received)
        return halves

    def _fold(self, bits: Sequence[int], kept: BitMapping) -> list[Tile]:
        layout, rows, lanes = self._layout, _rows(self._sources), self._layout.lanes
        # A scan takes up each step of its fold. Otherwise the first lane's result will do.
        is_shared = any(isinstance(user, ir.ScanAcrossOp) for user in ir.users_of(self._op.sources[0]))
        own = [bit for bit in bits if bit & layout.register_mask]
        if own and not is_shared and (tile := self._fold_registers(own)):
            layout, rows = layout.without(sum(own)), _rows([tile])
            bits = [bit for bit in bits if bit not in own]
        result = self._kernel.layout_of(self._op.results[0])
        # The lanes that the result has rows in, where the source had a part of the axis.
        scattered = {
            bit: kept.sources[row]
            for bit, row in zip(lanes, result.lanes, strict=True)
            if row and bit in bits
        }
        for at, bit in enumerate(bits):
            if set(bits[at:]) == set(lanes) and not scattered and (whole := self._by_redux(layout, rows)):
                rows = whole
                break
            if bit in scattered:
                threads = tuple(scattered[bit] if basis == bit else basis for basis in layout.threads)
                rest = RegisterLayout(layout.shape, threads, layout.lane_bits, layout.absent | bit)
                halves = self._swapped_halves(layout, rows, bit, scattered[bit])
            else:
                rest, halves = layout.without(bit), self._halves(layout, rows, bit, is_shared)
            layout, rows = rest, {register: self._merge(*pair) for register, pair in halves.items()}
        is_ordered = not self._commutes or self._axis in layout.positions.padded_axes
        folded = sum(
            1 << lane for lane, basis in enumerate(lanes) if basis in bits and basis not in scattered
        )
        # A fold's first lane is its owner.
        if isinstance(self._op, ir.ReduceOp) and is_ordered and folded and not is_shared:
            first = self._code.bitwise("and", self._kernel.thread, LANES - 1 & ~folded)
            rows = {
                register: [self._code.shuffle("idx", x, first) for x in row] for register, row in rows.items()
            }
        return _tiles({register: rows[at] for register, at in kept.source_positions(result).items()})

    def _fold_registers(self, bits: Sequence[int]) -> Tile | None:
        """In another order than bit by bit, where the combiner allows one and that is shorter."""
        kernel, layout, tile = self._kernel, self._layout, self._sources[0]
        if not self._commutes or self._axis in layout.positions.padded_axes:
            return None
        step = ir.operations_of(self._op.body)[0]
        function = FUNCTIONS[type(step)](kernel, step)
        if paired := combine_registers(kernel, step, layout, tile, bits, function):
            return paired
        if not isinstance(step, ir.AddFOp) or width_of(tile[0].type) < 32 or not is_fusible(tile[0]):
            return None
        return {
            first: sum_in_chains(self._code, [tile[first | part] for part in span(bits)], function)
            for first in layout.without(sum(bits)).registers
        }

    def _by_redux(self, layout: RegisterLayout, rows: _Rows) -> _Rows | None:
        if self._redux is None or self._axis in layout.positions.padded_axes:
            return None
        if not has_redux(self._redux, self._sources[0][0].type):
            return None
        return {register: [redux(self._code, self._redux, x)] for register, (x,) in rows.items()}

    def fold(self, bits: Sequence[int]) -> list[Tile]:
        return self._fold(bits, folding(self._layout.shape, self._axis, union(bits)))

    def reduce(self) -> list[Tile]:
        layout, along = self._layout, self._layout.positions.masks[self._axis]
        bits = bits_of(along & layout.register_mask) + bits_of(along & layout.thread_mask)
        return self._fold(bits, reduction(layout.shape, self._axis))

    def _totals_of_warps(self, folded: int) -> _Rows:
        """What a `scan_across` is given, by the positions that the groups have in the whole tile."""
        count = len(self._op.results)
        rows, layout = _rows(self._sources[count:]), self._kernel.layout_of(self._op.sources[count])
        places = folding(self._layout.shape, self._axis, folded).source_positions(layout)
        return {at: rows[register] for register, at in places.items()}

    def scan(self) -> list[Tile]:
        """At each bit, the later half of every group takes in the total of the earlier half.

        A thread's contiguous vector takes in the same totals, so it gathers them in one carry, which then
        runs through it.
        """
        layout, sources = self._layout, self._sources[: len(self._op.results)]
        code, bits = self._code, layout.positions.bits(self._axis)
        vector = sum(bits[: log2(layout.vector_length(self._axis, 1 << len(bits)))])
        totals, prefixes, grouped = _rows(sources), _rows(sources), layout
        carries: dict[int, tuple[_Row, Reg]] = {}
        if self._commutes and self._identity is not None:
            nothing = [code.constant(self._identity, sources[0][0].type)], code.constant(1, "i1")
            carries = dict.fromkeys(layout.without(vector).registers, nothing)
        across = union(layout.warps) & union(bits) if isinstance(self._op, ir.ScanAcrossOp) else 0
        for bit in bits:
            if bit == across & -across:
                totals, grouped = self._totals_of_warps(grouped.absent), grouped.gathered(across)
            halves = self._halves(grouped, totals, bit)
            grouped = grouped.without(bit)
            for register in () if bit & vector else layout.without(vector).registers:
                earlier, takes = self._earlier(layout, grouped, halves, register, bit)
                if takes.number == 0:
                    continue
                carry, has_carry = carries.get(register, (earlier, code.constant(0, "i1")))
                more = self._choose(has_carry, self._apply(earlier, carry), earlier)
                carries[register] = self._choose(takes, more, carry), code.bitwise("or", has_carry, takes)
            totals = {register: self._merge(*pair) for register, pair in halves.items()}
        step = bits[0] if bits else 0
        for register in sorted(prefixes, reverse=self._reverse):
            previous = register + step if self._reverse else register - step
            if previous & ~vector == register & ~vector and previous in prefixes and vector:
                is_real = self._kernel.is_inside(layout, previous, [self._axis] if self._reverse else [])
                prefixes[register] = self._take(is_real, prefixes[previous], prefixes[register])
            elif found := carries.get(register & ~vector):
                prefixes[register] = self._take(found[1], found[0], prefixes[register])
        return _tiles(prefixes)

    def _take(self, condition: Reg, earlier: _Row, own: _Row) -> _Row:
        return self._choose(condition, self._apply(earlier, own), own)

    def _earlier(
        self, layout: RegisterLayout, grouped: RegisterLayout, halves: _Halves, register: int, bit: int
    ) -> tuple[_Row, Reg]:
        """The total of the earlier half of an element's group, and whether the element is past it."""
        kernel, code = self._kernel, self._code

        def pick(group: int, undecided: list[int]) -> _Row:
            """After the exchange a thread holds every warp's groups, and its own number says which is its."""
            if not undecided:
                low, high, is_real = halves[group]
                return [*high, is_real] if self._reverse else [*low, code.constant(1, "i1")]
            first, *rest = undecided
            if group | first not in halves:
                return pick(group, rest)
            return self._choose(
                kernel.thread_bit(layout, first), pick(group | first, rest), pick(group, rest)
            )

        *total, is_real = pick(
            register & ~grouped.absent, bits_of(grouped.register_mask & layout.thread_mask)
        )
        is_high = (
            kernel.thread_bit(layout, bit)
            if bit & layout.thread_mask
            else code.constant(bool(register & bit), "i1")
        )
        return total, code.both(code.negate(is_high), is_real) if self._reverse else is_high


RULES: Rules = {
    ir.ReduceOp: lambda kernel, op: _Combiner(kernel, op).reduce(),
    ir.FoldOp: lambda kernel, op: _Combiner(kernel, op).fold(op.bits),
    **dict.fromkeys([ir.ScanOp, ir.ScanAcrossOp], lambda kernel, op: _Combiner(kernel, op).scan()),
}
