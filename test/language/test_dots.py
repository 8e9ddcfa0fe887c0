"""Dots. Inputs are small whole numbers, which every precision holds exactly."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples import scaled_matmul
from kernel_tools import NUMPY_TYPES, cells, check, kernel_of, sample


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


@pytest.mark.parametrize(("m", "n", "k"), [(64, 16, 64), (19, 35, 38), (5, 3, 7)])
def test_bytes_of_either_sign(target, rng, m, n, k):
    inputs = {"c": sample(rng, "int32", (m, n))}
    for name, shape in (("a", (m, k)), ("b", (k, n))):
        inputs |= {f"s{name}": sample(rng, "int8", shape), f"u{name}": sample(rng, "uint8", shape)}
    expected = {
        f"tl.dot({a}, {b}, c)": inputs[a].astype(np.int32) @ inputs[b].astype(np.int32) + inputs["c"]
        for a, b in (("ua", "ub"), ("ua", "sb"), ("sa", "ub"))
    }
    # The same bits as the first, which no pass may take for the same dot.
    signed = [inputs[name].view(np.int8).astype(np.int32) for name in ("ua", "ub")]
    expected["tl.dot(ua.to(tl.int8), ub.to(tl.int8), c)"] = signed[0] @ signed[1] + inputs["c"]
    check(expected, inputs)


def test_a_loop_of_unsigned_dots_is_pipelined_on_tensor_cores(target, rng):
    body = """
        total = tl.zeros((64, 32), tl.int32)
        for step in range(steps):
            x, y = tl.load(cells(a + step * 4096, (64, 64))), tl.load(cells(b + step * 2048, (32, 64)))
            total += tl.dot(x, y.T)
        tl.store(cells(out, (64, 32)), total)
    """
    a, b = sample(rng, "uint8", (4, 64, 64)), sample(rng, "int8", (4, 32, 64))
    out = np.zeros((64, 32), np.int32)
    compiled = kernel_of("a, b, out, steps", body, cells=cells)[(1,)](a, b, out, 4)
    np.testing.assert_array_equal(out, (a.astype(np.int32) @ b.mT.astype(np.int32)).sum(0))
    if "sm_" in target:
        assert ("kind::i8" if "sm_100" in target else ".s32.u8.s8") in compiled.asm["ptx"]
        assert "cp.async" in compiled.asm["ptx"]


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


def test_scaled_dots(target, rng):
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


def test_scaled_dots_of_odd_sizes_in_batches(target, rng):
    codes_a, codes_b = rng.integers(0, 16, (3, 6, 10), np.uint8), rng.integers(0, 16, (3, 10, 7), np.uint8)
    x, y = (codes.view(ml_dtypes.float4_e2m1fn) for codes in (codes_a, codes_b))
    sa, sb = rng.integers(125, 130, (3, 6, 5), np.uint8), rng.integers(125, 130, (3, 7, 2), np.uint8)
    c = whole(rng, "float32", (3, 6, 7))
    check(
        {
            "c + tl.dot_scaled(a, sa, 'e2m1', b, sb, 'e2m1', lhs_k_pack=False)": c
            + exact_dot_scaled(x, sa, y, sb)
        },
        {"a": packed(codes_a, 1), "b": packed(codes_b, 1).view(np.int8), "sa": sa, "sb": sb, "c": c},
    )


def exact_dot_scaled(a, a_scales, b, b_scales):
    """In fp64, which holds every term."""

    def scaled(x, scales):
        scales = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
        return x.astype(float) * scales.astype(float).repeat(x.shape[-1] // scales.shape[-1], -1)

    with np.errstate(over="ignore"):
        return (scaled(a, a_scales) @ scaled(b.mT, b_scales).mT).astype(np.float32)


@pytest.mark.parametrize(
    ("format", "name"), [("e4m3", "float8e4nv"), ("bf16", "bfloat16"), ("fp16", "float16")]
)
def test_scales_over_their_whole_range(target, rng, format, name):
    shape = (32, 64)
    a, b = (rng.choice([0, 2.0**-6, 1.75, 256], shape).astype(NUMPY_TYPES[name]) for _ in range(2))
    full = [np.full(shape, value, NUMPY_TYPES[name]) for value in (256, 2.0**-6)]
    extreme = np.array([250, 4], np.uint8)
    crossed = [extreme[rng.integers(0, 2, (32, 2))] for _ in range(2)]
    padded = np.tile(np.array([127, 0], np.uint8), (32, 1))
    for x, sx, y, sy in [
        (full[0], np.full((32, 2), 250, np.uint8), full[1], np.full((32, 2), 4, np.uint8)),
        (a, crossed[0], b, crossed[1]),
        (a, np.zeros((32, 2), np.uint8), b, np.full((32, 2), 254, np.uint8)),
        (a * (np.arange(64) < 32).astype(a.dtype), padded, b, padded[:, :1].repeat(2, 1)),
        *(
            (a, sx, b, 254 - sx)
            for sx in [np.full((32, 2), byte, np.uint8) for byte in (2, 3, 7, 8, 24, 25, 36, 219, 239, 240)]
        ),
        (a, rng.integers(0, 255, (32, 2), np.uint8), b, rng.integers(0, 255, (32, 2), np.uint8)),
    ]:
        expected = {f"tl.dot_scaled(a, sa, {format!r}, b, sb, {format!r})": exact_dot_scaled(x, sx, y.T, sy)}
        check(expected, {"a": x, "sa": sx, "b": y.T, "sb": sy}, rtol=1e-5, atol=1e-42)


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("float32", [1 + 2**-8, 1 + 2**-15, 3e37, 1e-42]),
        ("float16", [1 + 2**-10, 6e-8]),
        ("bfloat16", [1 + 2**-7, 2e-38]),
        ("float64", [1 + 2**-15, 1e200, 1e-200]),
    ],
)
def test_float_scales_keep_their_digits(target, name, scales):
    a = np.full((2, 16, 64), 1.875, ml_dtypes.float8_e4m3fn)
    for scale in scales:
        sa = np.full((2, 16, 2), scale, NUMPY_TYPES[name])
        sb = np.full_like(sa, 1 if 1e-9 < scale < 2 else min(1 / scale, ml_dtypes.finfo(sa.dtype).max.item()))
        expected = {"tl.dot_scaled(a, sa, 'e4m3', b, sb, 'e4m3', 1.0)": exact_dot_scaled(a, sa, a.mT, sb) + 1}
        check(expected, {"a": a, "sa": sa, "b": a.mT, "sb": sb}, rtol=64 * 2**-23)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 32, 32), (13, 70, 38)])
def test_bfloat16_dots_keep_denormals(target, rng, m, n, k):
    def one_small(shape, value):
        x = np.zeros(shape, ml_dtypes.bfloat16)
        x[-1, -1] = value
        return x

    left, right = (whole(rng, "float32", shape) for shape in ((m, k), (k, n)))
    nothing, tiny = np.zeros((m, n), np.float32), np.full((m, n), 2.0**-140, np.float32)
    near_cancelling = np.zeros((m, k)), np.full((k, n), 2.0**-57 * (1 + 2**-7))
    near_cancelling[0][:, :2], near_cancelling[1][1] = (
        (2.0**-56 * (1 + 2**-7), -(2.0**-56) * (1 + 2**-6)),
        2.0**-57,
    )
    for a, b, c in [
        (left * 2.0**-130, right * 2.0**100, nothing),
        (left * 2.0**100, right * 2.0**-130, nothing),
        (left * 2.0**-70, right * 2.0**-70, tiny),
        (left * 0, right, tiny),
        (one_small((m, k), 2.0**-133), right * 2.0**50, nothing),
        (left * 2.0**50, one_small((k, n), -(2.0**-133)), nothing),
        (*near_cancelling, nothing),
    ]:
        a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
        product = (a.astype(float) @ b.astype(float) + c).astype(np.float32)
        assert product.any()
        check({"tl.dot(a, b, c)": product, "tl.dot(b.T, a.T, c.T)": product.T}, {"a": a, "b": b, "c": c})


@pytest.mark.parametrize("other", ["bfloat16", "float16"])
def test_e2m1_weights_with_every_scale(target, rng, other):
    """A tile's scales are those that the fast path just takes, or just does not."""
    codes, name = rng.integers(0, 16, (16, 64), np.uint8), {"bfloat16": "bf16", "float16": "fp16"}[other]
    weights, unit = codes.view(ml_dtypes.float4_e2m1fn), np.full((16, 1), 127, np.uint8)
    x = (rng.integers(-1, 2, (16, 64)) * 2.0**-12).astype(NUMPY_TYPES[other])
    for byte in (0, 1, 103, 104, 140, 141, 252, 253, 254, 255):
        scales = np.full((16, 2), min(byte, 127), np.uint8)
        scales[5] = byte
        expected = {
            f"tl.dot_scaled(x, None, {name!r}, w.T, s, 'e2m1')": exact_dot_scaled(x, unit, weights.T, scales)
        }
        check(expected, {"x": x, "w": packed(codes, 1), "s": scales}, rtol=0, atol=1e-42)


