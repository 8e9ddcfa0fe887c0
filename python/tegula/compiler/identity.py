"""The compiler's own version, as the cache sees it."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from tegula import settings
from tegula.backends import backend_for
from tegula.backends.interface import Backend, Options
from tegula.language.dtypes import float32

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MODULES = ("elements.py", "targets.py")
_PARTS = (
    *("dialects", "ir", "language", "frontend", "analysis", "passes", "backends", "compiler"),
    *("gradients", "_native"),
)


def digest_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


@functools.cache
def _compiler_files() -> list[str]:
    """A file that is added later takes no part in a compile until one of these is edited to import it."""
    files = [os.path.join(_PACKAGE, name) for name in _MODULES]
    for part in _PARTS:
        for folder, subfolders, names in os.walk(os.path.join(_PACKAGE, part)):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for name in sorted(names):
                if name.endswith(".py") or name.startswith(("_dialects.", "_llvm.")):
                    files.append(os.path.join(folder, name))
    return files


def _library_sizes() -> list[tuple[str, int]]:
    """They tell builds of LLVM and MLIR apart, which are too large to read and too slow to load."""
    specs = filter(None, map(importlib.util.find_spec, ("llvm", "mlir")))
    folders = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    patterns = "lib/libLLVM.so", "_mlir_libs/libMLIRPythonCAPI.so*"
    files = (file for folder in folders for pattern in patterns for file in folder.glob(pattern))
    return sorted((file.name, file.stat().st_size) for file in files)


@functools.cache
def compiler_digest() -> str:
    """Changes with any file that takes part in a compile, so an edited checkout never runs stale code."""
    digest = hashlib.sha256(repr((sys.version, np.__version__, _library_sizes())).encode())
    for path in _compiler_files():
        digest.update(os.fsencode(path[len(_PACKAGE) :]))
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def compiler_was_edited() -> bool:
    """After an edit or an upgrade, a running process may mix two versions, and no digest stands for that."""
    try:
        return any(settings.loaded_at < os.stat(path).st_mtime <= time.time() for path in _compiler_files())
    except OSError:
        return True


def backend_digest(backend: Backend, options: Options) -> str:
    # A kernel can read how a dtype is spelt, which the `triton` alias changes.
    return digest_of(compiler_digest(), backend.target, backend.fingerprint(options), repr(float32))


def target_fingerprint(target: Any) -> str:
    """Changes with the compiler, its tools, and the features of the machine that `target` names."""
    return backend_digest(backend_for(target), Options())
