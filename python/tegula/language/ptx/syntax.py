"""Splits assembly into statements, and reads its constants."""

from __future__ import annotations

import ast
import operator
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from tegula.errors import CompilationError

NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ESCAPE = re.compile(r"\$(?:(\$)|\{(\d+)(?::r)?\}|\{:uid\})")
_STATEMENT = re.compile(rf"\s*([{{}}]|{NAME}\s*:(?!:)|[^;]*;|.+)", re.DOTALL)
_HEX_FLOAT = r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}"
_LITERAL = re.compile(rf"({_HEX_FLOAT})|0[xX]\w+|[\d.]+[eE][-+]?\d+|[\w.]+")
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: a / b if isinstance(a * b, float) else abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def statements(text: str) -> Iterator[str]:
    """Each brace, label, directive and instruction, with its last mark. An operand is spelt `$0`."""
    text = _ESCAPE.sub(lambda match: match[1] or (f"${match[2]}" if match[2] else "0"), text)
    for match in _STATEMENT.finditer(_COMMENT.sub(" ", text)):
        if (statement := " ".join(match[1].split())) not in ("", ";"):
            yield statement


def split_list(text: str) -> list[str]:
    """At the commas that no bracket encloses."""
    return [item.strip() for item in re.findall(r"(?:\{[^}]*\}|\[[^]]*\]|[^,])+", text)]


def exact_bits(text: str) -> int | None:
    """Those of a float that is written as 0f3F800000, or in 64 bits with 0d."""
    return int(text[2:], 16) if re.fullmatch(_HEX_FLOAT, text) else None


def constant(text: str) -> int | float:
    """The value of a literal, or of C's arithmetic on literals."""
    try:
        return _evaluate(ast.parse(_LITERAL.sub(_in_python, text), mode="eval").body)
    except (SyntaxError, ArithmeticError, TypeError, ValueError, KeyError):
        raise CompilationError(f"`{text}` is neither a register nor a constant") from None


def _in_python(literal: re.Match[str]) -> str:
    """A float that is given by its bits becomes a string, since it may be infinite."""
    if literal[1]:
        data = bytes.fromhex(literal[1][2:])
        return repr(repr(struct.unpack(">f" if len(data) == 4 else ">d", data)[0]))
    text = literal[0].removesuffix("U")
    return f"0o{text}" if re.fullmatch(r"0\d+", text) else text


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    if not isinstance(node, ast.Constant) or not isinstance(node.value, (int, float, str)):
        raise ValueError
    return float(node.value) if isinstance(node.value, str) else node.value
