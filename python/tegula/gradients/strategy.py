"""What a launch decides for the derived kernel, and what that kernel tells its launch."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

# How the gradient of a load reaches memory.
ATOMIC = "atomic"
"""By atomics, which are right whatever the addresses are."""
EXCLUSIVE = "exclusive"
"""By plain additions, since no two programs share an element."""
OWNED = "owned"
"""The same, where each program has an equal share of the array in its order, which it zeroes first."""
PRIVATE = "private"
"""By plain additions, to a copy for each worker."""
SERIAL = "serial"
"""By plain additions, since one worker runs all programs."""
ONCE = "once"
"""By a load and a store, since no element is loaded twice."""
FRESH = "fresh"
"""By a store, since each element is loaded exactly once and the old gradient is not wanted."""

# How a store takes its gradient from memory.
KEEP = "keep"
"""By a load, since no store hides another and nobody wants the gradient of what was there before."""
CLEAR = "clear"
"""By a load and a store of zeros, since no element is stored twice."""
SWAP = "swap"
"""By an atomic exchange with zero, which gives it to one of the lanes that store there."""

TAPE_ALIGNMENT = 64


class Gradient(NamedTuple):
    name: str
    """Of its array, which is named like its parameter or like `inputs[1]`."""
    adds: str
    takes: str
    is_ordered: bool
    """Whether the order of its accesses matters, as it does in place."""


class Strategy(NamedTuple):
    """A constant of the derived kernel."""

    gradients: tuple[Gradient, ...]
    replayed: tuple[str, ...]
    """The arrays in which a load may see a store. The derived kernel writes them again."""
    unbounded: tuple[int, ...]
    """The loops that may run more iterations than their tapes have slots."""
    slots: int = 0
    """Those of each loop, in a kernel that serves any launch. With 0, its launch passes them."""

    @property
    def needs_workers(self) -> bool:
        """Even if it has no tape."""
        return any(each.adds in (PRIVATE, SERIAL) for each in self.gradients)

    def spell(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> Strategy:
        gradients, replayed, unbounded, slots = json.loads(text)
        return Strategy(tuple(map(Gradient._make, gradients)), tuple(replayed), tuple(unbounded), slots)


class TapeSize(NamedTuple):
    slot_bytes: int
    loops: Sequence[int]
    """It has a slot for each combination of their iterations."""
    is_log: bool
    """Whether it holds what loads saw, which cannot be computed again as carried values can."""


def tape_bytes(tapes: Sequence[TapeSize], slots: Sequence[int]) -> int:
    """For one worker, given the slots of each loop."""
    sizes = (tape.slot_bytes * math.prod(slots[loop] for loop in tape.loops) for tape in tapes)
    return sum(-(-size // TAPE_ALIGNMENT) * TAPE_ALIGNMENT for size in sizes)
