"""`triton.runtime.build`: compiles a library's own C or C++ into a shared object, and caches it."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from tegula.compat.shims import knobs
from tegula.compat.shims.cache import get_cache_manager
from tegula.compiler.identity import digest_of
from tegula.errors import SettingError, ToolchainError

_Words = Sequence[str] | None
_EXTENSION = str(sysconfig.get_config_var("EXT_SUFFIX"))


def platform_key() -> str:
    return ",".join([platform.machine(), platform.system(), *platform.architecture()])


def _find_compiler(language: str) -> str:
    if language not in ("c", "c++"):
        raise SettingError(f'the language is "c" or "c++", not {language!r}')
    return str(knobs.build.cc or "cc") if language == "c" else os.environ.get("CXX", "c++")


def _build(
    name: str,
    src: str,
    srcdir: str,
    library_dirs: Sequence[str],
    include_dirs: Sequence[str],
    libraries: Sequence[str],
    ccflags: Sequence[str],
    language: str = "c",
) -> str:
    if knobs.build.impl:
        return str(knobs.build.impl(name, src, srcdir, library_dirs, include_dirs, libraries))
    output = os.path.join(srcdir, name + _EXTENSION)
    includes = *include_dirs, srcdir, sysconfig.get_path("include"), *knobs.build.backend_dirs
    command = [_find_compiler(language), src, "-O3", "-shared", "-fPIC", "-o", output]
    command += [*(f"-I{each}" for each in includes), *(f"-L{each}" for each in library_dirs), *ccflags]
    command += [f"-l{':' * bool(re.search(_LIBRARY_FILE, each))}{each}" for each in libraries]
    try:
        subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolchainError(f"cannot build {name}: {getattr(error, 'stderr', error)}") from None
    return output


_LIBRARY_FILE = r"\.(a|so[.0-9]*)$"


def compile_so_from_src(
    src: str,
    name: str,
    library_dirs: _Words = None,
    include_dirs: _Words = None,
    libraries: _Words = None,
    ccflags: _Words = None,
    language: str = "c",
) -> str:
    flags = [list(each or ()) for each in (library_dirs, include_dirs, libraries, ccflags)]
    cache = get_cache_manager(digest_of(src, repr(flags), _find_compiler(language), platform_key()))
    if cached := cache.get_file(name + _EXTENSION):
        return cached
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.c" if language == "c" else "source.cpp")
        source.write_text(src, encoding="utf-8")
        built = _build(name, str(source), folder, flags[0], flags[1], flags[2], flags[3], language)
        return cache.put(Path(built).read_bytes(), name + _EXTENSION)


def compile_so_from_file(
    src_path: str,
    name: str,
    library_dirs: _Words = None,
    include_dirs: _Words = None,
    libraries: _Words = None,
    ccflags: _Words = None,
) -> str:
    path = Path(src_path).resolve()
    includes, language = [str(path.parent), *(include_dirs or ())], "c" if path.suffix == ".c" else "c++"
    return compile_so_from_src(
        path.read_text("utf-8"), name, library_dirs, includes, libraries, ccflags, language
    )


def _load(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compile_module_from_src(src: str, name: str, *args: _Words, **kwargs: _Words) -> ModuleType:
    """Takes what `compile_so_from_src` does."""
    return _load(name, compile_so_from_src(src, name, *args, **kwargs))  # type: ignore[arg-type]


def compile_module_from_file(src_path: str, name: str, *args: _Words, **kwargs: _Words) -> ModuleType:
    """Takes what `compile_so_from_file` does."""
    return _load(name, compile_so_from_file(src_path, name, *args, **kwargs))
