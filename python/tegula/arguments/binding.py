"""From a launch's arguments to what the kernel is specialised on, and the values that it is passed."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tegula.arguments.adapters import adapt, is_mock
from tegula.arguments.buffers import Unusable, as_buffer
from tegula.arguments.parameters import KernelParam
from tegula.backends.interface import Buffer
from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.signature import Argument, Constant, Group, Runtime, spell_argument
from tegula.language import dtypes
from tegula.language.casts import fits
from tegula.language.constants import constexpr, unwrap
from tegula.language.source import SourceFunction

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
        """Puts arrays that share memory in one alias group, numbered for its first member."""
        arrays = {i: value for i, value in enumerate(self.values) if isinstance(value, Buffer)}
        groups = {position: position for position in arrays}
        extents = {i: array.extent for i, array in arrays.items() if occupies_memory(array)}
        clusters: list[list[int]] = []
        reach = 0
        for position in sorted(extents, key=extents.__getitem__):
            low, high = extents[position]
            if not clusters or low >= reach:
                clusters.append([])
            clusters[-1].append(position)
            reach = max(reach, high)
        groups |= {position: min(cluster) for cluster in clusters for position in cluster}
        positions = iter(range(len(self.values)))

        def mark(argument: Argument) -> Argument:
            if isinstance(argument, Group):
                return argument._replace(items=tuple(map(mark, argument.items)))
            if isinstance(argument, Runtime) and (position := next(positions)) in groups:
                return Runtime(*argument[:3], groups[position], argument.is_large)
            return argument

        self.signature = {name: mark(argument) for name, argument in self.signature.items()}


def occupies_memory(buffer: Buffer) -> bool:
    return buffer.extent[0] < buffer.extent[1] and not is_mock(buffer)


def is_large(buffer: Buffer) -> bool:
    span = buffer.extent[1] - buffer.extent[0]
    return span >= _LARGE_ELEMENTS and span >= _LARGE_ELEMENTS * dtypes.parse_type(buffer.dtype).itemsize


def as_value(value: Any) -> Value:
    """A number as Python's own, and an array as a `Buffer`."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, (int, float)):
        return value
    buffer = as_buffer(value)
    if buffer is not None:
        return buffer
    if isinstance(value, list):
        advice = "pass an array, or a tuple"
    elif inspect.isfunction(value):
        advice = "decorate it with @tegula.jit"
    else:
        advice = "expected an array, a number, a tuple, or a type with an adapter"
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
    if isinstance(value, Buffer):
        is_declared = dtype is not None and dtype.is_ptr()
        spelled = parameter.annotation_type if is_declared else f"*{'k' * parameter.is_const}{value.dtype}"
        divisibility = 16 if on_alignment and value.address % 16 == 0 else 1
        return value, Runtime(spelled, divisibility, is_large=is_large(value))
    if dtype is None and isinstance(value, (bool, float)):
        dtype = dtypes.int1 if isinstance(value, bool) else dtypes.float32
    dtype = dtype or next((each for each in _INTEGER_TYPES if fits(value, each)), dtypes.int64)
    number, spelled = as_number(value, dtype), dtypes.spell_type(dtype)
    if dtype.is_floating() or dtype.is_bool():
        return number, Runtime(spelled)
    divisibility = 16 if on_alignment and number % 16 == 0 else 1
    return number, Runtime(spelled, divisibility, is_one=on_value and number == 1 and not dtype.is_ptr())


def mangle_type(value: Any, specialize: bool = False) -> Any:
    """The type that a signature gives `value`: "*fp32", "i32", "constexpr", or a tuple of them."""
    binding = Binding("a kernel")
    binding.add(KernelParam(0, "value", do_not_specialize=not specialize), value)
    return spell_argument(binding.signature["value"])


def specialization_key(value: Any) -> Any:
    """Equal only for arguments that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, Runtime):
        return value
    if isinstance(value, (tuple, list)):
        return type(value), *map(specialization_key, value)
    if isinstance(value, dict):
        return dict, specialization_key(list(value.items()))
    return type(value), repr(value) if isinstance(value, (float, np.floating)) else value
