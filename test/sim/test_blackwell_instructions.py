"""Blackwell's smaller instructions, beside ml_dtypes and NumPy."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float4_e2m1fn, float6_e2m3fn, float6_e3m2fn, float8_e8m0fnu

from sim import snippets

FORMATS = {"e2m1": float4_e2m1fn, "e2m3": float6_e2m3fn, "e3m2": float6_e3m2fn}


def evaluate(*arguments):
    return snippets.evaluate(*arguments, arch="sm_100")


@pytest.mark.parametrize("name", FORMATS)
def test_conversions_of_4_and_6_bits(name):
    dtype = FORMATS[name]
    shift, most = (4 if name == "e2m1" else 8), float(finfo(dtype).max)
    x = np.append(np.arange(-2048, 2048) / 64, [np.inf, -np.inf, np.nan, -0.0]).astype(np.float32)
    codes = np.nan_to_num(x, nan=most).clip(-most, most).astype(dtype).view(np.uint8).astype(np.uint16)
    pairs = evaluate(f"cvt.rn.satfinite.{name}x2.f32 d, a, b", np.uint16, x, x[::-1])
    np.testing.assert_array_equal(pairs, codes << shift | codes[::-1])
    halves = evaluate(f"cvt.rn.f16x2.{name}x2 d, a", np.uint32, pairs).view(np.uint16)
    expected = codes.astype(np.uint8).view(dtype).astype(np.float16).view(np.uint16)
    np.testing.assert_array_equal([halves[1::2], halves[::2]], [expected, expected[::-1]])


def test_conversions_of_scales():
    x = np.array([0, 2.0**-140, 2.0**-127, 1.5 * 2.0**-127, 1, 1.5, -3, 3e38, np.inf, np.nan], np.float32)
    for modifiers, expected in [
        ("rz", [0, 0, 0, 0, 127, 127, 128, 254, 255, 255]),
        ("rp.satfinite", [0, 0, 0, 1, 127, 128, 129, 254, 254, 255]),
    ]:
        found = evaluate(f"cvt.{modifiers}.ue8m0x2.f32 d, a, 0f3f800000", np.uint16, x)
        assert found.tolist() == [code << 8 | 127 for code in expected]
    codes = np.arange(256, dtype=np.uint8)
    found = evaluate("cvt.rn.bf16x2.ue8m0x2 d, a", np.uint32, codes.view(np.uint16)).view(bfloat16)
    np.testing.assert_array_equal(found.astype(float), codes.view(float8_e8m0fnu).astype(float))


@pytest.mark.parametrize(
    ("modifiers", "reference"),
    [("max", np.fmax.reduce), ("min.NaN", np.min), ("max.abs", lambda x, axis: np.fmax.reduce(abs(x), axis))],
)
def test_extremes_of_three_and_of_a_warp(modifiers, reference):
    x = np.array(list(itertools.product([-3, 1, 2, np.nan], repeat=3)), np.float32)
    np.testing.assert_array_equal(evaluate(f"{modifiers}.f32 d, a, b, c", np.float32, *x.T), reference(x, 1))
    warps = np.tile(x, 11)[:, :32]
    found = evaluate(f"redux.sync.{modifiers}.f32 d, a, -1", np.float32, warps)
    np.testing.assert_array_equal(found[::32], reference(warps, 1))


def test_mixed_precision_and_pairs(rng):
    a, b, c = rng.standard_normal((3, 64), np.float32)
    x, y = a.astype(np.float16), b.astype(np.float16)
    fused = (x.astype(float) * y + c).astype(np.float32)
    np.testing.assert_array_equal(evaluate("fma.rn.f32.f16 d, a, b, c", np.float32, x, y, c), fused)
    np.testing.assert_array_equal(
        evaluate("sub.f32.bf16 d, a, b", np.float32, a.astype(bfloat16), c), a.astype(bfloat16) - c
    )
    for name, expected in [("sub", a - b), ("mul.ftz", a * b)]:
        found = evaluate(f"{name}.f32x2 d, a, b", np.uint64, a.view(np.uint64), b.view(np.uint64))
        np.testing.assert_array_equal(found.view(np.float32), expected)


@pytest.mark.parametrize(("source", "bits"), [("b4x16_p64", 4), ("b6x16_p32", 6)])
def test_ldmatrix_gives_narrow_elements_a_byte_each(source, bits, rng):
    data = rng.integers(0, 256, 128, np.uint8)
    digits = np.unpackbits(data.reshape(8, 16), 1, bitorder="little")[:, : 16 * bits].reshape(128, bits)
    body = f"""
        ld.global.b32 %r4, [%d1]; st.shared.b32 [%r3], %r4; bar.sync 0; mad.lo.u32 %r5, %r0, 16, %r2;
        ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.{source} {{%r4}}, [%r5]; st.global.b32 [%d1], %r4;
    """
    found = snippets.run_snippet(body, 32, data=data, arch="sm_120")
    np.testing.assert_array_equal(found, digits @ (1 << np.arange(bits)))


@pytest.mark.parametrize("name", FORMATS)
def test_mma_of_narrow_elements_in_bytes(name, rng):
    a = rng.integers(0, 16 if name == "e2m1" else 64, (16, 32), np.uint8)
    b = rng.integers(0, 64, (8, 32), np.uint8)
    held = a << 2 if name == "e2m1" else a
    blocks = [held[:8, :16], held[8:, :16], held[:8, 16:], held[8:, 16:], b[:, :16], b[:, 16:]]
    body = "".join(f"ld.global.b32 %r{8 + i}, [%d1+{128 * i}];" for i in range(6)) + (
        f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.{name}.e2m3.f32"
        "{%r4, %r5, %r6, %r7}, {%r8, %r9, %r10, %r11}, {%r12, %r13}, {0, 0, 0, 0};"
    )
    body += "".join(f"st.global.b32 [%d1+{128 * i}], %r{4 + i};" for i in range(4))
    out = snippets.run_snippet(body, 32, data=np.array(blocks), arch="sm_120")
    found = out.view(np.float32)[:4].reshape(2, 2, 8, 4).transpose(0, 2, 3, 1).reshape(16, 8)
    np.testing.assert_array_equal(
        found, a.view(FORMATS[name]).astype(float) @ b.view(float6_e2m3fn).astype(float).T
    )
