"""Jit functions pickle by value, with their helpers and globals, so they need no importable home."""

from __future__ import annotations

import inspect
import io
import pickle
from typing import Any

import cloudpickle

from tegula.frontend.dependencies import global_names
from tegula.language.source import SourceFunction

_REMADE = (
    "tree",
    "__globals__",
    "_hash_lock",
    "_kernels",
    "_dispatcher",
    "_dependencies",
    "pre_run_hooks",
    "_derived",
)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, SourceFunction):
            return super().reducer_override(value)
        if value.__module__.startswith("tegula.language."):
            return value.fn.__qualname__
        state = {name: item for name, item in vars(value).items() if name not in _REMADE}
        scope = inspect.unwrap(value.__wrapped__).__globals__  # type: ignore[attr-defined]
        # A patched source can read globals that the function's own code never mentions.
        reached = {name: scope[name] for name in global_names(value) if name in scope}
        return object.__new__, (type(value),), (state, reached), None, None, _restore


def _restore(function: Any, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
    state, reached = saved
    vars(function).update(state)
    function.fn = inspect.unwrap(function.__wrapped__)
    for name, value in reached.items():  # A function that came by reference has its module's real globals.
        function.fn.__globals__.setdefault(name, value)
    if hasattr(function, "_start_afresh"):
        function._start_afresh()


def dumps(function: SourceFunction) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=pickle.HIGHEST_PROTOCOL).dump(function)
    return file.getvalue()
