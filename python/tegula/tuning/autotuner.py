"""`@tegula.autotune`."""

from __future__ import annotations

import contextvars
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tegula import hooks, settings
from tegula.arguments import as_buffer
from tegula.arguments.adapters import adapt
from tegula.backends.interface import OPTION_NAMES, Buffer
from tegula.errors import ArgumentError, TuningError
from tegula.frontend.dependencies import Watch
from tegula.runtime import KernelInterface, MockTensor
from tegula.runtime.dispatch import Shortcut
from tegula.runtime.interception import is_traced
from tegula.tuning.call import TunedCall
from tegula.tuning.choices import Choices
from tegula.tuning.config import Config, Configs, configs_for, list_configs
from tegula.tuning.heuristics import innermost_kernel

if TYPE_CHECKING:
    from tegula.tuning.table import TrialTable

_PRUNERS = ("early_config_prune", "perf_model", "top_k", "configs_top_k")
_REMADE = ("_shortcut", "_behind_override", "_this_thread", "base_fn", "cache", "trials")

searcher: contextvars.ContextVar[Callable[..., TrialTable] | None] = contextvars.ContextVar(
    "searcher", default=None
)
"""Stands in for the usual search. `tegula tune` sets it."""


class Autotuner(KernelInterface[Any]):
    """A kernel that picks its own config. `autotune` describes the arguments.

    A subclass may override `prune_configs`, `_bench` and `run`, and assign its own `cache` and hooks.
    """

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Configs,
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = True,
        *,
        budget: float | None = None,
        reference: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        results: str | os.PathLike[str] | None = None,
    ) -> None:
        self._kernel = innermost_kernel(fn, "@autotune")
        self.__name__, self.__doc__ = self._kernel.__name__, self._kernel.__doc__
        self.fn = fn
        self.arg_names = list(arg_names)
        self.configs = list_configs(configs or ()) or [Config({})]
        self.keys = _names(key)
        self.reset_to_zero, self.restore_value = _names(reset_to_zero), _names(restore_value)
        vars(self).update(
            {name: hook for name, hook in (("pre_hook", pre_hook), ("post_hook", post_hook)) if hook}
        )
        self.restore_copies: dict[str, Any] = {}
        self.user_defined_pre_hook, self.user_defined_post_hook = pre_hook is not None, post_hook is not None
        pruners = dict(prune_configs_by or {})
        self.early_config_prune, self.perf_model = pruners.get(_PRUNERS[0]), pruners.get(_PRUNERS[1])
        self.configs_top_k = pruners.get("top_k", pruners.get("configs_top_k", 1.0))
        self.num_warmups, self.num_reps, self.use_cuda_graph = warmup, rep, use_cuda_graph
        self._do_bench, self.cache_results, self.results = do_bench, cache_results, results
        self.budget, self.reference, self.atol, self.rtol = budget, reference, atol, rtol
        self.declares_writes = restore_value is not None
        self._warned: set[str] = set()
        self._check(pruners)
        self._start_afresh()

    def _check(self, pruners: Mapping[str, Any]) -> None:
        if unknown := [name for name in pruners if name not in _PRUNERS]:
            raise TuningError(f"prune_configs_by takes {', '.join(_PRUNERS[:3])}, but not {unknown[0]!r}")
        top_k = self.configs_top_k
        if self.perf_model and not (top_k >= 1 if isinstance(top_k, int) else 0 < (top_k or 0) <= 1):
            raise TuningError(f"top_k must be a count, or a fraction up to 1.0, but is {top_k!r}")
        unknown = [name for name in self.reset_to_zero + self.restore_value if name not in self.arg_names]
        if unknown and len(self.configs) > 1:
            raise TuningError(f"{self.__name__} has no parameter `{unknown[0]}` to reset or restore")
        if self.budget is not None and not self.budget > 0:
            raise TuningError(f"the budget must be a positive number of seconds, but is {self.budget!r}")

    def _start_afresh(self) -> None:
        self._shortcut = Shortcut(self, self.fn, self._keyed_parameters)
        self._behind_override: Shortcut | None = None
        self._this_thread = threading.local()
        self.base_fn = self._kernel.fn
        self.cache: Any = Choices(self._forget)
        self.best_config: Config | None = None
        self.trials: TrialTable | None = None
        self.configs_timings: dict[Config, list[float]] = {}
        self.bench_time = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in _REMADE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("cache", "configs", "keys", "fn") and "_this_thread" in vars(self):
            self._forget()
            if name in ("keys", "fn"):
                self._shortcut = Shortcut(self, self.fn, self._keyed_parameters)
                self._behind_override = None

    def _forget(self) -> None:
        for shortcut in filter(None, (self._shortcut, self._behind_override)):
            shortcut.forget()

    @property
    def _keyed_parameters(self) -> list[str]:
        return [name for name in self.keys if name in self.arg_names]

    @property
    def do_bench(self) -> Callable[..., Any]:
        """The one that was given, or `tegula.testing.do_bench`."""
        from tegula.tuning.timing import do_bench

        return self._do_bench or do_bench

    @do_bench.setter
    def do_bench(self, function: Callable[..., Any] | None) -> None:
        self._do_bench = function

    def pre_hook(self, kwargs: Mapping[str, Any], reset_only: bool = False) -> None:
        """Zeroes `reset_to_zero` and saves `restore_value`, for a subclass that launches trials by itself."""
        from tegula.tuning import views

        for name in self.reset_to_zero:
            if (array := as_buffer(adapt(kwargs[name]))) is not None:
                views.zero_original(array)
        if not reset_only:
            given = {name: kwargs[name] for name in self.restore_value if kwargs[name] is not None}
            self.restore_copies = {name: views.saved(array) for name, array in given.items()}

    def post_hook(self, kwargs: Mapping[str, Any], exception: BaseException | None = None) -> None:
        """Puts back what `pre_hook` saved."""
        from tegula.tuning import views

        for name, saved in self.restore_copies.items():
            views.put_back(kwargs[name], saved)
        self.restore_copies = {}

    def own_hook(self, name: str) -> Callable[..., Any] | None:
        """The "pre_hook" or "post_hook", unless it is the default. Our trials run on copies and need none."""
        hook = getattr(self, name)
        return None if getattr(hook, "__func__", None) is getattr(Autotuner, name) else hook

    @property
    def nargs(self) -> dict[str, Any] | None:
        """The positional arguments, by name, of the launch that this thread is tuning."""
        return getattr(self._this_thread, "nargs", None)

    @nargs.setter
    def nargs(self, value: dict[str, Any] | None) -> None:
        self._this_thread.nargs = value

    def __getitem__(self, grid: Any) -> Any:
        if type(self).run is not _RUN:
            return super().__getitem__(grid)
        return self._shortcut.bind(grid)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:
            return self.warmup(*args, grid=grid, **kwargs)[0]
        if not self._is_overridden():
            return self._launch(grid, args, kwargs)
        if self._behind_override is None:
            self._behind_override = Shortcut(self, self.fn, self._keyed_parameters, slow=self._launch)
        return self._behind_override.call(grid, *args, **kwargs)

    def _is_overridden(self) -> bool:
        """Whether a subclass or a patch has replaced `run`, and so must see every launch."""
        return "run" in vars(self) or type(self).run is not _RUN

    def _launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_traced(self, grid, args, kwargs):
            return None
        call = TunedCall(self._kernel, self.keys, grid, args, kwargs)
        key, config = self._recall(call) or self._choose_and_reset(call)
        self.best_config = config
        extra = call.extended_by(config)
        if config.pre_hook is not None:
            config.pre_hook(call.arguments | extra)
        compiled = self.fn.run(*args, grid=grid, warmup=False, **extra)
        if config.pre_hook is None and call.keyed_by_plain_values:
            shortcut, watches, cache = self._behind_override, [], self.cache
            if not self._is_overridden():
                shortcut, watches = self._shortcut, [Watch(vars(self), "run"), Watch(type(self), "run", _RUN)]
            if not isinstance(cache, Choices):
                watches.append(Watch(lambda: key in cache and cache[key] is config))
            added = {name: value for name, value in extra.items() if name not in kwargs}
            if shortcut:
                shortcut.remember(args, kwargs, added, {"best_config": config}, watches)
        return compiled

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[Any]:
        """Compiles every config that works for these arguments, and launches nothing."""
        from tegula.tuning.contest import Contest

        call = TunedCall(
            self._kernel, self.keys, grid or (1,), tuple(map(MockTensor.wrap_dtype, args)), kwargs
        )
        return Contest(self, call).compile_all(self._configs_to_try(call))

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        """The configs to try on the arguments `self.nargs` and `kwargs`."""
        named, configs = self.nargs or {}, self._suitable_configs(kwargs)
        if self.early_config_prune and configs:
            configs = list(self.early_config_prune(configs, named, **kwargs))
        if model := self.perf_model:
            top_k = self.configs_top_k
            count = top_k if isinstance(top_k, int) else max(1, int(len(configs) * top_k))
            if len(configs) > count:
                configs = sorted(configs, key=lambda each: model(**named | kwargs | each.all_kwargs()))[
                    :count
                ]
        return configs

    def _suitable_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        target = getattr(self._this_thread, "target", None)
        arguments = self._kernel_defaults() | (self.nargs or {}) | kwargs
        configs = configs_for(target, self.configs) if target else self.configs
        return [config for config in configs if config.suits(arguments)]

    def _kernel_defaults(self) -> dict[str, Any]:
        parameters = self._kernel.signature.parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    def _bench(self, *args: Any, config: Config, **meta: Any) -> list[float]:
        """The median time of one config in ms, and the 20th and 80th percentiles.

        If a subclass overrides it, that times each config in place of the usual race.
        """
        from tegula.tuning.contest import Contest

        grid, _ = meta.pop("grid"), meta.pop("warmup", None)
        return Contest(self, TunedCall(self._kernel, self.keys, grid, args, meta)).quantiles(config)

    def check_disk_cache(
        self, tuning_key: tuple[Any, ...], configs: Sequence[Config], bench_fn: Callable[[], Any]
    ) -> bool:
        """For a subclass with its own search, `bench_fn`, which fills `configs_timings` and `cache`.

        It returns True if it has filled them from the results on disk instead.
        """
        from tegula.tuning.search import recall_or_bench

        call = TunedCall(self._kernel, (), None, (), self.nargs or {})
        return recall_or_bench(self, call, tuning_key, configs, bench_fn)

    def _configs_to_try(self, call: TunedCall, prune: bool = True) -> list[Config]:
        for remark in self._without_effect(call):
            self.warn_once(remark)
        self.nargs, self._this_thread.target = call.positional, call.placement.target
        try:
            given = {"grid": call.grid, "warmup": False} | call.kwargs
            configs = self.prune_configs(given) if prune else self._suitable_configs(given)
        finally:
            self.nargs = self._this_thread.target = None
        if not configs:
            raise TuningError(
                f"none of the {len(self.configs)} configs of {self.__name__} is left for these arguments on "
                f"{call.placement.target}: see their targets, the constraints and prune_configs_by"
            )
        for config in configs:
            if twice := sorted(config.kwargs.keys() & (call.positional.keys() | call.kwargs.keys())):
                raise ArgumentError(
                    f"`{twice[0]}` of {self.__name__} is set by its configs, so do not pass it"
                )
        return configs

    def config_for(self, call: TunedCall) -> Config:
        """The one that such a launch uses. It searches if need be, and writes no argument."""
        return (self._recall(call) or self._choose(call))[1]

    def _recall(self, call: TunedCall) -> tuple[tuple[Any, ...], Config] | None:
        """A key of `cache`, and its config."""
        cache, only = self.cache, self.configs[0] if len(self.configs) == 1 else None
        for key in (call.key,) if only else (call.tritons_key, call.key):
            if key in cache and (only is None or cache[key] == only):
                return key, cache[key]
        return None

    def _choose(self, call: TunedCall) -> tuple[tuple[Any, ...], Config]:
        # Triton never prunes a sole config.
        configs = self._configs_to_try(call, prune=len(self.configs) > 1)
        config = configs[0] if len(configs) == 1 and self.reference is None else self._search(call, configs)
        (self.cache.add if isinstance(self.cache, Choices) else self.cache.__setitem__)(call.key, config)
        return call.key, config

    def _choose_and_reset(self, call: TunedCall) -> tuple[tuple[Any, ...], Config]:
        chosen = self._choose(call)
        # As in Triton, these prepare the launch that follows a search. A failed search changes nothing.
        if arrays := self.arrays_to_zero(call):
            from tegula.tuning import views

            for array in arrays:
                views.zero_original(array)
        return chosen

    def _search(self, call: TunedCall, configs: list[Config]) -> Config:
        from tegula.tuning.search import search

        started = time.perf_counter()
        self.nargs = call.positional
        try:
            table = (searcher.get() or search)(self, call, configs)
        finally:
            self.nargs = None
        self.trials, self.bench_time = table, time.perf_counter() - started
        self.configs_timings = {table.config_of(each): [each.ms] * 3 for each in table if each.ms is not None}
        best = table.best_config
        if hook := self.own_hook("pre_hook"):
            hook(call.arguments | call.extended_by(best), reset_only=True)
        hooks.tuning_listener(
            fn=self._kernel,
            key=call.tritons_key,
            best_config=best,
            configs_timings=self.configs_timings,
            duration=None if table.is_recalled else self.bench_time,
            cache_hit=table.is_recalled,
        )
        if settings.print_tuning:
            print(
                f"{table}\nchosen in {self.bench_time:.2f} s for {call.key_by_name}: {best}", file=sys.stderr
            )
        return best

    def arrays_to_zero(self, call: TunedCall) -> list[Buffer]:
        names = self.reset_to_zero if not self.own_hook("pre_hook") and len(self.configs) > 1 else ()
        arrays = {name: each for name, each in call.buffers.items() if name.partition("[")[0] in names}
        if name := next((name for name, each in arrays.items() if each.readonly), None):
            raise ArgumentError(f"argument `{name}` of {self.__name__} is read-only, but is in reset_to_zero")
        return list(arrays.values())

    @property
    def has_own_bench(self) -> bool:
        return not getattr(self._bench, "__module__", "").startswith("tegula.tuning.")

    def warn_once(self, remark: str) -> None:
        if remark not in self._warned:
            self._warned.add(remark)
            warnings.warn(f"the autotuned kernel {self.__name__} {remark}", stacklevel=1)

    def _without_effect(self, call: TunedCall) -> Iterator[str]:
        """Triton accepts these, and libraries have them, so they are no errors."""
        for option in ("key", "reset_to_zero", "restore_value"):
            for name in self.keys if option == "key" else getattr(self, option):
                if name not in self.arg_names and name not in call.arguments and name not in OPTION_NAMES:
                    yield f"has no parameter `{name}`, so naming it in `{option}` has no effect"
                elif name in self.arg_names and name not in call.arguments | self._kernel_defaults():
                    yield f"gets `{name}` only once a config is chosen, so `{option}` cannot use it"
        idle = {
            "use_cuda_graph": self.use_cuda_graph and "times never include the cost of launching",
            "reset_to_zero": self.reset_to_zero
            and self.user_defined_pre_hook
            and "`pre_hook` takes its place",
            "top_k": self.configs_top_k != 1.0 and not self.perf_model and "there is no `perf_model`",
            "atol": self.atol is not None and not self.reference and "there is no `reference`",
            "rtol": self.rtol is not None and not self.reference and "there is no `reference`",
            "warmup": self.num_warmups is not None and self._do_bench and "`do_bench` times the configs",
            "rep": self.num_reps is not None and self._do_bench and "`do_bench` times the configs",
            "results": self.results is not None and not self.cache_results and "`cache_results` is off",
        }
        yield from (f"has no use for `{option}`: {reason}" for option, reason in idle.items() if reason)
        for name in call.kwargs.keys() & OPTION_NAMES:
            if len({str(config.all_kwargs().get(name)) for config in self.configs}) > 1:
                yield f"is launched with `{name}`, which overrides that of each config"


