"""Runs a source through the front end, the shared passes and a back end's stages. This loads MLIR."""

from __future__ import annotations

import copy
import dataclasses
import gc
import json
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tegula import hooks, ir, passes, settings
from tegula.analysis.effects import ANYWHERE, EffectsAnalysis
from tegula.analysis.provenance import possible_effects
from tegula.backends.interface import Artifact, Metadata, Options, Parameter
from tegula.backends.launches import GpuLaunch
from tegula.compiler import ir_files
from tegula.compiler.ir_files import IRSource
from tegula.errors import CompilationError, InternalError, SettingError, TegulaError
from tegula.frontend.limits import room_to_recurse
from tegula.frontend.signature import runtime_arguments
from tegula.interrupts import interruptible
from tegula.language import dtypes
from tegula.passes.pipelines import PassFailure, dumping_passes

if TYPE_CHECKING:
    from tegula.compiler.driver import Request

_TEXT_STAGES = ("llvm", "ptx")
_OBJECTS_PER_COLLECTION = 200_000


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A compile's objects live until it ends. Each collection would visit them, and some the whole heap."""
    outer = gc.get_threshold()
    if raises := 0 < outer[0] < _OBJECTS_PER_COLLECTION:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *outer[1:])
    try:
        yield
    finally:
        if raises and gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:
            gc.set_threshold(*outer)


