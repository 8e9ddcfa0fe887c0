"""PTX from nvcc gives right results and no report, with every check on."""

import math
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from sim.device import Reported, launch, loaded
from sim.peers import with_nvcc

pytestmark = pytest.mark.slow


@pytest.fixture(params=["sm_80", "sm_90"])
def arch(request):
    return request.param


@pytest.fixture
def module(arch):
    with loaded(with_nvcc("kernels.cu", arch), arch, races=True) as module:
        yield module


def test_tree_sum(module, rng):
    x, total = rng.integers(-99, 99, 1000, np.int32), np.zeros(1, np.int32)
    launch(module, "tree_sum", 4, (16, 16), x, total, 1000)
    assert total[0] == x.sum()


def test_warp_collectives(module, rng):
    x, out = rng.integers(0, 8, 32, np.int32), np.zeros((7, 32), np.uint32)
    launch(module, "warp_collectives", 1, 32, x, out)
    lanes, odd = np.arange(32), x % 2 == 1
    expected = [
        x.cumsum(),
        (1 << lanes)[odd].sum(),
        (x[:, None] == x) @ (1 << lanes),
        np.where(odd, x[odd].sum(), x[~odd].max()),
        x[np.where(lanes % 8 < 5, lanes + 3, lanes)],
        x[lanes // 16 * 16 + 5],
        (x > 3).sum() + 100 * (7 in x) + 1000,
    ]
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


def test_divergent_calls_with_local_memory(module):
    out = np.zeros((100, 3), np.int64)
    launch(module, "collatz", 3, 48, out, 100)
    for me, found in enumerate(out):
        terms = [me + 1 if me % 3 else 2 * me + 1]
        while terms[-1] != 1:
            terms.append(3 * terms[-1] + 1 if terms[-1] % 2 else terms[-1] // 2)
        assert list(found) == [len(terms) - 1, max(terms), [0, *terms[1:][me % 8 :: 8]][-1]]


def test_shared_atomics_and_module_variables(module, rng):
    x = rng.integers(0, 256, 4000, np.uint8)
    for count in (1, 2):
        bins = np.zeros(257, np.int32)
        launch(module, "weighted_histogram", 3, 96, x, bins, 4000, shared=1024)
        np.testing.assert_array_equal(bins, [*np.bincount(x, np.tile([3, -1, 4, 2], 1000), 256), count])


def test_a_lock_within_a_warp(module):
    total = np.zeros(1, np.int32)
    launch(module, "every_thread_takes_a_lock", 3, 64, np.zeros(1, np.int32), total)
    assert total[0] == 3 * sum(range(64))


def test_a_byte_atomic_swaps_its_neighbours_along(module, arch):
    ptx = with_nvcc("kernels.cu", arch).partition(".entry count_in_bytes")[2].partition("ret;")[0]
    assert re.findall(r"atom\.(\w+)\S*\.(\w+) ", ptx) == [("cas", "b32")]
    counts = np.arange(4, dtype=np.uint8)
    launch(module, "count_in_bytes", 3, 32, counts)
    assert counts.tolist() == [32, 33, 34, 3]


def test_libdevice(module, rng):
    x = rng.uniform(-9, 9, 512)
    wide, narrow = np.zeros((512, 7)), np.zeros((512, 7), np.float32)
    launch(module, "library_functions", 4, 128, x, wide, narrow)
    for found in (wide, narrow):
        a = x.astype(found.dtype)
        angle, a = (a * 1e9).astype(float), a.astype(float)
        erf = [math.erf(each) for each in a]
        expected = np.sin(angle), np.exp(a), np.log(abs(a)), abs(a) ** a, erf, np.cbrt(a), np.arctan(a)
        np.testing.assert_allclose(found.T, expected, rtol=4 * np.finfo(found.dtype).eps)


def test_packed_halves(module, rng):
    values = rng.integers(-30, 30, (32, 2)) / 2
    out = np.zeros((32, 4), np.float32)
    launch(module, "packed_halves", 1, 32, values.astype(np.float16), (values // 1).astype(bfloat16), out)
    np.testing.assert_array_equal(out[:, :2], np.maximum(values**2 + values, abs(values)))
    np.testing.assert_array_equal(out[:, 2:], (values // 1) ** 2 - values // 1)


def test_pipelined_copies(module, rng):
    x = rng.integers(0, 999, (5, 64, 4), np.int32)
    out = np.zeros_like(x)
    launch(module, "staged_reverse", 1, 64, x, out, 5)
    np.testing.assert_array_equal(out, x[:, ::-1])


def test_producer_and_consumer(module, rng):
    x = rng.integers(0, 999, (5, 32), np.int32)
    out = np.zeros_like(x)
    launch(module, "producer_and_consumer", 1, 64, x, out, 5)
    np.testing.assert_array_equal(out, x[:, ::-1])


def test_a_buffer_that_only_an_mbarrier_hands_back_needs_its_fence():
    ptx = with_nvcc("kernels.cu", "sm_90").replace("fence.proxy.async.shared::cta;", "")
    with loaded(ptx) as module, pytest.raises(Reported, match=r"missing proxy fence.*since it was read"):
        launch(module, "producer_and_consumer", 1, 64, *np.zeros((2, 64), np.int32), 2)


def test_printf_and_assert(module, capfd):
    launch(module, "print_formats", 1, 2, np.float32([1.5, 2.25]))
    assert capfd.readouterr().out.splitlines() == [
        "-1|1.50  |1099511627776|0xff|a|text|%|1.000000e-03",
        " 0|2.25  |1099511627776|0xff|b|text|%|1.000000e-03",
    ]
    with pytest.raises(
        Reported, match=r"(?s)ASSERT.*x\[threadIdx.x\] > 0.*thread \(1, 0, 0\).*kernels.cu:\d+"
    ):
        launch(module, "print_formats", 1, 2, np.float32([1, 0]))


@pytest.mark.parametrize(
    ("arch", "name", "left", "right", "result"),
    [
        ("sm_80", "mma_f16", np.float16, np.float16, np.float32),
        ("sm_80", "mma_bf16", bfloat16, bfloat16, np.float32),
        ("sm_80", "mma_tf32", np.float32, np.float32, np.float32),
        ("sm_80", "mma_mixed_bytes", np.int8, np.uint8, np.int32),
        ("sm_90", "mma_mixed_fp8", float8_e4m3fn, float8_e5m2, np.float32),
    ],
)
def test_mma(module, name, left, right, result, rng):
    depth = 32 // np.dtype(left).itemsize
    a, b = rng.integers(-99, 99, (16, depth)).astype(left), rng.integers(0, 250, (8, depth)).astype(right)
    expected = a.astype(float) @ b.astype(float).T + 1
    if name == "mma_tf32":
        a.view(np.uint32)[...] |= 0x1FFF  # Tensor cores drop these bits.
    out = np.zeros((16, 8), result)
    launch(module, name, 1, 32, a, b, out)
    np.testing.assert_array_equal(out, expected)


def test_cooperative_grid(module):
    x = np.arange(6 * 64, dtype=np.int32)
    expected = np.roll(x, -300) + 3
    launch(module, "rotate_across_the_grid", 6, 64, x, np.zeros_like(x), 3, cooperative=True)
    np.testing.assert_array_equal(x, expected)
