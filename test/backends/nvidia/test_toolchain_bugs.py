"""Code is right with each ptxas and driver that we accept, and the rest are refused."""

import re
import shutil

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools import sass
from tegula import cuda
from tegula.backends.nvidia import toolchain
from tegula.backends.nvidia.architectures import ARCHITECTURES, OLDEST_CUDA
from tegula.compiler import ASTSource
from tegula.errors import CudaSupportError, ToolchainError


def release():
    return tuple(map(int, toolchain.version("ptxas").split(".")[:2]))


@pytest.fixture
def ptxas(monkeypatch):
    """The oldest at hand that we accept: a toolkit's is often older than the wheel's."""
    usual = release()
    monkeypatch.setattr(tegula.settings, "ptxas_path", shutil.which("ptxas"))
    if not OLDEST_CUDA <= release() < usual:
        monkeypatch.setattr(tegula.settings, "ptxas_path", None)


def build(kernel, element, arch="sm_90", **constants):
    types = {name: "i32" if name == "n" else f"*{element}" for name in kernel.arg_names if name.islower()}
    aligned = {name: [["tt.divisibility", 16]] for name in types}
    return tegula.compile(ASTSource(kernel, types, constants, aligned), f"cuda:{arch}")


@tegula.jit
def assorted(x, y, n):
    ours = tl.make_tensor_descriptor(x + tl.program_id(0) * 64, [n, n], [n, 1], [64, 32])
    launchers = tl.make_tensor_descriptor(y, [n, n], [n, 1], [32, 32])
    total = tl.zeros((64, 32), tl.float32)
    for k in range(0, n, 32):
        total = tl.dot(ours.load([0, k]), launchers.load([k, 0]), total)
    ours.store([0, 0], tl.log(total).to(tl.float8e4nv).to(tl.bfloat16))
    tl.atomic_add(x + tl.arange(0, 32), tl.max(total, 0).to(tl.bfloat16), sem="relaxed")
    tl.device_print("old", tl.atomic_max(y.to(tl.pointer_type(tl.int8)), 1))


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_architecture_assembles_or_names_the_ptxas_that_it_needs(sm, ptxas):
    if sm == 107 and release() < (13, 4):
        with pytest.raises(ToolchainError, match=r"sm_107 needs ptxas 13.4 .* does not know that chip"):
            build(assorted, "bf16", f"sm_{sm}")
        return
    compiled = build(assorted, "bf16", f"sm_{sm}")
    ptx = compiled.asm["ptx"]
    assert b"-arch sm_%d" % sm in compiled.asm["cubin"] and "mma" in ptx
    assert ("cp.async.bulk.tensor" in ptx) == (sm >= 90)
    assert ".version 9.0" in ptx, "a driver before CUDA 13.0 must refuse it"
    assert not re.search(r"createpolicy|cache_hint|\.f32x2|\.s16x2|\bdebug\b", ptx), "ptxas has bugs in these"


def test_one_lane_arrives_at_an_mbarrier_on_sm_107():
    """Where a warp may have diverged, ptxas 13.4 counts an arrival for each lane (Triton 11858)."""
    if release() < (13, 4):
        pytest.skip("this ptxas does not know sm_107")
    listing = build(assorted, "bf16", "sm_107").asm["sass"]
    assert re.search(r"\.target\s+sm_107", listing) and "ARRIVE" in listing and ".ACT0" not in listing


