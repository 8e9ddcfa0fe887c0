"""Warm launches: remembers what Python did with a call, so that `lib/Runtime/Dispatch` can do it alone.

Native code decides nothing. It reduces a call to a fingerprint that is at least as fine as anything
that Python specialises on or checks, and looks that up. Whatever it has not seen goes to Python, as
does every call where nothing of ours is compiled.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tegula import hooks, settings
from tegula.arguments.adapters import adapt, is_mock
from tegula.arguments.binding import CONSTANT_KINDS, Binding, Value, as_value
from tegula.arguments.buffers import Unusable
from tegula.arguments.placement import Placement, stream_handle
from tegula.arguments.pointers import Address
from tegula.arguments.writes import announcement
from tegula.backends.interface import Buffer, Metadata
from tegula.frontend.dependencies import MISSING, Dependencies, Watch
from tegula.frontend.signature import BOUNDS
from tegula.interrupts import uninterrupted
from tegula.language.constants import constexpr

SlowPath: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_TABLE_LIMIT = 4096
_SLOT_TYPES = {
    **{"u1": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I"},
    **{"i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"},
}


class _Route(NamedTuple):
    plan: tuple[Any, ...]
    """`Dispatch.h` lists its fields."""
    raise_failure: Callable[[Any], None]
    conditions: tuple[Watch, ...]


def present_state() -> tuple[Watch, ...]:
    """Holds while no setting changes and no hook wants to see or change anything."""
    chains = hooks.before_launch, hooks.after_launch, hooks.edit_stages
    sources = settings.refresh()
    unassigned = Watch(vars(settings), "revision", settings.revision)
    return unassigned, *sources, *(Watch(chain.calls) for chain in chains)


def _resolve(value: Any) -> Any:
    """What native code cannot tell from a value's type."""
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter, np.ndarray):  # An array's base may be one.
        _register_tensors(torch)
    value = adapt(value)
    if isinstance(value, (*CONSTANT_KINDS, tuple)) and not isinstance(value, Buffer):
        return value
    resolved = as_value(value)
    if isinstance(resolved, Buffer) and is_mock(resolved):
        raise Unusable("has no memory")
    if isinstance(resolved, Address):
        raise Unusable("has an element type that a fingerprint of its number would leave out")
    return resolved


