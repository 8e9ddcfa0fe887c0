"""Sums what the simulator counted, by kernel and by source line. These are counts, never timings."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tegula.sim.launches import Launch

_LANGUAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "language", "")
_SUMS = ("global_sectors", "bank_conflicts")
_PEAKS = ("copy_groups_in_flight", "tma_copies_in_flight", "wgmma_groups_in_flight")


class SourceLine(NamedTuple):
    """Where code came from. The file is empty for PTX with no line information."""

    file: str
    line: int


@dataclass
class Counts:
    instructions: Counter[str] = field(default_factory=Counter)
    """Instructions by class. One counts once for each warp that runs it."""
    global_sectors: int = 0
    """The 32-byte sectors that each access to global memory touched, summed. No cache is modelled."""
    bank_conflicts: int = 0
    """Passes over shared memory beyond those that accesses with no conflict would need."""
    copy_groups_in_flight: int = 0
    """The most cp.async groups that a thread had committed and not yet waited for."""
    tma_copies_in_flight: int = 0
    """The most TMA loads, or TMA stores, that a warp had started and did not yet know to have ended."""
    wgmma_groups_in_flight: int = 0
    """The most wgmma groups that a warp had committed and not yet waited for."""

    @property
    def barriers(self) -> int:
        """Arrivals of a warp at a barrier of the program or of the warp."""
        return self.instructions["barrier"]

    def _add(self, entry: dict[str, Any]) -> None:
        self.instructions.update(entry["instructions"])
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + entry.get(name, 0))
        for name in _PEAKS:
            setattr(self, name, max(getattr(self, name), entry.get(name, 0)))

    def _as_json(self) -> dict[str, Any]:
        numbers = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return numbers | {"instructions": dict(self.instructions), "barriers": self.barriers}


@dataclass
class KernelProfile:
    """The counts of every launch of the kernels with one name."""

    launches: int = 0
    total: Counts = field(default_factory=Counts)
    lines: dict[SourceLine, Counts] = field(default_factory=dict)


def _own_line(stack: list[tuple[str, int]]) -> SourceLine:
    """The innermost line that the user wrote, so `tl.sum` counts where it is called."""
    return SourceLine(
        *next((at for at in stack if not at[0].startswith(_LANGUAGE)), stack[-1] if stack else ("", 0))
    )


class Profile:
    """The counts of some launches, such as those of `tegula.sim.recording()`."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        self.total = Counts()
        self.kernels: dict[str, KernelProfile] = {}
        for launch in launches:
            kernel = self.kernels.setdefault(launch.kernel, KernelProfile())
            kernel.launches += 1
            for entry in launch.counters["lines"]:
                line = kernel.lines.setdefault(_own_line(entry["stack"]), Counts())
                for counts in (self.total, kernel.total, line):
                    counts._add(entry)

    def as_json(self) -> dict[str, Any]:
        """Everything, in values that `json.dump` takes."""
        kernels = {
            name: {
                "launches": kernel.launches,
                "total": kernel.total._as_json(),
                "lines": [at._asdict() | kernel.lines[at]._as_json() for at in sorted(kernel.lines)],
            }
            for name, kernel in self.kernels.items()
        }
        return {"version": 1, "kernels": kernels}
