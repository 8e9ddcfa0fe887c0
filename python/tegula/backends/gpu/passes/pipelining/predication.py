"""How an operation that runs ahead is kept from touching memory past a loop's last iteration."""

from __future__ import annotations

from tegula import ir


def predicate(op: ir.Operation, enabled: ir.Value) -> list[ir.Value]:
    """Returns its results, which are new if it had to be made again."""
    builder = ir.Builder(op)
    if isinstance(op, ir.TMALoadOp):
        op.enabled = builder.op(ir.AndIOp, op.enabled, enabled)
    elif isinstance(op, ir.IfOp) and not op.results:
        op.condition = builder.op(ir.AndIOp, op.condition, enabled)
    elif isinstance(op, ir.CopyOp):
        op.mask = _narrowed_mask(builder, op, enabled)
    elif isinstance(op, ir.LoadOp):
        other = builder.constant(0, op.result.type) if op.other is None else op.other
        masked = builder.rebuild(
            op, [op.pointer, _narrowed_mask(builder, op, enabled), other], [op.result.type]
        )
        op.erase()
        return masked.results
    else:
        assert not isinstance(op, ir.GlobalAccess), f"{op.NAME} cannot run ahead"
    return op.results


def _narrowed_mask(builder: ir.Builder, access: ir.PointerAccess, enabled: ir.Value) -> ir.Value:
    if ir.shape_of(access.pointer):
        enabled = builder.op(ir.SplatOp, enabled, type=builder.like(access.pointer, "i1"))
    return enabled if access.mask is None else builder.op(ir.AndIOp, access.mask, enabled)
