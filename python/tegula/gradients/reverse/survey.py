"""Writes down how a kernel computes its addresses, so that a launch can reason about them without MLIR.

`tegula.gradients.surveys` says what the result holds.
"""

from __future__ import annotations

from typing import Any

from tegula import ir
from tegula.gradients.indices import OPERATIONS
from tegula.gradients.reverse.forward import Forward
from tegula.gradients.reverse.loops import number_of
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.surveys import LOAD, OUTSIDE, STORE, UPDATE, Access, Node, Survey


def _name_of(op: ir.Operation) -> str:
    return op.NAME.partition(".")[2]


def _is_integer(value: ir.Value) -> bool:
    return not ir.is_float(ir.element_of(value))


def _is_followed(op: ir.Operation | None) -> bool:
    return op is not None and _name_of(op) in OPERATIONS and all(map(_is_integer, op.operands))


def _detail_of(op: ir.Operation) -> Any:
    if isinstance(op, ir.ConstantOp):
        return int(op.value)
    return next(
        (getattr(op, name) for name in ("axis", "order", "start", "predicate") if hasattr(op, name)), None
    )


class _Writer:
    def __init__(self, kernel: ir.FuncOp) -> None:
        self.nodes: list[Node] = []
        self.arguments = ir.arguments_of(kernel.body)
        self._places: dict[ir.Value | ir.Operation, int] = {}

    def loop_around(self, block: ir.Block) -> int:
        holder = ir.holder_of(block)
        loop = next((op for op in (holder, *holder.ancestors()) if isinstance(op, ir.Loop)), None)
        return OUTSIDE if loop is None else self._places[loop]

    def add_loop(self, loop: ir.Loop) -> int:
        bounds = [loop.lower, loop.upper, loop.step] if isinstance(loop, ir.ForOp) else []
        operands, place = [self.node_of(bound) for bound in bounds], self.loop_around(loop.block)
        bits = ir.bit_width(ir.element_of(bounds[0])) if bounds else 64
        self._places[loop] = len(self.nodes)
        if isinstance(loop, ir.ForOp):
            self._places[loop.index] = len(self.nodes)
        self.nodes.append(Node("loop", operands, None, bits, (), place))
        return self._places[loop]

    def node_of(self, wanted: ir.Value) -> int:
        pending = [wanted]
        while pending:  # Not by recursion, since unrolled kernels have long chains.
            value = pending[-1]
            op = ir.producer_of(value)
            operands = list(op.operands) if op is not None and _is_followed(op) else []
            if waiting := [each for each in operands if each not in self._places]:
                pending += waiting
            elif pending.pop() not in self._places:
                self._places[value] = len(self.nodes)
                self.nodes.append(self._describe(value, op, [self._places[each] for each in operands]))
        return self._places[wanted]

    def _describe(self, value: ir.Value, op: ir.Operation | None, operands: list[int]) -> Node:
        name, detail, element = "unknown", None, ir.element_of(value)
        if value in self.arguments:
            name, detail = (
                ("constant", 0) if ir.is_pointer(element) else ("parameter", self.arguments.index(value))
            )
        elif op is not None and _is_followed(op):
            name, detail = _name_of(op), _detail_of(op)
        place = self.loop_around(ir.block_of(value))
        return Node(name, operands, detail, ir.bit_width(element), ir.shape_of(value), place)

    def conditions_of(self, access: ir.PointerAccess) -> list[tuple[int, bool]]:
        found = [] if access.mask is None else [(self.node_of(access.mask), True)]
        inner: ir.Operation = access
        for op in access.ancestors():
            if isinstance(op, ir.IfOp):
                found.append((self.node_of(op.condition), inner.block == op.blocks[0]))
            inner = op
        return found


def _kind_of(access: ir.PointerAccess) -> str:
    if not access.writes:
        return LOAD
    return STORE if not access.reads or getattr(access, "kind", "") == "xchg" else UPDATE


def may_wait(access: ir.PointerAccess) -> bool:
    """Whether a program may learn from it how far another has come."""
    return access.is_volatile if isinstance(access, ir.LoadOp) else ir.is_used(access)


def survey(forward: Forward) -> Survey:
    writer, loops, accesses = _Writer(forward.kernel), {}, []
    for op in ir.find(forward.kernel, (ir.Loop, ir.PointerAccess)):
        if isinstance(op, ir.Loop):
            loops[number_of(op)] = writer.add_loop(op)
        elif isinstance(op, ir.PointerAccess) and (root := chain_of(op.pointer).root) in writer.arguments:
            place = writer.node_of(op.pointer), writer.conditions_of(op), writer.loop_around(op.block)
            accesses.append(Access(writer.arguments.index(root), _kind_of(op), *place))
    scatters = bool(ir.find(forward.kernel, (ir.GatherOp, ir.Sorting)))
    waits = any(map(may_wait, ir.find(forward.kernel, ir.PointerAccess)))
    return Survey(writer.nodes, [loops[number] for number in range(forward.loops)], accesses, scatters, waits)
