"""Reads SASS and PTX: instructions, the source's loops, and the work that they do."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .trips import trips_of

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(!?U?P\w+)\s+)?([A-Z][\w.]*)(.*);")
_PTX_ACCESSES = {"LDG": r"\bld\.\S*global", "STG": r"\bst\.\S*global", "LDGSTS": r"\bcp\.async\.c[ag]"}
_PTX_DOTS = {"UTCHMMA": r"\btcgen05\.mma", "HGMMA.64x8x16": r"\bwgmma\.mma", "HMMA.16816": r"\bmma\.sync"}
_TCGEN05_K = {"UTCHMMA": 16, "UTCQMMA": 32, "UTCIMMA": 32, "UTCOMMA": 64}
_FLOPS = {"FFMA": 2, "FMUL": 1, "FADD": 1, "DFMA": 2, "DMUL": 1, "DADD": 1}
_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: str
    line: int
    """In the kernel's own file, or 0."""

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def tensor_shape(self) -> tuple[int, int, int] | None:
        """M, N and K, as one warp's share. `tcgen05.mma` has M and N in a register, so they count as 1."""
        if not self.name.endswith("MMA"):
            return None
        if self.name in _TCGEN05_K:
            return 1, 1, _TCGEN05_K[self.name]
        size = next(part for part in self.opcode.split(".") if part[0].isdigit())
        m, n, k = map(int, size.split("x") if "x" in size else re.fullmatch(r"(16|8)(8)(\d+)", size).groups())
        return (m // 4 if self.name.endswith("GMMA") else m), n, k


Code = Sequence[Instruction]


class Program(NamedTuple):
    instructions: list[Instruction]
    loops: dict[int, range]
    """By the line of each `for` or `while` that is still a loop: its main body, never a remainder."""
    own_loops: dict[range, int | None]
    """Those that the compiler made, as for a sort, with their trips. A rare path has none."""
    copies: dict[int, list[range]]
    """By line, every loop that was made of it. Where warps are specialised, each role has its own."""

    def executed(self, span: range | None = None) -> Code:
        """With the compiler's own loops written out."""
        span, code = span or range(len(self.instructions)), list[Instruction]()
        at = span.start
        for loop in sorted(self.own_loops, key=lambda each: (each.start, -each.stop)):
            if loop != span and at <= loop.start and loop.stop <= span.stop:
                trips = 1 if self.own_loops[loop] is None else self.own_loops[loop]
                code += self.instructions[at : loop.start] + self.executed(loop) * trips
                at = loop.stop
        return code + self.instructions[at : span.stop]

    def body(self, line: int) -> Code:
        return self.executed(self.loops[line])

    def consumers(self, line: int) -> list[Code]:
        """The loops that work on tensor memory while another issues the dots, one for each kind of work."""
        bodies = [self.executed(span) for span in reversed(self.copies[line])]
        apart = [each for each in bodies if not any(x.tensor_shape for x in each)]
        touching = [each for each in apart if any(x.name in ("LDTM", "STTM") for x in each)]
        return list({work_of(each)["functions"]: each for each in touching}.values())

    def tma_loads(self, line: int) -> int:
        """Those of one iteration, in whichever role issues them."""
        counts = (sum(x.name == "UTMALDG" for x in self.executed(span)) for span in self.copies[line])
        return min(filter(None, counts), default=0)


def work_of(code: Code) -> Counter[str]:
    """Amounts that the source decides more than the compiler does."""
    work: Counter[str] = Counter()
    for each in code:
        parts = each.opcode.split(".")
        if shape := each.tensor_shape:
            work["multiply-adds"] += math.prod(shape)
        elif each.name in ("LDG", "LDGSTS", "STG"):
            size = next((_ACCESS_BYTES[part] for part in parts if part in _ACCESS_BYTES), 4)
            work["stored" if each.name == "STG" else "loaded"] += size
        elif each.name in _FLOPS:
            work["flops"] += _FLOPS[each.name]
        elif each.name == "MUFU" and parts[1] != "RCP":
            work["functions"] += 1
    return work


def _widened(line: int, code: Code, nodes: Sequence[ast.For | ast.While]) -> int:
    """An outer loop may have no instruction at its own line, but most lie outside the inner one."""

    def count(node: ast.For | ast.While) -> int:
        return sum(node.lineno <= each.line <= node.end_lineno for each in code)

    around = [node for node in nodes if node.lineno <= line <= node.end_lineno]
    return max(node.lineno for node in around if 2 * count(node) >= max(map(count, around)))


def _program(instructions: list[Instruction], back_edges: list[range], source: str) -> Program:
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.For, ast.While))]
    program = Program(instructions, {}, {}, {})

    def amount(span: range) -> tuple[int, int]:
        work = work_of(instructions[span.start : span.stop])
        return work["multiply-adds"], work.total()

    for span in back_edges:
        code = instructions[span.start : span.stop]
        lines, names = {each.line for each in code}, {each.name for each in code}
        headers = [node.lineno for node in nodes if node.lineno in lines]
        closing = instructions[span[-1]].line
        if "SYNCS" in names and len(span) < 8:  # A wait for an mbarrier.
            continue
        if not headers:
            if names & {"LDS", "SHFL", "BAR"}:  # Any other is on a rare path of libdevice.
                program.own_loops[span] = trips_of(instructions, span)
        else:
            line = _widened(closing if closing in headers else min(headers), code, nodes)
            program.copies.setdefault(line, []).append(span)
            if line not in program.loops or amount(span) > amount(program.loops[line]):
                program.loops[line] = span
    return program


