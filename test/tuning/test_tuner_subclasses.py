"""What libraries do to `Autotuner` and `Heuristics`: subclass them, patch them and fill their caches."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from kernel_tools.launching import hooked
from tegula import Autotuner, Config, Heuristics, hooks

SMALL, LARGE = CONFIGS = [Config({"BLOCK": size}) for size in (4, 8)]


@tegula.jit
def count(out, n, BLOCK: tl.constexpr):
    """Adds 1 to the first element, and tells its config in the second."""
    tl.store(out, tl.load(out) + 1)
    tl.store(out + 1, BLOCK)


def tuner(kind=Autotuner, configs=CONFIGS, **options):
    return kind(
        count, count.arg_names, configs, ["n"], **{"cache_results": False, "rep": 1, "warmup": 1} | options
    )


def launch(kernel, times=3):
    """Often enough to be warm."""
    out = np.zeros(2, np.int32)
    for _ in range(times):
        kernel[(1,)](out, 5)
    assert out[0] == times
    return out[1]


class OwnSearch(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))

        def search():
            self.configs_timings = {each: self._bench(*args, config=each, **kwargs) for each in self.configs}
            self.cache["key"] = min(self.configs_timings, key=self.configs_timings.get)
            self.pre_hook(self.nargs, reset_only=True)

        self.was_on_disk = self.check_disk_cache(("key",), self.configs, search)
        return self.fn.run(*args, **kwargs, **self.cache.get("key", self.cache.get(("key",))).all_kwargs())


def test_a_subclass_searches_by_itself(empty_cache):
    for was_on_disk in (False, True):
        kernel = tuner(OwnSearch, reset_to_zero=["out"], cache_results=True)
        kernel[(1,)](out := np.full(2, 7, np.int32), 5)
        assert kernel.was_on_disk == was_on_disk and out[0] == (8 if was_on_disk else 1)
        assert {type(time) for times in kernel.configs_timings.values() for time in times} == {float}


def test_the_default_hooks_save_and_restore():
    kernel, arguments = tuner(restore_value=["out"]), {"out": np.arange(2)}
    kernel.pre_hook(arguments)
    arguments["out"][:] = 9
    kernel.post_hook(arguments, exception=None)
    assert arguments["out"].tolist() == [0, 1] and not kernel.user_defined_pre_hook
    assert kernel.do_bench(lambda: None, warmup=0.1, rep=0.1, flush=False) >= 0


def test_an_assigned_cache_is_kept_and_heeded():
    kernel, cache = tuner(), {}
    kernel.cache = cache
    launch(kernel)
    assert kernel.cache is cache and len(cache) == 1
    for config in CONFIGS:
        cache.update(dict.fromkeys(cache, config))
        assert launch(kernel) == config.kwargs["BLOCK"]


def test_configs_may_be_given_under_tritons_key_or_assigned():
    kernel = tuner()
    for config in (SMALL, LARGE):
        kernel.cache[5, "int32"] = config
        assert launch(kernel) == config.kwargs["BLOCK"] and kernel.trials is None
    kernel.configs = [Config({"BLOCK": 2})]
    assert launch(kernel) == 2


def test_a_sole_config_is_not_pruned():
    assert launch(tuner(configs=[SMALL], prune_configs_by={"early_config_prune": lambda *_, **__: []})) == 4


@pytest.mark.parametrize("base", [Autotuner, Heuristics])
def test_an_overridden_run_sees_every_launch_under_a_heuristic(base):
    seen = []

    class Counting(base):
        def run(self, *args, **kwargs):
            seen.append(args[1])
            return super().run(*args, **kwargs)

    inner = tuner(Counting) if base is Autotuner else Counting(count, count.arg_names, {"BLOCK": lambda _: 4})
    launch(inner)
    launch(tegula.heuristics({"num_stages" if base is Heuristics else "debug": lambda _: False})(inner))
    assert seen == [5] * 6


def test_a_patched_run_sees_warm_launches(monkeypatch):
    kernel, seen, usual = tuner(), [], Autotuner.run
    launch(kernel)
    monkeypatch.setattr(
        kernel, "run", lambda *args, **kwargs: seen.append(usual(kernel, *args, **kwargs)), False
    )
    launch(kernel)
    assert len(seen) == 3


def test_the_listener_hears_of_each_search(empty_cache):
    heard = []
    with hooked(hooks.tuning_listener, lambda **facts: heard.append(facts)):
        chosen = [launch(tuner(cache_results=True)) for _ in range(2)]
    assert [(each["cache_hit"], each["duration"] is None) for each in heard] == [(False, False), (True, True)]
    assert [each["best_config"].kwargs["BLOCK"] for each in heard] == chosen
    assert heard[0]["fn"] is count and heard[0]["key"] == (5, "int32")
    assert set(heard[0]["configs_timings"]) == set(CONFIGS)
