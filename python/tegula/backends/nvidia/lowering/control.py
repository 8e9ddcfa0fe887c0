"""Loops and branches. Their conditions are scalars, so all threads of a program take the same path."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tegula import ir
from tegula.backends.nvidia.layouts.linear import bits_of, span
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import Kernel, Rule, Tile, type_of
from tegula.backends.nvidia.lowering.scalars import width_of
from tegula.backends.nvidia.passes.rewriting import ancestors, users_of

_MOST_COPIES = 64


class _Carrier:
    """Turns tiles into the registers that cross a jump, and back. Narrow elements stay packed."""

    def __init__(self, kernel: Kernel, values: Iterable[ir.Value]) -> None:
        self._code = kernel.code
        self._forms = [(type_of(value), self._groups(kernel, value)) for value in values]

    @staticmethod
    def _groups(kernel: Kernel, value: ir.Value) -> list[list[int]]:
        layout, width = kernel.layout_of(value), width_of(type_of(value))
        count = 32 // width if 1 < width < 32 and not layout.positions.padded_axes else 1
        # Loads and fragments alike hold neighbours in the bits just below the first lane's.
        below = bits_of(layout.register_mask & layout.threads[0] - 1)
        axis = next((mask for mask in layout.positions.masks if mask & layout.threads[0]), -1)
        word = [bit for bit in below if bit & axis][: count.bit_length() - 1]
        return [[first | part for part in span(word)] for first in layout.registers if not first & sum(word)]

    def flatten(self, tiles: Sequence[Tile]) -> list[Reg]:
        return [
            self._code.pack([tile[r] for r in group]) if len(group) > 1 else tile[group[0]]
            for tile, (_, groups) in zip(tiles, self._forms, strict=True)
            for group in groups
        ]

    def restore(self, registers: Sequence[Reg]) -> list[Tile]:
        words = iter(registers)
        return [
            {
                r: part
                for group in groups
                for r, part in zip(group, self._code.unpack(next(words), type), strict=True)
            }
            for type, groups in self._forms
        ]


def settle_floats(kernel: Kernel, op: ir.Operation) -> None:
    """Emits the float tiles that outlive `op` before it, or else their ingredients would outlive it."""
    waiting, kernel.unsettled = kernel.unsettled, []
    for value in (each for each in waiting if ir.is_float(ir.element_of(each))):
        holders = (
            next(o for o in (user, *ancestors(user)) if o.block == op.block) for user in users_of(value)
        )
        if any(op.is_before_in_block(holder) for holder in holders):
            kernel.code.force(_Carrier(kernel, [value]).flatten([kernel.tiles[value]]))


def _run(kernel: Kernel, block: ir.Block, arguments: Sequence[Tile]) -> list[Tile]:
    kernel.tiles.update(zip(block.arguments, arguments, strict=True))
    location = kernel.code.location
    results = kernel.lower_block(block)
    kernel.code.location = location
    return results


def _for(
    kernel: Kernel, op: ir.Operation, lower: Tile, upper: Tile, step: Tile, *initial: Tile
) -> list[Tile]:
    settle_floats(kernel, op)
    code, carrier = kernel.code, _Carrier(kernel, op.results)
    sign = "u" if "unsignedCmp" in op.attributes else "s"
    lowest = 0 if sign == "u" else -(1 << width_of(step[0].type) - 1)

    def run(state: list[Reg], copies: int) -> list[Reg]:
        """Runs `copies` iterations at a time, for as long as that many are left."""

        def limit(distance: int) -> Reg:
            # The index is tested before it moves, against a limit that saturates, so it never wraps.
            reach = code.mul(step[0], distance)
            return (
                code.sub(code.intrinsic(f"{sign}max", upper[0], code.add(reach, lowest)), reach)
                if distance
                else upper[0]
            )

        def body(registers: list[Reg]) -> tuple[Reg, list[Reg]]:
            index, tiles = registers[0], carrier.restore(registers[1:])
            for _ in range(copies):
                tiles, index = _run(kernel, ir.body_of(op), [{0: index}, *tiles]), code.add(index, step[0])
            return code.compare(f"{sign}lt", registers[0], limit(2 * copies - 1)), [
                index,
                *carrier.flatten(tiles),
            ]

        return code.repeat(state, body, guard=code.compare(f"{sign}lt", state[0], limit(copies - 1)))

    state = [lower[0], *carrier.flatten(initial)]
    factor = min(ir.attribute_of(op, "tile.loop_unroll_factor", 1), _MOST_COPIES)
    if factor > 1 and sign == "s" and 0 < (step[0].number or 0) < 1 << 16:
        # Should the index wrap after the last iteration, nothing is left over.
        first = run(state, factor)
        wrapped = code.compare("slt", first[0], lower[0])
        state = [code.select(wrapped, upper[0], first[0]), *first[1:]]
    return carrier.restore(run(state, 1)[1:])


def _while(kernel: Kernel, op: ir.Operation, *initial: Tile) -> list[Tile]:
    settle_floats(kernel, op)
    tested, passed = _Carrier(kernel, op.operands), _Carrier(kernel, op.results)

    def test(registers: list[Reg]) -> tuple[Reg, list[Reg]]:
        goes_on, *values = _run(kernel, ir.body_of(op), tested.restore(registers))
        return goes_on[0], passed.flatten(values)

    def body(registers: list[Reg]) -> list[Reg]:
        return tested.flatten(_run(kernel, ir.body_of(op, 1), passed.restore(registers)))

    return passed.restore(kernel.code.while_loop(tested.flatten(initial), test, body))


def _if(kernel: Kernel, op: ir.Operation, condition: Tile) -> list[Tile]:
    settle_floats(kernel, op)
    carrier = _Carrier(kernel, op.results)

    def side(region: int) -> list[Reg]:
        return (
            carrier.flatten(_run(kernel, ir.body_of(op, region), ()))
            if len(op.regions[region].blocks)
            else []
        )

    return carrier.restore(kernel.code.branch(condition[0], lambda: side(0), lambda: side(1)))


RULES: dict[str, Rule] = {"scf.for": _for, "scf.while": _while, "scf.if": _if}
