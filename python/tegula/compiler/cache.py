"""The disk cache: a folder for each key, written under a file lock and moved into place whole."""

from __future__ import annotations

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tegula import settings
from tegula.backends.interface import Metadata, Options, Parameter

_MANIFEST = "manifest.json"


class Entry(NamedTuple):
    metadata: Metadata
    artifacts: dict[str, str | bytes]


def cache_folder() -> Path:
    import platformdirs

    return Path(settings.cache_dir or platformdirs.user_cache_dir("tegula")).expanduser()


def fetch_or_build(key: str, build: Callable[[], Entry]) -> Entry:
    """The entry for `key`. Of several processes that miss it, one builds while the others wait."""
    folder = cache_folder() / key
    if entry := _read(folder):
        return entry

    import filelock

    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if entry := _read(folder):
            return entry
        entry = build()
        _write(folder, entry)
        return entry


def _read(folder: Path) -> Entry | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        fields = manifest["metadata"]
        fields["options"] = Options.parse(fields["options"])
        fields["parameters"] = [Parameter(*parameter) for parameter in fields["parameters"]]
        artifacts: dict[str, str | bytes] = {}
        for stage, is_text in manifest["artifacts"].items():
            content = (folder / stage).read_bytes()
            artifacts[stage] = content.decode() if is_text else content
        return Entry(Metadata(**fields), artifacts)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(folder: Path, entry: Entry) -> None:
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="draft-"))
    for stage, content in entry.artifacts.items():
        (draft / stage).write_bytes(content.encode() if isinstance(content, str) else content)
    kinds = {stage: isinstance(content, str) for stage, content in entry.artifacts.items()}
    (draft / _MANIFEST).write_text(
        json.dumps({"metadata": dataclasses.asdict(entry.metadata), "artifacts": kinds})
    )
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
