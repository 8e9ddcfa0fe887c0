"""Runs a source through the front end, the shared passes and a back end's stages."""

from __future__ import annotations

import hashlib
import tempfile
import traceback
from collections.abc import Mapping
from typing import Any

from tegula import settings
from tegula.backends import backend_for
from tegula.backends.interface import Backend, Metadata, Options, Parameter
from tegula.compiler.cache import Entry, fetch_or_build
from tegula.compiler.identity import compiler_digest
from tegula.compiler.kernel import CompiledKernel
from tegula.compiler.sources import ASTSource
from tegula.errors import CompilationError, InternalError, TegulaError
from tegula.frontend.signature import runtime_arguments


def compile(src: ASTSource, target: str = "cpu", options: Mapping[str, Any] | None = None) -> CompiledKernel:
    """Compiles for "cpu", "interpret" or a GPU such as "cuda:sm_90", which need not be present."""
    backend = backend_for(target)
    chosen = Options.parse({**(options or {}), **({"debug": True} if settings.debug else {})})
    parts = compiler_digest(), backend.target, backend.fingerprint(chosen), repr(chosen), src.hash()
    key = hashlib.sha256("\0".join(parts).encode()).hexdigest()
    try:
        entry = fetch_or_build(key, lambda: _run_stages(src, backend, chosen))
    except CompilationError as error:
        raise error.with_traceback(None) from None  # The kernel's lines matter, and ours do not.
    return CompiledKernel(key, entry.metadata, entry.artifacts, backend)


def _run_stages(source: ASTSource, backend: Backend, options: Options) -> Entry:
    from tegula import ir, passes

    artifacts: dict[str, str | bytes] = {}
    stage = "tile"
    with ir.context():
        try:
            current = source.build(backend.target, options.debug)
            passes.prepare(current)
            metadata = _describe(ir.kernel_of(current), source, backend, options)
            artifacts[stage] = ir.print_module(current)
            for stage, run in backend.stages().items():
                current = run(current, metadata)
                artifacts[stage] = current if isinstance(current, (str, bytes)) else ir.print_module(current)
        except TegulaError:
            raise
        except Exception as error:
            raise _internal_error(source, backend, options, stage, artifacts) from error
    return Entry(metadata, artifacts)


def _describe(kernel: Any, source: ASTSource, backend: Backend, options: Options) -> Metadata:
    from tegula import ir
    from tegula.analysis.effects import ANYWHERE, EffectsAnalysis

    reads, writes = EffectsAnalysis(kernel).of(kernel)
    parameters = [
        Parameter(name, argument.type, position in reads, position in writes)
        for position, (name, argument) in enumerate(runtime_arguments(source.arguments))
    ]
    name = ir.attribute_of(kernel, "sym_name")
    return Metadata(name, backend.target, options, parameters, effects_known=ANYWHERE not in reads | writes)


def _internal_error(
    source: ASTSource, backend: Backend, options: Options, stage: str, artifacts: dict[str, str | bytes]
) -> InternalError:
    notes = [f"target: {backend.target}", repr(options), repr(source.arguments), traceback.format_exc()]
    commented = "".join(f"// {line}\n" for note in [*notes, *source.fn.lines] for line in note.splitlines())
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="tegula-", suffix=".mlir", delete=False
    ) as file:
        file.write(commented + str(artifacts.get("tile", "")))
    return InternalError(
        f"Tegula failed while making the `{stage}` stage of {source.name}. This is a fault in Tegula, "
        f"not in your kernel. Please report it, with the reproducer {file.name}"
    )
