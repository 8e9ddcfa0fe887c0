"""Copies between strided arrays. The device's context must be current.

The driver copies runs of bytes. Anything else is rearranged by NumPy on the host, and by a small kernel
on the device, so that bytes between a view's elements are never written.
"""

from __future__ import annotations

import math
import struct

import numpy as np

from tegula.cuda import driver, memory, streams
from tegula.cuda.contexts import Context
from tegula.cuda.functions import Code, Function
from tegula.cuda.layouts import Layout
from tegula.errors import CudaError

_THREADS, _MAX_BLOCKS = 256, 4096

_Axis = tuple[int, int, int]
"""A size, with the strides of the destination and the source."""


def _simplify(to: Layout, source: Layout) -> tuple[int, int, list[_Axis]]:
    """Two addresses and the fewest axes that do the same copy, innermost first. Axis 0 is a run of bytes."""
    to_address, source_address, axes = to.address, source.address, []
    for size, to_stride, source_stride in zip(to.shape, to.strides, source.strides, strict=True):
        if to_stride < 0:
            to_address += (size - 1) * to_stride
            source_address += (size - 1) * source_stride
            to_stride, source_stride = -to_stride, -source_stride
        if size > 1:
            axes.append((size, to_stride, source_stride))
    merged = [(to.itemsize, 1, 1)]
    for size, to_stride, source_stride in sorted(axes, key=lambda axis: axis[1]):
        inner, inner_to, inner_source = merged[-1]
        if (to_stride, source_stride) == (inner * inner_to, inner * inner_source):
            merged[-1] = inner * size, inner_to, inner_source
        else:
            merged.append((size, to_stride, source_stride))
    return to_address, source_address, merged


def _is_one_run(to: Layout, source: Layout) -> bool:
    return len(_simplify(to, source)[2]) == 1


def copy_kernel_source(rank: int, unit: int) -> str:
    """PTX in which each thread moves `unit` bytes at a time, across the whole grid."""
    names = ["to", "from", "count"] + [f"{kind}{axis}" for axis in range(rank) for kind in ("n", "t", "f")]
    steps = "".join(
        f"""
    div.u64 %next, %rest, %n{axis}_;
    mul.lo.u64 %index, %next, %n{axis}_;
    sub.u64 %index, %rest, %index;
    mad.lo.u64 %write, %index, %t{axis}_, %write;
    mad.lo.u64 %read, %index, %f{axis}_, %read;
    mov.u64 %rest, %next;"""
        for axis in range(rank)
    )
    return f""".version 7.0
.target sm_80
.address_size 64
.visible .entry tegula_strided_copy({", ".join(f".param .u64 p_{name}" for name in names)})
{{
    .reg .b64 {", ".join(f"%{name}_" for name in names)};
    .reg .b64 %item, %step, %rest, %next, %index, %write, %read, %value;
    .reg .b32 %number;
    .reg .pred %finished;
    {" ".join(f"ld.param.u64 %{name}_, [p_{name}];" for name in names)}
    mov.u32 %number, %tid.x;
    cvt.u64.u32 %item, %number;
    mov.u32 %number, %ctaid.x;
    mad.wide.u32 %item, %number, {_THREADS}, %item;
    mov.u32 %number, %nctaid.x;
    mul.wide.u32 %step, %number, {_THREADS};
$loop:
    setp.ge.u64 %finished, %item, %count_;
    @%finished bra $end;
    mov.u64 %rest, %item;
    mov.u64 %write, %to_;
    mov.u64 %read, %from_;{steps}
    ld.global.u{8 * unit} %value, [%read];
    st.global.u{8 * unit} [%write], %value;
    add.u64 %item, %item, %step;
    bra $loop;
$end:
    ret;
}}
"""


