"""Calls back into whatever runs the kernel, through `TegulaHeader` in abi.h."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tegula import ir
from tegula.analysis.waiting import steering_values
from tegula.backends.cpu.code import POINTER, Int
from tegula.backends.cpu.kernel_state import KernelState

EXIT_MARK = "tegula.exit"
"""On an operation whose block must return failure. Structured control flow cannot say that yet."""

_PAUSE, _HAS_WORKED, _ITERATIONS = 0, 16, 20  # Offsets in the header.
_IN_LOOP, _BEFORE_LIBRARY_CALL, _AFTER_LIBRARY_CALL = range(3)
_ITERATIONS_PER_PAUSE = 32
_HASH_FACTOR = 0x9E3779B97F4A7C15


def _field(kernel: KernelState, offset: int) -> ir.Value:
    return kernel.code.pointer(offset, kernel.scratch.origin)


def note_work(kernel: KernelState) -> None:
    kernel.code.store(_field(kernel, _HAS_WORKED), kernel.code.constant(1, "i32"))


def _pause(kernel: KernelState, reason: int, position: Int = 0) -> None:
    code, function = kernel.code, kernel.code.load(_field(kernel, _PAUSE), "i64")

    def leave() -> None:
        code.create("llvm.store", [code.integer(0), kernel.fault], attributes={EXIT_MARK: True})

    def call() -> None:
        arguments = [kernel.scratch.origin, code.constant(reason, "i32"), code.integer(position)]
        stop = code.call_pointer(code.op("llvm.inttoptr", function, type=POINTER), arguments, "i32")
        code.if_else(code.test("ne", stop, 0), leave)

    code.if_else(code.test("ne", function, 0), call)


def pause_now_and_then(kernel: KernelState, loop: ir.WhileOp) -> None:
    """At the start of the test of a loop that may wait."""
    code, counter = kernel.code, _field(kernel, _ITERATIONS)
    count = code.add(code.load(counter, "i32"), 1)
    code.store(counter, count)

    def pause() -> None:
        position: Int = 0
        for value in steering_values(loop):
            if ir.shape_of(value):
                note_work(kernel)
                continue
            scalar = kernel.scalars[value]
            bits = code.bitcast(scalar, f"i{ir.bit_width(ir.element_of(scalar))}")
            position = code.add(code.mul(position, _HASH_FACTOR), code.resize(bits, "i64"))
        _pause(kernel, _IN_LOOP, position)

    code.if_else(code.test("eq", code.rem(count, _ITERATIONS_PER_PAUSE), 0), pause)


@contextmanager
def library_calls(kernel: KernelState) -> Iterator[None]:
    """Around calls that take a lock, which Ctrl-C must not cut short."""
    _pause(kernel, _BEFORE_LIBRARY_CALL)
    yield
    _pause(kernel, _AFTER_LIBRARY_CALL)
