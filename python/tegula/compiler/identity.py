"""The compiler's own version, as the cache sees it."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

_PARTS = ("ir", "language", "frontend", "analysis", "passes", "backends", "compiler", "_native")


@functools.cache
def compiler_digest() -> str:
    """Changes with any file that takes part in a compile, so an edited checkout never runs stale code."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for part in _PARTS:
        for path in sorted((package / part).rglob("*")):
            if path.suffix == ".py" or path.name.startswith(("_dialects.", "_llvm.")):
                digest.update(str(path.relative_to(package)).encode())
                digest.update(path.read_bytes())
    return digest.hexdigest()