def test_the_sign_of_a_scale_counts_except_in_nvfp4(target, rng):
    codes = rng.integers(0, 16, (2, 128, 64), np.uint8)
    a, b = codes[0].view(ml_dtypes.float4_e2m1fn), codes[1, :16].view(ml_dtypes.float4_e2m1fn)
    sa, sb = (rng.choice([-2, -0.5, 1], (rows, 4)).astype(ml_dtypes.float8_e4m3fn) for rows in (128, 16))
    expected = {
        "tl.dot_scaled(a, sa, 'e2m1', b.T, sb, 'e2m1')": exact_dot_scaled(a, abs(sa), b.T, abs(sb)),
        "tl.dot_scaled(a, sa, 'e2m1', wide.T, sb, 'e4m3')": exact_dot_scaled(a, sa, b.T, sb),
    }
    wide = b.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    check(
        expected, {"a": packed(codes[0], 1), "b": packed(codes[1, :16], 1), "wide": wide, "sa": sa, "sb": sb}
    )


@pytest.mark.parametrize(("name", "swizzle"), [("mxfp8", False), ("mxfp4", True), ("nvfp4", True)])
@pytest.mark.slow
def test_the_scaled_matmul_example(target, rng, name, swizzle):
    a, b = (scaled_matmul.quantise(rng.standard_normal((rows, 256)), name) for rows in (136, 48))
    out, block = np.zeros((136, 48), np.float16), (128, 128 if swizzle else 64, 128)
    scaled_matmul.matmul(a, b, out, 1, block, swizzle, num_warps=8, num_stages=2)
    np.testing.assert_allclose(out, scaled_matmul.reference(a, b), rtol=1e-3, atol=1e-3)


