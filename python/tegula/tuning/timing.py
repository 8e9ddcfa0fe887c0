"""Times a function, on the host's clock or with a GPU's events."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tegula.arguments.pointers import torch_uses_a_gpu
from tegula.errors import SettingError
from tegula.tuning.clocks import Clock, HostClock, sample

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    *,
    flush: bool = True,
    device: str | None = None,
) -> Any:
    """The time of `fn()` in ms, after `warmup` ms of warming up, over `rep` ms of runs.

    Args:
        grad_to_none: tensors whose `grad` is cleared before each run.
        quantiles: returns these, such as `[0.5, 0.2, 0.8]`, in place of one summary. One gives a number.
        return_mode: "min", "max", "mean", "median", or "all" for every run's time.
        flush: whether the caches are emptied before each run.
        device: "cpu" for the host's clock, or "cuda" for events on the current stream. By default,
            "cuda" if this process is using a real GPU.
    """
    summarise = summary(quantiles, return_mode)
    if device not in (None, "cpu", "cuda"):
        raise SettingError(f'`device` must be "cpu" or "cuda", but is {device!r}')
    fn()  # It may compile, and it may be what starts the GPU.
    clock: Clock
    if device == "cuda" or (device is None and _uses_a_gpu()):
        from tegula.tuning import gpu

        clock = gpu.EventClock(*gpu.current_stream(), flush)
    else:
        clock = HostClock(flush)
    return summarise(sample(clock, fn, warmup, rep, _clearing(grad_to_none)))


def do_bench_cudagraph(
    fn: Callable[[], Any],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `do_bench`, but replays a CUDA graph of about `rep` ms of calls, so launching costs nothing."""
    from tegula.tuning import gpu

    summarise = summary(quantiles, return_mode)
    return summarise(gpu.sample_graph(fn, rep, _clearing(grad_to_none)))


def _uses_a_gpu() -> bool:
    if torch_uses_a_gpu():
        return True
    if "tegula.cuda" not in sys.modules:
        return False
    from tegula.tuning import gpu

    return gpu.is_in_use()


def _clearing(tensors: Iterable[Any] | None) -> Callable[[], None]:
    listed = [] if tensors is None else list(tensors)

    def clear() -> None:
        for tensor in listed:
            tensor.grad = None

    return clear


def summary(quantiles: Sequence[float] | None, mode: str) -> Callable[[list[float]], Any]:
    if mode not in _SUMMARIES:
        raise SettingError(f"`return_mode` must be one of {', '.join(_SUMMARIES)}, but is {mode!r}")
    if quantiles is None:
        return _SUMMARIES[mode]
    if not all(0 <= quantile <= 1 for quantile in quantiles):
        raise SettingError(f"quantiles lie from 0 to 1, unlike {list(quantiles)}")
    return lambda times: np.quantile(times, quantiles[0] if len(quantiles) == 1 else quantiles).tolist()
