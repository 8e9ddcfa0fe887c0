"""Atomics on whole rows, as plain vector instructions under a lock.

A lock guards every kilobyte of memory whose address hashes to it. All atomics of the kernel that may
write the same arrays take it too. The runtime keeps other launches' atomics away meanwhile, or else
gives no locks, as for memory that processes share. Then every element takes an atomic instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tegula import ir
from tegula.backends.cpu.code import POINTER, CpuBuilder, Int
from tegula.backends.cpu.plan import FusionPlan
from tegula.backends.cpu.scratch import Scratch
from tegula.backends.cpu.splits import wrapped_row_length

GUARDED_BYTES = 1024
_SHORTEST_ROW = 8  # A lock costs about as much as one atomic instruction on up to four elements.
_BEGIN_ATOMICS = 24  # Its offset in `TegulaHeader`.
_NAMED_ARGUMENTS = range(63)  # One bit each.
_LOCK_BITS, _LOCK_BYTES = 10, 64  # TEGULA_ROW_LOCKS
_HASH_FACTOR = 0x9E3779B97F4A7C15
_SPINS_PER_YIELD = 256
_EXCHANGE, _RELAXED, _ACQUIRE, _RELEASE = 0, 2, 4, 5  # As the LLVM dialect numbers them.


def row_axis(plan: FusionPlan, op: ir.PointerAccess) -> int | None:
    """The axis along which an update is likely to cover long enough rows."""
    shape, axis = ir.shape_of(op.pointer), plan.strides.contiguous_axis(op.pointer)
    if (
        axis is None
        and shape
        and wrapped_row_length(plan.strides, op.pointer, len(shape) - 1) >= _SHORTEST_ROW
    ):
        axis = len(shape) - 1
    return (
        axis if isinstance(op, ir.AtomicRMWOp) and axis is not None and shape[axis] >= _SHORTEST_ROW else None
    )


class RowLocks:
    """Creating one asks the runtime for the locks, at the start of the kernel."""

    def __init__(self, code: CpuBuilder, plan: FusionPlan, header: ir.Value, arguments: ir.Value) -> None:
        self._code = code
        writers = [op for op in plan.ops if isinstance(op, ir.Atomic) and op.writes]

        def meet(a: ir.Atomic, b: ir.Atomic) -> bool:
            return a == b or plan.effects.may_overlap(*(plan.effects.origins(op.pointer) for op in (a, b)))

        # A device knows nothing of these locks, and a launch that waits could keep others out for ever.
        may_lock = not plan.waiting.loops and all(op.scope != "sys" for op in writers)
        rows = [op for op in writers if may_lock and row_axis(plan, op) is not None]
        arrays = {position for op in rows for position in plan.effects.origins(op.pointer)}
        if not arrays <= set(_NAMED_ARGUMENTS):  # The runtime must ask whether processes share them.
            rows, arrays = [], set()
        self._guarded = {op for op in writers if any(meet(op, row) for row in rows)}
        self._table: Int = self._begin(header, arguments, arrays) if writers else 0

    def _begin(self, header: ir.Value, arguments: ir.Value, arrays: set[int]) -> ir.Value:
        code = self._code
        function = code.load(code.pointer(_BEGIN_ATOMICS, header), "i64")

        def call() -> list[ir.Value]:
            passed = [header, arguments, code.constant(sum(1 << position for position in arrays), "i64")]
            return [code.address(code.call_pointer(code.pointer(function), passed, POINTER))]

        return code.if_else(code.test("ne", function, 0), call, lambda: [code.integer(0)])[0]

    def apply_to(self, op: ir.Operation) -> Any:
        """False, or a run-time test of whether it has to take locks."""
        return op in self._guarded and self._code.test("ne", self._table, 0)

    def lock_of(self, address: Int) -> Int:
        code = self._code
        hashed = code.mul(code.div(address, GUARDED_BYTES), _HASH_FACTOR)
        return code.add(self._table, code.mul(code.div(hashed, 1 << 64 - _LOCK_BITS), _LOCK_BYTES))

    @contextmanager
    def taking(self, scratch: Scratch) -> Iterator[Callable[[Int], None]]:
        """Gives a function that takes an address's lock, and keeps it until another is needed."""
        code, state = self._code, scratch.allocate("i64", (3,))
        stretch, held, spare = (scratch.pointer(state, [at]) for at in range(3))

        def change(wanted: ir.Value, lock: ir.Value) -> None:
            self._free(code.load(held, "i64"))
            self._take(lock)
            code.create("llvm.fence", attributes={"ordering": _RELEASE})
            code.store(stretch, wanted)
            code.store(held, lock)

        def take(address: Int) -> None:
            wanted = code.div(address, GUARDED_BYTES)
            code.if_else(
                code.test("ne", code.load(stretch, "i64"), wanted),
                lambda: change(wanted, self.lock_of(address)),
            )

        code.store(stretch, code.integer(-1))
        code.store(held, code.address(spare))
        yield take
        self._free(code.load(held, "i64"))

    def _free(self, lock: Int) -> None:
        operands = [self._code.constant(0, "i32"), self._code.pointer(lock)]
        self._code.create("llvm.store", operands, attributes={"alignment": 4, "ordering": _RELEASE})

    def _take(self, lock: Int) -> None:
        code, pointer = self._code, self._code.pointer(lock)

        def is_taken(_: object) -> ir.Value:
            one = code.constant(1, "i32")
            old = code.op("llvm.atomicrmw", pointer, one, type="i32", bin_op=_EXCHANGE, ordering=_ACQUIRE)
            return code.test("ne", old, 0)

        code.while_loop([], is_taken, lambda _: code.call_shared(("await",), [pointer], self._await))

    def _await(self, pointer: ir.Value) -> None:
        code = self._code

        def is_taken(_: object) -> ir.Value:
            return code.test(
                "ne", code.op("llvm.load", pointer, type="i32", alignment=4, ordering=_RELAXED), 0
            )

        def spin(state: list[ir.Value]) -> list[ir.Value]:
            def let_the_holder_run() -> None:
                code.call_libc("sched_yield", "i32 ()", [])

            spins = code.add(state[0], 1)
            if code.machine.is_x86:
                code.intrinsic("llvm.x86.sse2.pause", [])
            code.if_else(code.test("eq", code.rem(spins, _SPINS_PER_YIELD), 0), let_the_holder_run)
            return [spins]

        code.while_loop([code.integer(0)], is_taken, spin)
