"""Emits the `llvm` and `nvvm` dialects, on demand.

A pure operation is only a node until something with an effect needs it. So the addresses of all but
the first element of a vector are never emitted, equal expressions are emitted once, and each lands in
the outermost loop that its operands allow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tegula import ir

Attributes = tuple[tuple[str, str], ...]
"""Names, and values in MLIR's spelling."""

_CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "f16": "h",
    "bf16": "h",
    "i32": "r",
    "f32": "f",
    "i64": "l",
    "f64": "d",
}


class _Scope:
    """A function, loop or branch, while its code is being emitted."""

    def __init__(self, parent: _Scope | None, block: ir.Block, is_branch: bool) -> None:
        self.depth: int = parent.depth + 1 if parent else 0
        self.floor: _Scope = parent.floor if parent and not is_branch else self
        """The outermost scope that its code may move to: none leaves a branch."""
        self.block = ir.address_of(block)
        """The last of its own. While an inner scope is open, that ends in the jump into it."""
        self.is_open = True


class Reg:
    """A value in one thread."""

    __slots__ = (
        "addend",
        "attributes",
        "base",
        "floor",
        "home",
        "location",
        "name",
        "number",
        "ones",
        "operands",
        "type",
        "value",
    )

    def __init__(
        self, type: str, name: str = "", operands: tuple[Reg, ...] = (), attributes: Attributes = ()
    ):
        self.type = type
        self.name = name
        self.operands = operands
        self.attributes = attributes
        self.number: Any = None
        """Set for a constant."""
        self.base: Reg | None = self
        self.addend = 0
        """An integer is `base + addend`, which lets constants gather in the offsets of addresses."""
        self.ones = -1
        """The bits of an integer that may be set, if it is known not to be negative."""
        self.value: Any = None
        self.home: Any = None
        self.floor: Any = None
        self.location: Any = None


@functools.lru_cache(maxsize=1024)
def quoted(text: str) -> str:
    return (
        '"'
        + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
        + '"'
    )


def call_attributes(count: int) -> Attributes:
    return ("op_bundle_sizes", "array<i32>"), ("operandSegmentSizes", f"array<i32: {count}, 0>")


@functools.lru_cache(maxsize=4096)
def assembly_attributes(text: str, constraints: str) -> Attributes:
    return ("asm_string", quoted(text)), ("constraints", quoted(constraints))


def constraints_of(text: str, outputs: Sequence[str], inputs: Sequence[Reg], tied: int = 0) -> str:
    # Of several instructions, one may write an output before another reads an input: they share no register.
    mark = "=&" if text.count(";") > 1 else "="
    letters = [mark + _CONSTRAINTS[type] for type in outputs] + [_CONSTRAINTS[each.type] for each in inputs]
    return ",".join(letters + [str(i) for i in range(tied)])


def operand_list(start: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(start, start + count)) + "}"


