"""What a launch is given: arrays of any framework, numbers, grids, and where they make it run."""

from tegula.arguments.adapters import MockTensor, TensorWrapper, register_adapter, reinterpret
from tegula.arguments.buffers import Unusable, as_buffer
from tegula.arguments.grids import resolve_grid
from tegula.arguments.placement import Placement, place

__all__ = [
    "MockTensor",
    "Placement",
    "TensorWrapper",
    "Unusable",
    "as_buffer",
    "place",
    "register_adapter",
    "reinterpret",
    "resolve_grid",
]
