"""AOTInductor for an H100 that is not there, with the simulator as its driver.

PyTorch exports a model on fake CUDA tensors and writes its C++. Stand-ins answer its questions about the GPU,
and compile each kernel where it would time them. The model's function, and those that load and launch its
kernels, are built as they are, over `aot_tensors.h` in place of PyTorch's tensors. The simulator has no use
for a cubin, so they are given each one's PTX.
"""

import ctypes
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch._inductor import codecache, select_algorithm
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, StaticTritonCompileResult
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention

import tegula
from tegula import cuda

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=227 << 10,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
NO_REAL_TENSORS = {"pattern_matcher": False, "joint_graph_constant_folding": False}
ANY_LENGTH = {0: torch.export.Dim.DYNAMIC}


class Written(BaseException):
    """Holds the C++, which only a PyTorch for CUDA could build as a whole."""


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    # A PyTorch without CUDA cannot even index a fake CUDA tensor, until it has a device guard: the CPU's.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]
    monkeypatch.setattr(joint_graph, "lazy_init", lambda *_: None)  # It traces patterns that are not used.
    for name, answer in {
        "get_device_properties": H100,
        "get_device_capability": (9, 0),
        "get_device_name": H100.name,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    properties = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
    monkeypatch.setattr(DeviceProperties, "create", lambda device: properties)
    interface = torch._dynamo.device_interface.CudaInterface
    monkeypatch.setattr(interface, "synchronize", lambda *_: None)
    monkeypatch.setattr(interface.Worker, "get_device_properties", lambda *_: H100)
    for name in "exchange_device", "maybe_exchange_device", "current_device":
        monkeypatch.setattr(interface, name, lambda *_: 0)
    monkeypatch.setattr(torch.utils._triton, "has_triton_tma_device", lambda: True)
    monkeypatch.setattr("torch._inductor.template_heuristics.triton.has_triton_stable_tma_api", lambda: True)


@pytest.fixture
def kernels(monkeypatch):
    """Those that Inductor has saved. Of several configs or templates, it is given the last."""
    saved = []

    def compile_kernels(wrapper):
        exec(wrapper.kernel_autotune_defs.getvalue() + "\nasync_compile.wait(globals())", scope := {})
        for tuner in scope.values():
            if isinstance(tuner, CachingAutotuner):
                tuner.save_gpu_kernel(0, tuner.launchers[-1])
                saved.append(tuner.launchers[-1].bin)

    def stop(graph, wrapper_code, kernel_code, *args, **kwargs):
        raise Written(wrapper_code + kernel_code)

    monkeypatch.setattr(PythonWrapperCodegen, "generate_and_run_autotune_block", compile_kernels)
    monkeypatch.setattr(codecache.AotCodeCompiler, "compile", stop)
    selector = select_algorithm.get_algorithm_selector_cache()
    monkeypatch.setattr(selector, "preprocessing_fns", [lambda choices: choices[-1:]])
    return saved


def write_cpp(function, *arrays, dynamic=None, options=()):
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, *inputs: function(*inputs)})()
    with FakeTensorMode():
        inputs = tuple(
            torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device="cuda") for x in arrays
        )
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic and (dynamic,))
    with pytest.raises(Written) as stopped:
        torch._inductor.aot_compile(program.module(), inputs, options=NO_REAL_TENSORS | dict(options))
    return stopped.value.args[0]


@pytest.fixture
def run_cpp(kernels, tmp_path):
    def run(source, like, *arrays):
        """The model's one result, which has the shape and type of `like`."""
        ptx = {kernel.asm["cubin"]: kernel.asm["ptx"] for kernel in kernels}
        for cubin in map(Path, re.findall(r'loadKernel\("(.*?)"', source)):
            (tmp_path / cubin.name).write_text(ptx[cubin.read_bytes()])

        def parts(pattern):
            return "\n".join(re.findall(pattern, source, re.S | re.M))

        names = set(re.findall(r"kernels_\.(\w+) == nullptr", source))
        text = f"""
            #include "aot_tensors.h"
            struct AOTInductorModelKernels : Modules {{ {"".join(f"CUfunction {x}{{}};" for x in names)} }};
            {parts(r"^#define CUDA_DRIVER_CHECK.*?void launchKernel.*?^}")}
            {parts(r"^template <[^;{]*?typename kernels_type_>.*?^}$")}
            {parts(r"^void AOTInductorModel::run_impl.*?^}")}
            RUN_MODEL
        """
        (tmp_path / "model.cpp").write_text(text)
        (toolkit,) = (
            found
            for x in find_spec("nvidia").submodule_search_locations
            for found in Path(x).glob("*/include/cuda.h")
        )
        folders = f"-I{toolkit.parent}", f"-I{Path(__file__).parent}"
        command = "c++", "-std=c++17", "-shared", "-fPIC", *folders, "model.cpp", "-o", "model.so"
        subprocess.run(command, cwd=tmp_path, check=True)

        inputs, result = [cuda.to_device(each) for each in arrays], np.empty_like(like)
        described = [[x.address, x.dtype.itemsize, *(*x.shape, 0, 0, 0)[:4]] for x in inputs]
        arguments = np.array(described, np.int64), result
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # The driver that this process already has.
        with cuda.current_context():
            pointers = (ctypes.c_void_p(each.ctypes.data) for each in arguments)
            library = ctypes.CDLL(str(tmp_path / "model.so"))
            assert library.run(bytes(tmp_path), len(inputs), *pointers, result.nbytes) == 0
        return result

    return run


