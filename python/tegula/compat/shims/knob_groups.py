"""How a knob works: by assignment, by its environment variable at any time, and within `scope`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tegula import hooks, settings
from tegula.compat.shims.variable_knobs import TRUE_WORDS, Env, base_knobs, env, setenv
from tegula.errors import warn_of_no_effect


@dataclass
class Knob:
    """One that has no counterpart here. It keeps what is assigned, and warns."""

    variable: str | None = None
    default: Any = None
    warns: bool = True
    """False where Tegula always does what the knob asks for."""

    def __post_init__(self) -> None:
        self.name, self._value = "", self.default
        self._seen: str | None = None

    @property
    def key(self) -> str | None:
        return self.variable

    def read(self) -> Any:
        return self._value

    def write(self, value: Any, subject: str) -> None:
        if self.warns and value not in (self.default, "0"):
            warn_of_no_effect(subject)
        self._value = value

    def assign(self, value: Any) -> None:
        self.write(value, f"triton.knobs.{self.name}")

    def follow_variable(self) -> None:
        text = os.environ.get(self.variable or "") or None
        if text != self._seen:
            is_flag = isinstance(self.default, bool)
            self._take(self.default if text is None else text.lower() in TRUE_WORDS if is_flag else text)
            self._seen = text

    def _take(self, value: Any) -> None:
        self.write(value, str(self.variable))

    def save(self) -> Callable[[], None]:
        """A function that puts everything back as it is now."""
        state, text = dict(vars(self)), os.environ.get(self.variable or "")

        def restore() -> None:
            vars(self).update(state)
            self._export(text)

        return restore

    def _export(self, text: str | None) -> None:
        if self.variable and text is None:
            os.environ.pop(self.variable, None)
        elif self.variable:
            os.environ[self.variable] = str(text)


@dataclass(kw_only=True)
class SettingKnob(Knob):
    """A view of one of `tegula.settings`. Its variable gives way to a value that came from elsewhere."""

    setting: str
    to_setting: Callable[[Any], Any] = lambda value: value
    from_setting: Callable[[Any], Any] = lambda value: value
    accepts: Callable[[str], bool] = lambda text: True
    """Whether to take a value of the variable."""
    _written: Any = None

    def read(self) -> Any:
        return self.from_setting(getattr(settings, self.setting))

    def write(self, value: Any, subject: str) -> None:
        setattr(settings, self.setting, self.to_setting(value))
        self._written = getattr(settings, self.setting)

    def assign(self, value: Any) -> None:
        """As in Triton, child processes get the value too."""
        value = getattr(value, "path", value)
        super().assign(value)
        if self.variable:
            setenv(
                self.variable,
                None if value is None else str(int(value) if isinstance(value, bool) else value),
            )
            self._seen = os.environ.get(self.variable) or None

    def _take(self, value: Any) -> None:
        is_ours = getattr(settings, self.setting) in (self._written, None, self.default)
        if is_ours and (not isinstance(value, str) or self.accepts(value)):
            super()._take(value)

    def save(self) -> Callable[[], None]:
        restore_knob, value = super().save(), getattr(settings, self.setting)

        def restore() -> None:
            restore_knob()
            if getattr(settings, self.setting) != value:
                setattr(settings, self.setting, value)

        return restore


@dataclass(kw_only=True)
class HookKnob(Knob):
    """Older code assigns one function, or None, where newer code calls `add`."""

    chain: hooks.HookChain
    is_single: bool = False

    def read(self) -> Any:
        if self.is_single:
            return self.chain.calls[-1] if self.chain else None
        return self.chain

    def write(self, value: Any, subject: str) -> None:
        if value is not self.chain:
            self.chain.calls.clear()  # In place: warm launches watch this list.
            for each in getattr(value, "calls", [value] if value else []):
                self.chain.add(each)

    def save(self) -> Callable[[], None]:
        saved = hooks.HookChain()
        saved.calls = list(self.chain.calls)
        return lambda: self.assign(saved)


class KnobGroup(base_knobs):
    """The live knobs of one subject, or a copy of them that is set aside until `take_over`."""

    _name: ClassVar[str]
    _knobs: ClassVar[dict[str, Knob]]

    def __init_subclass__(cls, **knobs: Knob) -> None:
        if knobs or not hasattr(cls, "_knobs"):
            cls._name, cls._knobs = cls.__name__.removesuffix("_knobs"), knobs
        for key, knob in knobs.items():
            knob.name = f"{cls._name}.{key}"

    def __getattr__(self, name: str) -> Any:
        if name not in self._knobs:
            raise AttributeError(f"triton.knobs has no knob `{name}` here in Tegula")
        with self._in_force():
            self._knobs[name].follow_variable()
            return self._knobs[name].read()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._knobs:
            self._knobs[name] = Knob()
            self._knobs[name].name = f"{self._name}.{name}"
        with self._in_force():
            knob = self._knobs[name]
            knob.follow_variable()
            knob.assign(knob.default if isinstance(value, Env) else value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, env)

    @property
    def knob_descriptors(self) -> dict[str, Any]:
        return {name: knob for name, knob in self._knobs.items() if knob.variable}

    def follow_variables(self) -> None:
        for knob in self._knobs.values():
            knob.follow_variable()

    def _save(self) -> list[Callable[[], None]]:
        self.follow_variables()
        return [knob.save() for knob in self._knobs.values()]

    @contextlib.contextmanager
    def _in_force(self) -> Iterator[None]:
        if (aside := vars(self).get("_aside")) is None:
            yield
            return
        live = self._save()
        _restore(aside)
        try:
            yield
        finally:
            vars(self)["_aside"] = self._save()
            _restore(live)

    def copy(self) -> KnobGroup:
        made = type(self)()
        with self._in_force():
            vars(made)["_aside"] = self._save()
        return made

    def take_over(self, live: KnobGroup) -> None:
        """Puts a copy in force, and sets `live` aside as it is."""
        if (aside := vars(self).pop("_aside", None)) is not None:
            vars(live)["_aside"] = self._save()
            _restore(aside)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Undoes the changes that are made inside it."""
        with self._in_force():
            saved = self._save()
        try:
            yield
        finally:
            with self._in_force():
                _restore(saved)


def _restore(saved: list[Callable[[], None]]) -> None:
    for restore in reversed(saved):
        restore()
