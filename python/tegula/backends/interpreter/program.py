"""Translates a kernel into Python closures once, then runs its programs one after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tegula import ir
from tegula.analysis.waiting import Waiting, steering_values
from tegula.backends.interface import Buffer, Grid, Metadata
from tegula.backends.interpreter import debugging, elementwise, memory, tiles
from tegula.backends.interpreter.scheduling import Running, run_programs
from tegula.backends.interpreter.values import POINTER, Fault, Rule, State, numpy_type, pointers, unsigned
from tegula.backends.slots import encoder_of
from tegula.dialects import tilegpu
from tegula.errors import CompilationError, KernelFault
from tegula.passes.expand_views import expand_views

_Step = Callable[[State, Sequence[Any]], list[Any]]
_Body = Callable[[State, Sequence[Any]], Running]
"""Control flow is a generator that returns its results, so that a program can pause inside it."""


class Program:
    def __init__(self, metadata: Metadata, text: str) -> None:
        self._metadata = metadata
        self._slots: dict[ir.Value, int] = {}
        with ir.context(), np.errstate(all="ignore"):
            module = ir.parse_module(text)
            expand_views(module)
            kernel = ir.kernel_of(module)
            self._argument_types = [numpy_type(argument) for argument in kernel.body.arguments]
            self._waiting = Waiting(kernel)
            self._body = self._translate_block(kernel.body)
            del self._waiting
            self._slot_count = len(self._slots)
            self._slots.clear()

    def launch(self, grid: Grid, arguments: Sequence[Buffer | int | float], stream: int | None) -> None:
        buffers = {i: argument for i, argument in enumerate(arguments) if isinstance(argument, Buffer)}
        names = [parameter.name for parameter in self._metadata.parameters]
        arrays = memory.CheckedMemory(buffers, names)
        with np.errstate(all="ignore"):
            values = [self._argument(position, argument) for position, argument in enumerate(arguments)]
            places = ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))
            states = (State(arrays, grid, place, [None] * self._slot_count) for place in places)
            run_programs(
                self._metadata.name, (self._body(state, values) for state in states), math.prod(grid)
            )

    def _argument(self, position: int, argument: Buffer | int | float) -> Any:
        dtype = self._argument_types[position]
        if isinstance(argument, Buffer):
            return pointers(argument.address, position)
        if dtype == POINTER:
            return pointers(argument, -1)
        slot = encoder_of(self._metadata.parameters[position].type)(argument)
        return np.frombuffer(slot, dtype, 1).reshape(())

    def _locate(self, values: Iterable[ir.Value]) -> list[int]:
        return [self._slots.setdefault(value, len(self._slots)) for value in values]

    def _translate_block(self, block: ir.Block) -> _Body:
        *ops, terminator = ir.operations_of(block)
        parameters, yielded = self._locate(block.arguments), self._locate(terminator.operands)
        steps = [
            (
                self._translate(op),
                isinstance(op, ir.ControlFlow),
                self._locate(op.operands),
                self._locate(op.results),
                ir.source_line(op),
            )
            for op in ops
        ]

        works = any(op in self._waiting.work for op in ops)

        def run(state: State, arguments: Sequence[Any]) -> Running:
            state.has_worked |= works
            values = state.values
            for slot, argument in zip(parameters, arguments, strict=True):
                values[slot] = argument
            for step, may_pause, operands, results, (file, line) in steps:
                try:
                    outputs = step(state, [values[slot] for slot in operands])
                    if may_pause:
                        outputs = yield from outputs
                except Fault as fault:
                    where = f"{file}:{line}, in program {state.program} of {self._metadata.name}"
                    index = f", at index {list(fault.index)}" if fault.index else ""
                    raise KernelFault(f"{fault}\n  at {where}{index}") from None
                for slot, output in zip(results, outputs, strict=False):
                    values[slot] = output
            return [values[slot] for slot in yielded]

        return run

    def _translate(self, op: ir.Operation) -> Callable[[State, Sequence[Any]], Any]:
        if (rule := RULES.get(type(op))) is None:
            file, line = ir.source_line(op)
            raise CompilationError(f"{file}:{line}: the interpreter cannot run {op.NAME}")
        bodies = [self._translate_block(block) for block in op.blocks]
        if isinstance(op, ir.WhileOp) and op in self._waiting.loops:
            bodies[0] = _pausing(op, bodies[0])
        return rule(op, *bodies)


def _pure(rule: Rule, op: ir.Operation) -> _Step:
    compute = rule(op)
    return lambda state, operands: [compute(*operands)]


def _stateful(rule: Rule, op: ir.Operation) -> _Step:
    access = rule(op)
    return lambda state, operands: [access(state, *operands)]


def _program_id(op: ir.ProgramIdOp) -> _Step:
    axis = op.axis
    return lambda state, operands: [np.int32(state.program[axis])]


def _num_programs(op: ir.NumProgramsOp) -> _Step:
    axis = op.axis
    return lambda state, operands: [np.int32(state.grid[axis])]


def _for(op: ir.ForOp, body: _Body) -> _Body:
    read = unsigned if op.is_unsigned else np.asarray

    def run(state: State, operands: Sequence[Any]) -> Running:
        lower, upper, step, *carried = operands
        for index in range(int(read(lower)), int(read(upper)), int(step)):
            carried = yield from body(state, [np.array(index).astype(lower.dtype), *carried])
        return carried

    return run


def _while(op: ir.WhileOp, test: _Body, body: _Body) -> _Body:
    def run(state: State, carried: Sequence[Any]) -> Running:
        while True:
            goes_on, *passed = yield from test(state, carried)
            if not goes_on:
                return passed
            carried = yield from body(state, passed)

    return run


def _pausing(loop: ir.WhileOp, test: _Body) -> _Body:
    arguments = ir.arguments_of(loop.test)
    steering = [arguments.index(value) for value in steering_values(loop)]

    def run(state: State, carried: Sequence[Any]) -> Running:
        position = [np.asarray(carried[index]).tobytes() for index in steering]
        spins = position == state.position and not state.has_worked
        state.position, state.has_worked = position, False
        yield spins
        return (yield from test(state, carried))

    return run


def _if(op: ir.IfOp, *sides: _Body) -> _Body:
    def run(state: State, operands: Sequence[Any]) -> Running:
        side = 0 if operands[0] else 1
        return (yield from sides[side](state, ())) if side < len(sides) else []

    return run


def _combiner(state: State, body: _Body) -> tiles.Combiner:
    def combine(values: Sequence[Any]) -> list[Any]:
        try:
            next(body(state, values))
        except StopIteration as end:
            return end.value
        raise AssertionError("a combine function has no loop to pause in")

    return combine


def _reduce(op: ir.ReduceOp, body: _Body) -> _Step:
    axis = op.axis
    return lambda state, sources: tiles.reduce(_combiner(state, body), sources, axis)


def _scan(op: ir.ScanOp, body: _Body) -> _Step:
    axis, reverse = op.axis, op.reverse
    return lambda state, sources: tiles.scan(_combiner(state, body), sources, axis, reverse)


RULES: dict[type[ir.Operation], Callable[..., _Body | _Step]] = {
    **{kind: functools.partial(_pure, rule) for kind, rule in (elementwise.RULES | tiles.RULES).items()},
    **{kind: functools.partial(_stateful, rule) for kind, rule in (memory.RULES | debugging.RULES).items()},
    ir.ProgramIdOp: _program_id,
    ir.NumProgramsOp: _num_programs,
    ir.ForOp: _for,
    ir.WhileOp: _while,
    ir.IfOp: _if,
    ir.ReduceOp: _reduce,
    ir.ScanOp: _scan,
}
"""Each takes an operation, and then its blocks, translated."""

NEVER_MET: dict[type[ir.Operation], str] = {
    **dict.fromkeys([ir.ModuleOp, ir.FuncOp], "translation starts inside the kernel"),
    ir.Terminator: "its block hands on its operands",
    **dict.fromkeys([ir.MakeViewOp, ir.ViewAccess], "views are expanded first"),
    ir.InlineAsmOp: "the front end translates assembly, except for a GPU",
    ir.PoisonOp: "neither the front end nor a shared pass makes it",
    **dict.fromkeys(
        [ir.CountTrailingZerosOp, ir.FPToSIOp, ir.FPToUIOp, ir.ExecuteRegionOp],
        "only the CPU's lowered code has it",
    ),
    **dict.fromkeys(
        (kind for kind in ir.OPERATIONS.values() if kind.__module__ == tilegpu.__name__),
        "only the passes for a GPU emit it",
    ),
}
