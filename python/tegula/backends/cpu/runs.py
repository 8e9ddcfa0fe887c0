"""Splits an axis into *runs*, along which the quotients in a nest's addresses do not change.

A kernel that takes a flat index apart with `//` and `%` seems to gather. Within a run, each quotient
is a scalar and each remainder counts up, so its addresses are rows again. Comparisons of such
indices are true on one stretch of the run, which needs no masks. A window over a 2-D tile gains
from that too, with a run for each row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from tegula import ir
from tegula.analysis.address.strides import source_axes
from tegula.backends.cpu.code import Int
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, Path, in_source
from tegula.backends.cpu.plan import needs_held_source
from tegula.backends.cpu.splits import Split, split_of

_SHORTEST = 6  # With a smaller divisor, the scalar work of a run costs more than a gather.
_FEWEST_WIDENED = 8  # Masked accesses.
FEWEST_TAPS = 5
_ARITHMETIC = ir.AddIOp, ir.SubIOp, ir.MulIOp, ir.HintOp, ir.ExtSIOp

Reader = Callable[[ir.Value, Index], ir.Value]
"""Gives one element of a tile."""
_Note = TypeVar("_Note")


def _located(notes: dict[tuple[ir.Value, Path], _Note], start: Index) -> dict[tuple[ir.Value, Index], _Note]:
    return {(tile, reduce(in_source, path, start)): note for (tile, path), note in notes.items()}


class _Reach(NamedTuple):
    """Steps of a compared index, until it passes the other side and until it is its type's largest."""

    to_change: Int
    to_largest: Int


def _is_upper(bound: ir.Value, counting: int) -> bool:
    """Whether a comparison turns false as that operand grows."""
    return (ir.made_by(bound, ir.CmpIOp).predicate[1] == "l") == (counting == 0)


