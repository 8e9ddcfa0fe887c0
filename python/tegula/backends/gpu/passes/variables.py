"""Mutable integers for a pass's own state, which become values that loops and branches hand on.

n = variables.new(0)                     %n = scf.for ... iter_args(%old = 0)
for ...: write(n, read(n) + 1)     =>           scf.yield %old + 1
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.gpu.passes.rewriting import carry_more, set_next

_VARIABLE = "tilegpu.variable"
_State = dict[int, ir.Value]


class Variables:
    """Until `resolve`, a read is a marked `ub.poison`, and a write a marked `arith.ori`."""

    def __init__(self, holder: ir.HoldsBody) -> None:
        """`holder` is a kernel or one of its partitions."""
        self._holder = holder
        self._initial: list[int] = []

    def new(self, initial: int) -> int:
        self._initial.append(initial)
        return len(self._initial) - 1

    @staticmethod
    def read(builder: ir.Builder, variable: int) -> ir.Value:
        return builder.op(ir.PoisonOp, type="i32", **{_VARIABLE: variable})

    @staticmethod
    def write(builder: ir.Builder, variable: int, value: ir.Value) -> None:
        builder.create(ir.OrIOp, [value, value], ["i32"], {_VARIABLE: variable})

    def resolve(self) -> None:
        """The loops and branches that hold a write are made anew."""
        builder = ir.Builder(ir.operations_of(self._holder.body)[0])
        _visit(self._holder.body, dict(enumerate(builder.constant(x, "i32") for x in self._initial)))


def _visit(block: ir.Block, state: _State) -> _State:
    state = dict(state)
    for op in ir.operations_of(block):
        if isinstance(op, ir.ControlFlow):
            written = {ir.attribute_of(each, _VARIABLE) for each in ir.find(op, ir.OrIOp)} - {None}
            state |= _hand_on(op, sorted(written), state)
        elif isinstance(op, ir.PoisonOp) and _VARIABLE in op.attributes:
            ir.replace(op, state[ir.attribute_of(op, _VARIABLE)])
        elif isinstance(op, ir.OrIOp) and _VARIABLE in op.attributes:
            state[ir.attribute_of(op, _VARIABLE)] = op.lhs
            op.erase()
    return state


def _hand_on(op: ir.ControlFlow, written: list[int], state: _State) -> _State:
    def through(block: ir.Block, entering: list[ir.Value]) -> list[ir.Value]:
        leaving = _visit(block, state | dict(zip(written, entering, strict=True)))
        return [leaving[each] for each in written]

    before = [state[each] for each in written]
    if not written:
        for block in op.blocks:
            _visit(block, state)
        return {}
    if isinstance(op, ir.ForOp):
        loop, carried = carry_more(op, before)
        set_next(loop, carried, through(loop.body, carried))
        return dict(zip(written, loop.results[-len(written) :], strict=True))

    builder, loops = ir.Builder(op), isinstance(op, ir.WhileOp)
    types = [value.type for value in (*op.results, *before)]
    wider = builder.rebuild(op, [*op.operands, *before * loops], types)
    for old, region in zip(op.regions, wider.regions, strict=True):
        if not len(old.blocks):
            ir.Builder(builder.add_block(region), op.location).create(ir.YieldOp, before)
            continue
        old.blocks[0].append_to(region)
        block = region.blocks[0]
        entering = [block.add_argument(x.type, op.location) for x in before] if loops else before
        leaving, end = through(block, entering), ir.terminator_of(block)
        ir.Builder(end).rebuild(end, [*end.operands, *leaving], [])
        end.erase()
    ir.replace(op, *wider.results[: -len(written)])
    return dict(zip(written, wider.results[-len(written) :], strict=True))
