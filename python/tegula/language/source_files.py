"""Finds the text that a function was compiled from, even if its file has been edited since."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import linecache
import os
import time
import tokenize
import unicodedata
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tegula.errors import CompilationError

# A file older than this is as Python read it. The margin allows for coarse timestamps.
_IMPORTED_AT = time.time() - 2
_last_good: dict[str, list[str]] = {}


def definition_lines(fn: Any) -> tuple[list[str], int]:
    """The lines of a definition, decorators included, and the number of the first."""
    code, filename = fn.__code__, fn.__code__.co_filename
    found_text = False
    for lines in _versions(fn):
        found_text = True
        if _is_unchanged(filename) or _defines(filename, "".join(lines), code):
            try:
                block = inspect.getblock(lines[code.co_firstlineno - 1 :])
            except (SyntaxError, tokenize.TokenError):
                continue
            if code.co_name in unicodedata.normalize("NFKC", "".join(block)):
                _last_good[filename] = lines
                return list(block), code.co_firstlineno
    if found_text:
        raise CompilationError(
            f"{filename} has changed since Python loaded {fn.__name__} from it, so the source of that "
            "function is lost: reload the module"
        )
    raise CompilationError(
        f"the source of {fn.__name__} cannot be read from {filename}. "
        "A kernel must be defined in a file or a notebook cell."
    )


def _versions(fn: Any) -> Iterator[list[str]]:
    """The file as it is now, then as it was."""
    filename = fn.__code__.co_filename
    earlier = _last_good.get(filename)
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, fn.__globals__)
    if not lines:
        try:
            lines = inspect.findsource(fn)[0]  # Knows where interactive shells keep their input.
        except (OSError, TypeError):
            lines = []
    yield from filter(None, (lines, earlier))


def _is_unchanged(filename: str) -> bool:
    try:
        status = os.stat(filename)
    except (OSError, ValueError):
        return True  # A notebook cell, or text that cannot change any more.
    return max(status.st_mtime, status.st_ctime) < _IMPORTED_AT


def _defines(filename: str, text: str, code: CodeType) -> bool:
    # pytest rewrites `assert`, so the code of such a function never equals that of its text.
    rewritten = any(name.startswith("@py") for name in code.co_names)
    return any(
        (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)
        and (rewritten or other == code or _meaning(other) == _meaning(code))
        for other in _functions(filename, text)
    )


def _meaning(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions, without what varies when a notebook compiles a cell one statement at a time."""
    steps = [
        step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")
    ]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        return _meaning(step.argval) if inspect.iscode(step.argval) else repr(step.argval)

    return [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in steps]


@functools.lru_cache(maxsize=4)
def _functions(filename: str, text: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already.
            found = [compile(text, filename, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += filter(inspect.iscode, code.co_consts)
    return found
