"""`triton.runtime.cache`: folders in which libraries keep files of their own, such as tuning results."""

from __future__ import annotations

import abc
import json
import os
import tempfile
from pathlib import Path

from tegula.compiler.cache import cache_folder
from tegula.errors import ArgumentError


class CacheManager(abc.ABC):
    @abc.abstractmethod
    def get_file(self, filename: str) -> str | None: ...

    @abc.abstractmethod
    def put(self, data: object, filename: str, binary: bool = True) -> str: ...

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The files of a group that still exist."""
        if (index := self.get_file(f"__grp__{filename}")) is None:
            return None
        members = json.loads(Path(index).read_text(encoding="utf-8"))["child_paths"]
        return {name: path for name, path in members.items() if os.path.exists(path)}

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}), f"__grp__{filename}", binary=False)


class FileCacheManager(CacheManager):
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        area = "triton-dump" if dump else "triton-override" if override else "triton-files"
        self.cache_dir = str(Path(cache_folder(), area, _plain(key)))
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)

    def _make_path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, _plain(filename))

    def has_file(self, filename: str) -> bool:
        return os.path.exists(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path = self._make_path(filename)
        with tempfile.NamedTemporaryFile(dir=self.cache_dir, delete=False) as draft:
            draft.write(data if isinstance(data, bytes) else str(data).encode())
        os.replace(draft.name, path)  # A reader never sees half a file.
        return path


def _plain(name: str) -> str:
    if name in ("", ".", "..") or os.path.basename(name) != name:
        raise ArgumentError(f"a cache key or file name must not be a path, but is {name!r}")
    return name


def get_cache_manager(key: str) -> CacheManager:
    return FileCacheManager(key)
