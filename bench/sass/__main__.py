"""Tegula's NVIDIA code beside Triton's, from the same source, arguments and options. No GPU is needed.

The sets are `tuned` (the basic examples), `serving` (examples/serving), `wide` (what liger-kernel, fla-core
and Inductor launch) and `peak` (persistent matmuls and attention, with specialised warps and clusters).
Each cell is ours/Triton's, and is counted in each compiler's own SASS. The examples also run on the
simulator, where their results must agree. Nothing is a timing, except the compile time.
The worst rows come first. It exits with 1 if a set misses a target.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tegula
from tegula import compat
from tegula.backends.nvidia import toolchain

from . import ours, report
from .absent_gpu import GPUS
from .builds import Build
from .cache import PACKAGES, Cache
from .cases import Case, cases
from .comparison import compare
from .launches import Launch
from .peak import peak_cases, plainer

_SETS = dict.fromkeys(["tuned", "serving", "wide"], ("sm_80", "sm_90")) | {
    "peak": ("sm_90", "sm_100", "sm_120")
}
"""With the chips that each is compared on, unless others are asked for."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--set", nargs="+", choices=list(_SETS), default=list(_SETS))
    add("--arch", nargs="+", choices=list(GPUS))
    add("--only", nargs="+", metavar="WORD", default=[""], help="the launches whose name has one of these")
    add("--sample", type=int, metavar="N", help="only so many of each set, drawn at random")
    add("--seed", type=int, default=0, help="of that draw")
    add("--cache", type=Path, metavar="FOLDER", help="keeps the collected launches and Triton's side")
    add("--cached-only", action="store_true", help="only the launches that Triton has compiled before")
    add("--dump", type=Path, metavar="FOLDER", help="gets each launch's source, and each side's PTX and SASS")
    add("--remarks", action="store_true", help="prints what `tegula explain` says under each row")
    return parser.parse_args()


def chosen(
    name: str, arch: str, examples: dict[str, Case], cache: Cache, given: argparse.Namespace
) -> list[Launch]:
    if name == "wide":
        launches = []
        # A word that starts with a package's name spares collecting the others.
        named = {word.partition(".")[0] if "." in word else "" for word in given.only}
        for package in (each for each in PACKAGES if each in named or not named <= PACKAGES.keys()):
            found, problems = cache.launches_of(package, arch)
            launches += found
            print(*problems, sep="\n", end="\n" * bool(problems))
    elif name == "peak":
        launches = [case.launch() for case in peak_cases(arch).values()]
    else:
        is_serving = name == "serving"
        launches = [
            case.launch() for each, case in examples.items() if each.startswith("serving.") == is_serving
        ]
    launches = [each for each in launches if any(word in each.name for word in given.only)]
    launches = [each for each in launches if not given.cached_only or cache.has(each, arch)]
    # A larger sample then holds a smaller one.
    random.Random(given.seed).shuffle(launches)
    return launches[: given.sample]


def dump(folder: Path, launch: Launch, arch: str, sides: dict[str, Build]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = launch.name.replace(" ", "_")
    call = f"\n# {launch.kernel}: {launch.arguments}\n# {launch.options} {launch.signature or ''}\n"
    (folder / f"{stem}.py").write_text(launch.source + call)
    for side, build in sides.items():
        (folder / f"{stem}.{arch}.{side}.sass").write_text(build.sass)
        (folder / f"{stem}.{arch}.{side}.ptx").write_text(build.ptx)


def nearest_build(
    launch: Launch, known: dict[str, Case], arch: str, cache: Cache
) -> tuple[Build, str] | None:
    for name in plainer(launch.name):
        if not (build := next(cache.builds_of([known[name].launch()], arch))).error:
            # Its results are those of another launch.
            return replace(
                build, simulated=build.simulated | {"results": []}
            ), f"; beside {name}, since Triton's fails"
    return None


def run(given: argparse.Namespace, scratch: Path) -> int:
    cache, examples = Cache(given.cache or scratch), cases()
    print(f"ours/Triton {cache.triton_version}; our ptxas is {toolchain.version('ptxas')}", flush=True)
    sets = {
        (name, arch): chosen(name, arch, examples, cache, given)
        for name in given.set
        for arch in given.arch or _SETS[name]
        if name != "peak" or arch in _SETS[name]
    }
    compat.install()
    described, summaries, status = [], [], 0
    for (name, arch), launches in ((key, each) for key, each in sets.items() if each):
        tegula.settings.cache_dir = tempfile.mkdtemp(dir=scratch)
        for first in ("add", "matmul 128x128x32"):  # Imports do not count as compile time.
            ours.build(examples[first].launch(), arch, cache.folder)
        rows, known = [], peak_cases(arch) if name == "peak" else examples
        for launch, peer in zip(launches, cache.builds_of(launches, arch), strict=True):
            tegula.settings.cache_dir = tempfile.mkdtemp(dir=scratch)
            own = ours.build(launch, arch, cache.folder, known.get(launch.name), given.remarks)
            note = ""
            if name == "peak" and peer.error:
                peer, note = nearest_build(launch, known, arch, cache) or (peer, "")
            rows.append(row := compare(launch, arch, own, peer))
            row.basis += note
            described.append((row.badness, list(report.describe(row, own, peer, given.remarks))))
            if given.dump:
                dump(given.dump, launch, arch, {"ours": own, "triton": peer})
        lines, holds = report.summarise(name, arch, rows)
        summaries, status = summaries + lines, status or int(not holds)
    for _, lines in sorted(described, reverse=True):
        print(*lines, sep="\n")
    print("", *summaries or ["No launch matches."], sep="\n")
    return status if summaries else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(run(parse(), Path(folder)))
