"""What the NVIDIA back end makes of kernels, and what it says when it cannot."""

import re
import subprocess
import sys

import numpy as np
import pytest

import tegula
import tegula.language as tl
from examples.add import add_kernel
from examples.layer_norm import layer_norm_kernel
from examples.matmul import matmul_kernel
from examples.softmax import softmax_kernel
from tegula import sim
from tegula.cli import main
from tegula.compiler import ASTSource
from tegula.errors import CompilationError, OutOfResources, SettingError


def build(kernel, arch, constants, element="fp16", **options):
    """With aligned arguments and unit strides along rows."""
    units = ["x", "y", "out", "xc", "oc", "w", "b", "ak", "bn", "cn"]
    constants = constants | {f"stride_{unit}": 1 for unit in units if f"stride_{unit}" in kernel.arg_names}
    passed = [name for name in kernel.arg_names if name not in constants]
    types = {
        name: f"*{element}" if name.endswith("_ptr") else "fp32" if name == "eps" else "i32"
        for name in passed
    }
    aligned = {name: [["tt.divisibility", 16]] for name in passed if name != "eps"}
    return tegula.compile(ASTSource(kernel, types, constants, aligned), f"cuda:{arch}", options)


def blocks(m, n, k):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", [add_kernel, softmax_kernel, layer_norm_kernel], ids=lambda k: k.__name__)
def test_row_kernels_move_128_bits_and_do_not_spill(kernel, arch):
    compiled = build(kernel, arch, {"BLOCK": 2048})
    accesses = [line for line in compiled.asm["sass"].splitlines() if " LDG." in line or " STG." in line]
    assert accesses
    assert all(".128" in line for line in accesses)
    assert compiled.metadata.backend["spill_bytes"] == 0
    assert compiled.metadata.backend["remarks"] == []


@pytest.mark.parametrize(
    ("arch", "element", "instruction"),
    [
        *((arch, "fp16", "HMMA") for arch in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")),
        ("sm_89", "fp8e4nv", "QMMA"),
        ("sm_90", "fp16", "HGMMA"),
    ],
)
def test_every_architecture_assembles_with_tensor_cores(arch, element, instruction):
    compiled = build(matmul_kernel, arch, blocks(64, 64, 32), element)
    assert instruction in compiled.asm["sass"]
    assert "LDGSTS" in compiled.asm["sass"]
    assert compiled.metadata.backend["remarks"] == []


def test_ptxas_leaves_a_wgmma_in_flight():
    sass = build(matmul_kernel, "sm_90", blocks(64, 64, 32)).asm["sass"]
    assert re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", sass) == ["0x1", "0x0"]


@tegula.jit
def log_kernel(x):
    tl.store(x, tl.log(tl.load(x)))


def test_extern_libs_come_before_libdevice(simulated, tmp_path):
    library, x = tmp_path / "own.ll", np.full(1, 21, np.float32)
    with pytest.raises(SettingError, match="cannot be read"):
        log_kernel[(1,)](x, extern_libs={"own": library})
    library.write_text("not LLVM")
    with pytest.raises(CompilationError, match="cannot be linked"):
        log_kernel[(1,)](x, extern_libs={"own": library})
    library.write_text("define float @__nv_logf(float %x) { %y = fadd float %x, %x ret float %y }")
    log_kernel[(1,)](x, extern_libs={"own": library})
    assert x[0] == 42


@pytest.mark.parametrize(
    ("kernel", "constants", "options", "message"),
    [
        (
            matmul_kernel,
            blocks(128, 128, 128),
            {"num_stages": 3},
            "shared memory: needs 131072.*101376.*num_stages",
        ),
        (add_kernel, {"BLOCK": 64}, {"num_warps": 64}, "threads: needs 2048.*1024.*num_warps"),
        (add_kernel, {"BLOCK": 1 << 20}, {}, "registers.*needs 8192.*2048.*num_warps"),
    ],
)
def test_limits_name_the_need_and_the_cure(kernel, constants, options, message):
    with pytest.raises(OutOfResources, match=message):
        build(kernel, "sm_86", constants, **options)


def test_too_few_registers_for_wgmma():
    with pytest.raises(OutOfResources, match=r"registers.*maxnreg"):
        build(matmul_kernel, "sm_90", blocks(64, 64, 16), maxnreg=24)


def test_spills_are_remarked():
    usage = build(softmax_kernel, "sm_80", {"BLOCK": 8192}, "fp32", maxnreg=24).metadata.backend
    assert usage["spill_bytes"] > 0
    assert [remark["kind"] for remark in usage["remarks"]] == ["spill"]


def test_unknown_architecture():
    with pytest.raises(SettingError, match=r"sm_75.*sm_80"):
        build(add_kernel, "sm_75", {"BLOCK": 128})


def test_importing_the_back_end_loads_neither_mlir_nor_cuda():
    script = "import sys, tegula.backends as b; b.backend_for('cuda:sm_90'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"mlir", "cuda.bindings"} & set(loaded.split())


@tegula.jit
def turn_kernel(x, out, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.arange(0, ROWS), tl.arange(0, COLS)
    tile = tl.load(x + rows[:, None] * COLS + cols[None, :])
    tl.store(out + cols[:, None] * ROWS + rows[None, :], tile.T)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(64, 64), (128, 96)])
