"""Backward kernels that the compiler derives. docs/gradients.md is the manual, and `reverse` is the pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tegula.errors import ArgumentError
from tegula.gradients.wrapper import GradientKernel
from tegula.runtime import JITFunction

__all__ = ["GradientKernel", "derivative_of", "grad"]

SCRATCH_BYTES = 256 << 20


def grad(
    kernel: Any, *, accumulate: bool = True, clear: Iterable[str] = (), scratch_bytes: int = SCRATCH_BYTES
) -> GradientKernel:
    """The backward pass of a kernel, launched as `grad(kernel)[grid](*args, grads={"x": dx, "out": dout})`.

    The grid and the arguments are those of the forward launch, as they were before it. `grads` maps pointer
    parameters to arrays that are laid out like them. Those of written parameters hold the incoming gradient,
    and the others are added into.

    Args:
        accumulate: if False, the gradients of the parameters that are only read are overwritten.
        clear: parameters that are only written, whose gradients should become those of their earlier
            contents: zero wherever the kernel stores. One that is also read always gets that.
        scratch_bytes: the most that tapes take, and the most that private copies of gradients do.
    """
    return GradientKernel(
        kernel, accumulate, (clear,) if isinstance(clear, str) else tuple(clear), scratch_bytes
    )


def derivative_of(helper: JITFunction[Any]) -> Callable[[JITFunction[Any]], JITFunction[Any]]:
    """Makes a jit function the derivative of the jit function `helper`, in place of the derived one.

    It takes the gradient of the helper's result and then the helper's arguments. It returns a gradient or
    None for each of those, and may leave out the last ones if they are not floats.
    """
    if not isinstance(helper, JITFunction):
        raise ArgumentError(f"derivative_of takes a @tegula.jit function, but was given {helper!r}")

    def attach(derivative: JITFunction[Any]) -> JITFunction[Any]:
        if not isinstance(derivative, JITFunction):
            raise ArgumentError(f"@derivative_of goes above @tegula.jit, but found {derivative!r}")
        if len(derivative.arg_names) != 1 + len(helper.arg_names):
            raise ArgumentError(
                f"the derivative of {helper.__name__} must take a gradient and then "
                f"{', '.join(helper.arg_names)}"
            )
        helper.derivative = derivative  # type: ignore[attr-defined]
        helper.lines = list(helper.lines)  # Compiled kernels watch this object, and so see the change.
        return derivative

    return attach
