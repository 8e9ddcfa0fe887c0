"""Branches, loops and tapes."""

import numpy as np
import pytest

import tegula
from kernel_tools import kernel_of
from kernel_tools.differences import check_gradient

START = "i = tl.program_id(0) * 8 + tl.arange(0, 8)\ns = tl.load(y + i)\n"
BODIES = {
    "branches": """
        if tl.sum(s) > 0:
            s = tl.exp(s) * tl.load(x + i)
            if n > 100:
                return
        elif tl.program_id(0) == 1:
            tl.store(out + i, s * s)
            return
        else:
            s = s * 3""",
    "recurrence": """
        p = x + i
        for k in range(n):
            s = tl.sin(s * tl.load(p))
            p += 24""",
    "nested": """
        t = s * 0.5
        for k in range(n - 1, 0, -2):
            for j in range(tl.program_id(0), k):
                s, t = tl.cos(t * s) + tl.load(x + j * 24 + i), s
            if k == 4:
                continue
            s = t - s""",
    "data decides": """
        count = tl.load(counts + tl.program_id(0))
        for k in range(count):
            s = tl.sin(s) * tl.load(x + k * 24 + i) + s * 0.5""",
    "while": """
        k = 0
        while tl.sum(s * s) < 400 and k < n:
            s = s * (1.5 + 0.2 * tl.sin(tl.load(x + k * 24 + i)))
            k += 1""",
    "last value": """
        for k in range(tl.program_id(0)):
            s = tl.exp(tl.load(x + k * 24 + i))""",
    "break": """
        for k in range(n):
            s = tl.sin(s) + tl.load(x + k * 24 + i)
            if k > 2 + tl.program_id(0):
                break
            s *= s""",
    "chosen pointers": """
        p, q = x + i, y + i
        for k in range(3):
            s = s * tl.load(p)
            p, q = q, p
        s += tl.load(tl.where(i % 3 == 0, x, y) + i)""",
}


def problem(name, rng):
    lines = "\n".join(line[8:] for line in BODIES[name].splitlines()[1:])
    kernel = kernel_of("x, y, counts, out, n", f"{START}{lines}\ntl.store(out + i, s)")
    y = rng.standard_normal((3, 8)) + np.array([[1], [-1], [-1]])
    arrays = {"x": rng.standard_normal((7, 24)), "y": y, "counts": np.int32([7, 0, 3])}
    return kernel, arrays | {"out": np.full(24, np.nan), "n": 7}


@pytest.mark.parametrize("name", BODIES)
def test_control_flow(target, name, rng):
    kernel, arguments = problem(name, rng)
    assert check_gradient(kernel, (3,), **arguments)["x"].any()


@pytest.mark.parametrize("name", ["nested", "while"])
def test_a_short_tape_is_filled_again(target, name, rng):
    kernel, arguments = problem(name, rng)
    room = 3 * (600 if name == "nested" else 200)
    check_gradient(kernel, (3,), grad=tegula.grad(kernel, scratch_bytes=room), **arguments)


def test_a_tape_keeps_to_its_room(rng):
    kernel, arguments = problem("recurrence", rng)
    grads = {"x": np.zeros((7, 24)), "out": np.ones(24)}
    for room in (64, 200, 500, 10_000):
        schedule = (
            tegula.grad(kernel, scratch_bytes=room)
            .plan(**arguments, grads=grads)
            .execution((3, 1, 1))
            .schedule
        )
        assert 0 < schedule.workers * schedule.tape_bytes <= room
    assert schedule.tape_bytes == 7 * 64 and not schedule.strategy.unbounded
    with pytest.raises(tegula.OutOfResources, match="needs 64, and the limit is 63"):
        tegula.grad(kernel, scratch_bytes=63)[(3,)](**arguments, grads=grads)


def test_a_loop_that_only_accumulates_has_no_tape(rng):
    from examples.matmul import matmul_kernel

    a, b, c = rng.standard_normal((3, 32, 32))
    grads = {"a_ptr": np.zeros_like(a), "b_ptr": np.zeros_like(b), "c_ptr": c}
    compiled = tegula.grad(matmul_kernel)[(4,)](a, b, c, 32, 32, 32, *(32, 1) * 3, 16, 16, 8, 8, grads=grads)
    assert compiled.metadata.backend["tapes"] == [] and compiled.asm["tile"].count("tile.dot") == 2
    np.testing.assert_allclose([grads["a_ptr"], grads["b_ptr"]], [c @ b.T, a.T @ c], atol=1e-12)
