"""Compiles, checks and times configs on the arguments of one launch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tegula.backends.interface import Grid
from tegula.compiler import CompiledKernel
from tegula.errors import InternalError, OutOfResources, TegulaError, TuningError
from tegula.runtime.plan import LaunchPlan
from tegula.tuning import identity, trials
from tegula.tuning.call import TunedCall
from tegula.tuning.clocks import Clock, HostClock, sample
from tegula.tuning.compiling import compile_in_parallel
from tegula.tuning.config import Config
from tegula.tuning.launching import Candidate, TrialLauncher, plan_launch, private_copies, trial_launcher
from tegula.tuning.race import Runner, race
from tegula.tuning.results import Results, Subject
from tegula.tuning.trials import Trial

if TYPE_CHECKING:
    from tegula.tuning.autotuner import Autotuner

_QUANTILES = (0.5, 0.2, 0.8)


class Contest:
    def __init__(self, tuner: Autotuner, call: TunedCall) -> None:
        if not hasattr(tuner.fn, "plan"):
            raise TuningError(f"only @heuristics may stand between @autotune and @jit, not {tuner.fn!r}")
        self.tuner, self.call = tuner, call
        self.name = call.kernel.__name__
        self.device = identity.device_name(call.placement)
        self.is_timed = not identity.is_simulated(call.placement)
        key = trials.plain(call.key_by_name | {f"*{name}": dtype for name, dtype in call.dtypes.items()})
        self.subject = Subject(self.name, call.kernel.cache_key[:16], key)

    @property
    def results(self) -> Results | None:
        return (
            Results(self.subject, self.tuner.results) if self.is_timed and self.tuner.cache_results else None
        )

    @property
    def ordinal(self) -> int | None:
        """The GPU, or None for the host."""
        if not self.call.placement.target.is_gpu:
            return None
        from tegula.tuning import gpu

        return gpu.ordinal(self.call.placement.device)

    @functools.cached_property
    def _stream(self) -> int | None:
        if self.ordinal is None:
            return None
        from tegula.tuning import gpu

        return gpu.launch_stream(self.ordinal, self.call.placement.stream, list(self.call.buffers.values()))

    def trial(self, config: Config, status: str, **facts: Any) -> Trial:
        return Trial(trials.describe_config(config), status, device=self.device, **facts)

    def prepare(
        self, configs: Sequence[Config], parallel: bool = True
    ) -> tuple[list[Candidate], list[Trial]]:
        """Those that compile and fit, and the trials of the rest."""
        candidates: list[Candidate] = []
        failures: list[Trial] = []
        plans = self._plan(configs, failures)
        crashes = compile_in_parallel([plan for _, plan, _ in plans]) if parallel else {}
        for index, (config, plan, grid) in enumerate(plans):
            if index in crashes:
                failures.append(self.trial(config, trials.CRASHED, reason=crashes[index]))
                continue
            with self._skipping(config, failures):
                candidates.append(Candidate.load(config, plan, grid))
        return candidates, failures

    def _plan(
        self, configs: Sequence[Config], failures: list[Trial]
    ) -> list[tuple[Config, LaunchPlan, Grid]]:
        call, plans = self.call, []
        with contextlib.ExitStack() as stack:
            # A hook that sets a descriptor's block shape decides what is compiled.
            runs_hooks = bool(call.described) and any(config.pre_hook for config in configs)
            if runs_hooks:
                plain = [each for name, each in call.buffers.items() if name not in call.described]
                sandbox = stack.enter_context(private_copies(call, plain, plain, self._stream))
                stand_ins = {name: sandbox.stand_in(value) for name, value in call.arguments.items()}
            for config in configs:
                with self._skipping(config, failures):
                    if runs_hooks and config.pre_hook is not None:
                        config.pre_hook(call.extended_by(config) | stand_ins)
                    plans.append((config, *plan_launch(self.tuner, call, config)))
        return plans

    @property
    def is_captured(self) -> bool:
        return self.call.is_captured(self._stream)

    @contextlib.contextmanager
    def _skipping(
        self, config: Config, failures: list[Trial], kind: type[Exception] = TegulaError
    ) -> Iterator[None]:
        try:
            yield
        except kind as error:
            if isinstance(error, InternalError):
                warnings.warn(f"a config of {self.name} is skipped: {error}", stacklevel=1)
            failures.append(self.trial(config, trials.FAILED, reason=f"{type(error).__name__}: {error}"))

    def compile_all(self, configs: Sequence[Config]) -> list[CompiledKernel]:
        candidates, failures = self.prepare(configs)
        if not candidates:
            raise trials.none_works(self.name, failures)
        return [candidate.kernel for candidate in candidates]

    def judge(
        self, candidates: Sequence[Candidate], to_beat: float = math.inf, deadline: float = math.inf
    ) -> list[Trial]:
        """A trial for each."""
        checked = self.tuner.reference is not None
        if not candidates or not (self.is_timed or checked):
            return [self.trial(candidate.config, trials.UNTIMED) for candidate in candidates]
        if any(each.kernel.metadata.prints for each in candidates):
            if checked:
                raise TuningError(
                    f"{self.name} prints, and would do so again for each config that is checked"
                )
            self.tuner.warn_once("prints, so its configs are not timed: the first that works is used")
            return [self.trial(candidate.config, trials.UNTIMED) for candidate in candidates]
        found: list[Trial] = []
        with trial_launcher(self.tuner, self.call, candidates, self._stream) as launcher:
            expected = launcher.expected() if checked else {}
            sound = []
            for candidate in candidates:
                with self._skipping(candidate.config, found, OutOfResources):
                    if checked or self.call.placement.target.is_gpu:  # Only a launch shows that it fits.
                        launcher.launch_once(candidate)
                    if problem := launcher.difference(expected):
                        found.append(self.trial(candidate.config, trials.WRONG, checked=True, reason=problem))
                    else:
                        sound.append(candidate)
            if self.is_timed:
                timed = self._time(sound, launcher, to_beat, deadline)
            else:
                timed = [self.trial(candidate.config, trials.UNTIMED) for candidate in sound]
        return found + [dataclasses.replace(trial, checked=checked) for trial in timed]

    def quantiles(self, config: Config) -> list[float]:
        candidates, _ = self.prepare([config])
        if not candidates:
            return [math.inf] * len(_QUANTILES)
        try:
            with trial_launcher(self.tuner, self.call, candidates, self._stream) as launcher:
                return self._measure_in_full(candidates[0], launcher)
        except OutOfResources:
            return [math.inf] * len(_QUANTILES)

    @functools.cached_property
    def _clock(self) -> Clock:
        if self.ordinal is None:
            return HostClock(flush=False)  # On a CPU, the previous op has usually left the operands in cache.
        from tegula.tuning.gpu import EventClock

        return EventClock(self.ordinal, self._stream, flush=True, arguments=self.call.buffers.values())

    def _time(
        self, candidates: list[Candidate], launcher: TrialLauncher, to_beat: float, deadline: float
    ) -> list[Trial]:
        tuner = self.tuner
        in_full = tuner._do_bench or (tuner.num_warmups, tuner.num_reps) != (None, None)
        if in_full or self.tuner.has_own_bench:
            return [self._time_in_full(candidate, launcher) for candidate in candidates]

        def runner(candidate: Candidate) -> Runner:
            prepare, launch = launcher.steps(candidate)
            return Runner(lambda: self._clock.times(launch, 1, prepare)[0])

        runners = [runner(candidate) for candidate in candidates]
        race(runners, to_beat, deadline)
        return [
            self.trial(
                candidate.config, trials.DROPPED if each.dropped else trials.OK, ms=each.ms, runs=each.runs
            )
            for candidate, each in zip(candidates, runners, strict=True)
        ]

    def _time_in_full(self, candidate: Candidate, launcher: TrialLauncher) -> Trial:
        if self.tuner.has_own_bench:
            args, kwargs = launcher.launchable_arguments()
            measured = self.tuner._bench(
                *args, config=candidate.config, grid=self.call.grid, warmup=False, **kwargs
            )
        else:
            measured = self._measure_in_full(candidate, launcher)
        ms = float(np.ravel(measured)[0])
        if not 0 <= ms < math.inf:
            return self.trial(candidate.config, trials.FAILED, reason=f"its benchmark gave {ms}")
        return self.trial(candidate.config, trials.OK, ms=ms)

    def _measure_in_full(self, candidate: Candidate, launcher: TrialLauncher) -> list[float]:
        tuner, (prepare, launch) = self.tuner, launcher.steps(candidate)

        def both() -> None:
            prepare()
            launch()

        if tuner._do_bench is not None:
            return np.ravel(tuner._do_bench(both, quantiles=_QUANTILES)).tolist()
        warmup, rep = (
            usual if given is None else given
            for given, usual in ((tuner.num_warmups, 25), (tuner.num_reps, 100))
        )
        if self.is_timed:
            times = sample(self._clock, launch, warmup, rep, prepare)
        else:  # More runs of a simulator would tell no more.
            times = self._clock.times(launch, 1, prepare)
        return np.quantile(times, _QUANTILES).tolist()
