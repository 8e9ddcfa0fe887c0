"""Memory for tuning, from the framework that owns the arguments: it may have reserved most of the GPU."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tegula.backends.interface import Buffer


class Reservation(NamedTuple):
    address: int
    size: int
    owner: Any


def allocate(size: int, device: int | None, arguments: Iterable[Buffer] = ()) -> Reservation:
    """Bytes on a GPU, or on the host for None. Raises `MemoryError` if there are too few."""
    owners = [_exporter(each.owner) for each in arguments if each.device == device]
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    for owner in owners:
        # A pinned tensor counts as the GPU's, but lies on the host.
        if torch and isinstance(owner, torch.Tensor) and owner.is_cpu == (device is None):
            return from_torch(size, owner.device)
    if device is None:
        array = np.empty(size, np.uint8)
        return Reservation(array.ctypes.data, size, array)
    for owner in owners:
        if jax and isinstance(owner, jax.Array):
            return from_jax(size, owner.device)
    from tegula.cuda import contexts, memory

    allocation = memory.allocate(contexts.context_of(device), size)
    return Reservation(allocation.address, size, allocation)


def from_torch(size: int, device: Any) -> Reservation:
    torch = sys.modules["torch"]
    try:
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(str(error)) from None
        raise
    return Reservation(tensor.data_ptr(), size, tensor)


def from_jax(size: int, device: Any) -> Reservation:
    jax = sys.modules["jax"]
    try:
        with jax.ensure_compile_time_eval():  # A search may run while a function is traced.
            array = jax.numpy.empty(size, np.uint8, device=device).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from None
        raise
    return Reservation(array.unsafe_buffer_pointer(), size, array)


def _exporter(owner: Any) -> Any:
    """The framework's array behind a view of ours, or beside a DLPack capsule."""
    ours: Any = getattr(sys.modules.get("tegula.cuda"), "DeviceNDArray", ())
    if isinstance(owner, ours):
        return owner.owner
    return owner[0] if isinstance(owner, tuple) else owner
