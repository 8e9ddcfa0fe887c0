"""Loads and stores through pointers."""

from __future__ import annotations

from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import cast, filled, to_tensor
from tegula.language.dtypes import dtype, int1, pointer_type, storage_type
from tegula.language.shapes import broadcast_all, broadcast_to, common_shape
from tegula.language.tiles import (
    MaybeScalar,
    constant_choice,
    constant_flag,
    describe,
    emit,
    emit_effect,
    method,
    tensor,
)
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
    return cast(cast(value, element), storage_type(element))


def _hints(cache_modifier: Any, modifiers: tuple[str, ...], eviction_policy: Any) -> dict[str, str | None]:
    if isinstance(cache_modifier, str) and f".{cache_modifier}" in (*modifiers, ".none"):
        cache_modifier = "" if cache_modifier == "none" else f".{cache_modifier}"
    cache = constant_choice(cache_modifier, "cache_modifier", ("", None, *modifiers))
    eviction = constant_choice(eviction_policy, "eviction_policy", _EVICTION_POLICIES)
    return {
        "cache": cache[1:] if cache else None,
        "eviction": eviction if eviction in ("evict_first", "evict_last") else None,
    }


def _is_block_access(
    pointer: Any, action: str, for_tiles: tuple[Any, ...], for_blocks: tuple[Any, ...]
) -> bool:
    from tegula.language.views import block_pointer

    if isinstance(pointer, block_pointer):
        if any(option is not None for option in for_tiles):
            raise CompilationError(
                f"{action} through a block pointer takes boundary_check, and no mask or other"
            )
        return True
    if any(option not in ((), "", None) for option in for_blocks if not isinstance(option, tensor)):
        raise CompilationError(
            f"boundary_check and padding_option are for block pointers: give {action} a mask"
        )
    return False


@builtin
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> MaybeScalar:
    """Reads memory. Where `mask` is false nothing is read, and the result is `other` or zero.

    A block pointer takes `boundary_check` (axes) and `padding_option` ("zero" or "nan") instead.
    """
    from tegula.ir import mlir

    if _is_block_access(pointer, "load", (mask, other), (boundary_check, padding_option)):
        return pointer.load(boundary_check, padding_option)
    element = pointee(pointer, "load")
    if mask is None and other is not None:
        raise CompilationError("load got `other` without a mask")
    fill = (
        []
        if mask is None
        else [filled(0, storage_type(element)) if other is None else as_stored(other, element)]
    )
    operands = broadcast_all(pointer, *as_mask(mask), *fill)
    hints = _hints(cache_modifier, (".ca", ".cg", ".cs", ".cv"), eviction_policy)
    flag = mlir.UnitAttr.get() if constant_flag(volatile, "volatile") else None
    loaded = emit(
        dialects.LoadOp, operands, storage_type(element), operands[0].shape, is_volatile=flag, **hints
    )
    return cast(loaded, element)


@method
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Writes `value`, converted to the pointer's type, wherever `mask` is true.

    A block pointer takes `boundary_check` (axes) instead of a mask.
    """
    if _is_block_access(pointer, "store", (mask,), (boundary_check,)):
        pointer.store(value, boundary_check)
        return
    stored = as_stored(value, pointee(pointer, "store", writes=True))
    hints = _hints(cache_modifier, (".wb", ".cg", ".cs", ".wt"), eviction_policy)
    operands = [pointer, stored, *as_mask(mask)]
    shape = common_shape(*(operand.shape for operand in operands))
    if common_shape(pointer.shape, stored.shape) != common_shape(pointer.shape, (1,) * len(stored.shape)):
        raise CompilationError(
            f"store got values of shape {list(stored.shape)} for pointers of shape {list(pointer.shape)}"
        )
    emit_effect(dialects.StoreOp, [broadcast_to(operand, shape) for operand in operands], **hints)
