"""Checks the examples on a GPU, and times them beside Triton, cuBLAS and PyTorch.

With no step, it compiles for the GPU that is here and runs at once.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import tegula

from .cases import CASES
from .packing import ARCHITECTURES, compile_kernels, pack
from .running import architecture, run_checks


def main(argv=None):
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "step", nargs="?", choices=["pack", "run"], help="pack here, and run the pack elsewhere"
    )
    parser.add_argument(
        "path", nargs="?", type=Path, help="the .tar.gz to write, or a pack's `kernels` folder"
    )
    parser.add_argument("--arch", action="append", help=f"to pack for; by default {', '.join(ARCHITECTURES)}")
    parser.add_argument("--only", action="append", choices=list(CASES), help="one case; may be repeated")
    arguments = parser.parse_args(argv)
    if arguments.step and not arguments.path:
        parser.error(f"{arguments.step} needs a path")
    names = arguments.only or list(CASES)
    try:
        if arguments.step == "pack":
            pack(arguments.path, arguments.arch or ARCHITECTURES, names)
            return 0
        if arguments.step == "run":
            return run_checks(arguments.path, arguments.only)
        with tempfile.TemporaryDirectory() as folder:
            compile_kernels(Path(folder), [architecture()], names)
            return run_checks(Path(folder))
    except (tegula.TegulaError, OSError, json.JSONDecodeError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
