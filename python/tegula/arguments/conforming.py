"""Binds arguments to a kernel that is already compiled, and refuses any that break what it assumes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from tegula import byte_ranges
from tegula.arguments.adapters import adapt
from tegula.arguments.binding import (
    Binding,
    Value,
    as_number,
    as_value,
    is_large,
    occupies_memory,
    specialization_key,
)
from tegula.arguments.buffers import Unusable
from tegula.arguments.pointers import Address
from tegula.backends.interface import Buffer, Metadata
from tegula.byte_ranges import ByteRange
from tegula.errors import ArgumentError
from tegula.frontend.signature import Argument, Constant, Group, Runtime, Signature, runtime_arguments
from tegula.language import dtypes
from tegula.language.constants import unwrap

_Reach: TypeAlias = Callable[[Buffer], ByteRange]
_STORAGE = operator.attrgetter("storage")


def positional_names(
    signature: Signature, count: int, keywords: Mapping[str, Any], annotated: Collection[str] = ()
) -> list[str]:
    """The parameters that `count` positional arguments are for.

    They are all in order, or all but the constants, or all but those `annotated` as `tl.constexpr`.
    """
    every = list(signature)
    passed = [name for name in every if not isinstance(signature[name], Constant)]
    plain = [name for name in every if name not in annotated]
    missing = [name for name in passed if name not in every[:count] and name not in keywords]
    if missing and count <= len(passed):
        return passed
    return plain if missing and count <= len(plain) else every


def name_arguments(
    kernel_name: str,
    signature: Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    annotated: Collection[str] = (),
) -> dict[str, Any]:
    """Every argument by name. A constant that is left out has the value that was compiled in."""
    names = positional_names(signature, len(args), kwargs, annotated)
    given = dict(zip(names, args, strict=False))
    problems = [f"it takes {len(names)} arguments, but got {len(args)}"] if len(args) > len(names) else []
    problems += [f"it has no parameter `{name}`" for name in kwargs if name not in signature]
    problems += [f"`{name}` is given twice" for name in kwargs if name in given]
    given = {name: each.value for name, each in signature.items() if isinstance(each, Constant)} | given
    given |= kwargs
    problems += [f"`{name}` is missing" for name in signature if name not in given]
    if problems:
        raise ArgumentError(f"cannot launch {kernel_name}({', '.join(signature)}): {problems[0]}")
    return {name: given[name] for name in signature}


def conform(metadata: Metadata, signature: Signature, arguments: Mapping[str, Any]) -> Binding:
    binding = bind_to(metadata, signature, arguments)
    check_views(metadata, binding)
    return binding


def bind_to(metadata: Metadata, signature: Signature, arguments: Mapping[str, Any]) -> Binding:
    """Checks types, alignments and values."""
    binding = Binding(metadata.name, dict(signature))
    for name, expected in signature.items():
        _add(binding, name, expected, arguments[name])
    return binding


def check_views(metadata: Metadata, binding: Binding, check_size: bool = True) -> None:
    """Checks overlaps. `check_size` refuses 2**31 elements, unless the kernel was specialised on so many."""
    views = operator.attrgetter("extent")
    if check_size and (large := too_large(binding, views)):
        raise binding.refuse(large, "spans 2**31 elements, but the kernel was compiled for fewer")
    if pair := wrongly_shared(metadata, binding, views):
        other, name = pair
        raise binding.refuse(name, f"overlaps `{other}`, but the kernel was compiled for separate arrays")


def too_large(binding: Binding, reach: _Reach = _STORAGE) -> str | None:
    """An array that reaches further than the kernel's offsets do."""
    if any(fact.is_large for _, fact in runtime_arguments(binding.signature)):
        return None
    return next((name for name, array in binding.buffers() if is_large(reach(array), array.dtype)), None)


def wrongly_shared(metadata: Metadata, binding: Binding, reach: _Reach = _STORAGE) -> tuple[str, str] | None:
    """Two arrays that reach the same bytes, though the kernel relies on their being separate."""
    spans = {name: reach(array) for name, array in binding.buffers() if occupies_memory(array)}
    for first, second in separate_pairs(metadata, binding.signature):
        if first in spans and second in spans and byte_ranges.overlap(spans[first], spans[second]):
            return first, second
    return None


def separate_pairs(metadata: Metadata, signature: Signature) -> list[tuple[str, str]]:
    """The pointers that a kernel takes to be separate. That matters only if it writes one of the two."""
    groups = {name: fact.alias_group for name, fact in runtime_arguments(signature)}
    written = {each.name for each in metadata.parameters if each.written or not metadata.effects_known}
    pairs = itertools.combinations([name for name in groups if groups[name] is not None], 2)
    return [(a, b) for a, b in pairs if groups[a] != groups[b] and written & {a, b}]


def _add(binding: Binding, name: str, expected: Argument, given: Any) -> None:
    if isinstance(expected, Constant):
        if not _is_same_constant(expected.value, unwrap(given)):
            raise binding.refuse(name, f"is {given!r}, but the kernel was compiled for {expected.value!r}")
        return
    try:
        given = adapt(given)
        if isinstance(expected, Group):
            if not isinstance(given, tuple) or isinstance(given, Buffer) or len(given) != len(expected.items):
                raise Unusable(f"must be a tuple of {len(expected.items)}, as the kernel was compiled for")
            for index, (item, value) in enumerate(zip(expected.items, given, strict=True)):
                _add(binding, f"{name}[{index}]", item, value)
        else:
            binding.values.append(_conform_value(expected, given))
            binding.names.append(name)
    except Unusable as reason:
        raise binding.refuse(name, reason) from None


def _is_same_constant(expected: Any, given: Any) -> bool:
    if hasattr(given, "__dlpack__") and not isinstance(given, type):
        return False
    return bool(expected == given) or specialization_key(expected) == specialization_key(given)


def _conform_value(expected: Runtime, given: Any) -> Value:
    dtype = dtypes.parse_type(expected.type)
    value = 0 if given is None and dtype.is_ptr() else as_value(given)
    if isinstance(value, (Buffer, Address)) and (
        not isinstance(dtype, dtypes.pointer_type) or dtype.element_ty != dtypes.parse_type(value.dtype)
    ):
        raise Unusable(f"is an array of {value.dtype}, but the kernel was compiled for {expected.type}")
    if isinstance(value, Buffer):
        if value.address % expected.divisibility and occupies_memory(value):
            raise Unusable(f"is not aligned to {expected.divisibility} bytes, as the kernel was compiled for")
        return value
    number = as_number(value, dtype)
    if expected.is_one and number != 1:
        raise Unusable(f"is {number}, but the kernel was compiled for 1")
    if expected.divisibility > 1 and number % expected.divisibility:
        raise Unusable(f"is {number}, but the kernel was compiled for multiples of {expected.divisibility}")
    return value if isinstance(value, Address) else number
