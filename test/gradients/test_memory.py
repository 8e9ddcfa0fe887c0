"""Gradients in memory: shared elements, several stores, work in place, overlaps, masks and narrow types."""

import ml_dtypes
import numpy as np
import pytest

import tegula
from kernel_tools import kernel_of
from kernel_tools.differences import check_gradient, on_target

LANES = "pid = tl.program_id(0)\nj = tl.arange(0, 8)\ni = pid * 8 + j\n"


def kernel(body, parameters="x, out"):
    return kernel_of(parameters, LANES + "\n".join(line.removeprefix(" " * 8) for line in body.splitlines()))


def blank(size=24):
    return np.full(size, np.nan)


OUT_OF_PLACE = {
    "shared loads": "tl.store(out + i, tl.load(x + j) * tl.load(x + i // 3) + tl.load(x + 5))",
    "loaded indices": "tl.store(out + tl.load(order + i), tl.exp(tl.load(x + tl.load(order + i) % 5)))",
    "other": "tl.store(out + i, tl.sin(tl.load(x + i, j % 2 == 0, tl.load(x + i) * 3)))",
    "a store hides another": """
        a = tl.load(x + i)
        tl.store(out + i, a * a)
        for k in range(2):
            tl.store(out + i, tl.exp(a + k), j > 2 + 2 * k)""",
    "all store the same": "tl.store(out + j % 4, tl.sum(tl.load(x + j)) * tl.load(x + j % 4))",
    "block pointers": """
        block = tl.make_block_ptr(x, (3, 7), (8, 1), (pid, 0), (1, 4), (1, 0))
        total = tl.zeros((1, 4), tl.float64)
        for k in range(2):
            total += tl.sin(tl.load(block, boundary_check=(1,), padding_option="zero"))
            block = tl.advance(block, (0, 4))
        tl.make_tensor_descriptor(out, [3, 8], [8, 1], [1, 4]).store([pid, 4], total)""",
    "random masks": "tl.store(out + i, tl.where(tl.rand(7, i) > 0.5, tl.load(x + i) * 2, 0.0))",
}


@pytest.mark.parametrize("name", OUT_OF_PLACE)
def test_loads_and_stores(target, name, rng):
    x, order = rng.standard_normal(24), rng.permutation(24)
    check_gradient(kernel(OUT_OF_PLACE[name], "x, order, out"), (3,), x=x, order=order, out=blank())


