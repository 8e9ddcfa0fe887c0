"""For a kernel that reads back what it stored: runs it once more, on copies, and logs what those loads see.

    store(p, x)              store(p, x); log[trip] = load(p)          once, before the sweep
    y = load(p)        ->    y = log[trip], whose gradient goes to load(p)

What is left depends on no store, so any part of it can be computed again in any order.
"""

from __future__ import annotations

from collections.abc import Container

from tegula import ir
from tegula.gradients.reverse.activity import is_float
from tegula.gradients.reverse.loops import clone_block, number_of, remove_marks, resized, trip_in
from tegula.gradients.reverse.pointers import chain_of
from tegula.gradients.reverse.tapes import READS, WRITES, Tapes
from tegula.gradients.reverse.tracing import UNCHANGED, redirect

_COPIES = "copies"
_OVERFLOW = (
    "this loop reads back what the kernel stored, and its gradient has no room to log so many iterations. "
    "Give tegula.grad more `scratch_bytes`: it stopped at iteration"
)


def _loops_around(op: ir.Operation) -> list[tuple[ir.Loop, ir.Block]]:
    """From the outermost, each with its block that holds `op`."""
    found = []
    for holder in op.ancestors():
        if isinstance(holder, ir.Loop):
            found.append((holder, op.block))
        op = holder
    return found[::-1]


def replay(
    builder: ir.Builder,
    source: ir.IfOp,
    replayed: Container[ir.Value],
    unbounded: Container[int],
    tapes: Tapes,
) -> None:
    """Emits the logging run."""
    accesses = [op for op in ir.find(source, ir.PointerAccess) if chain_of(op.pointer).root in replayed]
    logs = []
    for op in accesses:
        ir.set_attribute(op, WRITES if op.writes else READS, _COPIES)
        if op.writes:
            continue
        after, around = ir.Builder.after(op, op), _loops_around(op)
        tape = tapes.add(op.result.type, [number_of(loop) for loop, _ in around], is_log=True)
        trips, uses = [resized(after, trip_in(after, *pair), "i64") for pair in around], ir.uses_of(op.result)
        for loop, trip in zip(tape.size.loops, trips, strict=True):
            if loop in unbounded:
                fits = after.compare("slt", trip, tapes.slots[loop])
                after.create(ir.AssertOp, [fits, trip], attributes={"message": _OVERFLOW, WRITES: tape.name})
        tape.write(after, trips, op.result)
        logs.append((op, after, tape, trips, uses))
    clone_block(builder, source.blocks[0], [], {})

    remove_marks(source, READS, WRITES)
    for check in ir.find(source, ir.AssertOp):
        check.erase()
    for op, after, tape, trips, uses in logs:
        logged = tape.read(after, trips)
        if is_float(logged):
            (logged,) = redirect(after, [logged], [op.result], UNCHANGED)
        for use in uses:
            use.replace(logged)


def integers_read_back(source: ir.IfOp, replayed: Container[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    """Each (stored, logged) pair, since an integer may carry the bits of a float."""
    accesses = ir.find(source, ir.PointerAccess) if replayed else []
    stored = [list(op.operands)[1] for op in accesses if op.writes and chain_of(op.pointer).root in replayed]
    logged = [op.result for op in accesses if READS in op.attributes]
    return [(a, b) for a in stored for b in logged if not is_float(a) and not is_float(b)]