class ThreadEmitter:
    def __init__(self, entry: ir.Block, location: Any) -> None:
        self.location = location
        self._forms = ir.operation_forms()
        self._region = ir.holder_of(entry).raw.regions[0]
        self._root = self._scope = _Scope(None, entry, is_branch=True)
        self._nodes: dict[tuple, Reg] = {}

    @property
    def location(self) -> Any:
        return self._location

    @location.setter
    def location(self, location: Any) -> None:
        self._location, self._place = location, ir.address_of(location)

    def pure(self, name: str, type: str, *operands: Reg, attributes: Attributes = ()) -> Reg:
        key = name, type, operands, attributes
        node, floor = self._nodes.get(key), self._scope.floor
        if node is None:
            node = self._nodes[key] = Reg(type, name, operands, attributes)
            node.floor, node.location = floor if operands else self._root, self._place
        elif not node.floor.is_open:
            node.floor = floor
        return node

    def effect(self, name: str, type: str | None, *operands: Reg, attributes: Attributes = ()) -> Reg:
        """Emitted here and now."""
        value = self._forms[name, type, attributes].append(
            self._scope.block, self._place, self.force(operands), ()
        )
        return self._leaf(value, type) if type else Reg("")

    def assembly(
        self, text: str, outputs: Sequence[str], *inputs: Reg, tied: Sequence[Reg] = (), constraints: str = ""
    ) -> list[Reg]:
        """PTX with an effect. `$0` is the first output; the outputs start as `tied`, if that is given."""
        attributes = assembly_attributes(
            text, constraints or constraints_of(text, outputs, inputs, len(tied))
        )
        type = f"!llvm.struct<({', '.join(outputs)})>" if len(outputs) > 1 else next(iter(outputs), None)
        flags = (("has_side_effects", "unit"),)
        result = self.effect("llvm.inline_asm", type, *inputs, *tied, attributes=attributes + flags)
        if len(outputs) < 2:
            return [result][: len(outputs)]
        return [
            self.pure("llvm.extractvalue", each, result, attributes=(("position", f"array<i64: {i}>"),))
            for i, each in enumerate(outputs)
        ]

    def force(self, nodes: Sequence[Reg]) -> list[int]:
        pending = [node for node in reversed(nodes) if node.home is None or not node.home.is_open]
        while pending:
            node = pending[-1]
            if node.home is not None and node.home.is_open:
                pending.pop()
                continue
            home, waiting = node.floor if node.floor.is_open else self._scope.floor, len(pending)
            for operand in reversed(node.operands):
                if operand.home is None or not operand.home.is_open:
                    pending.append(operand)
                elif operand.home.depth > home.depth:
                    home = operand.home
            if len(pending) == waiting:
                values = [operand.value for operand in node.operands]
                form = self._forms[node.name, node.type, node.attributes]
                node.value = form.append(home.block, node.location, values, ())
                node.home = home
                pending.pop()
        return [node.value for node in nodes]

    def argument(self, value: ir.Value, type: str) -> Reg:
        return self._leaf(ir.address_of(value), type)

    def _leaf(self, value: int, type: str) -> Reg:
        node = Reg(type)
        node.value, node.home = value, self._scope
        return node

    # Control flow.

    def _block(self, carried: Sequence[Reg] = ()) -> ir.Block:
        types = [ir.make_type(each.type) for each in carried]
        return self._region.blocks.append(*types, arg_locs=[self.location] * len(types))

    def _arguments(self, block: ir.Block, like: Sequence[Reg]) -> list[Reg]:
        return [
            self.argument(value, each.type) for value, each in zip(ir.arguments_of(block), like, strict=True)
        ]

    def _end_block(self, name: str, values: list[int], attributes: Attributes, *next: ir.Block) -> None:
        form = self._forms[name, None, attributes]
        form.append(self._scope.block, self._place, values, list(map(ir.address_of, next)))

    def _jump(self, block: ir.Block, passed: Sequence[Reg]) -> None:
        self._end_block("llvm.br", self.force(passed), (), block)

    def _fork(
        self, condition: Reg, yes: ir.Block, to_yes: Sequence[Reg], no: ir.Block, to_no: Sequence[Reg]
    ) -> None:
        sizes = (("operandSegmentSizes", f"array<i32: 1, {len(to_yes)}, {len(to_no)}>"),)
        values = self.force([*to_yes, *to_no, condition])
        self._end_block("llvm.cond_br", values[-1:] + values[:-1], sizes, yes, no)

    @contextmanager
    def _inside(self, block: ir.Block, is_branch: bool) -> Iterator[None]:
        outer, location = self._scope, self.location
        self._scope = _Scope(outer, block, is_branch)
        yield
        self._scope.is_open = False
        self._scope, self.location = outer, location

    def _resume(self, block: ir.Block, like: Sequence[Reg]) -> list[Reg]:
        self._scope.block = ir.address_of(block)
        return self._arguments(block, like)

    def branch(
        self,
        condition: Reg,
        then: Callable[[], Sequence[Reg] | None],
        otherwise: Callable[[], Sequence[Reg]] = tuple,
    ) -> list[Reg]:
        blocks, after = (self._block(), self._block()), None
        self._fork(condition, blocks[0], (), blocks[1], ())
        for block, build in zip(blocks, (then, otherwise), strict=True):
            with self._inside(block, is_branch=True):
                results = build() or ()
                after = after or self._block(results)
                self._jump(after, results)
        assert after is not None
        return self._resume(after, results)

    def repeat(
        self,
        initial: Sequence[Reg],
        body: Callable[[list[Reg]], tuple[Reg, Sequence[Reg]]],
        guard: Reg | None = None,
    ) -> list[Reg]:
        """A loop that tests at its end: `body` returns whether to go on, and the next values."""
        head, after = self._block(initial), self._block(initial)
        if guard is None or guard.number:
            self._jump(head, initial)
        else:
            self._fork(guard, head, initial, after, initial)
        with self._inside(head, is_branch=False):
            again, following = body(self._arguments(head, initial))
            self._fork(again, head, following, after, following)
        return self._resume(after, initial)

    def while_loop(
        self,
        initial: Sequence[Reg],
        test: Callable[[list[Reg]], tuple[Reg, Sequence[Reg]]],
        body: Callable[[list[Reg]], Sequence[Reg]],
    ) -> list[Reg]:
        head = self._block(initial)
        self._jump(head, initial)
        with self._inside(head, is_branch=False):
            goes_on, passed = test(self._arguments(head, initial))
            inner, after = self._block(passed), self._block(passed)
            self._fork(goes_on, inner, passed, after, passed)
            with self._inside(inner, is_branch=False):
                self._jump(head, body(self._arguments(inner, passed)))
        return self._resume(after, passed)
