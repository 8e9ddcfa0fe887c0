"""The front end's tracer, made to remember what a kernel says about its gradient.

A *redirection* gives its first operands as its results, and sends their gradients to its other operands:

    y = tl.stop_gradient(x)   ->   %y = tile.inline_asm "0"(%x)
    y = softplus(x)           ->   %y = tile.inline_asm "2"(%softplus, %x)     by the helper's own derivative

It is spelt as pure assembly, which upstream passes leave alone and a combiner may hold. None outlives the
pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tegula import ir
from tegula.errors import CompilationError, SourceSpan
from tegula.frontend.kernel import KernelTracer
from tegula.language.constants import rebuild_sequence
from tegula.language.source import SourceFunction
from tegula.language.tiles import Composite, tensor, value_type
from tegula.language.tracing import tracer

STOPPED, UNCHANGED = 0, 1
"""The rules of a redirection. Higher numbers stand for calls of helpers."""
_REDIRECTION = "gradient"


def redirect(
    builder: ir.Builder, values: Sequence[ir.Value], to: Sequence[ir.Value], rule: int
) -> list[ir.Value]:
    attributes = {"text": str(rule), "constraints": _REDIRECTION, "is_pure": True, "pack": 1}
    return builder.create(ir.InlineAsmOp, [*values, *to], [each.type for each in values], attributes).results


def is_redirection(op: ir.Operation) -> bool:
    return isinstance(op, ir.InlineAsmOp) and op.constraints == _REDIRECTION


def targets_of(redirection: ir.InlineAsmOp) -> list[ir.Value]:
    return redirection.inputs[len(redirection.results) :]


def remove_redirections(kernel: ir.FuncOp) -> None:
    for op in filter(is_redirection, ir.find(kernel, ir.InlineAsmOp)):
        ir.replace(op, *op.inputs[: len(op.results)])


def map_tensors(change: Callable[[tensor], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuild_sequence(value, [map_tensors(change, item) for item in value])
    if isinstance(value, Composite):
        return value.with_parts([map_tensors(change, part) for part in value.parts()])
    return change(value) if isinstance(value, tensor) else value


def tensors_in(value: Any) -> list[tensor]:
    if isinstance(value, (tuple, Composite)):
        parts = value if isinstance(value, tuple) else value.parts()
        return [leaf for part in parts for leaf in tensors_in(part)]
    return [value] if isinstance(value, tensor) else []


class HelperCall(NamedTuple):
    """Of a helper that has its own derivative. Only the types of its tensors still count."""

    helper: Any
    arguments: dict[str, Any]
    result: Any


class GradientTracer(KernelTracer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.calls: dict[int, HelperCall] = {}
        self._functions: list[SourceFunction] = []

    def inline(self, function: SourceFunction, arguments: dict[str, Any]) -> Any:
        self._functions.append(function)
        own = {name: arguments[name] for name in function.arg_names}  # The derived kernel has more.
        result = super().inline(function, dict(own))
        if "derivative" not in vars(function):
            return result
        rule = UNCHANGED + 1 + len(self.calls)
        self.calls[rule] = HelperCall(function, own, result)
        return self._redirected(result, tensors_in(tuple(own.values())), rule)

    def redirect_gradient(self, value: Any, source: tensor | None) -> Any:
        if source is None:
            return map_tensors(lambda each: self._redirected(each, [], STOPPED), value)
        return self._redirected(value, [source], UNCHANGED)

    def _redirected(self, value: Any, to: list[tensor], rule: int) -> Any:
        floats = [each.handle for each in tensors_in(value) if each.dtype.is_floating()]
        if not floats:
            return value
        handles = iter(redirect(self.builder, floats, [each.handle for each in to], rule))

        def change(each: tensor) -> tensor:
            return tensor(next(handles), each.type, each.known) if each.dtype.is_floating() else each

        return map_tensors(change, value)

    def spans_of(self, op: ir.Operation) -> tuple[SourceSpan, ...]:
        places, pending = [], [op.location]
        while pending:
            if (location := pending.pop()).is_a_callsite():
                pending += [location.callee, location.caller]
            elif location.is_a_file():
                places.append(location)
        spans = []
        for place in places:
            for function in self._functions:
                at = place.start_line - function.first_line
                if function.filename == place.filename and 0 <= at < len(function.lines):
                    text = function.lines[at].rstrip()
                    columns = min(place.start_col - 1, len(text)), len(text)
                    spans.append(
                        SourceSpan(function.__name__, place.filename, place.start_line, text, *columns)
                    )
                    break
        return tuple(spans)


def gradient_tracer() -> GradientTracer:
    active = tracer()
    assert isinstance(active, GradientTracer)
    return active


def refusal(op: ir.Operation, message: str) -> CompilationError:
    return CompilationError(message, gradient_tracer().spans_of(op))


def like(template: tensor, handle: ir.Value) -> tensor:
    """A combiner's scalars become tiles, so the shape is the handle's."""
    shape = ir.shape_of(handle)
    return tensor(handle, value_type(template.dtype, shape), None if shape else template.known)
