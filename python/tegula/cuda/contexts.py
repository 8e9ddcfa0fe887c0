"""Each device's primary context, which PyTorch and the CUDA runtime share, and what we own in it."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tegula.cuda import driver
from tegula.cuda.devices import Device, device_count, device_numbered
from tegula.errors import CudaError, KernelFault

_PEER_ACCESS_ALREADY_ENABLED = 704

_contexts: dict[int, Context] = {}
_closed_devices: dict[int, int] = {}
"""By the handle of a context that we closed, which may still be current in other threads."""
_contexts_lock = threading.Lock()
_deferrals: list[None] = []
_tokens = itertools.count()


class MemoryInfo(NamedTuple):
    free: int
    total: int


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Allows calls, such as allocation, that would otherwise break a stream capture in progress."""
    relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", before)


class Context:
    """A device's primary context. `with context:` makes it this thread's current one for a while."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = int(driver.call("cuDevicePrimaryCtxRetain", device.id))
        self.closed = False
        self.cache: dict[Any, Any] = {}
        """What other modules keep for as long as the context lives."""
        self.host_allocations: weakref.WeakSet[object] = weakref.WeakSet()
        """The memory under live NumPy arrays, which would crash the process if it went with the context."""
        self._process = os.getpid()
        self._owned: dict[int, Callable[[], object]] = {}
        self._retired: collections.deque[int] = collections.deque()

    def __repr__(self) -> str:
        return f"<CUDA context of GPU {self.device.id}>"

    def __enter__(self) -> Context:
        self.check_open()
        driver.call("cuCtxPushCurrent", self.handle)
        return self

    def __exit__(self, *exception: object) -> None:
        driver.call("cuCtxPopCurrent")

    def check_open(self) -> None:
        if self.closed:
            raise CudaError(f"cuda.close() has freed this object, with all that was on GPU {self.device.id}")

    def own(self, owner: object, release: Callable[[], object]) -> Callable[[], object]:
        """Calls `release` once `owner` is collected or the context closes. Calling the result does it now."""
        token = next(_tokens)
        self._owned[token] = release
        finalizer = weakref.finalize(owner, self._retire, token)
        finalizer.atexit = False
        return finalizer

    def release_later(self, release: Callable[[], object]) -> None:
        token = next(_tokens)
        self._owned[token] = release
        self._retired.append(token)

    def _retire(self, token: int) -> None:
        self._retired.append(token)
        self.collect()

    def collect(self) -> None:
        """Releases what is no longer used, unless that is deferred."""
        if not self._retired or _deferrals or self.closed or self._process != os.getpid():
            return
        # A fault is sticky, so the caller's next call reports it.
        with contextlib.suppress(KernelFault), self, beside_capture():
            while True:
                try:
                    token = self._retired.popleft()
                except IndexError:
                    return
                release = self._owned.pop(token)
                try:
                    release()
                except KernelFault:
                    self.release_later(release)
                    raise

    def synchronize(self) -> None:
        with self:
            driver.call("cuCtxSynchronize")
        self.collect()

    def get_memory_info(self) -> MemoryInfo:
        self.collect()
        with self:
            return MemoryInfo(*driver.call("cuMemGetInfo"))

    def can_access_peer(self, peer_device: int | Device) -> bool:
        ordinal = peer_device if isinstance(peer_device, int) else peer_device.id
        return bool(driver.call("cuDeviceCanAccessPeer", self.device.id, device_numbered(ordinal).id))

    def enable_peer_access(self, peer_context: Context) -> None:
        """Lets this context's kernels use the other's memory."""
        with self:
            (result,) = driver.api().cuCtxEnablePeerAccess(peer_context.handle, 0)
            if result != _PEER_ACCESS_ALREADY_ENABLED:
                driver.check("cuCtxEnablePeerAccess", result)

    def disable_peer_access(self, peer_context: Context) -> None:
        with self:
            driver.call("cuCtxDisablePeerAccess", peer_context.handle)

    def _close(self) -> None:
        with self:
            self.closed = True
            while self._owned:
                with contextlib.suppress(KernelFault):  # Then only the context's end can free it.
                    self._owned.popitem()[1]()
        self.cache.clear()
        if int(driver.call("cuCtxGetCurrent")) == self.handle:
            driver.call("cuCtxSetCurrent", 0)
        driver.call("cuDevicePrimaryCtxRelease", self.device.id)


def context_of(ordinal: int) -> Context:
    if (context := _contexts.get(ordinal)) is None:
        device = device_numbered(ordinal)
        with _contexts_lock:
            context = _contexts[ordinal] = _contexts.get(ordinal) or Context(device)
    return context


def current_context() -> Context:
    """The context of this thread's device, whichever library chose it. That is device 0 at first."""
    driver.choose_driver()
    handle = int(driver.call("cuCtxGetCurrent"))
    for context in tuple(_contexts.values()):
        if context.handle == handle:
            return context
    if not handle or handle in _closed_devices:
        context = context_of(_closed_devices.get(handle, 0))
    elif (context := context_of(int(driver.call("cuCtxGetDevice")))).handle != handle:
        raise CudaError(
            "this thread's current CUDA context is not its device's primary one, which Tegula uses. "
            "Pop that context, or call tegula.cuda.select_device"
        )
    driver.call("cuCtxSetCurrent", context.handle)
    return context


