"""Every error that Tegula raises on purpose."""

from __future__ import annotations

import warnings
from typing import NamedTuple


class TegulaError(Exception):
    """The base of all our errors."""

    @property
    def error_message(self) -> str:
        """What went wrong, without the lines of the kernel."""
        return str(getattr(self, "message", self))


class SourceSpan(NamedTuple):
    """Columns `start` to `end` (characters, from 0) of one line of a kernel."""

    function: str
    filename: str
    line: int
    text: str
    start: int
    end: int

    def render(self) -> str:
        indent = len(self.text) - len(self.text.lstrip())
        before = self.text[indent : self.start].expandtabs(1)
        underline = " " * len(before) + "^" * max(1, self.end - self.start)
        code = self.text.strip().expandtabs(1)
        return f'  File "{self.filename}", line {self.line}, in {self.function}\n    {code}\n    {underline}'


class CompilationError(TegulaError):
    """A mistake in a kernel. `spans` is the chain of jit calls, outermost first."""

    def __init__(self, message: str, spans: tuple[SourceSpan, ...] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.spans = spans

    def __str__(self) -> str:
        return "\n".join([self.message, *(span.render() for span in self.spans)])


class CompileTimeAssertionFailure(CompilationError):
    """A `static_assert` failed."""


class AssemblerError(CompilationError):
    """ptxas refused a kernel, as it does one with faulty inline assembly or too few registers."""

    def __init__(self, error_message: str | None = None) -> None:
        super().__init__(error_message or "")


class InternalError(TegulaError):
    """A fault in Tegula itself."""


class ToolchainError(TegulaError):
    """A tool or library that a target needs is missing or unusable."""


class SettingError(TegulaError, ValueError):
    """A setting, compile option or target has a value that we do not know."""


class BundleError(TegulaError):
    """Kernels cannot be exported, or a file is not a bundle that we can load."""


class OutOfResources(TegulaError):
    """A kernel needs more of something than the device has."""

    def __init__(self, required: int, limit: int, name: str, advice: str = "") -> None:
        super().__init__(required, limit, name, advice)
        self.required = required
        self.limit = limit
        self.name = name
        self.advice = advice

    def __str__(self) -> str:
        return (
            f"out of {self.name}: needs {self.required}, and the limit is {self.limit}. {self.advice}".strip()
        )


class LaunchError(TegulaError):
    """A launch was refused, or failed."""


class ArgumentError(LaunchError, TypeError):
    """An argument or grid that a kernel cannot take."""


class KernelFault(LaunchError):
    """A running kernel failed an assertion or a check."""


class CudaError(TegulaError):
    """A call to the CUDA driver failed. `code` is its `CUresult`, or None if it was never made."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class CudaSupportError(CudaError):
    """There is no CUDA driver or no GPU, or the driver is too old."""


class CudaOutOfMemory(CudaError, MemoryError):
    """A GPU has too little free memory."""


class TuningError(TegulaError):
    """A tuner is set up wrongly, or none of its configs works."""


class TritonInternalError(TegulaError, NotImplementedError):
    """A name of the alias that makes sense only inside Triton's own compiler was used."""


class NoEffectWarning(TegulaError, UserWarning):
    """An option, hint or variable of Triton's that changes nothing here."""


_warned: set[str] = set()


def warn_of_no_effect(subject: str, reason: str = "") -> None:
    """Once in a process, whatever the filters are: a launch may come here every time."""
    if subject not in _warned:
        warnings.warn(f"{subject} has no effect in Tegula{reason and ': '}{reason}", NoEffectWarning, 2)
        _warned.add(subject)
