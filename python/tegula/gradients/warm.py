"""Remembers the execution of each launch, so that one like it needs neither a plan nor a schedule."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tegula.arguments.dispatch import Dispatcher
from tegula.arguments.grids import resolve_grid
from tegula.arguments.placement import Placement
from tegula.frontend.dependencies import Watch
from tegula.gradients.executions import Execution, buffer_of
from tegula.language.host import TensorDescriptor
from tegula.runtime import JITFunction

if TYPE_CHECKING:
    from tegula.compiler import CompiledKernel

_MOST_LAUNCHES = 1024
_GRADIENTS = "$grads"


class _Launch(NamedTuple):
    execution: Execution
    placement: Placement
    arrays: Sequence[str]
    watches: Sequence[Watch]
    pinned: Any
    """The objects whose identities are in its key."""


class Call(NamedTuple):
    key: Any
    arguments: dict[str, Any]
    grads: Mapping[str, Any]
    pinned: Any


def _layout(value: Any) -> Any:
    """False for anything but an array that says how it is laid out."""
    if isinstance(value, TensorDescriptor):
        return False
    if (strides := getattr(value, "strides", None)) is not None:
        return value.shape, strides
    return hasattr(value, "stride") and (value.shape, value.stride())


class WarmLaunches:
    def __init__(self, forward: JITFunction[Any]) -> None:
        self._name, self._names = forward.__name__, forward.arg_names
        self._defaults = {each.name: each.default for each in forward.params if each.has_default}
        constants = [each.name for each in forward.params if each.is_constexpr]
        native = Dispatcher([*self._names, _GRADIENTS], lambda *_: None, constants, self._defaults).call
        self._fingerprint = getattr(native, "fingerprint", lambda *args, **kwargs: None)
        self._launches: dict[Any, _Launch] = {}

    def describe(
        self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grads: Any, wishes: Any
    ) -> Call | None:
        """Calls with one key have the same types, integers, layouts and overlaps."""
        found = isinstance(grads, dict) and self._fingerprint(
            *args, **kwargs, **{_GRADIENTS: tuple(grads.values())}
        )
        if not found:
            return None
        given = self._defaults | dict(zip(self._names, args, strict=False)) | dict(kwargs)
        if len(args) > len(self._names) or not given.keys() >= set(self._names):
            return None
        storages: dict[int, int] = {}
        places = tuple(
            (leaf[0] - leaf[1], leaf[2] - leaf[1], storages.setdefault(leaf[1], at))
            if isinstance(leaf, tuple)
            else isinstance(leaf, int) and leaf
            for at, leaf in enumerate(found[1])
        )
        arguments = {name: given[name] for name in self._names}
        layouts = tuple(map(_layout, (*arguments.values(), *grads.values())))
        key = found[0], places, layouts, tuple(grads), resolve_grid(grid, self._name, given), wishes
        return Call(key, arguments, grads, found[2])

    def remember(
        self,
        call: Call,
        execution: Execution,
        placement: Placement,
        arrays: Sequence[str],
        watches: Sequence[Watch],
    ) -> None:
        values = [*(call.arguments.get(name) for name in arrays), *call.grads.values()]
        if not all(
            map(_layout, values)
        ):  # Some lie in a tuple or behind an adapter, where the key cannot see.
            return
        storages = sorted({buffer_of(each).storage for each in values})
        if any(following[0] < storage[1] for storage, following in itertools.pairwise(storages)):
            return
        if len(self._launches) >= _MOST_LAUNCHES:
            self._launches.clear()
        self._launches[call.key] = _Launch(execution, placement, arrays, watches, call.pinned)

    def launch(self, call: Call) -> CompiledKernel | None:
        """None if no launch was like it."""
        if (found := self._launches.get(call.key)) is None or not all(
            watch.holds() for watch in found.watches
        ):
            return None
        placement = found.placement
        if placement.device is not None:
            streams = (buffer_of(call.arguments[name]).stream for name in found.arrays)
            placement = placement._replace(stream=next((each for each in streams if each is not None), None))
        return found.execution.run(call.arguments, call.arguments, call.grads, placement)
