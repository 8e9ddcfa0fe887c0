"""`kernel_call`: from Python arguments to one use of the primitive."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tegula import settings
from tegula.arguments.binding import specialization_key
from tegula.arguments.grids import resolve_grid
from tegula.errors import ArgumentError
from tegula.frameworks.jax.description import Array, FlatArguments, InOut, KernelCall, StandIn
from tegula.frameworks.jax.gradients import bind_with_gradient
from tegula.frameworks.jax.primitive import gpu_ordinals, kernel_call_p
from tegula.runtime import JITFunction
from tegula.runtime.jit import under_decorators
from tegula.tuning.autotuner import Autotuner
from tegula.tuning.call import TunedCall
from tegula.tuning.heuristics import Heuristics


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[FlatArguments, list[Any]]:
    leaves, structure = jax.tree.flatten((args, tuple(kwargs.values())))
    operands: list[Any] = []
    results = 0
    for position, leaf in enumerate(leaves):
        is_result = isinstance(leaf, (InOut, jax.ShapeDtypeStruct))
        if not is_result and not isinstance(leaf, (jax.Array, np.ndarray)):
            continue
        operand = None
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            operand, leaf = len(operands), jnp.asarray(leaf.array if isinstance(leaf, InOut) else leaf)
            operands.append(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            raise ArgumentError(
                f"kernels have no element type {leaf.dtype}: pass a key as jax.random.key_data"
            )
        if not all(isinstance(size, (int, np.integer)) for size in leaf.shape):
            raise ArgumentError(f"a kernel call needs static shapes, but found {leaf.shape}")
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        leaves[position] = Array(tuple(map(int, leaf.shape)), dtype, operand, results if is_result else None)
        results += is_result
    return FlatArguments(structure, tuple(leaves), tuple(kwargs)), operands


def _zeros(array: Array, device: str) -> Any:
    if device == "cpu":
        return np.zeros(array.shape, array.dtype)
    from tegula.tuning import views

    ordinal = int(device.partition(":")[2])
    # JAX has reserved most of its GPUs' memory. A simulated GPU is none of its own.
    own = next(
        (
            each
            for each in jax.local_devices()
            if each.platform == "gpu" and each.local_hardware_id == ordinal
        ),
        None,
    )
    return views.zeros_on_gpu(array.shape, array.dtype, ordinal, own)


def _tuned(tuner: Autotuner, arguments: FlatArguments, added: dict[str, Any], grid: Any, device: str) -> Any:
    """The keywords with the best config's. Traced arrays have no contents, so trials run on zeros."""
    args, kwargs = arguments.fill(lambda array: StandIn(array, device))
    call = TunedCall(under_decorators(tuner), tuner.keys, grid, args, kwargs | added)
    config: Any = tuner.configs[0] if len(tuner.configs) == 1 else tuner.cache.get(call.key)
    if config is None:
        zeros, named_zeros = arguments.fill(functools.partial(_zeros, device=device))
        tuner.run(*zeros, grid=grid, **named_zeros | added)
        config = tuner.best_config
    if config.pre_hook is not None:
        raise ArgumentError(
            f"a config of {tuner.__name__} has a pre_hook, but XLA runs no Python at a launch"
        )
    return call.extended_by(config)


def _unwrap(
    kernel: Any, arguments: FlatArguments, grid: Any, device: str
) -> tuple[JITFunction, dict[str, Any]]:
    """The jit function, and the keywords that its decorators add."""
    args, kwargs = arguments.fill(lambda array: StandIn(array, device))
    added: dict[str, Any] = {}
    while not isinstance(kernel, JITFunction):
        if isinstance(kernel, Heuristics):
            complete = kernel.complete(args, kwargs | added)
            added |= {name: complete[name] for name in kernel.values}
        elif isinstance(kernel, Autotuner):
            complete = _tuned(kernel, arguments, added, grid, device)
            added |= {name: value for name, value in complete.items() if name not in kwargs}
        else:
            raise ArgumentError(f"kernel_call takes a @tegula.jit function, but was given {kernel!r}")
        kernel = kernel.fn
    return kernel, added


def _default_device() -> str:
    on_gpu = jax.default_backend() == "gpu" and settings.target is None
    return f"cuda:{gpu_ordinals()[0]}" if on_gpu else "cpu"


def describe(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[KernelCall, list[Any]]:
    """The call, and its operands."""
    device = _default_device()
    arguments, operands = _flatten(args, kwargs)
    kernel, added = _unwrap(kernel, arguments, grid, device)
    if added:
        arguments, operands = _flatten(args, kwargs | added)
    args, kwargs = arguments.fill(lambda array: StandIn(array, device))
    plan = kernel.plan(*args, **kwargs)
    name = kernel.__name__
    for parameter in kernel.params:
        if parameter.is_constexpr and any(
            isinstance(x, StandIn) for x in jax.tree.leaves(plan.arguments[parameter.name])
        ):
            raise ArgumentError(
                f"argument `{parameter.name}` of {name} is traced, but the parameter is constexpr"
            )
    if all(array.result is None for array in arguments.arrays):
        raise ArgumentError(
            f"this call of {name} has no result: pass each output as a jax.ShapeDtypeStruct or InOut(array)"
        )
    # JAX caches by this, so it also covers the globals that the kernel reads, and our settings.
    values = specialization_key(arguments.leaves)
    sources = tuple(each.revision for each in (kernel, *arguments.leaves) if isinstance(each, JITFunction))
    identity = arguments.structure, arguments.keywords, values, sources, repr(settings.snapshot())
    try:
        hash(identity)
    except TypeError as error:
        raise ArgumentError(f"an argument of {name} is neither an array nor a constant: {error}") from None
    sizes = resolve_grid(grid, name, kwargs | plan.arguments)
    return KernelCall(kernel, sizes, arguments, (*identity, sizes)), operands


def kernel_call(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
    """Launches `kernel[grid](*args, **kwargs)` as a pure JAX function, and returns what it writes.

    An array is an input. A `jax.ShapeDtypeStruct` stands for a new output, which the kernel must fill, and
    `InOut(array)` for one that starts as `array`. All else is static. The result is the one output, or a
    tuple of them in the order given.
    """
    call, operands = describe(kernel, grid, args, kwargs)
    if any(isinstance(operand, jax.core.Tracer) for operand in operands):
        results = bind_with_gradient(call, operands, _default_device(), kernel_call)
    else:
        results = kernel_call_p.bind(*operands, call=call)
    return results[0] if len(results) == 1 else tuple(results)
