"""Runs a program on each target, and compares it with a plain launch on the interpreter."""

import contextlib
import functools
import itertools
import tempfile
from unittest import mock

import tegula
import tegula.language as tl
from kernel_tools import define
from kernel_tools.fuzz.memory import allocate, difference
from tegula import hooks, ir, sim
from tegula.backends.cpu.machine import find_machine
from tegula.compiler import pipeline
from tegula.targets import SIMULATED

X86_WIDTHS = ["sse4", "avx2", "avx512"]
TARGETS = ["cpu", *(str(each) for each in SIMULATED if each.capability != 103)]
THOROUGH_EVERY = 16
"""One seed in so many has ptxas, listings, the disk cache and a front end for each target."""


@tegula.jit
def last_flagged(a, a_flag, b, b_flag):
    return tl.where(b_flag, b, a), a_flag | b_flag


def rigged_timer(*times):
    """A `do_bench` that launches twice, and then reports the next of these times."""
    upcoming = itertools.cycle(times)

    def do_bench(launch, quantiles):
        launch(), launch()
        return [next(upcoming)] * len(quantiles)

    return do_bench


def clear(array):
    array[...] = 0


def load(program, given="storages"):
    """The program's `kernel` and `launch`."""
    source = f"{program.kernel_source()}\n{program.launch_source(given)}"
    return define(source, last_flagged=last_flagged, rigged_timer=rigged_timer, clear=clear)


@functools.cache
def _widths_here():
    return [width for width in X86_WIDTHS if find_machine(width).runs_here()] or ["cpu"]


def with_width(targets, seed):
    """The CPU's vector width rotates."""
    return [_widths_here()[seed % len(_widths_here())] if each == "cpu" else each for each in targets]


@contextlib.contextmanager
def running_on(target):
    settings = tegula.settings
    saved = settings.target, settings.cpu_features
    settings.target, settings.cpu_features = ("cpu", target) if target in X86_WIDTHS else (target, None)
    try:
        with sim.checking_global_races():
            yield
    finally:
        settings.target, settings.cpu_features = saved


def _fuse_stages(stages, target, options):
    """One stage has no listings between its parts. The simulator runs PTX, so it needs no cubin."""
    stages.pop("cubin", None)
    if not stages:
        return
    steps, last = list(stages.values()), list(stages)[-1]
    stages.clear()
    stages[last] = lambda tile, metadata: functools.reduce(
        lambda made, step: step(made, metadata), steps, tile
    )


@contextlib.contextmanager
def short_cuts(program):
    """Leaves out the work that cannot change a result. A stage hook also turns the disk cache off."""
    tiles, first_stage = {}, pipeline._first_stage
    has_descriptors = any("make_tensor_descriptor" in line for line in program.lines)

    def shared_first_stage(request):
        # The interpreter alone asserts what a descriptor promises.
        asserts = has_descriptors and request.target == "interpret"
        key = repr(request.source.arguments), request.options, asserts
        if key in tiles:
            return ir.parse_module(tiles[key])
        module = first_stage(request)
        tiles[key] = ir.print_module(module)
        return module

    hooks.edit_stages.add(_fuse_stages)
    try:
        with mock.patch.object(pipeline, "_first_stage", shared_first_stage):
            yield
    finally:
        hooks.edit_stages.remove(_fuse_stages)


@contextlib.contextmanager
def private_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tegula.settings, "cache_dir", folder):
        yield


def run(launch, program, target):
    storages = allocate(program)
    with running_on(target):
        launch(**storages, **program.scalars)
    return storages


def problem_of(attempt, expected):
    """How the storages that `attempt` returns depart from those expected, or None."""
    try:
        return difference(attempt(), expected)
    except Exception as error:
        return f"{type(error).__name__}: {str(error.__cause__ or error)[:600]}"


def trial(program, targets, is_thorough=False):
    """What goes wrong on each target, if anything."""
    with contextlib.nullcontext() if is_thorough else short_cuts(program):
        launch = load(program.untuned())["launch"]
        try:
            expected = run(launch, program, "interpret")
        except tegula.TegulaError as error:
            return {"interpret": f"invalid: {error}"}
        if program.tuning:
            targets = dict.fromkeys(["interpret", *targets])
        problems = {}
        for target in targets:
            launch = load(program)["launch"] if program.tuning else launch  # One that has yet to be tuned.
            problems[target] = problem_of(functools.partial(run, launch, program, target), expected)
    return problems
