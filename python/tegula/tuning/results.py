"""The results file: JSON with one trial to a line, changed under a lock and replaced whole."""

from __future__ import annotations

import importlib
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tegula import settings
from tegula.compiler.cache import cache_folder
from tegula.tuning.trials import FAILURES, STATUSES, TIMED, Trial, identify

FORMAT = "tegula-tuning"
VERSION = 1


class Subject(NamedTuple):
    """What trials must share to be compared, besides the device."""

    kernel: str
    source: str
    key: dict[str, Any]


class _Record(NamedTuple):
    subject: Subject
    device: str
    compiler: str
    trials: list[Trial]


class _Damaged(Exception):
    pass


class _Newer(Exception):
    pass


def _compiler_version() -> str:
    return str(importlib.import_module("tegula").__version__)


class Results:
    """The trials of one subject. What cannot be written to a chosen file goes to the cache folder."""

    def __init__(self, subject: Subject, chosen: str | os.PathLike[str] | None = None) -> None:
        self._subject = subject
        name = re.sub(r"\W", "_", subject.kernel, flags=re.ASCII)[:80]
        self._paths = [cache_folder() / "tuning" / f"{name}-{subject.source}.v{VERSION}.json"]
        if chosen := chosen or settings.tuning_file:
            self._paths.insert(0, Path(chosen).expanduser().resolve())

    def load(self) -> list[Trial]:
        """The trials on every device."""
        found: dict[tuple[str, str], Trial] = {}
        # A chosen file that can be written stands alone, so that it is complete when it is shipped.
        for path in self._paths:
            for record in self._read_or_set_aside(path):
                if _same(record.subject, self._subject):
                    for trial in _still_valid(record):
                        found[trial.device, identify(trial.config)] = trial
            if self._takes_writes(path):
                break
        return list(found.values())

    def save(self, trials: Iterable[Trial]) -> None:
        import filelock

        trials = list(trials)
        problem: Exception | None = None
        for path in self._paths:
            if not self._takes_writes(path):
                continue
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{path}.lock"):
                    _write(path, self._merge(_read_under_lock(path), trials))
                return
            except (OSError, _Newer) as error:
                problem = error
        reason = problem or f"{self._paths[-1]} cannot be written"
        warnings.warn(f"the tuning results of {self._subject.kernel} are not saved: {reason}", stacklevel=2)

    def _merge(self, records: list[_Record], trials: list[Trial]) -> list[_Record]:
        for device in dict.fromkeys(trial.device for trial in trials):
            old = [each for each in records if _same(each.subject, self._subject) and each.device == device]
            kept = [trial for record in old for trial in _still_valid(record)]
            merged = {identify(trial.config): trial for trial in kept + trials if trial.device == device}
            record = _Record(self._subject, device, _compiler_version(), list(merged.values()))
            records = [each for each in records if each not in old] + [record]
        return records

    def _takes_writes(self, path: Path) -> bool:
        folder = next(each for each in path.parents if os.path.exists(each))
        if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
            return False
        try:
            _read(path)
        except (_Newer, OSError):
            return False
        except _Damaged:
            pass
        return True

    def _read_or_set_aside(self, path: Path) -> list[_Record]:
        try:
            try:
                return _read(path)
            except _Damaged:
                import filelock

                if not os.access(path.parent, os.W_OK):
                    raise
                with filelock.FileLock(f"{path}.lock"):
                    return _read_under_lock(path)
        except (_Damaged, _Newer, OSError) as error:
            warnings.warn(f"the tuning results in {path} are not used: {error}", stacklevel=2)
            return []


def _same(one: Subject, other: Subject) -> bool:
    return one[:2] == other[:2] and identify(one.key) == identify(other.key)


def _still_valid(record: _Record) -> list[Trial]:
    """Another release may compile what this one could not."""
    current = record.compiler == _compiler_version()
    return [trial for trial in record.trials if current or trial.status not in FAILURES]


def _read_under_lock(path: Path) -> list[_Record]:
    try:
        return _read(path)
    except _Damaged as damage:
        names = (Path(f"{path}.damaged-{number}") for number in itertools.count(1))
        aside = path.rename(next(name for name in names if not os.path.lexists(name)))
        warnings.warn(f"the tuning results in {path} are damaged ({damage}): moved to {aside}", stacklevel=2)
        return []


def _read(path: Path) -> list[_Record]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"not JSON: {error}") from None
    if _field(document, "format", str) != FORMAT:
        raise _Damaged(f"`format` is not {FORMAT!r}")
    if (version := _field(document, "version", int)) > VERSION:
        raise _Newer(f"its format is version {version}, and this Tegula reads version {VERSION}")
    if version < 1:
        raise _Damaged(f"there is no version {version}")
    return [_parse_record(record) for record in _field(document, "results", list)]


def _field(owner: Any, name: str, *kinds: type, default: Any = None) -> Any:
    value = owner.get(name, default) if isinstance(owner, dict) else None
    if type(value) not in kinds:
        raise _Damaged(f"`{name}` is missing or has the wrong type")
    return value


def _parse_record(record: Any) -> _Record:
    subject = Subject(
        _field(record, "kernel", str), _field(record, "source", str), _field(record, "key", dict)
    )
    device = _field(record, "device", str)
    trials = [_parse_trial(trial, device) for trial in _field(record, "trials", list)]
    return _Record(subject, device, _field(record, "tegula", str), trials)


def _parse_trial(trial: Any, device: str) -> Trial:
    if (status := _field(trial, "status", str)) not in STATUSES:
        raise _Damaged(f"{status!r} is not a status")
    ms = _field(trial, "ms", float, int) if status in TIMED else None
    if ms is not None and not 0 <= ms < math.inf:
        raise _Damaged(f"{ms} is not a time")
    return Trial(
        _field(trial, "config", dict),
        status,
        ms,
        _field(trial, "runs", int, default=0),
        _field(trial, "checked", bool, default=False),
        _field(trial, "reason", str, default=""),
        device,
    )


def _spell(trial: Trial) -> str:
    timing = {"ms": trial.ms, "runs": trial.runs} if trial.status in TIMED else {}
    notes = {name: value for name in ("checked", "reason") if (value := getattr(trial, name))}
    return json.dumps({"config": trial.config, "status": trial.status} | timing | notes)


def _write(path: Path, records: list[_Record]) -> None:
    blocks = []
    for record in records:
        head = json.dumps(record.subject._asdict() | {"device": record.device, "tegula": record.compiler})
        trials = ",\n".join(f"    {_spell(trial)}" for trial in record.trials)
        blocks.append(f'  {head[:-1]}, "trials": [\n{trials}\n  ]}}')
    body = ",\n".join(blocks)
    draft = Path(f"{path}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(f'{{"format": "{FORMAT}", "version": {VERSION}, "results": [\n{body}\n]}}\n')
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
