"""The rest of `triton.testing`: a GPU's clocks and peak rates, and helpers of Triton's own benchmarks."""

from __future__ import annotations

import contextlib
import functools
import gc
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tegula import settings
from tegula.compat.shims.driver import CudaDriver, driver
from tegula.compat.shims.utilities import canonicalize_dtype, get_primitive_bitwidth
from tegula.errors import SettingError, ToolchainError
from tegula.targets import forced_simulator
from tegula.tuning.timing import summary

_SUBCORES = 4
# What a subcore of an A100 does in a cycle, counting a multiply-add as two. Performance models in libraries
# were fitted with these for every later GPU too.
_TENSOR_OPERATION_BITS, _PLAIN_OPERATION_BITS = 8192, 1024
_CLOCK_TOLERANCE_MHZ = 10


def _summarize_statistics(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    return summary(quantiles, return_mode)(times)


def _quantile(a: list[float], q: Sequence[float]) -> list[float]:
    return [summary([each], "mean")(a) for each in q]


def _smi(*arguments: str) -> str:
    return subprocess.run(
        ["nvidia-smi", "-i", "0", *arguments], capture_output=True, text=True, check=True
    ).stdout


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """Fields of `nvidia-smi --query-gpu`. The simulator answers for its clocks."""
    if forced_simulator():
        facts = CudaDriver().get_device_properties(0)
        clocks = {"sm": facts["sm_clock_rate"], "memory": facts["mem_clock_rate"]}
        if all(each.startswith("clocks.") and each.rpartition(".")[2] in clocks for each in attrs):
            return [clocks[each.rpartition(".")[2]] // 1000 for each in attrs]
    return list(map(int, _smi(f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits").split(",")))


def get_dram_gbps(device: int | None = None) -> float:
    """A GPU's peak memory bandwidth. Its clock is in kHz, and data moves on both edges."""
    gpus = CudaDriver()
    facts = gpus.get_device_properties(gpus.get_current_device() if device is None else device)
    return 2 * facts["mem_clock_rate"] * facts["mem_bus_width"] / 8 / 1e6


def _peak(bits_in_a_cycle: int, widths: Sequence[str], dtype: Any, clock_rate: float, device: Any) -> float:
    if canonicalize_dtype(dtype) not in widths:
        raise SettingError(f"no peak rate is known for {dtype}")
    ordinal = getattr(device, "index", device) or driver.active.get_current_device()
    subcores = _SUBCORES * driver.active.utils.get_device_properties(ordinal)["multiprocessor_count"]
    return float(subcores * clock_rate * (bits_in_a_cycle // get_primitive_bitwidth(dtype)) / 1e9)


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    types = "fp32", "i32", "fp16", "bf16", "i16", "i8", "fp8e4nv", "fp8e4b15", "fp8e5"
    return _peak(_TENSOR_OPERATION_BITS, types, dtype, clock_rate, device)


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    return _peak(_PLAIN_OPERATION_BITS, ("fp32", "fp16", "bf16"), dtype, clock_rate, device)


@contextlib.contextmanager
def set_gpu_clock(ref_sm_clock: int = 1350, ref_mem_clock: int = 1215) -> Iterator[tuple[float, float]]:
    """Locks the clocks of GPU 0 to so many MHz. It gives the peak TFLOPS and GB/s at those."""
    with contextlib.ExitStack() as undo:
        for option, reset, clock in (("gpu", "-rgc", ref_sm_clock), ("memory", "-rmc", ref_mem_clock)):
            _smi(f"--lock-{option}-clocks={clock},{clock}")
            undo.callback(_smi, reset)
        found = nvsmi(["clocks.current.sm", "clocks.current.memory"])
        if max(abs(found[0] - ref_sm_clock), abs(found[1] - ref_mem_clock)) >= _CLOCK_TOLERANCE_MHZ:
            raise ToolchainError(f"the GPU's clocks are at {found} MHz, and not where they were locked")
        bus_bits = CudaDriver().get_device_properties(0)["mem_bus_width"]
        yield get_max_tensorcore_tflops("fp16", ref_sm_clock * 1e3), 2 * ref_mem_clock * bus_bits / 8e3


@contextlib.contextmanager
def cuda_graph_without_gc(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """`torch.cuda.graph`. A collection could free something with a call that spoils the capture."""
    import torch

    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield stack.enter_context(torch.cuda.graph(*args, **kwargs))


def cuda_memcheck(**target_kwargs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Runs a test with bounds checks in every kernel, when it is called with these keywords."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def checked(*args: Any, **kwargs: Any) -> Any:
            before = settings.debug
            settings.debug = before or target_kwargs.items() <= kwargs.items()
            try:
                return test(*args, **kwargs)
            finally:
                settings.debug = before

        return checked

    return decorate
