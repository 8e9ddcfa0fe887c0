"""The first step: compiles the kernels, and packs them with the Python that runs them."""

import functools
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import tegula

from .cases import CASES, Calling, describe

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
SIZE_LIMIT = 50 * 10**6

_ENTRY = '''"""Run this folder with Python. It needs NumPy, ml_dtypes and cuda-bindings."""

import sys
from pathlib import Path

from gpu_check.__main__ import main

sys.exit(main(["run", str(Path(__file__).parent / "kernels"), *sys.argv[1:]]))
'''


def _plan(kernel, grid, *args, **kwargs):
    return kernel.plan(*args, **kwargs)


def compile_kernels(folder, architectures, names):
    """Writes a bundle for each architecture, and a manifest of what is in them."""
    folder.mkdir(parents=True, exist_ok=True)
    too_large = {}
    for arch in architectures:
        print(f"Compiling for {arch}", flush=True)
        kernels, too_large[arch] = [], []
        for case in (CASES[name] for name in names):
            planner = Calling(functools.partial(_plan, getattr(case.module, case.kernel_name)))
            for config in case.configs:
                try:
                    for size in (case.ragged, case.small, case.timed):
                        arrays = [np.empty(shape, case.dtype) for shape in case.shapes(*size)]
                        plan = case.call(planner, arrays, config)
                        kernels.append(tegula.compile(plan.source, f"cuda:{arch}", vars(plan.options)))
                except tegula.OutOfResources:
                    too_large[arch].append([case.name, describe(config)])
        tegula.export(folder / f"{arch}.tegula", kernels)
    manifest = {"version": FORMAT_VERSION, "cases": list(names), "too_large": too_large}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def _copy_python(source, destination):
    for path in source.rglob("*.py"):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def pack(archive, architectures, names):
    """Writes a .tar.gz that unpacks to the folder `tegula-gpu-check`. Its only binaries are GPU code."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) / "tegula-gpu-check"
        compile_kernels(root / "kernels", architectures, names)
        _copy_python(Path(tegula.__file__).parent, root / "tegula")
        _copy_python(Path(tegula.examples.__file__).parent, root / "tegula" / "examples")
        _copy_python(Path(__file__).parent, root / "gpu_check")
        (root / "__main__.py").write_text(_ENTRY)
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(root, root.name)
    size = archive.stat().st_size
    if size > SIZE_LIMIT:
        raise tegula.TegulaError(f"{archive} has {size:,} bytes, and the limit is {SIZE_LIMIT:,}")
    print(f"Wrote {archive} ({size / 1e6:.1f} MB). On the GPU machine:")
    print(f"  tar xf {archive.name} && python {root.name}")
