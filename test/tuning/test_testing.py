"""`tegula.testing` on the host."""

import csv
import time
import types

import ml_dtypes
import numpy as np
import pytest

import tegula
from tegula.testing import Benchmark, assert_close, do_bench, perf_report
from tegula.tuning import clocks


def test_do_bench_times_the_function_alone(monkeypatch):
    now = types.SimpleNamespace(ns=0, calls=0)
    fake = types.SimpleNamespace(perf_counter_ns=lambda: now.ns, perf_counter=lambda: now.ns / 1e9)
    monkeypatch.setattr(clocks, "time", fake)

    class Tensor:
        def __setattr__(self, name, value):
            now.ns += 3_000_000

    def work():
        now.calls += 1
        now.ns += 1_000_000 if now.calls % 5 else 6_000_000

    options = {"grad_to_none": [Tensor()], "flush": False, "device": "cpu"}
    assert do_bench(work, quantiles=[0.5, 1.0], **options) == [1, 6]
    assert do_bench(work, quantiles=[0.5], **options) == 1
    assert do_bench(work, return_mode="min", **options) == 1
    assert do_bench(work, **options) == pytest.approx(2, abs=0.2)
    assert len(do_bench(work, return_mode="all", **options)) == pytest.approx(20, abs=3)


def test_do_bench_with_flushing():
    assert do_bench(lambda: time.sleep(0.002), warmup=0, rep=1, return_mode="min") >= 2


@pytest.mark.parametrize("options", [{"return_mode": "best"}, {"quantiles": [50]}, {"device": "gpu"}])
def test_do_bench_refuses_before_running(options):
    with pytest.raises(tegula.SettingError):
        do_bench(pytest.fail, **options)


def test_assert_close():
    assert_close([1.0, np.nan, np.inf], np.array([1.005, np.nan, np.inf], np.float32))
    assert_close(np.ones(2, ml_dtypes.bfloat16), 1.1, atol=lambda dtype: 0.2 if dtype.itemsize == 2 else 0)
    with pytest.raises(AssertionError, match=r"sums: 1 of 2 values .* at \(1,\), is 2.0, but 2.5"):
        assert_close([1.0, 2.0], [1.0, 2.5], err_msg="sums")
    with pytest.raises(AssertionError, match="shape"):
        assert_close(np.ones((2, 1)), np.ones((1, 2)))
    with pytest.raises(AssertionError):
        assert_close([2**60], [2**60 + 1], atol=0)
    with pytest.raises(AssertionError):
        assert_close([np.nan], [0.0])


def test_perf_report(tmp_path, capsys):
    @perf_report(
        Benchmark(["m", "n"], [2, (4, 8)], "power", [1, 2], ["a$", "b"], "x/<y>", {"add": 0.5}, x_log=True)
    )
    def measure(m, n, power, add, factor):
        value = (m * n) ** power * factor + add
        return value if power == 1 else (value, value - 1, value + 1)

    measure.run(print_data=True, save_path=tmp_path, save_precision=1, factor=2)
    with (tmp_path / "x_<y>.csv").open() as file:
        assert list(csv.reader(file)) == [
            ["m", "n", "a$", "b"],
            ["2", "2", "8.5", "32.5"],
            ["4", "8", "64.5", "2048.5"],
        ]
    assert (tmp_path / "x_<y>.png").read_bytes().startswith(b"\x89PNG")
    assert "<y>" not in (tmp_path / "results.html").read_text()
    assert "2048.5" in capsys.readouterr().out
