"""Timing functions, comparing arrays, and reports with plots."""

from tegula.testing.assertions import assert_close
from tegula.testing.reports import Benchmark, Mark, perf_report
from tegula.tuning.timing import do_bench, do_bench_cudagraph

__all__ = ["Benchmark", "Mark", "assert_close", "do_bench", "do_bench_cudagraph", "perf_report"]