def test_a_loop_of_scaled_dots_is_pipelined_on_tensor_cores(target, rng):
    body = """
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            x, y = tl.load(cells(a + step * 4096, (64, 64))), tl.load(cells(b + step * 4096, (64, 64)))
            sx, sy = tl.load(cells(sa + step * 128, (64, 2))), tl.load(cells(sb + step * 128, (64, 2)))
            total = tl.dot_scaled(x, sx, "e4m3", y.T, sy, "e4m3", total)
        tl.store(cells(out, (64, 64)), total)
    """
    a, b = (whole(rng, "float8e4nv", (4, 64, 64)) for _ in range(2))
    sa, sb = rng.integers(126, 129, (2, 4, 64, 2), np.uint8)
    sa[2] += 124
    sb[2] -= 124
    out = np.zeros((64, 64), np.float32)
    compiled = kernel_of("a, sa, b, sb, out, steps", body, cells=cells)[(1,)](a, sa, b, sb, out, 4)
    np.testing.assert_array_equal(out, exact_dot_scaled(a, sa, b.mT, sb).sum(0))
    if "sm_" in target:
        assert "mma" in compiled.asm["ptx"]
        assert "cp.async" in compiled.asm["ptx"]


@tegula.jit
def long_sum_kernel(a, b, out, n, FORM: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns, steps = tl.arange(0, 64)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, BLOCK)
    total = tl.full((64, 16), 2.0**16, tl.float32)
    for k in range(0, n, BLOCK):
        x, y = tl.load(a + rows * n + k + steps[None, :]), tl.load(b + columns * n + k + steps[:, None])
        if FORM == "added":
            total += tl.dot(x, y)
        elif FORM == "by default":
            total = tl.dot(x, y, total)
        else:
            total = tl.dot(x, y, total, max_num_imprecise_acc=FORM)
    tl.store(out + rows * 16 + columns, total)


@pytest.mark.parametrize(("form", "block"), [("added", 64), (32, 128), (64, 96), (0, 64), ("by default", 64)])
def test_fp8_partial_sums_are_added_in_fp32(target, rng, form, block):
    """Beside the start of 2**16, a sum of 14 bits would lose every term."""
    a, b = (rng.integers(0, 2, (rows, 384)).astype(ml_dtypes.float8_e4m3fn) for rows in (64, 16))
    options = {"max_num_imprecise_acc_default": 32} if form == "by default" else {}
    kernel = long_sum_kernel[(1,)](a, b, out := np.zeros((64, 16), np.float32), 384, form, block, **options)
    np.testing.assert_array_equal(out, 2**16 + a.astype(np.float64) @ b.astype(np.float64).T)
    if target.endswith(("sm_89", "sm_90")):
        assert ".e4m3.e4m3" in kernel.asm["ptx"]
        assert kernel.metadata.backend["remarks"] == []


@pytest.mark.parametrize(("name", "size"), [("float16", 24), ("float32", 32)])
def test_an_operand_in_registers_shares_none_with_the_result(target, rng, name, size):
    """The padding of both is one zero, and a loop may carry the result into the operand."""
    body = f"""
        x, total = tl.load(cells(a, (64, {size}))), tl.zeros((64, {size}), tl.float32)
        y = tl.load(cells(b, ({size}, {size}))).T
        for _ in range(steps):
            total += tl.dot(tl.where(tl.dot(x, y) > 0, 1, -2).to(x.dtype), y)
        x = tl.dot(x, y).to(x.dtype)
        for _ in range(steps):
            x = tl.dot(x, y).to(x.dtype)
        tl.store(cells(out, total.shape), total + x)
    """
    a, b = rng.integers(-4, 5, (64, size)).astype(name), rng.permutation(np.eye(size, dtype=name))
    out = np.zeros((64, size), np.float32)
    kernel_of("a, b, out, steps", body, cells=cells)[(1,)](a, b, out, 2)
    np.testing.assert_array_equal(out, 2 * np.where(a @ b.T > 0, 1, -2) @ b.T + a @ b.T @ b.T @ b.T)


def test_batches_along_several_axes(target, rng):
    a, b, c = (rng.integers(-4, 5, (2, 3, 1, *last)).astype(np.float32) for last in ((4, 5), (5, 6), (4, 6)))
    check({"tl.dot(a, b, c)": a @ b + c, "a[0] @ b[1]": a[0] @ b[1]}, {"a": a, "b": b, "c": c})
