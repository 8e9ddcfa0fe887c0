"""The names that exist only because Triton has them: each does its job."""

import ast
import collections
import ctypes
import dataclasses
import inspect
import os
import pickle
import time
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.tools import ragged_tma

import tegula


def new_copy():
    @triton.jit
    def copy(x, out, n, pair, N: tl.constexpr):
        tl.static_assert(N > 1, "too short")
        tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * n + pair[0])

    return copy


def arguments(size=8):
    return torch.arange(8.0), torch.zeros(8), 32, (1, None), size


@pytest.fixture(params=["cpu", "sim:sm_90"])
def target(request, monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", request.param)


def test_compiling_step_by_step_makes_what_the_launch_wants(target, monkeypatch, tmp_path):
    monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path))
    kernel, jit = new_copy(), triton.runtime.jit
    kernels, keys, chip, backend, binder = kernel.device_caches[0]
    bound, specialization, options = binder(*arguments(), num_warps=2)
    pairs = [("*fp32", "D"), ("*fp32", "D"), ("i32", "D"), (("constexpr",) * 2, (1, None)), ("constexpr", 8)]
    assert specialization == pairs and options == {"num_warps": 2}
    assert (
        jit.create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments())[1] == pairs
    )
    key = jit.compute_cache_key(keys, specialization, options)
    parsed, signature, constants, attrs = kernel._pack_args(backend, options, bound, specialization, options)
    assert constants == {(3, 0): 1, (3, 1): None, (4,): 8} and set(attrs) == {(0,), (1,), (2,)}
    ahead = kernel.compile(kernel.ASTSource(kernel, signature, constants, attrs), chip, vars(parsed))
    assert key not in kernels
    launched = kernel[(1,)](*arguments(), num_warps=2)
    assert kernels[key] is launched and launched.hash == ahead.hash == launched.metadata.hash
    assert triton.compile(triton.compiler.ASTSource(kernel, signature, constants, attrs)).name == "copy"


@pytest.mark.parametrize(
    "forget",
    [
        lambda kernel: kernel.device_caches.clear(),
        lambda kernel: kernel.device_caches[0][0].clear(),
        lambda kernel: setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder)),
    ],
)
def test_clearing_the_device_caches_forgets_warm_launches(forget):
    kernel = new_copy()
    assert not kernel.device_caches and 0 not in kernel.device_caches
    first = [kernel[(1,)](*arguments()) for _ in range(2)][-1]
    assert [list(cache[0].values()) for cache in kernel.device_caches.values()] == [[first]]
    forget(kernel)
    assert kernel[(1,)](*arguments()) is not first
    assert pickle.loads(pickle.dumps(kernel)).src == kernel.src


def test_a_kernel_made_from_text():
    """As triton_kernels specialises one."""
    text = "def fill(out, VALUE: tl.constexpr):\n    tl.store(out, VALUE * SCALE)\n"

    def empty():
        pass

    scope = {"tl": tl, "SCALE": tl.constexpr(3), "__name__": __name__}
    function = types.FunctionType(empty.__code__, scope)
    exec(text, scope)
    function.__signature__, function.__name__ = inspect.signature(scope["fill"]), "fill"
    kernel = triton.JITFunction(function)
    kernel._unsafe_update_src(text)
    kernel[(1,)](out := torch.zeros(1), 2)
    assert out.item() == 6 and kernel.get_capture_scope() is scope


def test_a_compiled_kernel_has_tritons_metadata(monkeypatch):
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_90")
    kernel = new_copy()[(1,)](*arguments(), num_warps=2)
    facts = kernel.metadata
    assert (facts.target.arch, facts.arch, facts.warp_size, facts.global_scratch_size) == (90, "sm90", 32, 0)
    assert kernel.packed_metadata == (2, 1, facts.shared)
    with pytest.raises(tegula.LaunchError, match="cannot be changed"):
        kernel.packed_metadata = (2, 2, facts.shared)
    assert Path(kernel.metadata_group["copy.cubin"]).read_bytes() == kernel.asm["cubin"]
    assert "STG" in triton.tools.disasm.get_sass(kernel.asm["cubin"], "copy")
    module, function, registers, _, _ = driver.active.utils.load_binary(
        "copy", kernel.asm["ptx"].encode(), facts.shared, 0
    )
    assert function and registers > 0
    driver.active.utils.unload_module(module)
    driver.active.utils.set_printf_fifo_size(1 << 20)
    assert not driver.active.utils.is_stream_capturing(0)


