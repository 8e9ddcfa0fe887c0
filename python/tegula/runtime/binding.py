"""From a launch's arguments to what the kernel is specialised on, and the values that it is passed."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tegula.backends.interface import Buffer
from tegula.errors import ArgumentError, CompilationError
from tegula.frontend.signature import Argument, Constant, Group, Runtime
from tegula.language import dtypes
from tegula.language.casts import fits
from tegula.language.constants import constexpr, unwrap
from tegula.language.source import SourceFunction, is_constexpr_annotation
from tegula.runtime.buffers import Unusable, as_buffer

_CONSTANT_KINDS = (type(None), str, dtypes.dtype, SourceFunction, constexpr, enum.Enum)
_INTEGER_TYPES = (dtypes.int32, dtypes.int64, dtypes.uint64)
_PYTHON_TYPES = {"int": dtypes.int32, "bool": dtypes.int1, "float": dtypes.float32}
_LARGE_ELEMENTS = 1 << 31


@dataclass(frozen=True)
class ParameterRule:
    """How one parameter treats its argument."""

    name: str
    is_constexpr: bool = False
    is_const: bool = False
    dtype: dtypes.dtype | None = None
    on_value: bool = True
    on_alignment: bool = True


def parameter_rules(
    function: SourceFunction, no_value: Collection[int | str], no_alignment: Collection[int | str]
) -> list[ParameterRule]:
    rules = []
    for position, (name, parameter) in enumerate(function.signature.parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue  # Such a function can only be a helper.
        annotation = parameter.annotation
        word = (
            annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
        ).rpartition(".")[2]
        declared = annotation if isinstance(annotation, dtypes.dtype) else _PYTHON_TYPES.get(word)
        if declared is None and isinstance(getattr(dtypes, word, None), dtypes.dtype):
            declared = getattr(dtypes, word)
        on_value = not {position, name} & set(no_value)
        on_alignment = on_value and not {position, name} & set(no_alignment)
        rules.append(
            ParameterRule(
                name, is_constexpr_annotation(annotation), word == "const", declared, on_value, on_alignment
            )
        )
    return rules


@dataclass
class Binding:
    """The arguments of one launch."""

    kernel_name: str
    signature: dict[str, Argument] = field(default_factory=dict)
    values: list[Buffer | int | float] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add(self, rule: ParameterRule, value: Any) -> None:
        self.signature[rule.name] = self._describe(rule, rule.name, value)

    def _describe(self, rule: ParameterRule, name: str, value: Any) -> Argument:
        if rule.is_constexpr or isinstance(value, _CONSTANT_KINDS):
            return Constant(unwrap(value))
        if isinstance(value, tuple):
            return Group(
                type(value), tuple(self._describe(rule, f"{name}[{i}]", v) for i, v in enumerate(value))
            )
        try:
            passed, described = _describe_runtime(rule, value)
        except (Unusable, CompilationError) as reason:
            raise ArgumentError(f"argument `{name}` of {self.kernel_name} {reason}") from None
        self.values.append(passed)
        self.names.append(name)
        return described

    def buffers(self) -> Iterator[tuple[str, Buffer]]:
        for name, value in zip(self.names, self.values, strict=True):
            if isinstance(value, Buffer):
                yield name, value

    def mark_overlaps(self) -> None:
        """Puts arrays that share memory in one alias group, numbered for its first member."""
        extents = {i: value.extent for i, value in enumerate(self.values) if isinstance(value, Buffer)}
        clusters: list[list[int]] = []
        reach = 0
        for position in sorted(extents, key=extents.__getitem__):
            low, high = extents[position]
            if not clusters or low >= reach:
                clusters.append([])
            clusters[-1].append(position)
            reach = max(reach, high)
        groups = {position: min(cluster) for cluster in clusters for position in cluster}
        positions = iter(range(len(self.values)))

        def mark(argument: Argument) -> Argument:
            if isinstance(argument, Group):
                return argument._replace(items=tuple(map(mark, argument.items)))
            if isinstance(argument, Runtime):
                return argument._replace(alias_group=groups.get(next(positions)))
            return argument

        self.signature = {name: mark(argument) for name, argument in self.signature.items()}


def _describe_runtime(rule: ParameterRule, value: Any) -> tuple[Buffer | int | float, Runtime]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (int, float)):
        return _describe_number(rule, value)
    buffer = as_buffer(value)
    if buffer is None:
        advice = (
            "pass an array, or a tuple"
            if isinstance(value, list)
            else "expected an array, a number or a tuple"
        )
        if inspect.isfunction(value):
            advice = "decorate it with @tegula.jit"
        raise Unusable(f"is a {type(value).__name__}: {advice}")
    element = dtypes.parse_type(buffer.dtype)
    declared = (
        rule.dtype
        if rule.dtype and rule.dtype.is_ptr()
        else dtypes.pointer_type(element, const=rule.is_const)
    )
    large = buffer.extent[1] - buffer.extent[0] >= _LARGE_ELEMENTS * max(1, element.itemsize)
    divisibility = 16 if rule.on_alignment and buffer.address % 16 == 0 else 1
    return buffer, Runtime(dtypes.spell_type(declared), divisibility, is_large=large)


def _describe_number(rule: ParameterRule, number: int | float) -> tuple[int | float, Runtime]:
    dtype = rule.dtype
    if dtype is None and isinstance(number, (bool, float)):
        dtype = dtypes.int1 if isinstance(number, bool) else dtypes.float32
    dtype = dtype or next((each for each in _INTEGER_TYPES if fits(number, each)), dtypes.int64)
    spelled = dtypes.spell_type(dtype)
    if dtype.is_floating():
        return float(number), Runtime(spelled)
    if dtype.is_bool():
        return bool(number), Runtime(spelled)
    if isinstance(number, float) or not fits(number, dtypes.uint64 if dtype.is_ptr() else dtype):
        raise Unusable(f"is {number}, which does not fit in {dtype}")
    divisibility = 16 if rule.on_alignment and number % 16 == 0 else 1
    return number, Runtime(spelled, divisibility, is_one=rule.on_value and number == 1)


def specialization_key(value: Any) -> Any:
    """Equal only for arguments that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, Runtime):
        return value
    if isinstance(value, (tuple, list)):
        return type(value), *map(specialization_key, value)
    if isinstance(value, dict):
        return dict, specialization_key(list(value.items()))
    return type(value), repr(value) if isinstance(value, float) else value