def _transfer(context: Context, to: Layout, source: Layout, stream: int) -> None:
    """Either side may be on the host if the copy is one run."""
    to_address, source_address, ((run, _, _), *outer) = _simplify(to, source)
    if not outer:
        driver.call("cuMemcpyAsync", to_address, source_address, run, stream)
        return
    unit = math.gcd(8, run, to_address, source_address, *(stride for axis in outer for stride in axis[1:]))
    axes = [(run // unit, unit, unit)] * (run > unit) + outer
    key = "copy kernel", len(axes), unit
    if key not in context.cache:
        code = Code(context, copy_kernel_source(len(axes), unit).encode())
        context.cache[key] = Function(code, "tegula_strided_copy")
    count = math.prod(axis[0] for axis in axes)
    numbers = [to_address, source_address, count, *(number for axis in axes for number in axis)]
    grid = min(-(-count // _THREADS), _MAX_BLOCKS), 1, 1
    context.cache[key].enqueue(grid, (_THREADS, 1, 1), 0, stream, [struct.pack("q", n) for n in numbers])


def _packed(shape: tuple[int, ...], like: Layout) -> Layout:
    """A dense layout at address 0 that runs in the order and the directions of `like`."""
    dense = Layout.dense(shape, like.itemsize, like.axis_order)
    return dense.indexed(tuple(slice(None, None, -1 if stride < 0 else 1) for stride in like.strides))


def _host_array(layout: Layout, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(
        layout.shape, dtype, np.empty(layout.extent[1], np.uint8), layout.address, layout.strides
    )


def _refuse_capture(host: np.ndarray, device: Layout, stream: int) -> None:
    """A replay repeats the driver's copies, but not NumPy's."""
    if streams.is_capturing(stream) and not _is_one_run(device, Layout.of(host)):
        raise CudaError("a graph can capture a copy with the host only if both arrays have one dense layout")


def device_to_device(context: Context, to: Layout, source: Layout, stream: int) -> None:
    if not to.size or to == source:
        return
    if to.extent[0] >= source.extent[1] or source.extent[0] >= to.extent[1]:
        return _transfer(context, to, source, stream)
    packed = _packed(to.shape, to)
    with memory.temporary(context, packed.extent[1], stream) as address:
        _transfer(context, packed.moved(address), source, stream)
        _transfer(context, to, packed.moved(address), stream)


def upload(context: Context, to: Layout, host: np.ndarray, stream: int) -> None:
    """`host` has the shape of `to`. Along an axis where it is broadcast, it crosses the bus once."""
    if not to.size:
        return
    _refuse_capture(host, to, stream)
    if _is_one_run(to, Layout.of(host)):
        return _transfer(context, to, Layout.of(host), stream)
    distinct = host[tuple(slice(None if stride else 1) for stride in host.strides)]
    packed = _packed(distinct.shape, to)
    staged = _host_array(packed, host.dtype)
    staged[...] = distinct
    if staged.shape == to.shape and _is_one_run(to, packed):
        _transfer(context, to, Layout.of(staged), stream)
    else:
        with memory.temporary(context, packed.extent[1], stream) as address:
            _transfer(context, packed.moved(address), Layout.of(staged), stream)
            _transfer(context, to, packed.moved(address).broadcast(to.shape), stream)
    driver.call("cuStreamSynchronize", stream)  # Nothing promises that the driver has read `staged` yet.


def download(context: Context, host: np.ndarray, source: Layout, stream: int) -> None:
    """Waits for the stream if the host must rearrange the result."""
    if not source.size:
        return
    _refuse_capture(host, source, stream)
    if _is_one_run(Layout.of(host), source):
        return _transfer(context, Layout.of(host), source, stream)
    packed = _packed(source.shape, source)
    staged = _host_array(packed, host.dtype)
    if _is_one_run(packed, source):
        _transfer(context, Layout.of(staged), source, stream)
    else:
        with memory.temporary(context, packed.extent[1], stream) as address:
            _transfer(context, packed.moved(address), source, stream)
            _transfer(context, Layout.of(staged), packed.moved(address), stream)
    driver.call("cuStreamSynchronize", stream)
    host[...] = staged
