"""From a launch's arguments to what the kernel is specialised on, and the values that it is passed."""

from __future__ import annotations

import enum
import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tegula import byte_ranges
from tegula.arguments.adapters import adapt, is_mock
from tegula.arguments.buffers import Unusable, as_address, as_buffer
from tegula.arguments.parameters import KernelParam
from tegula.arguments.placement import Placement, map_to_device, place
from tegula.arguments.pointers import Address, as_empty_buffer, is_pointer
from tegula.backends.interface import Buffer
from tegula.byte_ranges import ByteRange
from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.signature import Argument, Constant, Group, Runtime, map_runtime, spell_argument
from tegula.language import dtypes
from tegula.language.casts import fits
from tegula.language.constants import constexpr, unwrap
from tegula.language.source import SourceFunction
from tegula.targets import Target

Value: TypeAlias = Buffer | int | float

CONSTANT_KINDS = (type(None), str, dtypes.dtype, SourceFunction, constexpr, enum.Enum)
_INTEGER_TYPES = (dtypes.int32, dtypes.int64, dtypes.uint64)
_LARGE_ELEMENTS = 1 << 31


@dataclass
class Binding:
    """The arguments of one launch."""

    kernel_name: str
    signature: dict[str, Argument] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    has_pinned: bool = False

    def add(self, parameter: KernelParam, value: Any) -> None:
        self.signature[parameter.name] = self._describe(parameter, parameter.name, value)

    def refuse(self, name: str, reason: object) -> ArgumentError:
        return ArgumentError(f"argument `{name}` of {self.kernel_name} {reason}")

    def _describe(self, parameter: KernelParam, name: str, value: Any) -> Argument:
        if parameter.is_constexpr:
            if isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__"):
                raise self.refuse(name, "is an array, but the parameter is constexpr")
            return Constant(unwrap(value))
        try:
            value = adapt(value)
            if isinstance(value, CONSTANT_KINDS):
                return Constant(unwrap(value))
            if isinstance(value, tuple) and not isinstance(value, Buffer):
                items = (self._describe(parameter, f"{name}[{i}]", item) for i, item in enumerate(value))
                return Group(type(value), tuple(items))
            passed, described = _describe_runtime(parameter, value)
        except (Unusable, CompilationError) as reason:
            raise self.refuse(name, reason) from None
        self.values.append(passed)
        self.names.append(name)
        return described

    def buffers(self) -> Iterator[tuple[str, Buffer]]:
        for name, value in zip(self.names, self.values, strict=True):
            if isinstance(value, Buffer):
                yield name, value

    def mark_overlaps(self) -> None:
        """Puts arrays whose storages overlap in one alias group, numbered for its first member."""
        arrays = {i: value for i, value in enumerate(self.values) if isinstance(value, Buffer)}
        groups = {position: position for position in arrays}
        storages = {i: array.storage for i, array in arrays.items() if occupies_memory(array)}
        for shared in byte_ranges.merge(storages.values()):
            members = [i for i, storage in storages.items() if byte_ranges.contains(shared, storage)]
            groups |= dict.fromkeys(members, members[0])
        positions = itertools.count()

        def mark(argument: Runtime) -> Runtime:
            return argument._replace(alias_group=groups.get(next(positions)))

        self.signature = map_runtime(self.signature, mark)

    def place(self, compiled_for: Target | None = None) -> Placement:
        """Where the launch runs. Host arrays that its GPU can use as they are become that GPU's."""
        arrays = dict(self.buffers())
        if mapped := map_to_device(arrays, compiled_for):
            self.values = [mapped.get(name, each) for name, each in zip(self.names, self.values, strict=True)]
            self.has_pinned = any(occupies_memory(each) for each in mapped.values())
        pairs = zip(self.names, self.values, strict=True)
        bare = {name: as_empty_buffer(each) for name, each in pairs if isinstance(each, Address) and each}
        placement = place(self.kernel_name, (arrays | mapped | bare).items(), compiled_for)
        if placement.target.is_gpu and (name := next((n for n in bare if bare[n].device is None), None)):
            raise self.refuse(name, "points to host memory, but holds no array that a launch could copy")
        return placement


