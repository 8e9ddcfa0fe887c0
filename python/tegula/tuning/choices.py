"""The config that a tuner has chosen for each key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.tuning.config import Config


class Choices(dict[tuple[Any, ...], Config]):
    """Whatever changes it also reaches the native launch path."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def add(self, key: tuple[Any, ...], config: Config) -> None:
        """For a key that no launch has had."""
        super().__setitem__(key, config)


def _telling(name: str) -> Callable[..., Any]:
    def change(self: Choices, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(dict, name)(self, *args, **kwargs)
        finally:
            self._changed()

    return change


for _name in ("clear", "pop", "popitem", "setdefault", "update", "__delitem__", "__ior__", "__setitem__"):
    setattr(Choices, _name, _telling(_name))
