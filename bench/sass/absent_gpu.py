"""Answers what Triton and the packages ask about a GPU, so that they choose as they would on one."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_per_multiprocessor: int

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_multiprocessor - 1024


GPUS = {
    "sm_80": Gpu("NVIDIA A100", (8, 0), 108, 164 << 10),
    "sm_90": Gpu("NVIDIA H100", (9, 0), 132, 228 << 10),
    "sm_100": Gpu("NVIDIA B200", (10, 0), 148, 228 << 10),
    "sm_120": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 100 << 10),
}


def describe_to_triton(arch: str) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    gpu = GPUS[arch]
    properties = {"max_shared_mem": gpu.shared_per_block, "multiprocessor_count": gpu.multiprocessors}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(arch[3:]), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)


def describe_to_torch(arch: str) -> None:
    """Tensors stay on the host."""
    import torch

    gpu = GPUS[arch]
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_per_block,
    )
    torch.cuda.get_device_name = lambda device=None: gpu.name
    torch.cuda.get_device_capability = lambda device=None: gpu.capability
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
