"""The launcher's side of its contract with the compiler, on handwritten PTX."""

import gc
import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tegula
from tegula import cuda, sim
from tegula.arguments.buffers import as_buffer
from tegula.backends.interface import Metadata, Options, Parameter
from tegula.backends.launches import FaultSite, GpuLaunch, Passed, TensorMapRecipe
from tegula.backends.nvidia.launcher import CudaLauncher
from tegula.cuda.interop import target_of_device
from tegula.targets import Target

ONE = (1, 1, 1)


def build(parameters, body, extra="", effects_known=True, faults=(), threads=128, **launch):
    """`parameters` maps names to types, and those that start with `out` are written. Thread 0 runs `body`."""
    bits = lambda type_: 64 if type_[0] == "*" else max(8, int("".join(filter(str.isdigit, type_))))  # noqa: E731
    declared = ", ".join(f".param .b{bits(type_)} {name}" for name, type_ in parameters.items())
    loads = " ".join(
        f".reg .b64 %{name}; ld.param.u{bits(type_)} %{name}, [{name}];" for name, type_ in parameters.items()
    )
    ptx = f""".version 8.0
.target sm_80
.address_size 64
.visible .entry kernel({declared}{extra})
{{
    .reg .b32 %r<4>; .reg .b64 %rd<4>; .reg .pred %p;
    mov.u32 %r0, %tid.x; setp.ne.u32 %p, %r0, 0; @%p ret;
    {loads}
    {body}
    ret;
}}"""
    described = [Parameter(name, type_, True, name.startswith("out")) for name, type_ in parameters.items()]
    metadata = Metadata(
        "kernel", Target("cuda:sm_80"), Options(), described, effects_known, faults=list(faults)
    )
    metadata.launch = GpuLaunch(threads, has_fault_record=bool(faults), **launch)
    # A real driver would read past the end of this cubin.
    return CudaLauncher(metadata, {"ptx": ptx} | ({"cubin": b"\x7fELF"} if sim.is_active() else {}))


def launch(launcher, *arguments, grid=ONE, stream=None):
    values = [as_buffer(each) or each for each in arguments]
    given = [each.stream for each in values if getattr(each, "stream", None) is not None]
    launcher(grid, values, next(iter(given), None) if stream is None else stream)


@pytest.fixture
def move():
    """out[at] = source[0] + 1, then out[at + 1] = source[0]."""
    return build(
        {"out": "*i32", "source": "*i32", "at": "i64"},
        """mad.lo.s64 %rd0, %at, 4, %out; ld.global.u32 %r0, [%source]; add.u32 %r0, %r0, 1;
        st.global.u32 [%rd0], %r0; ld.global.u32 %r1, [%source]; st.global.u32 [%rd0+4], %r1;""",
    )


def test_scalars_arrive_in_their_own_types():
    scalars = [
        ("u1", True, np.bool_),
        ("i8", -3, np.int8),
        ("fp16", 1.5, np.float16),
        ("i32", -(2**31), np.int32),
        ("bf16", -0.1, ml_dtypes.bfloat16),
        ("u64", 2**64 - 1, np.uint64),
        ("fp32", float("inf"), np.float32),
        ("fp64", 0.1, np.float64),
    ]
    stores = " ".join(f"st.global.u64 [%out+{8 * i}], %s{i}_;" for i in range(len(scalars)))
    launcher = build({"out": "*u64"} | {f"s{i}_": each[0] for i, each in enumerate(scalars)}, stores)
    out = np.zeros(len(scalars), np.uint64)
    launch(launcher, out, *(1e300 if type_ == "fp32" else value for type_, value, _ in scalars))
    assert out.tolist() == [int.from_bytes(np.array(v, t).tobytes(), "little") for _, v, t in scalars]


def test_the_block_and_the_grid():
    body = "mov.u32 %r0, %ntid.x; mov.u32 %r1, %nctaid.x; mov.u32 %r2, %nctaid.y; mov.u32 %r3, %nctaid.z;"
    launcher = build({"out": "*i32"}, body + "st.global.v4.u32 [%out], {%r0, %r1, %r2, %r3};", threads=64)
    out = np.zeros(4, np.int32)
    launch(launcher, out, grid=(2, 3, 4))
    assert out.tolist() == [64, 2, 3, 4]


def test_host_views_keep_their_aliasing(move):
    array = np.array([10, 20, 30, 40], np.int32)
    launch(move, array[::-1], array[1:], -2)
    assert array.tolist() == [10, 21, 21, 40]


def test_arrays_that_overlap_without_a_common_base_still_alias(move):
    memory = bytearray(np.array([10, 20, 30, 40], np.int32).tobytes())
    launch(move, np.frombuffer(memory, np.int32, offset=4), np.frombuffer(memory, np.int32, 2, offset=4), 0)
    assert np.frombuffer(memory, np.int32).tolist() == [10, 21, 21, 40]


