"""Two builds of one launch, counted for the same work.

Both sides have the same warps, so the unit is one thread's instructions for one iteration of each hot loop of
the source. Those are the innermost loops with a tensor instruction, or else all innermost ones. A body that
was unrolled counts by its share. Where a compiler has unrolled the loop wholly, or there is none, the whole
kernel counts, with any remaining loop times its trips. So does a loop that a compiler made, as for a sort.

Where warps are specialised, the producer's loop does not count. Consumers of different kinds add up, and
a warp that only issues `tcgen05.mma` for them is left out.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from .absent_gpu import GPUS
from .builds import Build
from .launches import Launch
from .machine_code import (
    Code,
    Program,
    Strength,
    copy_stages,
    main_tensor_instruction,
    read_ptx,
    read_sass,
    unrolling,
    work_of,
)
from .trips import trips_of

Weighted = list[tuple[Code, float]]


@dataclass
class Side:
    instructions: float
    tensor: str
    stages: float
    spills: int
    blocks: int
    shared: int
    barriers: float
    registers: int
    conversions: float
    """`I2F` in the hot loops."""
    seconds: float
    strength: Strength
    opcodes: Counter[str]


@dataclass
class Row:
    name: str
    arch: str
    ours: Side | None = None
    theirs: Side | None = None
    basis: str = ""
    worse: dict[str, float] = field(default_factory=dict)
    """By criterion, a factor above 1 that orders the rows."""
    problem: str = ""

    @property
    def ratio(self) -> float:
        return self.ours.instructions / self.theirs.instructions

    @property
    def badness(self) -> tuple[float, float]:
        return math.prod(self.worse.values()), self.ratio if self.ours else 0


def resident_blocks(build: Build, arch: str) -> int:
    warps = 4 * (16384 // (-(-build.registers // 8) * 8 * 32))
    by_shared = GPUS[arch].shared_per_multiprocessor // (-(-build.shared // 128) * 128 + 1024)
    return min(min(warps, 64) // build.warps, by_shared, 32)


def _unrolled_by_llvm(ours: Code, theirs: Code, scale: Fraction) -> int:
    """Only Triton runs LLVM's unroller, which multiplies every kind of work alike.

    Threads that repeat each other's work multiply only some kinds, and that must not pass for unrolling.
    """
    a, b = work_of(ours), work_of(theirs)
    ratios = {scale * Fraction(b[kind], a[kind]) for kind in a}
    return max(1, int(ratios.pop())) if len(a) > 1 and len(ratios) == 1 else 1


def _innermost(program: Program, lines: list[int]) -> list[int]:
    def holds(a: int, b: int) -> bool:
        pairs = itertools.product(program.copies[a], program.copies[b])
        return a != b and any(inner.start in outer and len(inner) < len(outer) for outer, inner in pairs)

    return [a for a in lines if not any(holds(a, b) for b in lines)]


def _hot_loops(ours: Program, theirs: Program) -> list[int]:
    common = sorted(ours.loops.keys() & theirs.loops.keys())
    with_dots = [
        line for line in common if any(work_of(x.body(line))["multiply-adds"] for x in (ours, theirs))
    ]
    return _innermost(theirs, _innermost(ours, with_dots or common))


def _whole(program: Program, other: Program) -> tuple[Weighted, str]:
    """`other` has none of the loops of `program`, so its work gives any trips that a counter does not."""
    code, notes = [(whole := program.executed(), 1.0)], ""
    own, wanted = work_of(whole), work_of(other.executed())
    for line in _innermost(program, list(program.loops)):
        inside = work_of(body := program.body(line))
        guesses = sorted(round(1 + (wanted[kind] - own[kind]) / amount) for kind, amount in inside.items())
        guess = guesses[len(guesses) // 2] if guesses else 1
        if (trips := trips_of(program.instructions, program.loops[line]) or guess) > 1:
            code.append((body, trips - 1))
            own += work_of(body * (trips - 1))
            notes += f" x{trips}"
    return code, notes


def _iteration(program: Program, line: int, unrolled: int) -> tuple[Code, float]:
    if consumers := program.consumers(line):
        return [each for body in consumers for each in body], 1
    return program.body(line), 1 / unrolled


def same_work(ours: Program, theirs: Program, ptx: list[Program]) -> tuple[Weighted, Weighted, str]:
    """Each side's code with its weight, and what was counted."""
    if not (lines := _hot_loops(ours, theirs)):
        (mine, my_trips), (peers, their_trips) = _whole(ours, theirs), _whole(theirs, ours)
        notes = [f", {who} loop{n}" for who, n in (("our", my_trips), ("their", their_trips)) if n]
        return mine, peers, "kernel" + "".join(notes)
    mine, peers, notes = [], [], []
    for line in lines:
        a, b = unrolling(ours, ptx[0], line), unrolling(theirs, ptx[1], line)
        b *= _unrolled_by_llvm(ours.body(line), theirs.body(line), Fraction(a, b))
        mine.append(_iteration(ours, line, a))
        peers.append(_iteration(theirs, line, b))
        notes.append(f"{line}" + f" (unrolled {a}/{b})" * (a * b > 1))
    return mine, peers, f"loop at {', '.join(notes)}"


