"""Builds operations by name. MLIR's generated Python classes are slow to import and add little here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tegula.ir.loader import Block, Operation, Type, Value, mlir
from tegula.ir.types import bit_width, element_of, is_float, make_type, shape_of

_INT_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
_FLOAT_PREDICATES = [
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
]


def attribute(value: Any) -> Any:
    """A bool, int (as i64), string or sequence of ints as an attribute. Attributes pass through."""
    if isinstance(value, bool):
        return mlir.BoolAttr.get(value)
    if isinstance(value, int):
        return mlir.IntegerAttr.get(make_type("i64"), value)
    if isinstance(value, str):
        return mlir.StringAttr.get(value)
    if isinstance(value, (list, tuple)):
        return mlir.DenseI64ArrayAttr.get(list(value))
    return value


def predicate_of(comparison: Operation) -> str:
    """The predicate of an `arith.cmpi` or `arith.cmpf`, as MLIR prints it."""
    names = _INT_PREDICATES if comparison.name == "arith.cmpi" else _FLOAT_PREDICATES
    return names[comparison.attributes["predicate"].value]


class Builder:
    """Inserts at `point`, giving each new operation `location`. Types may be given as text."""

    def __init__(self, where: Block | Operation, location: Any = None) -> None:
        """Starts at the end of a block, or before an operation and with its location."""
        self.point = mlir.InsertionPoint(where)
        self.location = location or getattr(where, "location", None) or mlir.Location.unknown()
        self._context = mlir.Context.current

    @contextmanager
    def at(self, where: Block | Operation) -> Iterator[None]:
        saved, self.point = self.point, mlir.InsertionPoint(where)
        try:
            yield
        finally:
            self.point = saved

    def create(
        self,
        name: str,
        operands: Sequence[Value] = (),
        results: Sequence[Type | str] = (),
        attributes: Mapping[str, Any] | None = None,
        regions: int = 0,
    ) -> Operation:
        """Any operation. An attribute that is None is left out."""
        dialect = name.partition(".")[0]
        if dialect not in self._context.loaded_dialects:
            self._context.get_dialect_descriptor(dialect)
            self._context.loaded_dialects.add(dialect)
        return mlir.Operation.create(
            name,
            [make_type(result) for result in results],
            operands,
            {key: attribute(value) for key, value in attributes.items() if value is not None}
            if attributes
            else None,
            None,
            regions,
            self.location,
            self.point,
        )

    def op(self, name: str, /, *operands: Value, type: Type | str | None = None, **attributes: Any) -> Value:
        """An operation with one result, by default of its first operand's type."""
        return self.create(name, operands, [operands[0].type if type is None else type], attributes).result

    def constant(self, number: float, type: Type | str) -> Value:
        """A scalar, or a tile or vector filled with one number. Integers wrap to the type's width."""
        type = make_type(type)
        element = element_of(type)
        if is_float(element):
            value = mlir.FloatAttr.get(make_type(element), float(number))
        else:
            half = 1 << (bit_width(element) - 1)
            value = mlir.IntegerAttr.get(make_type(element), (int(number) + half) % (2 * half) - half)
        if shape_of(type):
            value = mlir.DenseElementsAttr.get_splat(type, value)
        return self.op("arith.constant", type=type, value=value)

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        """`arith.cmpf` or `arith.cmpi`, as the operands need."""
        floats = is_float(element_of(left))
        names = _FLOAT_PREDICATES if floats else _INT_PREDICATES
        name = "arith.cmpf" if floats else "arith.cmpi"
        return self.op(name, left, right, type=self.like(left, "i1"), predicate=names.index(predicate))

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.op("arith.select", condition, if_true, if_false, type=if_true.type)

    @staticmethod
    def like(value: Value, element: str) -> Type:
        """The type of `value` with another element."""
        type_ = value.type
        if isinstance(type_, mlir.VectorType):
            return mlir.VectorType.get(list(shape_of(type_)), make_type(element))
        return make_type(element, shape_of(type_), getattr(type_, "encoding", None))

    def add_block(self, region: Any, types: Sequence[Type | str] = ()) -> Block:
        return mlir.Block.create_at_start(region, [make_type(t) for t in types], [self.location] * len(types))

    def for_loop(
        self,
        lower: Value,
        upper: Value,
        step: Value,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
    ) -> list[Value]:
        """An `scf.for`. `body` gets the index and the carried values, and returns the next ones."""
        types = [value.type for value in initial]
        loop = self.create("scf.for", [lower, upper, step, *initial], types, regions=1)
        block = self.add_block(loop.regions[0], [lower.type, *types])
        with self.at(block):
            index, *carried = block.arguments
            self.create("scf.yield", body(index, carried) or ())
        return list(loop.results)

    def while_loop(
        self,
        initial: Sequence[Value],
        test: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value] | None],
    ) -> list[Value]:
        """An `scf.while` whose two regions see the same carried values."""
        types = [value.type for value in initial]
        loop = self.create("scf.while", initial, types, regions=2)
        before, after = (self.add_block(region, types) for region in loop.regions)
        with self.at(before):
            self.create("scf.condition", [test(list(before.arguments)), *before.arguments])
        with self.at(after):
            self.create("scf.yield", body(list(after.arguments)) or ())
        return list(loop.results)

    def open_branches(self) -> tuple[Operation, Block, Block]:
        """A placeholder and two blocks to fill, for an `scf.if` whose result types are not yet known."""
        placeholder = self.create("scf.if", regions=2)
        return placeholder, self.add_block(placeholder.regions[0]), self.add_block(placeholder.regions[1])

    def close_branches(
        self, placeholder: Operation, condition: Value, yielded: Sequence[Sequence[Value]]
    ) -> list[Value]:
        """Replaces the placeholder with an `scf.if` whose branches yield these values."""
        branch = self.create("scf.if", [condition], [value.type for value in yielded[0]], regions=2)
        for old, new, values in zip(placeholder.regions, branch.regions, yielded, strict=True):
            with self.at(old.blocks[0]):
                self.create("scf.yield", values)
            old.blocks[0].append_to(new)
        placeholder.erase()
        return list(branch.results)

    def if_else(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = tuple,
    ) -> list[Value]:
        placeholder, *blocks = self.open_branches()
        yielded = []
        for block, build in zip(blocks, (then, otherwise), strict=True):
            with self.at(block):
                yielded.append(build() or ())
        return self.close_branches(placeholder, condition, yielded)
