"""Atomic operations. Each gives the value that the cell held before."""

from __future__ import annotations

from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language.casts import cast, to_integers
from tegula.language.dtypes import int64, storage_type
from tegula.language.loops import repeat_while
from tegula.language.memory import as_mask, as_stored, pointee
from tegula.language.reductions import reduce_or
from tegula.language.shapes import broadcast_all, broadcast_to, item
from tegula.language.tiles import MaybeScalar, constant_choice, emit, emit_effect, method, tensor

# name: its kind on signed integers, on unsigned ones, and on floats
_KINDS = {
    "atomic_add": ("add", "add", "fadd"),
    "atomic_max": ("max", "umax", "fmax"),
    "atomic_min": ("min", "umin", "fmin"),
    "atomic_and": ("and", "and", None),
    "atomic_or": ("or", "or", None),
    "atomic_xor": ("xor", "xor", None),
    "atomic_xchg": ("xchg", "xchg", "xchg"),
}


def _ordering(
    sem: Any, scope: Any, allowed: tuple[str, ...] = ("acq_rel", "acquire", "release", "relaxed")
) -> dict[str, str]:
    return {
        "ordering": constant_choice(sem, "sem", (None, *allowed)) or allowed[0],
        "scope": constant_choice(scope, "scope", (None, "gpu", "cta", "sys")) or "gpu",
    }


def _update(name: str, pointer: Any, val: Any, mask: Any, sem: Any, scope: Any) -> tensor:
    element, (on_signed, on_unsigned, on_floats) = pointee(pointer, name, writes=True), _KINDS[name]
    kind = on_floats if element.is_floating() else on_signed if element.is_int_signed() else on_unsigned
    if kind is None or ((element.is_fp8() or element.is_ptr()) and kind != "xchg"):
        raise CompilationError(f"{name} does not apply to {element}")
    if element.is_bool() and kind == "add":
        kind = "or"
    operands = broadcast_all(pointer, as_stored(val, element), *as_mask(mask))
    stored, shape = storage_type(element), operands[0].shape
    return cast(
        emit(dialects.AtomicRMWOp, operands, stored, shape, kind=kind, **_ordering(sem, scope)), element
    )


@method
def atomic_add(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically adds `val` to each cell where `mask` is true, and returns the old values."""
    return _update("atomic_add", pointer, val, mask, sem, scope)


@method
def atomic_max(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically raises each cell to at least `val` where `mask` is true, and returns the old values."""
    return _update("atomic_max", pointer, val, mask, sem, scope)


@method
def atomic_min(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically lowers each cell to at most `val` where `mask` is true, and returns the old values."""
    return _update("atomic_min", pointer, val, mask, sem, scope)


@method
def atomic_and(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically ands `val` into each cell where `mask` is true, and returns the old values."""
    return _update("atomic_and", pointer, val, mask, sem, scope)


@method
def atomic_or(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically ors `val` into each cell where `mask` is true, and returns the old values."""
    return _update("atomic_or", pointer, val, mask, sem, scope)


@method
def atomic_xor(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically xors `val` into each cell where `mask` is true, and returns the old values."""
    return _update("atomic_xor", pointer, val, mask, sem, scope)


@method
def atomic_xchg(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically writes `val` to each cell where `mask` is true, and returns the old values."""
    return _update("atomic_xchg", pointer, val, mask, sem, scope)


@method
def atomic_cas(
    pointer: Any, cmp: Any, val: Any, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Atomically writes `val` to each cell that has the bits of `cmp`, and returns the old values."""
    element = pointee(pointer, "atomic_cas", writes=True)
    operands = broadcast_all(pointer, as_stored(cmp, element), as_stored(val, element))
    old = emit(
        dialects.AtomicCASOp, operands, storage_type(element), operands[0].shape, **_ordering(sem, scope)
    )
    return cast(old, element)


@method
def atomic_load(
    pointer: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> MaybeScalar:
    """Reads atomically, with "acquire" (the default) or "relaxed" order. Masked-off lanes give zero."""
    element = pointee(pointer, "atomic_load")
    operands = broadcast_all(pointer, *as_mask(mask))
    order = _ordering(sem, scope, ("acquire", "relaxed"))
    return cast(
        emit(dialects.AtomicLoadOp, operands, storage_type(element), operands[0].shape, **order), element
    )


@method
def atomic_store(
    pointer: Any, val: Any, mask: Any = None, sem: str | None = None, scope: str | None = None
) -> None:
    """Writes atomically, with "release" (the default) or "relaxed" order."""
    stored = as_stored(val, pointee(pointer, "atomic_store", writes=True))
    order = _ordering(sem, scope, ("release", "relaxed"))
    emit_effect(dialects.AtomicStoreOp, broadcast_all(pointer, stored, *as_mask(mask)), **order)


@method
def atomic_poll(
    pointer: Any,
    expected_value: Any,
    sem: str | None = None,
    scope: str | None = None,
    timeout_ns: Any = None,
) -> MaybeScalar:
    """Waits until each cell has held `expected_value`, and tells which did before the timeout."""
    element = pointee(pointer, "atomic_poll")
    if not element.is_int():
        raise CompilationError(f"atomic_poll needs pointers to integers, but found {pointer.dtype}")
    expected = broadcast_to(cast(expected_value, element), pointer.shape)
    deadline = None
    if timeout_ns is not None:
        deadline = emit(dialects.ClockOp, [], int64, ()) + item(
            cast(to_integers(timeout_ns, "timeout_ns"), int64)
        )

    def unfinished(missing: tensor) -> tensor:
        waiting = reduce_or(missing, None)
        return waiting if deadline is None else waiting & (emit(dialects.ClockOp, [], int64, ()) < deadline)

    def retry(missing: tensor) -> list[tensor]:
        return [missing & (atomic_load(pointer, missing, sem, scope) != expected)]

    return ~repeat_while([atomic_load(pointer, None, sem, scope) != expected], unfinished, retry)[0]