@functools.cache
def _register_tensors(torch: Any) -> None:
    """DLPack does not describe a tensor's storage, but PyTorch's stable C interface does."""
    library = ctypes.CDLL(torch._C.__file__)
    is_negated = library["_ZN2at6native6is_negERKNS_6TensorE"]  # Through Python it costs a tenth of a launch.
    functions = library.aoti_torch_get_storage_offset, library.aoti_torch_get_storage_size, is_negated
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    # They take the address of an `at::Tensor`, which is the word of the Python object that holds `_cdata`.
    probe, word = torch.Tensor(), ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * (torch._C.TensorBase.__basicsize__ // word)).from_address(id(probe))
    handle_offset = word * list(words).index(probe._cdata)
    for kind in (torch.Tensor, torch.nn.Parameter):
        exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
        _native().register_exchange(kind, exchange, *addresses, handle_offset)


@functools.cache
@uninterrupted
def _native() -> Any:
    try:
        module = importlib.import_module("tegula._native._runtime")
    except ImportError:
        return None
    module.configure_dispatch(
        np.ndarray, np.generic, constexpr, Buffer, CONSTANT_KINDS, _resolve, stream_handle, MISSING
    )
    # A child may have other CPUs than its parent had, and has none of its CUDA contexts.
    os.register_at_fork(after_in_child=settings.note_change)
    return module


def tensor_layouts(torch: Any) -> Callable[[dict[str, Any], bool], bytes | None]:
    """`layoutsOf` of Dispatch.h. With no native module, it knows no tensor."""
    if _native() is None:
        return lambda arrays, refuses_gradients: None
    _register_tensors(torch)
    return _native().layouts_of


class Dispatcher:
    """`call(grid, *args, **kwargs)` does what `slow(grid, args, kwargs)` does.

    The parameters `by_value` count by their exact values. With `inner` it stands for a wrapper, which
    adds keywords that are `computed` or remembered, and forwards.
    """

    def __init__(
        self,
        names: Sequence[str],
        slow: SlowPath,
        by_value: Collection[str] = (),
        defaults: Mapping[str, Any] | None = None,
        takes_stream: bool = False,
        inner: Dispatcher | None = None,
        computed: Mapping[str, Callable[[dict[str, Any]], Any]] | None = None,
    ) -> None:
        self.names, self.by_value, self.defaults = tuple(map(sys.intern, names)), by_value, defaults or {}
        self._table: dict[bytes, tuple[Any, ...]] = {}
        self.call: Any
        self.bind: Callable[[Any], Callable[..., Any]]
        if _native() is None:
            self.call = lambda grid, /, *args, **kwargs: slow(grid, args, kwargs)
            self.bind = functools.partial(functools.partial, self.call)
            return
        self.call = _native().Dispatcher(
            self.names,
            {name: position for position, name in enumerate(self.names)},
            bytes(name in by_value for name in self.names),
            tuple(self.defaults.get(name, MISSING) for name in self.names),
            slow,
            self._table,
            inner and inner.call,
            None if computed is None else tuple(computed.items()),
            takes_stream,
        )
        self.bind = self.call.bind

    def forget(self) -> None:
        self._table.clear()

    def remember_launch(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kernel: Any,
        binding: Binding,
        placement: Placement,
        watches: Sequence[Watch],
        implied: Mapping[str, Any] | None = None,
    ) -> None:
        """Calls like this one launch `kernel` while `watches` hold. A grid function also sees `implied`."""
        metadata = kernel.metadata
        own = [each for each in metadata.parameters if not each.name.startswith(BOUNDS)]
        types = ["P" if each.type[0] == "*" else _SLOT_TYPES.get(each.type, "") for each in own]
        if not all(types) or len(types) != len(binding.values) or not kernel.is_loaded:
            return
        if settings.python_dispatch or _native() is None or not all(watch.holds() for watch in watches):
            return
        if found := _route(kernel.launcher, metadata, binding, placement):
            *route, conditions = found
            watches = (*watches, *conditions)
            writes = announcement(metadata, binding.values)
            letters = "".join(types) + "+" * (len(own) < len(metadata.parameters))
            action = kernel, letters.encode(), *route, implied or None, writes
            self._remember(args, kwargs, watches, action, binding.values)

    def remember_keywords(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        added: Mapping[str, Any],
        owner: Any,
        notes: Mapping[str, Any],
        watches: Sequence[Watch],
    ) -> None:
        if not settings.python_dispatch and _native() is not None:
            self._remember(args, kwargs, watches, (dict(added), vars(owner), dict(notes)))

    def _remember(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        watches: Sequence[Watch],
        action: tuple[Any, ...],
        passed: Sequence[Value] | None = None,
    ) -> None:
        found = self.call.fingerprint(*args, **kwargs)
        if found is None or (passed is not None and not _agree(found[1], passed)):
            return
        key, _, pinned = found
        # An object counts by its identity, so what is inside it must be watched.
        objects = [each for each in pinned if not isinstance(each, (*CONSTANT_KINDS, bool, type, enum.Enum))]
        if any(type(each).__hash__ is None or hasattr(each, "__dlpack__") for each in objects):
            return
        if objects:
            watches = (*watches, *Dependencies(*objects).watches)
        if len(self._table) >= _TABLE_LIMIT:
            self._table.clear()
        self._table[key] = (tuple(watches), *action, pinned)


def _agree(seen: Sequence[Any], passed: Sequence[Value]) -> bool:
    """An adapter or a grid function may have changed the arguments since Python specialised on them."""
    return len(seen) == len(passed) and all(
        found == (value.address, *value.storage)
        if isinstance(value, Buffer)
        else type(value) is not int or found == value
        for found, value in zip(seen, passed, strict=True)
    )


def _route(launcher: Any, metadata: Metadata, binding: Binding, placement: Placement) -> _Route | None:
    """None if the launcher has work that only Python does."""
    if metadata.target.backend == "cpu":
        from tegula.backends.faults import fault_error

        def raise_fault(record: Sequence[int]) -> None:
            raise fault_error(metadata, record)

        threads = settings.num_threads or _native().default_thread_count()
        return _Route((*launcher.native_kernel, threads), raise_fault, ())
    if not metadata.target.is_gpu or settings.warn_low_occupancy:
        return None
    if binding.has_pinned:  # Native code cannot tell pinned memory from the rest.
        return None
    devices = {buffer.device for _, buffer in binding.buffers()}
    is_resident = None not in devices if devices else settings.target is None
    if not is_resident or (found := launcher.warm_plan(placement.device)) is None:
        return None
    from tegula.cuda import driver

    return _Route(found[0], functools.partial(driver.check, "cuLaunchKernelEx"), tuple(found[1]))
