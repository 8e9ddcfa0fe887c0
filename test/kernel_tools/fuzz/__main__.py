"""Compares random kernels with the interpreter, and shrinks those that differ.

PYTHONPATH=test python -m kernel_tools.fuzz FIRST COUNT [--targets avx2,sim:sm_90] [--frameworks] [--shrink]
"""

import argparse
import collections
import gc
import multiprocessing
import statistics

import tegula.compat
from forced_options import parse_options
from kernel_tools.fuzz import frameworks, targets
from kernel_tools.fuzz.generator import FEATURES, generate
from kernel_tools.fuzz.isolation import cpu_seconds, in_child, restart_clocks
from kernel_tools.fuzz.shrinking import shrink

BATCH = 250


class Campaign:
    def __init__(self, options):
        self.seeds = range(options.first, options.first + options.count)
        self._options = options

    def program(self, seed):
        tuned = {"tuned_share": frameworks.TUNED_SHARE} if self._options.frameworks else {}
        program = generate(seed, only=self._options.only, **tuned)
        return program._replace(options=program.options | self._options.options)

    def targets_of(self, seed):
        if self._options.frameworks:
            return self._options.targets or frameworks.ways_for(seed)
        return targets.with_width(self._options.targets or targets.TARGETS, seed)

    def trial(self, seed, program, chosen):
        if self._options.frameworks:
            return frameworks.trial(program, chosen)
        return targets.trial(program, chosen, is_thorough=seed % targets.THOROUGH_EVERY == 0)

    def survey(self):
        """Prints each problem, and counts the seeds that have one. After a crash, a new process goes on."""
        position, failures = multiprocessing.Value("i", 0), multiprocessing.Value("i", 0)

        def report(problems):
            for target, problem in problems.items():
                if problem:
                    print(self.seeds[position.value], target, repr(problem), flush=True)
            failures.value += any(problems.values())
            position.value += 1

        def work():
            for seed in self.seeds[position.value :][:BATCH]:
                restart_clocks()
                report(self.trial(seed, self.program(seed), self.targets_of(seed)))

        while position.value < len(self.seeds):
            if death := in_child(work):
                report({"process": death})
        return failures.value

    def print_shrunken(self, seed, target):
        def problem_of(program):
            return in_child(lambda: self.trial(seed, program, [target]).get(target))

        if problem := problem_of(self.program(seed)):
            program, problem = shrink(self.program(seed), problem, problem_of)
            print(f"# seed {seed} on {target}: {problem!r}\n{program}", flush=True)
        return problem is not None

    def print_mix(self):
        programs = [self.program(seed) for seed in self.seeds]
        counts = collections.Counter(feature for program in programs for feature in program.features)
        lines = [len(program.lines) for program in programs]
        print("features:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
        print(f"lines: median {statistics.median(lines):g}, most {max(lines)}")


def _load_once(options):
    """Before any fork, so that no child pays for it again."""
    if options.as_triton:
        tegula.compat.install()
    targets.trial(generate(0), targets.with_width(["cpu"], 0))
    if options.frameworks:  # After the launch, which would start PyTorch's threads: they hang after a fork.
        import jax  # noqa: F401
        import torch._dynamo  # noqa: F401
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--targets", type=lambda text: text.split(","), help="in place of all, with commas")
    parser.add_argument("--only", choices=FEATURES, help="programs of this one feature")
    parser.add_argument("--options", type=parse_options, default={}, help="for each launch, as in num_ctas=2")
    parser.add_argument("--frameworks", action="store_true", help="launch eagerly, compiled and in jax.jit")
    parser.add_argument("--as-triton", action="store_true", help="install the alias before PyTorch loads")
    parser.add_argument("--shrink", action="store_true", help="print a smaller kernel for each problem")
    options = parser.parse_args()
    campaign = Campaign(options)
    with targets.private_cache():
        _load_once(options)
        if options.shrink:
            pairs = [(seed, target) for seed in campaign.seeds for target in campaign.targets_of(seed)]
            return int(sum(campaign.print_shrunken(*pair) for pair in pairs) > 0)
        failures = campaign.survey()
    campaign.print_mix()
    each = cpu_seconds() / options.count
    print(f"{options.count - failures} of {options.count} agree, at {each:.2f} s of CPU each")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
