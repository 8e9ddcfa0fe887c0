"""Tensor cores truncate. Triton's kernels are compared with the published rule, in exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from sim import triton_kernels as kernels
from sim.peers import run_triton


def power(value, dtype):
    return Fraction(2) ** max(math.frexp(value)[1] - 1, ml_dtypes.finfo(dtype).minexp) if value else 0


def truncate(value, unit):
    return math.trunc(value / unit) * unit


def dot(row, column, result, depth, bits):
    total = Fraction(0)
    for start in range(0, len(row), depth):
        pairs = [(float(a), float(b)) for a, b in zip(row[start:][:depth], column[start:], strict=False)]
        largest = max(power(total, result), *(power(a, row.dtype) * power(b, row.dtype) for a, b in pairs))
        if not largest:
            continue
        total = sum(
            truncate(term, largest / 2**bits) for term in [total, *(Fraction(a * b) for a, b in pairs)]
        )
        if result is np.float16:
            total = Fraction(float(np.float16(float(total))))
        elif total:
            total = truncate(total, power(total, result) / 2 ** min(bits, 23))
    return float(total)


def multiply(arch, a, b, result):
    c = np.zeros((64, 64), result)
    sizes = {"BM": 64, "BN": 64, "BK": 32, "TA": False, "TB": True}
    run_triton(kernels.matmul, arch, 1, a, b, c, 64, 64, a.shape[1], **sizes)
    return c


@pytest.mark.parametrize(
    ("arch", "dtype", "result", "depth", "bits"),
    [
        ("sm_80", np.float16, np.float32, 8, 24),
        ("sm_80", np.float16, np.float16, 8, 24),
        ("sm_80", bfloat16, np.float32, 8, 24),
        ("sm_89", float8_e4m3fn, np.float32, 16, 13),
        ("sm_90", np.float16, np.float32, 16, 25),
        ("sm_90", bfloat16, np.float32, 16, 25),
        ("sm_90", float8_e4m3fn, np.float32, 32, 13),
        ("sm_90", float8_e5m2, np.float32, 32, 13),
        ("sm_100", bfloat16, np.float32, 16, 25),
        ("sm_100", float8_e4m3fn, np.float32, 32, 25),
        ("sm_120", float8_e4m3fn, np.float32, 32, 25),
    ],
)
def test_sums_follow_the_measured_rule(arch, dtype, result, depth, bits, rng):
    a, b = rng.standard_normal((2, 64, 64)) * 2.0 ** rng.integers(-9, 3, (2, 64, 64))
    largest = float(np.nextafter(dtype(2), dtype(0)))  # Its products fill the sum of a step.
    a[:2], b[0], b[1] = largest, largest, -largest
    a[2, 8:] = 0
    if dtype is bfloat16:
        a[48:] *= 2.0**90
    a, b = a.astype(dtype), b.astype(dtype)
    found = multiply(arch, a, b, result).diagonal()
    assert found.tolist() == [dot(*pair, result, depth, bits) for pair in zip(a, b, strict=True)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_infinities_and_nans_pass_through(arch):
    a, b = np.ones((2, 64, 64), np.float16)
    a[0, 0], a[1, 40], a[2, :2], b[5, 0] = np.inf, np.nan, (np.inf, -np.inf), 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply(arch, a, b, np.float32), (a[:, None] * b).sum(2))
