"""Compiles a call, and hands the native handler (lib/Runtime/Xla) all that it needs to launch it."""

from __future__ import annotations

import functools
import hashlib
import importlib
import math
from collections.abc import Sequence
from typing import Any

from tegula import hooks, settings
from tegula.backends.faults import RECORD_WORDS, fault_error
from tegula.backends.interface import Buffer, Metadata
from tegula.backends.slots import encoder_of
from tegula.errors import ArgumentError, OutOfResources
from tegula.frameworks.jax.description import KernelCall

_runtime = importlib.import_module("tegula._native._runtime")
xla = _runtime.xla

_MOST_BATCHED = 2**31 - 1


class _Compiled:
    """A call, compiled for one device."""

    def __init__(self, call: KernelCall, device: str) -> None:
        args, kwargs = call.arguments.fill(lambda array: call.stand_in(array, device))
        plan = call.kernel.plan(*args, **kwargs)
        kernel = plan.compile().code_for(call.grid, plan.binding.values)
        self.metadata = metadata = kernel.metadata
        self.launcher: Any = kernel.launcher
        given = plan.binding.values
        self.values = [
            each.address if isinstance(each, Buffer) else each for each in kernel.with_bounds(given)
        ]
        encoded = (
            encoder_of(each.type)(value) for each, value in zip(metadata.parameters, self.values, strict=True)
        )
        slots = [int.from_bytes(each, "little") for each in encoded]
        operands = [
            self._operand(call, slot, each) for slot, each in enumerate(given) if isinstance(each, Buffer)
        ]
        passed = [slot for slot, each in enumerate(given) if not isinstance(each, Buffer)]
        numbers = passed if call.takes_numbers else None
        # The hash cannot know what a hook did.
        code = (kernel.kernel, metadata.launch) if hooks.edit_stages else kernel.hash
        self.identity = code, slots, operands, call.grid, call.batch, numbers
        # The handler keeps this for good, so it holds the machine code, and not the function and its module.
        describe = functools.partial(_describe_fault, metadata, self.launcher)
        records = [xla.Operand(*fields) for fields in operands]
        self.launch = xla.Launch(metadata.name, slots, records, call.grid, call.batch, describe, numbers)

    def _operand(self, call: KernelCall, slot: int, buffer: Buffer) -> tuple[Any, ...]:
        array, parameter = buffer.owner.array, self.metadata.parameters[slot]
        if array.result is None and parameter.written:
            raise ArgumentError(
                f"{call.kernel.__name__} may write argument `{parameter.name}`, but JAX arrays are "
                "immutable: pass InOut(array), or a jax.ShapeDtypeStruct for a new one"
            )
        is_result, elements = array.result is not None, math.prod(call.shape_of(array))
        place = is_result, array.result if is_result else array.operand
        sizes = elements, elements * array.dtype.itemsize, buffer.owner.alignment
        return parameter.name, slot, *place, *sizes, call.strides_of(array)


def _describe_fault(metadata: Metadata, launcher: Any, record: Sequence[int]) -> str:
    return str(fault_error(metadata, record))


def _key(*identity: Any) -> str:
    """The same in every process, so that JAX's cache of compiled programs works."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def prepare_cpu(call: KernelCall) -> str:
    """The key by which the handler finds the launch."""
    if call.batch and (count := max(math.prod(call.batch), math.prod(call.grid))) > _MOST_BATCHED:
        raise OutOfResources(
            count, _MOST_BATCHED, "programs or items under vmap", "Use a smaller grid or batch."
        )
    compiled, threads = _Compiled(call, "cpu"), settings.num_threads or _runtime.default_thread_count()
    key, launcher = _key(compiled.identity, threads), compiled.launcher
    xla.add_cpu(key, xla.CpuLaunch(compiled.launch, *launcher.native_kernel, threads))
    return key


def prepare_gpus(call: KernelCall, ordinals: Sequence[int]) -> tuple[str, int]:
    """The launch's key, and the bytes of workspace that XLA must add as a last result."""
    launches, identities, workspace = [], [], 0
    for ordinal in ordinals:
        compiled = _Compiled(call, f"cuda:{ordinal}")
        launch, loaded = compiled.metadata.gpu, compiled.launcher.function(ordinal)
        loaded.check_grid(call.grid)
        with loaded.context:
            loaded.tensor_maps(compiled.values)  # The handler could not say which argument is at fault.
        launches.append(xla.GpuLaunch(compiled.launch, list(memoryview(loaded.native_record()).cast("Q"))))
        identities.append(compiled.identity)
        scratch = launch.scratch_bytes * math.prod(call.grid)
        workspace = max(workspace, scratch + 8 * RECORD_WORDS * launch.has_fault_record)
    key = _key(*identities)
    xla.add_gpus(key, launches)
    return key, workspace
