"""Loads, stores and atomics, each checked against the bounds of the array that its pointer came from."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tegula import ir
from tegula.backends.interface import Buffer
from tegula.backends.interpreter.values import Fault, Rules, State, first_lane, numpy_type, unsigned


class CheckedMemory:
    def __init__(self, buffers: Mapping[int, Buffer], names: list[str]) -> None:
        self._buffers = buffers
        self._names = names

    def _cells(self, tile: Any, active: Any, dtype: np.dtype, action: str) -> Iterator[tuple[Any, Any, Any]]:
        """For each array that the active lanes reach: which of them do, its cells, and their indices."""
        pointers = np.asarray(tile)[active]
        for argument in np.unique(pointers["argument"]):
            lanes = pointers["argument"] == argument
            addresses = pointers["address"][lanes]
            low, high = int(addresses.min()), int(addresses.max()) + dtype.itemsize
            # A pointer made from an integer may lead anywhere: there is nothing to check it against.
            if buffer := self._buffers.get(argument):
                if low < buffer.storage[0] or high > buffer.storage[1]:
                    mine = active & (tile["argument"] == argument)
                    raise _out_of_bounds(
                        tile["address"], mine, dtype.itemsize, buffer, f"{action} `{self._names[argument]}`"
                    )
            elif low < 4096:
                raise Fault(f"{action} a null pointer")
            if (addresses % dtype.itemsize).any():
                raise Fault(f"{action} an address that is not a multiple of {dtype.itemsize}")
            cells = np.frombuffer(memoryview((ctypes.c_char * (high - low)).from_address(low)), dtype)
            yield lanes, cells, (addresses - low) // dtype.itemsize

    def load(self, pointers: Any, dtype: np.dtype, mask: Any = True, other: Any = 0) -> Any:
        pointers = np.asarray(pointers)
        active = np.broadcast_to(mask, pointers.shape)
        result = np.array(np.broadcast_to(other, pointers.shape), dtype)
        values = result[active]
        for lanes, cells, indices in self._cells(pointers, active, dtype, "load from"):
            values[lanes] = cells[indices]
        result[active] = values
        return result

    def store(self, pointers: Any, values: Any, mask: Any = True) -> None:
        active = np.broadcast_to(mask, np.shape(pointers))
        for lanes, cells, indices in self._cells(pointers, active, values.dtype, "store to"):
            cells[indices] = np.asarray(values)[active][lanes]

    def update(self, pointers: Any, change: Callable[..., Any], operands: list[Any], mask: Any = True) -> Any:
        """Applies `change(old, *operands)` lane by lane, so that lanes with one address see each other."""
        active = np.broadcast_to(mask, np.shape(pointers))
        result = np.zeros(active.shape, operands[0].dtype)
        olds, chosen = result[active], [np.asarray(operand)[active] for operand in operands]
        for lanes, cells, indices in self._cells(pointers, active, result.dtype, "atomic on"):
            for lane, index in zip(np.flatnonzero(lanes), indices, strict=True):
                olds[lane] = cells[index]
                cells[index] = change(olds[lane], *(operand[lane] for operand in chosen))
        result[active] = olds
        return result


def _out_of_bounds(addresses: Any, active: Any, size: int, buffer: Buffer, what: str) -> Fault:
    start, end = buffer.storage
    lane = first_lane(active & ((addresses < start) | (addresses > end - size)))
    index, first, stop = ((int(at) - buffer.address) // size for at in (addresses[lane], start, end))
    return Fault(f"out-of-bounds {what} at element {index}; its memory spans [{first}, {stop})", lane)


_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "fadd": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: new if unsigned(new) > unsigned(old) else old,
    "umin": lambda old, new: new if unsigned(new) < unsigned(old) else old,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}


def _load(op: ir.LoadOp | ir.AtomicLoadOp) -> Callable[..., Any]:
    dtype = numpy_type(op.result)
    return lambda state, pointers, *masking: state.memory.load(pointers, dtype, *masking)


def _store(state: State, *operands: Any) -> None:
    state.memory.store(*operands)


def _read_modify_write(op: ir.AtomicRMWOp) -> Callable[..., Any]:
    change = _UPDATES[op.kind]
    return lambda state, pointers, value, *mask: state.memory.update(pointers, change, [value], *mask)


def _compare_and_swap(state: State, pointers: Any, expected: Any, value: Any) -> Any:
    def swap(old: Any, wanted: Any, new: Any) -> Any:
        return new if old.tobytes() == wanted.tobytes() else old

    return state.memory.update(pointers, swap, [expected, value])


RULES: Rules = {
    ir.LoadOp: _load,
    ir.AtomicLoadOp: _load,
    ir.StoreOp: lambda op: _store,
    ir.AtomicStoreOp: lambda op: _store,
    ir.AtomicRMWOp: _read_modify_write,
    ir.AtomicCASOp: lambda op: _compare_and_swap,
    **dict.fromkeys([ir.BarrierOp, ir.AwaitPreviousOp, ir.AllowNextOp], lambda op: lambda state: None),
}
"""Their functions take the `State` first."""