def _side(build: Build, program: Program, code: Weighted, lines: list[int], arch: str) -> Side:
    opcodes: Counter[str] = Counter()
    for part, weight in code:
        for each in part:
            opcodes[each.name] += weight
    stages = [copy_stages(program, line) / weight for line, (_, weight) in zip(lines, code, strict=False)]
    loads = opcodes["UTMALDG"] or sum(map(program.tma_loads, lines))
    if loads:
        stages.append(build.simulated.get("tma copies", 0) / loads)
    bodies = map(program.body, lines) if lines else (part for part, _ in code)
    strength, tensor = main_tensor_instruction([each for body in bodies for each in body])
    return Side(
        instructions=opcodes.total(),
        tensor=tensor,
        stages=max(stages, default=0),
        spills=sum(each.name in ("STL", "LDL") for each in program.instructions),
        blocks=resident_blocks(build, arch),
        shared=build.shared,
        barriers=opcodes["BAR"],
        registers=build.registers,
        conversions=opcodes["I2F"] + opcodes["I2FP"],
        seconds=build.seconds,
        strength=strength,
        opcodes=opcodes,
    )


def _worse(ours: Side, theirs: Side, does_spill: bool) -> dict[str, float]:
    """Local memory also holds printed values and libdevice's tables, so ptxas must say that it spills."""
    ratio = ours.instructions / theirs.instructions
    factors = {
        "instructions": ratio > 1.10 and ratio,
        "tensor": ours.strength < theirs.strength and 1.5,
        "stages": ours.stages < theirs.stages and 1.25,
        "spills": does_spill
        and ours.spills > theirs.spills
        and 1.1 + min(1, (ours.spills - theirs.spills) / 200),
        "blocks": ours.blocks < theirs.blocks and (theirs.blocks / max(1, ours.blocks)) ** 0.5,
        "shared": ours.shared > max(8 << 10, 1.25 * theirs.shared) and 1.1,
        "barriers": ours.barriers > theirs.barriers and ours.barriers >= 1.5 * theirs.barriers and 1.1,
    }
    return {name: factor for name, factor in factors.items() if factor}


def _short_of_peak(row: Row) -> dict[str, float]:
    """These launches are meant to fill a multiprocessor with one block, and may have no instruction more."""
    kept = {name: factor for name, factor in row.worse.items() if name in ("tensor", "stages", "spills")}
    return kept | ({"instructions": row.ratio} if row.ratio > 1 else {})


def _differ(ours: list[float], theirs: list[float]) -> bool:
    scale = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max()
    return not np.allclose(ours, theirs, rtol=1e-2, atol=1e-2 * scale, equal_nan=True)


def compare(launch: Launch, arch: str, ours: Build, theirs: Build) -> Row:
    row = Row(launch.name, arch)
    if theirs.error or theirs.shared > GPUS[arch].shared_per_block:
        row.problem = (
            f"Triton cannot run it: {theirs.error or f'it needs {theirs.shared} bytes of shared memory'}"
        )
        row.problem += f"\nnor can Tegula: {ours.error}" * bool(ours.error)
        return row
    if ours.error:
        row.problem, row.worse = f"Tegula fails: {ours.error}", {"fails": math.inf}
        return row
    programs = read_sass(ours.sass, launch.source), read_sass(theirs.sass, launch.source)
    mine, peers, row.basis = same_work(*programs, [read_ptx(x.ptx, launch.source) for x in (ours, theirs)])
    if any(None in each.own_loops.values() for each in programs):
        row.basis += "; a loop of unknown trips counts once"
    if any(0 in each.own_loops.values() for each in programs):
        row.basis += "; without the path for extreme scales"
    lines, kinds = _hot_loops(*programs), {each["kind"] for each in ours.remarks}
    row.ours, row.theirs = (
        _side(ours, programs[0], mine, lines, arch),
        _side(theirs, programs[1], peers, lines, arch),
    )
    row.worse = _worse(row.ours, row.theirs, "spill" in kinds)
    if launch.name.startswith("peak."):
        row.worse = _short_of_peak(row)
    if ours.simulated and any(map(_differ, ours.simulated["results"], theirs.simulated["results"])):
        row.worse["results"] = math.inf
    return row
