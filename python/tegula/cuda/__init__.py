"""GPUs, arrays, streams, events and modules, under Numba's names. Only this package calls the driver."""

from tegula.cuda.arrays import DeviceNDArray, as_cuda_array, from_cuda_array_interface, is_cuda_array
from tegula.cuda.contexts import (
    Context,
    close,
    current_context,
    defer_cleanup,
    get_current_device,
    gpus,
    list_devices,
    profile_start,
    profile_stop,
    profiling,
    select_device,
    synchronize,
)
from tegula.cuda.creation import (
    device_array,
    device_array_like,
    managed_array,
    managed_array_like,
    mapped,
    mapped_array,
    mapped_array_like,
    pinned,
    pinned_array,
    pinned_array_like,
    to_device,
)
from tegula.cuda.devices import Device, detect, is_available
from tegula.cuda.driver import driver_version
from tegula.cuda.functions import Function
from tegula.cuda.graphs import Graph, capture
from tegula.cuda.ipc import IpcArrayHandle, open_ipc_array
from tegula.cuda.memory import memcpy, memset
from tegula.cuda.modules import Module, load_module
from tegula.cuda.streams import (
    Event,
    Stream,
    default_stream,
    event,
    event_elapsed_time,
    external_stream,
    legacy_default_stream,
    per_thread_default_stream,
    stream,
)
from tegula.errors import CudaError, CudaOutOfMemory, CudaSupportError

__all__ = [
    "Context",
    "CudaError",
    "CudaOutOfMemory",
    "CudaSupportError",
    "Device",
    "DeviceNDArray",
    "Event",
    "Function",
    "Graph",
    "IpcArrayHandle",
    "Module",
    "Stream",
    "as_cuda_array",
    "capture",
    "close",
    "current_context",
    "default_stream",
    "defer_cleanup",
    "detect",
    "device_array",
    "device_array_like",
    "driver_version",
    "event",
    "event_elapsed_time",
    "external_stream",
    "from_cuda_array_interface",
    "get_current_device",
    "gpus",
    "is_available",
    "is_cuda_array",
    "legacy_default_stream",
    "list_devices",
    "load_module",
    "managed_array",
    "managed_array_like",
    "mapped",
    "mapped_array",
    "mapped_array_like",
    "memcpy",
    "memset",
    "open_ipc_array",
    "per_thread_default_stream",
    "pinned",
    "pinned_array",
    "pinned_array_like",
    "profile_start",
    "profile_stop",
    "profiling",
    "select_device",
    "stream",
    "synchronize",
    "to_device",
]
