"""How launches are compared, and how benchmarks are checked and timed."""

import dataclasses
import time

import numpy as np
import pytest

import tegula
from bench.gpu_check import launches
from bench.gpu_check.timing import Timer
from tegula import cuda


def launch(given, before, after, dtype="fp32", bound=0.0, is_repeatable=True):
    given, before, after = (
        np.array(each, "f4" if dtype == "fp32" else "i4").tobytes() for each in (given, before, after)
    )
    arguments = [
        launches.Argument("x", dtype, True, given, None),
        launches.Argument("y", dtype, False, before, after),
    ]
    return launches.Launch("kernel", "the same", bound, is_repeatable, arguments)


@pytest.mark.parametrize(
    ("found", "wanted", "dtype", "bound", "agrees"),
    [
        ([1 << 30, 5], [(1 << 30) + 1, 5], "i32", 2**-7, False),
        ([1.0, np.nan], [1.0, -np.nan], "fp32", 0, True),
        ([1.0, 0.0], [1.0, -0.0], "fp32", 0, False),
        ([1 + 2**-23, 2], [1, 2], "fp32", 0, False),
        ([1 + 2**-20, 2], [1, 2], "fp32", 2**-17, True),
        ([1 + 2**-14, 2], [1, 2], "fp32", 2**-17, False),
        ([1e30, 2], [np.inf, 2], "fp32", 2**-7, False),
        ([np.nan, 2], [1, 2], "fp32", 2**-7, False),
        ([9, 2], [1, 2], "fp32", 2**-7, False),
    ],
)
def test_integers_must_be_equal_and_floats_within_their_bound(found, wanted, dtype, bound, agrees):
    result = launches.compare(*([launch([1], [9, 9], each, dtype, bound)] for each in (found, wanted)))
    assert (result.compared, not result.disagreements) == (1, agrees)


def test_only_launches_with_the_same_inputs_are_compared():
    result = launches.compare([launch([1], [0], [1]), launch([2], [0], [2])], [launch([2], [7], [2])])
    assert result == launches.Comparison(1, 1, [], [])


def test_kernels_with_atomics_are_listed_apart():
    result = launches.compare(*([launch([1], [0], [each], is_repeatable=False)] for each in (1, 2)))
    assert len(result.unrepeatable) == 1 and not result.disagreements


@pytest.mark.parametrize(
    ("ptx", "bound"),
    [
        ("add.rn.f32 fma.rn.f32 add.s32 cvt.rn.f16.f32", 0),
        ("mul.f64", 2**-44),
        ("mul.f64 ex2.approx.ftz.f32", 2**-17),
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 2**-14),
        ("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3", 2**-7),
    ],
)
def test_the_bound_follows_the_instructions(ptx, bound):
    assert launches.bound_of(ptx) == bound


@pytest.mark.simulator
def test_the_timer_refuses_work_that_waits_for_the_gpu(gpu):
    timer = Timer(samples=3, flush_bytes=64)
    assert timer.milliseconds(lambda: time.sleep(0.01)) >= 0
    with pytest.raises(tegula.TegulaError, match="waits for the GPU"):
        timer.milliseconds(cuda.synchronize)


@pytest.mark.slow
@pytest.mark.simulator
def test_a_wrong_side_is_named_and_not_timed(gpu, monkeypatch):
    from bench.gpu_check import benchmarks, measuring

    monkeypatch.setattr(tegula.settings, "target", "cuda")
    idle = benchmarks.into(lambda x, y, out: None)
    timing = measuring.Bench(True).measure(dataclasses.replace(benchmarks.BENCHMARKS[0], ours=idle))
    assert "relative error of inf" in timing["sides"]["Tegula"]["problem"]
    assert timing["sides"]["PyTorch"]["problem"] is None


@pytest.mark.slow
@pytest.mark.simulator
def test_a_serving_kernel_is_checked_before_it_is_timed(gpu, monkeypatch):
    from bench.gpu_check import benchmarks, measuring

    monkeypatch.setattr(tegula.settings, "target", "cuda")
    (right,) = (each for each in benchmarks.BENCHMARKS if each.name == "serving.gemv8")
    idle = dataclasses.replace(
        right, make=lambda *given: dataclasses.replace(right.make(*given), grid=(1, 1))
    )
    problems = [measuring.Bench(True).measure(each)["sides"]["Tegula"]["problem"] for each in (right, idle)]
    assert problems[0] is None and "relative error of inf" in problems[1]


@pytest.mark.slow
def test_every_row_of_the_sass_table_is_timed():
    from bench.gpu_check.benchmarks import BENCHMARKS
    from bench.gpu_check.peak import PEAK
    from bench.sass.cases import cases
    from bench.sass.peak import peak_cases

    assert (cases() | peak_cases("sm_100")).keys() <= {each.name for each in BENCHMARKS + PEAK}