@pytest.mark.parametrize("offset", [0, 1, 4, 15])
def test_copies_keep_their_alignment(offset):
    launcher = build({"out": "*u64", "bytes": "*u8"}, "st.global.u64 [%out], %bytes;")
    out, unaligned = np.zeros(1, np.uint64), np.frombuffer(bytes(40), np.uint8, offset=offset)
    launch(launcher, out, unaligned)
    assert out[0] != unaligned.ctypes.data and out[0] % 16 == unaligned.ctypes.data % 16


@pytest.mark.simulator
@pytest.mark.parametrize(("size", "at"), [(3, 2), (3, -1), (0, 0)])
def test_an_overrun_is_reported_and_the_next_launch_works(move, size, at):
    gc.collect()
    before = cuda.current_context().get_memory_info().free
    out, source = np.zeros(size, np.int32), np.ones(1, np.int32)
    with pytest.raises(tegula.KernelFault, match="kernel"):
        launch(move, out, source, at)
    assert not out.any()
    launch(move, out := np.zeros(3, np.int32), source, 1)
    assert out.tolist() == [0, 2, 1]
    assert cuda.current_context().get_memory_info().free == before


def test_copying_a_view_back_spares_what_others_wrote_meanwhile(move, monkeypatch):
    array, enqueue = np.zeros(4, np.int32), cuda.Function.enqueue
    monkeypatch.setattr(cuda.Function, "enqueue", lambda *given: (enqueue(*given), array.__setitem__(3, 9)))
    launch(move, array[:2], np.ones(1, np.int32), 0)
    assert array.tolist() == [2, 1, 0, 9]


def test_unknown_effects_refuse_host_arrays_on_a_real_gpu(monkeypatch):
    launcher = build({"out": "*i32"}, "st.global.u32 [%out], 5;", effects_known=False)
    monkeypatch.setattr(sim, "is_active", lambda: False)
    with pytest.raises(tegula.LaunchError, match=r"cannot copy argument `out`.*to_device"):
        launch(launcher, np.zeros(1, np.int32))
    launch(launcher, device := cuda.device_array(1, np.int32))
    assert device[0] == 5


@pytest.mark.two_gpus
def test_each_device_loads_its_own_copy(move):
    for ordinal in (1, 0):
        with cuda.gpus[ordinal]:
            out = cuda.device_array(2, np.int32)
        launch(move, out, np.array([ordinal], np.int32), 0)
        assert out.copy_to_host().tolist() == [ordinal + 1, ordinal]
        assert cuda.get_current_device().id == 0
    assert move.function(0).handle != move.function(1).handle


@pytest.mark.simulator
def test_a_loaded_kernel_survives_a_change_of_architecture(move):
    handle, out = move.function().handle, np.zeros(2, np.int32)
    for number, arch in enumerate(["sm_80", "sm_90", "sm_80"]):
        assert target_of_device(None, arch) == f"cuda:{arch}"
        launch(move, out, np.array([number], np.int32), 0)
        assert out.tolist() == [number + 1, number] and move.function().handle == handle


def test_a_launch_waits_for_the_stream_of_every_array(move, add):
    first, second = cuda.stream(non_blocking=True), cuda.stream(non_blocking=True)
    out, source = cuda.device_array(2, np.int32, stream=first), cuda.to_device(np.ones(1, np.int32), second)
    add(source, 4, second)
    launch(move, out, source, 0)
    add(source, 100, second)
    assert source[0] == 105 and out.copy_to_host().tolist() == [6, 5]


@pytest.mark.simulator
@pytest.mark.parametrize("how", ["given", "current"])
def test_a_launch_goes_to_the_chosen_stream(move, how):
    stream, cells = cuda.stream(non_blocking=True), cuda.mapped_array(3, np.int32)
    cells[:] = 0
    with (stream if how == "current" else cuda.default_stream()).as_current():
        launch(
            move,
            cells.ctypes.data,
            cells[2:].ctypes.data,
            0,
            stream=stream.handle if how == "given" else None,
        )
    cuda.default_stream().synchronize()
    assert cells[0] == 0
    stream.synchronize()
    assert cells[0] == 1


@pytest.fixture
def uses_scratch():
    """Each program writes the last word of its scratch, and the first stores the pointer."""
    return build(
        {"out": "*u64"},
        """ld.param.u64 %rd0, [scratch]; mov.u32 %r0, %ctaid.x; mad.wide.u32 %rd1, %r0, 256, %rd0;
        st.global.u32 [%rd1+252], %r0; st.global.u64 [%out], %rd0;""",
        extra=", .param .u64 scratch",
        scratch_bytes=256,
    )


def test_scratch_comes_from_the_allocator_if_there_is_one(uses_scratch):
    out, block, asked = cuda.device_array(1, np.uint64), cuda.device_array(768, np.uint8), []
    launch(uses_scratch, out, grid=(3, 1, 1))
    assert out[0] % 128 == 0
    tegula.set_allocator(
        lambda *request: asked.append(request) or SimpleNamespace(data_ptr=lambda: block.address)
    )
    try:
        launch(uses_scratch, out, grid=(3, 1, 1))
    finally:
        tegula.set_allocator(None)
    assert out[0] == block.address and asked == [(768, 128, 0)]


