"""Sends itself SIGINT at a given moment of each scenario. Usage: interrupted.py TARGET SCENARIO=MOMENT...

Moments and delays are in CPU time, so that a busy machine changes neither.
"""

import ctypes
import os
import signal
import sys
import tempfile
import time
import traceback

import numpy as np

import tegula
import tegula.language as tl
from tegula.compiler import cache


@tegula.jit
def softmax(x, out, UNROLL: tl.constexpr):
    at = tl.arange(0, 64)
    y = tl.load(x + at)
    for step in tl.static_range(UNROLL):
        y = tl.softmax(y)
        tl.store(out + at, y, at >= step % 2)
    tl.store(out + at, y)


@tegula.constexpr_function
def think(swallow):
    while True:
        try:
            while True:
                pass
        except KeyboardInterrupt:
            if not swallow:
                raise
            swallow = False


@tegula.jit
def ponder(SWALLOW: tl.constexpr):
    think(SWALLOW)


@tegula.jit
def endless(x, first, last, HOW: tl.constexpr):
    """The programs from `first` to `last` never end. The others take a while, so that threads share them."""
    y, stuck = tl.load(x), first <= tl.program_id(0) <= last
    for _ in range(first * 100_000):
        y = y * y + 1 | 1
    while stuck and y != 0:
        y = y * 3 | 1
        if HOW == "spin":
            y = tl.atomic_load(x)
        if HOW == "print":
            tl.device_print("y", y)
    tl.store(x + 1 + tl.program_id(0) % 8, y)


@tegula.jit
def add_rows(x, times):
    for _ in range(times):
        tl.atomic_add(x + tl.arange(0, 256), 1)


def adding_rows():
    """A lock that the last interrupt left taken would stop the first launch."""
    add_rows[(8,)](counts, 2)
    return lambda: add_rows[(2**20,)](counts, 2**30 + 2)


counts = np.zeros(256, np.int32)


def run_softmax(unroll=1):
    out = np.zeros(64, np.float32)
    softmax[(1,)](np.ones(64, np.float32), out, unroll)
    assert np.allclose(out, 1 / 64)


def launch(programs, first, last, how="compute", in_python=False):
    tegula.settings.python_dispatch = in_python
    x = np.ones(9, np.int32)
    for _ in range(2):
        endless[(2,)](x, first, -1, how)
    return lambda: endless[(programs,)](x, first, last, how)


# Each prepares, and returns what is to be interrupted.
SCENARIOS = {
    "first compile": lambda: run_softmax,
    "long compile": lambda: run_softmax() or (lambda: run_softmax(150)),
    "compile-time loop": lambda: lambda: ponder[(1,)](False),
    "swallowed": lambda: lambda: ponder[(1,)](True),
    "many programs": lambda: launch(2**31 - 1, 0, -1),
    "one program": lambda: launch(1, 0, 7),
    "every thread": lambda: launch(8, 0, 7, in_python=True),
    "some thread": lambda: launch(8, 2, 2),
    "spinning": lambda: launch(8, 0, 7, "spin"),
    "printing": lambda: launch(8, 0, 7, "print"),
    "adding rows": adding_rows,
}


def attempt(scenario, moment):
    action = SCENARIOS[scenario]()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(200)
    timed_interrupt(moment)
    due = time.process_time() + moment
    try:
        action()
        while time.process_time() < due + 2:
            pass
        raise AssertionError("the interrupt was lost")
    except KeyboardInterrupt:
        # Three threads use up CPU time three times as fast.
        delay = time.process_time() - due
        assert delay < (3 if sys.argv[1] == "cpu" and "compile" not in scenario else 1), (
            f"the interrupt came {delay} s late"
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert all(file.kind for file in cache.files()), "a lock or a draft was left"
    run_softmax()


def timed_interrupt(moment):
    """A true SIGINT from the kernel, since a Python handler of a timer would wait for a bytecode."""
    library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGINT, 0)  # A sigevent, with SIGEV_SIGNAL.
    assert library.timer_create(time.CLOCK_PROCESS_CPUTIME_ID, event, ctypes.byref(timer)) == 0
    assert (
        library.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, int(moment), int(moment % 1 * 1e9)), None)
        == 0
    )


def attempt_in_a_new_process(scenario, moment):
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            tegula.settings.cache_dir = folder
            try:
                attempt(scenario, moment)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0, f"at {moment}"


if __name__ == "__main__":
    tegula.settings.target, tegula.settings.num_threads = sys.argv[1], 3
    report = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for case in sys.argv[2:]:
        scenario, moment = case.split("=")
        (attempt_in_a_new_process if scenario == "first compile" else attempt)(scenario, float(moment))
        print(case, file=report, flush=True)
