"""Scalars that are needed before their place in the kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.backends.cpu.elementwise import has_rule, lowered_element
from tegula.backends.cpu.kernel_state import KernelState
from tegula.backends.cpu.lanes import Index, dense
from tegula.backends.cpu.nests import Nest


class Unpredictable(Exception):
    """The value depends on data that has not been read yet."""


class ScalarsAhead(dict[ir.Value, ir.Value]):
    """Computes each scalar that `given` does not know, when it is asked for. `kernel` reads from it.

    With `will_load`, that includes loads: the caller knows that the kernel makes each one if that is true.
    """

    def __init__(
        self, kernel: KernelState, given: Callable[[ir.Value], ir.Value | None], will_load: Any = None
    ) -> None:
        self.kernel = dataclasses.replace(kernel, scalars=self)
        self._given, self._will_load = given, will_load

    def __missing__(self, value: ir.Value) -> ir.Value:
        if (found := self._given(value)) is None:
            found = self._compute(ir.producer_of(value))
        self[value] = found
        return found

    def _compute(self, op: ir.Operation | None) -> ir.Value:
        if isinstance(op, ir.GridQuery):
            return self.kernel.query_grid(op)
        try:
            if isinstance(op, ir.LoadOp) and self._will_load is not None:
                return self._load(op)
            if op is not None and (isinstance(op, ir.ConstantOp) or has_rule(op)):
                return self._evaluate(op)
        except RecursionError:
            pass
        raise Unpredictable

    def _evaluate(self, op: ir.Operation) -> ir.Value:
        return dense(self.kernel.code, Nest(self.kernel).compute(op, Index()), 0)

    def _load(self, op: ir.LoadOp) -> ir.Value:
        for operand in op.operands:  # Outside the branch, where later values can use them too.
            self[operand]
        zero = self.kernel.elementwise.constant(0, lowered_element(ir.element_of(op.result)), 0)
        return self.kernel.code.choose(self._will_load, lambda: [self._evaluate(op)], lambda: [zero])[0]
