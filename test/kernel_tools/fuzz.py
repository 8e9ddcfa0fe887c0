"""Compares random kernels with the interpreter, and shrinks those that differ.

PYTHONPATH=test python -m kernel_tools.fuzz FIRST COUNT [--targets avx2,sim:sm_90] [--rotate] [--shrink]
"""

import argparse
import functools
import multiprocessing
import re
import signal
import tempfile
import textwrap

import numpy as np

import tegula
import tegula.language as tl
from kernel_tools import NUMPY_TYPES, cells, comparable, kernel_of, sample
from kernel_tools.random_kernels import REACH, generate

X86_WIDTHS = ["sse4", "avx2", "avx512"]
SLAB = 4 * REACH
SECONDS_PER_KERNEL = 120
BATCH = 200


@tegula.jit
def last_flagged(a, a_flag, b, b_flag):
    return tl.where(b_flag, b, a), a_flag | b_flag


@functools.cache
def contents(kind, dtype, length):
    rng = np.random.default_rng(length)
    if kind == "w":
        return rng.integers(-4, 5, length).astype(NUMPY_TYPES[dtype])
    values = sample(rng, dtype, length)
    if "float" in dtype:
        values[::97], values[5::211] = np.nan, np.inf
    return values


def arguments(program):
    """The kernel's arrays by name, and the allocations that it may change."""
    text, arrays, changed = "\n".join(program.lines), {}, {}
    for kind, dtype in sorted(set(re.findall(r"\b([rwo])_(\w+)", text))):
        if kind == "o":
            arrays[f"o_{dtype}"] = changed[f"o_{dtype}"] = np.zeros(
                program.programs * SLAB, NUMPY_TYPES[dtype]
            )
        else:
            arrays[f"{kind}_{dtype}"] = contents(kind, dtype, 2 * REACH + 1)[program.misalignment :]
    if re.search(r"\bm[01]\b", text):
        first = changed["m0"] = contents("r", program.scratch_dtype, (program.programs + 1) * SLAB).copy()
        second = changed["m1"] = first.copy() if program.scratch_shift is None else first
        arrays |= {"m0": first[16:], "m1": second[16 + (program.scratch_shift or 0) :]}
    if "totals" in text:
        arrays["totals"] = changed["totals"] = np.zeros(2 * REACH, np.int32)
    return arrays, changed


def source(program):
    """The parameters and the body."""
    names = list(arguments(program)[0])
    starts = {"o": f"pid * {SLAB}", "m": f"pid * {SLAB} + {REACH}"}
    lines = [
        "pid = tl.program_id(0)",
        *(f"{name} += {starts.get(name[0], REACH)}" for name in names),
        *program.lines,
    ]
    return ", ".join([*names, *program.scalars]), "\n".join(lines)


def run(program, target):
    settings = tegula.settings
    saved = settings.target, settings.cpu_features
    settings.target, settings.cpu_features = ("cpu", target) if target in X86_WIDTHS else (target, None)
    try:
        arrays, changed = arguments(program)
        kernel = kernel_of(*source(program), cells=cells, last_flagged=last_flagged)
        kernel[(program.programs,)](**arrays, **program.scalars, **program.options)
    finally:
        settings.target, settings.cpu_features = saved
    return changed


def difference(program, target, expected):
    """How `target` departs from the interpreter's results, or None."""
    try:
        found = run(program, target)
    except tegula.TegulaError as error:
        return f"{type(error).__name__}: {str(error.__cause__ or error)[:300]}"
    for name in expected:
        with np.errstate(invalid="ignore"):
            a, b = comparable(found[name]), comparable(expected[name])
        if (wrong := np.flatnonzero((a != b) & ((a == a) | (b == b)))).size:
            at = wrong[0]
            return f"wrong values: {wrong.size} in {name}; element {at} is {a[at]}, not {b[at]}"
    return None


def describe(program):
    parameters, body = source(program)
    return f"def kernel({parameters}):  # {program._replace(lines=None)}\n    " + body.replace("\n", "\n    ")


def in_child(function):
    """What `function` returns, or how its process died."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        signal.alarm(SECONDS_PER_KERNEL)
        sender.send(function())

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        return f"died: with status {child.exitcode}"
    finally:
        child.join()


def trial(program, targets):
    """What goes wrong on each target, if anything."""
    try:
        expected = run(program, "interpret")
    except tegula.TegulaError as error:
        return dict.fromkeys(targets, f"invalid: {error}")
    return {target: difference(program, target, expected) for target in targets}


def isolated_trial(program, target):
    return in_child(lambda: trial(program, [target])[target])


def shrink(program, target, problem):
    """Drops statements, last first, for as long as the same kind of problem stays."""
    for at in reversed(range(len(program.lines))):
        lines, end = program.lines, at + 1
        indent = len(lines[at]) - len(lines[at].lstrip())
        while end < len(lines) and (
            lines[end].startswith(" " * (indent + 1)) or lines[end] == " " * indent + "else:"
        ):
            end += 1
        if re.fullmatch(r"\s*i\d+ \+= 1", lines[at]):
            continue  # The loop would never end.
        smaller = program._replace(lines=lines[:at] + lines[end:])
        try:
            compile(f"def kernel():\n{textwrap.indent(source(smaller)[1], '    ')}", "", "exec")
        except SyntaxError:
            continue
        found = isolated_trial(smaller, target)
        if found and found.partition(":")[0] == problem.partition(":")[0]:
            program, problem = smaller, found
    return program, problem


def survey(seeds, targets_of):
    """Prints a line for each kernel and target. A crash costs one kernel: a new process takes the rest."""
    position, failures = multiprocessing.Value("i", 0), multiprocessing.Value("i", 0)

    def report(problems):
        for target, problem in problems.items():
            print(seeds[position.value], target, repr(problem) if problem else "ok", flush=True)
            failures.value += problem is not None
        position.value += 1

    def work():
        for seed in seeds[position.value :][:BATCH]:
            signal.alarm(SECONDS_PER_KERNEL)
            report(trial(generate(seed), targets_of(seed)))

    while position.value < len(seeds):
        if death := in_child(work):
            report({",".join(targets_of(seeds[position.value])): death})
    return failures.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--targets", default=",".join([*X86_WIDTHS, "sim:sm_80", "sim:sm_90"]))
    parser.add_argument("--rotate", action="store_true", help="give each kernel to one target, in turn")
    parser.add_argument("--shrink", action="store_true", help="print a smaller kernel for each problem")
    options = parser.parse_args()
    targets, seeds = options.targets.split(","), range(options.first, options.first + options.count)

    def targets_of(seed):
        return [targets[seed % len(targets)]] if options.rotate else targets

    with tempfile.TemporaryDirectory() as tegula.settings.cache_dir:
        for target in (
            "interpret",
            *set(targets) & set(X86_WIDTHS),
        ):  # Loads the compiler once, before any fork.
            run(generate(0)._replace(lines=["tl.store(o_int32, tl.sum(tl.arange(0, 4)))"]), target)
        if not options.shrink:
            return int(survey(seeds, targets_of) > 0)
        for seed, target in [(each, target) for each in seeds for target in targets_of(each)]:
            if problem := isolated_trial(generate(seed), target):
                program, problem = shrink(generate(seed), target, problem)
                print(f"# seed {seed} on {target}: {problem}\n{describe(program)}", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
