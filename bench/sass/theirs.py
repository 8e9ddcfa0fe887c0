"""Triton's side, which `cache` runs as a process of its own: it reads its work from the standard input."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import triton

from tegula import sim

from . import builds
from .absent_gpu import describe_to_triton
from .cases import Case, cases
from .launches import Launch, prepared, write
from .peak import peak_cases

sys.path.append(str(Path(__file__).parents[2] / "test"))
from sim import device, peers


class _Tensor:
    """What Triton asks of a tensor when it specialises."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype = array, array.dtype

    def data_ptr(self) -> int:
        return self._array.ctypes.data


def build(launch: Launch, arch: str, cache: Path, case: Case | None = None) -> builds.Build:
    try:
        compiled, seconds = builds.cpu_seconds(prepared(launch, arch, cache, _Tensor))
        counts = _simulate(case, compiled, arch) if case else {}
    except Exception as error:  # A peer may raise anything, and the simulator may find a fault in its code.
        return builds.failure(error)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return builds.Build(
        sass=builds.disassembled(compiled.asm["cubin"]),
        ptx=compiled.asm["ptx"],
        registers=max(map(int, re.findall(r"REG:(\d+)", usage))),
        shared=compiled.metadata.shared,
        warps=compiled.metadata.num_warps,
        seconds=seconds,
        simulated=counts,
    )


def _simulate(case: Case, compiled: Any, arch: str) -> dict[str, Any]:
    arguments, passed = case.copies(device.TensorMap), []
    for x, kind in zip(arguments, compiled.src.signature.values(), strict=False):
        if isinstance(x, device.TensorMap) and not compiled.metadata.tensordesc_meta:
            # Without TMA, Triton passes a descriptor's fields one by one.
            shape, strides = x.array.shape, [np.int64(each // x.array.itemsize) for each in x.array.strides]
            passed += [x.array, *map(np.int64, shape), *strides, np.False_, np.False_, *shape, *strides]
        elif kind != "constexpr":
            passed.append(x)
    with sim.recording() as launches:
        peers.TritonKernel(compiled.asm["ptx"], arch, compiled.metadata)(case.grid, *passed, races=False)
    return builds.simulated(launches, (getattr(x, "array", x) for x in arguments if not np.isscalar(x)))


def main() -> None:
    work = json.load(sys.stdin)
    arch, cache, known = work["arch"], Path(work["cache"]), cases() | peak_cases(work["arch"])
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # As Tegula does.
    describe_to_triton(arch)
    sim.activate(arch)
    for path, described in [(None, asdict(known["add"].launch())), *work["launches"].items()]:
        launch = Launch(**described)
        with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
            made = build(launch, arch, cache, known.get(launch.name))
        if path:  # The first is there so that imports do not count as compile time.
            write(Path(path), json.dumps(asdict(made)))


if __name__ == "__main__":
    main()
