"""Scaled dots on Blackwell's tensor cores, and what their expansion costs on the others."""

import re

import ml_dtypes
import numpy as np
import pytest

import tegula
from examples import scaled_matmul
from examples.scaled_matmul import Quantised
from examples.serving import PROBLEMS
from kernel_tools import cells, kernel_of
from tegula.compiler import ASTSource

E4M3 = ml_dtypes.float8_e4m3fn
KINDS = {
    ("mxfp8", "mxfp8"): "mxf8f6f4",
    ("mxfp8", "mxfp4"): "mxf8f6f4",
    ("mxfp4", "mxfp8"): "mxf8f6f4",
    ("mxfp4", "mxfp4"): "mxf4",
    ("nvfp4", "nvfp4"): "mxf4nvf4",
}


@pytest.fixture(params=["sm_100", "sm_120"])
def arch(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{request.param}")
    return request.param


def matrix(rng, name, rows, depth):
    """Every sum of their products is exact."""
    if name == "mxfp8":
        values = rng.integers(-4, 5, (rows, depth)).astype(E4M3)
    else:
        values = rng.integers(0, 256, (rows, depth // 2), np.uint8)
    if name == "nvfp4":
        return Quantised(values, rng.integers(1, 5, (rows, depth // 16)).astype(E4M3))
    return Quantised(values, rng.integers(126, 129, (rows, depth // 32), np.uint8))


def kinds(kernel):
    return set(re.findall(r"kind::(\w+)\.block_scale", kernel.asm["ptx"]))


def remarks(kernel):
    return {each["kind"]: each["reason"] for each in kernel.metadata.backend["remarks"]}


@pytest.mark.parametrize(
    ("left", "right", "block", "swizzle", "specialize"),
    [
        ("mxfp8", "mxfp8", (128, 128, 128), True, True),
        ("mxfp8", "mxfp8", (128, 64, 128), False, False),
        ("mxfp4", "mxfp4", (128, 64, 256), False, True),
        ("nvfp4", "nvfp4", (128, 256, 128), True, False),
        ("nvfp4", "nvfp4", (256, 128, 128), True, True),
        ("mxfp8", "mxfp4", (128, 128, 128), True, True),
        ("mxfp4", "mxfp8", (16, 128, 128), False, False),
    ],
)
def test_copies_bring_operands_and_scales_to_the_tensor_cores(
    arch, rng, left, right, block, swizzle, specialize
):
    if arch == "sm_120":  # It has less shared memory.
        block = min(block[0], 128), min(block[1], 128), block[2]
    m, n = block[0] + 8, block[1] - 16
    a, b, out = (
        matrix(rng, left, m, 3 * block[2]),
        matrix(rng, right, n, 3 * block[2]),
        np.zeros((m, n), np.float32),
    )
    out = out.astype(ml_dtypes.bfloat16) if arch == "sm_120" else out
    kernel = scaled_matmul.matmul(a, b, out, 1, block, swizzle, specialize, num_warps=8, num_stages=2)
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b).astype(out.dtype))
    assert kinds(kernel) == {KINDS[left, right]}
    assert kernel.asm["tilegpu"].count("tilegpu.write") == 1  # The result.
    assert kernel.asm["tilegpu"].count("tilegpu.tmem_load") == (arch == "sm_100")
    assert ("tilegpu.partition" in kernel.asm["tilegpu"]) == specialize
    assert remarks(kernel).keys() <= {"no TMA", "narrow load"}
    assert not swizzle or left != right or not remarks(kernel)


@pytest.mark.parametrize(("name", "swizzle", "specialize"), [("nvfp4", True, True), ("mxfp8", False, False)])
def test_two_blocks_share_a_scaled_dot(arch, rng, name, swizzle, specialize):
    a, b, out = (
        matrix(rng, name, 272, 384),
        matrix(rng, name, 128, 384),
        np.zeros((272, 128), ml_dtypes.bfloat16),
    )
    options = {"num_ctas": 2, "num_warps": 8, "num_stages": 2}
    kernel = scaled_matmul.matmul(a, b, out, 1, (256, 128, 128), swizzle, specialize, **options)
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b).astype(out.dtype))
    assert kinds(kernel) == {KINDS[name, name]} and kernel.metadata.gpu.cluster == (2, 1, 1)
    assert ("mma.cta_group::2" in kernel.asm["ptx"]) == (arch == "sm_100")


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
def test_a_clusters_barrier_between_two_copies_stays_one(arch, rng):
    """One warp branches to start each copy, and LLVM would join the two branches round the barrier."""
    a, b, out = (
        matrix(rng, "nvfp4", 256, 512),
        matrix(rng, "nvfp4", 128, 512),
        np.zeros((256, 128), np.float32),
    )
    scaled_matmul.matmul(a, b, out, 1, (256, 128, 128), specialize=False, num_ctas=2, num_warps=8)
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b))


def one_dot(a, b, text, **names):
    """`b` has K last. The text may use any of the arrays."""
    arrays = {"a": a.values, "sa": a.scales, "b": b.values, "sb": b.scales} | names
    shape = len(a.values), len(b.values)
    body = [f"{name} = tl.load(cells({name}_ptr, {x.shape}))" for name, x in arrays.items()]
    body.append(f"tl.store(cells(out, {shape}), {text})")
    kernel = kernel_of(", ".join([*(f"{name}_ptr" for name in arrays), "out"]), "\n".join(body), cells=cells)
    return kernel[(1,)](*arrays.values(), out := np.zeros(shape, np.float32)), out


@pytest.mark.parametrize(
    ("left", "right", "shape"),
    [
        ("mxfp8", "mxfp8", (100, 24, 96)),
        ("mxfp4", "mxfp4", (128, 8, 96)),
        ("nvfp4", "nvfp4", (5, 72, 64)),
        ("mxfp8", "mxfp4", (128, 40, 32)),
    ],
)
def test_small_and_odd_shapes(arch, rng, left, right, shape):
    a, b = matrix(rng, left, shape[0], shape[2]), matrix(rng, right, shape[1], shape[2])
    kernel, out = one_dot(a, b, f"tl.dot_scaled(a, sa, {a.format!r}, b.T, sb, {b.format!r})")
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b))
    assert kinds(kernel) == {KINDS[left, right]}


def test_other_packings_and_coarser_scales_are_brought_into_form(arch, rng):
    a, b = matrix(rng, "mxfp4", 128, 128), matrix(rng, "mxfp8", 32, 128)
    a, b = a._replace(scales=a.scales[:, :2].copy()), b._replace(scales=np.full_like(b.scales, 127))
    codes = np.stack([a.values & 15, a.values >> 4], -1).reshape(128, 128)
    text = "tl.dot_scaled(by_rows, sa, 'e2m1', e5m2, None, 'e5m2', lhs_k_pack=False)"
    e5m2 = np.ascontiguousarray(b.values.T).astype(ml_dtypes.float8_e5m2)
    kernel, out = one_dot(a, b, text, by_rows=codes[::2] | codes[1::2] << 4, e5m2=e5m2)
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b))
    assert kinds(kernel) == {"mxf8f6f4"}


