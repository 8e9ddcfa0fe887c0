"""The `tegula` command. Each module here is a subcommand, with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

import tegula


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tegula", description=tegula.__doc__)
    parser.add_argument("--version", action="version", version=f"tegula {tegula.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(found.name.replace("_", "-"), help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except (tegula.TegulaError, OSError) as error:
        print(f"tegula: {error}", file=sys.stderr)
        return 1
