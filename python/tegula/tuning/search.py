"""The search that a first launch makes: recall what is known, try the rest, and remember it."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tegula.tuning import exclusion, trials
from tegula.tuning.call import TunedCall
from tegula.tuning.config import Config
from tegula.tuning.contest import Contest
from tegula.tuning.identity import usable_cores
from tegula.tuning.table import TrialTable
from tegula.tuning.trials import Trial, describe_config, identify, rank

if TYPE_CHECKING:
    from tegula.tuning.autotuner import Autotuner


def by_identity(configs: Iterable[Config]) -> dict[str, Config]:
    named: dict[str, Config] = {}
    for config in configs:
        named.setdefault(identify(describe_config(config)), config)
    return named


def is_final(trial: Trial, has_reference: bool) -> bool:
    """Whether a remembered trial need not be made again."""
    return trial.checked or not has_reference or trial.status not in trials.TIMED


def search(tuner: Autotuner, call: TunedCall, configs: Sequence[Config]) -> TrialTable:
    contest, named = Contest(tuner, call), by_identity(configs)
    if not contest.is_timed:
        return TrialTable(contest.name, _without_timing(contest, list(named.values())), named)
    timed = _Search(contest, named)
    table = TrialTable(contest.name, timed.run(), named)
    table.is_recalled = not timed.has_tried
    return table


def recall_or_bench(
    tuner: Autotuner, call: TunedCall, key: Any, configs: Sequence[Config], bench: Callable[[], Any]
) -> bool:
    """`Autotuner.check_disk_cache`."""
    contest, named = Contest(tuner, call), by_identity(configs)
    contest.subject = contest.subject._replace(key={"key": trials.plain(key)})
    results = contest.results
    stored = [each for each in results.load() if each.device == contest.device] if results else []
    times = {identify(each.config): math.inf if each.ms is None else each.ms for each in stored}
    if times.keys() >= named.keys():
        tuner.configs_timings = {config: [times[name]] * 3 for name, config in named.items()}
        tuner.cache[key] = named[min(named, key=times.__getitem__)]
        return True
    bench()
    if results:
        medians = {config: float(np.ravel(each)[0]) for config, each in tuner.configs_timings.items()}
        results.save(
            contest.trial(config, trials.OK, ms=ms) if ms < math.inf else contest.trial(config, trials.FAILED)
            for config, ms in medians.items()
        )
    return False


def _without_timing(contest: Contest, configs: list[Config]) -> list[Trial]:
    """Stops at the first config that works, unless there is a reference to check them all against."""
    found: list[Trial] = []
    for group in [configs] if contest.tuner.reference else [[config] for config in configs]:
        if any(trial.status == trials.UNTIMED for trial in found):
            found += [contest.trial(config, trials.UNTRIED) for config in group]
        else:
            candidates, failures = contest.prepare(group)
            found += failures + contest.judge(candidates)
    return found


class _Search:
    def __init__(self, contest: Contest, configs: dict[str, Config]) -> None:
        self._contest, self._configs, self._results = contest, configs, contest.results
        self._known: dict[str, Trial] = {}
        self._random = random.Random(0)
        self.has_tried = False

    def run(self) -> list[Trial]:
        self._recall()
        if self._open() or not self._winner_loads():
            with exclusion.hold(self._contest.ordinal):
                self._recall()  # Whoever held the device may have been tuning the same thing.
                self._try_open()
                if not self._winner_loads():
                    # What is remembered does not suit this launch, so none of it is trusted.
                    self._known, self._results = {}, None
                    self._try_open()
        return list(self._known.values())

    def _recall(self) -> None:
        tuner = self._contest.tuner
        for trial in self._results.load() if self._results else ():
            name = identify(trial.config)
            wanted = trial.device == self._contest.device and name in self._configs
            budget_lifted = trial.status == trials.UNTRIED and tuner.budget is None
            if wanted and is_final(trial, tuner.reference is not None) and not budget_lifted:
                self._known[name] = trial
        if not rank(self._known.values()):
            self._known.clear()

    def _open(self) -> list[str]:
        return [name for name in self._configs if name not in self._known]

    def _winner_loads(self) -> bool:
        """Arguments outside the key may break a config that won with others."""
        if self._contest.is_captured:  # A config's hook would need copies. The launch itself will tell.
            return True
        best = rank(self._known.values())[:1]
        return all(self._contest.prepare([self._configs[identify(each.config)]])[0] for each in best)

    def _try_open(self) -> None:
        contest, budget = self._contest, self._contest.tuner.budget
        deadline = time.monotonic() + (math.inf if budget is None else budget)
        while waiting := self._open():
            self.has_tried = True
            best = rank(self._known.values())[:1]
            if best and time.monotonic() > deadline:
                found = [contest.trial(self._configs[name], trials.UNTRIED) for name in waiting]
            else:
                wave = waiting if budget is None else self._next_wave(waiting, best)
                candidates, found = contest.prepare([self._configs[name] for name in wave])
                to_beat = min((trial.ms for trial in best if trial.ms is not None), default=math.inf)
                found += contest.judge(candidates, to_beat, deadline)
            self._known |= {identify(trial.config): trial for trial in found}
            # If nothing works, the launch is more likely at fault than the configs.
            if self._results and rank(self._known.values()):
                self._results.save(self._known.values())

    def _next_wave(self, waiting: list[str], best: list[Trial]) -> list[str]:
        """Half are the configs most like the best so far, or the first in the list, and half are drawn."""
        half = min(max(2, usable_cores()), 8)

        def distance(name: str) -> int:
            config = describe_config(self._configs[name])
            return sum(best[0].config.get(axis) != value for axis, value in config.items())

        shuffled = self._random.sample(waiting, len(waiting))
        chosen = sorted(shuffled, key=distance)[:half] if best else waiting[:1]
        return list(dict.fromkeys(chosen + shuffled))[: 2 * half]
