"""Views of one array at every distance from each other. A load reads its whole tile before the store."""

import numpy as np
import pytest

import tegula
import tegula.language as tl

ROWS, COLS = np.ogrid[:6, :20]
FLAT = np.arange(120)


@tegula.jit
def move(x, out, picks, FORM: tl.constexpr):
    rows, cols, flat = tl.arange(0, 6)[:, None], tl.arange(0, 20), tl.arange(0, 120)
    if FORM == "rows":
        tl.store(out + rows * 24 + cols, tl.load(x + rows * 22 + cols) + tl.load(x + cols))
    elif FORM == "transposed":
        tl.store(out + cols[:, None] * 6 + rows.T, tl.load(x + rows * 20 + cols).T)
    elif FORM == "divided":
        tl.store(out + flat, tl.load(x + flat % 15 * 8 + flat // 15) + tl.load(x + 119 - flat))
    elif FORM == "picked":
        tl.store(out + rows * 20 + cols, tl.load(x + tl.load(picks + rows) * 20 + cols))
    else:
        a, b = tl.load(x + 2 * flat), tl.load(x + 2 * flat + 1)
        tl.store(out + 2 * flat, b)
        tl.store(out + 2 * flat + 1, a)


PICKS = np.array([3, 0, 5, 5, 1, 2], np.int32)
FORMS = {
    "rows": lambda x: (ROWS * 24 + COLS, x[ROWS * 22 + COLS] + x[COLS]),
    "transposed": lambda x: (COLS * 6 + ROWS, x[ROWS * 20 + COLS]),
    "divided": lambda x: (FLAT, x[FLAT % 15 * 8 + FLAT // 15] + x[119 - FLAT]),
    "picked": lambda x: (ROWS * 20 + COLS, x[PICKS[ROWS] * 20 + COLS]),
    "pairs": lambda x: (np.arange(240), x[np.arange(240) ^ 1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_store_never_changes_what_its_own_loads_read(form):
    for start in range(500):
        memory, expected = (np.arange(800, dtype=np.int32) for _ in range(2))
        move[(1,)](memory[250:], memory[start:], PICKS, form)
        places, values = FORMS[form](expected[250:])
        expected[start + places] = values
        np.testing.assert_array_equal(memory, expected, f"{start=}")
