"""Records what the simulator ran."""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tegula.sim import control, library


class Launch(NamedTuple):
    """A kernel launch that ran to its end."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    """Bytes of shared memory that each block had."""
    counters: Any
    """What the engine counted, as parsed JSON."""
    cooperative: bool = False
    cluster: tuple[int, ...] = (1, 1, 1)
    dependent: bool = False
    """Whether it was allowed to start before the launch ahead of it had ended."""


_recordings: list[list[Launch]] = []


def _collect(keep_recording: bool) -> None:
    text = ctypes.c_char_p()
    control.check(library.load().tegulaSimTakeLaunches(ctypes.byref(text), keep_recording))
    for line in (text.value or b"").decode(errors="replace").split("\n")[:-1]:
        fields = json.loads(line)
        launch = Launch(**fields | {name: tuple(fields[name]) for name in ("grid", "block", "cluster")})
        for launches in _recordings:
            launches.append(launch)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Gives a list which, once the block ends, holds each launch made in it by any thread."""
    _collect(keep_recording=True)
    launches: list[Launch] = []
    _recordings.append(launches)
    try:
        yield launches
    finally:
        _collect(keep_recording=len(_recordings) > 1)
        _recordings[:] = [each for each in _recordings if each is not launches]