IN_PLACE = {
    "once": "tl.store(out + i, tl.sin(tl.load(out + i)) * tl.load(x + i), j < 6)",
    "across lanes": "tl.store(out + pid * 8 + 7 - j, tl.cumsum(tl.load(out + i) * tl.load(x + j), 0))",
    "block by block": """
        for k in range(0, 8, 2):
            p = out + pid * 8 + k + tl.arange(0, 2)
            tl.store(p, tl.exp(tl.load(p)) * tl.load(x + k))""",
    "reads back": """
        for k in range(3):
            for m in range(k):
                tl.store(out + i, tl.sin(tl.load(out + pid * 8 + (j + 1) % 8)) * tl.load(x + k * 8 + j))""",
    "reads back while": """
        while tl.sum(tl.abs(tl.load(out + i))) < 40:
            tl.store(out + i, tl.load(out + i) * (2 + tl.sin(tl.load(x + i))))""",
    "adds": """
        a = tl.load(out + i)
        tl.debug_barrier()
        tl.atomic_add(out + pid * 8 + j // 2, a * tl.load(x + i))""",
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(target, name, rng):
    forward = kernel(IN_PLACE[name])
    x, out = rng.standard_normal((2, 24))
    check_gradient(forward, (3,), grad=tegula.grad(forward, scratch_bytes=1 << 16), x=x, out=out)


def test_atomic_sums(target, rng):
    forward = kernel("tl.atomic_add(out + j % 3, tl.exp(tl.load(x + i)), i < 21)")
    check_gradient(forward, (3,), x=rng.standard_normal(24), out=rng.standard_normal(3))


def test_a_gradient_passes_through_scratch_that_has_none(target, rng):
    body = """
        tl.store(room + i, tl.exp(tl.load(x + i)))
        tl.store(places + i, (j * 3) % 8)
        tl.store(out + i, tl.load(room + pid * 8 + tl.load(places + pid * 8 + 7 - j)) * tl.load(x + i))"""
    arrays = {"x": rng.standard_normal(24), "room": blank(), "places": np.zeros(24, np.int32), "out": blank()}
    check_gradient(kernel(body, "x, room, places, out"), (3,), scratch=["room"], **arrays)


def test_aliased_arguments(target, rng):
    x, dout = rng.standard_normal((2, 24))
    square = tegula.grad(kernel("tl.store(out + i, tl.load(x + i) * tl.load(y + i))", "x, y, out"))[(3,)]
    square(x, x, x, grads={"x": (dx := np.zeros(24)), "y": dx, "out": dout})
    square(x, x, x, grads=dict.fromkeys(["x", "y", "out"], in_place := dout.copy()))
    np.testing.assert_allclose([dx, in_place], [2 * x * dout] * 2)

    twice = tegula.grad(kernel("for k in range(2):\n    tl.store(out + i, tl.sin(tl.load(x + i)))"))[(3,)]
    twice(x, x, grads=dict.fromkeys(["x", "out"], in_place := dout.copy()))
    np.testing.assert_allclose(in_place, dout * np.cos(np.sin(x)) * np.cos(x))
    with pytest.raises(
        tegula.ArgumentError, match="`x` and `out` overlap, and it may load from one what it stored"
    ):
        twice(x, x, grads={"x": dx, "out": dout})
    with pytest.raises(
        tegula.ArgumentError, match="gradients of `out` and `x` overlap where those arrays do not"
    ):
        twice(x, blank(), grads={"x": dout, "out": dout})
    with pytest.raises(tegula.ArgumentError, match="gradient of `x` overlaps `x`, which it is computed from"):
        twice(x, blank(), grads={"x": x, "out": dout})


def test_views_of_one_array(target, rng):
    forward = kernel("tl.store(out + i, tl.load(x + pid * 24 + j) * tl.load(y + j))", "x, y, out")
    whole, dout = (
        rng.standard_normal((3, 24)).astype(np.float16),
        rng.standard_normal((3, 8)).astype(np.float16),
    )
    gradient, (x, y) = np.ones_like(whole), (whole[:, :8], whole[1, 8:16])
    grads = {"x": gradient[:, :8], "y": gradient[1, 8:16], "out": dout}
    tegula.grad(forward)[(3,)](x, y, np.empty_like(dout), grads=grads)
    expected = np.ones((3, 24))
    expected[:, :8] += dout * y.astype(float)
    expected[1, 8:16] += (dout * x.astype(float)).sum(0)
    np.testing.assert_allclose(gradient, expected, 1e-3, 1e-3)


def test_no_nan_leaks(target, rng):
    body = """
        a = tl.load(x + j, j < 6, float("nan"))
        w = tl.load(weight)
        chosen = tl.where(a > 0, tl.log(a) * w + tl.sqrt(a) / a, w / (1 + tl.exp(-1000 * a)))
        tl.store(out + j, chosen, j < 6)
        rows = tl.where(j[:, None] < 6, a[:, None] + j[None, :], float("nan"))
        scores = tl.dot(rows * w, tl.trans(rows))
        tl.store(out + 8 + j, tl.sum(tl.where(j[None, :] < 6, scores, 0.0), 1), j < 6)"""
    x = np.array([2, -1, 0.5, -3, 1, -2.0])
    check_gradient(kernel(body, "x, weight, out"), (1,), x=x, weight=np.ones(1), out=blank(16))


def test_a_nan_that_reaches_a_result_reaches_the_gradient():
    forward = kernel("tl.store(out + i, tl.sqrt(tl.load(x + i)) * tl.load(y + i))", "x, y, out")
    grads = {"y": np.zeros(8), "out": np.ones(8)}
    tegula.grad(forward)[(1,)](np.arange(-1.0, 7), np.ones(8), blank(8), grads=grads)
    assert np.isnan(grads["y"]).tolist() == [True] + [False] * 7


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_gradients_are_summed_in_fp32(target, dtype):
    body = """
        total = tl.zeros((8,), x.dtype.element_ty)
        for k in range(64):
            total += tl.load(x + j)
        tl.store(out + i, total)"""
    x, out, dx = np.ones(8, dtype), np.ones(512, dtype), np.zeros(8, dtype)
    tegula.grad(kernel(body))[(64,)](x, out, grads={"x": dx, "out": out})
    assert dx.tolist() == [4096] * 8  # Sums in these types stop growing at 2048 and at 256.


ROWS = """
        cols = tl.arange(0, 512)
        row = tl.load(x + pid * stride + cols, cols < width)
        picked = tl.load(x + pid * stride + (k := tl.load(picks + pid)), (k >= 0) & (k < width))
        tl.store(out + pid * 512 + cols, row * picked, cols < width)"""


@pytest.mark.parametrize(
    ("stride", "width", "room", "expected"),
    [
        (500, 500, 1 << 20, "exclusive"),
        (499, 500, 1 << 30, "private"),
        (0, 9, 1 << 20, "private"),
        (1, 500, 1, "atomic"),
    ],
)
def test_programs_that_share_elements_do_not_race(stride, width, room, expected, monkeypatch):
    monkeypatch.setattr(tegula.settings, "num_threads", 4)
    backward, rows = tegula.grad(kernel(ROWS, "x, picks, out, stride, width"), scratch_bytes=room), 3000
    x, out = np.ones(rows * stride + width, np.float32), np.ones((rows, 512), np.float32)
    with on_target("cpu"):
        arguments, dx = (x, np.zeros(rows, np.int32), out, stride, width), np.zeros_like(x)
        backward[(rows,)](*arguments, grads={"x": dx, "out": out})
        schedule = backward.plan(*arguments, grads={"x": dx, "out": out}).execution((rows, 1, 1)).schedule
    assert schedule.strategy.gradients[0].adds == expected
    touched = np.arange(rows)[:, None] * stride + np.r_[np.arange(width), np.zeros(width, int)]
    np.testing.assert_array_equal(dx, np.bincount(touched.ravel(), minlength=x.size))


@pytest.mark.parametrize("count", [24, 21])
def test_a_gradient_can_be_overwritten(target, count, rng):
    forward = kernel("tl.store(out + i, tl.load(x + i, i < n) * tl.load(y + j), i < n)", "x, y, out, n")
    (x, dout), y = rng.standard_normal((2, 3, 8)), rng.standard_normal(8)
    grads = {"x": np.full((3, 8), np.nan), "y": blank(8), "out": dout}
    tegula.grad(forward, accumulate=False)[(3,)](x, y, blank((3, 8)), count, grads=grads)
    used = dout * (np.arange(24) < count).reshape(3, 8)
    np.testing.assert_allclose(grads["x"], used * y)
    np.testing.assert_allclose(grads["y"], (used * x).sum(0))
