"""Lets a framework adapter stand between `kernel[grid](...)` and the launch."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)
"""If set, called as `(kernel, grid, *args, **kwargs)` in place of each launch but `kernel.run`."""
