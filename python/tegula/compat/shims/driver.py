"""`triton.runtime.driver` and `triton.backends`: which device is in use, and what it is like."""

from __future__ import annotations

import abc
import os
import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from tegula import settings, testing
from tegula.arguments.pointers import torch_has_a_gpu
from tegula.compat.shims.compiler import BaseBackend, CUDABackend, GPUTarget
from tegula.targets import WARP_SIZE, forced_simulator, forces_gpu

_LARGER_THAN_CACHES = 256 << 20


class Benchmarker(Protocol):
    def __call__(self, kernel_call: Callable[[], Any], *, quantiles: list[float], **kwargs: Any) -> Any: ...


def ty_to_cpp(ty: str) -> str:
    """The C type in which Triton's generated launchers take an argument."""
    if ty.startswith(("*", "tensordesc", "nvTmaDesc")):
        return "CUdeviceptr" if ty[0] == "*" else "CUtensorMap"
    if ty[0] not in "iu":
        return "double"
    return f"{'u' * (ty[0] == 'u')}int{max(8, int(ty[1:]))}_t"


class HostEvent:
    """A moment on the host's clock. Launches on host arrays have finished when they return."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._nanoseconds: int | None = None

    def record(self, stream: Any = None) -> None:
        self._nanoseconds = time.perf_counter_ns()

    def elapsed_time(self, end_event: HostEvent) -> float:
        """In ms."""
        if self._nanoseconds is None or end_event._nanoseconds is None:
            raise RuntimeError("both events must be recorded before the time between them is known")
        return (end_event._nanoseconds - self._nanoseconds) / 1e6

    def query(self) -> bool:
        return True

    def synchronize(self, stream: Any = None) -> None:
        """There is nothing to wait for."""

    wait = synchronize


class HostInterface:
    """`torch.cpu`, with events that tell the time."""

    Event = HostEvent

    def __getattr__(self, name: str) -> Any:
        import torch

        return getattr(torch.cpu, name)


class DriverBase(abc.ABC):
    @classmethod
    @abc.abstractmethod
    def is_active(cls) -> bool: ...

    @abc.abstractmethod
    def get_current_target(self) -> GPUTarget: ...

    def __init__(self) -> None:
        self.utils: Any = self

    def map_python_to_cpp_type(self, ty: str) -> str:
        return ty_to_cpp(ty)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda if self.get_active_torch_device().type == "cuda" else HostInterface()

    def get_benchmarker(self) -> Callable[..., Any]:
        return testing.do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        return torch.empty(_LARGER_THAN_CACHES, dtype=torch.uint8, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class CpuDriver(DriverBase):
    @classmethod
    def is_active(cls) -> bool:
        return not CudaDriver.is_active()

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cpu", 0, WARP_SIZE)

    def get_device_properties(self, device: int) -> dict[str, int]:
        """Programs divide these to size their grids, so a core stands for a multiprocessor of an A100."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return {
            "multiprocessor_count": settings.num_threads or cores,
            "max_shared_mem": 163 << 10,
            "max_num_regs": 64 << 10,
            "warpSize": WARP_SIZE,
        }


class CudaUtils:
    """`driver.active.utils` of a GPU."""

    _modules: ClassVar[dict[int, Any]] = {}

    def get_device_properties(self, device: int) -> dict[str, int]:
        gpu = _cuda().gpus[device]
        return {
            "multiprocessor_count": gpu.MULTIPROCESSOR_COUNT,
            "max_shared_mem": gpu.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            "max_num_regs": gpu.MAX_REGISTERS_PER_BLOCK,
            "warpSize": gpu.WARP_SIZE,
            "sm_clock_rate": gpu.CLOCK_RATE,
            "mem_clock_rate": gpu.MEMORY_CLOCK_RATE,
            "mem_bus_width": gpu.GLOBAL_MEMORY_BUS_WIDTH,
        }

    def get_device_capability(self, device: int) -> tuple[int, int]:
        return divmod(int(_cuda().gpus[device].target.capability), 10)

    def get_current_device(self) -> int:
        return int(_cuda().get_current_device().id)

    def set_current_device(self, device: int) -> None:
        _cuda().select_device(device)

    def get_default_stream(self, device: int) -> int:
        return 0

    def is_stream_capturing(self, stream: int) -> bool:
        return bool(_cuda().streams.is_capturing(stream))

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, ...]:
        """The module, the function, its registers, its spilled words and the most threads of its block."""
        with _cuda().gpus[device]:
            function = _cuda().load_module(binary).get_function(name)
            function.allow_shared(shared)
        self._modules[function.code.handle] = function
        registers, _, local_bytes, _, threads = function.attrs
        return function.code.handle, function.handle, registers, local_bytes // 4, threads

    def unload_module(self, module: int) -> None:
        """One of `load_binary`'s. A compiled kernel's own is unloaded with it."""
        self._modules.pop(module, None)

    def set_printf_fifo_size(self, size: int) -> None:
        cuda = _cuda()
        with cuda.current_context():
            cuda.driver.call("cuCtxSetLimit", cuda.driver.api().CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, size)


class GPUDriver(DriverBase):
    def assemble_tensormap_to_arg(self, tensormaps_info: Any, args: Any) -> Any:
        return args


class CudaDriver(GPUDriver):
    """A real GPU, or the simulator. PyTorch cannot allocate on the simulator, so it keeps to the host."""

    def __init__(self) -> None:
        self.utils = CudaUtils()

    @classmethod
    def is_active(cls) -> bool:
        if settings.target is not None:
            return forces_gpu()
        if "torch" in sys.modules:
            return _torch_cuda() is not None
        from tegula import cuda

        return bool(cuda.is_available())

    def get_current_device(self) -> int:
        return int(
            torch_cuda.current_device() if (torch_cuda := _torch_cuda()) else _cuda().get_current_device().id
        )

    def set_current_device(self, device: int) -> None:
        (torch_cuda.set_device if (torch_cuda := _torch_cuda()) else _cuda().select_device)(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return int(torch_cuda.current_stream(device).cuda_stream) if (torch_cuda := _torch_cuda()) else 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self._capability(device), 10)

    def _capability(self, device: int | None = None) -> int:
        return int(_cuda().gpus[self.get_current_device() if device is None else device].target.capability)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability(), WARP_SIZE)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device()) if _torch_cuda() else torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return CudaUtils().get_device_properties(device)


def _torch_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and not forced_simulator() and torch_has_a_gpu() else None


def _cuda() -> Any:
    from tegula import cuda

    return cuda


class DriverConfig:
    """The active driver only answers questions. A launch runs where its arrays live, whichever is active."""

    def __init__(self) -> None:
        self._chosen: DriverBase | None = None

    @property
    def default(self) -> DriverBase:
        return CudaDriver() if CudaDriver.is_active() else CpuDriver()

    @property
    def active(self) -> DriverBase:
        return self._chosen or self.default

    def set_active(self, driver: DriverBase) -> None:
        self._chosen = driver

    def reset_active(self) -> None:
        self._chosen = None


class Backend(NamedTuple):
    compiler: type[BaseBackend]
    driver: type[DriverBase]


driver = DriverConfig()
backends = {"cpu": Backend(BaseBackend, CpuDriver), "nvidia": Backend(CUDABackend, CudaDriver)}


def max_shared_mem(device: int) -> int:
    return int(driver.active.utils.get_device_properties(device)["max_shared_mem"])
