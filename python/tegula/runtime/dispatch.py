"""Lets wrappers of a kernel, such as `autotune` and `heuristics`, share its native launch path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tegula.arguments.dispatch import Dispatcher, SlowPath, present_state
from tegula.frontend.dependencies import Watch
from tegula.runtime.interception import interceptor, is_traced


class Shortcut:
    """Stands for a wrapper whose `run` only adds keywords and calls `inner`.

    The keywords are `computed` from the arguments at each launch, or else they are what `remember`
    was told for a call with the same types, devices, constexprs and values of `key`. Every other
    call goes to `owner.run`, or to `slow` if that is given.
    """

    def __init__(
        self,
        owner: Any,
        inner: Any,
        key: Collection[str] = (),
        computed: Mapping[str, Callable[[dict[str, Any]], Any]] | None = None,
        slow: SlowPath | None = None,
    ) -> None:
        self._owner = owner
        self._recipe = inner, key, computed
        shortcut = getattr(inner, "__dict__", {}).get("_shortcut")
        below = shortcut._dispatcher if shortcut else getattr(inner, "__dict__", {}).get("_dispatcher")

        def run(grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if is_traced(owner, grid, args, dict(kwargs)):
                return None
            return owner.run(*args, grid=grid, warmup=False, **kwargs)

        self._forwards = below is not None and bool(below.names)
        if below is None or not self._forwards:
            self._dispatcher = Dispatcher((), slow or run)
        else:
            by_value = {*below.by_value, *key}
            self._dispatcher = Dispatcher(
                below.names, slow or run, by_value, below.defaults, inner=below, computed=computed
            )
        self.forget, self.call = self._dispatcher.forget, self._dispatcher.call

    def __reduce__(self) -> Any:
        return Shortcut, (self._owner, *self._recipe)

    def bind(self, grid: Any) -> Callable[..., Any]:
        """What `owner[grid]` returns."""
        if (handler := interceptor.get()) is not None:
            return functools.partial(handler, self._owner, grid)
        return self._dispatcher.bind(grid)

    def remember(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        added: Mapping[str, Any],
        notes: Mapping[str, Any] | None = None,
        watches: Sequence[Watch] = (),
    ) -> None:
        """Calls like this one get the keywords `added`, and each sets the attributes `notes` on the owner."""
        if self._forwards:
            conditions = *present_state(), *watches
            self._dispatcher.remember_keywords(args, kwargs, added, self._owner, notes or {}, conditions)
