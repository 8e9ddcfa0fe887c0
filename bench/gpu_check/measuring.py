"""The last shard. Each benchmark is a pytest test, so that a fault or a hang costs only that one.

On the simulator all of this runs too, at small sizes, with tensors on the host and Triton's interpreter.
Its times are thrown away.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import tegula

from . import device, peers
from .benchmarks import BENCHMARKS, Benchmark, Prepare, ServingBenchmark, Work
from .peak import PEAK
from .timing import Timer

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float8_e4m3fn: 3e-2}
_ROUNDS = 2


class Bench:
    def __init__(self, is_simulated: bool) -> None:
        self.is_simulated, self.device = is_simulated, "cpu" if is_simulated else "cuda"
        self.timer = Timer(samples=1, flush_bytes=64) if is_simulated else Timer()

    def size_of(self, benchmark: Benchmark) -> tuple[int, ...]:
        return benchmark.small if self.is_simulated else benchmark.timed

    def draw(self, benchmark: Benchmark) -> list[Tensor]:
        shapes = benchmark.shapes(*self.size_of(benchmark))
        return [torch.randn(shape, device=self.device).to(benchmark.dtype) for shape in shapes]

    def error_of(self, benchmark: Benchmark, prepare: Prepare) -> float:
        """On fresh inputs, so that nothing which another side left in memory can pass for a result."""
        inputs = self.draw(benchmark)
        found = _results(prepare(*inputs))
        wanted = _results(benchmark.library(*(each.double() for each in inputs)))
        if [each.shape for each in found] != [each.shape for each in wanted]:
            return math.inf
        errors = [float((a.double() - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True)]
        return max(math.inf if math.isnan(error) else error for error in errors)

    def times_of(self, work: Work) -> list[float]:
        """One time, or none on the simulator."""
        if not self.is_simulated:
            return [self.timer.milliseconds(work)]
        # A launch on host tensors waits, which the timer would refuse.
        work()
        self.timer.milliseconds(lambda: None)
        return []

    def take_turns(
        self,
        ways: dict[str, Any],
        error_of: Callable[[Any], float],
        most: float,
        work_of: Callable[[Any], Work],
    ) -> dict[str, Any]:
        """A side that is wrong or fails is named and left out. The way called Triton goes through it."""
        sides: dict[str, Any] = {name: {"error": None, "milliseconds": [], "problem": None} for name in ways}
        with_triton = functools.partial(peers.launching_with_triton, self.device)
        for turn in range(1 if self.is_simulated else _ROUNDS):
            for name, way in ways.items():
                if not (side := sides[name])["problem"]:
                    context = with_triton if name == "Triton" else contextlib.nullcontext
                    with _left_out_on_failure(side), context():
                        if turn == 0:
                            if (error := error_of(way)) > most:
                                raise ValueError(f"the result is wrong, with a relative error of {error:.1e}")
                            side["error"] = error
                        side["milliseconds"] += self.times_of(work_of(way))
        return sides

    def measure_serving(self, benchmark: ServingBenchmark) -> dict[str, Any]:
        problem = benchmark.make(np.random.default_rng(0), not self.is_simulated)

        def copies() -> list[Any]:
            return [_tensor(x, self.device) if isinstance(x, np.ndarray) else x for x in problem.arguments]

        def error_of(launch: Callable[..., dict[str, Tensor]]) -> float:
            return problem.error({name: x.cpu().double().numpy() for name, x in launch(*copies()).items()})

        sides = self.take_turns(
            dict.fromkeys(("Tegula", "Triton"), problem.launch),
            error_of,
            problem.tolerance,
            lambda launch: functools.partial(launch, *copies()),
        )
        largest = max((x for x in problem.arguments if isinstance(x, np.ndarray)), key=lambda x: x.nbytes)
        return {
            "name": benchmark.name,
            "size": f"{'x'.join(map(str, largest.shape))} {largest.dtype}",
            "flops": problem.flops,
            "bytes": problem.bytes_moved,
            "sides": sides,
        }

    def measure(self, benchmark: Benchmark | ServingBenchmark) -> dict[str, Any]:
        if isinstance(benchmark, ServingBenchmark):
            return self.measure_serving(benchmark)
        inputs = self.draw(benchmark)
        sides = self.take_turns(
            {"Tegula": benchmark.ours, "Triton": benchmark.ours, benchmark.library_name: benchmark.library},
            functools.partial(self.error_of, benchmark),
            _TOLERANCES[benchmark.dtype],
            lambda prepare: prepare(*inputs),
        )
        size = self.size_of(benchmark)
        return {
            "name": benchmark.name,
            "size": f"{'x'.join(map(str, size))} {str(benchmark.dtype).removeprefix('torch.')}",
            "flops": benchmark.flops(*size),
            "bytes": sum(each.nbytes for each in (*inputs, *_results(benchmark.library(*inputs)))),
            "sides": sides,
        }

    def ceilings(self) -> dict[str, float] | None:
        """The rates of a large copy, counting what it reads and writes, and of a large bf16 product."""
        count, n = (1 << 10, 64) if self.is_simulated else (1 << 28, 8192)
        source, destination = torch.randn(2, count, device=self.device)
        a, b = torch.randn(2, n, n, device=self.device).bfloat16()
        copy = self.timer.milliseconds(lambda: destination.copy_(source))
        product = self.timer.milliseconds(lambda: a @ b)
        if self.is_simulated:
            return None
        return {"bytes_per_second": 2e3 * source.nbytes / copy, "flops_per_second": 2e3 * n**3 / product}


def _tensor(array: np.ndarray, device: str) -> Tensor:
    """By way of bytes, since PyTorch knows none of the types of ml_dtypes."""
    return torch.tensor(array.view(np.uint8), device=device).view(getattr(torch, array.dtype.name))


def _results(work: Work) -> Sequence[Tensor]:
    results = work()
    return [each.detach() for each in ([results] if isinstance(results, Tensor) else results)]


@contextlib.contextmanager
def _left_out_on_failure(side: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A peer may raise anything.
        side["milliseconds"], side["problem"] = [], f"{type(error).__name__}: {str(error).strip()[-400:]}"


@pytest.fixture
def bench(monkeypatch: pytest.MonkeyPatch) -> Iterator[Bench]:
    if device.is_stand_in():
        monkeypatch.setattr(tegula.settings, "target", "cuda")
        os.environ["TRITON_INTERPRET"] = "1"
    yield Bench(device.is_stand_in())
    torch.cuda.empty_cache()


def test_ceilings(bench: Bench, record_property: Callable[[str, Any], None]) -> None:
    record_property("ceilings", bench.ceilings())


@pytest.mark.parametrize("case", BENCHMARKS + PEAK, ids=lambda case: case.name.replace(" ", "-"))
def test_benchmark(
    case: Benchmark | ServingBenchmark, bench: Bench, record_property: Callable[[str, Any], None]
) -> None:
    record_property("timing", timing := bench.measure(case))
    assert not timing["sides"]["Tegula"]["problem"]
