"""Compiles kernels with Triton and nvcc, whose PTX is known to work on hardware. No GPU is needed."""

import functools
import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import triton
from cuda.pathfinder import find_nvidia_binary_utility
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

from sim import device

TYPE_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "uint8": "u8",
    "int16": "i16",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
}


@dataclass(frozen=True)
class TritonKernel:
    ptx: str
    arch: str
    metadata: tuple

    def edited(self, ptx):
        assert ptx != self.ptx
        return replace(self, ptx=ptx)

    def __call__(self, grid, *arguments, races=True, order=None):
        meta = self.metadata
        grid = np.atleast_1d(grid)
        grid[0] *= meta.num_ctas
        maps = iter(meta.tensordesc_meta or ())
        flat = []
        for argument in arguments:
            if not isinstance(argument, device.TensorMap):
                flat.append(argument)
                continue
            layout, array = next(maps), argument.array
            swizzle = [0, 32, 64, 128][layout["swizzle"]]
            packed = "16U4_ALIGN16B" if layout["fp4_padded"] else None
            flat.append(replace(argument, box=tuple(layout["block_size"]), swizzle=swizzle, packed=packed))
            flat += [*array.shape, *(np.int64(stride // array.itemsize) for stride in array.strides)]
        scratch = np.zeros(max(1, meta.global_scratch_size * int(np.prod(grid))), np.uint8)
        device.run(
            self.ptx,
            meta.name,
            grid,
            32 * meta.num_warps,
            *flat,
            scratch,
            np.uint64(0),
            shared=meta.shared,
            arch=self.arch,
            races=races,
            order=order,
            cluster=meta.num_ctas if meta.num_ctas > 1 else None,
        )


def _type_of(argument):
    if isinstance(argument, np.ndarray):
        return "*" + TYPE_NAMES[argument.dtype.name]
    if isinstance(argument, device.TensorMap):
        layout = f",{argument.layout!r}" if argument.layout else ""
        return f"tensordesc<{TYPE_NAMES[argument.array.dtype.name]}{list(argument.box)}{layout}>"
    return "fp32" if isinstance(argument, float) else "i32"


@functools.cache
def _compile(function, arch, types, aligned, settings):
    constants = {name: value for name, value in settings if name in function.arg_names}
    options = {name: value for name, value in settings if name not in constants}
    options["enable_fp_fusion"] = True
    signature = dict(zip(function.arg_names, types + ("constexpr",) * len(constants), strict=True))
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
        function, signature, constants, hints
    )
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = os.path.join(os.environ["TEGULA_CACHE_DIR"], "triton")
        compiled = triton.compile(source, GPUTarget("cuda", int(arch[3:]), 32), options)
    return TritonKernel(compiled.asm["ptx"], arch, compiled.metadata)


def with_triton(function, arch, *arguments, **settings):
    """Specialises as Triton's launcher does. `settings` are constexprs and compiler options."""
    aligned = tuple(
        index
        for index, argument in enumerate(arguments)
        if isinstance(argument, np.ndarray) or (isinstance(argument, int) and argument % 16 == 0)
    )
    return _compile(function, arch, tuple(map(_type_of, arguments)), aligned, tuple(settings.items()))


def run_triton(function, arch, grid, *arguments, **settings):
    kernel = with_triton(function, arch, *arguments, **settings)
    kernel(grid, *arguments)
    return kernel


@functools.cache
def with_nvcc(file, arch, *flags):
    """The PTX of a file beside this one."""
    nvcc = find_nvidia_binary_utility("nvcc")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernels.ptx"
        source = Path(__file__).with_name(file)
        command = [nvcc, "-ptx", "-lineinfo", f"-arch={device.target_of(arch)}", *flags, source, "-o", output]
        # nvcc crashes with the AddressSanitizer that `make test-sanitized` preloads.
        subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)
        return output.read_text()
