"""Shows or empties the disk cache."""

from __future__ import annotations

import argparse
from collections import Counter

from tegula import settings
from tegula.compiler import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"], help="`clear` removes only Tegula's own files")


def summarise(files: list[cache.CachedFile]) -> str:
    kinds = Counter(file.kind for file in files if file.kind)
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    megabytes = sum(file.size for file in files) / 2**20
    return f"{kinds.total()} entries{f' ({counts})' if counts else ''}, {megabytes:.1f} MB"


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "clear":
        print(f"removed {summarise(cache.clear())}, from {cache.cache_folder()}")
    else:
        print(f"{cache.cache_folder()}\n{summarise(cache.files())} of at most {settings.cache_size_mb} MB")
