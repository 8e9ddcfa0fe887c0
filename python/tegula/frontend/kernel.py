"""Builds the module of one kernel, with every jit call inlined."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tegula import ir
from tegula.errors import CompilationError
from tegula.frontend.calls import at_compile_time, call_python, check_arguments, special_method
from tegula.frontend.control_flow import unless_skipped
from tegula.frontend.frames import RESULT, Frame, plain
from tegula.frontend.limits import MAX_CALL_DEPTH, Budget
from tegula.frontend.reuse import Traces
from tegula.frontend.signature import Argument, Constant, Runtime, Signature, runtime_arguments
from tegula.frontend.statements import execute, leave_function
from tegula.language import tracing
from tegula.language.aggregates import Aggregate
from tegula.language.casts import filled
from tegula.language.dtypes import float32, parse_type
from tegula.language.host import DescriptorParts
from tegula.language.source import ConstexprFunction, SourceFunction, is_constexpr_annotation
from tegula.language.tiles import Undefined, ir_type, static_value, tensor
from tegula.language.views import make_tensor_descriptor
from tegula.targets import Target


class KernelTracer:
    def __init__(
        self,
        builder: ir.Builder,
        target: Target,
        options: tracing.LanguageOptions,
        has_large_arrays: bool = False,
    ) -> None:
        self.builder = builder
        self.target = target
        self.options = options
        self.debug = options.debug
        self.has_large_arrays = has_large_arrays
        self._budget = Budget()
        self._depth = 0
        self.traces = Traces(builder, self._budget)
        self.count_operation = self._budget.count_operation

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(function, Aggregate) and callable(function):
            function = special_method(function, "__call__")
        if isinstance(function, types.MethodType) and isinstance(function.__func__, SourceFunction):
            function, args = function.__func__, (function.__self__, *args)
        if isinstance(function, ConstexprFunction):
            return plain(at_compile_time(function, *args, **kwargs))
        if not isinstance(function, SourceFunction):
            return call_python(function, args, kwargs)
        arguments = {name: plain(value) for name, value in check_arguments(function, args, kwargs).items()}
        for name, parameter in function.signature.parameters.items():
            if is_constexpr_annotation(parameter.annotation):
                arguments[name] = static_value(arguments[name])
        if getattr(function, "noinline", False):
            return self.traces.call(function, arguments, functools.partial(self.inline, function))
        return self.inline(function, arguments)

    def inline(self, function: SourceFunction, arguments: dict[str, Any]) -> Any:
        if self._depth > MAX_CALL_DEPTH:
            raise CompilationError(f"jit calls nest deeper than the limit of {MAX_CALL_DEPTH}")
        self._budget.unroll(1 if self._depth else 0)  # The kernel itself is no call.
        self._depth += 1
        frame = Frame(function, arguments, self.builder, self._budget)
        execute(function.tree.body, frame)
        with frame.at(function.tree):
            unless_skipped(frame, lambda: leave_function(None, frame))
            result = frame.variables[frame.under_construction or RESULT]
            if isinstance(result, Undefined):
                raise CompilationError(f"the results of {function.__name__} do not agree: {result.reason}")
        self._depth -= 1
        return result


def symbol_name(name: str) -> str:
    """A kernel's name as every assembler takes it."""
    safe = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):x}", name)
    return safe if re.match(r"[A-Za-z]|_\w", safe) else f"kernel_{safe}"


def build_kernel(
    function: SourceFunction,
    signature: Signature,
    target: Target,
    options: tracing.LanguageOptions,
    make_tracer: Callable[..., KernelTracer] = KernelTracer,
) -> ir.Module:
    """The kernel in the tile dialect, in the current MLIR context."""
    module = ir.mlir.Module.create()
    builder = ir.Builder(module.body, ir.mlir.Location.file(function.filename, function.tree.lineno, 1))
    passed = list(runtime_arguments(signature))
    inputs = [ir_type(parse_type(argument.type)) for _, argument in passed]
    attributes = {
        "sym_name": symbol_name(function.__name__),
        "function_type": ir.mlir.TypeAttr.get(ir.mlir.FunctionType.get(inputs, [])),
        "arg_attrs": ir.mlir.ArrayAttr.get([_argument_attributes(*pair) for pair in passed]),
        "tile.debug": options.debug or None,
        "tile.may_overflow": not options.sanitize_overflow or None,
    }
    entry = builder.add_block(builder.create(ir.FuncOp, attributes=attributes, regions=1).regions[0], inputs)

    with builder.at(entry):
        tracer = make_tracer(builder, target, options, any(argument.is_large for _, argument in passed))
    token = tracing.active.set(tracer)
    try:
        with builder.at(entry):
            handles = iter(entry.arguments)
            arguments = {name: _bind(argument, handles) for name, argument in signature.items()}
            outermost, builder.location = builder.location, ir.mlir.Location.unknown()
            tracer.inline(function, arguments)
            tracer.traces.discard()
            builder.location = outermost
            builder.create(ir.ReturnOp)
    except RecursionError:
        raise CompilationError(f"{function.__name__} nests too deeply for Python's recursion limit") from None
    finally:
        tracing.active.reset(token)
    return module


def _argument_attributes(name: str, argument: Runtime) -> Any:
    facts = {
        "tile.name": name,
        "tile.divisibility": argument.divisibility if argument.divisibility > 1 else None,
        "tile.alias_group": argument.alias_group,
        "tile.large": argument.is_large or None,
    }
    return ir.mlir.DictAttr.get({key: ir.attribute(fact) for key, fact in facts.items() if fact is not None})


def _bind(argument: Argument, handles: Iterator[ir.Value]) -> Any:
    if isinstance(argument, Constant):
        return plain(argument.value)
    if isinstance(argument, Runtime):
        handle, dtype = next(handles), parse_type(argument.type)
        return filled(1, dtype) if argument.is_one else tensor(handle, dtype)
    items = [_bind(item, handles) for item in argument.items]
    if argument.kind is not DescriptorParts:
        return argument.build(items)
    base, shape, strides, block_shape, padding, rounds = items
    descriptor = make_tensor_descriptor(base, shape, strides, block_shape, padding)
    if rounds and descriptor.dtype != float32:
        raise CompilationError(f"round_f32_to_tf32 needs a descriptor of fp32, but found {descriptor.dtype}")
    return dataclasses.replace(descriptor, rounds_to_tf32=True) if rounds else descriptor