def read_sass(sass: str, source: str) -> Program:
    """Without padding, and without the subroutines after the kernel, which hold rare paths of division."""
    instructions, labels, back_edges, line = [], {}, [], 0
    jumps: dict[int, str] = {}
    for text in sass.splitlines():
        if found := _INSTRUCTION.search(text):
            target = re.search(r"\.L_\w+", found[3]) if found[2].startswith("BRA") else None
            start = labels.get(target[0]) if target else None
            if found[2] == "NOP" or start == len(instructions):
                continue
            instructions.append(Instruction(found[1] or "", found[2], found[3], line))
            if target and start is None:
                jumps[len(instructions)] = target[0]
            # A jump back from a block that was moved out of the way has no condition.
            if start is not None and (found[1] or "P" in found[3] or not _has_ended(instructions[start:-1])):
                back_edges.append(range(start, len(instructions)))
        elif found := re.search(r'//## File "(.*?)", line (\d+)', text):
            line = int(found[2]) if re.search(r"kernel_\w+\.py$", found[1]) else 0
        elif found := re.match(r"\s*(\.L_\w+):", text):
            labels[found[1]] = len(instructions)
        elif text.startswith("$") and instructions:
            break
    program = _program(instructions, back_edges, source)
    skipped = (range(at, labels[label]) for at, label in jumps.items() if label in labels)
    program.own_loops.update({span: 0 for span in skipped if _is_rare(instructions, span, source)})
    return program


def _is_rare(instructions: Code, skipped: range, source: str) -> bool:
    """A scaled dot branches away from the tensor cores for scales that would overflow them."""
    code = instructions[skipped.start : skipped.stop]
    lines = {number for number, text in enumerate(source.splitlines(), 1) if "dot_scaled(" in text}
    is_scaled_dot = 2 * sum(each.line in lines for each in code) > len(code)
    tests_or_multiplies = any(each.name in ("BAR", "DMUL") for each in code)
    return is_scaled_dot and tests_or_multiplies and not any(each.tensor_shape for each in code)


def read_ptx(ptx: str, source: str) -> Program:
    """Only its loops, its dots and its accesses to global memory, under names that SASS has."""
    own = re.search(r'\.file\s+(\d+)\s+"[^"]*kernel_\w+\.py"', ptx)
    instructions, labels, back_edges, line = [], {}, [], 0
    for text in map(str.strip, ptx.splitlines()):
        if found := re.match(r"\.loc\s+(\d+) (\d+)", text):
            line = int(found[2]) if own and found[1] == own[1] else 0
        elif found := re.match(r"(\$L__BB\w+):", text):
            labels[found[1]] = len(instructions)
        elif ";" in text:
            names = [
                name for name, pattern in (_PTX_ACCESSES | _PTX_DOTS).items() if re.search(pattern, text)
            ]
            instructions.append(Instruction("", names[0] if names else "other", "", line))
            if (found := re.search(r"\bbra\S*\s+(\$\w+)", text)) and found[1] in labels:
                back_edges.append(range(labels[found[1]], len(instructions)))
    return _program(instructions, back_edges, source)


def unrolling(sass: Program, ptx: Program, line: int) -> int:
    """How many iterations of a loop ptxas has made into one. It keeps each global access and each dot."""
    if line not in ptx.loops:
        return 1
    after, before = (sum(each.name in _PTX_ACCESSES for each in x.body(line)) for x in (sass, ptx))
    if not before and any(x.name.endswith("GMMA") or x.name in _TCGEN05_K for x in ptx.body(line)):
        after, before = (sum(bool(each.tensor_shape) for each in x.body(line)) for x in (sass, ptx))
    return max(1, round(after / before)) if before else 1


def _has_ended(code: Code) -> bool:
    return any(each.name == "EXIT" for each in code)


def copy_stages(program: Program, line: int) -> float:
    """The most iterations whose `cp.async` copies are in flight at once, in the steady state of a loop."""
    body = program.body(line)
    if not (groups := sum(each.name == "LDGDEPBAR" for each in body)):
        return 0
    pending = most = sum(
        each.name == "LDGDEPBAR" for each in program.instructions[: program.loops[line].start]
    )
    for turn in range(4):
        most = 0 if turn == 1 else most
        for each in body:
            if each.name == "LDGDEPBAR":
                most = max(most, pending := pending + 1)
            elif each.name == "DEPBAR" and (wait := re.search(r"SB0, (0x\w+)", each.operands)):
                pending = min(pending, int(wait[1], 16))
    return most / groups


Strength = tuple[bool, int, int]
"""Whether warps share an instruction, its K, and whether it spans two blocks or applies scales."""


def main_tensor_instruction(code: Code) -> tuple[Strength, str]:
    """Of those that do most of the multiply-adds: its strength and its name."""
    shares: Counter[tuple[Strength, str]] = Counter()
    for each in code:
        if shape := each.tensor_shape:
            extras = [part for part in each.opcode.split(".") if part in ("2CTA", "SF")]
            strength = each.name.endswith("GMMA") or each.name in _TCGEN05_K, shape[2], len(extras)
            shares[strength, ".".join([each.name, *extras, f"k{shape[2]}"])] += math.prod(shape)
    return max(shares, key=lambda kind: (shares[kind], kind), default=((False, 0, 0), "-"))
