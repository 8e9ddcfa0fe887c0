"""Members that only Triton's classes have. Importing `triton` adds them to ours."""

from __future__ import annotations

import ast
import dataclasses
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tegula import language
from tegula.backends.interface import Metadata
from tegula.compat.shims import binders, compiler
from tegula.compat.shims.cache import FileCacheManager
from tegula.compiler import ASTSource, CompiledKernel, IRSource
from tegula.errors import CompilationError, LaunchError, SourceSpan, TritonInternalError
from tegula.frontend.dependencies import Dependencies
from tegula.language.source import ConstexprFunction, SourceFunction
from tegula.runtime import JITFunction
from tegula.targets import WARP_SIZE, Target

TRITON_MODULE, GLUON_MODULE = "triton.language", "triton.experimental.gluon.language"
# Triton's tensor maps need this, and so do ours.
_SCRATCH_ALIGNMENT = 128


def _added_to(*ours: type) -> Callable[[type], None]:
    def add(members: type) -> None:
        for name, member in vars(members).items():
            if not name.startswith("__") or callable(member):
                for owner in ours:
                    setattr(owner, name, member)

    return add


class _Default:
    """A computed attribute that an instance may also assign."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self._compute(instance)


def get_full_name(fn: Any) -> str:
    return f"{fn.__module__}.{fn.__qualname__}"


def get_def_line_number(raw_src: Sequence[str], starting_line_number: int) -> int:
    return starting_line_number + next(
        (i for i, line in enumerate(raw_src) if line.split()[:1] == ["def"]), 0
    )


def get_def_col_number(raw_src_str: str) -> int:
    if (found := re.search(r"^[ \t]*(?=def\s)", raw_src_str, re.MULTILINE)) is None:
        raise ValueError("the text has no `def`")
    return len(found[0]) + 1


@_added_to(SourceFunction)
class _SourceFunction:
    src = _Default(lambda self: textwrap.dedent("".join(self.lines[self.tree.lineno - self.first_line :])))
    raw_src = _Default(lambda self: self.lines)
    file_name = _Default(lambda self: self.filename)
    starting_line_number = _Default(lambda self: self.first_line)
    def_file_line_number = _Default(lambda self: self.tree.lineno)
    def_file_col_number = _Default(lambda self: self.tree.col_offset + 1)
    cache_key = hash = _Default(lambda self: Dependencies(self).portable_digest)
    used_global_vals = _Default(lambda self: {})
    type = _Default(lambda self: language.constexpr_type(self))
    _fn_name = _Default(get_full_name)
    _src = _Default(lambda self: self.src)

    def _unsafe_update_src(self: Any, new_src: str) -> None:
        """Only a kernel is compiled from its text, and has its own way."""
        raise TritonInternalError(f"{self.__name__} runs as Python, so a new text would not change it")

    def parse(self: Any) -> ast.Module:
        return ast.parse(self.src)

    def get_capture_scope(self: Any) -> dict[str, Any]:
        captured = {name: self.resolve(name) for name in self.fn.__code__.co_freevars}
        return self.fn.__globals__ | captured if captured else self.fn.__globals__


ConstexprFunction.__globals__ = _Default(lambda self: self.fn.__globals__)  # type: ignore[attr-defined]


@_added_to(JITFunction)
class _JITFunction:
    kernel = None
    CompiledKernel = CompiledKernel
    ASTSource = staticmethod(binders.source_for)
    compile = staticmethod(compiler.compile)
    create_binder = binders.create_binder
    _pack_args = binders.pack_args
    _src = property(lambda self: self.src, JITFunction._unsafe_update_src)

    def is_gluon(self) -> bool:
        return False

    @property
    def device_caches(self: Any) -> binders.DeviceCaches:
        kernels = self._kernels
        kernels.view = kernels.view or binders.DeviceCaches(self)
        return kernels.view

    @device_caches.setter
    def device_caches(self: Any, caches: Mapping[Any, Any]) -> None:
        if caches is not self._kernels.view:
            self.clear_cache()
            self._kernels.view = binders.DeviceCaches(self, caches)


@_added_to(ASTSource, IRSource)
class _Source:
    language = compiler.Language.TRITON

    def parse_options(self) -> dict[str, Any]:
        """The options that the source dictates."""
        described = getattr(self, "metadata", None)
        return {name: getattr(described, name) for name in ("num_warps", "num_ctas")} if described else {}


@_added_to(Target)
class _Target:
    arch = property(lambda self: self.capability if self.is_gpu else self.architecture or 0)
    warp_size = WARP_SIZE


def _option(name: str) -> _Default:
    return _Default(lambda self: getattr(compiler.as_tritons(self.options, self.target), name))


@_added_to(Metadata)
class _Metadata:
    global_scratch_size = _Default(lambda self: getattr(self.launch, "scratch_bytes", 0) * self.target.is_gpu)
    global_scratch_align = _Default(lambda self: _SCRATCH_ALIGNMENT if self.global_scratch_size else 1)
    profile_scratch_size, profile_scratch_align, tmem_size = 0, 1, 0
    tensordesc_meta = None
    triton_version = compiler.VERSION


for _field in dataclasses.fields(compiler.CUDAOptions):
    if _field.name not in compiler.OUR_OPTIONS:
        setattr(Metadata, _field.name, _option(_field.name))


@_added_to(CompiledKernel)
class _CompiledKernel:
    @property
    def packed_metadata(self: Any) -> tuple[int, int, int]:
        return self.metadata.num_warps, self.metadata.num_ctas, self.metadata.shared

    @packed_metadata.setter
    def packed_metadata(self: Any, packed: Sequence[int]) -> None:
        if tuple(packed) != self.packed_metadata:
            raise LaunchError(f"the warps, cluster and shared memory of {self.name} cannot be changed")

    @property
    def metadata_group(self: Any) -> dict[str, str]:
        """A file for each stage, and one for the metadata, by name."""
        folder = Path(FileCacheManager(self.hash).cache_dir)
        if not any(folder.iterdir()):
            self.dump(folder)
        return {path.name: str(path) for path in sorted(folder.iterdir())}


_our_constructor = CompilationError.__init__


@_added_to(CompilationError)
class _CompilationError:
    source_line_count_max_in_message = 12
    """Kept for those who set it. A message here shows one line of each function."""

    def __init__(self: Any, src: str | None, node: Any = (), error_message: str | None = None) -> None:
        """Takes our message and spans, or Triton's source text, node and message."""
        if isinstance(node, tuple):
            _our_constructor(self, str(src), node)
            return
        lines, line = (src or "").splitlines(), getattr(node, "lineno", 0)
        spans: tuple[SourceSpan, ...] = ()
        if 0 < line <= len(lines):
            spans = (SourceSpan("<kernel>", "<source>", line, lines[line - 1], *[node.col_offset] * 2),)
        _our_constructor(self, error_message or "", spans)
        self.src, self.node = src, node

    @_Default
    def src(self: Any) -> str | None:
        """The line that the error is in."""
        return self.spans[-1].text if self.spans else None

    @_Default
    def node(self: Any) -> ast.AST:
        """Where in `src`."""
        start, end = self.spans[-1][-2:] if self.spans else (0, 0)
        return ast.Pass(lineno=1, col_offset=start, end_lineno=1, end_col_offset=end)
