"""Holds the alias against a description of Triton."""

import collections
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tegula.compat
from tegula.compat import internals
from tools.triton_surface.scope import DELIBERATE
from tools.triton_surface.walk import REQUIRED, UNCOMPARED, Entry, Parameter, kind_of, parameters_of, resolve

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_MISSING = object()


@dataclass
class Report:
    problems: list[tuple[str, str]] = field(default_factory=list)
    internal: dict[str, list[str]] = field(default_factory=lambda: collections.defaultdict(list))
    """The paths that raise an error, by its reason."""
    deliberate: dict[str, str] = field(default_factory=dict)


def compare(theirs: dict[str, Entry]) -> Report:
    tegula.compat.install()
    from tools.triton_surface import samples

    instances, report = samples.instances(), Report()
    settled: set[str] = set()  # The members of what is missing or internal are not listed again.
    for path, entry in theirs.items():
        owner, _, name = path.rpartition(".")
        if owner in settled or owner.removesuffix("()") in settled:
            settled.add(path)
            continue
        ours = _find(owner, name, entry, instances)
        if reason := internals.reason_for(ours):
            report.internal[reason].append(path)
            settled.add(path)
        elif ours is _MISSING:
            report.problems.append((path, f"missing ({entry.kind})"))
            settled.add(path)
        else:
            for subject, problem in _differences(entry, ours):
                keys = f"{entry.home}({subject})", entry.home if subject else ""
                if key := next((each for each in keys if each in DELIBERATE), None):
                    report.deliberate[key] = DELIBERATE[key]
                else:
                    report.problems.append((path, problem))
    return report


def _find(owner: str, name: str, entry: Entry, instances: dict[str, Any]) -> Any:
    # A property of theirs may be a plain attribute of ours, and a method may come from `__getattr__`.
    holders = [instances[key] for key in (owner, f"{owner}()") if key in instances]
    try:
        if entry.kind == "attribute":
            holder = holders[0] if holders else resolve(owner)
            return (
                getattr(holder, name)
                if name not in dir(holder)
                else inspect.getattr_static(holder, name, None)
            )
        return resolve(f"{owner}.{name}" if owner else name)
    except AttributeError:
        if holders and hasattr(holders[0], name):
            return None if entry.kind == "member" else lambda *args, **kwargs: None
        if entry.kind == "member" and _is_declared(resolve(owner), name):
            return None
        return _MISSING


def _is_declared(owner: type, name: str) -> bool:
    return any(name in vars(each).get("__annotations__", ()) for each in getattr(owner, "__mro__", ()))


def _differences(entry: Entry, ours: Any) -> Iterator[tuple[str, str]]:
    """Each with the parameter that it is about, if any."""
    if entry.kind in ("object", "member", "attribute"):
        return
    kind = kind_of(ours)
    if kind != entry.kind and not (entry.kind == "function" and callable(ours)):
        yield "", f"is of the kind {kind}, and in Triton {entry.kind}"
        return
    for base in entry.bases:
        try:
            if not issubclass(ours, resolve(base)) and not internals.reason_for(resolve(base)):
                yield "", f"is no subclass of {base}"
        except (AttributeError, TypeError):
            pass  # The base has its own entry, unless it is private.
    if entry.parameters is not None and (mine := parameters_of(ours)) is not None:
        yield from _refused_calls(entry.parameters, mine)


def _refused_calls(theirs: tuple[Parameter, ...], ours: tuple[Parameter, ...]) -> Iterator[tuple[str, str]]:
    """How a call that Triton takes would fail here, or mean something else."""
    kinds, by_name = {each.kind for each in ours}, {each.name: each for each in ours}
    positional = [each for each in ours if each.kind in _POSITIONAL]
    matched = set()
    for position, wanted in enumerate(theirs):
        name = wanted.name
        if wanted.kind.startswith("VAR_"):
            continue
        placed = positional[position] if wanted.kind in _POSITIONAL and position < len(positional) else None
        is_nameless = (
            wanted.kind == "POSITIONAL_ONLY"
            or name == "_"
            or (placed is not None and position == 0 and {"self", "cls"} & {name, placed.name})
        )
        mine = placed if is_nameless else by_name.get(name)
        if mine is None:
            if "VAR_KEYWORD" not in kinds and not (position == 0 and "VAR_POSITIONAL" in kinds):
                yield name, f"has no parameter `{name}`"
            continue
        matched.add(mine.name)
        if wanted.kind in _POSITIONAL and mine is not placed:
            yield name, f"does not take `{name}` at position {position}"
        elif wanted.default != REQUIRED and mine.default == REQUIRED:
            yield name, f"needs `{name}`, which is optional in Triton"
        elif not {wanted.default, mine.default} & {REQUIRED, UNCOMPARED} and mine.default != wanted.default:
            yield name, f"has {name}={mine.default!r}, and in Triton {wanted.default!r}"
    if not any(each.kind.startswith("VAR_") for each in theirs):
        for each in ours:
            if each.name not in matched and each.default == REQUIRED and not each.kind.startswith("VAR_"):
                yield each.name, f"needs `{each.name}`, which Triton does not have"
