"""Atomics on rows, which go under locks: no update may be lost, whatever else runs."""

import mmap
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.fences import fenced

UPDATES = {"add": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor}


@pytest.fixture(autouse=True)
def _several_threads(monkeypatch):
    monkeypatch.setattr(tegula.settings, "num_threads", 4)


@tegula.jit
def scatter(x, index, out, width, UPDATE: tl.constexpr, FLAT: tl.constexpr):
    if FLAT:
        at = tl.program_id(0) * 5 * width + tl.arange(0, 1500)
        rows, cols, mask = at // width, at % width, tl.arange(0, 1500) < 5 * width
    else:
        rows, cols = tl.program_id(0) * 5 + tl.arange(0, 5)[:, None], tl.arange(0, 300)[None, :]
        mask = cols < width
    targets = tl.load(index + rows, mask if FLAT else None)
    UPDATE(out + targets * width + cols, tl.load(x + rows * width + cols, mask), mask)


@pytest.mark.parametrize(
    ("kind", "dtype", "flat"),
    [
        ("add", np.float32, False),
        ("add", np.float64, True),
        ("add", np.int8, False),
        ("max", np.float16, False),
        ("min", np.uint32, True),
        ("xor", np.int64, False),
    ],
)
def test_rows_that_collide(level, rng, kind, dtype, flat):
    for width in 300, 37:
        x, index = rng.integers(-9, 9, (2000, width)).astype(dtype), rng.integers(0, 4, 2000, np.int32)
        expected = np.ones((4, width), dtype)
        scatter[(400,)](x, index, out := fenced(expected), width, getattr(tl, f"atomic_{kind}"), flat)
        UPDATES[kind].at(expected, index, x)
        np.testing.assert_array_equal(out, expected)


@tegula.jit
def count(out, ROWS: tl.constexpr, SINGLES: tl.constexpr, SCOPE: tl.constexpr):
    if ROWS:
        tl.atomic_add(out + tl.arange(0, 64), 1, scope=SCOPE)
    if SINGLES:
        tl.atomic_add(out + tl.program_id(0) % 64, 64)


def test_single_atomics_beside_rows_in_one_kernel():
    count[(64_000,)](out := np.zeros(64, np.int32), True, True, "gpu")
    assert (out == 128_000).all()


def test_launches_from_several_threads_share_an_array():
    out, forms = np.zeros(64, np.int32), [(True, False, "gpu"), (False, True, "gpu"), (True, False, "sys")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda form: count[(6400,)](out, *form), forms * 30))
    assert (out == 90 * 6400).all()


def test_processes_share_an_array():
    out = np.frombuffer(mmap.mmap(-1, 256), np.int32)
    count[(1,)](out, True, False, "gpu")
    ready = (context := multiprocessing.get_context("fork")).Barrier(3)

    launches = context.Array("i", 3)

    def add(own):
        tegula.settings.num_threads = 1
        ready.wait()
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            count[(10_000,)](out, True, False, "gpu")
            launches[own] += 1

    children = [context.Process(target=add, args=(own,)) for own in range(3)]
    for step in "start", "join":
        for child in children:
            getattr(child, step)()
    assert all(launches) and (out == 1 + 10_000 * sum(launches)).all()


@tegula.jit
def add_rows(x, index, out, olds, count, width):
    at = tl.arange(0, 200)
    target = tl.load(index + at // width, at < count) * width + at % width
    old = tl.atomic_add(out + target, tl.load(x + at, at < count), at < count, sem="relaxed")
    tl.store(olds + at, old, at < count)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_relaxed_update_adds_what_was_loaded_before_it(level, rng, in_place):
    for width in (3, 13, 40):
        rows, olds = 190 // width, np.zeros(200, np.int32)
        out, index = rng.integers(99, size=(rows, width), dtype=np.int32), rng.permutation(rows)
        x = out if in_place else out[::-1].copy()
        before, expected = out.copy(), out + x[np.argsort(index)]
        add_rows[(1,)](x, index, out, olds, out.size, width)
        np.testing.assert_array_equal(out, expected)
        np.testing.assert_array_equal(olds[: out.size], before[index].ravel())


@tegula.jit
def add_looked_up_rows(x, order, index, out, count):
    row, cols = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, 128)
    tl.device_assert(row < count)
    target = tl.load(index + tl.load(order + row))
    tl.atomic_add(out + target * 128 + cols, tl.load(x + target * 128 + cols))


def test_reading_a_table_ahead_stops_with_the_last_program(rng):
    x, order, index = rng.integers(0, 9, (5, 128)), rng.permutation(12), rng.integers(0, 5, 12)
    add_looked_up_rows[4, 3](x, fenced(order), fenced(index), out := np.zeros_like(x), 12)
    np.testing.assert_array_equal(out, x * np.bincount(index, minlength=5)[:, None])
    with pytest.raises(tegula.KernelFault):
        add_looked_up_rows[4, 4](x, fenced(order), fenced(index), out, 12, assertions=True)
