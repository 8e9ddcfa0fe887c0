"""Rearranging, indexing, joining and sorting tiles, of sizes that are and are not powers of two."""

import numpy as np
import pytest

from kernel_tools import check, sample

CASES = [((4, 8, 16), "float32"), ((3, 6, 10), "float16"), ((5, 4, 33), "int8"), ((2, 6, 4), "int1")]


@pytest.mark.parametrize(("shape", "name"), CASES)
def test_rearranging(target, rng, shape, name):
    x, (a, b, c) = sample(rng, name, shape), shape
    expected = {
        f"tl.reshape(x, ({a * b}, {c}))": x.reshape(a * b, c),
        f"x.reshape({c}, {a}, {b}, can_reorder=True).view({b}, {c * a})": x.reshape(b, c * a),
        "tl.ravel(tl.permute(x, 2, 0, 1))": x.transpose(2, 0, 1).ravel(),
        f"tl.view(x, ({a}, {b * c}))": x.reshape(a, b * c),
        "tl.trans(x)": x.swapaxes(1, 2),
        "x.trans(1, 0, 2)": x.swapaxes(0, 1),
        "x[0].T": x[0].T,
        "tl.expand_dims(x, (0, -1))": x[None, ..., None],
        "tl.squeeze(tl.unsqueeze(x, 1), 1)": x,
        f"tl.broadcast_to(x[:, :1], (2, {a}, 3, {c}))": np.broadcast_to(x[:, :1], (2, a, 3, c)),
        "tl.broadcast(x[0, 0], x[:, :, :1])[0]": np.broadcast_to(x[0, 0], shape),
        "x[:1, :1, :1].item()": x[0, 0, 0],
        "tl.flip(x)": x[..., ::-1],
        "x.flip(0)": x[::-1],
    }
    check(expected, {"x": x})


@pytest.mark.parametrize(("shape", "name"), CASES)
def test_joining_and_splitting(target, rng, shape, name):
    x, y = sample(rng, name, shape), sample(rng, name, shape)
    pairs = x.reshape(shape[0], -1, 2)
    expected = {
        "tl.join(x, y)": np.stack([x, y], -1),
        "tl.join(x[0, 0, 0], y[0, 0, 0])": np.array([x[0, 0, 0], y[0, 0, 0]]),
        "tl.interleave(x, y)": np.stack([x, y], -1).reshape(*shape[:2], -1),
        f"tl.split(x.reshape{pairs.shape})[1]": pairs[..., 1],
        "tl.join(x, y).split()[0]": x,
        "tl.split(x[0, 0, :2])[1]": x[0, 0, 1],
        "tl.cat(x, y)": np.concatenate([x, y]),
        "tl.cat(x, y[:, :3], dim=1)": np.concatenate([x, y[:, :3]], 1),
        "tl.cat(x[0, 0], y[0, 0, 1:], can_reorder=True)": np.concatenate([x[0, 0], y[0, 0, 1:]]),
    }
    check(expected, {"x": x, "y": y})


INDICES = [
    *("2", "-1, 3", "1, 2, 3", ":, 1:4", "::2", "..., ::-3", "1:, -2, None, 3:0:-1", "None, ..., 0"),
    *("i", ":, i", "j, 1:, i", "..., j"),
]


@pytest.mark.parametrize("shape", [(4, 8, 16), (3, 5, 11)])
def test_indexing(target, rng, shape):
    inputs = {"x": sample(rng, "int32", shape), "i": np.int32(2), "j": np.int64(-3)}
    check({f"x[{index}]": eval(f"x[{index}]", dict(inputs)) for index in INDICES}, inputs)


@pytest.mark.parametrize("shape", [(4, 8, 16), (3, 5, 11)])
def test_assigning_to_an_index_rebinds_the_name(target, rng, shape):
    inputs = {
        "x": sample(rng, "int32", shape),
        "y": sample(rng, "int32", shape),
        "i": np.int32(2),
        "j": np.int64(-3),
    }
    steps = [f"[{index}] = y[{index}]" for index in INDICES] + [
        "[1:3] = 7",
        "[:, ::2] += y[0, 0]",
        "[1][2] = 0",
    ]
    namespace = dict(inputs)
    exec("\n".join(f"v{n} = x.copy()\nv{n}{step}" for n, step in enumerate(steps)), namespace)
    setup = "\n".join(f"v{n} = x\nv{n}{step}" for n, step in enumerate(steps))
    check({f"v{n}": namespace[f"v{n}"] for n in range(len(steps))} | {"x": inputs["x"]}, inputs, setup=setup)