def test_the_hardware_takes_extreme_scales_and_nan(arch, rng):
    a, b = matrix(rng, "mxfp8", 128, 64), matrix(rng, "mxfp8", 16, 64)
    a.scales[:], b.scales[:] = (254, 0), (0, 254)
    a.scales[3, 1] = 255
    kernel, out = one_dot(a, b, "tl.dot_scaled(a, sa, 'e4m3', b.T, sb, 'e4m3')")
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b))
    assert kinds(kernel) and "f64" not in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("tl.dot_scaled(a.to(tl.bfloat16), sa, 'bf16', b.T, sb, 'e4m3')", "both operands in fp8 or e2m1"),
        ("tl.dot_scaled(a, tl.interleave(sa, sa), 'e4m3', b.T, sb, 'e4m3')", "a multiple of 32 values"),
    ],
)
def test_a_remark_says_why_a_dot_was_expanded(arch, rng, text, reason):
    a, b = matrix(rng, "mxfp8", 128, 32), matrix(rng, "mxfp8", 16, 32)
    kernel, out = one_dot(a, b, text)
    np.testing.assert_array_equal(out, scaled_matmul.reference(a, b))
    assert reason in remarks(kernel)["no block scaling"] and not kinds(kernel)
    assert ("tcgen05.mma" in kernel.asm["ptx"]) == (arch == "sm_100")


@pytest.mark.parametrize("arch", ["sm_120"], indirect=True)
def test_a_plain_fp8_dot_has_scales_of_one(arch, rng):
    a, b = matrix(rng, "mxfp8", 32, 64), matrix(rng, "mxfp8", 16, 64)
    kernel, out = one_dot(a, b, "tl.dot(a, b.T)")
    np.testing.assert_array_equal(out, a.values.astype(float) @ b.values.astype(float).T)
    assert kinds(kernel) == {"mxf8f6f4"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"], indirect=True)
def test_e2m1_weights_go_from_their_ring_into_the_dot_with_no_further_barrier(arch, rng):
    problem = PROBLEMS["mxfp4_16"](rng, False)
    kernel = problem.kernel.warmup(*problem.arguments, grid=(1,), **problem.options)
    loop = kernel.asm["tilegpu"].partition("scf.for")[2].partition("tilegpu.wait_copies 0")[0]
    assert loop.count("tilegpu.sync") == 2 and "tilegpu.write" not in loop
    assert kernel.metadata.shared == 2 * (16 * 128 * 2 + 128 * 64 + 128 * 4)
    assert remarks(kernel) == {}


def test_unaligned_scales_are_loaded_an_iteration_ahead(arch, rng):
    problem = PROBLEMS["mxfp8"](rng, False)
    kernel = problem.kernel.warmup(*problem.arguments, grid=(1,), **problem.options)
    assert [part.count("tile.load") for part in kernel.asm["tilegpu"].split("scf.for")] == [2, 2]
    assert "unpipelined load" not in remarks(kernel)
    assert problem.error(problem.launch()) <= problem.tolerance


@pytest.mark.parametrize("chip", ["sm_103", "sm_110", "sm_121"])
def test_the_other_chips_assemble_each_kind(chip):
    body = """
        x, s = tl.load(cells(a, (128, 64))), tl.load(cells(a, (128, 4)))
        fine = tl.load(cells(a, (128, 8))).to(tl.float8e4nv, bitcast=True)
        total = tl.dot_scaled(x, s, "e2m1", x.T, s, "e2m1")
        total = tl.dot_scaled(x, fine, "e2m1", x.T, fine, "e2m1", total)
        tl.store(cells(out, (128, 128)), tl.dot_scaled(x, None, "e4m3", x.T, None, "e5m2", total))
    """
    source = ASTSource(kernel_of("a, out", body, cells=cells), {"a": "*u8", "out": "*fp32"})
    kernel = tegula.compile(source, f"cuda:{chip}", {"num_warps": 8})
    assert kinds(kernel) == set(KINDS.values()) and kernel.asm["cubin"]