def test_an_old_ptxas_is_refused(tmp_path, monkeypatch):
    (old := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 12.9, V12.9.86")
    old.chmod(0o700)
    monkeypatch.setattr(tegula.settings, "ptxas_path", old)
    with pytest.raises(ToolchainError, match=r"needs ptxas 13.0 or later, but .*ptxas is 12.9.86"):
        build(assorted, "bf16")


def test_an_old_driver_is_refused(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    monkeypatch.setattr(cuda.driver, "driver_version", lambda: (12, 9))
    x = np.zeros(3 * 128, np.int32)
    with pytest.raises(CudaSupportError, match=r"CUDA 13.0 or later, but this one is for CUDA 12.9"):
        tegula.jit(integers.fn)[(1,)](x, x, "maximum", False)


@tegula.jit
def integers(x, out, CASE: tl.constexpr, MISCOMPILED: tl.constexpr):
    """With `MISCOMPILED`, what ptxas 13.0 makes of the plain instructions."""
    i = tl.arange(0, 128)
    a, b, c = tl.load(x + i), tl.load(x + 128 + i), tl.load(x + 256 + i)
    if CASE == "maximum":
        result = tl.maximum(tl.maximum(b, a if MISCOMPILED else -a), c)
    elif CASE == "minimum":
        result = tl.minimum(tl.minimum(b, a if MISCOMPILED else -a), c)
    elif CASE == "negation":
        result = (-a.to(tl.int32) if MISCOMPILED else (-a).to(tl.int32)) >> 8
    elif CASE == "sign of abs":
        result = c if MISCOMPILED else tl.where(tl.abs(a) < 0, b, c)
    else:
        result = (a << 8) | (a >> 56) if MISCOMPILED else (a << 8) - (a >> 56)
    tl.store(out + i, result)


INTEGER_CASES = [
    ("maximum", "i32", lambda a, b, c: np.maximum(np.maximum(b, -a), c)),
    ("minimum", "i16", lambda a, b, c: np.minimum(np.minimum(b, -a), c)),
    ("negation", "i16", lambda a, b, c: -a >> 8),
    ("sign of abs", "i32", lambda a, b, c: np.where(np.abs(a) < 0, b, c)),
    ("shifts", "u64", lambda a, b, c: (a << 8) - (a >> 56)),
]


@pytest.mark.parametrize(("case", "element", "reference"), INTEGER_CASES)
def test_integer_idioms_are_not_miscompiled(case, element, reference, ptxas):
    def arithmetic(miscompiled):
        listing = build(integers, element, CASE=case, MISCOMPILED=miscompiled).asm["sass"]
        opcodes = [each.opcode for each in sass.parse(listing)[0]]
        # Between the first load and the store, in whatever order they are scheduled.
        return sorted(" ".join(opcodes).partition("LDG")[2].partition("STG")[0].split())

    assert arithmetic(False) != arithmetic(True)
    ptx = build(integers, element, CASE=case, MISCOMPILED=False).asm["ptx"]
    assert not re.search(r"\b(neg|abs|sub)\.s\d", ptx)


@pytest.mark.parametrize(("case", "element", "reference"), INTEGER_CASES)
def test_integer_idioms_keep_their_values(case, element, reference, target, rng):
    limits = np.iinfo(f"{element[0]}{int(element[1:]) // 8}")
    x = rng.integers(limits.min, limits.max, (3, 128), limits.dtype)
    x[0, :3], out = (limits.min, limits.max, 0), np.zeros(128, limits.dtype)
    integers[(1,)](x, out, case, False)
    np.testing.assert_array_equal(out, reference(*x))


@tegula.jit
def chained(x, out, n, LEFT: tl.constexpr):
    columns = tl.arange(0, 64)[None, :]
    tile = tl.arange(0, 64)[:, None] * 64 + columns
    q = tl.load(x + tile)
    before = tl.dot(q, q).to(tl.float16)
    total, peak = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for i in range(1, n, 3):
        mixed = tl.where(columns < 16, before, tl.load(x + i * 4096 + tile))
        scores = tl.dot(q, tl.load(x + (i + 1) * 4096 + tile))
        peak = tl.maximum(peak, scores)
        left = scores.to(tl.float16) if LEFT == "scores" else mixed
        total = tl.dot(left, tl.load(x + (i + 2) * 4096 + tile), total)
    tl.store(out + tile, total + peak)


@pytest.mark.parametrize("left", ["scores", "loaded"])
def test_no_register_is_written_while_a_wgmma_may_read_it(left, ptxas):
    compiled = build(chained, "fp16", LEFT=left)
    assert re.search(r"HGMMA\S+ R\d+, R\d+, gdesc", compiled.asm["sass"])
    assert sass.early_writes(compiled.asm["sass"]) == []
    # Only the second operand costs a wait, and without that wait its loads do overwrite the registers.
    hasty, waits = re.subn(r"(commit_group\S+ })\s+wgmma.wait_group\S+ 0;", r"\1", compiled.asm["ptx"])
    hasty_sass = toolchain.disassemble(toolchain.assemble(hasty, "sm_90a").cubin, "-c")
    assert bool(waits) == bool(sass.early_writes(hasty_sass)) == (left == "loaded")


def test_a_left_operand_that_is_loaded_before_the_first_product(target, rng):
    x, out = rng.integers(-1, 2, (10, 64, 64)).astype(np.float16), np.zeros((64, 64), np.float32)
    chained[(1,)](x, out, 10, "loaded")
    q, loaded, k, v = x[0].astype(np.float32), x[1::3], x[2::3], x[3::3]
    total = (np.where(np.arange(64) < 16, q @ q, loaded) @ v).sum(0)
    np.testing.assert_array_equal(out, total + np.maximum((q @ k).max(0), 0))


def test_a_built_tensor_map_takes_strides_in_bytes(ptxas):
    """Up to 12.6, ptxas stored the operand as it was in a field that counts 16 bytes (Triton 5408)."""
    ptx = """.version 9.0\n.target sm_90a\n.address_size 64
    .visible .entry k(.param .u64 stride) {
        .shared .align 128 .b8 map[128]; .reg .b64 bytes; ld.param.u64 bytes, [stride];
        tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [map], 0, bytes;
    }"""
    listing = toolchain.disassemble(toolchain.assemble(ptx, "sm_90a").cubin, "-c")
    assert re.search(r"SHF\.R\.U64 \w+, \S+, 0x4,", listing)


def test_llvm_may_not_copy_an_instruction_at_which_threads_meet(monkeypatch):
    from examples import matmul

    monkeypatch.setattr(tegula.settings, "target", "sim:sm_80")
    a, b, out = np.ones((3, 32, 32), np.float16)
    text = matmul.matmul(a, b, out, (32, 32, 32)).asm["llvm"]
    groups = set(re.findall(r'asm sideeffect "(?:mma|ldmatrix)\.sync.*\) (#\d+)', text))
    assert groups and all(re.search(f"attributes {group} = .*convergent", text) for group in groups)