def run_pipeline(
    request: Request, durations: list[tuple[str, int]]
) -> tuple[Metadata, dict[str, str | bytes]]:
    source, target = request.source, request.target
    stages = dict(request.backend.stages())
    hooks.edit_stages(stages, target, request.options)
    names = ["tile", *stages]
    files = [source.path] if isinstance(source, IRSource) else []
    for path in files + ([Path(request.options.ir_override)] if request.options.ir_override else []):
        ir_files.check_stage(path, target, names)

    artifacts: dict[str, str | bytes] = {}
    current: Artifact = None
    metadata = Metadata(source.name, target, request.options)
    stage = source.ext
    dump = request.dump_folder and request.dump_folder / "passes"
    with ir.context(), room_to_recurse(), _collecting_seldom(), dumping_passes(dump):
        try:
            for stage in names[names.index(source.ext) :]:
                start = time.perf_counter_ns()
                if stage == source.ext:
                    current = interruptible(_first_stage, request)
                else:
                    current = interruptible(stages[stage], current, metadata)
                    durations.append((stage, (time.perf_counter_ns() - start) // 1000))
                if stage in request.overrides:
                    files.append(request.overrides[stage])
                    content = ir_files.read_stage(files[-1])
                    current = content if isinstance(current, (str, bytes)) else ir.parse_module(str(content))
                if stage == settings.ir_locations:
                    current = _relocate(current, request, stage)
                if stage == source.ext:
                    metadata = _describe(current, request, stage)
                artifacts[stage] = current if isinstance(current, (str, bytes)) else ir.print_module(current)
        except TegulaError:
            raise
        except Exception as error:
            if files:
                raise CompilationError(
                    f"the IR in {files[-1]} failed at the `{stage}` stage: {error}"
                ) from None
            if hooks.edit_stages:
                raise  # It may well be the hook's own.
            raise _internal_error(request, stage, artifacts, error) from error
    return metadata, artifacts


def run_front_end(request: Request) -> str:
    assert not isinstance(request.source, IRSource)
    with ir.context(), room_to_recurse():
        try:
            module = interruptible(request.source.build, request.target, request.front_end_options)
            return ir.print_module(module)
        except TegulaError:
            raise
        except Exception as error:
            raise _internal_error(request, "tile", {}, error) from error


def find_effects(request: Request) -> tuple[list[Parameter], bool]:
    """The parameters, and whether the kernel has foreign addresses, as `analysis.provenance` defines them."""
    with ir.context(), room_to_recurse():
        module = _first_stage(request)
        reads, writes = possible_effects(ir.kernel_of(module), constant=set())
        return _describe(module, request, "tile").parameters, ANYWHERE in reads | writes


def _first_stage(request: Request) -> Artifact:
    source = request.source
    if request.traced is not None:
        module = ir.parse_module(request.traced)  # A second trace might read something else.
    elif not isinstance(source, IRSource):
        module = source.build(request.target, request.front_end_options)
    elif isinstance(source.src, bytes) or source.ext in _TEXT_STAGES:
        return source.src
    else:
        module = ir.parse_module(source.src)
    if source.ext == "tile":
        passes.prepare(module)
    return module


def _relocate(module: Artifact, request: Request, stage: str) -> Artifact:
    """The same module, with each operation located at its own line in a file."""
    if isinstance(module, (str, bytes)) or request.dump_folder is None:
        raise SettingError("TEGULA_IR_LOCATIONS must name an MLIR stage, and needs TEGULA_DUMP_DIR")
    path = ir_files.stage_path(request.dump_folder, request.source.name, f"{stage}.located")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ir.print_module(module, locations=False), encoding="utf-8")
    return ir.mlir.Module.parseFile(str(path))


def _describe(artifact: Artifact, request: Request, stage: str) -> Metadata:
    source, target, options = request.source, request.target, request.options
    if isinstance(source, IRSource) and source.metadata and stage != "tile":
        launch = _launch_with(options, source.metadata)
        return dataclasses.replace(
            copy.deepcopy(source.metadata), target=target, options=options, launch=launch
        )
    kernel = ir.kernel_of(artifact)
    if isinstance(source, IRSource):
        expected = dict(runtime_arguments(source.arguments))
        expected |= {name: each for name, each in ir_files.parameters_of(kernel).items() if name[:1] == "$"}
    else:
        expected = dict(runtime_arguments(source.signature_for(target, options)))
    is_from_file = isinstance(source, IRSource) or "tile" in request.overrides
    if is_from_file and _storage_types(ir_files.parameters_of(kernel)) != _storage_types(expected):
        raise CompilationError(f"the IR for {source.name} must keep its parameters: {', '.join(expected)}")
    reads, writes = EffectsAnalysis(kernel).of(kernel)
    effects_known = ANYWHERE not in reads | writes
    if not effects_known:
        constant = {position for position, each in enumerate(expected.values()) if each.type[:2] == "*k"}
        reads, writes = possible_effects(kernel, constant)
    parameters = [
        Parameter(name, argument.type, position in reads, position in writes)
        for position, (name, argument) in enumerate(expected.items())
    ]
    # The tuner needs these: it can repeat a launch on copies only if that leaves no other trace.
    writes_only_arguments = not effects_known and ANYWHERE not in writes
    prints = bool(ir.find(kernel, ir.PrintOp))
    metadata = Metadata(
        kernel.sym_name, target, options, parameters, effects_known, writes_only_arguments, prints
    )
    metadata.backend |= json.loads(ir.attribute_of(kernel, "tile.notes", "{}"))
    return metadata


def _launch_with(options: Options, described: Metadata) -> Any:
    """A late stage's file may have been edited for other options than those that it was dumped with."""
    if not isinstance(launch := described.launch, GpuLaunch):
        return launch
    threads = launch.threads * options.num_warps // described.options.num_warps
    return dataclasses.replace(launch, threads=threads, cooperative=options.launch_cooperative_grid)


def _storage_types(parameters: Mapping[str, Any]) -> list[str]:
    return [dtypes.ir_name(dtypes.parse_type(each.type)) for each in parameters.values()]


def _internal_error(
    request: Request, stage: str, artifacts: Mapping[str, str | bytes], error: Exception
) -> InternalError:
    source = request.source
    notes = [f"target: {request.target}", repr(request.options), repr(source.arguments)]
    notes += [traceback.format_exc(), *([] if isinstance(source, IRSource) else source.fn.lines)]
    commented = "".join(f"// {line}\n" for note in notes for line in note.splitlines())
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="tegula-", suffix=".mlir", delete=False
        ) as file:
            file.write(commented + str(artifacts.get("tile", "")))
        evidence = f"the reproducer {file.name}"
    except OSError:
        evidence = "this traceback"
    where = f", in the pass `{error.name}`" if isinstance(error, PassFailure) else ""
    return InternalError(
        f"Tegula failed while making the `{stage}` stage of {source.name}{where}. This is a fault in Tegula, "
        f"not in your kernel. Please report it, with {evidence}"
    )
