"""`python -m tools.triton_surface [FOLDER ...] [--only PREFIX]` exits with 1 if it finds a difference."""

import argparse
import gc
import multiprocessing
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tools.triton_surface import scope, uses, walk


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.triton_surface", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="libraries to read, besides the installed ones")
    parser.add_argument("--only", default="triton", help="such as triton.language")
    parser.add_argument("--verbose", action="store_true", help="name each internal, and not only count them")
    options = parser.parse_args()

    gc.disable()  # Syntax trees are many objects, and hold no cycles.
    used = uses.scan([Path(sysconfig.get_path("purelib")), *options.folders])
    # One process cannot hold both Triton and the alias.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = pool.submit(walk.describe_triton, used).result()
    wanted = {path: entry for path, entry in theirs.items() if path.startswith(options.only)}

    from tools.triton_surface.compare import compare

    report = compare(wanted)
    for name, reason in scope.LEFT_OUT.items():
        print(f"left out: {name}: {reason}")
    for reason, paths in report.internal.items():
        named = "".join(f"\n    {path}" for path in paths) if options.verbose else ""
        print(f"raise an error, {len(paths)} names: {reason}{named}")
    for path, reason in report.deliberate.items():
        print(f"differs on purpose: {path}: {reason}")
    for path, problem in report.problems:
        users = f" (used by {', '.join(sorted(used.paths[path]))})" if path in used.paths else ""
        print(f"{path}: {problem}{users}")
    print(f"{len(wanted)} names and members checked, {len(report.problems)} differences")
    return 1 if report.problems else 0


if __name__ == "__main__":
    sys.exit(main())
