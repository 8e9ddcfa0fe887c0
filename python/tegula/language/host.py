"""What a launch prepares on the host: sizes, and tensor descriptors."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tegula.errors import ArgumentError
from tegula.language import division
from tegula.language.constants import constexpr
from tegula.language.tiles import static_value
from tegula.language.tracing import also_on_host

_ALIGNMENT = 16


@also_on_host
def cdiv(x: Any, y: Any) -> Any:
    """`x / y`, rounded up. It is `tl.cdiv`, with the names that Triton gives the host's parameters."""
    return -(-x // y) if type(x) is int and type(y) is int else division.cdiv(x, y)


@also_on_host
def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`; 0 for 0. It also works on constants in kernels."""
    if type(n) is int:
        return 1 << (n - 1).bit_length() if n > 0 else 0
    # Comparisons alone, so that a framework's symbolic size is pinned to a range and not to one value.
    n, power = static_value(n), 1
    if not n > 0:
        return 0
    if isinstance(n, float):
        raise TypeError(f"next_power_of_2 needs an integer, but got {n}")
    while power < n:
        power *= 2
    return power


class DescriptorParts(NamedTuple):
    """A `TensorDescriptor` as launch arguments. The kernel sees a `tl.tensor_descriptor`."""

    base: Any
    shape: Any
    strides: Any
    block_shape: Any
    padding: Any
    round_f32_to_tf32: Any


@dataclass
class TensorDescriptor:
    """An array and a block shape, passed to a kernel as one argument. Sizes and strides are in elements."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        # Checking would fix symbolic sizes, and needs an address. The launch checks again.
        if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling():
            self.parts()

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> TensorDescriptor:
        """Describes the whole of a PyTorch tensor, or of an array with NumPy's `shape` and `strides`."""
        if hasattr(tensor, "stride"):
            strides = tensor.stride()
        else:
            strides = [stride // tensor.dtype.itemsize for stride in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding, round_f32_to_tf32)

    def parts(self) -> DescriptorParts:
        """Checked at each launch, since tuning hooks change a descriptor in place."""
        shape, strides, block = (
            tuple(map(operator.index, each)) for each in (self.shape, self.strides, self.block_shape)
        )
        if not shape or len({len(shape), len(strides), len(block)}) > 1:
            _refuse(f"as many sizes, strides and block sizes, but got {shape}, {strides} and {block}")
        if min(shape) < 1 or max(shape) >= 1 << 31 or min(block) < 1:
            _refuse(f"positive sizes under 2**31, but got {shape} with blocks of {block}")
        if strides[-1] != 1 or any(stride * self.base.dtype.itemsize % _ALIGNMENT for stride in strides[:-1]):
            _refuse(
                f"a last stride of 1, and others that are multiples of {_ALIGNMENT} bytes, but got {strides}"
            )
        if _address(self.base) % _ALIGNMENT:
            _refuse(f"an array whose address is a multiple of {_ALIGNMENT}")
        if self.padding not in ("zero", "nan"):
            _refuse(f'a padding of "zero" or "nan", but got {self.padding!r}')
        options = map(constexpr, (block, self.padding, bool(self.round_f32_to_tf32)))
        return DescriptorParts(self.base, shape, strides, *options)


def _refuse(needs: str) -> None:
    raise ArgumentError(f"a TensorDescriptor needs {needs}")


def _address(array: Any) -> int:
    """Zero for an array with no memory yet, as a framework makes while it traces."""
    if hasattr(array, "data_ptr"):
        return 0 if type(array).__name__ in ("FakeTensor", "FunctionalTensor") else int(array.data_ptr())
    interface = getattr(array, "__cuda_array_interface__", None) or getattr(
        array, "__array_interface__", None
    )
    return int(interface["data"][0]) if interface else 0
