"""Keeps tuners out of each other's timings, across threads and across processes that share a cache."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Iterator

from tegula.compiler.cache import cache_folder

_held = threading.local()


@contextlib.contextmanager
def hold(device: int | None, *, shared: bool = False) -> Iterator[None]:
    """Holds a GPU, or the host for None: shared to compile, and alone to time. A dead process lets go."""
    if getattr(_held, "inside", False):  # A hook or a reference launches a tuned kernel of its own.
        yield
        return
    try:
        descriptor = _open_lock(device)
    except OSError:  # Where the cache cannot be written, no timing is remembered either.
        yield
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        _held.inside = True
        yield
    finally:
        _held.inside = False
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child would keep the lock past our close.
        os.close(descriptor)


def leave_to_parent() -> None:
    """For a process that works only while its parent holds the device, and would otherwise wait for it."""
    _held.inside = True


def _open_lock(device: int | None) -> int:
    name = "cpu"
    if device is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        name = "gpu" + "".join(filter(str.isalnum, "".join(visible[device : device + 1]) or str(device)))
    folder = cache_folder() / "tuning"
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    return os.open(folder / f"{socket.gethostname()}-{name}.lock", os.O_RDWR | os.O_CREAT, 0o666)
