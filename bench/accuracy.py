"""The worst error of each math function in units in the last place: `python -m bench.accuracy`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import tegula
import tegula.language as tl
from bench.math_reference import ARITY, FUNCTIONS, samples, true_values, ulp_errors
from tegula.backends.cpu.machine import find_machine

BLOCK = 128


@tegula.jit
def apply_each(operands, results, count, FUNCTIONS: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(operands + offsets), tl.load(operands + count + offsets)
    c, d = tl.load(operands + 2 * count + offsets), tl.load(operands + 3 * count + offsets)
    for i in tl.static_range(len(FUNCTIONS)):
        function = getattr(tl.extra.libdevice, FUNCTIONS[i][0])
        tl.store(results + i * count + offsets, function(*(a, b, c, d)[: FUNCTIONS[i][1]]))


def evaluate(names: Sequence[str], operands: np.ndarray) -> np.ndarray:
    """A row of results for each function."""
    count = operands.shape[1]
    results = np.empty((len(names), count), operands.dtype)
    functions = tuple((name, ARITY.get(name, 1)) for name in names)
    apply_each[(count // BLOCK,)](operands, results, count, functions, BLOCK)
    return results


def worst_errors(name: str, batches: Any, places: Sequence[str]) -> list[float]:
    worst = np.zeros(len(places))
    for operands in batches:
        truth = true_values(name, operands)
        for column, place in enumerate(places):
            is_level = place in cpu_levels()
            tegula.settings.target, tegula.settings.cpu_features = (
                ("cpu", place) if is_level else (place, None)
            )
            errors = ulp_errors(name, evaluate([name], operands)[0], truth)
            worst[column] = max(worst[column], errors.max())
    return list(worst)


def cpu_levels() -> list[str]:
    return [level for level in ("avx512", "avx2", "sse4", "neon") if find_machine(level).runs_here()]


def every_fp32() -> Any:
    operands = np.zeros((4, 1 << 16), np.uint32)
    for start in range(0, 1 << 32, 1 << 16):
        operands[0] = np.arange(1 << 16, dtype=np.uint32) + start
        yield operands.view(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="functions; all by default")
    parser.add_argument("--on", nargs="+", default=cpu_levels(), help="CPU levels or targets")
    parser.add_argument("--fp32", type=int, default=1 << 22, help="inputs; 0 for every value of one operand")
    parser.add_argument("--fp64", type=int, default=1 << 13, help="inputs; 0 for none")
    options = parser.parse_args()
    sizes = (
        {np.float32: options.fp32, np.float64: options.fp64} if options.fp64 else {np.float32: options.fp32}
    )
    inputs = {dtype: [samples(dtype, tegula.cdiv(max(n, 256), BLOCK) * BLOCK)] for dtype, n in sizes.items()}
    columns = [f"fp{np.finfo(dtype).bits} {place}" for dtype in sizes for place in options.on]
    print(f"| function | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for name in options.names or sorted(FUNCTIONS):
        row = []
        for dtype, count in sizes.items():
            row += worst_errors(name, inputs[dtype] if count else every_fp32(), options.on)
        print(f"| {name} | {' | '.join(f'{np.ceil(error * 10) / 10:.1f}' for error in row)} |", flush=True)


if __name__ == "__main__":
    main()
