"""The steps of Triton's launch, which libraries take one by one to compile ahead or to read its caches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from tegula import compiler
from tegula.arguments.binding import describe_argument
from tegula.arguments.parameters import KernelParam
from tegula.backends.interface import OPTION_NAMES
from tegula.compat.shims.compiler import BaseBackend, GPUTarget, make_backend
from tegula.compat.shims.driver import driver
from tegula.compat.shims.utilities import find_paths_if, get_iterable_path
from tegula.frontend.signature import Argument, Constant, Group, spell_argument
from tegula.runtime import JITFunction, LaunchPlan
from tegula.runtime.variants import variant_name


class _Specialization(list[tuple[Any, Any]]):
    """Triton's pair for each parameter. It cannot say which arrays overlap, so the plan goes with it."""

    plan: LaunchPlan


class _Signature(dict[str, Any]):
    plan: LaunchPlan


def _facts(argument: Argument, is_specialised: bool) -> Any:
    if isinstance(argument, Group):
        return tuple(_facts(item, is_specialised) for item in argument.items)
    if isinstance(argument, Constant):
        return argument.value
    if argument.is_one:
        return 1
    has_facts = is_specialised and argument.type[0] in "*iu" and argument.type != "u1"
    return ("D" if argument.divisibility > 1 else "") if has_facts else None


def _pair(parameter: KernelParam, argument: Argument) -> tuple[Any, Any]:
    return spell_argument(argument), _facts(argument, not parameter.do_not_specialize)


def native_specialize_impl(backend: Any, arg: Any, is_const: bool, specialize: bool, align: bool) -> Any:
    declared = inspect.Parameter("arg", inspect.Parameter.POSITIONAL_ONLY, annotation="const" * is_const)
    parameter = KernelParam(0, declared, not specialize, not align)
    return _pair(parameter, describe_argument(parameter, arg))


def create_function_from_signature(
    sig: inspect.Signature, kparams: Sequence[KernelParam], backend: Any
) -> Callable[..., Any]:
    def bind(*args: Any, **kwargs: Any) -> Any:
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in sig.parameters}
        bound = sig.bind(*args, **kwargs)
        bound.apply_defaults()
        pairs = [_pair(each, describe_argument(each, bound.arguments[each.name])) for each in kparams]
        return dict(bound.arguments), pairs, options

    return bind


def compute_cache_key(kernel_key_cache: Any, specialization: Sequence[Any], options: Any) -> str:
    if not isinstance(specialization, _Specialization):
        return f"{specialization}{options}"
    plan = specialization.plan
    return variant_name(plan.source.dependencies(), plan.target, plan.options)


def pack_args(
    function: JITFunction, backend: Any, kwargs: Any, bound_args: Any, specialization: Any, options: Any
) -> tuple[Any, ...]:
    """The options, and the signature, constants and attributes of an `ASTSource`."""
    types, facts = ([pair[side] for pair in specialization[: len(function.params)]] for side in (0, 1))
    signature = _Signature(zip(function.arg_names, types, strict=True))
    if isinstance(specialization, _Specialization):
        signature.plan = specialization.plan
        kwargs = vars(signature.plan.options)
    constant = find_paths_if(types, lambda _, spelled: spelled == "constexpr")
    aligned = find_paths_if(types, lambda path, _: path not in constant and get_iterable_path(facts, path))
    constants = {path: get_iterable_path(facts, path) for path in constant}
    attrs = {path: backend.parse_attr(get_iterable_path(facts, path)) for path in aligned}
    return backend.parse_options(kwargs), signature, constants, attrs


def source_for(fn: JITFunction, signature: Any, constexprs: Any = None, attrs: Any = None) -> Any:
    """`JITFunction.ASTSource`. From `_pack_args`, it is the very variant that the launch will look for."""
    if (
        (plan := getattr(signature, "plan", None))
        and plan.function is fn
        and signature == plan.source.signature
    ):
        return plan.source
    return compiler.ASTSource(fn, signature, constexprs, attrs)


class _Kernels(MutableMapping[str, Any]):
    """The variants of a function, and what a library has put beside them."""

    def __init__(self, function: JITFunction) -> None:
        self._function = function
        self._added: dict[str, Any] = {}

    def _all(self) -> dict[str, Any]:
        return self._added | self._function._kernels.by_name()

    def __getitem__(self, key: str) -> Any:
        return self._all()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __setitem__(self, key: str, kernel: Any) -> None:
        self._added[key] = kernel

    def __delitem__(self, key: str) -> None:
        self._function._kernels.remove(self[key])
        self._function._dispatcher.forget()
        self._added.pop(key, None)


class DeviceCache(NamedTuple):
    kernels: _Kernels
    keys: dict[Any, Any]
    target: GPUTarget
    backend: BaseBackend
    binder: Callable[..., Any]


def create_binder(function: JITFunction) -> DeviceCache:
    def bind(*args: Any, **kwargs: Any) -> Any:
        plan = function.plan(*args, **kwargs)
        pairs = _Specialization(_pair(each, plan.binding.signature[each.name]) for each in function.params)
        pairs.plan = plan
        options = {
            name: kwargs[name] for name in kwargs if name in OPTION_NAMES and name not in plan.arguments
        }
        return dict(plan.arguments), pairs, options

    target = driver.active.get_current_target()
    return DeviceCache(_Kernels(function), {}, target, make_backend(target), bind)


class DeviceCaches(MutableMapping[Any, DeviceCache]):
    """`JITFunction.device_caches`. A variant serves every device of its target, so each device shows all."""

    def __init__(self, function: JITFunction, given: Mapping[Any, Any] | None = None) -> None:
        self._function, self._made = function, dict(given or {})

    def _present(self) -> dict[Any, DeviceCache]:
        if not self._made and self._function._kernels.kernels():
            self[driver.active.get_current_device()]
        return self._made

    def __getitem__(self, device: Any) -> DeviceCache:
        if device not in self._made:
            self._made[device] = create_binder(self._function)
        return self._made[device]

    def __contains__(self, device: object) -> bool:
        return device in self._present()

    def get(self, device: Any, default: Any = None) -> Any:
        return self._present().get(device, default)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._present()))

    def __len__(self) -> int:
        return len(self._present())

    def __setitem__(self, device: Any, cache: DeviceCache) -> None:
        self._made[device] = cache

    def __delitem__(self, device: Any) -> None:
        del self._present()[device]
        self._function.clear_cache()
