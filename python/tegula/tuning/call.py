"""A launch whose config is still open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tegula.arguments import Unusable, as_buffer, place
from tegula.arguments.adapters import adapt
from tegula.arguments.placement import map_to_device
from tegula.backends.interface import OPTION_NAMES, Buffer
from tegula.errors import ArgumentError
from tegula.runtime import JITFunction
from tegula.tuning.config import Config


class TunedCall:
    def __init__(
        self,
        kernel: JITFunction,
        keys: Sequence[str],
        grid: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.kernel, self.grid, self.args, self.kwargs = kernel, grid, args, kwargs
        self.positional = dict(zip(kernel.arg_names, args, strict=False))
        self.arguments = self.positional | kwargs
        self.described: set[str] = set()
        """The arrays behind tensor descriptors."""
        present = [name for name in kernel.arg_names if name in self.arguments]
        self.buffers = dict(pair for name in present for pair in self._buffers_in(name, self.arguments[name]))
        self.buffers |= map_to_device(self.buffers)
        self.placement = place(kernel.__name__, self.buffers.items())
        # As in Triton, a key that names no argument of this launch counts for nothing.
        keyed = [name for name in keys if name in self.arguments]
        self.key_by_name = {name: _key_value(self.arguments[name]) for name in keyed}
        self.keyed_by_plain_values = all(self.key_by_name[name] is self.arguments[name] for name in keyed)
        self.dtypes = {name: buffer.dtype for name, buffer in self.buffers.items()}
        self.key = (
            *self.key_by_name.values(),
            *self.dtypes.values(),
            self.placement.target,
            self.placement.device,
        )

    @property
    def tritons_key(self) -> tuple[Any, ...]:
        """Under which a library puts a config of its own into a tuner's `cache`."""
        typed = (value for name, value in self.arguments.items() if name in self.kernel.arg_names)
        return (*self.key_by_name.values(), *(str(each.dtype) for each in typed if hasattr(each, "dtype")))

    def _buffers_in(self, name: str, value: Any) -> Iterator[tuple[str, Buffer]]:
        if hasattr(value, "block_shape"):
            self.described.add(f"{name}[0]")
        value = adapt(value)
        if isinstance(value, Buffer):
            yield name, value
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                yield from self._buffers_in(f"{name}[{index}]", item)
        elif not isinstance(value, (int, float, str, type(None))):
            try:
                buffer = as_buffer(value)
            except Unusable as reason:
                raise ArgumentError(f"argument `{name}` of {self.kernel.__name__} {reason}") from None
            if buffer is not None:
                yield name, buffer

    def is_captured(self, stream: int | None) -> bool:
        """Whether a graph is capturing the stream that it would run on."""
        if not self.placement.target.is_gpu:
            return False
        from tegula.tuning import gpu

        return gpu.is_capturing(gpu.ordinal(self.placement.device), stream)

    def extended_by(self, config: Config) -> dict[str, Any]:
        """The keywords of the launch. An option that the caller gave, such as `num_warps`, stands."""
        given = {name: value for name, value in self.kwargs.items() if name in OPTION_NAMES}
        return self.kwargs | config.all_kwargs() | given


def _key_value(value: Any) -> Any:
    """An array counts by its shape."""
    if isinstance(value, (tuple, list)):
        items = tuple(map(_key_value, value))
        unchanged = isinstance(value, tuple) and all(a is b for a, b in zip(items, value, strict=True))
        return value if unchanged else items
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return tuple(value.shape)
    return value
