"""Loads a kernel's object code and runs grids on the thread pool."""

from __future__ import annotations

import importlib
import struct
from collections.abc import Sequence

import numpy as np

from tegula import settings
from tegula.backends import llvm
from tegula.backends.faults import fault_error
from tegula.backends.interface import Buffer, Grid, Metadata
from tegula.errors import LaunchError


def _slot(type_: str, value: Buffer | int | float) -> bytes:
    if isinstance(value, Buffer):
        return struct.pack("Q", value.address)
    if type_[0] in "*iu":
        return struct.pack("Q", int(value) % 2**64)
    import ml_dtypes

    floats = {
        **{"fp64": np.float64, "fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16},
        **{"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2},
    }
    with np.errstate(over="ignore"):
        return np.array(value).astype(floats[type_]).tobytes().ljust(8, b"\0")


class CpuLauncher:
    def __init__(self, metadata: Metadata, object_code: bytes) -> None:
        self._metadata = metadata
        self._object = llvm.load().LoadedObject(object_code)
        self._pool = importlib.import_module("tegula._native._runtime")
        self.entry: int = self._object.address(metadata.backend["entry"])
        self.scratch_bytes: int = metadata.backend["scratch_bytes"]

    def __call__(self, grid: Grid, arguments: Sequence[Buffer | int | float], stream: int | None) -> None:
        pairs = zip(self._metadata.parameters, arguments, strict=True)
        slots = b"".join(_slot(parameter.type, value) for parameter, value in pairs)
        threads = settings.num_threads or self._pool.default_thread_count()
        try:
            record = self._pool.run_grid(self.entry, self.scratch_bytes, slots, grid, threads)
        except MemoryError:
            raise LaunchError(
                f"no memory for the {self.scratch_bytes} bytes of scratch of {self._metadata.name}"
            ) from None
        if record is not None:
            raise fault_error(self._metadata, record)
