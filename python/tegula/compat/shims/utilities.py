"""`triton._utils`: nested tuples, and the spellings of element types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tegula import language
from tegula.elements import BY_ARRAY_NAME
from tegula.language import dtypes

Path = tuple[int, ...]

_OURS = {name: value for name, value in vars(language).items() if type(value) is dtypes.dtype}

type_canonicalisation_dict = {
    **{name: dtypes.spell_type(each) for name, each in _OURS.items()},
    **{name: each.signature for name, each in BY_ARRAY_NAME.items()},
    **{"half": "fp16", "float": "fp32", "double": "fp64", "int": "i32", "uint1": "u1", "i1": "u1"},
}
type_canonicalisation_dict |= {each: each for each in type_canonicalisation_dict.values()}


def canonicalize_dtype(dtype: Any) -> str:
    return type_canonicalisation_dict[str(dtype).rpartition(".")[2]]


def canonicalize_ptr_dtype(dtype: Any, is_const: bool) -> str:
    return f"*{'k' * is_const}{canonicalize_dtype(dtype)}"


def get_primitive_bitwidth(dtype: str) -> int:
    return int(dtypes.parse_type(canonicalize_dtype(dtype)).primitive_bitwidth)


def is_power_of_two(x: int) -> bool:
    return x > 0 and x.bit_count() == 1


def validate_block_shape(shape: Sequence[int]) -> int:
    """The number of elements. Any positive sizes will do, as in a kernel."""
    count = math.prod(map(operator.index, shape))
    if min(shape, default=1) < 1 or count > language.TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"a tile has 1 to {language.TRITON_MAX_TENSOR_NUMEL} elements, unlike {list(shape)}")
    return count


def is_iterable(x: Any) -> bool:
    return isinstance(x, (list, tuple))


def is_namedtuple(val: Any) -> bool:
    return isinstance(val, type) and issubclass(val, tuple) and hasattr(val, "_fields")


def get_iterable_path(iterable: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, iterable)


def apply_with_path(value: Any, fn: Callable[[Path, Any], Any], _path: Path = ()) -> None:
    if not is_iterable(value):
        fn(_path, value)
        return
    for index, item in enumerate(value):
        apply_with_path(item, fn, (*_path, index))


def find_paths_if(iterable: Any, pred: Callable[[Path, Any], Any]) -> list[Path]:
    found: list[Path] = []
    apply_with_path(iterable, lambda path, leaf: found.append(path) if pred(path, leaf) else None)
    return found


def convert_to_tuple_if_list(item: Any) -> Any:
    return tuple(map(convert_to_tuple_if_list, item)) if isinstance(item, list) else item
