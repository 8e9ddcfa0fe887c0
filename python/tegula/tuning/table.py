"""Every trial of a sweep."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tegula.errors import TuningError
from tegula.tuning.config import Config
from tegula.tuning.files import csv_text
from tegula.tuning.plots import literal, new_axes
from tegula.tuning.trials import OK, UNTIMED, Trial, identify, none_works, rank

_MOST_BARS = 40


class TrialTable:
    """The trials, each device's together and best first."""

    is_recalled = False
    """Whether every trial came from the results on disk."""

    def __init__(self, kernel: str, trials: Sequence[Trial], configs: Mapping[str, Config]) -> None:
        self.kernel = kernel
        self.devices = sorted({trial.device for trial in trials if trial.device})
        ranked = rank(trials)
        ordered = (
            ranked[:1]
            + sorted(ranked[1:], key=lambda trial: trial.ms or 0.0)
            + [trial for trial in trials if trial.ms is None]
        )
        self.trials = sorted(ordered, key=lambda trial: (not trial.device, trial.device))
        self._configs = configs

    def __len__(self) -> int:
        return len(self.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def on(self, device: str) -> TrialTable:
        """The trials that ran on one of `devices`."""
        if device not in self.devices:
            raise TuningError(f"no trial ran on {device!r}: the devices are {self.devices}")
        return TrialTable(self.kernel, [trial for trial in self if trial.device == device], self._configs)

    @property
    def best(self) -> Trial:
        """The fastest trial, or the first that works where nothing is timed."""
        if len(self.devices) > 1:
            raise TuningError(
                f"times from different hardware cannot be compared: "
                f"choose one of {self.devices} with .on(device)"
            )
        if usable := rank(self) or [trial for trial in self if trial.status == UNTIMED]:
            return usable[0]
        raise none_works(self.kernel, self)

    @property
    def best_config(self) -> Config:
        return self.config_of(self.best)

    def config_of(self, trial: Trial) -> Config:
        return self._configs[identify(trial.config)]

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The text, which is also written to `path`."""
        trials = [dataclasses.asdict(trial) for trial in self]
        return _deliver(
            json.dumps({"version": 1, "kernel": self.kernel, "trials": trials}, indent=2) + "\n", path
        )

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The text, which is also written to `path`."""
        return _deliver(csv_text(self._rows("status", "ms", "runs", "checked", "device", "reason")), path)

    def _rows(self, *fields: str) -> list[list[Any]]:
        names = list(dict.fromkeys(name for trial in self for name in trial.config))
        values = [
            [*map(trial.config.get, names), *(getattr(trial, each) for each in fields)] for trial in self
        ]
        return [[*names, *fields], *values]

    def __str__(self) -> str:
        sections = []
        for device in dict.fromkeys(trial.device for trial in self):
            part = TrialTable(self.kernel, [trial for trial in self if trial.device == device], self._configs)
            heading = f"{self.kernel} on {device}" if device else f"{self.kernel}, on no device"
            sections.append(f"{heading}\n{align(part._rows('status', 'ms', 'runs', 'reason'))}")
        return "\n\n".join(sections)

    __repr__ = __str__

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of one device's fastest configs, which is also saved to `path`."""
        device, timed = self.best.device, rank(self)[:_MOST_BARS]
        if not timed:
            raise TuningError(f"there is nothing to plot: no config is timed on {device}")
        varying = [name for name in timed[0].config if len({str(t.config.get(name)) for t in timed}) > 1]
        labels = [", ".join(f"{name}={trial.config.get(name)}" for name in varying) for trial in timed]
        axes = new_axes(size=(9, 1.5 + 0.25 * len(timed)))
        colours = ["tab:blue" if trial.status == OK else "tab:gray" for trial in timed]
        axes.barh(range(len(timed)), [trial.ms for trial in timed], color=colours)
        axes.set_yticks(range(len(timed)), [literal(label) for label in labels], fontsize=8)
        axes.invert_yaxis()
        axes.set_xlabel("ms (grey: dropped early)")
        axes.figure.suptitle(literal(f"{self.kernel} on {device}"), fontsize=10)
        if path is not None:
            axes.figure.savefig(path)
        return axes.figure


def align(rows: Sequence[Sequence[Any]]) -> str:
    """Rows as columns of text, each cell cut to its first line."""

    def spell(cell: Any) -> str:
        text = "" if cell is None else f"{cell:.5g}" if isinstance(cell, float) else str(cell)
        return "".join(each if each.isprintable() else "?" for each in text.partition("\n")[0])

    cells = [[spell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _deliver(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return text
