"""Times one call on the host, and the statistics of many on any clock."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

_MEGABYTE = 1 << 20
_MOST_RUNS = 100_000


class Clock(Protocol):
    def times(self, fn: Callable[[], Any], runs: int, prepare: Callable[[], Any]) -> list[float]:
        """The ms that each of `runs` calls takes. `prepare` runs before each, untimed."""


class HostClock:
    def __init__(self, flush: bool) -> None:
        self._evictor = np.ones(_evictor_size(), np.uint8) if flush else None

    def times(self, fn: Callable[[], Any], runs: int, prepare: Callable[[], Any]) -> list[float]:
        times = []
        for _ in range(runs):
            prepare()
            if self._evictor is not None:
                # A fill this large would bypass the caches. Reading leaves no dirty lines to write back.
                self._evictor[::64].max()
            start = time.perf_counter_ns()
            fn()
            times.append((time.perf_counter_ns() - start) / 1e6)
        return times


@functools.cache
def _evictor_size() -> int:
    """Twice the last-level cache, within reason."""
    sizes = [
        path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    ]
    largest = max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=32 * _MEGABYTE)
    return min(max(2 * largest, 16 * _MEGABYTE), 256 * _MEGABYTE)


def sample(
    clock: Clock, fn: Callable[[], Any], warmup: float, rep: float, prepare: Callable[[], Any]
) -> list[float]:
    """Runs `fn` for about `warmup` ms and then times it for about `rep` ms, preparation included."""
    start, runs = time.perf_counter(), 0
    while (spent := (time.perf_counter() - start) * 1e3) < warmup or not runs:
        batch = max(1, min(runs, int((warmup - spent) * runs / spent))) if runs else 1
        runs += len(clock.times(fn, batch, prepare))
    return clock.times(fn, min(max(1, round(rep * runs / spent)), _MOST_RUNS), prepare)
