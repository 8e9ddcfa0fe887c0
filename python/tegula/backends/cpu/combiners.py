"""The bodies of reductions and scans, on vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tegula import ir
from tegula.backends.cpu.code import vector_type, width_of
from tegula.backends.cpu.kernel_state import KernelState

Values = list[ir.Value]

IDENTITIES: dict[type[ir.Operation], float] = {
    **dict.fromkeys([ir.AddIOp, ir.OrIOp, ir.XOrIOp], 0),
    ir.AddFOp: -0.0,
    ir.MulFOp: 1.0,
    ir.MaxNumFOp: math.nan,
    ir.MinNumFOp: math.nan,
    ir.MaximumFOp: -math.inf,
    ir.MinimumFOp: math.inf,
}


class Combiner:
    """It works on a *state*, which for most is the elements themselves."""

    def __init__(self, kernel: KernelState, op: ir.Combining) -> None:
        self._kernel = kernel
        self._arguments, self._combined = ir.arguments_of(op.body), op.end.values
        self._ops = ir.operations_of(op.body)[:-1]
        self.state_size = len(op.sources)

    def enter(self, elements: Values) -> Values:
        return elements

    def leave(self, state: Values) -> Values:
        return state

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
        if (op := self.sole_operation) is None or (number := IDENTITIES.get(type(op))) is None:
            return None
        return [self._kernel.elementwise.constant(number, ir.element_of(op.result), width)]

    @property
    def sole_operation(self) -> ir.Operation | None:
        """The one that combines the two arguments, if that is all."""
        if len(self._ops) != 1:
            return None
        op = self._ops[0]
        return op if set(op.operands) == set(self._arguments) and self._combined == op.results else None


class _ExtremeOfBits(Combiner):
    """The largest fp32, in three integer instructions. To skip NaN and order zeros as floats takes seven.

    As signed integers, positive floats are in order, and negative ones in reverse and before any NaN. So the
    state is the largest and the smallest bits, the first moved up until NaN wraps around below zero.
    """

    _NANS, _SIGN = (1 << 23) - 1, 1 << 31

    def __init__(self, kernel: KernelState, op: ir.Combining, is_smallest: bool) -> None:
        super().__init__(kernel, op)
        self._code, self.state_size = kernel.code, 2
        self._negation = self._SIGN if is_smallest else 0

    def enter(self, elements: Values) -> Values:
        code, (x,) = self._code, elements
        bits = code.add(code.bitcast(x, vector_type("i32", width_of(x))), self._negation)
        return [code.add(bits, self._NANS), bits]

    def leave(self, state: Values) -> Values:
        code, (high, low) = self._code, state
        bits = code.select(code.test("sle", self._NANS, high), code.sub(high, self._NANS), low)
        return [code.bitcast(code.add(bits, self._negation), vector_type("f32", width_of(bits)))]

    def __call__(self, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> Values:
        return [self._code.max(left[0], right[0]), self._code.min(left[1], right[1])]

    def identity(self, width: int) -> Values:
        return [self._code.constant(bits, vector_type("i32", width)) for bits in (0, self._SIGN - 1)]


def for_reduction(kernel: KernelState, op: ir.ReduceOp) -> Combiner:
    combiner, machine = Combiner(kernel, op), kernel.code.machine
    sole = combiner.sole_operation
    lacks_instruction = machine.is_x86 and machine.vector_bytes < 64
    if (
        isinstance(sole, (ir.MaxNumFOp, ir.MinNumFOp))
        and ir.element_of(sole.result) == "f32"
        and lacks_instruction
    ):
        return _ExtremeOfBits(kernel, op, isinstance(sole, ir.MinNumFOp))
    return combiner
