"""Warm launches: remembers what Python did with a call, so that `lib/Runtime` can do the same alone.

Native code decides nothing. It reduces a call to a fingerprint that is at least as fine as anything
that Python specialises on or checks, and looks that up. Whatever it has not seen goes to Python.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tegula import hooks, settings
from tegula.frontend.dependencies import Watch

SlowPath = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def present_state() -> tuple[Watch, ...]:
    """Holds while no setting changes and no hook wants to see launches."""
    revision = Watch(vars(settings), "_revision", settings._revision)
    return revision, Watch(hooks.before_launch.calls), Watch(hooks.after_launch.calls)


class Dispatcher:
    def __init__(
        self,
        names: Sequence[str],
        slow: SlowPath,
        by_value: Collection[str] = (),
        defaults: Mapping[str, Any] | None = None,
        takes_stream: bool = False,
        inner: Dispatcher | None = None,
        computed: Mapping[str, Callable[[dict[str, Any]], Any]] | None = None,
    ) -> None:
        self.names, self.by_value, self.defaults = names, by_value, defaults
        self.call: Callable[..., Any] = lambda grid, /, *args, **kwargs: slow(grid, args, kwargs)

    def bind(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.call, grid)

    def remember_launch(self, *details: Any) -> None:
        """Python runs every launch."""

    def remember_keywords(self, *details: Any) -> None:
        """Python runs every launch."""

    def forget(self) -> None:
        """Python runs every launch."""
