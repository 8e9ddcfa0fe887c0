"""Runs a function so that PyTorch's autograd sees its launches, each as one operation with a derived
gradient.

A launch's node takes the *roots* of its tensors: those that they are views of. So a gradient has the layout
of a whole root, and views overlap in it as they do in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tegula import gradients
from tegula.arguments.buffers import as_buffer
from tegula.arguments.writes import write_check
from tegula.backends.interface import Buffer
from tegula.errors import LaunchError
from tegula.gradients.schedules import is_float
from tegula.runtime.interception import interceptor

_NEEDS_NO_VALUES = "view", "view_as", "transpose", "permute", "squeeze", "unsqueeze", "size", "stride", "dim"
_WRITES_FIRST = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


def _root_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class _Launch:
    def __init__(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.plan = gradients.grad(kernel).plan_for(grid, args, kwargs)
        forward = self.plan.forward
        self._sizes, effects = forward.sizes(grid), forward.effects()[0]
        self.tensors = {
            name: x.owner for name, x in forward.buffers.items() if isinstance(x.owner, torch.Tensor)
        }
        self.read = [each.name for each in effects if each.read and each.name in self.tensors]
        self.written = [each.name for each in effects if each.written and each.name in self.tensors]
        self._floats = [
            name
            for name in dict.fromkeys(self.written + self.read)
            if self.tensors[name].is_floating_point() and is_float(forward.buffers[name])
        ]
        self.roots = list({id(root): root for root in map(self._root, self._floats)}.values())
        """The written ones first."""
        self.written_roots = self.roots[
            : len({id(self._root(name)) for name in self._floats if name in self.written})
        ]
        self._versions = {name: self.tensors[name]._version for name in self.read}
        self._saved: dict[str, Buffer] = {}

    def _root(self, name: str) -> torch.Tensor:
        return _root_of(self.tensors[name])

    def save(self, doomed: torch.Tensor, copy: Callable[[], torch.UntypedStorage]) -> None:
        """Before a write to the storage of `doomed`."""
        sharing = [
            name for name, tensor in self.tensors.items() if _storage_of(tensor) == _storage_of(doomed)
        ]
        if any(name in self.read and name not in self._saved for name in sharing):
            for name in sharing:  # The written ones too, so that they overlap as before.
                buffer, shift = self.plan.forward.buffers[name], copy().data_ptr() - _storage_of(doomed)
                extent, storage = (
                    (low + shift, high + shift) for low, high in (buffer.extent, buffer.storage)
                )
                self._saved[name] = buffer._replace(
                    address=buffer.address + shift, extent=extent, storage=storage, owner=copy()
                )

    def _gradient_of(
        self, root: torch.Tensor, incoming: torch.Tensor | None, is_needed: bool
    ) -> torch.Tensor | None:
        names = [name for name in self._floats if self._root(name) is root]
        if incoming is None and not is_needed:
            return None
        if (
            incoming is not None
            and not is_needed
            and incoming.stride() == root.stride()
            and not set(names) & {*self.read}
        ):
            return incoming  # The derived kernel only reads it.
        gradient = torch.empty_strided(root.shape, root.stride(), dtype=root.dtype, device=root.device)
        if names[0] in self.written:
            self.plan.cleared += names if is_needed else ()
        elif (
            len(names) == 1
            and self.tensors[names[0]].shape.numel() == root.numel()
            and self.tensors[names[0]].is_contiguous()
        ):
            self.plan.overwritten += names
            return gradient
        return gradient.zero_() if incoming is None else gradient.copy_(incoming)

    def pull_back(self, incoming: Sequence[Any], needed: Sequence[bool]) -> list[torch.Tensor | None]:
        if all(each is None for each in incoming):
            return [None] * len(needed)
        for name, version in self._versions.items():
            if name not in self._saved and self.tensors[name]._version != version:
                raise LaunchError(
                    f"the gradient of {self.plan.forward.function.__name__} needs `{name}`, which an "
                    "operation has changed in place since. Give that operation a result of its own"
                )
        padded = [*incoming, *[None] * (len(needed) - len(incoming))]
        found = list(map(self._gradient_of, self.roots, padded, needed))
        whole = dict(zip(map(id, self.roots), found, strict=True))
        for name in self._floats:
            tensor, root = self.tensors[name], self._root(name)
            if (gradient := whole[id(root)]) is not None:
                offset = gradient.storage_offset() + tensor.storage_offset() - root.storage_offset()
                self.plan.gradients[name] = as_buffer(
                    gradient.as_strided(tensor.shape, tensor.stride(), offset)
                )  # type: ignore[assignment]
        self.plan.replace_arrays(self._saved)
        self.plan.launch(self._sizes)
        return [gradient if is_needed else None for gradient, is_needed in zip(found, needed, strict=True)]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: _Launch, *roots: torch.Tensor) -> Any:
        ctx.launch = launch
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*launch.written_roots)
        return tuple(launch.written_roots)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, *ctx.launch.pull_back(incoming, ctx.needs_input_grad[1:])


class _Recorder(TorchFunctionMode):
    """A launch waits until something may look at its results. So the last one, which no gradient needs, never
    runs."""

    def __init__(self, operator_name: str) -> None:
        super().__init__()
        self._operator_name = operator_name
        self._waiting: Callable[[], Any] | None = None
        self.launches: list[_Launch] = []

    def _catch_up(self) -> None:
        run, self._waiting = self._waiting, None
        if run is not None:
            with _intercepting(None), torch.no_grad():
                run()

    def _save_before_write(self, doomed: Any) -> None:
        if isinstance(doomed, torch.Tensor):
            copy = functools.cache(lambda: doomed.untyped_storage().clone())
            for launch in self.launches:
                launch.save(doomed, copy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _NEEDS_NO_VALUES and func != torch.Tensor.shape.__get__:
            self._catch_up()
        if args and (name in _WRITES_FIRST or (name.endswith("_") and not name.endswith("__"))):
            self._save_before_write(args[0])
        with _intercepting(None):  # Another operator's launches are its own affair.
            return func(*args, **kwargs or {})

    def launch(self, kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        with torch._C.DisableTorchFunction(), _intercepting(None):
            self._catch_up()
            launch = _Launch(kernel, grid, args, kwargs)
            if (
                torch.is_grad_enabled()
                and launch.written_roots
                and any(x.requires_grad for x in launch.roots)
            ):
                self.launches.append(launch)
                _Node.apply(launch, *launch.roots)
            for name in launch.written:
                self._save_before_write(launch.tensors[name])
            self._waiting = functools.partial(kernel[grid], *args, **kwargs)
            if not torch.is_grad_enabled():  # As in an `autograd.Function`, whose caller expects the results.
                self._catch_up()

    def check_write(self, kernel: Any, tensors: Sequence[torch.Tensor]) -> None:
        if torch.is_grad_enabled():
            raise LaunchError(
                f"{self._operator_name} has a derived gradient, so it must launch {kernel.name} as "
                "`kernel[grid](...)`, and not compiled or through `run`"
            )


@contextmanager
def _intercepting(recorder: _Recorder | None) -> Iterator[None]:
    tokens = interceptor.set(recorder and recorder.launch), write_check.set(recorder and recorder.check_write)
    try:
        yield
    finally:
        interceptor.reset(tokens[0])
        write_check.reset(tokens[1])


def pull_back(
    operator_name: str, run: Callable[[], Any], inputs: Sequence[torch.Tensor], incoming: Sequence[Any]
) -> Sequence[torch.Tensor | None]:
    """The gradients of `inputs`, given those of the tensors that `run` returns."""
    recorder = _Recorder(operator_name)
    try:
        with torch.enable_grad(), _intercepting(recorder), recorder:
            results = [each for each in tree_leaves(run()) if isinstance(each, torch.Tensor)]
        pairs = [
            (x, given)
            for x, given in zip(results, incoming, strict=True)
            if given is not None and x.requires_grad
        ]
        if not pairs:
            return [None] * len(inputs)
        outputs, given = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, inputs, given, allow_unused=True))
    finally:
        for launch in recorder.launches:  # A launch holds its outputs, and they hold its node.
            vars(launch).clear()
