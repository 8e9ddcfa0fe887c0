"""The tuner's search of a CPU matmul space, beside timing every config with `do_bench`'s defaults."""

import tempfile
import time
import timeit

import numpy as np

import tegula
from bench.harness import give_peers_their_best
from examples.matmul import matmul_kernel
from tegula.testing import do_bench

SIZE = 1024
AXES = {"BLOCK_M": [32, 64, 128, 256], "BLOCK_N": [32, 64, 128, 256], "BLOCK_K": [32, 64, 128, 256]}
CONFIGS = list(tegula.SearchSpace(AXES))
REPEATS = 5

a, b, out = (np.random.default_rng(seed).standard_normal((SIZE, SIZE), np.float32) for seed in range(3))
ARGUMENTS = a, b, out, SIZE, SIZE, SIZE, SIZE, 1, SIZE, 1, SIZE, 1


def grid(meta):
    return (tegula.cdiv(SIZE, meta["BLOCK_M"]) * tegula.cdiv(SIZE, meta["BLOCK_N"]),)


def launcher(config):
    return lambda: matmul_kernel[grid](*ARGUMENTS, GROUP_M=8, **config.all_kwargs())


def exhaustive():
    return min(CONFIGS, key=lambda config: do_bench(launcher(config)))


def tuned():
    kernel = tegula.autotune(CONFIGS, ["M", "N", "K"], cache_results=False)(matmul_kernel)
    kernel[grid](*ARGUMENTS, GROUP_M=8)
    return kernel.best_config


def timed(search):
    """From the disk cache alone, as in a new process."""
    matmul_kernel.clear_cache()
    start = time.perf_counter()
    return search(), time.perf_counter() - start


def true_times(contenders):
    """Timed afresh, so that neither search is its own judge: every config, then the front in many turns."""

    def lower_quartiles(configs, turns):
        times = [[timeit.timeit(launcher(config), number=1) for config in configs] for _ in range(turns)]
        return dict(zip(configs, np.quantile(times, 0.25, axis=0), strict=True))

    rough = lower_quartiles(CONFIGS, 9)
    return lower_quartiles(list(dict.fromkeys(sorted(rough, key=rough.get)[:8] + contenders)), 80)


def main():
    print(f"fp32 matmul {SIZE}x{SIZE}x{SIZE}, {len(CONFIGS)} configs")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        tegula.settings.cache_dir = first
        _, cold_sweep = timed(exhaustive)
        tegula.settings.cache_dir = second
        _, cold_search = timed(tuned)
        print(f"cold: tuner {cold_search:.1f} s, exhaustive {cold_sweep:.1f} s")
        swept, sweep_seconds = timed(exhaustive)
        searches = [timed(tuned) for _ in range(REPEATS)]
        times = true_times([swept, *(config for config, _ in searches)])
    best = min(times.values())
    print(f"the best config takes {best * 1e3:.2f} ms")
    for name, (config, took) in [
        ("exhaustive", (swept, sweep_seconds)),
        *(("tuner", each) for each in searches),
    ]:
        print(
            f"warm: {name:<10} {took:5.2f} s, {took / sweep_seconds:.2f} of exhaustive; "
            f"chose {tuple(config.kwargs.values())}, {times[config] / best - 1:.1%} over the best"
        )


if __name__ == "__main__":
    give_peers_their_best()
    main()
