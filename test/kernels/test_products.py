"""Matrix products. Inputs are small whole numbers, which every precision holds exactly."""

import ml_dtypes
import numpy as np
import pytest

from kernel_tools import NUMPY_TYPES, check


def whole(rng, name, shape):
    return rng.integers(-4, 5, shape).astype(NUMPY_TYPES[name])


@pytest.mark.parametrize(
    "name", ["int8", "float8e4nv", "float8e5", "float16", "bfloat16", "float32", "float64"]
)
@pytest.mark.parametrize(("m", "n", "k"), [(32, 16, 32), (19, 35, 21)])
def test_every_type(target, rng, name, m, n, k):
    total = {"int8": np.int32, "float64": np.float64}.get(name, np.float32)
    a, b, c = whole(rng, name, (m, k)), whole(rng, name, (k, n)), rng.integers(-99, 99, (m, n)).astype(total)
    product = a.astype(total) @ b.astype(total)
    check({"tl.dot(a, b, c)": product + c, "b.T @ a.T": product.T}, {"a": a, "b": b, "c": c})


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 1), (1, 1)),
        ((1, 70), (70, 3)),
        ((40, 1), (1, 9)),
        ((64, 32), (32, 64)),
        ((2, 16, 16), (2, 16, 32)),
        ((3, 5, 7), (3, 7, 2)),
    ],
)
def test_every_shape(target, rng, a_shape, b_shape):
    a, b = whole(rng, "float16", a_shape), whole(rng, "float16", b_shape)
    product = a.astype(np.float32) @ b.astype(np.float32)
    check(
        {"tl.dot(a, b)": product, "tl.sum(tl.dot(a + 1, b) + 1, -1)": ((a + np.float32(1)) @ b + 1).sum(-1)},
        {"a": a, "b": b},
    )


def test_result_types_and_chains(target, rng):
    a, b = whole(rng, "float16", (16, 16)), whole(rng, "float16", (16, 16))
    product = a.astype(np.float32) @ b
    expected = {
        "tl.dot(a, b, out_dtype=tl.float16)": product.astype(np.float16),
        "tl.dot(a, b, a)": (product + a).astype(np.float16),
        "tl.dot(tl.dot(a, b).to(tl.float16), b)": product @ b,
        "a + tl.dot(a, b) - tl.dot(b, a)": a + product - b.astype(np.float32) @ a,
        "tl.dot(a.to(tl.float8e4nv), b.to(tl.float8e5), max_num_imprecise_acc=0)": product,
        "tl.dot(a.to(tl.int32) << 20, b.to(tl.int32))": product.astype(np.int32) << 20,
    }
    check(expected, {"a": a, "b": b})


@pytest.mark.parametrize(
    ("precision", "error"),
    [("ieee", 2e-5), ("tf32x3", 5e-5), ("bf16x6", 5e-5), ("bf16x3", 1e-3), ("tf32", 5e-2)],
)
def test_precisions(target, rng, precision, error):
    a, b = rng.standard_normal((16, 32), np.float32), rng.standard_normal((32, 16), np.float32)
    product = (a.astype(float) @ b).astype(np.float32)
    check(
        {f"tl.dot(a, b, input_precision={precision!r})": product},
        {"a": a, "b": b},
        atol=error if "sm_" in target else 2e-5,
    )


def packed(codes, axis):
    pairs = np.moveaxis(codes, axis, 0)
    return np.moveaxis(pairs[::2] | pairs[1::2] << 4, 0, axis)


def test_scaled_products(target, rng):
    codes_a, codes_b = rng.integers(0, 16, (16, 64), np.uint8), rng.integers(0, 16, (64, 16), np.uint8)
    x, y = (codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) for codes in (codes_a, codes_b))
    sa, sb = rng.integers(125, 130, (2, 16, 2), np.uint8)
    sa[3, 1] = 255
    fine = rng.integers(1, 8, (16, 4)).astype(ml_dtypes.float8_e4m3fn)
    left = x * sa.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, 1)
    right = y * sb.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, 1).T
    inputs = {"sa": sa, "sb": sb, "fine": fine, "x": x, "y": y}
    inputs["y8"] = y.astype(ml_dtypes.float8_e5m2).view(np.uint8)
    inputs |= {
        f"{name}{axis}": packed(codes, axis)
        for name, codes in (("a", codes_a), ("b", codes_b))
        for axis in (0, 1)
    }
    with np.errstate(invalid="ignore"):
        expected = {
            "tl.dot_scaled(a1, sa, 'e2m1', b0, sb, 'e2m1')": left @ right,
            "tl.dot_scaled(a0, sa, 'e2m1', b1, sb, 'e2m1', lhs_k_pack=False, rhs_k_pack=False)": left @ right,
            "tl.dot_scaled(x.to(tl.float8e4nv), sa, 'e4m3', y.to(tl.bfloat16), None, 'bf16', x[:, :16])": left
            @ y
            + x[:, :16],
            "tl.dot_scaled(x.to(tl.float16), None, 'fp16', y8, sb, 'e5m2')": x @ right,
            "tl.dot_scaled(a1, fine, 'e2m1', b0, None, 'e2m1')": x
            * fine.astype(np.float32).repeat(16, 1)
            @ y,
        }
    check(expected, inputs)
