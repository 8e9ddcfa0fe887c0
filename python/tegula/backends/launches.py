"""How compiled code is called: the descriptions that a back end leaves in a kernel's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tegula.elements import BY_MLIR_NAME


@dataclass(frozen=True)
class CpuLaunch:
    """`include/tegula/Runtime/abi.h` states how the entry is called."""

    entry: str
    scratch_bytes: int
    """For each thread."""
    triple: str
    features: list[str]
    may_wait: bool = False
    """Whether a program may wait for another."""


@dataclass(frozen=True)
class Passed:
    """The value that a launch passes for the parameter at this position."""

    parameter: int


HostNumber: TypeAlias = int | Passed


@dataclass(frozen=True)
class TensorMapRecipe:
    """How a launch makes a tensor map from its arguments. Axes go from the outermost in."""

    base: int
    """The position of the pointer among the parameters."""
    sizes: tuple[HostNumber, ...]
    strides: tuple[HostNumber, ...]
    """In elements."""
    box: tuple[int, ...]
    element: str
    """As MLIR spells it."""
    swizzle: int
    """Its width in bytes, or 0."""
    fill: str
    """What a load finds out of bounds: "zero" or "nan"."""

    @property
    def item_bytes(self) -> int:
        return BY_MLIR_NAME[self.element].size

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> TensorMapRecipe:
        numbers: dict[str, Any] = {
            key: tuple(each if isinstance(each, int) else Passed(**each) for each in fields[key])
            for key in ("sizes", "strides", "box")
        }
        return cls(**{**fields, **numbers})


@dataclass(frozen=True)
class GpuLaunch:
    """What every launcher follows: Python's, the warm path, the XLA handler and exported C.

    The kernel takes its own parameters, then each of `tensor_maps` by value, then the address of its
    scratch memory if it has any, then the address of a zeroed fault record if it has one.
    """

    threads: int
    """Of a block."""
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    scratch_bytes: int = 0
    """Of global memory, for each program."""
    has_fault_record: bool = False
    cooperative: bool = False
    cluster: tuple[int, int, int] = (1, 1, 1)
    """The blocks of one program, along each axis of the grid."""
    dependent: bool = False
    """Whether it may start before the launch ahead of it in its stream has ended."""


def launch_from_json(fields: Mapping[str, Any]) -> CpuLaunch | GpuLaunch:
    if "entry" in fields:
        return CpuLaunch(**fields)
    tensor_maps = tuple(map(TensorMapRecipe.from_json, fields["tensor_maps"]))
    return GpuLaunch(**{**fields, "tensor_maps": tensor_maps, "cluster": tuple(fields["cluster"])})


@dataclass(frozen=True)
class FaultSite:
    """A run-time check. A fault record names it by its position, from 1."""

    message: str
    file: str
    line: int
    shape: list[int]
    has_detail: bool
