"""Has loops and branches hand on a swapped dot's result as it is, so that it can stay in tensor memory.

%y = scf.for (%x = %start)                    %t = scf.for (%u = %start.T)
  yield (tile.dot %a, %b, %x.T).T      =>       yield tile.dot %a, %b, %u
                                              %y = %t.T
"""

from __future__ import annotations

from tegula import ir
from tegula.backends.nvidia.chip import architecture_of
from tegula.passes.simplify import simplify


def _flipped(value: ir.Value) -> ir.Type:
    return ir.make_type(ir.element_of(value), ir.shape_of(value)[::-1])


def _transposed(builder: ir.Builder, value: ir.Value) -> ir.Value:
    return builder.op(ir.PermuteOp, value, type=_flipped(value), order=[1, 0])


def _retype(value: ir.Value) -> None:
    """Each user gets a transpose of its own, so that one in a branch reads the value only there."""
    value.set_type(_flipped(value))
    for use in ir.uses_of(value):
        use.replace(_transposed(ir.Builder(use.user), value))


def _flip(op: ir.ForOp | ir.IfOp, slot: int) -> None:
    def flipped_at(user: ir.Operation, values: list[ir.Value]) -> list[ir.Value]:
        return [*values[:slot], _transposed(ir.Builder(user, op.location), values[slot]), *values[slot + 1 :]]

    for end in map(ir.terminator_of, op.blocks):
        end.values = flipped_at(end, end.values)
    if isinstance(op, ir.ForOp):
        op.initial = flipped_at(op, op.initial)
        _retype(op.carried[slot])
    _retype(op.results[slot])


def carry_transposes(module: ir.Module) -> None:
    kernel = ir.kernel_of(module)
    if not architecture_of(kernel).has_tcgen05:
        return
    results, has_changed = [dot.result for dot in ir.find(kernel, ir.DotLike)], False
    for result in results:
        permutes = (op for op in ir.users_of(result) if isinstance(op, ir.PermuteOp) and op.order == (1, 0))
        for permute in list(permutes):
            ends = [op for op in ir.users_of(permute.result) if isinstance(op, ir.YieldOp)]
            if len(ends) == 1 and isinstance(holder := ends[0].parent, (ir.ForOp, ir.IfOp)):
                _flip(holder, slot := ends[0].values.index(permute.result))
                results.append(holder.results[slot])
                has_changed = True
    if has_changed:
        simplify(module)
