"""Views that TMA alone would get wrong or refuse: ragged, empty, reversed, and at any offset."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import NUMPY_TYPES, cells, comparable

KINDS = ["host descriptor", "descriptor", "loaded descriptor", "block pointer"]


@tegula.jit
def view_of(
    x, fields, start, rows, columns, stride, KIND: tl.constexpr, BLOCK: tl.constexpr, PAD: tl.constexpr
):
    if KIND == "loaded descriptor":
        start, rows, columns, stride = [tl.load(fields + i) for i in (0, 1, 2, 3)]
        x += start
    if KIND == "block pointer":
        x = tl.make_block_ptr(x, (rows, columns), (stride, 1), (0, 0), BLOCK, (1, 0))
    elif KIND != "host descriptor":
        x = tl.make_tensor_descriptor(x, [rows, columns], [stride, 1], BLOCK, PAD)
    return x


@tegula.jit
def read(view, row, column, KIND: tl.constexpr, PAD: tl.constexpr):
    if KIND == "block pointer":
        return tl.load(tl.advance(view, (row, column)), boundary_check=(0, 1), padding_option=PAD)
    return view.load([row, column])


@tegula.jit(do_not_specialize=["rows", "columns", "row"])
def exchange_kernel(
    x, fields, rows, columns, stride, row, column, block,
    KIND: tl.constexpr, BLOCK: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    view, at = view_of(x, fields, 0, rows, columns, stride, KIND, BLOCK, PAD), cells(block, BLOCK)
    old = read(view, row, column, KIND, PAD)
    if KIND == "block pointer":
        tl.store(tl.advance(view, (row, column)), tl.load(at), boundary_check=(0, 1))
    else:
        view.store([row, column], tl.load(at))
    tl.store(at, old)


def arguments(kind, whole, rows, columns, backwards, block, padding="zero"):
    """The view as NumPy has it, and what a kernel needs to make it."""
    first, step = (max(rows, 1) - 1, -1) if backwards else (0, 1)
    base, stride = whole[first::step], step * whole.shape[1]
    fields, x = np.array([first * whole.shape[1], rows, columns, stride], np.int32), base
    if kind == "host descriptor":
        x = tegula.TensorDescriptor(base, [rows, columns], [stride, 1], block, padding)
    return base[:rows, :columns], (whole if kind == "loaded descriptor" else x, fields, rows, columns, stride)


def overlap(view, row, column, block):
    """The lanes of a block that lie in the view, and their places there."""
    i, j = np.indices(block) + np.array([row, column])[:, None, None]
    inside = (i >= 0) & (i < view.shape[0]) & (j >= 0) & (j < view.shape[1])
    return inside, (i[inside], j[inside])


# rows, columns, whether the rows run backwards, and the offsets
PLACES = [
    (24, 128, False, 8, 0),
    (8, 100, False, 0, 0),
    (8, 100, False, 0, 96),
    (24, 99, False, 20, 64),
    (24, 128, False, 0, 3),
    (24, 128, False, -2, 0),
    (24, 128, False, 3, -16),
    (24, 128, False, -40, 512),
    (24, 128, True, 2, 16),
    (13, 77, True, -3, 45),
    (1, 1, False, 0, 0),
    (0, 64, False, 0, 0),
    (8, 0, False, 0, 0),
    (-5, 64, False, 0, 0),
]


@pytest.mark.parametrize(
    ("kind", "dtype", "block", "padding"),
    [
        *((kind, "float16", (8, 128), "zero") for kind in KINDS),
        ("descriptor", "int8", (16, 16), "zero"),
        ("loaded descriptor", "float32", (32, 64), "nan"),
        ("host descriptor", "float64", (8, 2), "nan"),
    ],
)
def test_an_access_touches_just_the_lanes_in_its_view(target, rng, kind, dtype, block, padding):
    for rows, columns, backwards, row, column in PLACES:
        if kind == "host descriptor" and min(rows, columns) < 1:
            continue
        whole, new = (rng.integers(1, 99, shape).astype(NUMPY_TYPES[dtype]) for shape in ((24, 128), block))
        expected, found = whole.copy(), new.copy()
        view, _ = arguments(kind, expected, max(rows, 0), columns, backwards, block)
        inside, places = overlap(view, row, column, block)
        old = np.full(block, np.nan if padding == "nan" else 0)
        old[inside], view[places] = view[places], new[inside]

        _, passed = arguments(kind, whole, rows, columns, backwards, block, padding)
        kernel = exchange_kernel[(1,)](*passed, row, column, found, kind, block, padding)
        place = str((rows, columns, backwards, row, column))
        np.testing.assert_array_equal(comparable(found), old, err_msg=place)
        np.testing.assert_array_equal(whole, expected, err_msg=place)
        if target.endswith("sm_90") and (kind != "block pointer" or column % 16 == 0):
            assert "cp.async.bulk.tensor" in kernel.asm["ptx"]


@tegula.jit(do_not_specialize=["rows", "columns"])
def gather_kernel(x, fields, rows, columns, stride, column, out, KIND: tl.constexpr, DOT: tl.constexpr):
    view = view_of(x, fields, 0, rows, columns, stride, KIND, (64, 32), "zero")
    total = tl.zeros((64, 64 if DOT else 32), tl.float32)
    for step in tl.range(5, num_stages=3):
        # With a column of 4, only every other step suits TMA.
        tile = read(view, step * 8, step * column, KIND, "zero")
        total += tl.dot(tile, tile.T) if DOT else tile
    tl.store(cells(out, total.shape), total)


@pytest.mark.parametrize(("kind", "dot"), [*zip(KINDS, [True, False, True, False], strict=True)])
def test_a_pipeline_takes_any_view_at_any_offset(target, rng, kind, dot):
    whole = rng.integers(-3, 4, (96, 128)).astype(np.float16)
    for rows, columns, backwards, column in [(96, 128, False, 16), (90, 30, False, 4), (96, 100, True, 16)]:
        view, passed = arguments(kind, whole, rows, columns, backwards, (64, 32))
        expected = np.zeros((64, 64 if dot else 32))
        for step in range(5):
            tile, (inside, places) = np.zeros((64, 32)), overlap(view, step * 8, step * column, (64, 32))
            tile[inside] = view[places]
            expected += tile @ tile.T if dot else tile
        kernel = gather_kernel[(1,)](*passed, column, out := np.zeros(expected.shape, np.float32), kind, dot)
        np.testing.assert_array_equal(out, expected)
        assert "serialised wgmma" not in str(kernel.metadata.backend.get("remarks"))


@tegula.jit
def constant_view_kernel(x, block, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    view, at = tl.make_tensor_descriptor(x, [8, COLUMNS], [STRIDE, 1], [8, 32]), cells(block, (8, 32))
    old = view.load([0, 0])
    view.store([0, 0], tl.load(at))
    tl.store(at, old)


@pytest.mark.parametrize(("columns", "stride"), [(29, 32), (32, -32), (0, 32)])
def test_a_view_that_tma_is_known_to_refuse(target, rng, columns, stride):
    whole, block = (rng.standard_normal((8, 32), np.float32) for _ in range(2))
    base = whole[:: stride // 32]
    inside = np.arange(32) < columns
    expected = np.where(inside, block, base), np.where(inside, base, 0)
    constant_view_kernel[(1,)](base, block, columns, stride)
    np.testing.assert_array_equal((base, block), expected)


@tegula.jit
def copy_counted(x, out, seen, sizes):
    rows, columns = tl.load(sizes), tl.load(sizes + 1) * 8
    block = tl.make_tensor_descriptor(x, [rows, columns], [16, 1], [8, 16]).load([0, 0])
    tl.store(seen + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :], block)
    tl.make_tensor_descriptor(out, [rows, columns], [16, 1], [8, 16]).store([0, 0], block + 1)


@pytest.mark.parametrize("sizes", [(0, 2), (3, 0), (-5, 2), (1, -1), (0, 0), (1, 1), (8, 2)])
def test_sizes_that_are_loaded_and_may_leave_a_view_empty(target, sizes):
    x = np.arange(1, 129, dtype=np.float32).reshape(8, 16)
    out, seen = np.full((2, 8, 16), -1, np.float32)
    copy_counted[(1,)](x, out, seen, np.array(sizes, np.int32))
    inside = (np.arange(8)[:, None] < sizes[0]) & (np.arange(16) < 8 * sizes[1])
    np.testing.assert_array_equal(seen, np.where(inside, x, 0))
    np.testing.assert_array_equal(out, np.where(inside, x + 1, -1))
