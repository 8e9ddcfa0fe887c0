"""Compiles, checks and times configs on the arguments of one launch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tegula.arguments import resolve_grid
from tegula.backends.interface import Buffer, Grid
from tegula.compiler import CompiledKernel
from tegula.errors import InternalError, OutOfResources, TegulaError, TuningError
from tegula.runtime.plan import LaunchPlan
from tegula.tuning import compare, identity, trials
from tegula.tuning.call import Call
from tegula.tuning.clocks import Clock, HostClock, sample
from tegula.tuning.compiling import compile_in_parallel
from tegula.tuning.config import Config
from tegula.tuning.race import Runner, race
from tegula.tuning.results import Results, Subject
from tegula.tuning.sandbox import Sandbox
from tegula.tuning.trials import Trial

if TYPE_CHECKING:
    from tegula.tuning.autotuner import Autotuner

_QUANTILES = (0.5, 0.2, 0.8)


class Entrant(NamedTuple):
    """A config that is ready to launch."""

    config: Config
    plan: LaunchPlan
    kernel: CompiledKernel
    grid: Grid


class Contest:
    def __init__(self, tuner: Autotuner, call: Call) -> None:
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
        if not identity.is_gpu(self.call.placement):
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

    def prepare(self, configs: Sequence[Config], parallel: bool = True) -> tuple[list[Entrant], list[Trial]]:
        """Those that compile and fit, and the trials of the rest."""
        entrants, plans = [], []
        failures: list[Trial] = []
        for config in configs:
            with self._skipping(config, failures):
                plans.append((config, self._plan(config)))
        crashes = compile_in_parallel([plan for _, plan in plans]) if parallel else {}
        for index, (config, plan) in enumerate(plans):
            if index in crashes:
                failures.append(self.trial(config, trials.CRASHED, reason=crashes[index]))
                continue
            with self._skipping(config, failures):
                entrants.append(Entrant(config, plan, *_load(plan, self.call.grid)))
        return entrants, failures

    def _plan(self, config: Config) -> LaunchPlan:
        keywords = self.call.extended_by(config)
        # A hook that sets a descriptor's block shape decides what is compiled.
        if config.pre_hook is not None and any(
            hasattr(each, "block_shape") for each in self.call.arguments.values()
        ):
            with contextlib.closing(Sandbox(self._writable(), (), self._stream, in_place=True)):
                config.pre_hook(self.call.arguments | keywords)
        plan: LaunchPlan = self.tuner.fn.plan(*self.call.args, **keywords)
        return plan

    def _writable(self) -> list[Buffer]:
        return [buffer for buffer in self.call.buffers.values() if not buffer.readonly]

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
        entrants, failures = self.prepare(configs)
        if not entrants:
            raise trials.none_works(self.name, failures)
        return [entrant.kernel for entrant in entrants]

    def judge(
        self, entrants: Sequence[Entrant], to_beat: float = math.inf, deadline: float = math.inf
    ) -> list[Trial]:
        """A trial for each."""
        checked = self.tuner.reference is not None
        if not entrants or not (self.is_timed or checked):
            return [self.trial(entrant.config, trials.UNTIMED) for entrant in entrants]
        found: list[Trial] = []
        with self._sandbox(entrants) as sandbox:
            expected = self._expected() if checked else {}
            sound = []
            for entrant in entrants:
                with self._skipping(entrant.config, found, OutOfResources):
                    if checked or identity.is_gpu(self.call.placement):  # Only a launch shows that it fits.
                        self._launch_once(entrant, sandbox)
                    if problem := self._difference(expected):
                        found.append(self.trial(entrant.config, trials.WRONG, checked=True, reason=problem))
                    else:
                        sound.append(entrant)
            if self.is_timed:
                timed = self._time(sound, sandbox, to_beat, deadline)
            else:
                timed = [self.trial(entrant.config, trials.UNTIMED) for entrant in sound]
        return found + [dataclasses.replace(trial, checked=checked) for trial in timed]

    def quantiles(self, config: Config) -> list[float]:
        entrants, _ = self.prepare([config])
        if not entrants:
            return [math.inf] * len(_QUANTILES)
        with self._sandbox(entrants) as sandbox:
            return self._measure_in_full(entrants[0], sandbox)

    @contextlib.contextmanager
    def _sandbox(self, entrants: Sequence[Entrant]) -> Iterator[Sandbox]:
        tuner, call = self.tuner, self.call
        if self.ordinal is not None:
            from tegula.tuning import gpu

            if gpu.is_capturing(self.ordinal, self._stream):
                raise TuningError(
                    f"{self.name} cannot be tuned while a graph is captured: launch it once before"
                )
        effects = [entrant.plan.written() for entrant in entrants]
        if None in effects and not tuner._effects_declared:
            raise TuningError(
                f"{self.name} makes pointers from integers or has impure assembly, so what its trials write "
                "cannot be undone by itself. Name those arrays in restore_value, which may be empty."
            )
        hooks = [
            tuner.pre_hook,
            tuner.post_hook,
            tuner.reference,
            *(each.config.pre_hook for each in entrants),
        ]
        in_place = None in effects or any(hooks) or self._has_own_bench
        everything = [buffer for entrant in entrants for buffer in entrant.plan.buffers.values()]
        written: list[Buffer] = [buffer for each in effects for buffer in (each or {}).values()]
        if None in effects:
            written += everything
        elif in_place:
            named = tuner.restore_value + tuner.reset_to_zero
            written += [buffer for name, buffer in call.buffers.items() if name.partition("[")[0] in named]
        written = [buffer for buffer in written if not buffer.readonly]
        sandbox = Sandbox(written, everything, self._stream, in_place)
        try:
            yield sandbox
        finally:
            sandbox.close()

    @property
    def _has_own_bench(self) -> bool:
        return not type(self.tuner)._bench.__module__.startswith("tegula.tuning.")

    def _steps(self, entrant: Entrant, sandbox: Sandbox) -> tuple[Callable[[], None], Callable[[], None]]:
        """What comes before each trial launch, and the launch."""
        tuner, call, plan = self.tuner, self.call, entrant.plan
        keywords = call.extended_by(entrant.config)
        arguments = call.arguments | keywords
        values = plan._binding.values
        binding = dataclasses.replace(plan._binding, values=[sandbox.relocate(value) for value in values])
        # Repeating a launch changes nothing unless the kernel reads what it writes, or a view of it.
        effects = [
            (value, each)
            for value, each in zip(values, entrant.kernel.metadata.parameters, strict=False)
            if isinstance(value, Buffer)
        ]
        reads, writes = (
            [value.extent for value, each in effects if getattr(each, how)] for how in ("read", "written")
        )
        repeatable = not sandbox.in_place and not any(a < d and c < b for a, b in reads for c, d in writes)

        def prepare() -> None:
            if not repeatable:
                sandbox.restore()
            if tuner.pre_hook is not None:
                tuner.pre_hook(arguments)

        def launch() -> None:
            failure = None
            try:
                # It runs before every real launch too, so its time counts.
                if entrant.config.pre_hook is not None:
                    entrant.config.pre_hook(arguments)
                    # The hook may have changed an argument, such as a descriptor's block shape.
                    tuner.fn.run(*call.args, grid=call.grid, warmup=False, **keywords)
                else:
                    entrant.kernel._launch(entrant.grid, binding, plan._placement, plan.arguments)
            except Exception as error:
                failure = error
                raise
            finally:
                if tuner.post_hook is not None:
                    tuner.post_hook(arguments, exception=failure)

        return prepare, launch

    def _launch_once(self, entrant: Entrant, sandbox: Sandbox) -> None:
        for step in self._steps(entrant, sandbox):
            step()

    def _expected(self) -> dict[str, np.ndarray]:
        assert self.tuner.reference is not None
        expected = self.tuner.reference(dict(self.call.arguments))
        if not isinstance(expected, dict) or not expected or not expected.keys() <= self.call.buffers.keys():
            raise TuningError(
                f"the reference of {self.name} must return a dict from some of {list(self.call.buffers)} "
                "to the expected arrays"
            )
        return {name: compare.to_numpy(array).copy() for name, array in expected.items()}

    def _difference(self, expected: dict[str, np.ndarray]) -> str | None:
        for name, wanted in expected.items():
            found = compare.to_numpy(self.call.arguments[name])
            usual = compare.default_tolerance(found.dtype)
            atol, rtol = (usual if each is None else each for each in (self.tuner.atol, self.tuner.rtol))
            if problem := compare.difference(found, wanted, atol, rtol):
                return f"`{name}`: {problem}"
        return None

    @functools.cached_property
    def _clock(self) -> Clock:
        if self.ordinal is None:
            return HostClock(flush=False)  # On a CPU, the previous op has usually left the operands in cache.
        from tegula.tuning.gpu import EventClock

        return EventClock(self.ordinal, self._stream, flush=True)

    def _time(
        self, entrants: list[Entrant], sandbox: Sandbox, to_beat: float, deadline: float
    ) -> list[Trial]:
        tuner = self.tuner
        in_full = tuner.do_bench or (tuner.num_warmups, tuner.num_reps) != (None, None)
        if in_full or self._has_own_bench:
            return [self._time_in_full(entrant, sandbox) for entrant in entrants]

        def runner(entrant: Entrant) -> Runner:
            prepare, launch = self._steps(entrant, sandbox)
            return Runner(lambda: self._clock.times(launch, 1, prepare)[0])

        runners = [runner(entrant) for entrant in entrants]
        race(runners, to_beat, deadline)
        return [
            self.trial(
                entrant.config, trials.DROPPED if each.dropped else trials.OK, ms=each.ms, runs=each.runs
            )
            for entrant, each in zip(entrants, runners, strict=True)
        ]

    def _time_in_full(self, entrant: Entrant, sandbox: Sandbox) -> Trial:
        if self._has_own_bench:
            sandbox.restore()
            call = self.call
            measured = self.tuner._bench(
                *call.args, config=entrant.config, grid=call.grid, warmup=False, **call.kwargs
            )
        else:
            measured = self._measure_in_full(entrant, sandbox)
        ms = float(np.ravel(measured)[0])
        if not 0 <= ms < math.inf:
            return self.trial(entrant.config, trials.FAILED, reason=f"its benchmark gave {ms}")
        return self.trial(entrant.config, trials.OK, ms=ms)

    def _measure_in_full(self, entrant: Entrant, sandbox: Sandbox) -> list[float]:
        tuner, (prepare, launch) = self.tuner, self._steps(entrant, sandbox)

        def both() -> None:
            prepare()
            launch()

        if tuner.do_bench is not None:
            return list(np.ravel(tuner.do_bench(both, quantiles=_QUANTILES)))
        warmup, rep = (
            usual if given is None else given
            for given, usual in ((tuner.num_warmups, 25), (tuner.num_reps, 100))
        )
        return list(np.quantile(sample(self._clock, launch, warmup, rep, prepare), _QUANTILES))


def _load(plan: LaunchPlan, grid: Any) -> tuple[CompiledKernel, Grid]:
    kernel = plan.compile()
    kernel._init_handles()
    return kernel, resolve_grid(grid, kernel.name, plan._keywords | plan.arguments)
