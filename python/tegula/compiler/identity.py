"""The compiler's own version, as the cache sees it."""

from __future__ import annotations

import functools
import hashlib
import os
from typing import Any

from tegula.backends import backend_for
from tegula.backends.interface import Backend, Options

_PARTS = ("ir", "language", "frontend", "analysis", "passes", "backends", "compiler", "_native")


def digest_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


@functools.cache
def compiler_digest() -> str:
    """Changes with any file that takes part in a compile, so an edited checkout never runs stale code."""
    package, digest = os.path.dirname(os.path.dirname(__file__)), hashlib.sha256()
    for part in _PARTS:
        for folder, subfolders, names in os.walk(os.path.join(package, part)):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for name in sorted(names):
                if name.endswith(".py") or name.startswith(("_dialects.", "_llvm.")):
                    digest.update(os.path.join(folder[len(package) :], name).encode())
                    with open(os.path.join(folder, name), "rb") as file:
                        digest.update(file.read())
    return digest.hexdigest()


def backend_digest(backend: Backend, options: Options) -> str:
    return digest_of(compiler_digest(), backend.target, backend.fingerprint(options))


def target_fingerprint(target: Any) -> str:
    """Changes with the compiler, its tools, and the features of the machine that `target` names."""
    return backend_digest(backend_for(target), Options())
