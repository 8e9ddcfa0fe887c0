"""`triton.runtime.cache`: folders in which libraries keep files of their own, such as tuning results."""

from __future__ import annotations

import abc
import base64
import hashlib
import importlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from tegula.compat.shims import knobs
from tegula.compat.shims.variable_knobs import as_class
from tegula.compiler.cache import cache_folder
from tegula.errors import ArgumentError, SettingError


class CacheManager(abc.ABC):
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key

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


class RemoteCacheBackend(abc.ABC):
    def __init__(self, key: str) -> None:
        self._key = key

    @abc.abstractmethod
    def get(self, filenames: list[str]) -> dict[str, bytes]: ...

    @abc.abstractmethod
    def put(self, filename: str, data: bytes) -> None: ...


class RedisRemoteCacheBackend(RemoteCacheBackend):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self._redis = importlib.import_module("redis").Redis(
            host=knobs.redis.host, port=int(knobs.redis.port)
        )

    def _name(self, filename: str) -> str:
        return str(knobs.redis.key_format.format(key=self._key, filename=filename))

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        found = zip(filenames, self._redis.mget(list(map(self._name, filenames))), strict=True)
        return {name: data for name, data in found if data is not None}

    def put(self, filename: str, data: bytes) -> None:
        self._redis.set(self._name(filename), data)


class RemoteCacheManager(CacheManager):
    """Keeps files in `knobs.cache.remote_manager_class`, and hands out local copies."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        if not (backend := as_class(knobs.cache.remote_manager_class)):
            raise SettingError("a RemoteCacheManager needs a class in TRITON_REMOTE_CACHE_BACKEND")
        super().__init__(key)
        self._local = FileCacheManager(key, override, dump)
        self._backend = None if override or dump else backend(key)

    def get_file(self, filename: str) -> str | None:
        if self._backend is None:
            return self._local.get_file(filename)
        found = self._backend.get([filename])
        return self._local.put(found[filename], filename) if filename in found else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path = self._local.put(data, filename)
        if self._backend is not None:
            self._backend.put(filename, Path(path).read_bytes())
        return path

    def get_group(self, filename: str) -> dict[str, str] | None:
        if (index := self.get_file(f"__grp__{filename}")) is None:
            return None
        members = json.loads(Path(index).read_text(encoding="utf-8"))["child_paths"]
        return {name: path for name in members if (path := self.get_file(name))}


def _manager(key: str, **kind: bool) -> CacheManager:
    manager: CacheManager = (as_class(knobs.cache.manager_class) or FileCacheManager)(key, **kind)
    return manager


def get_cache_manager(key: str) -> CacheManager:
    return _manager(key)


def get_dump_manager(key: str) -> CacheManager:
    return _manager(key, dump=True)


def get_override_manager(key: str) -> CacheManager:
    return _manager(key, override=True)


def _base32(key: str) -> str:
    return base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")


def make_so_cache_key(version_hash: str, signature: Any, constants: Any, ids: Any, **kwargs: Any) -> str:
    """The same for signatures that differ only in what their pointers point to."""
    types = ["*" if spelled[0] == "*" else spelled for spelled in signature.values()]
    return _base32(hashlib.sha256(repr((version_hash, types, constants, ids, kwargs)).encode()).hexdigest())