class Runs:
    def __init__(
        self, kernel: KernelState, roots: Sequence[ir.Value], axis: int, stores: Sequence[ir.PointerAccess]
    ):
        self._kernel, self.axis = kernel, axis
        self._strides: dict[tuple[ir.Value, int | None], int | None] = {}
        self._seen: set[tuple[ir.Value, Path, bool]] = set()
        self._adopted: set[tuple[ir.Value, Path]] = set()
        self.splits: dict[tuple[ir.Value, Path], Split] = {}
        """Those whose dividends count up along the axis."""
        self._steady: dict[tuple[ir.Value, Path], None] = {}
        """Divisions of their quotients, which LLVM would not take out of a loop."""
        self._widened: dict[tuple[ir.Value, Path], None] = {}
        """Narrow indices in those dividends. A run also ends where one wraps."""
        self._bounds: dict[tuple[ir.Value, Path], int | None] = {}
        """Parts of masks that are true on one stretch of a run, and which of their operands counts up."""
        self.recomputed: set[ir.Value] = set()
        """Divisions that are scalars in a run. A copy that is held would hide that."""
        self._masks = [(store.mask, axis, Path()) for store in stores if store.mask]
        self._masked_loads: Counter[frozenset[int]] = Counter()
        """By their arrays."""
        for root in roots:
            self._search(root, axis, (), any(root == store.pointer for store in stores))
        self.is_worthwhile = any(
            len(ir.shape_of(roots[0])) == 1 or not split.is_remainder or isinstance(split.divisor, int)
            for split in self.splits.values()
        )
        """Not for the `cols % N` of a matrix's tile alone, which wraps only at its edge."""
        self._guards: dict[tuple[ir.Value, Path], int | None] = {}
        """Bounds without which the nest has no effect. A run lies wholly inside them, or is skipped."""
        is_window = max(self._masked_loads.values(), default=0) >= FEWEST_TAPS
        if not self.is_worthwhile and not is_window:
            return
        if len(stores) == 1 and isinstance(stores[0], ir.StoreOp) and stores[0].mask:
            self._find_bounds(stores[0].mask, axis, ())
            self._guards = {
                key: side for key, side in self._bounds.items() if side is None or _is_upper(key[0], side)
            }
        for mask in self._masks:
            self._find_bounds(*mask)
        self._bounds = {key: side for key, side in self._bounds.items() if key not in self._guards}
        # A window's rows have masks at both ends, even with no division.
        self.is_worthwhile |= any(
            side is not None and not _is_upper(bound, side) for (bound, _), side in self._bounds.items()
        )

    @property
    def is_widened(self) -> bool:
        """Whether to take two vectors at a time where no mask is needed, so that their sums overlap."""
        kernel = self._kernel
        return kernel.code.machine.vector_registers == 16 and len(self._masks) >= _FEWEST_WIDENED

    def are_long(self) -> Any:
        code, scalars = self._kernel.code, self._kernel.scalars
        divisors = [split.divisor for split in self.splits.values() if not isinstance(split.divisor, int)]
        return code.all_of([code.test("sle", _SHORTEST, scalars[divisor]) for divisor in divisors])

    def splits_from(self, start: Index) -> dict[tuple[ir.Value, Index], Split]:
        return _located(self.splits, start)

    def steady_from(self, start: Index) -> Container[tuple[ir.Value, Index]]:
        return _located(self._steady, start)

    def bounds_from(self, start: Index) -> dict[tuple[ir.Value, Index], int | None]:
        return _located(self._bounds, start)

    def length(self, start: Index, most: int, read: Reader) -> Int:
        """Of the run from `start`. It is no more than `most`."""
        code, length = self._kernel.code, most
        for tile, at in _located(self._widened, start):
            length = code.min(length, code.sub(2**31, code.resize(read(tile, at), "i64")))
        for (tile, at), split in self.splits_from(start).items():
            number, limit = read(split.dividend, at), 1 << ir.bit_width(ir.element_of(tile)) - 1
            divisor = split.divisor if isinstance(split.divisor, int) else self._kernel.scalars[split.divisor]
            rest = (
                read(tile, at) if split.is_remainder else code.sub(number, code.mul(read(tile, at), divisor))
            )
            # A dividend that is negative, or about to wrap, goes one element at a time.
            is_plain = code.test("ult", number, limit - most)
            left = code.select(is_plain, code.sub(divisor, rest), code.constant(1, rest.type))
            length = code.min(length, code.resize(left, "i64"))
        return length

    def guards_from(self, start: Index) -> dict[tuple[ir.Value, Index], int | None]:
        return _located(self._guards, start)

    def guarded(self, start: Index, most: int, read: Reader) -> tuple[Any, Int]:
        """Whether all guards hold at `start`, and for how long none changes."""
        code, truths, length = self._kernel.code, [], most
        for (tile, at), counting in self.guards_from(start).items():
            truths.append(read(tile, at))
            if counting is not None:
                reach = self._reach(tile, at, counting, most, read)
                length = code.min(
                    length, code.select(truths[-1], reach.to_change, code.add(reach.to_largest, 1))
                )
        return code.all_of(truths), length

    def unmasked(self, start: Index, most: int, read: Reader) -> tuple[Int, Int]:
        """From how far into the run all bounds are true, and up to where."""
        code, first, end, always = self._kernel.code, 0, most, []
        for (tile, at), counting in self.bounds_from(start).items():
            holds = read(tile, at)
            if counting is None:
                always.append(holds)
                continue
            reach = self._reach(tile, at, counting, most, read)
            if _is_upper(tile, counting):
                always.append(holds)
                end = code.min(end, reach.to_change)
            else:
                first = code.max(first, code.select(holds, code.integer(0), reach.to_change))
                if not self._is_capped(tile, counting):
                    end = code.min(end, reach.to_largest)
        return first, code.select(code.all_of(always), code.integer(end), code.integer(0)) if always else end

    def _is_capped(self, bound: ir.Value, counting: int) -> bool:
        """Whether an upper bound of the same index ends the stretch before that can wrap around."""
        op = ir.made_by(bound, ir.CmpIOp)
        paths = {path for tile, path in self._bounds if tile == bound}
        return paths <= {
            path
            for (tile, path), side in self._bounds.items()
            if side is not None
            and _is_upper(tile, side)
            and (upper := ir.made_by(tile, ir.CmpIOp)).predicate[0] == op.predicate[0]
            and (upper.lhs, upper.rhs)[side] == (op.lhs, op.rhs)[counting]
        }

    def _reach(self, bound: ir.Value, at: Index, counting: int, most: int, read: Reader) -> _Reach:
        code, op = self._kernel.code, ir.made_by(bound, ir.CmpIOp)
        moving, fixed = (read(side, at) for side in ((op.rhs, op.lhs) if counting else (op.lhs, op.rhs)))

        def gap(high: ir.Value) -> Int:
            return code.resize(
                code.op(ir.MinUIOp, code.sub(high, moving), code.constant(most, high.type)), "i64"
            )

        changes_after = op.predicate.endswith("t") != _is_upper(bound, counting)
        largest = (1 << ir.bit_width(ir.element_of(moving)) - (op.predicate[0] == "s")) - 1
        return _Reach(code.add(gap(fixed), int(changes_after)), gap(code.constant(largest, moving.type)))

    def _search(self, tile: ir.Value, axis: int, path: Path, is_address: bool) -> None:
        op = ir.producer_of(tile)
        if op is None or not ir.shape_of(tile) or (tile, path, is_address) in self._seen:
            return
        self._seen.add((tile, path, is_address))
        if is_address and split_of(op) and self._stride(tile, axis) is not None:
            self._adopt(tile, axis, path)
        elif tile in self._kernel.held or needs_held_source(op):
            return
        elif isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            if (behind := axes[axis]) is not None:
                self._search(op.source, behind, (*path, op), is_address)
        else:
            if isinstance(op, ir.LoadOp) and op.mask:
                self._masks.append((op.mask, axis, path))
                self._masked_loads[self._kernel.plan.effects.origins(op.pointer)] += 1
            for operand in op.operands:
                is_pointer = isinstance(op, ir.LoadOp) and operand == op.pointer
                self._search(operand, axis, path, is_address or is_pointer)

    def _find_bounds(self, mask: ir.Value, axis: int, path: Path) -> None:
        op = None if mask in self._kernel.held else ir.producer_of(mask)
        if isinstance(op, ir.AndIOp):
            for operand in op.operands:
                self._find_bounds(operand, axis, path)
        elif isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            if (behind := axes[axis]) is None:
                self._bounds[mask, path] = None
            else:
                self._find_bounds(op.source, behind, (*path, op))
        elif isinstance(op, ir.CmpIOp) and op.predicate not in ("eq", "ne"):
            strides = [self._stride(operand, axis) for operand in op.operands]
            if strides in ([0, 0], [0, 1], [1, 0]):
                self._bounds[mask, path] = strides.index(1) if 1 in strides else None
                for operand in op.operands:
                    self._adopt(operand, axis, path)

    def _adopt(self, tile: ir.Value, axis: int | None, path: Path) -> None:
        """Notes the divisions in a tile whose stride is known."""
        op = ir.made_by(tile, ir.Operation)
        if isinstance(op, ir.SplatOp) or (tile, path) in self._adopted:
            return
        self._adopted.add((tile, path))
        if split := split_of(op):
            self.recomputed.add(tile)
            if axis is not None and self._stride(split.dividend, axis) == 1:
                self.splits[tile, path] = split
            elif axis is not None:
                self._steady[tile, path] = None
            self._adopt(split.dividend, axis, path)
        elif isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            self._adopt(op.source, None if axis is None else axes[axis], (*path, op))
        else:
            if isinstance(op, ir.ExtSIOp) and self._stride(op.source, axis):
                self._widened[op.source, path] = None
            for operand in op.operands:
                self._adopt(operand, axis, path)

    def _stride(self, tile: ir.Value, axis: int | None) -> int | None:
        """0 or 1 within a run. None for any other, and for a tile that needs more than scalars."""
        if (tile, axis) not in self._strides:
            self._strides[tile, axis] = self._infer_stride(tile, axis)
        return self._strides[tile, axis]

    def _infer_stride(self, tile: ir.Value, axis: int | None) -> int | None:
        op = ir.producer_of(tile)
        if ir.element_of(tile) not in ("i32", "i64"):
            return None
        if split := split_of(op):
            stride, is_short = (
                self._stride(split.dividend, axis),
                isinstance(split.divisor, int) and split.divisor < _SHORTEST,
            )
            if (stride and is_short) or self._stride(ir.made_by(tile, ir.Binary).rhs, None) is None:
                return None
            return stride and int(split.is_remainder)
        if tile in self._kernel.held:
            return None
        if isinstance(op, (ir.SplatOp, ir.ConstantOp, ir.ArangeOp)):
            return int(isinstance(op, ir.ArangeOp) and axis is not None)
        if isinstance(op, ir.ShapeOp) and (axes := source_axes(op)) is not None:
            return self._stride(op.source, None if axis is None else axes[axis])
        if not isinstance(op, _ARITHMETIC):
            return None
        strides = [self._stride(operand, axis) for operand in op.operands]
        if all(stride == 0 for stride in strides):
            return 0
        counts_up = strides in ([1], [1, 0]) or (isinstance(op, ir.AddIOp) and strides == [0, 1])
        return 1 if counts_up and not isinstance(op, ir.MulIOp) else None
