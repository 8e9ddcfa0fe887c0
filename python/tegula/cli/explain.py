"""Run a script, and say by line which fast paths its kernels miss on an NVIDIA GPU, and what costs the most.

The script runs wherever it would anyway, and each kernel that it compiles is compiled for the GPU too.
"""

from __future__ import annotations

import argparse
import linecache
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tegula
from tegula import hooks
from tegula.errors import ArgumentError, TegulaError
from tegula.targets import DEFAULT_GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        default=DEFAULT_GPU.architecture,
        help="the GPU, which need not be present (default: %(default)s)",
    )
    parser.add_argument("--as-triton", action="store_true", help="make `import triton` give Tegula")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def _note(file: str, line: int, kind: str, reason: str) -> Iterator[str]:
    yield f"  {file}:{line}: {kind}: {reason}"
    if source := linecache.getline(file, line).strip():
        yield f"      {source}"


def report(kernel: Any) -> Iterator[str]:
    """The lines that describe one kernel that was compiled for a GPU."""
    from tegula.backends.nvidia.costs import costs_of, occupancy_of

    metadata, occupancy = kernel.metadata, occupancy_of(kernel.metadata)
    options, usage = metadata.options, metadata.backend
    blocks = f"{metadata.gpu.cluster[0]} blocks of " if metadata.gpu.cluster[0] > 1 else ""
    yield (
        f"{metadata.name} on {metadata.target}, {blocks}{options.num_warps} warps, "
        f"{options.num_stages} stages: "
        f"{usage['registers']} registers, {metadata.shared} bytes of shared memory; a multiprocessor holds "
        f"{occupancy.blocks * occupancy.block_warps} of {occupancy.most_warps} warps, "
        f"limited by {' and '.join(occupancy.limits)}"
    )
    for remark in sorted(usage["remarks"], key=lambda each: (each["file"], each["line"])):
        yield from _note(**remark)
    if not usage["remarks"]:
        yield "  no fast path was missed"
    if "tilegpu" not in kernel.asm:
        yield "  its costs are unknown, since the setting store_binary_only drops its IR"
    elif costs := costs_of(metadata, kernel.asm["tilegpu"]):
        yield "  costs, roughly from the largest:"
        for cost in costs:
            yield from _note(cost.file, cost.line, cost.kind, cost.reason)


def run(arguments: argparse.Namespace) -> int:
    from tegula.backends import backend_for
    from tegula.backends.interface import OPTION_NAMES

    target = backend_for(f"cuda:{arguments.arch}").target
    if not arguments.script.is_file():
        raise ArgumentError(f"there is no script {str(arguments.script)!r}")
    if arguments.as_triton:
        from tegula import compat

        compat.install()
    compiled: dict[str, tuple[Any, dict[str, Any]]] = {}

    def note(src: Any, metadata: dict[str, Any], **_: Any) -> None:
        compiled[metadata["hash"]] = src, {name: metadata[name] for name in OPTION_NAMES & metadata.keys()}

    status, saved = 0, (sys.argv, list(sys.path))
    sys.argv = [str(arguments.script), *arguments.arguments]
    sys.path.insert(0, str(arguments.script.resolve().parent))
    hooks.compile_listener.add(note)
    try:
        runpy.run_path(str(arguments.script), run_name="__main__")
    except SystemExit as stop:
        if stop.code and not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr)
        status = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
    finally:
        hooks.compile_listener.remove(note)
        sys.argv, sys.path[:] = saved

    if not compiled:
        print("The script compiled no kernel.")
    for source, options in compiled.values():
        try:
            lines = list(report(tegula.compile(source, target, options)))
        except TegulaError as error:
            lines, status = [f"{source.name} does not compile for {target}:", *str(error).splitlines()], 1
        for line in lines:
            print("".join(character if character.isprintable() else " " for character in line))
    return status
