"""The jit function that the reverse pass builds, so that it is compiled, cached and launched as any other."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tegula import compiler, settings
from tegula.arguments.adapters import MockTensor
from tegula.backends.interface import Buffer, Options
from tegula.compiler import cache
from tegula.compiler.driver import Request
from tegula.compiler.identity import digest_of
from tegula.errors import ArgumentError
from tegula.frontend.signature import Constant, Group, Runtime, Signature, runtime_arguments
from tegula.gradients.schedules import WIDE_TYPES, Scheduler, Wishes
from tegula.gradients.strategy import Strategy
from tegula.gradients.surveys import Survey
from tegula.language.constants import constexpr
from tegula.language.dtypes import parse_type
from tegula.runtime import JITFunction
from tegula.targets import Target

if TYPE_CHECKING:
    from tegula import ir

_ADDED = "grads", "tape", "sizes", "forward_grid", "strategy"
"""After the forward kernel's parameters. `sizes` has the slots of each loop, and then the elements in a
worker's private copy, or in a program's own share, of each gradient that has those."""
_EXPORTED_SLOTS = 64


class DerivedFunction(JITFunction[Any]):
    def __init__(self, _forward_kernel: JITFunction[Any]) -> None:
        def gradient() -> Any:
            return _forward_kernel  # This text is never compiled, but it leads the cache's key to the kernel.

        self.forward = forward = _forward_kernel
        taken = forward.signature.parameters
        added = [name + "_" * (name in taken) for name in _ADDED]
        parameters = [
            each.replace(kind=each.POSITIONAL_OR_KEYWORD, default=each.empty) for each in taken.values()
        ]
        parameters += [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in added]
        parameters[-1] = parameters[-1].replace(annotation=constexpr, default=None)
        gradient.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        super().__init__(
            gradient,
            do_not_specialize=[*forward.do_not_specialize, *added[2:4]],
            do_not_specialize_on_alignment=forward.do_not_specialize_on_alignment,
            debug=forward.debug,
        )
        self.__name__, self.__qualname__ = f"{forward.__name__}_grad", f"{forward.__qualname__}_grad"
        self.__module__ = self.module = forward.__module__

    def build_module(self, signature: Signature, target: Target, options: Options) -> ir.Module:
        from tegula.gradients.reverse.kernels import derive

        return derive(self.forward, signature, self.arg_names[-len(_ADDED) :], target, options)

    def survey(self, signature: Signature, target: Target, options: Options) -> Survey:
        """Of the forward kernel. The disk cache keeps it, so that a cached gradient needs no MLIR."""
        request = Request(compiler.ASTSource(self.forward, signature), target, options)
        key = digest_of(request.key, "survey")
        if not settings.always_compile and (stored := cache.read(key)) is not None:
            return Survey.unpack(stored)
        from tegula.gradients.reverse.kernels import take_survey

        stored = take_survey(self.forward, signature, request.target, options).pack()
        if not request.is_outdated:
            cache.write(key, stored)
        return Survey.unpack(stored)

    def general_source(
        self, signature: Signature, gradients: Mapping[str, str], target: Target, options: Options
    ) -> compiler.ASTSource:
        """For any grid and sizes. `gradients` has the type of each, as in "fp32"."""
        passed = dict(runtime_arguments(signature))
        survey = self.survey(signature, target, options)
        values = [_mock(each.type.lstrip("*k")) if each.type[0] == "*" else 0 for each in passed.values()]
        mocks = {name: _mock(dtype) for name, dtype in gradients.items()}
        scheduler = Scheduler(self.forward.__name__, survey, list(passed), values, None)
        schedule = scheduler.schedule(mocks, Wishes((), (), 0, None))
        if staged := next((name for staging in schedule.stagings for name in staging.offsets), None):
            needs = "a gradient" if staged not in gradients else "a gradient of " + " or ".join(WIDE_TYPES)
            raise ArgumentError(f"to serve any launch, {self.__name__} needs {needs} for `{staged}`")
        strategy = schedule.strategy._replace(slots=_EXPORTED_SLOTS)
        arrays = Group(tuple, tuple(Runtime(f"*{gradients[each.name]}") for each in strategy.gradients))
        tape = Runtime("*u8", 16) if schedule.needs_tape else Constant(None)
        added = arrays, tape, Constant(None), Constant(None), Constant(strategy.spell())
        return compiler.ASTSource(
            self, {**signature, **dict(zip(self.arg_names[-len(added) :], added, strict=True))}
        )

    def for_any_launch(self, kernel: compiler.CompiledKernel) -> compiler.CompiledKernel:
        """`kernel` may rely on what one launch proved, and `export` needs one that does not."""
        *forward, arrays, _, _, _, spelled = kernel.src.arguments.values()
        strategy, target, options = (
            Strategy.parse(spelled.value),
            kernel.metadata.target,
            kernel.metadata.options,
        )
        if strategy.slots:
            return kernel
        types = (each.type[1:] if each.type[1:] in WIDE_TYPES else "fp32" for each in arrays.items)
        gradients = dict(zip((each.name for each in strategy.gradients), types, strict=True))
        signature = dict(zip(self.arg_names, forward, strict=False))
        return compiler.compile(self.general_source(signature, gradients, target, options), target, options)


def _mock(dtype: str) -> Buffer:
    return MockTensor(parse_type(dtype), device="cpu")._buffer()
