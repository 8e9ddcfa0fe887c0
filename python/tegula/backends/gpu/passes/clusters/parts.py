"""Rewrites each operation for one block's part of its tiles, with exchanges where two cuts disagree."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tegula import ir
from tegula.backends.gpu.marks import REPLICATED
from tegula.backends.gpu.passes.clusters.choice import Step
from tegula.backends.gpu.passes.clusters.cuts import Axis, Cut, happens_once
from tegula.backends.gpu.passes.clusters.exchanges import Exchanges, resized
from tegula.backends.gpu.remarks import remark


def take_parts(kernel: ir.FuncOp, steps: Sequence[Step], blocks: int) -> None:
    _Parts(kernel, blocks).rewrite(steps)


def move_to_part(access: ir.ViewAccess, axis: int, block: ir.Value) -> None:
    """Gives an access whose tile has shrunk along an axis a view of its own, and this block's offset."""
    builder, maker, shape = ir.Builder(access), access.maker, ir.shape_of(access.tile)
    view = f"!tile.view<{ir.make_type(ir.element_of(access.tile), shape)}>"
    access.view = ir.Builder.after(maker, maker).rebuild(maker, maker.operands, [view]).result
    if ir.shape_of(access.offsets[axis]):  # The rows that it names have been cut already.
        return
    offsets, distance = access.offsets, builder.op(ir.MulIOp, block, builder.constant(shape[axis], "i32"))
    offsets[axis] = builder.op(ir.AddIOp, offsets[axis], distance)
    access.offsets = offsets


class _Parts:
    def __init__(self, kernel: ir.FuncOp, blocks: int) -> None:
        self._kernel, self._blocks = kernel, blocks
        start = ir.Builder(ir.operations_of(kernel.body)[0], kernel.location)
        self._block = start.op(ir.BlockIdOp, type="i32", count=blocks)
        self._exchanges = Exchanges(self._block, blocks)
        self._versions: dict[ir.Value, dict[Axis, ir.Value]] = {}
        self._moves_indices = False

    def rewrite(self, steps: Sequence[Step]) -> None:
        handed_on = [step for step in steps if isinstance(step.op, ir.ControlFlow)]
        operations = [step for step in steps if not isinstance(step.op, ir.ControlFlow)]
        for step in handed_on:
            for value in step.results:
                value.set_type(self._part_type(value, axis := step.chosen[0].results))
                self._versions[value] = {axis: value}
        for step in operations:
            for cut in step.chosen:
                for old, new in zip(step.results, self._make(step, cut), strict=True):
                    if ir.shape_of(old):
                        self._versions.setdefault(old, {})[cut.results] = new
                    else:
                        old.replace_all_uses_with(new)
        for step in handed_on:
            for use, value in step.inputs:
                use.replace(self._version(value, step.chosen[0].results, step.op))
        for step in reversed(operations):
            step.op.erase()
        for hint in ir.find(self._kernel, ir.HintOp) if self._moves_indices else ():
            # It speaks of the first of each contiguous group, and an exchange hides the groups.
            if hint.kind == "divisibility" and ir.shape_of(hint.result):
                ir.replace(hint, hint.source)

    def _part_type(self, value: ir.Value, axis: Axis) -> ir.Type:
        return value.type if axis is None else resized(value, axis, ir.shape_of(value)[axis] // self._blocks)

    def _version(self, value: ir.Value, axis: Axis, user: ir.Operation) -> ir.Value:
        versions = self._versions[value]
        if axis not in versions:
            self._moves_indices |= not ir.is_float(ir.element_of(value))
            if axis is not None:
                whole = self._version(value, None, user)
                versions[axis] = self._exchanges.own_part(ir.Builder.after(whole, user), whole, axis)
            else:
                split, part = next(iter(versions.items()))
                assert split is not None
                versions[None] = self._exchanges.whole(ir.Builder.after(part, user), part, split)
                self._explain(
                    ir.made_by(versions[None], ir.Operation), "a tile is put together from its parts"
                )
        return versions[axis]

    @staticmethod
    def _explain(op: ir.Operation, what: str) -> None:
        if any(isinstance(outer, ir.Loop) for outer in op.ancestors()):
            remark(op, "exchange between blocks in a loop", f"{what} in every iteration")

    def _make(self, step: Step, cut: Cut) -> list[ir.Value]:
        builder = ir.Builder(step.op)
        inputs = [
            self._version(x, axis, step.op) for (_, x), axis in zip(step.inputs, cut.operands, strict=True)
        ]
        op = builder.clone(step.op)
        for (use, _), value in zip(step.inputs, inputs, strict=True):
            ir.Use(op, use.position).replace(value)
        for result in op.results:
            result.set_type(self._part_type(result, cut.results))
        if isinstance(op, ir.Atomic) and op.scope == "cta":
            ir.set_attribute(op, "scope", "gpu")
        if isinstance(op, ir.Combining) and cut.is_across:
            self._explain(op, "the blocks combine their totals")
            across = self._exchanges.scan if isinstance(op, ir.ScanOp) else self._exchanges.reduce
            return across(builder, op)
        if cut.is_split:
            return self._own(builder, op, cut)
        if isinstance(op, ir.ViewLoadOp):
            ir.mark(op, REPLICATED)
        return self._in_first_block(builder, op, ir.is_used(step.op)) if happens_once(op) else op.results

    def _own(self, builder: ir.Builder, op: ir.Operation, cut: Cut) -> list[ir.Value]:
        """For the operations that depend on where in the tile their part lies, or on its size."""
        if isinstance(op, ir.ViewAccess) and cut.axis is not None:
            move_to_part(op, cut.axis, self._block)
        elif isinstance(op, ir.ConstantOp):
            number = op.attributes["value"].get_splat_value()
            op.attributes["value"] = ir.mlir.DenseElementsAttr.get_splat(op.result.type, number)
        elif isinstance(op, ir.ArangeOp):
            start = builder.op(ir.MulIOp, self._block, builder.constant(ir.shape_of(op.result)[0], "i32"))
            return [builder.op(ir.AddIOp, op.result, builder.op(ir.SplatOp, start, type=op.result.type))]
        elif isinstance(op, ir.HintOp) and cut.axis is not None:
            size, element, values = (
                ir.shape_of(op.result)[cut.axis],
                ir.element_of(op.result),
                list(op.values),
            )
            is_in_bytes = op.kind == "divisibility" and ir.is_pointer(element)
            unit = ir.size_of(ir.pointee_of(element)) if is_in_bytes else 1
            values[cut.axis] = math.gcd(values[cut.axis], (size & -size) * unit)
            ir.set_attribute(op, "values", values)
        return op.results

    def _in_first_block(self, builder: ir.Builder, op: ir.Operation, is_used: bool) -> list[ir.Value]:
        is_first = builder.compare("eq", self._block, builder.constant(0, "i32"))
        results = builder.if_else(
            is_first,
            lambda: builder.clone(op).results,
            lambda: [builder.constant(0, result.type) for result in op.results],
        )
        op.erase()
        return [self._exchanges.from_first(builder, result) for result in results] if is_used else results