def occupies_memory(buffer: Buffer) -> bool:
    return not byte_ranges.is_empty(buffer.storage) and not is_mock(buffer)


def is_large(span: ByteRange, dtype: str) -> bool:
    size = span[1] - span[0]
    return size >= _LARGE_ELEMENTS and size >= _LARGE_ELEMENTS * dtypes.parse_type(dtype).itemsize


def as_value(value: Any) -> Value:
    """A number as Python's own, and an array as a `Buffer`."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, (int, float)):
        return value
    buffer = as_buffer(value)
    if buffer is not None:
        return buffer
    if is_pointer(value):
        return as_address(value)
    if isinstance(value, list):
        advice = "pass an array, or a tuple"
    elif inspect.isfunction(value):
        advice = "decorate it with @tegula.jit"
    else:
        advice = "expected an array, a number, a tuple, an object with data_ptr() and dtype, or an adapter"
    raise Unusable(f"is a {type(value).__name__}: {advice}")


def as_number(number: int | float, dtype: dtypes.dtype) -> int | float:
    """What a parameter of `dtype` is passed for `number`."""
    if dtype.is_bool():
        return bool(number)
    if dtype.is_floating():
        try:
            return float(number)
        except OverflowError:
            return math.inf if number > 0 else -math.inf
    if isinstance(number, float) or not fits(number, dtypes.uint64 if dtype.is_ptr() else dtype):
        shown = number if abs(number) < 1 << 128 else "a huge number"
        raise Unusable(f"is {shown}, which does not fit in {dtype}")
    return int(number)


def _describe_runtime(parameter: KernelParam, given: Any) -> tuple[Value, Runtime]:
    value, dtype = as_value(given), parameter.dtype
    on_value = not parameter.do_not_specialize
    on_alignment = on_value and not parameter.do_not_specialize_on_alignment
    if isinstance(value, (Buffer, Address)):
        is_declared = dtype is not None and dtype.is_ptr()
        spelled = parameter.annotation_type if is_declared else f"*{'k' * parameter.is_const}{value.dtype}"
        if isinstance(value, Address):
            return value, Runtime(spelled, 16 if on_alignment and value % 16 == 0 else 1)
        divisibility = 16 if on_alignment and value.address % 16 == 0 else 1
        return value, Runtime(spelled, divisibility, is_large=is_large(value.storage, value.dtype))
    if dtype is None and isinstance(value, (bool, float)):
        dtype = dtypes.int1 if isinstance(value, bool) else dtypes.float32
    dtype = dtype or next((each for each in _INTEGER_TYPES if fits(value, each)), dtypes.int64)
    number, spelled = as_number(value, dtype), dtypes.spell_type(dtype)
    if dtype.is_floating() or dtype.is_bool():
        return number, Runtime(spelled)
    divisibility = 16 if on_alignment and number % 16 == 0 else 1
    return number, Runtime(spelled, divisibility, is_one=on_value and number == 1 and not dtype.is_ptr())


def describe_argument(parameter: KernelParam, value: Any) -> Argument:
    """What a kernel is specialised on, for this argument taken alone."""
    binding = Binding("a kernel")
    binding.add(parameter, value)
    return binding.signature[parameter.name]


def mangle_type(arg: Any, specialize: bool = False) -> Any:
    """The type that a signature gives `arg`: "*fp32", "i32", "constexpr", or a tuple of them."""
    parameter = inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)
    return spell_argument(describe_argument(KernelParam(0, parameter, not specialize, False), arg))


def specialization_key(value: Any) -> Any:
    """Equal only for arguments that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, Runtime):
        return value
    if isinstance(value, (tuple, list)):
        return type(value), *map(specialization_key, value)
    if isinstance(value, dict):
        return dict, specialization_key(list(value.items()))
    return type(value), repr(value) if isinstance(value, (float, np.floating)) else value
