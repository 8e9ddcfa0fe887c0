"""Fills the disk cache from several processes."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tegula.errors import TegulaError
from tegula.runtime.plan import LaunchPlan
from tegula.tuning.identity import usable_cores

_MOST_WORKERS = 16
_JOBS_TO_REPAY_A_START = 3
_LONGEST_LOAD_SECONDS = 0.03


def _build(job: Callable[[], object]) -> None:
    job()


def compile_in_parallel(plans: Sequence[LaunchPlan]) -> dict[int, str]:
    """Returns how the compiler died on some plans, by position. Compiling any other again tells its error."""
    remaining = collections.deque(range(len(plans)))
    # Asking the cache costs as much as loading from it, so nobody asks until a compile was slow.
    while len(remaining) > _JOBS_TO_REPAY_A_START:
        start = time.perf_counter()
        with contextlib.suppress(TegulaError):
            plans[remaining.popleft()].compile()
        if time.perf_counter() - start > _LONGEST_LOAD_SECONDS:
            break
    else:
        return {}
    missing = {plans[index].missing_entry(): index for index in remaining}
    queue = collections.deque(index for key, index in missing.items() if key)
    count = min(usable_cores() - 1, len(queue) // _JOBS_TO_REPAY_A_START, _MOST_WORKERS)
    if count < 1:
        return {}

    from tegula.tuning.workers import Worker, WorkerDied

    crashes: dict[int, str] = {}

    def jobs() -> Iterator[int]:
        with contextlib.suppress(IndexError):
            while True:
                yield queue.popleft()

    def feed(worker: Worker) -> None:
        with contextlib.suppress(WorkerDied):
            worker.call(int)  # It takes a job only once it is up, and none if it cannot start.
            busy.add(worker)
            for index in jobs():
                try:
                    worker.call(_build, plans[index].job())
                except WorkerDied as death:
                    crashes[index] = f"while compiling, {death}"
                    return
                except Exception:  # Such as a kernel that cannot be pickled: this process compiles it.
                    continue

    busy: set[Worker] = set()
    workers = [Worker() for _ in range(count)]
    threads = [threading.Thread(target=feed, args=(worker,), daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for index in jobs():
            with contextlib.suppress(TegulaError):
                plans[index].compile()
        for worker, thread in zip(workers, threads, strict=True):
            if worker in busy:
                thread.join()
        return dict(crashes)
    finally:
        queue.clear()
        for worker in workers:
            worker.stop()
