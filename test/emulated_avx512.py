"""A pytest plug-in, for `make test-avx512`: any x86 host seems to have AVX-512 with VNNI and bf16.

Each kernel is lowered for that CPU, and LLVM must make code of it. What runs is the same IR compiled for the
real host, with a C++ function for each intrinsic. So this checks our lowering, and not LLVM's instructions.
"""

import ctypes
import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tegula.backends import llvm
from tegula.backends.cpu.machine import find_machine

_DECLARATION = re.compile(r"^declare (.*) @llvm\.x86\.avx512\w*\.([\w.]+)\.512\((.*)\).*$", re.MULTILINE)


def _definition(declaration):
    result, name, parameters = declaration.groups()
    types = [each.removesuffix(" immarg") for each in parameters.split(", ")]
    function, numbers = name.replace(".", "_"), range(len(types))
    lines = [
        f"declare void @{function}(ptr{', ptr' * len(types)})",
        f"define internal {result} @emulated.{name}({', '.join(f'{types[n]} %v{n}' for n in numbers)}) {{",
        *(f"%p{n} = alloca {types[n]}\nstore {types[n]} %v{n}, ptr %p{n}" for n in numbers),
        f"%out = alloca {result}",
        f"call void @{function}(ptr %out{''.join(f', ptr %p{n}' for n in numbers)})",
        f"%result = load {result}, ptr %out",
        f"ret {result} %result\n}}",
    ]
    return "\n".join(lines)


def _for_any_x86(text):
    text = re.sub(
        r"@llvm\.x86\.avx512\w*\.([\w.]+)\.512", r"@emulated.\1", _DECLARATION.sub(_definition, text)
    )
    return re.sub(r'"(target-cpu|target-features|tune-cpu)"="[^"]*"', r'"\1-was"', text)


def pytest_configure(config):
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "avx512.so"), Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", "-std=c++20", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    native, plain = llvm.load(), find_machine("avx512")
    host, emit = native.host_machine(), native.emit

    def emit_for_the_host(text, machine, assembly, level, **options):
        code = emit(text, machine, assembly, level, **options)
        if assembly or "+avx512f" not in machine.features:
            return code
        # Optimising also works round LLVM's bugs for the host.
        return emit(native.optimize(_for_any_x86(text), host, "function(adce)", []), host, False, level)

    wide = dataclasses.replace(plain, cpu="znver5", features=plain.features | {"avx512vnni", "avx512bf16"})
    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    patches.setattr(native, "host_machine", wide.for_llvm)
    patches.setattr(native, "emit", emit_for_the_host)
    find_machine.cache_clear()
