"""How long the simulator takes to run kernels, with its checks on. These are host times, not a GPU's."""

import contextlib
import statistics
import time

import numpy as np

import tegula
from examples import add, matmul, softmax
from tegula import sim

GOAL_SECONDS = 2.0


def measure(name, launch, out, expected, tolerance):
    """The median of three launches, with the copies in and out. A first launch compiles."""
    with sim.recording() as launches:
        launch()
    np.testing.assert_allclose(out, expected, rtol=tolerance, atol=tolerance)
    instructions = sim.Profile(launches).total.instructions
    medians = []
    for checks in (contextlib.nullcontext, sim.checking_global_races):
        times = []
        with checks():
            for _ in range(3):
                start = time.perf_counter()
                launch()
                times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    tensor = ", ".join(f"{instructions[kind]:,} {kind}" for kind in ("mma", "wgmma") if instructions[kind])
    label = f"{name} on {tegula.settings.target}"
    print(
        f"{label:<38} {medians[0]:7.3f} s {medians[1]:15.3f} s {instructions.total():>18,}  {tensor}".rstrip()
    )
    return medians[0]


def main():
    rng = np.random.default_rng(0)
    print(f"{'':<38} {'default':>9} {'with global races':>17} {'warp instructions':>18}")
    a, b = rng.standard_normal((2, 512, 512)).astype(np.float16)
    slowest = 0.0
    for target in ("sim:sm_80", "sim:sm_90"):
        tegula.settings.target = target
        c = np.zeros((512, 512), np.float32)
        seconds = measure(
            "fp16 matmul 512^3", lambda c=c: matmul.matmul(a, b, c), c, matmul.reference(a, b), 1e-3
        )
        slowest = max(slowest, seconds)
    x, y, out = rng.standard_normal((3, 1024, 1024), np.float32)
    measure("softmax 1024x1024", lambda: softmax.softmax(x, out), out, softmax.reference(x), 1e-6)
    measure("add 2^20", lambda: add.add(x.ravel(), y.ravel(), out.ravel()), out, x + y, 0)
    print(f"The goal for the matmul is {GOAL_SECONDS:g} s: {'met' if slowest < GOAL_SECONDS else 'missed'}.")


if __name__ == "__main__":
    main()
