"""Runs the statements of a piece of assembly on its operands."""

from __future__ import annotations

import re
from collections import ChainMap

from tegula.errors import CompilationError
from tegula.language.casts import to_tensor
from tegula.language.debugging import debug_barrier
from tegula.language.ptx import bits, conversions, floats, integers, moves, syntax
from tegula.language.ptx.instructions import CARRY, TYPES, Instruction, Register, Scope
from tegula.language.tiles import tensor
from tegula.language.tracing import tracer

_RULES = floats.RULES | integers.RULES | bits.RULES | moves.RULES | conversions.RULES
_HINTS = ("griddepcontrol", "prefetch", "prefetchu", "nanosleep")
"""They change no value, and no order that the CPU does not keep anyway."""
_MAX_DECLARED = 4096


def run(text: str, operands: Scope) -> None:
    """Leaves the results in the registers of `operands`."""
    program = _Program(operands)
    for statement in syntax.statements(text):
        try:
            program.run(statement)
        except CompilationError as error:
            raise _refusal(statement, error.message) from None
    for label in program.waiting:
        raise _refusal(f"bra {label};", "a branch can only go forward, to a label of the same assembly")


def _refusal(statement: str, reason: str) -> CompilationError:
    return CompilationError(
        f"the PTX `{statement}` cannot run on the target {tracer().target}: {reason}. "
        "Assembly that needs a GPU belongs under `if tl.target_info.is_cuda():`"
    )


class _Program:
    """Every instruction runs, under a mask of the elements that have not branched past it."""

    def __init__(self, operands: Scope) -> None:
        self._scope: ChainMap[str, Register | str] = ChainMap({**operands, CARRY: Register(1)})
        self._active = to_tensor(True)
        self.waiting: dict[str, tensor] = {}
        """For each label ahead, the elements that have branched to it."""

    def run(self, statement: str) -> None:
        if statement == "{":
            self._scope = self._scope.new_child()
        elif statement == "}":
            if len(self._scope.maps) == 1:
                raise CompilationError("it closes no brace")
            self._scope = self._scope.parents
        elif statement.endswith(":"):
            self._active |= self.waiting.pop(statement[:-1].strip(), False)
        elif statement.startswith("."):
            self._declare(statement)
        else:
            self._execute(Instruction(statement, self._scope, self._active))

    def _declare(self, statement: str) -> None:
        match = re.fullmatch(r"\.reg ?\.(\w+) ([^.]+);", statement)
        if match is None or match[1] not in TYPES:
            raise CompilationError("the only directive here is `.reg`, with a scalar type of up to 64 bits")
        for item in syntax.split_list(match[2]):
            declared = re.fullmatch(rf"({syntax.NAME}) ?(?:< ?(\d+) ?>)?", item)
            if declared is None or int(declared[2] or 0) > _MAX_DECLARED:
                raise CompilationError(f"expected a name, or name<n> with n up to {_MAX_DECLARED}")
            for suffix in range(int(declared[2])) if declared[2] else [""]:
                self._scope[f"{declared[1]}{suffix}"] = Register(TYPES[match[1]].bits)

    def _execute(self, instruction: Instruction) -> None:
        opcode = instruction.opcode
        if opcode in _HINTS:
            return
        if opcode in ("bar", "barrier") and "sync" in instruction.modifiers:
            debug_barrier()
            return
        if opcode == "bra":
            instruction.take("uni")
            label = instruction.operand(0)
            self.waiting[label] = instruction.guard | self.waiting.get(label, False)
            self._active &= ~instruction.guard
        elif opcode in floats.RULES and floats.TYPES.keys() & instruction.modifiers:
            floats.RULES[opcode](instruction)
        elif opcode in _RULES:
            _RULES[opcode](instruction)
        else:
            raise CompilationError(
                f"{opcode} is not among the instructions that compute on one thread's registers"
            )
        instruction.finish()
