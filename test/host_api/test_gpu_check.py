import dataclasses
import importlib.util
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

import tegula
from bench.gpu_check import running
from bench.gpu_check.__main__ import main
from bench.gpu_check.cases import CASES
from bench.gpu_check.packing import compile_kernels
from bench.gpu_check.timing import Timer
from tegula import cuda, sim

ROOT = Path(__file__).parents[2]


def only_these_packages(folder, names):
    """A folder to use in place of site-packages. It has no MLIR, no ptxas and no Tegula."""
    for name in names:
        package = Path(importlib.util.find_spec(name).origin).parent
        link = folder.joinpath(*name.split("."))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(package)
        if (libraries := package.with_name(f"{name}.libs")).exists():
            link.with_name(libraries.name).symlink_to(libraries)
    return folder


@pytest.mark.slow
def test_a_pack_runs_without_the_compiler_or_native_modules(tmp_path):
    archive = tmp_path / "pack.tar.gz"
    assert main(["pack", str(archive), "--arch", "sm_90"]) == 0
    with tarfile.open(archive) as tar:
        assert {Path(each.name).suffix for each in tar if each.isfile()} == {".py", ".json", ".tegula"}
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)
    site = only_these_packages(tmp_path / "site", ["numpy", "ml_dtypes", "cuda.bindings", "cuda.pathfinder"])

    def run(target):
        paths = {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(sim.library_dir())}
        environment = os.environ | paths | {"TEGULA_TARGET": target}
        command = [sys.executable, "-S", "tegula-gpu-check"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    done = run("sim:sm_90")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = 4 + 2 * sum(len(case.configs) for case in CASES.values())
    assert f"{checks} of {checks} checks passed" in done.stdout
    assert "gives no timings" in done.stdout and " ms" not in done.stdout
    assert "pack again with --arch sm_80" in run("sim:sm_80").stderr


def test_one_step_fails_on_a_wrong_result(monkeypatch, capsys):
    sim.activate("sm_80")
    assert main(["--only", "add"]) == 0
    monkeypatch.setitem(
        CASES, "add", dataclasses.replace(CASES["add"], reference=lambda x, y: 1.001 * (x + y))
    )
    assert main(["--only", "add"]) == 1
    assert capsys.readouterr().out.count("WRONG add") == 4


def test_the_timed_size_uses_the_kernel_that_the_small_one_checks():
    class Planner:
        def __getitem__(self, grid):
            return kernel.plan

    for case in CASES.values():
        kernel = getattr(case.module, case.kernel_name)
        arrays = (
            [np.empty(shape, case.dtype) for shape in case.shapes(*size)] for size in (case.small, case.timed)
        )
        small, timed = (case.call(Planner(), each, case.configs[0]).source.hash() for each in arrays)
        assert small == timed, case.name


def test_the_table_of_timings_names_a_wrong_peer(tmp_path, capsys):
    """Only the plumbing: on the simulator, the numbers mean nothing."""

    class WrongPeers:
        def triton(self, case, arrays):
            return lambda config: config["block"] == 1024 and case.call(bundle["add_kernel"], arrays, config)

        def library(self, case, arrays):
            raise RuntimeError("no cuBLAS here")

    case = dataclasses.replace(CASES["add"], timed=CASES["add"].small)
    compile_kernels(tmp_path, ["sm_90"], ["add"])
    bundle, peers = tegula.load(tmp_path / "sm_90.tegula"), WrongPeers()
    running.time_cases(running.Run(bundle, []), [case], peers, Timer(samples=1, flush_bytes=64))
    *_, wrong, failed, _, _, line = capsys.readouterr().out.splitlines()
    assert "Triton is left out" in wrong and "error is inf" in wrong and "no cuBLAS here" in failed
    assert "Tegula" in line and "Triton" in line and "PyTorch" not in line


def test_the_timer_leaves_out_the_host_s_time():
    timer = Timer(samples=3, flush_bytes=64)
    assert timer.milliseconds(lambda: time.sleep(0.1)) < 100
    with pytest.raises(tegula.TegulaError, match="waits for the GPU"):
        timer.milliseconds(cuda.synchronize)


@pytest.mark.slow
def test_the_peers_compute_the_same_things(run_python, tmp_path):
    """On the CPU, with Triton's interpreter, which has no bfloat16."""
    script = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import numpy as np
        from bench.gpu_check.cases import CASES
        from bench.gpu_check.peers import Peers

        peers = Peers({str(tmp_path)!r}, device="cpu")
        for case in CASES.values():
            if case.name != "matmul-bf16":
                inputs = case.inputs(case.ragged)
                expected = case.reference(*inputs)
                arrays = [*inputs, np.full(expected.shape, np.nan, case.dtype)]
                peers.triton(case, arrays)(case.configs[0])
                for result in (arrays[-1], peers.library(case, arrays)().numpy()):
                    print(case.error(result, expected))
    """
    errors = list(map(float, run_python(script, TRITON_INTERPRET="1").split()))
    assert len(errors) == 2 * (len(CASES) - 1) and max(errors) <= 1, errors
