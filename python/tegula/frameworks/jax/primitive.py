"""The JAX primitive of a kernel call, and its rules."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tegula import settings
from tegula.errors import ArgumentError
from tegula.frameworks.jax import eager, native
from tegula.frameworks.jax.description import Array, KernelCall

kernel_call_p = Primitive("tegula_kernel_call")
kernel_call_p.multiple_results = True


def gpu_ordinals() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]


@functools.lru_cache(maxsize=1024)
def _jitted(call: KernelCall) -> Callable[..., Any]:
    return jax.jit(functools.partial(kernel_call_p.bind, call=call))


@kernel_call_p.def_impl
def _run_eagerly(*operands: Any, call: KernelCall) -> Any:
    if settings.target not in (None, platform := "cuda" if _on_gpu(operands) else "cpu"):
        general, numbers = eager.with_ticket(call)
    else:
        general, numbers = eager.with_numbers(
            call, f"cuda:{gpu_ordinals()[0]}" if platform == "cuda" else "cpu"
        )
    with jax.disable_jit(False):
        return _jitted(general)(*operands, *numbers)


def _on_gpu(operands: Sequence[Any]) -> bool:
    """Where `jax.jit` will run a function of these."""
    committed = (
        device for x in operands if isinstance(x, jax.Array) and x.committed for device in x.devices()
    )
    place = next(committed, jax.config.jax_default_device or jax.default_backend())
    return getattr(place, "platform", place) in ("gpu", "cuda")


@kernel_call_p.def_abstract_eval
def _result_types(*operands: Any, call: KernelCall) -> list[Any]:
    # Under `shard_map`, a result differs between devices wherever any operand does.
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    placement = {
        "sharding": jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()),
        "manual_axis_type": jax.sharding.ManualAxisType(varying=varying),
    }
    return [jax.core.ShapedArray(call.shape_of(array), array.dtype, **placement) for array in call.results]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: KernelCall) -> tuple[Any, list[int]]:
    """The handler launches the grid for each item. An input that is not mapped is shared, and not copied."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    in_place = {array.operand for array in call.results}
    leading = [
        jnp.moveaxis(operand, axis, 0) if axis is not None
        else jnp.broadcast_to(operand, (size, *operand.shape)) if index in in_place
        else operand
        for index, (operand, axis) in enumerate(pairs)
    ]  # fmt: skip
    mapped = tuple(axis is not None or index in in_place for index, axis in enumerate(axes))
    call = dataclasses.replace(call, batch=(size, *call.batch), mapped=(mapped, *call.mapped))
    return kernel_call_p.bind(*leading, call=call), [0] * len(call.results)


def _differentiate(*_: Any, call: KernelCall) -> Any:
    raise ArgumentError(
        f"{call.kernel.__name__} has only a first derivative in reverse mode: for others, use jax.custom_jvp"
    )


def _launch_from_python(call: KernelCall, *operands: Any) -> list[np.ndarray]:
    if call.takes_numbers:
        call = eager.redeem(operands[-1])

    def whole(array: Array) -> np.ndarray:
        if array.operand is None:
            return np.empty(call.shape_of(array), array.dtype)
        buffer = np.array(operands[array.operand], order="C")
        buffer.flags.writeable = array.result is not None
        return buffer

    buffers = {array: whole(array) for array in call.arguments.arrays}

    def part(item: tuple[int, ...], array: Array) -> np.ndarray:
        index: Any = *itertools.compress(item, call.axes_of(array)), ...
        return buffers[array][index]

    for item in np.ndindex(call.batch):
        args, kwargs = call.arguments.fill(functools.partial(part, item))
        call.kernel[call.grid](*args, **kwargs)
    return [buffers[array] for array in call.results]


def _lower(platform: str, context: Any, *operands: Any, call: KernelCall) -> Sequence[Any]:
    types = list(context.avals_out)
    if settings.target not in (None, platform):
        # TEGULA_TARGET asks for the interpreter or a simulated GPU, which XLA cannot call.
        launch = functools.partial(jax.pure_callback, functools.partial(_launch_from_python, call), types)
        return mlir.lower_fun(launch, multiple_results=True)(context, *operands)
    key, workspace = (
        (native.prepare_cpu(call), 0) if platform == "cpu" else native.prepare_gpus(call, gpu_ordinals())
    )
    if workspace:
        context = context.replace(avals_out=[*types, jax.core.ShapedArray((workspace,), np.uint8)])
    aliases = {array.operand: array.result for array in call.results if array.operand is not None}
    lowering = jax.ffi.ffi_lowering(f"tegula_{platform}", operand_output_aliases=aliases)
    return list(lowering(context, *operands, launch=key))[: len(types)]


batching.primitive_batchers[kernel_call_p] = _batch
ad.primitive_jvps[kernel_call_p] = _differentiate
mlir.register_lowering(kernel_call_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(kernel_call_p, functools.partial(_lower, "cuda"), platform="cuda")
jax.ffi.register_ffi_target("tegula_cpu", native.xla.cpu_handler, platform="cpu")
jax.ffi.register_ffi_target("tegula_cuda", native.xla.gpu_handler, platform="CUDA")
