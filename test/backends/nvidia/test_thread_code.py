"""What one thread's code saves in kernels without dots: registers, shuffles, barriers and sectors."""

import ml_dtypes
import numpy as np
import pytest

from kernel_tools import kernel_of
from tegula import sim

NORM = """
c = tl.arange(0, 8192)
v = tl.load(x + c).to(tl.float32)
tl.store(out + c, v * tl.rsqrt(tl.sum(v * v) / 8192) * (v + 1))
"""


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_narrow_row_stays_packed_across_its_reduction(simulated, rng, dtype):
    x, out = rng.standard_normal(8192).astype(dtype), np.zeros(8192, np.float32)
    compiled = kernel_of("x, out", NORM)[(1,)](x, out)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(out, wide / np.sqrt(np.mean(wide**2)) * (wide + 1), rtol=1e-5)
    assert compiled.metadata.backend["registers"] < 8192 // 128


def test_a_row_is_computed_again_rather_than_spilled(simulated, rng):
    body = """
c = tl.arange(0, 8192)
v = (tl.load(x + c).to(tl.float32) - a) * b
tl.store(out + c, v * tl.sum(v * v))
"""
    x, out = rng.integers(-4, 5, 8192).astype(ml_dtypes.bfloat16), np.zeros(8192, np.float32)
    compiled = kernel_of("x, out, a, b", body)[(1,)](x, out, 1.0, 2.0, num_warps=1)
    v = (x.astype(np.float32) - 1) * 2
    np.testing.assert_array_equal(out, v * (v * v).sum())
    assert compiled.metadata.backend["spill_bytes"] == 0


def test_an_accumulator_that_is_only_summed_keeps_one_register_for_each_column(simulated):
    body = """
r, c = tl.arange(0, 64)[:, None], tl.arange(0, 256)[None, :]
sums = tl.zeros([64, 256], tl.float32)
for start in range(0, n, 64):
    sums += tl.load(x + (start + r) * 256 + c)
tl.store(out + c, tl.sum(sums, 0, keep_dims=True))
"""
    compiled = kernel_of("x, out, n", body).specialize(np.float16, np.float32, 128)
    assert compiled.metadata.backend["registers"] < 64 * 256 // 128


def test_lanes_share_out_the_rows_of_a_reduction(simulated):
    body = """
r, c = tl.arange(0, 64), tl.arange(0, 128)
tl.store(out + r, tl.sum(tl.load(x + r[:, None] * 128 + c[None, :]), 1))
"""
    ptx = kernel_of("x, out", body).specialize(np.float32, np.float32).asm["ptx"]
    assert ptx.count("shfl.sync") == 8 + 4 + 2 + 1 + 1  # For a warp's 16 rows, where each alone takes 5.


@pytest.mark.parametrize("first", ["tl.program_id(0) * 32", "tl.load(x).to(tl.int32) * 32"])
def test_lanes_follow_a_remainder_even_where_no_access_can_be_wide(simulated, first):
    body = f"""
i, r = {first} + tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
tl.store(out + i, tl.sum(tl.load(x + 1 + i % 64 + 64 * r), 1, keep_dims=True))
"""
    x, out = np.arange(4096, dtype=np.float32), np.zeros(32, np.float32)
    with sim.recording() as launches:
        kernel_of("x, out", body)[(1,)](x, out)
    np.testing.assert_array_equal(out, x[1:2049].reshape(32, 64).sum(0)[:32])
    assert sim.Profile(launches).total.global_sectors < 32 * 32 // 4


def test_a_barrier_of_the_program_is_not_doubled(simulated):
    body = """
c = tl.arange(0, 512)
tl.store(x + c, c)
tl.debug_barrier()
tl.store(x + 512 + c, tl.load(x + 511 - c))
"""
    x = np.zeros(1024, np.int32)
    compiled = kernel_of("x", body)[(1,)](x)
    np.testing.assert_array_equal(x[512:], x[511::-1])
    assert compiled.asm["ptx"].count("bar.sync") == 1


def test_an_assertion_leaves_later_shuffles_no_slow_path(simulated):
    body = "v = tl.load(x + tl.arange(0, 128)); tl.device_assert(v > 0); tl.store(x, tl.sum(v))"
    assert "BRA.DIV" not in kernel_of("x", body).specialize(np.float32, assertions=True).asm["sass"]


def test_sines_share_the_memory_of_their_rare_path(simulated):
    body = "c = tl.arange(0, 1024); tl.store(x + c, tl.sin(tl.load(x + c)))"
    compiled = kernel_of("x", body).specialize(np.float32)
    assert compiled.metadata.backend["local_bytes"] < 64
    assert compiled.asm["sass"].count("LDG") <= 2 + 8


@pytest.mark.parametrize("first", [0, 1008, -1008])
def test_a_division_by_a_constant_is_unsigned_where_the_launch_allows(simulated, first):
    body = "c = tl.arange(0, 512); tl.store(out + c, (first + c) // 8 % 28)"
    out, dividends = np.zeros(512, np.int32), first + np.arange(512)
    compiled = kernel_of("out, first", body)[(1,)](out, first)
    np.testing.assert_array_equal(out, np.fmod(np.trunc(dividends / 8), 28))
    assert first < 0 or "srem" not in compiled.asm["llvm"]
