"""Combine functions that loop, assert or read memory."""

import itertools
import math

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import check, kernel_of


@tegula.jit
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@tegula.jit
def append_digits(a, a_count, b, b_count):
    """Associative, and not commutative."""
    for _ in range(b_count):
        a *= 4
    return a + b, a_count + b_count


@tegula.jit
def add_below_100(a, b):
    tl.device_assert(a + b < 100, "the sum is too large")
    return a + b


def test_loops(target, rng):
    x, digits = (
        (rng.integers(1, 5, (3, 7)) * [[6], [10], [1]]).astype(np.int32),
        rng.integers(0, 4, 5, np.int32),
    )

    def prefixes(line):
        return np.int32(list(itertools.accumulate(line, lambda a, b: 4 * a + b)))

    expected = {
        "tl.reduce(x, 1, gcd)": np.gcd.reduce(x, 1),
        "tl.reduce(x, None, gcd, keep_dims=True)": np.int32([[math.gcd(*x.flat)]]),
        "tl.associative_scan(x, 0, gcd)": np.gcd.accumulate(x, 0),
        "tl.reduce((d, 1), 0, append_digits)[0]": prefixes(digits)[-1],
        "tl.associative_scan((d, 1), 0, append_digits)[0]": prefixes(digits),
        "tl.associative_scan((d, 1), 0, append_digits, reverse=True)[0]": prefixes(digits[::-1])[::-1],
    }
    check(expected, {"x": x, "d": digits}, names={"gcd": gcd, "append_digits": append_digits})


@pytest.mark.parametrize("function", ["reduce", "associative_scan"])
def test_assertions(target, function):
    body = f"tl.store(x, tl.max(tl.{function}(tl.load(x + tl.arange(0, 9)), 0, add)))"
    kernel = kernel_of("x", body, add=add_below_100)
    kernel[(1,)](x := np.full(9, 11, np.int32), debug=True)
    assert x[0] == 99
    with pytest.raises(tegula.KernelFault, match="the sum is too large"):
        kernel[(1,)](x, debug=True)


def test_a_sum_in_one_bit_is_the_parity(target):
    x = np.int32([[1, 5, 0], [2, 1, 1]])
    expected = {
        "tl.sum(x, 1, dtype=tl.int1)": np.array([False, True]),
        "tl.cumsum(x, 1, dtype=tl.int1)": np.cumsum(x != 0, 1) % 2 == 1,
    }
    check(expected, {"x": x})
