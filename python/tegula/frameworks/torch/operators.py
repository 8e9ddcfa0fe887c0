"""`custom_op`: a function that launches kernels, as a `torch.library` operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tegula.errors import ArgumentError, LaunchError
from tegula.frameworks import torch_patches
from tegula.frameworks.torch.protection import OperatorWrites, protect
from tegula.runtime.interception import interceptor

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_autocast_rules: dict[str, torch.library.Library] = {}


def custom_op(
    name: str,
    *,
    mutates_args: Iterable[str] | None = None,
    autocast: bool | torch.dtype = False,
    autograd: bool = False,
) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Makes a function that launches kernels the PyTorch operator `name`, such as "library::softmax".

    The function needs type annotations. Its fake implementation is itself, with the launches left out.
    `mutates_args` names the arguments that it writes, and a write to any other is refused.
    Inside `torch.autocast`, floating-point inputs are converted to the region's type if `autocast` is True,
    or to `autocast` if that is a dtype. With `autograd`, its gradient is derived from its kernels
    and its other operations. Otherwise, add one with `register_autograd`.
    """
    if not isinstance(name, str):
        raise ArgumentError('custom_op needs a name: write @custom_op("library::name")')
    namespace, _, short_name = name.partition("::")
    if not (namespace.isidentifier() and short_name.isidentifier()):
        raise ArgumentError(f"an operator's name must look like 'library::name', but is {name!r}")
    if not isinstance(autocast, (bool, torch.dtype)):
        raise ArgumentError(f"autocast of {name} must be True, False or a dtype, but is {autocast!r}")
    declared = [mutates_args] if isinstance(mutates_args, str) else mutates_args

    def define(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        try:
            mutated = frozenset(_evidently_mutated(name, function) if declared is None else declared)
            schema = torch.library.infer_schema(function, mutates_args=mutated)
        except ValueError as error:
            raise ArgumentError(f"{name} cannot be an operator: {error}") from None
        if autograd and mutated:
            raise ArgumentError(
                f"{name} writes `{min(mutated)}`, and PyTorch gives no gradient to an operator that writes "
                "an argument. Write a clone of it, and return that"
            )
        body = _without_autocast(function) if autograd else function
        _autocast_rules.pop(name, None)
        torch_patches.our_operators.add(name)
        run = _checked(name, body, mutated, is_declared=declared is not None)
        operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
        operator.register_fake(_without_launches(body))
        if autograd:
            from tegula.frameworks.torch.backward import register_derived_gradient

            register_derived_gradient(name, operator, body, schema)
        if autocast:
            _autocast_rules[name] = library = torch.library.Library(namespace, "FRAGMENT")
            is_mutated = [each in mutated for each in inspect.signature(function).parameters]
            for device_type, key in _AUTOCAST_KEYS.items():
                rule = functools.partial(_run_autocast, operator, is_mutated, autocast, device_type)
                library.impl(short_name, rule, key)
        return functools.update_wrapper(operator, function, updated=())

    return define


def _evidently_mutated(name: str, function: Callable[..., Any]) -> list[str]:
    """Nothing, unless the function returns nothing: then it exists to write a tensor."""
    schema = torch._C.parse_schema(torch.library.infer_schema(function, mutates_args=(), op_name="f"))
    tensors = [] if schema.returns else [each.name for each in schema.arguments if "Tensor" in str(each.type)]
    if len(tensors) > 1:
        raise ArgumentError(
            f"{name} returns nothing, so say which of {', '.join(tensors)} it writes, as in "
            f"custom_op({name!r}, mutates_args=[{tensors[0]!r}]). PyTorch needs that before the first call"
        )
    return tensors


def _checked(
    name: str, function: Callable[..., Any], mutated: Collection[str], is_declared: bool
) -> Callable[..., Any]:
    parameters = list(inspect.signature(function).parameters)

    watches_operators = True

    def unknown(kernel: Any) -> None:
        if not is_declared:
            raise LaunchError(
                f"what {kernel.name} writes is unknown, because it makes pointers from integers or has "
                f"impure assembly. Give {name} its `mutates_args`, which is () if it changes no argument"
            )

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal watches_operators
        named = [
            (parameter, item)
            for parameter, value in zip(parameters, args, strict=False)
            for item in (value if isinstance(value, (list, tuple)) else (value,))
            if isinstance(item, torch.Tensor)
        ]

        def refuse(writer: Any, tensor: torch.Tensor) -> None:
            parameter = next(parameter for parameter, each in named if each is tensor)
            raise LaunchError(
                f"{writer if isinstance(writer, torch._ops.OpOverload) else writer.name} would write "
                f"`{parameter}`, but the schema of {name} says that it is left alone, and PyTorch relies on "
                f"that. Pass mutates_args={sorted({*mutated, parameter})}"
            )

        read = [tensor for parameter, tensor in named if parameter not in mutated]
        written = [tensor for parameter, tensor in named if parameter in mutated]
        with protect(read, written, refuse, unknown if read else None) as protection:
            if not watches_operators:
                return function(*args, **kwargs)
            with OperatorWrites(protection.check):
                result = function(*args, **kwargs)
        watches_operators = not is_declared  # It is slow, and one call shows most mistakes in a declaration.
        return result

    return run


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass runs it again outside the region, and must get the same."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return run


def _without_launches(function: Callable[..., Any]) -> Callable[..., Any]:
    """Launches fill tensors and never reshape them, so a function without them is its own shape rule."""

    def run(*args: Any, **kwargs: Any) -> Any:
        token = interceptor.set(lambda *args, **kwargs: None)
        try:
            return function(*args, **kwargs)
        finally:
            interceptor.reset(token)

    return run


def _run_autocast(
    operator: Callable[..., Any],
    is_mutated: list[bool],
    autocast: bool | torch.dtype,
    device_type: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    dtype = autocast if isinstance(autocast, torch.dtype) else torch.get_autocast_dtype(device_type)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and tensor.device.type == device_type else tensor

    # A write to a converted copy would be lost.
    converted = [
        value if is_written else tree_map_only(torch.Tensor, cast, value)
        for is_written, value in zip(is_mutated, args, strict=False)
    ]
    key = getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return operator(*converted, **kwargs)
