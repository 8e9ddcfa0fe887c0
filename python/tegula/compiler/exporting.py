"""`tegula.export`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tegula.backends import backend_for
from tegula.compiler.bundles import function_name, write_bundle
from tegula.compiler.driver import compile
from tegula.compiler.ir_files import IRSource
from tegula.compiler.kernel import CompiledKernel
from tegula.compiler.sources import ASTSource
from tegula.errors import BundleError


def export(
    path: str | os.PathLike[str],
    kernels: Any,
    targets: Iterable[Any] | str | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Writes a bundle for `load`, or C if `path` ends in `.h`. Returns the files that it wrote.

    `kernels` is one or a list of: an `ASTSource` or `IRSource`, a `CompiledKernel`, or what
    `kernel.plan(*args)` returns. Each is compiled for every one of `targets`, or else for its own.
    """
    chosen = [None] if targets is None else [targets] if isinstance(targets, str) else list(targets)
    items = kernels if isinstance(kernels, (list, tuple)) else [kernels]
    made = [_compile(item, target, options or {}) for item in items for target in chosen]
    compiled = list({kernel.hash: kernel for kernel in made}.values())
    if not compiled:
        raise BundleError("there is nothing to export: give at least one kernel and one target")
    parameters: dict[str, list[str]] = {}
    for kernel in compiled:
        if parameters.setdefault(function_name(kernel), list(kernel.signature)) != list(kernel.signature):
            raise BundleError(f"two different kernels are named {function_name(kernel)}")

    file = Path(path)
    try:
        if file.suffix == ".h":
            from tegula.compiler.c_export import write_c

            return write_c(file, compiled)
        write_bundle(file, compiled)
    except OSError as error:
        raise BundleError(f"cannot write {file}: {error.strerror}") from None
    return [file]


def _compile(item: Any, target: Any, options: Mapping[str, Any]) -> CompiledKernel:
    # A derived kernel may rely on what its one launch proved.
    if restate := getattr(getattr(getattr(item, "src", None), "fn", None), "for_any_launch", None):
        item = restate(item)
    if isinstance(item, (ASTSource, IRSource)):
        return compile(item, target, options)
    if isinstance(item, CompiledKernel):
        if not options and (target is None or backend_for(target).target == item.metadata.target):
            return item
        if item.src is None:
            raise BundleError(
                f"{item!r} has no source, so it cannot be compiled for other targets or options"
            )
        return compile(item.src, target or item.metadata.target, {**vars(item.metadata.options), **options})
    if isinstance(getattr(item, "source", None), ASTSource):
        return compile(item.source, target or item.target, {**vars(item.options), **options})
    raise BundleError(f"cannot export {item!r}: give an ASTSource, a CompiledKernel or `kernel.plan(*args)`")
