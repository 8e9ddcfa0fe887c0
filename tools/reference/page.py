"""Puts the page together."""

from __future__ import annotations

import ast
import inspect
import operator
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tegula.language as tl
from tegula.language.extra import libdevice
from tegula.language.extra.catalogue import BY_SYMBOL
from tegula.language.tracing import is_builtin
from tools.reference import examples
from tools.reference.running import SECTIONS, Example

PATH = Path(__file__).parents[2] / "docs" / "reference.md"
EXAMPLES = [example for section in SECTIONS for example in section.examples]

_OPENING = """\
<!-- Written by `python -m tools.reference`. Edit the docstrings, or tools/reference/examples.py. -->

# Reference of `tl`

Every function of `tegula.language`. [The language](language.md) has the rules for types and control flow.

Each example is the body of a kernel, below any helper that it needs. The tests run it as one program
with `debug=True`. The examples share [four names](../tools/reference/running.py):

| name | meaning |
|---|---|
| `ints` | a pointer to the eight int32 values from 10 to 17 |
| `matrix` | a pointer to a 4x4 fp32 array of the values from 0 to 15 |
| `tile(values, dtype=None)` | a tile of these values, by default int32 or fp32 |
| `expect(x, values)` | fails unless `x` has this shape and these values, to three decimal places |
"""
_LIBDEVICE = """\
## libdevice

`tl.extra.libdevice` works on every target.
[Math functions](math.md) says how a call is typed, and gives the errors.
"""
# Kernels get these from other functions, and never call their constructors.
_NEVER_CONSTRUCTED = (
    "PropagateNan",
    "const",
    "constexpr_type",
    "tensor",
    "tensor_descriptor",
    "tensor_descriptor_type",
)


def public_names() -> list[str]:
    """All that is callable in `tl`, but for libdevice."""
    names = [name for name in tl.__all__ if callable(getattr(tl, name))]
    for path in ("target_info", "extra.cuda"):
        module = find(path)
        names += [
            f"{path}.{name}"
            for name, each in vars(module).items()
            if is_builtin(each) and each.__module__ == module.__name__
        ]
    return names


def find(name: str) -> Any:
    return operator.attrgetter(name)(tl)


def libdevice_functions() -> dict[str, Any]:
    return {name: each for name, each in vars(libdevice).items() if not name.startswith("_")}


def _default(value: Any) -> str:
    if isinstance(value, tl.dtype):
        return "tl." + next(name for name in tl.__all__ if getattr(tl, name) is value)
    if isinstance(value, tl.PropagateNan):
        return f"tl.PropagateNan.{value.name}"
    return repr(value).replace("'", '"')


def _parameters(function: Any) -> str:
    """Without the annotations, which nearly all say `Any`."""
    spelt = []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and not each.name.startswith("_"):
            if each.kind == each.KEYWORD_ONLY and not any(text.startswith("*") for text in spelt):
                spelt.append("*")
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            spelt.append(
                stars + each.name + ("" if each.default is each.empty else f"={_default(each.default)}")
            )
    return ", ".join(spelt)


def code_of(example: Example) -> str:
    """The helpers that it names, then its body, or the whole kernel if a parameter is annotated."""
    source = inspect.getsource(example.kernel)
    header, *body = source[source.index("def _(") :].splitlines(keepends=True)
    code = textwrap.dedent("".join(body))
    if example.kernel.__annotations__:
        code = "@tegula.jit\n" + header.replace("def _", "def kernel") + "".join(body)
    lines = inspect.getsource(examples).splitlines(keepends=True)
    helpers = [
        "".join(lines[node.decorator_list[0].lineno - 1 : node.end_lineno])
        for node in _HELPERS
        if re.search(rf"\b{node.name}\b", code)
    ]
    return "\n\n".join([*helpers, code])


_HELPERS = [
    node
    for node in ast.parse(inspect.getsource(examples)).body
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name != "_"
]


def _block(example: Example) -> str:
    printed = f"# Prints: {example.prints}\n" if example.prints else ""
    return f"```py\n{code_of(example)}{printed}```\n"


def _entry(example: Example) -> Iterator[str]:
    name, thing = example.name, find(example.name)
    yield f"### {name}\n"
    if name not in _NEVER_CONSTRUCTED:
        is_method = getattr(tl.tensor, name, None) is thing
        yield f"`tl.{name}({_parameters(thing)})`" + (", also a method of tiles\n" if is_method else "\n")
    yield f"{inspect.getdoc(thing)}\n"
    if thing is tl.tensor_descriptor:
        methods = {name: each for name, each in vars(thing).items() if is_builtin(each)}
        rows = (f"| `{name}({_parameters(each)})` | {each.__doc__} |\n" for name, each in methods.items())
        yield "| method | meaning |\n|---|---|\n" + "".join(rows)
    yield _block(example)


def _libdevice_row(name: str, function: Any) -> str:
    overloads = [
        f"{', '.join(each.parameters)} → {each.result}" for each in BY_SYMBOL.values() if each.name == name
    ]
    if name in ("isnan", "isinf", "finitef", "isfinited"):  # C's integer is cast.
        overloads = [each.replace("→ i32", "→ bool") for each in overloads]
    return f"| `{name}` | {function.__doc__} | {'; '.join(overloads)} |\n"


def _index() -> str:
    rows = [
        f"| {section.title} | "
        + ", ".join(f"[`{each.name}`](#{each.name.lower().replace('.', '')})" for each in section.examples)
        for section in SECTIONS
    ]
    rows.append("| CUDA's math library | [`extra.libdevice`](#libdevice)")
    return "| subject | names |\n|---|---|\n" + "".join(f"{row} |\n" for row in rows)


def write_page() -> str:
    parts = [_OPENING, _index()]
    for section in SECTIONS:
        parts.append(f"## {section.title}\n")
        if section.introduction:
            parts.append(f"{inspect.cleandoc(section.introduction)}\n")
        parts += (part for example in section.examples for part in _entry(example))
    rows = (_libdevice_row(name, function) for name, function in libdevice_functions().items())
    parts += (
        _LIBDEVICE,
        _block(examples.LIBDEVICE),
        "| name | result | types |\n|---|---|---|\n" + "".join(rows),
    )
    return "\n".join(parts)
