"""`compile`: finds a kernel in the cache, or has the pipeline make it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tegula import hooks, settings
from tegula.arguments import place
from tegula.backends import backend_for
from tegula.backends.interface import Metadata, Options
from tegula.compiler import archive, cache, ir_files
from tegula.compiler.identity import backend_digest, compiler_was_edited, digest_of
from tegula.compiler.ir_files import IRSource
from tegula.compiler.kernel import CompiledKernel
from tegula.compiler.sources import ASTSource
from tegula.errors import ArgumentError, CompilationError, LaunchError, SettingError
from tegula.frontend.dependencies import Dependencies
from tegula.interrupts import uninterrupted
from tegula.targets import Target

_READS_IDLE_OPTIONS = "reads_idle_options"


@dataclass
class CompileTimes:
    """In microseconds."""

    ir_initialization: int
    """The front end and the shared passes, or the look-up if the cache had the kernel."""
    lowering_stages: list[tuple[str, int]]
    store_results: int

    @property
    def total_lowering(self) -> int:
        return sum(duration for _, duration in self.lowering_stages)

    @property
    def total(self) -> int:
        return self.ir_initialization + self.total_lowering + self.store_results


class _WatchedOptions:
    """Tells which of them the kernel itself has read, as `tl.extra.cuda.num_warps()` does."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._options, name)


class Request:
    """All that decides what a compile makes."""

    def __init__(self, source: Any, target: Any, options: Mapping[str, Any] | Options | None) -> None:
        if isinstance(source, (str, os.PathLike)):
            source = IRSource(source)
        if not isinstance(source, (ASTSource, IRSource)):
            raise ArgumentError(
                f"compile takes an ASTSource, an IRSource or the path of an IR file, not {source!r}"
            )
        self.source: ASTSource | IRSource = source
        described = source.metadata if isinstance(source, IRSource) else None
        target = target or (described and described.target) or settings.target or "cpu"
        if target == settings.target == "cuda":  # That is whichever GPU a launch would take.
            target = place(source.name, []).target
        self.backend = backend_for(target)
        self.target = Target(self.backend.target)
        if described and source.ext != "tile" and described.target != self.target:
            raise SettingError(f"{source.name}.{source.ext} is for {described.target}, not {self.target}")
        given = vars(options) if isinstance(options, Options) else options or {}
        inherited = vars(described.options) | {"ir_override": None} if described else {}
        self.options = Options.resolve({**inherited, **given})

        self.front_end_options: Any = _WatchedOptions(self.options)
        self._dependencies = source.dependencies() if isinstance(source, ASTSource) else None
        self._digests = [source.hash(self._dependencies) if isinstance(source, ASTSource) else source.hash()]
        self.folder_name = f"{ir_files.file_name(source.name)}-{self._identity(self.options)[:16]}"
        folder = Path(settings.override_dir, self.folder_name) if settings.override_dir else None
        self.overrides = ir_files.find_overrides(folder, self.options)
        self.traced: str | None = None
        """The front end's output, where only that can tell what compile-time Python has read."""
        if self._dependencies is not None and not self._dependencies.is_complete:
            self.traced = self._trace()
            self._digests = [self.traced, Dependencies(tuple(source.arguments.items())).portable_digest]
        self.key = self._key(self.options)
        idle = self.backend.idle_options if isinstance(source, ASTSource) and not self.overrides else ()
        usual = dataclasses.replace(self.options, **{name: getattr(Options, name) for name in idle})
        self.usual_key = self.key if usual == self.options else self._key(usual)
        """Of the same kernel, with the defaults of the options that the back end does not read."""

    def _identity(self, options: Options) -> str:
        """An override is matched to a kernel without its own path or the compiler's version."""
        return digest_of(*self._digests, self.target, repr(vars(options) | {"ir_override": None}))

    def _key(self, options: Options) -> str:
        return digest_of(
            self._identity(options),
            backend_digest(self.backend, options),
            repr(
                [
                    (stage, path.is_file() and ir_files.read_stage(path))
                    for stage, path in self.overrides.items()
                ]
            ),
            repr((self.options.ir_override, settings.store_binary_only)),
        )

    @uninterrupted
    def _trace(self) -> str:
        from tegula.compiler.pipeline import run_front_end

        return run_front_end(self)

    @property
    def dump_folder(self) -> Path | None:
        return Path(settings.dump_dir, self.folder_name) if settings.dump_dir else None

    @property
    def is_cacheable(self) -> bool:
        """The key cannot know what a hook does, and IR locations name files that must be written."""
        return not hooks.edit_stages and not settings.ir_locations

    @property
    def is_outdated(self) -> bool:
        """Whether the compiler, or something that the kernel reads, is no longer what the key says."""
        read = self._dependencies if self.traced is None else None
        return compiler_was_edited() or (read is not None and read.changed())

    def cached(self) -> CompiledKernel | None:
        # A dump shows the IR after each pass, which the cache does not hold.
        if settings.always_compile or settings.dump_dir or not self.is_cacheable:
            return None
        for key in dict.fromkeys([self.key, self.usual_key]):
            if (data := cache.read(key)) is not None:
                header, artifacts = archive.unpack(data)
                metadata = Metadata.from_json(header)
                if key == self.key or _READS_IDLE_OPTIONS not in metadata.backend:
                    metadata.options = self.options
                    return self.kernel(metadata, artifacts)
        return None

    def kernel(self, metadata: Metadata, artifacts: Mapping[str, str | bytes]) -> CompiledKernel:
        return CompiledKernel(self.key, metadata, artifacts, self.source.arguments, self.source, self.backend)


