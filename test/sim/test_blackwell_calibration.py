"""Triton's kernels for Blackwell give right results and no report, with every check on."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu
from triton.experimental.gluon import language as gl

from sim import blackwell_kernels as kernels
from sim.device import Reported, TensorMap
from sim.peers import run_triton
from sim.test_tensor_calibration import check_matmul

FORMATS = {"e4m3": float8_e4m3fn, "e5m2": float8_e5m2, "e2m1": float4_e2m1fn}


@pytest.mark.parametrize(
    ("dtype", "result", "block", "flips", "instruction"),
    [
        (np.float16, np.float32, (128, 16, 16), (False, False), "kind::f16"),
        (np.float16, np.float16, (128, 32, 32), (True, True), "pack::16b"),
        (bfloat16, np.float32, (64, 64, 64), (True, False), "16x32bx2"),
        (np.float16, np.float32, (64, 8, 16), (False, False), "kind::f16"),
        (np.float32, np.float32, (64, 32, 32), (True, False), "kind::tf32"),
        (np.int8, np.int32, (128, 32, 64), (False, True), "kind::i8"),
        (float8_e4m3fn, np.float32, (128, 32, 32), (True, False), "kind::f8f6f4"),
    ],
)
def test_matmul(dtype, result, block, flips, instruction, rng):
    assert instruction in check_matmul("sm_100", rng, dtype, result, block, flips)


@pytest.mark.parametrize(("arch", "instruction"), [("sm_103", "tcgen05.mma"), ("sm_120", "mma.sync")])
def test_matmul_on_the_other_chips(arch, instruction, rng):
    assert instruction in check_matmul(arch, rng, float8_e5m2, np.float32, (64, 32, 32), (False, False))


@pytest.mark.parametrize("specialise", [False, True])
def test_persistent_matmul(specialise, rng):
    a, b = rng.integers(-3, 4, (2, 256, 192)).astype(np.float16)
    c = np.zeros((256, 256), np.float16)
    arguments = TensorMap(a, (128, 64)), TensorMap(b, (64, 64)), TensorMap(c, (128, 64)), 256, 256, 192
    kernel = run_triton(kernels.persistent_matmul, "sm_100", 2, *arguments, SPECIALISE=specialise)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    assert ("setmaxnreg" in kernel.ptx) == specialise
    # What the manual asks for and Triton leaves out, and then what it has and needs.
    assert "tcgen05.fence" not in kernel.ptx
    kernel(2, *arguments, order="random:1")
    for wait in ("ld", "st"):
        with pytest.raises(Reported, match=f"before the wait .tcgen05.wait::{wait}"):
            kernel.edited(kernel.ptx.replace(f"tcgen05.wait::{wait}.sync.aligned;", ""))(2, *arguments)


@pytest.mark.parametrize(("arch", "specialise"), [("sm_100", True), ("sm_103", False)])
def test_attention(arch, specialise, rng):
    q, k, v = rng.standard_normal((3, 256, 64)).astype(np.float16)
    out = np.zeros_like(q)
    maps = [TensorMap(x, (rows, 64)) for x, rows in [(q, 128), (k, 64), (v, 64), (out, 128)]]
    kernel = run_triton(kernels.attention_tma, arch, 2, *maps, 256, 0.125, SPECIALISE=specialise)
    weights = np.exp(q.astype(float) @ k.astype(float).T * 0.125)
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v.astype(float), atol=1e-3)
    assert re.search(r"tcgen05.mma\S* \[[^]]*\], \[", kernel.ptx)  # A is in tensor memory.


def scaled_operand(rng, rows, depth, name, group):
    """The packed elements, the scales, and the values that they stand for. Every sum is exact."""
    elements = rng.choice([-3, -1.5, -0.5, 0, 1, 2, 4], (rows, depth)).astype(FORMATS[name])
    choices, kind = ([0.5, 0.75, 1.5], float8_e4m3fn) if group == 16 else ([0.25, 1, 2], float8_e8m0fnu)
    scales = rng.choice(choices, (rows, depth // group)).astype(kind)
    values = elements.astype(float) * scales.astype(float).repeat(group, 1)
    if name == "e2m1":
        nibbles = elements.view(np.uint8)
        elements = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return elements, scales if group == 16 else scales.view(np.uint8), values


@pytest.mark.parametrize(
    ("arch", "left", "right", "group", "block", "instruction"),
    [
        ("sm_100", "e4m3", "e2m1", 32, (128, 32, 128), "mxf8f6f4"),
        ("sm_100", "e2m1", "e2m1", 32, (128, 64, 128), "mxf4"),
        ("sm_120", "e5m2", "e4m3", 32, (32, 32, 64), "mxf8f6f4"),
        ("sm_120", "e2m1", "e2m1", 32, (32, 32, 128), "scale_vec::2X"),
        ("sm_120", "e2m1", "e2m1", 16, (32, 32, 128), "scale_vec::4X"),
    ],
)
def test_block_scales(arch, left, right, group, block, instruction, rng):
    a, a_scales, x = scaled_operand(rng, block[0], 256, left, group)
    b, b_scales, y = scaled_operand(rng, block[1], 256, right, group)
    c = np.zeros(block[:2], np.float32)
    constants = {"A": left, "B": right, "GROUP": group, "BLOCK": block}
    kernel = run_triton(kernels.scaled_matmul, arch, 1, a, b, a_scales, b_scales, c, 256, **constants)
    np.testing.assert_array_equal(c, x @ y.T)
    assert instruction in kernel.ptx


@pytest.mark.parametrize(
    ("left", "right", "group", "columns"), [("e4m3", "e2m1", 32, 128), ("e2m1", "e2m1", 16, 256)]
)
def test_block_scales_by_tma_and_tcgen05_cp(left, right, group, columns, rng):
    def maps(rows, name):
        elements, scales, values = scaled_operand(rng, rows, 512, name, group)
        blocks = scales.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
        blocks = blocks.reshape(1, rows // 128, -1, 2, 256).copy()
        box = 1, rows // 128, 128 // group // 4, 2, 256
        return TensorMap(elements, (rows, elements.shape[1] // 4)), TensorMap(blocks, box), values

    (a, a_scales, x), (b, b_scales, y) = maps(128, left), maps(columns, right)
    c = np.zeros((128, columns), np.float32)
    arguments = a, b, a_scales, b_scales, TensorMap(c, c.shape), 4
    kernel = run_triton(kernels.scaled_matmul_tma, "sm_100", 1, *arguments, A=left, B=right, num_stages=2)
    np.testing.assert_array_equal(c, x @ y.T)
    assert "tcgen05.cp" in kernel.ptx


@pytest.mark.parametrize(
    ("dtype", "rows", "stored", "loaded"),
    [
        (np.int32, 128, "32x32b", "16x64b"),
        (np.int32, 128, "16x128b", "32x32b"),
        (np.float16, 128, "32x32b", "16x256b"),
        (np.int32, 64, "16x32bx2", "16x256b"),
        (np.float16, 64, "16x128b", "16x32bx2"),
    ],
)
def test_every_shape_of_load_and_store(dtype, rows, stored, loaded, rng):
    x = rng.integers(0, 2000, (rows, 32)).astype(dtype)
    out = np.zeros_like(x)
    # Gluon chooses 16x32bx2 itself, where 32x32b does not fit.
    asked = [shape.replace("16x32bx2", "32x32b") for shape in (stored, loaded)]
    constants = {"SHAPE": x.shape, "ROWS": rows, "IN": asked[0], "OUT": asked[1]}
    kernel = run_triton(kernels.through_tensor_memory, "sm_100", 1, x, out, **constants)
    np.testing.assert_array_equal(out, x)
    assert f"st.sync.aligned.{stored}" in kernel.ptx
    assert f"ld.sync.aligned.{loaded}" in kernel.ptx


@pytest.mark.parametrize("swizzle", [32, 128])
def test_copies_to_tensor_memory(swizzle, rng):
    x = rng.integers(0, 1 << 30, (128, 32), np.int32)
    out = np.zeros_like(x)
    run_triton(kernels.copy_to_tensor_memory, "sm_100", 1, x, out, SHAPE=x.shape, SWIZZLE=swizzle)
    np.testing.assert_array_equal(out, x)


def test_gather_and_scatter(rng):
    x = rng.integers(0, 99, (40, 96)).astype(np.float16)
    out, expected = np.zeros((2, *x.shape), x.dtype)
    sources, targets = rng.permutation(48)[:32].astype(np.int32), rng.permutation(48)[:32].astype(np.int32)
    maps = TensorMap(x, (1, 64)), TensorMap(out, (1, 64))
    kernel = run_triton(kernels.move_rows, "sm_100", 1, *maps, sources, targets, 48, ROWS=32)
    inside = targets < 40
    expected[targets[inside], 48:] = np.pad(x, [(0, 8), (0, 0)])[sources[inside], 48:] + 1
    np.testing.assert_array_equal(out, expected)
    assert "gather4" in kernel.ptx
    assert "scatter4" in kernel.ptx


def test_pairs_of_floats_and_their_reductions(rng):
    x = rng.integers(-99, 99, 1024).astype(np.float32)
    out = np.zeros_like(x)
    kernel = run_triton(kernels.elementwise, "sm_100", 1, x, out, N=1024)
    np.testing.assert_array_equal(out, x * x.max() + abs(x).min() - x.sum())
    assert "f32x2" in kernel.ptx
    assert "redux.sync.max.f32" in kernel.ptx


def test_a_load_that_reduces(rng):
    x, out = rng.standard_normal((128, 32), np.float32), np.zeros(128, np.float32)
    kernel = run_triton(kernels.peaks_of_rows, "sm_103", 1, x, out, SHAPE=x.shape)
    np.testing.assert_array_equal(out, abs(x).max(1))
    assert "tcgen05.ld.red" in kernel.ptx


@pytest.mark.parametrize("instruction", ["stmatrix.sync.aligned.m16n8", "ldmatrix.sync.aligned.m16n16"])
def test_matrices_of_bytes(instruction, rng):
    accumulator = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
    plain = gl.BlockedLayout([1, 1], [1, 32], [1, 1], [1, 0])
    stores = instruction.startswith("st")
    layouts = {
        "STORED": accumulator if stores else plain,
        "LOADED": plain if stores else gl.DotOperandLayout(0, accumulator, 4),
    }
    x, out = rng.integers(-128, 128, (2, 32, 32), np.int8)
    kernel = run_triton(kernels.bytes_through_shared_memory, "sm_120", 1, x, out, **layouts, num_warps=1)
    np.testing.assert_array_equal(out, x)
    assert instruction in kernel.ptx
