"""Times Tegula and its peers side by side, and prints the ratios."""

import os
import platform
import statistics
import sys
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

# With glibc's defaults, each large result is made of fresh pages, which slows allocating peers fourfold.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# Inductor's pool of compilers takes seconds to start, on the cores that are being timed.
_QUIET = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Some machines set these, which hold the peers to slower kernels or slower thread pools.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY")
# An AVX2 run stands for a CPU that has nothing newer, so there the peers get no more than we do.
_AVX2_ONLY = {
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
# OpenBLAS's idle threads spin for about 0.1 s, and would take a core from whoever is timed next.
_SETTLE_SECONDS = 0.12


def give_peers_their_best():
    """Restarts the process in the environment that suits the peers. Call it before any timing."""
    wanted = {name: value for name, value in os.environ.items() if name not in _HANDICAPS}
    wanted |= _ALLOCATOR | _QUIET
    if wanted.get("TEGULA_CPU_FEATURES") == "avx2":
        wanted |= _AVX2_ONLY
    if wanted != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, wanted)


def seconds(function, duration=0.15):
    """The median time of a call, over at least three calls and `duration` seconds."""
    function()
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fastest(launch, configs):
    """The config with which `launch(config)` is quickest."""
    if len(configs) == 1:
        return configs[0]
    time.sleep(_SETTLE_SECONDS)
    timed = sorted((seconds(lambda c=config: launch(c), 0.03), i) for i, config in enumerate(configs))
    finalists = [configs[i] for _, i in timed[:3]]
    return min(finalists, key=lambda config: seconds(lambda: launch(config), 0.1))


@dataclass
class Result:
    name: str
    peer: str
    ours: float
    theirs: float
    ratios: list
    """The peer's time over ours, in each round."""
    note: str = ""

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    def __str__(self):
        spread = f"{min(self.ratios):.2f}-{max(self.ratios):.2f}"
        times = f"{self.ours * 1e3:9.3f} ms {self.theirs * 1e3:9.3f} ms"
        return f"{self.name:<42} {times} {self.ratio:6.2f}x ({spread})  {self.peer}  {self.note}".rstrip()


def compare(name, ours, peers, note="", rounds=5):
    """Times `ours` and each of `peers` (name: function) in turns, and prints it beside the fastest."""
    functions = [ours, *peers.values()]
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, found in zip(functions, times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            found.append(seconds(function))
    peer, theirs = min(zip(peers, times[1:], strict=True), key=lambda pair: statistics.median(pair[1]))
    ratios = [slow / quick for slow, quick in zip(theirs, times[0], strict=True)]
    result = Result(name, peer, statistics.median(times[0]), statistics.median(theirs), ratios, note)
    print(result, flush=True)
    return result


def geometric_mean(name, results):
    """One result for several, with a mean for each round."""
    mean = statistics.geometric_mean
    ratios = [mean(each) for each in zip(*(result.ratios for result in results), strict=True)]
    ours, theirs = mean(r.ours for r in results), mean(r.theirs for r in results)
    combined = Result(name, results[0].peer, ours, theirs, ratios, "geometric mean")
    print(combined, flush=True)
    return combined


def print_machine():
    import threadpoolctl

    import tegula
    from tegula.backends.cpu.machine import find_machine

    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    model = names[0].partition(":")[2].strip() if names else platform.machine()
    machine, cores = find_machine(tegula.settings.cpu_features or ""), len(os.sched_getaffinity(0))
    print(f"{model} ({machine.cpu}, {machine.vector_bytes * 8}-bit vectors), {cores} cores")
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", "torch")]
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"]
    versions += [f"OpenBLAS {pool['version']} ({pool['architecture']} kernels)" for pool in pools]
    print(f"tegula {tegula.__version__}, " + ", ".join(versions))
    print(f"{'':<42} {'Tegula':>12} {'peer':>12}  ratio (range of rounds)")
