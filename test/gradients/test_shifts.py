"""A maximum gets no gradient only where it provably needs none."""

import numpy as np
import pytest

import tegula
from kernel_tools import cells, kernel_of
from kernel_tools.differences import check_gradient, on_target

START = """
i = cells(0, (4, 4))
a, w = tl.load(x + i), tl.load(weight + i)
m = tl.max(a, 1, keep_dims=True)
e = tl.exp(a - m)
"""
ONLINE = """
peak = tl.full((4, 1), -float("inf"), tl.float64)
total, acc = tl.zeros((4, 1), tl.float64), tl.zeros((4, 4), tl.float64)
for _ in tl.static_range(2):
    for k in range(n):
        b = tl.load(x + k * 16 + i) * n
        top = tl.maximum(peak, tl.max(b, 1, keep_dims=True))
        p, shrink = tl.exp2(b - top), tl.exp2(peak - top)
        peak, total = top, total * shrink + tl.sum(p, 1, keep_dims=True)
        acc = tl.dot(p, w, ACC)
r = RESULT"""
IDLE = {
    "softmax": "r = e / tl.sum(e, 1, keep_dims=True)",
    "log": "r = a - m - tl.log(tl.sum(e, 1, keep_dims=True))",
    "scaled": "e = tl.exp((a - m) * n)\nr = tl.dot(e, w) * (1 / tl.sum(e, 1, keep_dims=True))",
    "online": ONLINE.replace("ACC", "acc * shrink").replace("RESULT", "acc / total + peak + tl.log2(total)"),
}
NEEDED = {
    "not normalised": "r = e",
    "other axis": "r = e / tl.sum(e, 0, keep_dims=True)",
    "transposed": "r = e.T / tl.sum(e, 1, keep_dims=True)",
    "summed by a dot": "r = tl.dot(w, e) / tl.sum(e, 1, keep_dims=True)",
    "plus one": "r = e / (1 + tl.sum(e, 1, keep_dims=True))",
    "other base": "r = m + tl.log2(tl.sum(e, 1, keep_dims=True)) + w",
    "other scale": "r = tl.exp((a - m) * n) / tl.sum(e, 1, keep_dims=True)",
    "chosen": "r = tl.where(i % 2 == 0, e, 1.0) / tl.sum(e, 1, keep_dims=True)",
    "cancelled and added": "r = e / tl.sum(e, 1, keep_dims=True) + m\nr = r * e",
    "one branch": "r = e\nif n > 5:\n    r = e / tl.sum(e, 1, keep_dims=True)",
    "not rescaled": ONLINE.replace("ACC", "acc").replace("RESULT", "acc / total"),
    "online total": ONLINE.replace("ACC", "acc * shrink").replace("RESULT", "acc"),
}


@pytest.mark.parametrize("name", [*IDLE, *NEEDED])
def test_maxima(name, rng):
    kernel = kernel_of(
        "x, weight, out, n", f"{START}{(IDLE | NEEDED)[name]}\ntl.store(out + i, r)", cells=cells
    )
    arrays = {
        "x": rng.standard_normal((3, 16)),
        "weight": rng.standard_normal(16),
        "out": np.full(16, np.nan),
    }
    with on_target("interpret"):
        check_gradient(kernel, (1,), **arrays, n=3)
    (compiled,) = tegula.grad(kernel).overloads.values()
    counts_ties = "arith.uitofp" in compiled.asm["tile"]
    assert counts_ties == (name in NEEDED)
