"""Prints the rows, worst first, and the figures of each set."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from .builds import Build
from .comparison import Row

_CELLS = "instructions", "tensor", "stages", "spills", "registers", "blocks", "shared", "barriers"
_TARGETS = {
    "tuned": (0, 1.0, 1.0),
    "peak": (0, 1.0, 1.0),
    "serving": (0, 0.80, 1.0),
    "wide": (0.02, 0.90, 0.4),
}
"""The most that each may be: the share of worse rows, the mean of instructions, and that of compile time."""
_INTEGER_WEIGHTS = "serving.w4", "serving.w8", "serving.gemv8"


def _pair(ours: object, theirs: object) -> str:
    return "/".join(
        f"{round(each, 1):g}" if isinstance(each, float) else str(each) for each in (ours, theirs)
    )


def describe(row: Row, ours: Build, theirs: Build, in_detail: bool) -> Iterator[str]:
    if row.problem:
        yield f"{row.arch} {row.name}: " + row.problem[-700:].replace("\n", "\n    ")
        return
    verdict = f", WORSE in {', '.join(row.worse)}" * bool(row.worse)
    yield f"{row.arch} {row.name}: {row.ratio:.2f}x ({row.basis}){verdict}"
    cells = {name: (getattr(row.ours, name), getattr(row.theirs, name)) for name in _CELLS}
    cells |= {
        name: (count, theirs.simulated[name]) for name, count in ours.simulated.items() if name != "results"
    }
    cells["I2F"] = row.ours.conversions, row.theirs.conversions
    yield "    " + "  ".join(f"{name} {_pair(*both)}" for name, both in cells.items() if set(both) - {0, "-"})
    if in_detail or row.worse:
        a, b = row.ours.opcodes, row.theirs.opcodes
        if more := (a - b).most_common(6):
            yield "    more of: " + "  ".join(f"{name} {_pair(a[name], b[name])}" for name, _ in more)
    if in_detail:
        yield from (f"    line {each['line']}: {each['kind']}: {each['reason']}" for each in ours.remarks)


def summarise(name: str, arch: str, rows: Sequence[Row]) -> tuple[list[str], bool]:
    """The lines, and whether the set meets its targets."""
    most_worse, most_instructions, most_time = _TARGETS[name]
    compared, worse = [row for row in rows if row.ours], [row for row in rows if row.worse]
    counted = sum(bool(row.ours or row.worse) for row in rows)
    reasons = Counter(reason for row in worse for reason in row.worse).most_common()
    lines = [f"{arch} {name}: {len(worse)} of {counted} are worse (target {most_worse:.0%})"]
    lines[0] += "".join(f", {count} in {reason}" for reason, count in reasons)
    if counted < len(rows):
        lines[0] += f"; Triton cannot run {len(rows) - counted} more"
    holds = len(worse) <= most_worse * counted
    if compared:
        instructions = statistics.geometric_mean(row.ratio for row in compared)
        time = statistics.geometric_mean(row.ours.seconds / row.theirs.seconds for row in compared)
        lines.append(
            f"    geometric means: {instructions:.3f}x instructions (target {most_instructions}), "
            f"{time:.2f}x CPU time of a cold compile (target {most_time})"
        )
        holds &= instructions <= most_instructions and time <= most_time
    if weights := [row for row in compared if row.name.startswith(_INTEGER_WEIGHTS)]:
        cells = (f"{row.name[8:]} {_pair(row.ours.conversions, row.theirs.conversions)}" for row in weights)
        lines.append(f"    I2F in the loops over integer weights (target 0): {', '.join(cells)}")
        holds &= not any(row.ours.conversions for row in weights)
    return lines, holds
