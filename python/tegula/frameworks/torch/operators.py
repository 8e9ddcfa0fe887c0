"""`custom_op`: a function that launches kernels, as a `torch.library` operator."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.utils._pytree import tree_map, tree_map_only

from tegula.compat.torch_effects import name_arguments
from tegula.compiler import CompiledKernel
from tegula.errors import ArgumentError, TegulaError
from tegula.frameworks.torch import mutation

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_settling = threading.RLock()


class KernelOp(CustomOpDef):
    """What `custom_op` returns: PyTorch's own operator object, with all its `register_` methods.

    A schema must say what is mutated before any argument is known, but effects belong to a kernel compiled
    for arguments. So without `mutates_args` the operator starts with a likely schema, and its first call
    settles it. Every launch is then checked against the schema.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        mutates_args: Iterable[str] | None,
        autocast: bool | torch.dtype,
    ) -> None:
        namespace, _, short_name = name.partition("::")
        if not (namespace.isidentifier() and short_name.isidentifier()):
            raise ArgumentError(f"an operator's name must look like 'library::name', but is {name!r}")
        if not isinstance(autocast, (bool, torch.dtype)):
            raise ArgumentError(f"autocast of {name} must be True, False or a dtype, but is {autocast!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._parameters = list(inspect.signature(function).parameters)
        self._autocast = autocast
        self._declared = self._settled = mutates_args is not None
        if mutates_args is None:
            mutates_args = _likely_mutated(function)
        self._define(name, frozenset([mutates_args] if isinstance(mutates_args, str) else mutates_args))
        self.register_fake(self._run_without_launches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not self._declared:
                _settle_in_dynamo(self._qualname, args, kwargs)
        elif not self._settled:
            self._settle(args, kwargs)
        return self._opoverload(*args, **kwargs)

    def _define(self, name: str, mutated: frozenset[str]) -> None:
        try:
            schema = torch.library.infer_schema(self._function, mutates_args=mutated)
        except ValueError as error:
            raise ArgumentError(f"{name} cannot be an operator: {error}") from None
        self._mutated = mutated
        super().__init__(*name.split("::"), schema, self._function)
        self.register_kernel(None, self._run)
        if self._autocast:
            for device_type, key in _AUTOCAST_KEYS.items():
                self._lib.impl(self._name, functools.partial(self._run_autocast, device_type), key)

    def _settle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _settling:
            if self._settled:
                return
            try:
                mutated = mutation.find_mutated(self._qualname, self._function, args, kwargs)
            except TegulaError:
                raise
            except Exception:
                # Either the function needs its tensors' values, and the check of each launch must do,
                # or the arguments are wrong, and the real call is about to say why.
                return
            if mutated != self._mutated:
                self._redefine(mutated)
            self._settled = True

    def _redefine(self, mutated: frozenset[str]) -> None:
        old = dict(vars(self))
        if mutated and self._backward_fn:
            raise ArgumentError(
                f"{self._qualname} has a backward function, so PyTorch does not let it write `{min(mutated)}`"
            )
        overload = self._opoverload
        self._define(self._qualname, mutated)
        for attribute in ("_abstract_fn", "_backward_fn", "_setup_context_fn"):
            setattr(self, attribute, old[attribute])
        if old["_vmap_fn"]:
            self.register_vmap(old["_vmap_fn"])
        for device_type, kernel in old["_backend_fns"].items():
            if device_type is not None:
                self.register_kernel(device_type, kernel)
        for dispatch_class, rule in old["_torch_dispatch_fns"].items():
            self.register_torch_dispatch(dispatch_class, rule)
        for device_type, dtype in old["_autocast_dtype"].items():
            self.register_autocast(device_type, dtype)
        # Whoever took `torch.ops.library.name` earlier would otherwise hold an operator that is gone.
        overload.overloadpacket.__dict__.update(vars(self._opoverload.overloadpacket))
        overload.__dict__.update(vars(self._opoverload))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(self._parameters, args, strict=False))

        def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel:
            compiled = kernel.run(*args, grid=grid, warmup=False, **kwargs)
            if not (self._declared or compiled.metadata.effects_known):
                raise mutation.unknown_effects(self._qualname, compiled)
            launched = name_arguments(kernel, args, kwargs)
            mutation.check_launch(self._qualname, self._mutated, compiled, launched, inputs)
            return compiled

        result = mutation.call_intercepted(launch, self._function, *args, **kwargs)
        self._settled = True
        return result

    def _run_without_launches(self, *args: Any, **kwargs: Any) -> Any:
        self._settled = True  # A graph now holds this schema.
        return mutation.call_intercepted(mutation.drop_launch, self._function, *args, **kwargs)

    def _run_autocast(self, device_type: str, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type) if self._autocast is True else self._autocast

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
            return tensor.to(dtype) if eligible and tensor.device.type == device_type else tensor

        # A write to a converted copy would be lost.
        converted = [
            value if name in self._mutated else tree_map_only(torch.Tensor, cast, value)
            for name, value in zip(self._parameters, args, strict=False)
        ]
        key = getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type])
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return self._opoverload(*converted, **kwargs)


def _likely_mutated(function: Callable[..., Any]) -> list[str]:
    """Nothing, unless the function returns nothing: then it exists to write some of its tensors."""
    try:
        schema = torch._C.parse_schema(torch.library.infer_schema(function, mutates_args=(), op_name="f"))
    except ValueError:
        return []  # Defining the operator reports this.
    return [] if schema.returns else [each.name for each in schema.arguments if "Tensor" in str(each.type)]


def _settle_in_dynamo(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Dynamo traces this function, and runs `_settle_traced_call` for real when it gets here."""
    from torch._dynamo.comptime import comptime

    comptime(_settle_traced_call)


def _settle_traced_call(frame: Any) -> None:
    def example(value: Any) -> Any:
        return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value

    args, kwargs = (tree_map(example, frame.get_local(name).as_proxy()) for name in ("args", "kwargs"))
    OPDEFS[frame.get_local("name").as_python_constant()]._settle(args, kwargs)


def custom_op(
    name: str, *, mutates_args: Iterable[str] | None = None, autocast: bool | torch.dtype = False
) -> Callable[[Callable[..., Any]], KernelOp]:
    """Makes a function that launches kernels the PyTorch operator `name`, such as "library::softmax".

    The function needs type annotations. Its fake implementation is itself, with the launches left out.
    `mutates_args` names the arguments that it writes; by default the effects analysis finds them.
    Inside `torch.autocast`, floating-point inputs are converted to the region's type if `autocast` is True,
    or to `autocast` if that is a dtype. Add a gradient with `register_autograd`.
    """
    if not isinstance(name, str):
        raise ArgumentError('custom_op needs a name: write @custom_op("library::name")')
    return lambda function: KernelOp(name, function, mutates_args, autocast)
