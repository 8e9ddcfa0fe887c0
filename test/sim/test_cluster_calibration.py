"""Triton's kernels for clusters give right results and no report, and need what synchronises them."""

import re

import numpy as np
import pytest
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout

from sim import blackwell_kernels as kernels
from sim.device import Reported, TensorMap
from sim.peers import run_triton
from sim.triton_kernels import softmax
from tegula import sim


def without(kernel, pattern, which):
    """The kernel less one match of the pattern."""
    found = list(re.finditer(pattern, kernel.ptx))[which]
    return kernel.edited(kernel.ptx[: found.start()] + kernel.ptx[found.end() :])


@pytest.mark.parametrize(("arch", "programs"), [("sm_90", 4), ("sm_120", 2)])
def test_a_reduction_across_programs(arch, programs, rng):
    x = rng.standard_normal((3, 1000)).astype(np.float32)
    out = np.zeros_like(x)
    kernel = run_triton(softmax, arch, 3, x, out, 1000, BLOCK=1024, num_ctas=programs)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert "ld.shared::cluster" in kernel.ptx
    barrier = r"barrier.cluster.arrive.aligned;\s*barrier.cluster.wait.aligned;"
    for which, report in [(0, "may not have started"), (-1, "program ends while another|has ended")]:
        with pytest.raises(Reported, match=report):
            without(kernel, barrier, which)(3, x, out, 1000)


def matmul(rng, rows, b_split, pair, multicast):
    """Gives the kernel and its arguments. Each operand must be read from global memory once."""
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(2 * rows, 192), (192, 64)])
    c = np.zeros((2 * rows, 64), np.float32)
    maps = [
        TensorMap(
            x, box, layout=gl.NVMMASharedLayout.get_default_for(list(box), gl.float16, cga_layout=[split])
        )
        for x, box, split in [(a, (2 * rows, 64), [1, 0]), (b, (64, 64), b_split)]
    ]
    layout = TensorMemoryLayout((rows, 64), 1, cga_layout=((1, 0),), two_ctas=pair)
    with sim.recording() as launches:
        kernel = run_triton(
            kernels.matmul_by_cluster,
            "sm_100",
            1,
            *maps,
            c,
            192,
            LAYOUT=layout,
            MULTICAST=multicast,
            num_ctas=2,
        )
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    assert launches[0].cluster == (2, 1, 1)
    read = sum(
        line.get("global_sectors", 0)
        for line in launches[0].counters["lines"]
        if "tma" in line["instructions"]
    )
    assert read == (a.nbytes + b.nbytes) // 32
    for order in ("reverse", "random:1"):
        kernel(1, *maps, c, 192, order=order)
    return kernel, (*maps, c, 192)


@pytest.mark.parametrize("rows", [64, 128])
def test_a_product_by_a_pair(rows, rng):
    kernel, arguments = matmul(rng, rows, [0, 1], pair=True, multicast=False)
    assert "tcgen05.mma.cta_group::2" in kernel.ptx
    with pytest.raises(Reported, match=r"shared-memory race|not initialised"):
        without(kernel, r"@%p\d+ fence.mbarrier_init.release.cluster", 0)(1, *arguments)


def test_a_multicast_reads_global_memory_once(rng):
    kernel, _ = matmul(rng, 128, [0, 0], pair=False, multicast=True)
    assert re.search("cp.async.bulk.*multicast", kernel.ptx)
