"""Launches trials, with their hooks, so that the caller's memory is as if none had run."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tegula import byte_ranges, compiler
from tegula.backends.interface import Buffer, Grid
from tegula.errors import KernelFault, OutOfResources, TuningError
from tegula.runtime.plan import LaunchPlan
from tegula.tuning import compare, pointer_tables, views
from tegula.tuning.call import TunedCall
from tegula.tuning.config import Config
from tegula.tuning.sandbox import Backup, Sandbox

if TYPE_CHECKING:
    from tegula.tuning.autotuner import Autotuner


class Candidate(NamedTuple):
    """A config that is ready to launch."""

    config: Config
    plan: LaunchPlan
    kernel: compiler.CompiledKernel
    grid: Grid

    @classmethod
    def load(cls, config: Config, plan: LaunchPlan, grid: Grid) -> Candidate:
        kernel = plan.compile()
        kernel.load()
        return cls(config, plan, kernel, grid)

    def arrays(self, use: str) -> list[Buffer]:
        """Those that it has `read` or `written`."""
        pairs = zip(self.plan.binding.values, self.kernel.metadata.parameters, strict=False)
        return [value for value, each in pairs if isinstance(value, Buffer) and getattr(each, use)]

    @property
    def writes_anywhere(self) -> bool:
        metadata = self.kernel.metadata
        pairs = zip(self.plan.binding.values, metadata.parameters, strict=False)
        to_address = any(each.written and value and not isinstance(value, Buffer) for value, each in pairs)
        return to_address or (not metadata.effects_known and not metadata.writes_only_arguments)


def plan_launch(tuner: Autotuner, call: TunedCall, config: Config) -> tuple[LaunchPlan, Grid]:
    """The grid is worked out at once, since the next config's hook may change what it depends on."""
    plan: LaunchPlan = tuner.fn.plan(*call.args, **call.extended_by(config))
    return plan.for_grid(call.grid)


@contextlib.contextmanager
def private_copies(
    call: TunedCall,
    private: Sequence[Buffer],
    arguments: Sequence[Buffer],
    stream: int | None,
    whole: bool = False,
) -> Iterator[Sandbox]:
    name = call.kernel.__name__
    if call.is_captured(stream):
        raise TuningError(f"{name} cannot be tuned while a graph is captured: launch it once before")
    try:
        sandbox = Sandbox([each for each in private if not each.readonly], arguments, stream, whole)
    except MemoryError as error:
        raise TuningError(
            f"there is no memory to copy the storages that the trials of {name} write ({error}). "
            "Tune it on smaller arrays with the same key, or give it one config"
        ) from None
    with contextlib.closing(sandbox):
        yield sandbox


@contextlib.contextmanager
def trial_launcher(
    tuner: Autotuner, call: TunedCall, candidates: Sequence[Candidate], stream: int | None
) -> Iterator[TrialLauncher]:
    arguments = [*call.buffers.values(), *(b for each in candidates for b in each.plan.buffers.values())]
    arguments = _unique(arguments)
    writes_anywhere = any(each.writes_anywhere for each in candidates)
    if writes_anywhere and not _is_vouched_for(tuner, call, candidates[0], stream):
        raise TuningError(
            f"{call.kernel.__name__} may write through a table of pointers, an integer address or assembly, "
            "which no trial can undo. Pass the arrays that it writes as arguments, and name them in "
            "restore_value. If a second launch would change nothing but its arguments, give restore_value=[]"
        )
    hooks = [tuner.own_hook("pre_hook"), tuner.own_hook("post_hook"), tuner.reference]
    hooks += [each.config.pre_hook for each in candidates]
    runs_users_code = any(hooks) or tuner.has_own_bench
    if runs_users_code or writes_anywhere:
        private = arguments
    else:
        written = [buffer for each in candidates for buffer in each.arrays("written")]
        private = _unique([*written, *tuner.arrays_to_zero(call)])
    # Bounds checks cannot vouch for an access that is not traced to an argument.
    is_checkable = all(each.kernel.metadata.effects_known for each in candidates)
    for whole in (False, True) if is_checkable else (True,):
        with contextlib.ExitStack() as stack:
            sandbox = stack.enter_context(private_copies(call, private, arguments, stream, whole))
            backup = (
                Backup([each for each in arguments if not each.readonly], stream) if writes_anywhere else None
            )
            if backup:
                stack.callback(backup.close)
            launcher = TrialLauncher(tuner, call, stream, sandbox, backup, runs_users_code)
            if not sandbox.is_partial or all(map(launcher.stays_inside, candidates)):
                yield launcher
                return


def _is_vouched_for(tuner: Autotuner, call: TunedCall, candidate: Candidate, stream: int | None) -> bool:
    """An empty `restore_value` is a promise. Names are not, in a program written for Triton."""
    if not tuner.restore_value or call.is_captured(stream):
        return tuner.declares_writes
    named = [each for name, each in call.buffers.items() if name.partition("[")[0] in tuner.restore_value]
    return pointer_tables.leads_only_to_arguments(candidate.plan.binding.values, named, stream)


def _unique(arrays: Sequence[Buffer]) -> list[Buffer]:
    """Each config's plan describes the same arrays again."""
    return list({(each.address, each.extent, each.storage, id(each.owner)): each for each in arrays}.values())


