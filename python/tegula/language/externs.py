"""Calls of functions in LLVM libraries: libdevice on every target, and those of `extern_libs` on a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tegula import dialects
from tegula.errors import CompilationError
from tegula.language import dtypes
from tegula.language.casts import to_tensor
from tegula.language.extra.catalogue import BY_SYMBOL
from tegula.language.shapes import broadcast_all
from tegula.language.tiles import constant_dtype, constant_flag, constant_text, describe, emit, tensor
from tegula.language.tracing import builtin, tracer


@builtin
def extern_elementwise(
    lib_name: str, lib_path: str, args: Any, arg_type_symbol_dict: Any, is_pure: bool
) -> tensor:
    """Calls a library's function on each element. The table maps argument types to `(symbol, result type)`.

    The symbol is sought in the option `extern_libs` and in libdevice. `lib_name` and `lib_path` are unused.
    """
    if not isinstance(args, tuple) or not isinstance(arg_type_symbol_dict, Mapping):
        raise CompilationError(
            "extern_elementwise needs a list of arguments and a dict of signatures, "
            f"but found {describe(args)} and {describe(arg_type_symbol_dict)}"
        )
    inputs = [to_tensor(each) for each in args]
    given = tuple(each.dtype for each in inputs)
    if given not in arg_type_symbol_dict:
        offered = " or ".join(map(_listed, arg_type_symbol_dict)) or "nothing"
        raise CompilationError(f"this external function takes {offered}, but found {_listed(given)}")
    symbol, result = arg_type_symbol_dict[given]
    return call_external(constant_text(symbol, "a symbol"), inputs, constant_dtype(result), is_pure)


def _listed(types: Any) -> str:
    return f"({', '.join(map(str, types))})"


def call_external(symbol: str, inputs: list[tensor], result: dtypes.dtype, is_pure: Any) -> tensor:
    if not re.fullmatch(r"[A-Za-z_$][\w$.]*", symbol, re.ASCII):
        raise CompilationError(f"{symbol!r} is not the name of a function")
    inputs = broadcast_all(*inputs) if inputs else []
    shape, types = inputs[0].shape if inputs else (), [*(each.dtype for each in inputs), result]
    if known := BY_SYMBOL.get(symbol):
        declared = [each.replace("u", "i") for each in (*known.parameters, known.result)]
        if [dtypes.ir_name(each) for each in types] != declared:
            raise CompilationError(
                f"{symbol} takes {_listed(known.parameters)} and gives {known.result}, "
                f"but is declared to take {_listed(types[:-1])} and give {result}"
            )
        return emit(dialects.LibCallOp, inputs, result, shape, symbol=symbol)
    if not tracer().target.is_gpu:
        raise CompilationError(
            f"the target {tracer().target} has no function {symbol}: it has those of tl.extra.libdevice, "
            "and extern_libs is linked only into GPU code"
        )
    # To every analysis, code that it cannot see is assembly.
    attributes = {"text": "", "constraints": "", "pack": 1, "is_pure": constant_flag(is_pure, "is_pure")}
    return emit(dialects.InlineAsmOp, inputs, result, shape, **attributes, **{"tile.callee": symbol})
