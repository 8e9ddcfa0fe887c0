"""Leaves a matrix in tensor memory for as long as only dots need it.

%x = tmem_load %m; ...; tmem_store %m, %x            =>    nothing, unless %x has another use
tmem_store %m, zeros; for ...: tc_mma %m, true       =>    for ...: tc_mma %m, (not the first iteration)
                                                           if (no iteration): tmem_store %m, zeros
"""

from __future__ import annotations

from collections.abc import Sequence

from tegula import ir
from tegula.backends.gpu.layouts.encoding import is_tmem
from tegula.backends.gpu.layouts.linear import positions
from tegula.backends.gpu.passes.rewriting import first_user_in, holder_in, trips_of


def forward(kernel: ir.FuncOp, matrices: Sequence[ir.Value]) -> None:
    for matrix in matrices:
        _drop_known_stores(ir.block_of(matrix), matrix, [])
    for load in ir.find(kernel, ir.TMemLoadOp):
        if not ir.is_used(load):
            load.erase()
    for store in ir.find(kernel, ir.TMemStoreOp):
        if store.buffer in matrices:
            # A dot leaves out most of the padding, which a load would then find unwritten.
            is_needless = (
                ir.constant_of(store.value) == 0 and not positions(ir.shape_of(store.value)).padded_axes
            )
            (_start_without_adding if is_needless else _compute_late)(store)
    for load in ir.find(kernel, ir.TMemLoadOp):
        _sink(load)


def _touching(block: ir.Block, matrix: ir.Value, only_writes: bool = False) -> list[ir.Operation]:
    users = (op for op in ir.users_of(matrix) if not (only_writes and isinstance(op, ir.TMemLoadOp)))
    holders = {holder_in(block, op) for op in users}
    return [op for op in ir.operations_of(block) if op in holders]


def _drop_known_stores(block: ir.Block, matrix: ir.Value, held: list[ir.Value]) -> None:
    writers = _touching(block, matrix, only_writes=True)
    for op in _touching(block, matrix):
        if isinstance(op, ir.TMemLoadOp):
            held = [*held, op.result]
        elif not isinstance(op, ir.TMemStoreOp):
            for inner in op.blocks:
                _drop_known_stores(inner, matrix, held if isinstance(op, ir.IfOp) else [])
            held = [] if op in writers else held
        elif op.value in held:
            op.erase()
        else:
            held = [op.value]


def _start_without_adding(store: ir.TMemStoreOp) -> None:
    matrix = store.buffer
    following = next((op for op in _touching(store.block, matrix) if store.is_before_in_block(op)), None)
    loop = following if isinstance(following, ir.ForOp) else None
    first = _touching(loop.body, matrix)[0] if loop else following
    if not isinstance(first, ir.TCMMAOp) or not ir.constant_of(first.adds):
        return
    builder = ir.Builder(first)
    first.adds = builder.compare("ne", loop.index, loop.lower) if loop else builder.constant(0, "i1")
    if loop and not trips_of(loop):
        builder = ir.Builder.after(loop, loop)

        def clear() -> None:
            builder.clone(store)

        builder.if_else(builder.compare("uge" if loop.is_unsigned else "sge", loop.lower, loop.upper), clear)
    store.erase()


def _compute_late(store: ir.TMemStoreOp) -> None:
    """As with attention's `total * shrink`: the matrix is then in registers only for that moment."""
    op = ir.producer_of(store.value)
    is_movable = isinstance(op, ir.Elementwise) and op.is_pure and len(op.results) == 1
    if op is not None and is_movable and op.block == store.block and len(ir.users_of(op.result)) == 1:
        op.move_before(store)


def _allocates(op: ir.Operation) -> bool:
    return any(isinstance(each, ir.AllocOp) and is_tmem(each.result) for each in (op, *ir.walk(op)))


def _sink(load: ir.TMemLoadOp) -> None:
    """To its first use, so that it waits for the dot no sooner than it must. It never needs more columns."""
    block, matrix = load.block, load.buffer
    ops = ir.operations_of(block)
    stops = {first_user_in(block, load.result), *_touching(block, matrix, only_writes=True)}
    ends_life = ir.block_of(matrix) == block and _touching(block, matrix)[-1] == load
    stop = next(op for op in ops[ops.index(load) + 1 :] if op in stops or (ends_life and _allocates(op)))
    load.move_before(stop)
    for inner in stop.blocks if isinstance(stop, ir.IfOp) else ():
        if all(holder_in(inner, user) for user in ir.users_of(load.result)):
            load.move_before(ir.operations_of(inner)[0])