class TrialLauncher:
    """Hooks are given arrays over the sandbox.

    A hook may also write the caller's own memory, through a closure or an object that has no stand-in.
    That is the user's doing and is never undone, but the trial must see it: so the hook runs, the sandbox
    is refreshed, and the hook runs again.
    """

    def __init__(
        self,
        tuner: Autotuner,
        call: TunedCall,
        stream: int | None,
        sandbox: Sandbox,
        backup: Backup | None,
        runs_users_code: bool,
    ) -> None:
        self._tuner, self._call, self._sandbox, self._backup = tuner, call, sandbox, backup
        self._stream, self._runs_users_code = stream, runs_users_code
        self._to_zero = list(map(self._elements_for_hooks, tuner.arrays_to_zero(call)))
        self._pre_hook_writes_originals: bool | None = True if backup else None
        self.arguments = call.arguments
        if runs_users_code and not backup:
            self.arguments = {name: sandbox.stand_in(value) for name, value in call.arguments.items()}

    def _elements_for_hooks(self, buffer: Buffer) -> Any:
        return views.elements(buffer, self._stream) if self._backup else self._sandbox.elements(buffer)

    def reset(self) -> None:
        """Makes memory what the real launch will find."""
        if self._backup:
            self._backup.restore()
        else:
            self._sandbox.refresh()
        for array in self._to_zero:
            views.zero(array)
        if self._backup:
            self._sandbox.refresh()

    def steps(
        self, candidate: Candidate, checked: bool = False
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """What comes before each trial launch, and the launch. A `checked` one has bounds checks."""
        tuner, call, config, sandbox = self._tuner, self._call, candidate.config, self._sandbox
        arguments = call.extended_by(config) | self.arguments
        if config.pre_hook is not None:
            self.reset()
            config.pre_hook(arguments)
            candidate = Candidate.load(config, *plan_launch(tuner, call, config))
        _, plan, kernel, grid = candidate
        if not all(each.readonly or sandbox.holds(each) for each in candidate.arrays("written")):
            raise TuningError(
                f"a hook or a heuristic gives {kernel.name} a new array to write at each launch"
            )
        if checked:
            kernel = compiler.compile(plan.source, plan.target, dataclasses.replace(plan.options, debug=True))
        binding = dataclasses.replace(plan.binding, values=list(map(sandbox.relocate, plan.binding.values)))
        placement = plan.placement._replace(stream=self._stream)
        # Repeating a launch changes nothing unless the kernel may read what it writes.
        pairs = itertools.product(candidate.arrays("read"), candidate.arrays("written"))
        reads_own_output = any(byte_ranges.overlap(read.storage, written.storage) for read, written in pairs)
        is_repeatable = kernel.metadata.effects_known and not (
            reads_own_output or self._runs_users_code or self._backup
        )
        pre_hook, post_hook, is_first = tuner.own_hook("pre_hook"), tuner.own_hook("post_hook"), True

        def prepare() -> None:
            nonlocal is_first
            if config.pre_hook is not None:
                config.pre_hook(arguments)
            if is_first or not is_repeatable:
                self.reset()
            is_first = False
            if pre_hook is not None:
                self._run_pre_hook(pre_hook, arguments)

        def launch() -> None:
            failure = None
            try:
                if config.pre_hook is not None:  # It runs before every real launch too, so its time counts.
                    config.pre_hook(arguments)
                    if self._backup:
                        sandbox.refresh()
                kernel.launch_bound(grid, binding, placement, plan.arguments)
            except Exception as error:
                failure = error
                raise
            finally:
                if post_hook is not None:
                    post_hook(arguments, exception=failure)

        return prepare, launch

    def _run_pre_hook(self, hook: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """It may count its calls, so it runs twice only if its first call changed the caller's memory."""
        before = self._sandbox.checksum() if self._pre_hook_writes_originals is None else None
        hook(arguments)
        if before is not None:
            self._pre_hook_writes_originals = self._sandbox.checksum() != before
        if self._pre_hook_writes_originals:
            self._sandbox.refresh()
            if not self._backup:
                hook(arguments)

    def launch_once(self, candidate: Candidate, checked: bool = False) -> None:
        for step in self.steps(candidate, checked):
            step()

    def stays_inside(self, candidate: Candidate) -> bool:
        """Whether it touches only the part of each storage that the sandbox has."""
        try:
            self.launch_once(candidate, checked=True)
        except (KernelFault, OutOfResources):
            return False
        return True

    def launchable_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """For a subclass's `_bench`, which may launch the kernel by itself."""
        self.reset()
        call, stand_in = self._call, self._sandbox.stand_in
        args = [stand_in(value, always=True) for value in call.args]
        return args, {name: stand_in(value, always=True) for name, value in call.kwargs.items()}

    def expected(self) -> dict[str, np.ndarray]:
        tuner, names = self._tuner, self._call.buffers.keys()
        assert tuner.reference is not None
        self.reset()
        expected = tuner.reference(dict(self.arguments))
        if not isinstance(expected, dict) or not expected or not expected.keys() <= names:
            raise TuningError(
                f"the reference of {tuner.__name__} must return a dict from some of {list(names)} "
                "to the expected arrays"
            )
        return {name: compare.to_numpy(array).copy() for name, array in expected.items()}

    def difference(self, expected: dict[str, np.ndarray]) -> str | None:
        for name, wanted in expected.items():
            buffer = self._call.buffers[name]
            problem = self._compare(self._sandbox.elements(buffer), wanted)
            # What is written through a table of pointers lands in the caller's array.
            if problem and self._backup:
                problem = self._compare(views.elements(buffer, self._stream), wanted)
            if problem:
                return f"`{name}`: {problem}"
        return None

    def _compare(self, array: Any, wanted: np.ndarray) -> str | None:
        found = compare.to_numpy(array)
        usual = compare.default_tolerance(found.dtype)
        atol, rtol = (usual if each is None else each for each in (self._tuner.atol, self._tuner.rtol))
        return compare.difference(found, wanted, atol, rtol)
