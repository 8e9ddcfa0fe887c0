"""Loads and stores through pointers."""

from __future__ import annotations

from typing import Any

from tegula.errors import CompilationError
from tegula.language.casts import cast, convert, to_tensor
from tegula.language.dtypes import dtype, int1, pointer_type, storage_type
from tegula.language.shapes import broadcast_all, broadcast_to, common_shape
from tegula.language.tiles import constant_choice, describe, emit, emit_effect, method, tensor
from tegula.language.tracing import builtin

_EVICTION_POLICIES = ("", None, "evict_normal", "evict_first", "evict_last")


def pointee(pointer: Any, action: str, writes: bool = False) -> dtype:
    if not isinstance(pointer, tensor) or not isinstance(pointer.dtype, pointer_type):
        raise CompilationError(
            f"{action} needs a pointer or a tile of pointers, but found {describe(pointer)}"
        )
    if writes and pointer.dtype.const:
        raise CompilationError(f"{action} cannot write through a tl.const pointer")
    return pointer.dtype.element_ty


def as_mask(mask: Any) -> list[tensor]:
    """The mask as an optional operand."""
    if mask is None:
        return []
    if not to_tensor(mask).dtype.is_int():
        raise CompilationError(f"a mask must be boolean, but found {describe(mask)}")
    return [cast(mask, int1)]


def as_stored(value: Any, element: dtype) -> tensor:
    return cast(convert(value, element), storage_type(element))


def _hints(cache_modifier: Any, modifiers: tuple[str, ...], eviction_policy: Any) -> dict[str, str | None]:
    cache = constant_choice(cache_modifier, "cache_modifier", ("", None, *modifiers))
    eviction = constant_choice(eviction_policy, "eviction_policy", _EVICTION_POLICIES)
    return {
        "cache": cache[1:] if cache else None,
        "eviction": eviction if eviction in ("evict_first", "evict_last") else None,
    }


@builtin
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """Reads memory. Where `mask` is false nothing is read, and the result is `other` or zero."""
    from tegula.ir import mlir

    element = pointee(pointer, "load")
    if mask is None and other is not None:
        raise CompilationError("load got `other` without a mask")
    fill = [] if mask is None else [as_stored(0 if other is None else other, element)]
    operands = broadcast_all(pointer, *as_mask(mask), *fill)
    hints = _hints(cache_modifier, (".ca", ".cg", ".cv"), eviction_policy)
    flag = mlir.UnitAttr.get() if volatile else None
    loaded = emit("tile.load", operands, storage_type(element), operands[0].shape, is_volatile=flag, **hints)
    return cast(loaded, element)


@method
def store(
    pointer: Any, value: Any, mask: Any = None, *, cache_modifier: str = "", eviction_policy: str = ""
) -> None:
    """Writes `value`, converted to the pointer's type, wherever `mask` is true."""
    stored = as_stored(value, pointee(pointer, "store", writes=True))
    hints = _hints(cache_modifier, (".wb", ".cg", ".cs", ".wt"), eviction_policy)
    operands = [pointer, stored, *as_mask(mask)]
    shape = common_shape(*(operand.shape for operand in operands))
    if common_shape(pointer.shape, stored.shape) != common_shape(pointer.shape, (1,) * len(stored.shape)):
        raise CompilationError(
            f"store got values of shape {list(stored.shape)} for pointers of shape {list(pointer.shape)}"
        )
    emit_effect("tile.store", [broadcast_to(operand, shape) for operand in operands], **hints)
