"""Loads, stores and atomics."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import NUMPY_TYPES, cells, check, comparable, kernel_of, sample


@tegula.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n), mask=at < n)


@pytest.mark.parametrize("name", NUMPY_TYPES)
def test_a_masked_copy_touches_nothing_else(target, rng, name):
    x, y = sample(rng, name, 203), sample(rng, name, 260)
    expected = np.concatenate([y[:3], x, y[206:]])
    copy[(3,)](x, y[3:], 203, 96)
    np.testing.assert_array_equal(comparable(y), comparable(expected))


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "int8"), ("int64", "int16"), ("float64", "int8")])
@pytest.mark.parametrize("columns", [8, 16])
def test_a_narrowing_store_under_a_constant_mask_of_one_lane(target, wide, narrow, columns):
    body = f"""
        row, column = tl.arange(0, 8)[:, None], tl.arange(0, {columns})[None, :]
        values = tl.gather(tl.load(cells(x, (8, 48))), (row * 2 + column) % 48, 1)
        tl.store(cells(y, values.shape), values.to(tl.int64), column == 1)
    """
    x, y = np.arange(8 * 48, dtype=wide).reshape(8, 48) % 100, np.full((8, columns), -1, narrow)
    expected = y.copy()
    expected[:, 1] = x[np.arange(8), np.arange(8) * 2 + 1]
    kernel_of("x, y", body, cells=cells)[(1,)](x, y)
    np.testing.assert_array_equal(y, expected)


def test_masks_and_other(target, rng):
    x, at = sample(rng, "float32", 24), np.arange(24)
    index = rng.integers(-5, 30, (4, 9), np.int32)
    inside = (index >= 0) & (index < 24)
    expected = {
        "tl.load(p + at, at % 3 == 0)": np.where(at % 3 == 0, x, 0),
        "tl.load(p + at, at < 5, other=-at)": np.where(at < 5, x, -at).astype(np.float32),
        "tl.load(p + index, (index >= 0) & (index < 24), 7)": np.where(inside, x[index % 24], 7),
        "tl.load(p + 23 - at)": x[::-1],
        "tl.load(p + at // 4 * 3 % 7)": x[at // 4 * 3 % 7],
        "tl.load(p + (at + 20) % 24)": np.roll(x, 4),
        "tl.load(p + at.to(tl.uint8))": x,
        "tl.load(p + 2**40 + at, False, 1.5)": np.full(24, 1.5, np.float32),
        "tl.load(p + 3, x[0] != x[0], float('inf'))": np.float32(np.inf),
        "tl.load(p + 3, at < 2)": np.where(at < 2, x[3], 0),
        "tl.load(p + at, cache_modifier='.cg') + tl.load(p + at, eviction_policy='evict_last')": x + x,
        "tl.load(p + at, volatile=True)": x,
    }
    check(expected, {"x": x, "index": index}, setup="p, at = x_pointer, tl.arange(0, 24)")


@tegula.jit
def hinted(x, y, start):
    tl.assume(start >= 0)
    at = tl.max_contiguous(tl.multiple_of(tl.multiple_of(start, 16) + tl.arange(0, 64), 16), 64)
    group = tl.max_constancy(at // 16, 16)
    tl.store(y + at, tl.expect_zero(tl.load(x + at) * group, group == 0), cache_modifier=".cs")


def test_true_hints_change_nothing(target):
    x, y = np.arange(96, dtype=np.int32), np.zeros(96, np.int32)
    hinted[(1,)](x, y, 32)
    np.testing.assert_array_equal(y, np.where(x >= 32, x * (x // 16), 0))


@tegula.jit
def number_programs(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(axis=2)
    tl.store(
        out + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x,
        x + 10 * y + 100 * z + 1000 * tl.num_programs(2),
    )


def test_the_grid(target):
    out, (z, y, x) = np.zeros((2, 3, 5), np.int32), np.indices((2, 3, 5))
    number_programs[(5, 3, 2)](out)
    np.testing.assert_array_equal(out, x + 10 * y + 100 * z + 2000)


@tegula.jit
def shuffle_in_place(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(y + at, tl.load(x + at) + 1)
    tl.store(x + at, tl.load(y + N - 1 - at) * 2)
    for step in range(3):
        tl.store(y + at, tl.load(x + (at * 7 + step) % N) + tl.load(y + step))


@pytest.mark.parametrize("shift", [0, 1, -5, 300])
@pytest.mark.parametrize("n", [256, 100])
def test_accesses_to_overlapping_arrays_keep_program_order(target, n, shift):
    memory, expected = np.arange(600, dtype=np.int32), np.arange(600, dtype=np.int32)
    shuffle_in_place[(1,)](memory[8:][:n], memory[8 + shift :][:n], n)
    x, y = expected[8:][:n], expected[8 + shift :][:n]
    y[:] = x + 1
    x[:] = y[::-1] * 2
    for step in range(3):
        y[:] = x[(np.arange(n) * 7 + step) % n] + y[step]
    np.testing.assert_array_equal(memory, expected)


UPDATES = {
    "tl.atomic_add": np.add,
    "tl.atomic_max": np.maximum,
    "tl.atomic_min": np.minimum,
    "tl.atomic_xchg": lambda old, new: new,
}
BITWISE = {"tl.atomic_and": np.bitwise_and, "tl.atomic_or": np.bitwise_or, "tl.atomic_xor": np.bitwise_xor}


@pytest.mark.parametrize(
    "name",
    ["int8", "int16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"],
)
def test_atomics_return_the_old_values(target, rng, name):
    updates = UPDATES | (BITWISE if "int" in name else {})
    x, v, mask = sample(rng, name, (len(updates) + 1, 21)), sample(rng, name, 21), np.arange(21) % 4 != 1
    lines = ["at = tl.arange(0, 21)", "v, mask = tl.load(values + at), at % 4 != 1"]
    lines += [
        f"tl.store(old + {21 * n} + at, {function}(x + {21 * n} + at, v, mask))"
        for n, function in enumerate(updates)
    ]
    lines += [f"last = {21 * len(updates)} + at", "guess = tl.where(mask, tl.load(x + last), v)"]
    lines += ["tl.store(old + last, tl.atomic_cas(x + last, guess, v))"]
    before, old = x.copy(), np.zeros_like(x)
    kernel_of("x, values, old", "\n".join(lines))[(1,)](x, v, old)
    for n, update in enumerate([*updates.values(), UPDATES["tl.atomic_xchg"]]):
        np.testing.assert_array_equal(
            comparable(x[n]), comparable(np.where(mask, update(before[n], v), before[n]))
        )
    before[:-1, ~mask] = 0
    np.testing.assert_array_equal(comparable(old), comparable(before))


@tegula.jit
def tally(x, counts, totals, extremes, tickets, sem: tl.constexpr, scope: tl.constexpr):
    v = tl.load(x + tl.program_id(0) * 50 + tl.arange(0, 50))
    tl.atomic_add(counts + v % 5, 1, sem=sem, scope=scope)
    (totals + v % 2).atomic_add(v.to(tl.float32), sem=sem)
    tl.atomic_max(extremes, tl.max(-1.0 - v), sem=sem)
    tl.atomic_min(extremes + 1 + tl.zeros_like(v), 3.0 - v, v > 0, sem, scope)
    tl.store(tickets + 1 + tl.program_id(0), tl.atomic_add(tickets, 1, sem=sem))


@pytest.mark.parametrize(
    ("sem", "scope"), [(None, None), ("relaxed", "sys"), ("acquire", "gpu"), ("release", "gpu")]
)
def test_atomics_under_contention(target, rng, sem, scope):
    x = rng.integers(0, 100, 600, np.int32)
    counts, totals, tickets = np.zeros(5, np.int32), np.zeros(2, np.float32), np.zeros(13, np.int32)
    extremes = np.array([-np.inf, np.inf], np.float32)
    tally[(12,)](x, counts, totals, extremes, tickets, sem, scope)
    np.testing.assert_array_equal(counts, np.bincount(x % 5))
    np.testing.assert_array_equal(totals, np.bincount(x % 2, x))
    np.testing.assert_array_equal(extremes, [-1 - x.min(), 3 - x.max()])
    assert sorted(tickets) == list(range(13))


@tegula.jit
def add_under_lock(lock, total):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    p = cells(total, (40,))
    tl.store(p, tl.load(p) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_spin_lock(target):
    total = np.zeros(40, np.int32)
    add_under_lock[(16,)](np.zeros(1, np.int32), total)
    np.testing.assert_array_equal(total, 120)


@tegula.jit
def pass_along(flags, values, seen):
    me, at = tl.program_id(0), tl.arange(0, 5)
    tl.atomic_poll(flags + me, 1)
    tl.atomic_store(
        values + 5 * me + 5 + at, tl.atomic_load(values + 5 * me + at, at < 4, "relaxed") + at, sem="relaxed"
    )
    tl.debug_barrier()
    tl.atomic_store(flags + me + 1, 1)
    if me == 0:
        tl.store(seen + at, tl.atomic_poll(values + at, at % 2 * 7, timeout_ns=1000))


def test_programs_wait_for_each_other(target):
    flags, values, seen = np.array([1, 0, 0, 0, 0], np.int32), np.zeros((5, 5), np.int64), np.zeros(5, bool)
    pass_along[(4,)](flags, values, seen)
    assert values[-1].tolist() == [0, 4, 8, 12, 4]
    assert seen.tolist() == [True, False, True, False, True]


def test_streaming_loads_of_mx_scales(target):
    body = """
        i = tl.arange(0, 4)
        tl.static_assert(x.dtype.element_ty == tl.uint8)
        tl.store(x + i, tl.load(x + i, cache_modifier=".cs") + 1, cache_modifier="cg")
    """
    x = np.array([0.5, 1, 2, 8]).astype(ml_dtypes.float8_e8m0fnu)
    kernel = kernel_of("x", body)
    for _ in range(2):  # The second launch is warm.
        compiled = kernel[(1,)](x)
    assert x.astype(np.float32).tolist() == [2, 4, 8, 32]
    assert "sm_" not in target or "ld.global.cs" in compiled.asm["ptx"]
