"""Which tests each shard holds, and what the first one must touch."""

from __future__ import annotations

from collections.abc import Sequence

from .processes import Test

FIRST, TIMINGS = 1, 4
SHARDS = range(FIRST, TIMINGS + 1)
FOLDERS = (
    *("language", "backends/nvidia", "cuda", "ops", "frameworks"),
    *("arguments", "compiler", "frontend", "runtime", "tuning"),
)
LAUNCHERS = ("Python", "native", "XLA handler", "C header", "bundle")

FAMILIES = (
    *("integer", "float", "special", "convert", "move", "control", "shuffle", "barrier", "fence"),
    *("global_load", "global_store", "shared_load", "shared_store", "local", "parameter", "generic"),
    *("atomic", "ldmatrix", "stmatrix", "mma", "wgmma", "cp_async", "tma", "mbarrier", "wait"),
    *("tcgen05", "tensor_memory"),
)
"""The classes of instruction that the simulator counts."""
_ONLY_ON = {
    **dict.fromkeys(("stmatrix", "tma", "mbarrier"), ("sm_90", "sm_100", "sm_103", "sm_120")),
    **dict.fromkeys(("tcgen05", "tensor_memory"), ("sm_100", "sm_103")),
    "wgmma": ("sm_90",),
}
_SMALLEST_BATCH, _LARGEST_BATCH = 10, 60


def families_of(architecture: str) -> list[str]:
    return [name for name in FAMILIES if name not in _ONLY_ON or architecture in _ONLY_ON[name]]


def tests_of(shard: int, tests: Sequence[Test]) -> list[Test]:
    """The first shard has the marked tests, then one of each other file. The others halve the rest."""
    marked = [test for test in tests if test.is_smoke or test.launchers]
    last_of_file = {test.path: test for test in (*tests, *marked)}
    first = marked + [test for test in last_of_file.values() if test not in marked]
    if shard == FIRST:
        return first
    # Neighbours share their kernels, so they stay together.
    taken, others = {test.name for test in first}, TIMINGS - FIRST - 1
    rest = [test for test in tests if test.name not in taken]
    return [test for at, test in enumerate(rest) if at // _LARGEST_BATCH % others == shard - FIRST - 1]


def batches_of(tests: Sequence[Test], jobs: int) -> list[Sequence[Test]]:
    """A few for each job, since they differ in length; and no more, since each starts a process."""
    size = min(max(-(-len(tests) // (3 * jobs)), _SMALLEST_BATCH), _LARGEST_BATCH)
    return [tests[start : start + size] for start in range(0, len(tests), size)]
