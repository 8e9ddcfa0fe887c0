"""Loads a kernel's object code and runs grids on the thread pool."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from tegula import settings
from tegula.backends import llvm
from tegula.backends.faults import fault_error
from tegula.backends.interface import Buffer, Grid, Metadata
from tegula.backends.slots import encoder_of
from tegula.errors import LaunchError


class CpuLauncher:
    def __init__(self, metadata: Metadata, object_code: bytes) -> None:
        self._metadata = metadata
        self._object = llvm.load().LoadedObject(object_code)
        self._pool = importlib.import_module("tegula._native._runtime")
        self._encoders = [encoder_of(parameter.type) for parameter in metadata.parameters]
        launch = metadata.cpu
        self.native_kernel = self._object.address(launch.entry), launch.scratch_bytes, launch.may_wait
        """The fields of `CpuKernel` in Pool.h."""

    def __call__(self, grid: Grid, arguments: Sequence[Buffer | int | float], stream: int | None) -> None:
        values = (value.address if isinstance(value, Buffer) else value for value in arguments)
        slots = b"".join(encode(value) for encode, value in zip(self._encoders, values, strict=True))
        threads = settings.num_threads or self._pool.default_thread_count()
        try:
            record = self._pool.run_grid(*self.native_kernel, slots, grid, threads)
        except MemoryError:
            name, size = self._metadata.name, self._metadata.cpu.scratch_bytes
            raise LaunchError(f"no memory for the {size} bytes of scratch of {name}") from None
        if record is not None:
            raise fault_error(self._metadata, record)
