"""Reductions and scans, one bit of the axis at a time: in registers or by shuffles.

Combiners have no identity, so padding is left out by position: the upper of two groups counts only if
its first element is real.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tegula import ir
from tegula.backends.gpu.layouts.algebra import bits_of, log2, union
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.layouts.rearrangements import BitMapping, folding, reduction
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.lowering.elementwise import FUNCTIONS, assemble
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel, Rules, Tile
from tegula.backends.nvidia.lowering.pairs import combine_registers
from tegula.errors import CompilationError

_Row = Sequence[Reg]
"""One element of each source."""
_Rows = dict[int, _Row]
_Halves = dict[int, tuple[_Row, _Row, Reg]]

_COMMUTATIVE = ir.AddIOp, ir.AddFOp, ir.MulIOp, ir.MulFOp, ir.Bitwise, ir.IntegerExtreme, ir.FloatExtreme
_REDUX: dict[type[ir.Operation], str] = {
    **{ir.AddIOp: "add.s32", ir.AndIOp: "and.b32", ir.OrIOp: "or.b32", ir.XOrIOp: "xor.b32"},
    **{ir.MinSIOp: "min.s32", ir.MinUIOp: "min.u32", ir.MaxSIOp: "max.s32", ir.MaxUIOp: "max.u32"},
}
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
        self._redux = _REDUX.get(type(ops[0])) if self._commutes else None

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

    def _fold(self, bits: Sequence[int], kept: BitMapping) -> list[Tile]:
        layout, rows, lanes = self._layout, _rows(self._sources), self._layout.lanes
        # A scan takes up each step of its fold. Otherwise the first lane's result will do.
        is_shared = any(isinstance(user, ir.ScanAcrossOp) for user in ir.users_of(self._op.sources[0]))
        own = [bit for bit in bits if bit & layout.register_mask]
        if self._commutes and own and not is_shared and self._axis not in layout.positions.padded_axes:
            step = ir.operations_of(self._op.body)[0]
            tile = combine_registers(
                self._kernel, step, layout, self._sources[0], own, FUNCTIONS[type(step)](self._kernel, step)
            )
            if tile is not None:
                layout, rows, bits = (
                    layout.without(sum(own)),
                    _rows([tile]),
                    [bit for bit in bits if bit not in own],
                )
        for at, bit in enumerate(bits):
            if set(bits[at:]) == set(layout.lanes) and (whole := self._by_redux(layout, rows)):
                rows = whole
                break
            rows = {
                register: self._merge(*pair)
                for register, pair in self._halves(layout, rows, bit, is_shared).items()
            }
            layout = layout.without(bit)
        is_ordered = not self._commutes or self._axis in layout.positions.padded_axes
        folded = sum(1 << lane for lane, basis in enumerate(lanes) if basis in bits)
        if (
            isinstance(self._op, ir.ReduceOp) and is_ordered and folded and not is_shared
        ):  # A fold's first lane is its owner.
            first = self._code.bitwise("and", self._kernel.thread, LANES - 1 & ~folded)
            rows = {
                register: [self._code.shuffle("idx", x, first) for x in row] for register, row in rows.items()
            }
        result = self._kernel.layout_of(self._op.results[0])
        return _tiles({register: rows[at] for register, at in kept.source_positions(result).items()})

    def _by_redux(self, layout: RegisterLayout, rows: _Rows) -> _Rows | None:
        """One instruction combines the 32-bit integers of all lanes (PTX ISA, "redux.sync")."""
        if (
            self._redux is None
            or self._sources[0][0].type != "i32"
            or self._axis in layout.positions.padded_axes
        ):
            return None
        text = f"redux.sync.{self._redux} $0, $1, 0xffffffff;"
        return {register: self._code.assembly(text, ["i32"], *row) for register, row in rows.items()}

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

        A thread's contiguous vector takes in the same totals, so it gathers them in one carry.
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
            for register in (layout if bit & vector else layout.without(vector)).registers:
                earlier, takes = self._earlier(layout, grouped, halves, register, bit)
                if takes.number == 0:
                    continue
                if bit & vector:
                    prefixes[register] = self._take(takes, earlier, prefixes[register])
                    continue
                carry, has_carry = carries.get(register, (earlier, code.constant(0, "i1")))
                more = self._choose(has_carry, self._apply(earlier, carry), earlier)
                carries[register] = self._choose(takes, more, carry), code.bitwise("or", has_carry, takes)
            totals = {register: self._merge(*pair) for register, pair in halves.items()}
        for register, own in prefixes.items():
            if found := carries.get(register & ~vector):
                prefixes[register] = self._take(found[1], found[0], own)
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
