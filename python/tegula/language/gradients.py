"""What a kernel may say about its gradient. Only `tegula.grad` hears it, so no forward code changes."""

from __future__ import annotations

from typing import Any

from tegula.language.tracing import builtin, tracer


def with_gradient_to(source: Any, value: Any) -> Any:
    """`value`, whose gradient goes unchanged to `source`, or nowhere if that is None."""
    redirect = getattr(tracer(), "redirect_gradient", None)
    return value if redirect is None else redirect(value, source)


@builtin
def stop_gradient(x: Any) -> Any:
    """`x`, as a constant for `tegula.grad`. It may be a tuple."""
    return with_gradient_to(None, x)
