"""Kernels that fill the stand-ins of arrays, and bring them back."""

import tegula.language as tl
from tegula.runtime import jit


@jit
def _own_block(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)


@jit(do_not_specialize=["count"])
def copy_kernel(source, target, count, BLOCK: tl.constexpr):
    """With no source, it writes zeros."""
    start, lanes = _own_block(BLOCK)
    inside = lanes < min(count - start, BLOCK).to(tl.int32)
    values = 0 if source is None else tl.load(source + start + lanes, inside)
    tl.store(target + start + lanes, values, inside)


@jit(do_not_specialize=["count", "copies", "stride"])
def add_copies_kernel(source, target, count, copies, stride, BLOCK: tl.constexpr):
    start, lanes = _own_block(BLOCK)
    inside = lanes < min(count - start, BLOCK).to(tl.int32)
    total = tl.load(source + start + lanes, inside, 0.0)
    for copy in range(1, copies):
        total += tl.load(source + (copy * stride.to(tl.int64) + start) + lanes, inside, 0.0)
    inside &= total != 0  # The gaps of a view are not ours to write.
    tl.store(
        target + start + lanes, tl.load(target + start + lanes, inside, 0.0).to(total.dtype) + total, inside
    )
