"""The libdevice functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tegula import ir
from tegula.errors import CompilationError

_Function = Callable[..., Any]

_LIBRARY = {
    "__nv_fdiv_rn": np.divide,
    "__nv_ddiv_rn": np.divide,
    "__nv_fsqrt_rn": np.sqrt,
    "__nv_dsqrt_rn": np.sqrt,
}


def library_call(op: ir.Operation) -> _Function:
    symbol = ir.attribute_of(op, "symbol")
    if symbol not in _LIBRARY:
        raise CompilationError(f"the interpreter has no function {symbol}")
    return _LIBRARY[symbol]
