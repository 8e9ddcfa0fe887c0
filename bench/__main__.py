"""Every CPU figure of docs/performance.md in one run. It redraws docs/speed.svg."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import chart, fused_ops, gpt2, kernels, latency, llama, ordinary, scaling
from bench.harness import give_peers_their_best, print_machine
from tegula.backends.cpu.machine import find_machine

give_peers_their_best()
print_machine()
latency.main()
scaling.run()
headlines = [*kernels.run(), *fused_ops.bench_fused_ops(), *gpt2.bench_prefill()]
chart.draw(headlines, Path(__file__).parent.parent / "docs" / "speed.svg")
ordinary.run()
llama.run()

if find_machine("avx512").runs_here():
    print("\nTegula and its peers, all held to AVX2:", flush=True)
    # Inductor's cache would hand this run the AVX-512 loops of the last, which then give wrong results.
    with tempfile.TemporaryDirectory() as folder:
        narrowed = {"TEGULA_CPU_FEATURES": "avx2", "TORCHINDUCTOR_CACHE_DIR": folder}
        for command in ["bench.kernels", "matmul", "gpu-tiles", "rows", "attention"], ["bench.ordinary"]:
            subprocess.run([sys.executable, "-m", *command], env=os.environ | narrowed, check=True)
