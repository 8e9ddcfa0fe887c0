"""What has no gradient that a kernel could compute. Each is an error at its line."""

from __future__ import annotations

from collections.abc import Container

from tegula import ir
from tegula.gradients.reverse.activity import is_float
from tegula.gradients.reverse.pointers import FOREIGN_ADVICE, chain_of
from tegula.gradients.reverse.survey import may_wait
from tegula.gradients.reverse.tracing import is_redirection, refusal, targets_of


def _is_differentiable(op: ir.PointerAccess) -> bool:
    if isinstance(op, ir.AtomicRMWOp):
        return op.kind in ("fadd", "xchg")
    return not isinstance(op, ir.AtomicCASOp)


def _may_be_address(value: ir.Value, is_pure: bool) -> bool:
    return ir.is_pointer(element := ir.element_of(value)) or (element == "i64" and not is_pure)


def check_accesses(
    holder: ir.Operation,
    arguments: Container[ir.Value],
    with_gradient: Container[ir.Value],
    replayed: Container[ir.Value],
) -> None:
    accesses = ir.find(holder, ir.PointerAccess)
    reads_back = any(chain_of(op.pointer).root in replayed for op in accesses)
    for op in accesses:
        chain = chain_of(op.pointer)
        if reads_back and may_wait(op):
            raise refusal(
                op,
                "cannot differentiate a kernel whose programs may wait for each other's stores, or depend on "
                "their order. Sum with tl.atomic_add, or launch a kernel for each stage",
            )
        if chain.root not in arguments and op.writes:
            raise refusal(
                op,
                f"cannot differentiate a store to an address that was made from an integer: {FOREIGN_ADVICE}",
            )
        carries_floats = chain.root in replayed and ir.is_float(ir.pointee_of(ir.element_of(op.pointer)))
        if chain.is_cast and (chain.root in with_gradient or carries_floats):
            raise refusal(
                op,
                "cannot differentiate an access through a pointer that was cast. Pass the array as that "
                "type, or leave it out of `grads`",
            )
        if chain.root in with_gradient and not _is_differentiable(op):
            raise refusal(
                op,
                "of the atomics, only tl.atomic_add has a gradient. Store each program's part and reduce "
                "those in another kernel, or leave this array out of `grads`",
            )
    for assembly in ir.find(holder, ir.InlineAsmOp):
        if is_redirection(assembly):
            if any(
                chain_of(each).root in with_gradient for each in targets_of(assembly) if not is_float(each)
            ):
                raise refusal(
                    assembly,
                    "a helper with its own derivative cannot give a gradient to a pointer. Load first, and "
                    "pass it the values",
                )
        elif any(_may_be_address(each, assembly.is_pure) for each in assembly.inputs):
            raise refusal(
                assembly, "cannot differentiate assembly that may touch memory: use tl.load and tl.store"
            )


def check_repeatable(holder: ir.Operation, own_memory: Container[ir.Value]) -> None:
    """For what is left after pruning: the gradient computes these again, so they must give the same."""
    for op in filter(
        ir.is_used, ir.find(holder, (ir.AtomicRMWOp, ir.AtomicCASOp, ir.ClockOp, ir.InlineAsmOp))
    ):
        if not op.is_pure and not (isinstance(op, ir.Atomic) and chain_of(op.pointer).root in own_memory):
            raise refusal(
                op,
                "the gradient depends on this result, which may differ from one launch to the next. Store it "
                "in one kernel, and load it in another",
            )