def select_device(device_id: int) -> Device:
    """Makes a GPU this thread's current one."""
    context = context_of(device_numbered(device_id).id)
    driver.call("cuCtxSetCurrent", context.handle)
    return context.device


def get_current_device() -> Device:
    return current_context().device


def synchronize() -> None:
    """Waits for all work on the current device."""
    current_context().synchronize()


def close() -> None:
    """Frees all that Tegula holds on every GPU. What other libraries hold there stays valid."""
    if any(context.host_allocations for context in _contexts.values()):
        gc.collect()
    with _contexts_lock:
        if count := sum(len(context.host_allocations) for context in _contexts.values()):
            raise CudaError(
                f"cannot close while {count} pinned, mapped or managed arrays live: delete them first"
            )
        while _contexts:
            ordinal, context = _contexts.popitem()
            _closed_devices[context.handle] = ordinal
            context._close()


@contextlib.contextmanager
def holding_cleanup() -> Iterator[None]:
    _deferrals.append(None)
    try:
        yield
    finally:
        _deferrals.pop()


@contextlib.contextmanager
def defer_cleanup() -> Iterator[None]:
    """Frees nothing until the block ends. Freeing waits for the GPU, which would stall asynchronous work."""
    try:
        with holding_cleanup():
            yield
    finally:
        for context in tuple(_contexts.values()):
            context.collect()


def profile_start() -> None:
    """Starts the capture of a profiler that is attached, such as Nsight."""
    with current_context():
        driver.call("cuProfilerStart")


def profile_stop() -> None:
    with current_context():
        driver.call("cuProfilerStop")


@contextlib.contextmanager
def profiling() -> Iterator[None]:
    profile_start()
    try:
        yield
    finally:
        profile_stop()


class SelectableDevice(Device):
    """`with device:` makes it the current one for a while."""

    def __enter__(self) -> Context:
        return context_of(self.id).__enter__()

    def __exit__(self, *exception: object) -> None:
        driver.call("cuCtxPopCurrent")


class DeviceList(Sequence[SelectableDevice]):
    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: Any) -> Any:
        return [SelectableDevice(ordinal) for ordinal in range(len(self))][index]

    @property
    def current(self) -> SelectableDevice | None:
        """None if this thread has not chosen one yet."""
        chosen = driver.is_initialized() and int(driver.call("cuCtxGetCurrent"))
        return SelectableDevice(get_current_device().id) if chosen else None


gpus = DeviceList()


def list_devices() -> DeviceList:
    return gpus