def randn(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def test_a_reduction_of_any_length(run_cpp):
    source = write_cpp(lambda x: (x * 2).softmax(1), randn(30, 100), dynamic=(ANY_LENGTH,))
    x = randn(7, 100)
    expected = (torch.from_numpy(x) * 2).softmax(1).numpy()
    np.testing.assert_allclose(run_cpp(source, expected, x), expected, rtol=1e-5)


def test_an_embedding_keeps_its_bounds_check(run_cpp, kernels):
    table, rows = randn(30, 20), np.array([3, 29, 0, 3], np.int32)
    source = write_cpp(lambda table, rows: torch.embedding(table, rows) * 2, table, rows)
    np.testing.assert_array_equal(run_cpp(source, table[rows], table, rows), table[rows] * 2)
    (kernel,) = kernels
    assert "__assertfail" in kernel.asm["ptx"]


def test_a_matmul_builds_its_tensor_maps_in_scratch_memory(run_cpp, kernels):
    options = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.enable_persistent_tma_matmul": True,
        "test_configs.max_mm_configs": 1,
    }
    a, b = randn(200, 128, dtype=np.float16), randn(136, 128, dtype=np.float16)
    source = write_cpp(lambda a, b: (a @ b.T).relu(), a, b, options=options)
    expected = np.maximum(a.astype(np.float32) @ b.T, 0).astype(np.float16)
    np.testing.assert_allclose(run_cpp(source, expected, a, b), expected, rtol=2e-3, atol=1e-3)
    (kernel,) = kernels
    assert "cp.async.bulk.tensor" in kernel.asm["ptx"] and kernel.metadata.global_scratch_size


def test_flex_attention(run_cpp, kernels):
    def causal(score, batch, head, row, key):
        return torch.where(row >= key, score, -torch.inf)

    q, k, v = (randn(1, 2, 140, 64, dtype=np.float16) * factor for factor in (1, 0.5, 2))
    source = write_cpp(lambda q, k, v: flex_attention(q, k, v, causal), q, k, v)
    inputs = (torch.from_numpy(each).float() for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True).half().numpy()
    np.testing.assert_allclose(run_cpp(source, expected, q, k, v), expected, atol=1e-2)
    assert "cp.async" in kernels[-1].asm["ptx"] and "wgmma" in kernels[-1].asm["ptx"]


@triton.jit
def product_kernel(a, b, out, K: tl.constexpr):
    left, right = (tl.make_tensor_descriptor(x, [128, K], [K, 1], [128, 64]) for x in (a, b))
    total, i = tl.zeros((128, 128), tl.float32), tl.arange(0, 128)
    for k in tl.range(0, K, 64, warp_specialize=True):
        total = tl.dot(left.load([0, k]), right.load([0, k]).T, total)
    tl.store(out + i[:, None] * 128 + i, total)


def test_the_warps_that_the_compiler_adds_are_launched(run_cpp, kernels):
    def function(a, b):
        product_kernel[(1,)](a, b, out := a.new_empty(128, 128, dtype=torch.float32), 192)
        return out

    a, b = randn(2, 128, 192, dtype=np.float16)
    expected = a.astype(np.float32) @ b.T
    np.testing.assert_allclose(run_cpp(write_cpp(function, a, b), expected, a, b), expected, atol=1e-3)
    (kernel,) = kernels
    assert kernel.metadata.gpu.threads > 32 * kernel.metadata.num_warps


@triton.jit
def scale_kernel(x, out, n, factor, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, None if EVEN else i < n) * factor, i < n)


def scale_with(kernel, **options):
    def function(x):
        out, n = torch.zeros_like(x), x.numel() - 3
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x.sin()[3:], out, n, 2.5, **options)
        return out

    return function


def test_a_launch_becomes_one_of_the_models_kernels(run_cpp):
    completed = triton.heuristics({"EVEN": lambda given: given["BLOCK"] == 1})(scale_kernel)
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 32)], key=[])(completed)
    source = write_cpp(scale_with(tuned), randn(50), dynamic=(ANY_LENGTH,))
    x = randn(300)
    expected = np.pad(np.sin(x[3:]) * 2.5, (0, 3))
    np.testing.assert_allclose(run_cpp(source, expected, x), expected, rtol=1e-5)


def test_what_needs_the_host_is_refused(kernels, monkeypatch):
    hooked = triton.autotune([triton.Config({"BLOCK": 32}, pre_hook=len)], key=[])(scale_kernel)
    with pytest.raises(Exception, match=r"cannot take this launch of scale_kernel: its tuner has a hook"):
        write_cpp(scale_with(hooked, EVEN=False), randn(50))
    with pytest.raises(Exception, match="would drop the option enable_fp_fusion"):
        write_cpp(scale_with(scale_kernel, EVEN=False, BLOCK=32, enable_fp_fusion=False), randn(50))
    monkeypatch.setattr(tegula.settings, "debug", True)
    with pytest.raises(Exception, match=r"C\+\+ cannot launch triton_\w+: it is a debug build"):
        write_cpp(torch.cos, randn(50))


def test_the_static_launcher_leaves_our_kernels_to_their_own():
    """It would check no precondition, and pass no tensor map."""
    kernel = scale_kernel.warmup(*[triton.MockTensor(torch.float32)] * 2, 5, 1.0, False, 32, grid=(1,))
    with torch._inductor.config.patch(use_static_triton_launcher=True):
        assert (
            StaticTritonCompileResult.can_statically_launch(kernel, {}, {"device_type": "cuda"}, None) is None
        )
