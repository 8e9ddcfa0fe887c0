"""LLVM's optimiser, code generators and object loader, without MLIR."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

from tegula.errors import ToolchainError
from tegula.interrupts import uninterrupted


@functools.cache
@uninterrupted
def load() -> Any:
    """The native module of `lib/Target`; `include/tegula/Target/Target.h` describes it."""
    try:
        wheel = importlib.util.find_spec("llvm")
        for folder in (wheel and wheel.submodule_search_locations) or ():
            if (library := Path(folder, "lib", "libLLVM.so")).exists():
                ctypes.CDLL(str(library))
        native = importlib.import_module("tegula._native._llvm")
        # Under this many blocks, CodeGenPrepare starts over after each change. The default is 10,000.
        native.set_option("cgpp-huge-func", "1000")
        # For that, the parser would verify each module, as we do after it.
        native.set_option("disable-auto-upgrade-debug-info", "true")
        return native
    except (ImportError, OSError) as error:
        raise ToolchainError(
            f"this needs LLVM and Tegula's native modules, which did not load: {error}. "
            "Reinstall Tegula, or run `make build` in a checkout."
        ) from error