@uninterrupted
def compile(
    src: ASTSource | IRSource | str | os.PathLike[str],
    target: Any = None,
    options: Mapping[str, Any] | Options | None = None,
) -> CompiledKernel:
    """Compiles for "cpu", "interpret" or a GPU such as "cuda:sm_90", which need not be present."""
    start = time.perf_counter_ns()
    try:
        request = Request(src, target, options)
    except CompilationError as error:
        raise error.with_traceback(None) from None
    times = CompileTimes(0, [], 0)
    kernel = request.cached()
    with (
        cache.exclusive(request.usual_key)
        if kernel is None and request.is_cacheable
        else contextlib.nullcontext()
    ):
        kernel = kernel or request.cached()
        is_hit = kernel is not None
        if kernel is None:
            try:
                kernel = _build(request, times)
            except CompilationError as error:
                raise error.with_traceback(None) from None  # The kernel's lines matter, and ours do not.
    times.ir_initialization = (time.perf_counter_ns() - start) // 1000 - times.total

    if request.dump_folder:
        try:
            kernel.dump(request.dump_folder)
        except OSError as error:
            raise SettingError(f"cannot write to TEGULA_DUMP_DIR: {error}") from None
    if hooks.compile_listener:
        metadata = vars(kernel.metadata.options) | kernel.metadata.to_json()
        hooks.compile_listener(
            src=request.source,
            metadata=metadata | {"hash": kernel.hash, "shared": kernel.metadata.shared},
            metadata_group=dict(kernel.asm),
            times=times,
            cache_hit=is_hit,
        )
    return kernel


def compile_unconditional(kernel: CompiledKernel) -> CompiledKernel:
    """From the kernel's tile IR, since what its Python source reads may have changed by now."""
    if "tile" not in kernel.asm:
        raise LaunchError(
            f"this launch fails the preconditions of {kernel.name}, as an empty view or a negative stride "
            "does, and the kernel has no code without them: compile or export it again from its source"
        )
    if settings.log_recompiles:
        print(f"tegula: compiling {kernel.name} again: it needs code without preconditions", file=sys.stderr)
    source = IRSource(f"{ir_files.file_name(kernel.name)}.tile", like=kernel, content=kernel.asm["tile"])
    return compile(source, options={"without_preconditions": True})


def _build(request: Request, times: CompileTimes) -> CompiledKernel:
    from tegula.compiler.pipeline import run_pipeline

    metadata, artifacts = run_pipeline(request, times.lowering_stages)
    start = time.perf_counter_ns()
    kept = request.backend.essential(artifacts) if settings.store_binary_only else artifacts
    if metadata.preconditions and "tile" in artifacts:
        kept = {"tile": artifacts["tile"], **kept}  # The unconditional code is made from it.
    if reads_idle := bool(request.front_end_options.read & request.backend.idle_options):
        metadata.backend[_READS_IDLE_OPTIONS] = True
    stored = archive.pack(metadata.to_json(), kept)
    if request.is_cacheable and not request.is_outdated:
        cache.write(request.key if reads_idle else request.usual_key, stored)
    times.store_results = (time.perf_counter_ns() - start) // 1000
    # Metadata is read back, so that a fresh kernel is just what a cached one will be.
    return request.kernel(
        Metadata.from_json(archive.unpack(stored)[0]), artifacts if settings.dump_dir else kept
    )