def test_the_nvidia_back_end():
    from triton.backends.nvidia import compiler

    backend = triton.compiler.make_backend(chip := GPUTarget("cuda", 90, 32))
    options = backend.parse_options({"num_warps": 8})
    assert isinstance(options, compiler.CUDAOptions) and backend.get_target_name(options) == "cuda:90"
    assert options.hash() != dataclasses.replace(options, num_warps=4).hash()
    sizes = compiler.min_dot_size(chip)
    assert [sizes(each, each)[2] for each in (tl.int8, tl.float16, tl.float32, tl.float64)] == [32, 16, 8, 4]
    assert list(map(compiler.ptx_get_version, ["11.8", "12.4", "12.8", "13.1"])) == [78, 84, 87, 91]
    assert compiler.get_ptx_version_from_options(options, 90) >= 90
    assert os.path.exists(os.path.join(triton.backends.nvidia.driver.include_dirs[0], "cuda.h"))


def test_errors():
    from triton.compiler.errors import CompileTimeAssertionFailure

    with pytest.raises(CompileTimeAssertionFailure) as caught:
        new_copy()[(1,)](*arguments(1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.error_message == "static assertion failed: too short"
    assert error.src[error.node.col_offset :].startswith("tl.static_assert")
    with pytest.raises(triton.CompilationError) as caught:
        new_copy()[(1,)](*arguments("eight"))
    assert not isinstance(caught.value, CompileTimeAssertionFailure)
    theirs = triton.CompilationError("a = 1\nb = 2", ast.parse("a = 1\nb = 2").body[1], "no")
    assert theirs.error_message == "no" and "b = 2" in str(theirs)


def test_an_internal_imports_and_says_what_it_is():
    from triton.compiler.code_generator import CodeGenerator, ast_to_ttir

    for use in (ast_to_ttir, type("Mine", (CodeGenerator,), {})):
        with pytest.raises(NotImplementedError, match="Triton's front end"):
            use(None)
    assert not hasattr(CodeGenerator, "visit")


def test_the_hosts_events_tell_the_time():
    interface = driver.active.get_device_interface()
    start, end = (interface.Event(enable_timing=True) for _ in range(2))
    before = time.perf_counter()
    start.record()
    time.sleep(0.002)
    end.record()
    interface.synchronize()
    assert 2 <= start.elapsed_time(end) <= (time.perf_counter() - before) * 1e3


def test_the_allocator_is_visible():
    from triton.runtime._allocation import NullAllocator, _allocator

    assert isinstance(_allocator.get(), NullAllocator)
    token = _allocator.set(print)
    assert tegula.hooks.allocator() is print
    _allocator.reset(token)
    assert tegula.hooks.allocator() is None


def test_peak_rates_and_clocks(monkeypatch, tmp_path):
    from triton import testing

    assert testing._summarize_statistics([3.0, 1.0, 2.0], [0.5, 1], "mean") == [2, 3]
    monkeypatch.setattr(tegula.settings, "target", "sim:sm_80")
    (clock,) = testing.nvsmi(["clocks.max.sm"])
    # From NVIDIA's data sheet of the A100.
    assert testing.get_max_tensorcore_tflops(torch.float16, clock * 1e3) == pytest.approx(312, rel=0.01)
    assert testing.get_max_simd_tflops(torch.float32, clock * 1e3) == pytest.approx(19.5, rel=0.01)
    (tool := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\necho "$3" >> {tmp_path}/log\necho "900, 1215"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert testing.nvsmi(["power.limit", "memory.total"]) == [900, 1215]
    with testing.set_gpu_clock(clock, *testing.nvsmi(["clocks.max.memory"])) as (tflops, gbps):
        assert (tflops, gbps) == pytest.approx((312, testing.get_dram_gbps()), rel=0.01)
    assert (tmp_path / "log").read_text().split()[-2:] == ["-rmc", "-rgc"]


def test_memcheck_finds_a_load_out_of_bounds():
    check = triton.testing.cuda_memcheck(size=16)(lambda size: new_copy()[(1,)](*arguments(size)))
    check(size=8)
    with pytest.raises(tegula.KernelFault):
        check(size=16)
    assert not tegula.settings.debug


def test_an_interpreted_function():
    kernel = triton.runtime.interpreter.InterpretedFunction(new_copy().fn)
    x, out, *rest = arguments()
    assert kernel[(1,)](x, out, *rest).metadata.target == "interpret" and out.equal(32 * x + 1)


def test_a_copy_of_knobs_is_set_aside_until_it_is_assigned():
    usual, fresh = knobs.language, knobs.language.copy()
    fresh.fp32_default = "ieee"
    assert tegula.settings.fp32_default is None and "TRITON_F32_DEFAULT" not in os.environ
    knobs.language = fresh
    assert tegula.settings.fp32_default == "ieee" and usual.fp32_default is None
    assert fresh.copy().reset().fp32_default is None and fresh.fp32_default == "ieee"
    knobs.language = usual
    assert tegula.settings.fp32_default is None and isinstance(usual, knobs.language_knobs)


def test_knobs_of_ones_own(monkeypatch):
    class Mine(knobs.base_knobs):
        size, on = knobs.env_int("MY_SIZE", 3), knobs.env_bool("MY_ON")
        kind = knobs.env_class("MY_KIND", "dict")

    mine = Mine()
    monkeypatch.setenv("MY_KIND", "collections:Counter")
    with mine.scope():
        mine.size = 5
        monkeypatch.setenv("MY_ON", "yes")
        assert mine.knobs == {"size": 5, "on": True, "kind": collections.Counter}
        assert os.environ["MY_SIZE"] == "5"
    assert (mine.size, mine.on) == (3, False)


@pytest.mark.filterwarnings("ignore::tegula.errors.NoEffectWarning")
def test_a_remote_cache(monkeypatch, tmp_path):
    cache, stored = triton.runtime.cache, {}

    class Remote(cache.RemoteCacheBackend):
        def get(self, filenames):
            return {name: stored[name] for name in filenames if name in stored}

        def put(self, filename, data):
            stored[filename] = data

    with knobs.cache.scope():
        knobs.cache.manager_class, knobs.cache.remote_manager_class = cache.RemoteCacheManager, Remote
        manager = cache.get_cache_manager("00")
        manager.put_group("group", {"a": manager.put("text", "a")})
        monkeypatch.setattr(tegula.settings, "cache_dir", str(tmp_path))
        path = Path(cache.get_cache_manager("00").get_group("group")["a"])
    assert path.read_text() == "text" and path.is_relative_to(tmp_path)


def test_building_c():
    source = "int twice(int x) { return FACTOR * x; }"
    path = triton.runtime.build.compile_so_from_src(source, "twice", ccflags=["-DFACTOR=2"])
    assert ctypes.CDLL(path).twice(21) == 42
    with pytest.raises(tegula.ToolchainError, match="FACTOR"):
        triton.runtime.build.compile_so_from_src(source, "twice")


def test_microscaled_tensors():
    from triton.tools.mxfp import MXFP4Tensor, MXScaleTensor

    values = torch.arange(-60, 60).reshape(3, 5, 8) / 8
    fp4 = MXFP4Tensor(values)
    expected = values.numpy().astype(ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(fp4.data, expected.view(np.uint8))
    np.testing.assert_array_equal(fp4.to(torch.float32), expected.astype(np.float32))
    for dim in range(3):
        assert fp4.unpack_packed_tensor(fp4.to_packed_tensor(dim), dim, values.shape).equal(fp4.data)
    assert MXFP4Tensor(torch.tensor([0.5, 6.0])).to_packed_tensor(0).tolist() == [0x71]
    scales = MXScaleTensor(torch.tensor([0.3, 1.0, 7.9, 0.0, -1.0])).to(torch.float32)
    np.testing.assert_array_equal(scales, [0.25, 1, 4, np.nan, np.nan])
    assert set(MXScaleTensor(size=200).random(0.5, 2.0).to(torch.float32).tolist()) == {0.5, 1, 2}


@triton.jit
def ragged_kernel(source, stored, added, start, size):
    block = ragged_tma.load_ragged(source, start, size, [0, 0])
    ragged_tma.store_ragged(stored, start + 1, size + 2, [0, 0], block + 1)
    ragged_tma.atomic_add_ragged(added, start, size, [0, 0], block + 1)


def test_ragged_descriptors(target):
    x, stored, added = torch.arange(20.0 * 16).reshape(20, 16), torch.zeros(20, 16), torch.ones(20, 16)
    ragged_kernel[(1,)](
        *(ragged_tma.create_ragged_descriptor(each, [8, 16]) for each in (x, stored, added)), 6, 3
    )
    assert stored[7:10].equal(x[6:9] + 1) and stored[10:12].eq(1).all() and stored.count_nonzero() == 5 * 16
    assert added[6:9].equal(x[6:9] + 2) and (added - 1).count_nonzero() == 3 * 16
