"""What PyTorch asks about a kernel that is launched inside `torch.compile`."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import sympy
import torch
from torch._higher_order_ops.triton_kernel_wrap import TensorAccesses
from torch._inductor.dependencies import ReadWrites, StarDep
from torch._inductor.ir import IRNode
from torch.utils._ordered_set import OrderedSet

from tegula import language
from tegula.compat.torch_effects import compile_without_data, mock_tensor, path_of
from tegula.runtime import JITFunction


def accessed_tensors(
    original: Callable[..., Any], kernel: Any, kwargs: Mapping[str, Any], tma_descriptor_metadata: Any
) -> TensorAccesses:
    """PyTorch would read this from Triton's IR, and take every tensor as written when it cannot."""
    tensors = [name for name, value in kwargs.items() if _is_tensor(value)]
    arguments = {name: _example(value) for name, value in kwargs.items()}
    reads = writes = tensors
    if not tma_descriptor_metadata:
        metadata = compile_without_data(kernel, arguments).metadata
        if metadata.effects_known:
            reads = [path_of(each.name)[0] for each in metadata.parameters if each.read]
            writes = [path_of(each.name)[0] for each in metadata.parameters if each.written]
    accesses = ReadWrites(OrderedSet(map(StarDep, reads)), OrderedSet(map(StarDep, writes)), OrderedSet())
    return TensorAccesses(accesses, can_fuse_epilogue=False)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, IRNode) and value.has_tensor_output())


def _example(value: Any) -> Any:
    if isinstance(value, IRNode) and value.has_tensor_output():
        return mock_tensor(value.get_dtype(), value.get_device())
    if isinstance(value, sympy.Basic):
        if not isinstance(value, sympy.Expr):
            return True
        number = value if value.is_number else 2
        return int(number) if value.is_integer else float(number)
    return value


def source_with_globals(original: Callable[..., str], kernel: JITFunction, *args: Any, **kwargs: Any) -> str:
    """Inductor copies a kernel to a new file, with only the globals that Triton would let it read."""
    source, definitions = original(kernel, *args, **kwargs), dict(_definitions(kernel, set()))
    for name in definitions:
        # Its own definition may name a module of ours, which that file has not imported.
        source = re.sub(rf"^{name}(: .*)? = .*$", "", source, flags=re.MULTILINE)
    return source + "".join(f"\n{name} = {spelled}\n" for name, spelled in definitions.items())


def _definitions(function: Any, seen: set[int]) -> Iterator[tuple[str, str]]:
    seen.add(id(function))
    for name, value in _free_names(function.fn):
        if isinstance(value, JITFunction) and name not in function.fn.__code__.co_freevars:
            if id(value) not in seen:
                yield from _definitions(value, seen)
            if name != value.__name__:
                yield name, value.__name__
        elif (spelled := _spell(value)) is not None and not (name == "tl" and value is language):
            yield name, spelled


def _free_names(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell.cell_contents
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                yield step.argval, function.__globals__[step.argval]


def _spell(value: Any) -> str | None:
    """An expression for `value` in another file."""
    if isinstance(value, language.constexpr):
        return f"tl.constexpr({inner})" if (inner := _spell(value.value)) else None
    if type(value) is float:
        return f"float({str(value)!r})"
    if type(value) in (bool, int, str, type(None)):
        return repr(value)
    if type(value) is tuple:
        items = [_spell(item) for item in value]
        return None if None in items else f"({''.join(f'{item}, ' for item in items)})"
    if isinstance(value, language.dtype):
        return next((f"tl.{name}" for name in language.__all__ if getattr(language, name) is value), None)
    if isinstance(value, ModuleType):
        return f"__import__('importlib').import_module({value.__name__!r})"
    for home in sorted(name for name in sys.modules if name.startswith("tegula.language")):
        if name := next((name for name, each in vars(sys.modules[home]).items() if each is value), None):
            return f"{_spell(sys.modules[home])}.{name}"
    return None
