"""PTX that is wrong, or that needs what is missing, gives an error that says so."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sim import test_planted_cluster_faults as clusters
from sim import test_planted_tensor_memory_faults as tensor_memory
from sim import triton_kernels as kernels
from sim.device import Reported, TensorMap, loaded
from sim.peers import with_nvcc, with_triton
from sim.snippets import ptx_of


@pytest.mark.parametrize(
    ("arch", "body", "message"),
    [
        ("sm_90", "tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", "'tex.1d.*lacks this instruction"),
        ("sm_90", "add.sideways.s32 %r0, %r0, 1;", "lacks the modifier 'sideways'"),
        (
            "sm_80",
            "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r3], {%r0};",
            "'stmatrix.*needs sm_90.*is sm_80",
        ),
        ("sm_80", "wgmma.fence.sync.aligned;", "'wgmma.fence.*needs sm_90a"),
        ("sm_80", "add.rn.bf16 %h0, %h0, %h0;", "'add.rn.bf16'.*needs sm_90"),
        ("sm_80", "cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r0;", "needs sm_89"),
        ("sm_100", "wgmma.fence.sync.aligned;", "needs sm_90a, and the target is sm_100a"),
        ("sm_120", "tcgen05.wait::ld.sync.aligned;", "needs sm_100f, and the target is sm_120a"),
        ("sm_103", "tcgen05.mma.cta_group::1.kind::i8 [%r0], %d0, %d0, %r0, 1;", "needs sm_100a"),
        ("sm_100", "tcgen05.ld.red.sync.aligned.32x32b.x2.min.f32 {%r0, %r1}, %r2, [%r3];", "needs sm_103"),
        ("sm_100", "mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e3m2.e3m2.f32;", "needs sm_120f"),
        ("sm_90", "cvt.rn.satfinite.e2m3x2.f32 %h0, %r0, %r0;", "needs sm_100f or sm_120f"),
        ("sm_90", "add.f32x2 %d0, %d0, %d0;", "needs sm_100"),
        ("sm_90", "st.global.v4.b64 [%d0], {%d0, %d0, %d0, %d0};", "needs sm_100"),
        ("sm_100", "st.shared.v4.b64 [%r0], {%d0, %d0, %d0, %d0};", "only loads and stores of global"),
        (
            "sm_100",
            "".join(f"tcgen05.relinquish_alloc_permit.cta_group::{n}.sync.aligned;" for n in (1, 2)),
            "the same .cta_group",
        ),
        ("sm_90", "add.s32 %r0, %r0, %r32;", "'%r32' is not declared"),
        ("sm_90", "add.s64 %d0, %d0, %r0;", "'%r0' does not fit the type 's64'"),
        ("sm_90", "add.s32 %r0, %r0;", "too few operands"),
        ("sm_90", "mov.u32 %tid.x, 1;", "cannot be written"),
        ("sm_90", "{ inner: } bra inner;", "no label 'inner'"),
        ("sm_90", "call missing;", "'missing' is not defined"),
        ("sm_90", ".shared .b8 more[50000];", "limited to 48 KiB"),
    ],
)
def test_errors_name_their_cause(arch, body, message):
    with (
        pytest.raises(Reported, match=rf"INVALID_PTX: PTX line \d+: .*{message}"),
        loaded(ptx_of(body, arch), arch),
    ):
        pass


@pytest.mark.parametrize(
    ("named", "runs", "refused"),
    [
        ("sm_90a", "sm_90", ["sm_80", "sm_100"]),
        ("sm_100a", "sm_100", ["sm_103"]),
        ("sm_100f", "sm_103", ["sm_90", "sm_120"]),
        ("sm_100", "sm_120", ["sm_90"]),
    ],
)
def test_ptx_runs_only_on_the_devices_of_its_target(named, runs, refused):
    ptx = ptx_of("").replace("sm_90a", named)
    with loaded(ptx, runs):
        pass
    for arch in refused:
        with pytest.raises(Reported, match=f"{named} cannot run on {arch}"), loaded(ptx, arch):
            pass


def hopper_corpus():
    x = np.zeros((64, 64), np.float16)
    maps = TensorMap(x, (64, 16)), TensorMap(x, (16, 16)), TensorMap(x, (64, 16))
    sizes = {"BM": 16, "BN": 16, "BK": 16, "TA": True, "TB": False, "num_warps": 1}
    return [
        with_triton(kernels.matmul, "sm_80", x, x, x, 64, 64, 64, **sizes).ptx,
        with_triton(kernels.matmul_tma, "sm_90", *maps, 64, TB=False).ptx,
        with_triton(kernels.shift_with_own_maps, "sm_90", x, x, 1, 64, 64, ROWS=8, COLUMNS=16).ptx,
        with_nvcc("kernels.cu", "sm_90"),
    ]


def blackwell_corpus():
    snippets = (
        tensor_memory.RELAXED + tensor_memory.COPY,
        tensor_memory.PRODUCT,
        clusters.PAIR,
        clusters.MULTICAST,
    )
    return [*(ptx_of(body, "sm_100") for body in snippets), with_nvcc("clusters.cu", "sm_100")]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "make_corpus"), [("sm_90", hopper_corpus), ("sm_100", blackwell_corpus)])
def test_mutations_never_crash_or_hang(arch, make_corpus, tmp_path):
    corpus = make_corpus()
    files = [tmp_path / f"{number}.ptx" for number in range(len(corpus))]
    for file, text in zip(files, corpus, strict=True):
        file.write_text(text)
    command = [sys.executable, "-m", "sim.mutations", arch, "0", "3000", *files]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-600:]
    outcomes = ast.literal_eval(done.stdout)
    assert outcomes["CUDA_ERROR_INVALID_PTX"] > 1500
    assert outcomes["CUDA_SUCCESS"] > 100
    assert set(outcomes) <= {"CUDA_SUCCESS", "CUDA_ERROR_INVALID_PTX", "CUDA_ERROR_INVALID_IMAGE"}
