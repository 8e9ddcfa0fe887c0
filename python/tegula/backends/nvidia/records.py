"""A kernel's `GpuLaunch` as the structs of `gpu_launch.h`: each a tuple of numbers and of inner structs."""

from __future__ import annotations

import struct
from typing import Any, TypeAlias

from tegula.backends.interface import Metadata
from tegula.backends.launches import HostNumber, TensorMapRecipe
from tegula.backends.nvidia.descriptors import driver_codes
from tegula.elements import BY_SIGNATURE

Record: TypeAlias = tuple[Any, ...]

_MOST_AXES = 5


def launch_record(metadata: Metadata) -> Record:
    """A `TegulaLaunch`."""
    launch = metadata.gpu
    passed = len(metadata.parameters), len(launch.tensor_maps), launch.scratch_bytes, launch.has_fault_record
    return *passed, launch.threads, launch.shared_bytes, launch.cooperative, launch.cluster, launch.dependent


def map_records(metadata: Metadata) -> Record:
    """A `TegulaMapRecipe` for each tensor map."""

    def number(given: HostNumber) -> Record:
        if isinstance(given, int):
            return given, -1, 0
        spelled = metadata.parameters[given.parameter].type
        return 0, given.parameter, 64 - BY_SIGNATURE[spelled].bits if spelled[0] == "i" else 0

    def record(recipe: TensorMapRecipe) -> Record:
        axes = [*zip(recipe.sizes, recipe.strides, recipe.box, strict=True)][::-1]
        padded = [*axes, *[(0, 0, 0)] * (_MOST_AXES - len(axes))]
        fields = tuple((number(size), number(stride), box) for size, stride, box in padded)
        return *driver_codes(recipe), recipe.item_bytes, recipe.base, len(axes), fields

    return tuple(map(record, metadata.gpu.tensor_maps))


def packed(record: Record | int) -> bytes:
    return b"".join(map(packed, record)) if isinstance(record, tuple) else struct.pack("Q", record % 2**64)


def initializer(record: Record | int) -> str:
    """In C."""
    return f"{{{', '.join(map(initializer, record))}}}" if isinstance(record, tuple) else str(int(record))
