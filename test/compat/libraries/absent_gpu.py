"""A stand-in for `torch.cuda`, for libraries that ask it about a GPU. Tensors stay on the host."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_CAPABILITY = divmod(int(os.environ.get("TEGULA_TARGET", "").partition("sm_")[2] or 80), 10)
_PROPERTIES = SimpleNamespace(
    name="Tegula",
    major=_CAPABILITY[0],
    minor=_CAPABILITY[1],
    multi_processor_count=4,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=64 << 10,
    warp_size=32,
    L2_cache_size=40 << 20,
    total_memory=16 << 30,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=(227 if _CAPABILITY[0] in (9, 10) else 99) << 10,
)


class _Device(contextlib.nullcontext):
    """`torch.cuda.device`."""


def describe():
    torch.cuda.get_device_properties = lambda device=None: _PROPERTIES
    torch.cuda.get_device_capability = lambda device=None: _CAPABILITY
    torch.cuda.get_device_name = lambda device=None: _PROPERTIES.name
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.device = _Device


@contextlib.contextmanager
def host_as_gpu():
    """For libraries that allocate with `device="cuda"`, insist on `is_cuda`, or index by device."""
    with _OnTheHost(), mock.patch.multiple(torch.Tensor, is_cuda=True, device=torch.device("cpu", 0)):
        yield


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        named = {name: _on_the_host(value) for name, value in (kwargs or {}).items()}
        return function(*map(_on_the_host, args), **named)


def _on_the_host(value):
    return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value
