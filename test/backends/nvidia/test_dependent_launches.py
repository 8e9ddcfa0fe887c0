"""Launches that start before the one ahead of them has ended, which the simulator checks for races."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import cuda, sim
from tegula.errors import KernelFault


@tegula.jit
def fill(x, number):
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(x + tl.arange(0, 64 * 64), number)


@tegula.jit
def multiply(weights, x, out, depth, WAITS: tl.constexpr):
    rows, ks = tl.arange(0, 64), tl.arange(0, 16)
    if WAITS == "first":
        tl.extra.cuda.gdc_wait()
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 16):
        a = tl.load(weights + rows[:, None] * 64 + k + ks)
        if WAITS == "in the loop":
            tl.extra.cuda.gdc_wait()
        acc = tl.dot(a, tl.load(x + (k + ks[:, None]) * 64 + rows), acc)
    if WAITS == "too late":
        tl.extra.cuda.gdc_wait()
    tl.store(out + rows[:, None] * 64 + rows, acc)


def run(waits, **options):
    weights, x = (cuda.to_device(np.full((64, 64), each, np.float16)) for each in (2, 0))
    out = cuda.to_device(np.zeros((64, 64), np.float32))
    fill[(1,)](x, 3)
    kernel = multiply[(1,)](weights, x, out, 64, waits, launch_pdl=True, **options)
    return kernel, out.copy_to_host()


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("waits", ["first", "in the loop", "never"])
def test_no_load_starts_before_the_wait(gpu, waits, specialize):
    kernel, out = run(waits, specialize_warps=specialize)
    assert (out == 64 * 6).all() and kernel.metadata.gpu.dependent == (
        kernel.metadata.target.capability >= 90
    )


@pytest.mark.simulator
def test_the_launches_do_overlap(gpu):
    with pytest.raises(KernelFault, match="dependent-launch race"):
        run("too late")
    sim.recover()


def test_every_target_takes_it(target):
    x, out = np.zeros((64, 64), np.float16), np.zeros((64, 64), np.float32)
    fill[(1,)](x, 3)
    multiply[(1,)](x, x, out, 64, "first", launch_pdl=True)
    assert (out == 64 * 9).all()
