"""One instance of each class whose attributes only an instance shows. Both sides make them with this code."""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def fill(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 1.0)


@triton.jit
def mistaken(x):
    tl.static_assert(False)


class _Tensor:
    """As much of PyTorch's as a `TensorWrapper` reads."""

    data, device, shape, dtype = None, "cpu", (1,), np.dtype("int32")

    def data_ptr(self) -> int:
        return 0

    clone = cpu = element_size = new_empty = stride = to = data_ptr


def instances() -> dict[str, Any]:
    target = GPUTarget("cuda", 90, 32)
    backend = triton.compiler.make_backend(target)
    source = triton.compiler.ASTSource(fill, {"x": "*fp32", "N": "constexpr"}, {"N": 8})
    compiled = triton.compile(source, target)
    try:
        triton.compile(triton.compiler.ASTSource(mistaken, {"x": "*fp32"}), target)
    except triton.CompilationError as error:
        mistake = error
    config = triton.Config({"N": 8})
    return {
        "triton.runtime.jit.JITFunction()": fill,
        "triton.runtime.jit.KernelParam()": fill.params[0],
        "triton.runtime.jit.MockTensor()": triton.MockTensor(tl.float32),
        "triton.runtime.jit.TensorWrapper()": triton.reinterpret(_Tensor(), tl.float32),
        "triton.runtime.jit.ConstexprFunction()": triton.constexpr_function(instances),
        "triton.runtime.autotuner.Config()": config,
        "triton.runtime.autotuner.Autotuner()": triton.autotune([config], [], do_bench=min)(fill),
        "triton.runtime.autotuner.Heuristics()": triton.heuristics({})(fill),
        "triton.runtime.errors.OutOfResources()": triton.OutOfResources(2, 1, "threads"),
        "triton.runtime.errors.PTXASError()": triton.runtime.errors.PTXASError("text"),
        "triton.runtime.errors.InterpreterError()": triton.InterpreterError("text"),
        "triton.runtime.errors.AutotunerError()": triton.runtime.errors.AutotunerError("text"),
        "triton.runtime.cache.FileCacheManager()": triton.runtime.cache.get_cache_manager("00"),
        "triton.compiler.errors.CompilationError()": mistake,
        "triton.compiler.compiler.ASTSource()": source,
        "triton.compiler.compiler.CompiledKernel()": compiled,
        "triton.compiler.compiler.CompiledKernel().metadata": compiled.metadata,
        "triton.compiler.compiler.CompiledKernel().metadata.target": compiled.metadata.target,
        "triton.backends.nvidia.compiler.CUDABackend()": backend,
        "triton.backends.nvidia.compiler.CUDAOptions()": backend.parse_options({}),
        "triton.language.core.constexpr()": tl.constexpr(1),
        "triton.language.core.dtype()": tl.float32,
        "triton.language.core.pointer_type()": tl.pointer_type(tl.float32),
        "triton.language.core.block_type()": tl.block_type(tl.float32, [4]),
    }
