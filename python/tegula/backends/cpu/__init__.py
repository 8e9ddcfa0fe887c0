"""Native code for the host CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tegula import settings
from tegula.backends import llvm
from tegula.backends.cpu.machine import Machine, find_machine, host_caches
from tegula.backends.interface import Artifact, Backend, Launcher, Metadata, Options, Stage
from tegula.errors import LaunchError

# The lowering has already vectorised and blocked the loops, so LLVM only tidies up.
_PIPELINE = (
    "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,loop(loop-rotate),"
    "loop-mssa(licm<allowspeculation>),early-cse<memssa>,simplifycfg,adce)"
)
# With hundreds of loops inside the one over programs, LLVM's loop passes take quadratic time.
_MOST_BRANCHES = 800
_WITHOUT_LOOP_PASSES = (
    "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,early-cse,simplifycfg,adce)"
)


class CpuBackend(Backend):
    idle_options = frozenset(
        {"num_warps", "num_stages", "num_ctas", "maxnreg", "specialize_warps", "launch_pdl"}
    )

    def __init__(self, machine: Machine, target: str) -> None:
        self.machine = machine
        self.target = target

    def fingerprint(self, options: Options) -> str:
        machine, version = self.machine, llvm.load().version()
        return f"{version} {machine.triple} {machine.cpu} {machine.feature_string} {machine.caches}"

    def stages(self) -> dict[str, Stage]:
        from tegula.backends.cpu import lowering

        native, machine = llvm.load(), self.machine.for_llvm()

        def optimise(module: Artifact, metadata: Metadata) -> Artifact:
            text = lowering.lower_to_llvm(module)
            pipeline = _PIPELINE if text.count("  br i1 ") <= _MOST_BRANCHES else _WITHOUT_LOOP_PASSES
            return native.optimize(text, machine, pipeline, [])

        return {
            "vector": lambda module, metadata: lowering.lower_to_vectors(module, metadata, self.machine),
            "llvm": optimise,
            "object": lambda text, metadata: native.emit(text, machine, False, 2),
        }

    def derived(self) -> dict[str, Callable[[Mapping[str, str | bytes]], str]]:
        return {"asm": lambda made: llvm.load().emit(made["llvm"], self.machine.for_llvm(), True, 2).decode()}

    def load(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> Launcher:
        from tegula.backends.cpu.launcher import CpuLauncher

        if missing := find_machine("").lacks(metadata.cpu.triple, metadata.cpu.features):
            raise LaunchError(f"{metadata.name} was compiled for a CPU with {missing}, which this one lacks")
        code = artifacts["object"]
        assert isinstance(code, bytes)
        return CpuLauncher(metadata, code)


def create_backend(architecture: str) -> Backend:
    """For this CPU as `settings.cpu_features` narrows it, or for "cpu:avx2" and the like."""
    if architecture:
        return CpuBackend(find_machine(architecture), f"cpu:{architecture}")
    return CpuBackend(replace(find_machine(settings.cpu_features or ""), caches=host_caches()), "cpu")
