"""The cost of a warm launch beside `torch.add`, and of starting up beside NumPy and Triton."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tegula
import tegula.language as tl
from bench.harness import Result, give_peers_their_best, print_machine

_CALLS, _ROUNDS, _STARTS = 2000, 41, 7

_KERNEL = """
import {name} as triton, {name}.language as tl

@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)
"""
_FIRST_RESULT = """
import numpy as np
a, out = np.ones(16, np.float32), np.zeros(16, np.float32)
add[(1,)](a, a, out, 16, BLOCK=16)
assert out[15] == 2
"""
# With no GPU, Triton can fetch a kernel from its cache but not launch it, so it has less to do than we have.
_FIRST_HIT = """
from triton.backends.compiler import GPUTarget
signature = {"a": "*fp32", "b": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
triton.compile(triton.compiler.ASTSource(add, signature, {"BLOCK": 16}), target=GPUTarget("cuda", 90, 32))
"""
_IMPORT = """
import time, numpy
start = time.perf_counter()
import {name}
print(time.perf_counter() - start)
"""


@tegula.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


def side_by_side(name, peer, ours, theirs, rounds, unit, scale):
    """`ours` and `theirs` each return a time. They take turns, so that a busy moment slows both."""
    ours(), theirs()
    times = [(ours(), theirs()) for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    result = Result(name, peer, *medians, [slow / quick for quick, slow in times])
    low, _, high = statistics.quantiles(result.ratios)
    shown = " ".join(f"{each * scale:9.3f} {unit}" for each in medians)
    print(f"{name:<42} {shown} {result.ratio:6.2f}x ({low:.2f}-{high:.2f}, quartiles)  {peer}", flush=True)
    return result


def launches():
    import torch

    scope = {"torch": torch, "tegula": tegula, "add": add}
    for name in ("a", "b", "out"):
        scope[name], scope[f"t{name}"] = np.ones(16, np.float32), torch.ones(16)
    configs = [tegula.Config({"BLOCK": 16}), tegula.Config({"BLOCK": 32})]
    scope["tuned"] = tegula.autotune(configs, key=["n"])(add)
    scope["guided"] = tegula.heuristics({"BLOCK": lambda args: tegula.next_power_of_2(args["n"])})(add)
    scope["compiled"] = add.specialize(scope["a"], scope["b"], scope["out"], 16, BLOCK=16)
    grid = "lambda meta: (tegula.cdiv(16, meta['BLOCK']),)"
    cases = {
        "launch, NumPy arrays": "add[(1,)](a, b, out, 16, BLOCK=16)",
        "launch, tensors": "add[(1,)](ta, tb, tout, 16, BLOCK=16)",
        "launch under autotune": "tuned[(1,)](a, b, out, 16)",
        "launch under autotune, tensors, grid fn": f"tuned[{grid}](ta, tb, tout, 16)",
        "launch under heuristics": "guided[(1,)](a, b, out, 16)",
        "launch of a CompiledKernel": "compiled[(1,)](a, b, out, 16)",
    }

    def timer(statement):
        return lambda: timeit.timeit(statement, globals=scope, number=_CALLS) / _CALLS

    peer = timer("torch.add(ta, tb, out=tout)")
    return [
        side_by_side(name, "torch.add", timer(text), peer, _ROUNDS, "us", 1e6) for name, text in cases.items()
    ]


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        # Installed packages have their bytecode, so let these runs make ours.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment |= {
            "TEGULA_CACHE_DIR": folder,
            "TRITON_CACHE_DIR": folder,
            "TRITON_DEFAULT_FP_FUSION": "1",
        }

        def timer(label, text):
            script = Path(folder, f"{label}.py")
            script.write_text(text)

            def run():
                start = time.perf_counter()
                printed = subprocess.check_output([sys.executable, script], env=environment)
                return float(printed) if printed else time.perf_counter() - start

            return run

        imports = [timer(f"import_{name}", _IMPORT.format(name=name)) for name in ("tegula", "triton")]
        ours = timer("ours", _KERNEL.format(name="tegula") + _FIRST_RESULT)
        theirs = timer("theirs", _KERNEL.format(name="triton") + _FIRST_HIT)
        return [
            side_by_side("import, after NumPy", "Triton", *imports, _STARTS, "ms", 1e3),
            side_by_side("new process to first cached result", "Triton", ours, theirs, _STARTS, "ms", 1e3),
        ]


def main():
    return launches() + start_up()


if __name__ == "__main__":
    give_peers_their_best()
    print_machine()
    main()