_RUN = Autotuner.run


def _names(given: Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def autotune(
    configs: Configs,
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = True,
    *,
    budget: float | None = None,
    reference: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    results: str | os.PathLike[str] | None = None,
) -> Callable[[Any], Autotuner]:
    """Makes a kernel use its fastest config. Finding it leaves no trace in the arguments.

    Args:
        configs: a list of `Config`s, a `SearchSpace`, or a dict from targets to either.
        key: the arguments whose values call for a new choice. Array types and the device always do.
        prune_configs_by: `early_config_prune(configs, named_args, **kwargs)` returns those to try, and
            `perf_model(**arguments)` estimates a time, by which only the `top_k` are tried.
        reset_to_zero: arrays to zero before each trial, and before the launch that follows the search.
        restore_value: needed only by a kernel that writes through addresses that it loads or is given as
            numbers. It names the arguments that they lead to, or is empty as a promise that a second launch
            would change nothing but arguments.
        pre_hook: `pre_hook(arguments)` runs before each trial launch, and with `reset_only=True` after all.
        post_hook: `post_hook(arguments, exception=...)` runs after each trial launch.
        warmup, rep: if given, each config is timed in full, for so many ms, as `do_bench` would.
        use_cuda_graph: has no effect, since a GPU's times never include the cost of launching.
        do_bench: `do_bench(launch, quantiles=...)` times each config instead.
        cache_results: whether trials are remembered on disk.
        budget: seconds after which no more configs are started.
        reference: `reference(arguments)` returns the expected arrays by name. A config whose output is
            not within `atol` and `rtol` of them is skipped.
        results: the file that remembers trials, in place of the cache folder.
    """

    def decorate(fn: Any) -> Autotuner:
        return Autotuner(
            fn, innermost_kernel(fn, "@autotune").arg_names, configs, key, reset_to_zero, restore_value,
            pre_hook, post_hook, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results,
            budget=budget, reference=reference, atol=atol, rtol=rtol, results=results,
        )  # fmt: skip

    return decorate
