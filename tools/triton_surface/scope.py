"""What the check does not ask of the alias. Names that only raise are in `tegula.compat.internals`."""

import re

LEFT_OUT = {
    "triton._C": "the bindings of Triton's C++ compiler",
    "Gluon": "another language, written against Triton's own layouts",
    "Proton": "a profiler with a native library of its own",
    "AMD": "Tegula has no back end for these GPUs",
}
_LEFT_OUT = re.compile(r"\._C\b|[._]gluon[._]|\.gluon$|\.profiler\b|[._]proton|\.(amd|hip)(_knobs)?\b")

DELIBERATE = {
    "triton.runtime.autotuner.autotune(cache_results)": "tuning results are kept on disk by default",
    "triton.runtime.autotuner.Autotuner(cache_results)": "the same",
    **{
        f"triton.language.core.{owner}({name})": "only the compiler makes a descriptor"
        for owner in ("tensor_descriptor", "tensor_descriptor_base")
        for name in ("handle", "block_type", "base", "shape", "strides", "block_shape")
    },
    "triton.compiler.compiler.CompiledKernel": "Triton's constructor takes the files of Triton's cache",
    "triton.compiler.compiler.IRSource": "Triton's constructor takes a context from triton._C",
}
"""Defaults and constructors that differ, each under the path of its definition in Triton."""


def is_left_out(path: str) -> bool:
    return _LEFT_OUT.search(path) is not None
