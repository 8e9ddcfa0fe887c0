"""A program that waits lets the others start."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import kernel_of
from kernel_tools.waiting import fix_up, rotate


def check_fix_up(programs):
    groups = tegula.cdiv(programs, 3)
    out, values = np.zeros((groups, 8), np.int32), np.arange(groups * 24).reshape(-1, 8)
    values[programs:] = 0
    fix_up[(programs,)](np.zeros(programs, np.int32), np.zeros(programs * 8, np.int32), out)
    np.testing.assert_array_equal(out, values.reshape(groups, 3, 8).sum(1))


def check_barrier(programs):
    out, cells = np.zeros(programs, np.int32), np.zeros(3 * programs, np.int32)
    rotate[(programs,)](np.zeros(1, np.int32), cells, out, 3, launch_cooperative_grid=True)
    np.testing.assert_array_equal(out, np.roll(np.arange(programs), -3))


def test_a_stream_k_fix_up(target):
    check_fix_up(304)


@tegula.jit
def work_and_meet(arrived, wanted, out):
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(tl.arange(0, 2048) * 1e-3 + tl.program_id(0))))
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < wanted:
        pass


def test_a_barrier_after_launches_that_were_quick_enough_for_long_batches(monkeypatch):
    monkeypatch.setattr(tegula.settings, "num_threads", 2)
    for programs in (9, 17, 33, 65):
        for wanted in [-1] * 5 + [programs]:
            arrived = np.zeros(1, np.int32)
            work_and_meet[(programs,)](arrived, wanted, np.zeros(programs, np.float32))
            assert arrived == programs


def test_a_grid_barrier(target):
    check_barrier(8)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(tegula.settings, "target", "cpu")
    monkeypatch.setattr(tegula.settings, "num_threads", threads)
    for programs in (2, 3001, 7):
        check_fix_up(programs)
    check_barrier(200)


WAYS_TO_WAIT = {
    "volatile": "while tl.load(next, volatile=True) == 0:\n    pass",
    "poll": "tl.atomic_poll(next + tl.zeros((4,), tl.int32), 1)",
    "break": "for _ in range(2**62):\n    if tl.atomic_load(next):\n        break",
    "counting": "n = 0.0\nwhile tl.atomic_max(next, 0) == 0:\n    n += 1\ntl.store(spare + me, n)",
    "writing": "while tl.atomic_load(next) == 0:\n    tl.atomic_add(spare + me, 1)",
    "nested": "s = 0\nwhile s == 0:\n k = 0\n while k < 5: s, k = tl.atomic_load(next), k + 1",
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@pytest.mark.parametrize("where", ["cpu", "interpret"])
def test_each_program_waits_for_the_next(monkeypatch, where, way):
    monkeypatch.setattr(tegula.settings, "target", where)
    monkeypatch.setattr(tegula.settings, "num_threads", 1)
    start = "me = tl.program_id(0)\nnext = flags + me + 1\n"
    end = "\ntl.store(order + me, tl.load(order + me + 1) + 1)\ntl.atomic_xchg(flags + me, 1)"
    flags, order = np.array([0, 0, 0, 0, 1], np.int32), np.zeros(5, np.int32)
    kernel_of("flags, order, spare", start + WAYS_TO_WAIT[way] + end)[(4,)](flags, order, np.zeros(4))
    assert order.tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("where", ["cpu", "interpret"])
def test_a_fault_frees_the_programs_that_wait_for_it(monkeypatch, where):
    monkeypatch.setattr(tegula.settings, "target", where)
    body = """
        tl.device_assert(tl.program_id(0) != 3, "gave up")
        while tl.atomic_load(flag) == 0:
            pass
    """
    with pytest.raises(tegula.KernelFault, match="gave up"):
        kernel_of("flag", body)[(4,)](np.zeros(1, np.int32), debug=True)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "interpret"])
def test_a_barrier_among_too_many_programs_is_refused(monkeypatch, where):
    monkeypatch.setattr(tegula.settings, "target", where)
    monkeypatch.setattr("tegula.backends.interpreter.scheduling.MOST_WAITING_PROGRAMS", 50)
    with pytest.raises(tegula.KernelFault, match=r"no more can start\. The limit is 5000"):
        check_barrier(6000)
    check_barrier(8)


def test_only_a_loop_that_can_wait_calls_back(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "cpu")
    bodies = {
        "while n > 0:\n    n -= tl.load(x)\ntl.atomic_add(x, n)": False,
        "for _ in range(n):\n    tl.atomic_add(x, 1)": False,
        "while tl.atomic_add(x, 1) < n:\n    pass": True,
    }
    for body, calls in bodies.items():
        compiled = kernel_of("x, n", body)[(1,)](np.ones(1, np.int32), 5)
        assert (" call i32 %" in compiled.asm["llvm"]) == calls