def test_graphs_capture_launches_but_not_host_arrays(move, uses_scratch):
    cells, pointer = cuda.to_device(np.zeros(2, np.int32)), cuda.to_device(np.zeros(1, np.uint64))
    with cuda.capture() as graph:
        launch(move, cells, cells, 0)
        launch(uses_scratch, pointer)
        with pytest.raises(tegula.LaunchError, match="`source` is a host array"):
            launch(move, cells, np.zeros(1, np.int32), 0)
    assert cells[0] == 0 == pointer[0]
    for _ in range(3):
        graph.launch()
    assert cells[0] == 3 and pointer[0] != 0


def test_a_filled_fault_record_raises():
    site = FaultSite("too big", "k.py", 7, [], has_detail=True)
    launcher = build(
        {"n": "i64"},
        """ld.param.u64 %rd0, [record]; setp.lt.s64 %p, %n, 5; @%p ret;
        st.global.u64 [%rd0], 1; st.global.u64 [%rd0+40], %n;""",
        extra=", .param .u64 record",
        faults=[site],
    )
    with pytest.raises(tegula.KernelFault, match=r"too big 6\n  at k.py:7, in program \(0, 0, 0\)"):
        launch(launcher, 6)
    launch(launcher, 4)
    assert launcher.warm_plan() is None


@pytest.fixture
def echo_map():
    """Stores the first words of its tensor map, which on the simulator are the address, strides and sizes."""
    recipe = TensorMapRecipe(1, (Passed(2), 24), (Passed(3), 1), (8, 16), "f16", 32, "zero")
    return build(
        {"out": "*u64", "base": "*fp16", "rows": "i32", "stride": "i64"},
        " ".join(
            f"ld.param.u64 %rd0, [map+{at}]; st.global.u64 [%out+{at}], %rd0;" for at in range(0, 88, 8)
        ),
        extra=", .param .align 64 .b8 map[128]",
        tensor_maps=(recipe,),
    )


@pytest.mark.simulator
def test_tensor_maps_are_built_from_the_arguments(echo_map):
    out, base = np.zeros(11, np.uint64), cuda.device_array((5, 32), np.float16)
    launch(echo_map, out, base, 5, 32)
    # The address, the stride, each size less one, and the box.
    assert struct.unpack("2Q24x2I12x2H24x", out.tobytes()) == (base.address, 64, 23, 4, 16, 8)
    launch(echo_map, out, base, 1, 3)
    launch(echo_map, out, base[:0], 0, 32)
    assert out.view(np.uint32)[10:12].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("start", "stride", "message"),
    [(1, 32, "starts 2 past one"), (0, 28, r"\[56\] bytes")],
)
def test_a_bad_descriptor_names_its_argument(echo_map, start, stride, message):
    with pytest.raises(tegula.ArgumentError, match=f"argument `base` of kernel .*{message}"):
        launch(echo_map, np.zeros(11, np.uint64), cuda.device_array(200, np.float16)[start:], 5, stride)


@pytest.mark.parametrize(("arch", "limit"), [("sm_80", 163 << 10), ("sm_90", 227 << 10)])
def test_shared_memory_up_to_the_device_s_limit(arch, limit):
    sim.activate(arch)
    body, out = "mov.u32 %r0, %dynamic_smem_size; st.global.u32 [%out], %r0;", np.zeros(1, np.int32)
    launch(launcher := build({"out": "*i32"}, body, shared_bytes=limit), out)
    assert out[0] == limit and launcher.function().active_blocks_per_multiprocessor() == 1
    with pytest.raises(
        tegula.OutOfResources, match=f"shared memory: needs {limit + 1}, and the limit is {limit}"
    ):
        launch(build({"out": "*i32"}, body, shared_bytes=limit + 1), out)


@pytest.mark.parametrize(
    ("described", "grid", "message"),
    [
        ({"threads": 2048}, ONE, "threads: needs 2048, and the limit is 1024"),
        ({}, (1, 65536, 1), "axis 1 of the grid: needs 65536, and the limit is 65535"),
        ({"threads": 1024, "cooperative": True}, (133, 2, 1), "needs 266, and the limit is 264"),
    ],
)
def test_other_limits(described, grid, message):
    with pytest.raises(tegula.OutOfResources, match=message):
        launch(build({"n": "i32"}, "", **described), 0, grid=grid)


def test_a_cooperative_grid_is_resident_at_once():
    """Each program waits for all the others."""
    launcher = build(
        {"out": "*i32"},
        """atom.global.add.u32 %r0, [%out], 1; mov.u32 %r1, %nctaid.x;
        $wait: ld.acquire.gpu.global.u32 %r0, [%out]; setp.lt.u32 %p, %r0, %r1; @%p bra $wait;""",
        cooperative=True,
        threads=32,
    )
    out = np.zeros(1, np.int32)
    launch(launcher, out, grid=(20, 1, 1))
    assert out[0] == 20
