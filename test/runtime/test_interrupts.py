"""Ctrl-C raises KeyboardInterrupt within a second, at any moment, and the process still works."""

import random
import shutil
from pathlib import Path

import pytest

from kernel_tools.launching import run, write_script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Path(
        shutil.copy(Path(__file__).with_name("interrupted.py"), tmp_path_factory.mktemp("interrupts"))
    )


# For each scenario, how many moments are tried, and up to which second.
LAUNCHES = {"many programs": (1, 0.1), "one program": (1, 0.1), "spinning": (1, 0.05)}
PLANS = {
    "cpu": {"first compile": (5, 0.5), "long compile": (3, 0.8), **LAUNCHES}
    | {"every thread": (1, 0.1), "some thread": (4, 0.1), "printing": (2, 0.1), "adding rows": (4, 0.1)},
    "interpret": {**LAUNCHES, "compile-time loop": (1, 0.1), "swallowed": (1, 0.1)},
    "sim:sm_90": {"first compile": (2, 0.7), **LAUNCHES},
}


@pytest.mark.parametrize("where", PLANS)
def test_at_seeded_moments(script, where):
    chooser = random.Random(where)
    cases = [
        f"{scenario}={(step + chooser.random()) * latest / count + 0.01:.4f}"
        for scenario, (count, latest) in PLANS[where].items()
        for step in range(count)
    ]
    assert run(script, where, *cases).splitlines() == cases


def test_a_handler_that_raises_nothing_may_launch_and_lets_the_program_go_on(tmp_path):
    text = """
    import signal

    @tegula.jit
    def count(stop, out, start):
        total, steps = tl.arange(0, 256) + start, 0
        while tl.load(stop + steps % 2) == 0:
            total, steps = total + 1, steps + 1
        tl.store(out + tl.arange(0, 256), total - steps)

    def handler(*_):
        count[(1,)](np.ones(2, np.int32), inner, 2000)
        stop[:] = 1

    stop, inner, outer = (np.zeros(256, np.int32) for _ in range(3))
    handler()
    stop[:] = 0
    signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.1)
    count[(1,)](stop, outer, 1008)
    print((outer - np.arange(256) == 1008).all(), (inner - np.arange(256) == 2000).all())
    """
    assert run(write_script(tmp_path, text)) == "True True"


def test_the_process_can_exit_while_llvm_works_on_an_abandoned_compile(tmp_path):
    text = """
    import signal, time
    from tegula.backends import llvm

    steps = "".join(f"%x{n + 1} = udiv i64 %x{n}, %y " for n in range(20_000))
    code, native = f"define i64 @f(i64 %x0, i64 %y) {{{steps} ret i64 %x20000 }}", llvm.load()
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, 0.1)
    try:
        native.emit(code, native.host_machine(), False, 2)
    except KeyboardInterrupt:
        print("stopped")
    """
    assert run(write_script(tmp_path, text)) == "stopped"
