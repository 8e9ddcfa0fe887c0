"""PTX and cubins from elsewhere."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tegula.cuda import driver
from tegula.cuda.arrays import DeviceNDArray, checked_dtype
from tegula.cuda.contexts import current_context
from tegula.cuda.functions import Code, ErrorLog, Function
from tegula.cuda.layouts import Layout
from tegula.errors import CudaError

Image: TypeAlias = "str | bytes | os.PathLike[str]"

_KINDS = {".ptx": "PTX", ".cubin": "CUBIN", ".fatbin": "FATBINARY", ".o": "OBJECT", ".a": "LIBRARY"}
_MAGIC = {b"\x7fELF": "CUBIN", b"\x50\xed\x55\xba": "FATBINARY", b"!<ar": "LIBRARY"}


def _read(image: Image) -> tuple[bytes, str]:
    """Its bytes, and its kind as `CUjitInputType` names it. Text of one line is a path."""
    if isinstance(image, os.PathLike) or (isinstance(image, str) and not set(image) & set("\n;{")):
        path = Path(image)
        if path.suffix not in _KINDS:
            raise ValueError(f"cannot load {str(path)!r}: expected a file that ends in {', '.join(_KINDS)}")
        return path.read_bytes(), _KINDS[path.suffix]
    if not isinstance(image, (str, bytes, bytearray, memoryview)):
        raise TypeError(f"expected PTX, a cubin or a path, but got a {type(image).__name__}")
    data = image.encode() if isinstance(image, str) else bytes(image)
    return data, _MAGIC.get(data[:4], "PTX")


def _link(inputs: list[tuple[bytes, str]]) -> bytes:
    log = ErrorLog()
    linker = driver.call("cuLinkCreate", *log.arguments)
    try:
        for number, (data, kind) in enumerate(inputs):
            given = data + b"\0" * (kind == "PTX")
            which = getattr(driver.api().CUjitInputType, f"CU_JIT_INPUT_{kind}")
            log.call("cuLinkAddData", linker, which, given, len(given), b"input %d" % number, 0, [], [])
        address, size = log.call("cuLinkComplete", linker)
        return ctypes.string_at(int(address), size)
    finally:
        driver.call("cuLinkDestroy", linker)


class Module:
    """Code that is loaded on one GPU."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._functions: dict[str, Function] = {}

    def get_function(self, name: str) -> Function:
        if name not in self._functions:
            self._functions[name] = Function(self._code, name)
        return self._functions[name]

    def get_global(self, name: str, dtype: Any = np.uint8) -> DeviceNDArray:
        """A `.global` or `.const` variable, as a one-dimensional view."""
        element, context = checked_dtype(dtype), self._code.context
        with context:
            result, address, size = driver.api().cuModuleGetGlobal(self._code.handle, name.encode())
        if result == driver.api().CUresult.CUDA_ERROR_NOT_FOUND:
            raise CudaError(f"the module has no variable named {name!r}", int(result))
        driver.check("cuModuleGetGlobal", result)
        layout = Layout(int(address), (size,), (1,), 1)
        return DeviceNDArray(layout, np.dtype(np.uint8), context, self._code).view(element)


def load_module(image: Image, *, link: Iterable[Image] = (), ptx: str | None = None) -> Module:
    """Loads PTX, a cubin or a file of either on the current GPU, linked with those in `link`.

    `ptx` is loaded instead if the driver has no use for a cubin.
    """
    inputs = [
        _read(each) for each in (image, *([link] if isinstance(link, (str, bytes, os.PathLike)) else link))
    ]
    context = current_context()
    return Module(Code(context, _link(inputs) if len(inputs) > 1 else inputs[0][0], ptx))
