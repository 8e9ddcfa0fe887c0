"""Puts tiles into the registers that constraints name, `pack` neighbours at a time, and takes results out."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from tegula.errors import CompilationError
from tegula.language.dtypes import dtype as DType
from tegula.language.pieces import along, cat
from tegula.language.ptx.instructions import Register
from tegula.language.ptx.running import run
from tegula.language.ptx.words import concatenate, fields, resize
from tegula.language.shapes import broadcast_to, common_shape, expand_dims, reshape
from tegula.language.tiles import Shape, tensor

_REGISTER_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}


def apply_assembly(
    text: str, constraints: Sequence[str], inputs: Sequence[tensor], results: Sequence[DType], pack: int
) -> list[tensor]:
    """`constraints` has an item for each register, and has been checked against the types."""
    shape = common_shape((), *(x.shape for x in inputs))
    outputs = [_register(each) for each in constraints if each.startswith("=")]
    operands: list[Register | str] = list(outputs)
    words = [word for x in inputs for word in _words(_deal(x, shape, pack))]
    for constraint, word in zip(constraints[len(outputs) :], words, strict=True):
        if constraint in ("i", "n"):
            operands.append(repr(word.known + 0))
        else:
            register = outputs[int(constraint)] if constraint.isdigit() else _register(constraint)
            register.value = resize(word, register.bits)
            operands.append(register)
    run(text, {f"${number}": operand for number, operand in enumerate(operands)})
    unread = iter(outputs)
    return [_collect(_elements(unread, dtype, pack), shape) for dtype in results]


def _register(constraint: str) -> Register:
    if constraint[-1] not in _REGISTER_BITS:
        raise CompilationError(f"the constraint {constraint!r} names a register that only a GPU has")
    return Register(_REGISTER_BITS[constraint[-1]])


def _per_word(dtype: DType) -> int:
    return max(1, 32 // dtype.primitive_bitwidth)


def _words(elements: Sequence[tensor]) -> list[tensor]:
    step = _per_word(elements[0].dtype)
    groups = (elements[start : start + step] for start in range(0, len(elements), step))
    return [group[0] if len(group) == 1 else concatenate(group, 32) for group in groups]


def _elements(registers: Iterator[Register], dtype: DType, pack: int) -> list[tensor]:
    found: list[tensor] = []
    while count := min(pack - len(found), _per_word(dtype)):
        word = next(registers).read()
        found += fields(resize(word, 32) if count > 1 else word, dtype, count)
    return found


def _whole_packs(shape: Shape, pack: int) -> Shape:
    """`shape`, or if its rows would split a pack, one padded row."""
    return shape if shape[-1] % pack == 0 else (-(-math.prod(shape) // pack) * pack,)


def _deal(x: tensor, shape: Shape, pack: int) -> list[tensor]:
    """The first element of every pack, the second, and so on."""
    if pack == 1 or not x.shape:
        return [x] * pack
    x, padded = broadcast_to(x, shape), _whole_packs(shape, pack)
    if padded != shape:
        x = reshape(x, x.numel)
        if missing := padded[0] - x.numel:
            x = cat(x, broadcast_to(along(x, 0, range(x.numel - 1, x.numel)), missing))
    return [along(x, len(padded) - 1, range(first, padded[-1], pack)) for first in range(pack)]


def _interleaved(parts: Sequence[tensor]) -> tensor:
    """Two at a time where it can, which takes the fewest shuffles."""
    if len(parts) % 2 == 0:
        parts = _interleaved(parts[::2]), _interleaved(parts[1::2])
    joined = functools.reduce(functools.partial(cat, dim=-1), [expand_dims(x, -1) for x in parts])
    return reshape(joined, (*parts[0].shape[:-1], parts[0].shape[-1] * len(parts)))


def _collect(elements: Sequence[tensor], shape: Shape) -> tensor:
    """The inverse of `_deal`."""
    if len(elements) == 1 or not shape:
        return broadcast_to(elements[0], shape)
    padded = _whole_packs(shape, len(elements))
    x = _interleaved([broadcast_to(x, *padded[:-1], padded[-1] // len(elements)) for x in elements])
    return x if padded == shape else reshape(along(x, 0, range(math.prod(shape))), shape)