def test_transposes_are_coalesced(simulated, rng, dtype, shape):
    x, out = rng.integers(0, 100, shape).astype(dtype), np.zeros(shape[::-1], dtype)
    with sim.recording() as launches:
        turn_kernel[(1,)](x, out, *shape)
    np.testing.assert_array_equal(out, x.T)
    counts = sim.Profile(launches).total
    assert counts.global_sectors == 2 * x.nbytes // 32
    assert counts.bank_conflicts == 0


@tegula.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@tegula.jit
def scan_kernel(x, out, ROWS: tl.constexpr, COLS: tl.constexpr, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    values = tl.load(x + at)
    tl.store(out + at, tl.cumsum(values, AXIS, REVERSE))
    tl.store(out + ROWS * COLS + at, tl.associative_scan((values | 1, values), AXIS, compose, REVERSE)[1])
    tl.store(out + 2 * ROWS * COLS + at, values - tl.sum(values, AXIS, keep_dims=True))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "warps"), [((1, 2048), 1, 8), ((1, 1100), 1, 4), ((3, 333), 1, 32), ((70, 12), 0, 8)]
)
def test_scans_and_reductions_across_warps(simulated, monkeypatch, rng, shape, axis, warps, reverse):
    x, results = rng.integers(-99, 99, shape, np.int32), []
    for target in ("interpret", tegula.settings.target):
        monkeypatch.setattr(tegula.settings, "target", target)
        results.append(np.zeros((3, *shape), np.int32))
        scan_kernel[(1,)](x, results[-1], *shape, axis, reverse, num_warps=warps)
    np.testing.assert_array_equal(*results)


@tegula.jit
def assembly_kernel(x, low, high):
    steps = tl.arange(0, 1024)
    a, b = tl.inline_asm_elementwise(
        "and.b32 $0, $2, 0x0f0f0f0f; shr.u32 $1, $2, 4; and.b32 $1, $1, 0x0f0f0f0f;",
        "=r,=r,r", [tl.load(x + steps)], (tl.uint8, tl.uint8), is_pure=True, pack=4,
    )  # fmt: skip
    tl.store(low + steps, a)
    tl.store(high + steps, b)


def test_inline_assembly_packs_narrow_elements(simulated, rng):
    x, low, high = (rng.integers(0, 256, 1024).astype(np.uint8) for _ in range(3))
    assembly_kernel[(1,)](x, low, high)
    np.testing.assert_array_equal([low, high], [x & 15, x >> 4])


@tegula.jit
def accumulate_kernel(totals, x, olds, n):
    steps = tl.arange(0, 1024)
    tl.atomic_add(totals + steps, tl.load(x + steps), steps < n, sem="relaxed")
    tl.store(olds + steps, tl.atomic_add(totals + steps, tl.load(x + steps), steps < n))


@pytest.mark.parametrize(
    ("arch", "dtype", "form"),
    [
        ("sm_80", np.float16, "noftz.f16x2"),
        ("sm_90", np.float16, "v4.f16x2"),
        ("sm_90", np.float32, "v4.f32"),
    ],
)
def test_atomic_sums_use_vectors(monkeypatch, rng, arch, dtype, form):
    monkeypatch.setattr(tegula.settings, "target", f"sim:{arch}")
    totals, x, olds = np.zeros(1024, dtype), rng.integers(1, 9, 1024).astype(dtype), np.ones(1024, dtype)
    assert form in accumulate_kernel[(1,)](totals, x, olds, 992).asm["ptx"]
    x[992:] = 0
    np.testing.assert_array_equal([totals, olds], [2 * x, x])


SCRIPT = """
import numpy as np, tegula, tegula.language as tl

@tegula.jit
def copy(x, y, n):
    steps = tl.arange(0, 1024)
    values = tl.load(x + steps, steps < n)
    tl.store(y + steps, values)

copy[(1,)](np.ones(1024, np.float32), np.ones(1024, np.float32), 1001)
"""


def test_explain_gives_the_line_and_the_reason(tmp_path, capsys):
    (script := tmp_path / 'copy "é".py').write_text(SCRIPT)
    assert main(["explain", "--arch", "sm_80", str(script)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("copy on cuda:sm_80, 4 warps")
    assert lines[1].startswith(f"  {script}:7: narrow load: it moves 4 bytes at a time: its mask")
    assert lines[2:] == ["      values = tl.load(x + steps, steps < n)"]


def test_explain_names_a_missing_script(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "missing.py")]) == 1
    assert "no script" in capsys.readouterr().err
