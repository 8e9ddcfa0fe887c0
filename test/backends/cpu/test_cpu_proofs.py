"""A debug build settles most checks from bounds on scalars, and must fault just where each element would."""

import contextlib

import numpy as np
import pytest

import tegula
import tegula.language as tl


def faults_if(wanted, match="out-of-bounds"):
    return pytest.raises(tegula.KernelFault, match=match) if wanted else contextlib.nullcontext()


@tegula.jit(debug=True, do_not_specialize=["start", "step", "divisor"])
def checked_indices(x, start, step, divisor):
    at = tl.arange(0, 40)
    tl.store(x + at, tl.load(x + (start + at * step) % 64) // (divisor - at))
    tl.store(x + step * at, 1, at < 2 * divisor)


@pytest.mark.parametrize(
    ("start", "step", "divisor", "fault"),
    [
        (2**31 - 40, 1, 40, None),
        (2**31 - 39, 1, 40, r"overflow in `\+`"),
        (0, 2**31 // 39 + 1, 40, r"overflow in `\*`"),
        (0, 1, 38 - 2**31, "overflow in `-`"),
        (0, 1, 39, "division by zero"),
        (-1, 1, 40, "out-of-bounds load"),
        (0, 2, 40, "out-of-bounds store"),
        (0, 2, -1, None),
    ],
)
def test_bounds_on_scalars_miss_no_fault_in_one_element(start, step, divisor, fault):
    with faults_if(fault, fault):
        checked_indices[(1,)](np.ones(78, np.int32), start, step, divisor)


@tegula.jit(do_not_specialize=["start", "width", "shift"])
def look_up(table, picks, out, start, width, shift):
    at, rows = start + tl.arange(0, 40), tl.arange(0, 4)[:, None]
    places = tl.load(picks + rows) + at // width * 3 + at % width + shift
    tl.store(out + rows * 40 + tl.arange(0, 40), tl.load(table + places))


def test_a_debug_build_faults_just_where_a_split_or_loaded_index_leaves_its_array(rng):
    table, out = np.arange(500, dtype=np.int32), np.zeros((4, 40), np.int32)
    for _ in range(60):
        picks, start, width = (
            rng.integers(-9, 9, 4),
            int(rng.integers(-30, 90)),
            int(rng.choice([-7, 3, 7, 64])),
        )
        rest = np.fmod(at := start + np.arange(40), width)
        places = picks[:, None] + (at - rest) // width * 3 + rest
        for shift, step in (-int(places.min()), -1), (499 - int(places.max()), 1):
            look_up[(1,)](table, picks, out, start, width, shift, debug=True)
            np.testing.assert_array_equal(out, places + shift)
            with pytest.raises(tegula.KernelFault, match="out-of-bounds load from `table`"):
                look_up[(1,)](table, picks, out, start, width, shift + step, debug=True)


@tegula.jit(debug=True, do_not_specialize=["first", "last", "width", "shift"])
def masked_block(x, out, first, last, width, shift, SHARED: tl.constexpr):
    rows = tl.arange(0, 16)
    cols = rows if SHARED else tl.arange(1, 17)
    mask = (rows[:, None] >= first) & (last > rows[:, None])
    if not SHARED:
        mask &= cols[None, :] <= width
    tl.store(out, tl.sum(tl.load(x + (shift + (rows * 20)[:, None] + cols[None, :]), mask, 0)))


@pytest.mark.parametrize("shared", [False, True])
def test_a_mask_excuses_only_the_elements_that_it_turns_off(rng, shared):
    x, out = np.arange(400, dtype=np.int32), np.zeros(1, np.int32)
    for _ in range(60):
        first, last, width = map(int, rng.integers(-3, 20, 3))
        rows, cols = np.ogrid[:16, :16] if shared else np.ogrid[:16, 1:17]
        places = (rows * 20 + cols)[(rows >= first) & (rows < last) & (shared | (cols <= width))]
        ends = (-int(places.min()), 399 - int(places.max())) if places.size else (-999, 999)
        for shift in (end + step for end in ends for step in (-1, 0, 1)):
            with faults_if(((places + shift < 0) | (places + shift > 399)).any()):
                masked_block[(1,)](x, out, first, last, width, shift, shared)
                assert out[0] == (places + shift).sum()


@tegula.jit(debug=True, do_not_specialize=["width", "shift"])
def window(x, steps, out, width, shift, LOADED: tl.constexpr):
    at, total = tl.arange(0, 64), tl.zeros([64], tl.int32)
    for i in range(3):
        for j in range(3):
            column = at % width + (tl.load(steps + j) if LOADED else j)
            total += tl.load(x + (shift + (at // width + i) * width + column), column < width, 0)
    tl.store(out + at, total)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("shift", [-1, 0, 20, 21])
def test_each_tap_of_a_window_is_checked(loaded, shift):
    x, out = np.arange(100, dtype=np.int32), np.zeros(64, np.int32)
    with faults_if(shift in (-1, 21)):
        window[(1,)](x, np.arange(3, dtype=np.int32), out, 8, shift, loaded)
        padded = np.pad(x[shift : shift + 80].reshape(10, 8), [(0, 0), (0, 2)])
        expected = sum(padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3))
        np.testing.assert_array_equal(out, expected.ravel())