def test_tiles_of_pointers_are_rearranged_like_any_other(target, rng):
    x = sample(rng, "float32", (6, 10))
    expected = {
        "tl.load(p.T[2:7, ::-1])": x.T[2:7, ::-1],
        "tl.load(tl.join(p[0], p[i]).ravel())": np.stack([x[0], x[4]], -1).ravel(),
        "tl.load(tl.where(x > 0, p, p[0, 0]))": np.where(x > 0, x, x[0, 0]),
    }
    check(expected, {"x": x, "i": np.int32(4)}, setup="p = cells(x_pointer, (6, 10))")


@pytest.mark.parametrize(("shape", "name"), CASES[:3])
def test_gather(target, rng, shape, name):
    inputs, expected = {"x": sample(rng, name, shape)}, {}
    for axis, count in enumerate((7, 4, 32)):
        index = inputs[f"i{axis}"] = rng.integers(0, shape[axis], (*shape[:axis], count, *shape[axis + 1 :]))
        expected[f"tl.gather(x, i{axis}, {axis})"] = np.take_along_axis(inputs["x"], index, axis)
    expected["x.gather(i2[:1, :1], -1)"] = inputs["x"][..., inputs["i2"][0, 0]]
    check(expected, inputs)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((4, 64), "float32"),
        ((5, 37), "float16"),
        ((3, 20), "uint32"),
        ((2, 9), "int8"),
        ((1, 8), "float64"),
        ((2, 7), "float8e5"),
        ((2, 16), "uint8"),
        ((3, 6), "int1"),
    ],
)
def test_sorting(target, rng, shape, name):
    x = sample(rng, name, shape)
    if "float" in name:
        x[0, 1:5] = np.nan, -np.inf, np.inf, -np.nan
    wide = x if x.itemsize >= 4 else x.astype(np.float32 if "float" in name else np.int32)
    rising = np.sort(wide)
    expected = {
        "tl.sort(x)": rising.astype(x.dtype),
        "x.sort(descending=True)": rising[:, ::-1].astype(x.dtype),
        "tl.sort(x, 0)": np.sort(wide, 0).astype(x.dtype),
        "tl.topk(x, 3)": rising[:, :-4:-1],
        "tl.topk(x, 4, descending=False)": rising[:, :4],
        f"tl.topk(x, {shape[1] - 1})": rising[:, :0:-1],
        "tl.bitonic_merge(hill)": rising.astype(x.dtype),
    }
    check(expected, {"x": x, "hill": np.hstack([rising[:, ::2], rising[:, 1::2][:, ::-1]]).astype(x.dtype)})


@pytest.mark.parametrize(
    ("shape", "name"), [((1024,), "uint64"), ((512,), "float32"), ((3, 128), "int64"), ((64, 8), "int8")]
)
def test_sorting_and_flipping_across_warps(target, rng, shape, name):
    x = sample(rng, name, shape)
    x.flat[::7] = x.flat[3]
    axis = int(np.argmax(shape))
    rising = np.sort(x if x.itemsize >= 4 else x.astype(np.int32), axis)
    falling = np.flip(rising, axis)
    expected = {
        f"tl.sort(x, {axis}, True)": falling.astype(x.dtype),
        f"tl.topk(x, 32, {axis})": falling.take(range(32), axis),
        f"tl.topk(x, 6, {axis}, False)": rising.take(range(6), axis),
        f"tl.flip(x, {axis})": np.flip(x, axis),
    }
    check(expected, {"x": x})


def test_sorting_tells_the_zeros_apart(target):
    x = np.array([0.0, -0.0, 1e-45, 0.0, -1e-45, -0.0, 1, -1], np.float32)
    rising = np.array([-1, -1e-45, -0.0, -0.0, 0.0, 0.0, 1e-45, 1], np.float32).view(np.int32)
    forms = {"tl.sort(x)": rising, "tl.topk(x, 5)": rising[:2:-1], "tl.topk(x, 3, 0, False)": rising[:3]}
    check({f"{text}.to(tl.int32, bitcast=True)": bits for text, bits in forms.items()}, {"x": x})


def test_bitonic_merge_only_merges(target):
    hills = np.array([[1, 5, 200, 3], [9, 2, 4, 130], [0, 3, 1, 2]], np.uint8)
    # The last is not bitonic.
    falling = np.array([[200, 5, 3, 1], [130, 9, 4, 2], [3, 1, 2, 0]], np.uint8)
    check({"tl.bitonic_merge(x, 0, True)": falling.T}, {"x": hills.T})


def test_arange_of_any_length(target):
    bounds = [(0, 1), (0, 3), (-5, 12), (7, 1007), (2**31 - 5, 2**31)]
    check({f"tl.arange({a}, {b})": np.arange(a, b).astype(np.int32) for a, b in bounds}, {})


def test_a_scalar_takes_the_indices_of_a_row(target):
    expected = {"n[:, None]": np.int32([3]), "n[None, :, None]": np.int32([[3]]), "n[:]": np.int32(3)}
    check(expected, {"n": np.int32(3)})
