"""The second step: needs no compiler, no MLIR and none of our native modules."""

import functools
import json
import tempfile

import numpy as np

import tegula
from tegula import cuda, sim

from . import host_api, peers
from .cases import CASES, describe
from .packing import FORMAT_VERSION, MANIFEST
from .timing import Timer

NO_TIMINGS = "This is the simulator, not a GPU. It checks results, and gives no timings."


def architecture():
    return "sm_{}{}".format(*cuda.get_current_device().compute_capability)


def _choose(packed):
    """A cubin also runs on the later GPUs of its own major version."""
    major, minor = cuda.get_current_device().compute_capability
    for arch in (f"sm_{major}{each}" for each in range(minor, -1, -1)):
        if arch in packed:
            return arch
    raise tegula.TegulaError(
        f"the GPU is {architecture()}, and the kernels are for {', '.join(packed)}: "
        f"pack again with --arch {architecture()}"
    )


class Problem:
    """A case at one size, with its inputs on the GPU and its float64 reference."""

    def __init__(self, case, size):
        inputs = case.inputs(size)
        self.case, self.title = case, f"{case.name} {'x'.join(map(str, size))} {np.dtype(case.dtype).name}"
        self._expected = case.reference(*inputs)
        self.arrays = [*map(cuda.to_device, inputs), cuda.device_array(self._expected.shape, case.dtype)]

    def error_of(self, launch):
        """Of a launch that writes the output array, which starts as NaN."""
        out = self.arrays[-1]
        cuda.memset(out.address, 0xFF, out.nbytes)
        launch()
        return self.error_in(out.copy_to_host())

    def error_in(self, result):
        return self.case.error(result, self._expected)


class Run:
    def __init__(self, bundle, too_large):
        self._bundle, self._too_large = bundle, too_large
        self.checked = self.failed = 0

    def _report(self, title, is_right, detail=""):
        self.checked += 1
        self.failed += not is_right
        print(f"{'ok   ' if is_right else 'WRONG'} {title:<72} {detail}".rstrip(), flush=True)

    def check_host_api(self):
        for check in host_api.CHECKS:
            title = f"host API: {check.__name__.replace('_', ' ')}"
            try:
                self._report(title, check())
            except cuda.CudaError as error:
                self._report(title, False, str(error))

    def check(self, problem):
        """Returns the launches that gave the right result, by their config's description."""
        case, right = problem.case, {}
        for config in case.configs:
            title = f"{problem.title} ({describe(config)})"
            launch = functools.partial(case.call, self._bundle[case.kernel_name], problem.arrays, config)
            try:
                error = None if [case.name, describe(config)] in self._too_large else problem.error_of(launch)
            except tegula.OutOfResources:
                error = None
            except tegula.KernelFault:
                self._report(title, False, "faulted, so nothing more can run")
                raise
            if error is None:
                print(f"skip  {title:<72} too large for this GPU")
                continue
            self._report(title, error <= 1, f"error {error:.2f} of the tolerance")
            if error <= 1:
                right[describe(config)] = launch
        return right


def _time_peers(problem, others, timer):
    """Each peer's best time. One that fails, or is wrong, is named and left out."""
    case, times = problem.case, {}

    def attempt(name, measure):
        try:
            error, launch = measure()
            if error > 1:
                raise ValueError(f"its error is {error:.2f} of the tolerance")
            times[name] = min(times.get(name, np.inf), timer.milliseconds(launch))
        except tegula.KernelFault:
            raise
        except Exception as reason:
            print(f"note  {name} is left out of a timing of {problem.title}: {str(reason).strip()[:300]!r}")

    def triton(config):
        launch = functools.partial(others.triton(case, problem.arrays), config)
        return problem.error_of(launch), launch

    def library():
        launch = others.library(case, problem.arrays)
        return problem.error_in(launch().float().cpu().numpy()), launch

    for config in case.configs:
        attempt("Triton", functools.partial(triton, config))
    attempt(case.library[0], library)
    return times


def time_cases(run, cases, others, timer):
    """Prints a line for each case: our best config, and each peer's time over ours."""
    lines = []
    for case in cases:
        problem = Problem(case, case.timed)
        timed = [(timer.milliseconds(launch), config) for config, launch in run.check(problem).items()]
        if not timed:
            lines.append(f"{problem.title:<44} no config gave the right result")
            continue
        ours, config = min(timed)
        theirs = _time_peers(problem, others, timer) if others else {}
        columns = "".join(f"  {name:>7} {time:8.3f} ms {time / ours:5.2f}x" for name, time in theirs.items())
        lines.append(f"{problem.title:<44} Tegula {ours:8.3f} ms{columns}  [{config}]")
    print(
        "\nMedian GPU time with a cold L2, best config of each. Above 1x, Tegula is faster.", *lines, sep="\n"
    )


def run_checks(folder, names=None):
    """Returns the exit status."""
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["version"] != FORMAT_VERSION:
        raise tegula.TegulaError(
            f"{folder} has format {manifest['version']}, and this reads {FORMAT_VERSION}"
        )
    if absent := set(names or ()) - set(manifest["cases"]):
        raise tegula.TegulaError(f"{min(absent)} was not packed, only {', '.join(manifest['cases'])}")
    cases, arch = [CASES[name] for name in names or manifest["cases"]], _choose(manifest["too_large"])
    version = "{}.{}".format(*cuda.driver_version())
    print(
        f"{cuda.get_current_device().name} ({architecture()}), driver for CUDA {version}, kernels for {arch}"
    )
    if sim.is_active():
        print(NO_TIMINGS)

    run = Run(tegula.load(folder / f"{arch}.tegula"), manifest["too_large"][arch])
    run.check_host_api()
    for case in cases:
        for size in (case.ragged, case.small):
            run.check(Problem(case, size))
    if not sim.is_active():
        with tempfile.TemporaryDirectory() as scratch:
            reason = peers.why_missing()
            others = None if reason else peers.Peers(scratch)
            print(f"Peers: {others.versions}" if others else f"No peers, so only Tegula is timed: {reason}")
            time_cases(run, cases, others, Timer())
    print(f"\n{run.checked - run.failed} of {run.checked} checks passed.", *[NO_TIMINGS] * sim.is_active())
    return int(run.failed > 0)
