"""Makes each access reach one argument, by a chain of additions and shape operations that can be copied.

    p = x if c else y            tagged = where(c, 0, 1)           an offset, above the argument's position
    load(p + i)             ->   load(x + (tagged >> 12) + i, mask=tagged % 4096 == 0,
                                      other=load(y + (tagged >> 12) + i, mask=tagged % 4096 == 1))

The same chain from another base then finds an element's gradient, and no tape holds an address.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from tegula import ir
from tegula.analysis.effects import ANYWHERE, EffectsAnalysis
from tegula.gradients.reverse.loops import resized, spread
from tegula.gradients.reverse.tracing import refusal

_TAG_BITS = 12
_LINKS = ir.AddPtrOp, ir.ShapeOp, ir.HintOp, ir.PtrCastOp
_CHOOSERS = ir.ControlFlow, ir.SelectOp, ir.ConcatOp, ir.GatherOp
FOREIGN_ADVICE = "pass the arrays themselves, in a tuple if they are many"


class Chain(NamedTuple):
    root: ir.Value
    links: list[ir.Operation]
    """From the root on."""

    @property
    def is_cast(self) -> bool:
        return any(isinstance(link, ir.PtrCastOp) for link in self.links)

    def follow(
        self, builder: ir.Builder, start: ir.Value, add: Callable[[ir.Value, ir.Value], ir.Value]
    ) -> ir.Value:
        """The same steps from another start, of any element type. `add(value, offset)` takes each move."""
        for link in self.links:
            if isinstance(link, ir.AddPtrOp):
                start = add(start, link.offset)
            elif isinstance(link, ir.ShapeOp):
                start = builder.rebuild(
                    link, [start], [builder.like(link.result, ir.element_of(start))]
                ).result
        return start


def chain_of(pointer: ir.Value, roots: Container[ir.Value] = ()) -> Chain:
    links: list[ir.Operation] = []
    while pointer not in roots and isinstance(op := ir.producer_of(pointer), _LINKS):
        links.append(op)
        pointer = next(iter(op.operands))
    return Chain(pointer, links[::-1])


def _is_pointer(value: ir.Value) -> bool:
    return ir.is_pointer(ir.element_of(value))


def separate_pointers(kernel: ir.FuncOp) -> None:
    choosers = ir.find(kernel, _CHOOSERS)
    chosen = [
        (op, value)
        for op in choosers
        for value in (*op.results, *(each for block in op.blocks for each in ir.arguments_of(block)))
        if _is_pointer(value)
    ]
    if not chosen:
        return
    handed = [
        (op, position)
        for op in (*choosers, *ir.find(kernel, (ir.YieldOp, ir.ConditionOp)))
        for position, value in enumerate(op.operands)
        if _is_pointer(value)
    ]
    tags = _Tags(kernel)
    for op, value in chosen:
        tags.decode(op, value)
    for op, position in handed:
        ir.Use(op, position).replace(tags.encode(op, list(op.operands)[position]))
    for access in ir.find(kernel, ir.PointerAccess):
        tags.split(access)


class _Tags:
    def __init__(self, kernel: ir.FuncOp) -> None:
        self._effects, self._arguments = EffectsAnalysis(kernel), ir.arguments_of(kernel.body)
        self._tagged: dict[ir.Value, ir.Value] = {}
        self._choices: dict[ir.Value, list[tuple[ir.Value, ir.Value]]] = {}
        """For a pointer with several origins: a test for each, and the pointer if that holds."""

    def decode(self, op: ir.Operation, value: ir.Value) -> None:
        origins, uses, shape = sorted(self._effects.origins(value)), ir.uses_of(value), ir.shape_of(value)
        if ANYWHERE in origins or any(
            self._arguments[at].type != ir.make_type(ir.element_of(value)) for at in origins
        ):
            raise refusal(
                op,
                "cannot differentiate a choice among pointers that were cast, or made from integers: "
                f"carry an integer offset in their place, and {FOREIGN_ADVICE}",
            )
        value.set_type(ir.make_type("i64", shape))
        builder = ir.Builder.after(value, op)
        offset = builder.op(ir.ShRSIOp, value, builder.constant(_TAG_BITS, value.type))
        tag = builder.op(ir.AndIOp, value, builder.constant((1 << _TAG_BITS) - 1, value.type))
        choices = [
            (
                builder.compare("eq", tag, builder.constant(origin, value.type)),
                builder.op(ir.AddPtrOp, spread(builder, self._arguments[origin], shape), offset),
            )
            for origin in origins
        ]
        pointer = choices[0][1]
        for test, other in choices[1:]:
            pointer = builder.select(test, other, pointer)
        self._tagged[pointer] = value
        if len(choices) > 1:
            self._choices[pointer] = choices
        for use in uses:
            use.replace(pointer)

    def encode(self, user: ir.Operation, pointer: ir.Value) -> ir.Value:
        builder, chain = ir.Builder(user), chain_of(pointer, self._tagged)
        if chain.is_cast:
            raise refusal(
                user, "cannot differentiate a choice among pointers that were cast: carry an offset"
            )

        def add(tagged: ir.Value, offset: ir.Value) -> ir.Value:
            scale = builder.constant(1 << _TAG_BITS, tagged.type)
            return builder.op(
                ir.AddIOp, tagged, builder.op(ir.MulIOp, resized(builder, offset, "i64"), scale)
            )

        if chain.root in self._tagged:
            return chain.follow(builder, self._tagged[chain.root], add)
        if chain.root not in self._arguments:  # The null that stands in on a path which never uses it.
            return builder.constant(0, builder.like(pointer, "i64"))
        return chain.follow(builder, builder.constant(self._arguments.index(chain.root), "i64"), add)

    def split(self, access: ir.PointerAccess) -> None:
        builder, chain = ir.Builder(access), chain_of(access.pointer, self._choices)
        if chain.root not in self._choices:
            return
        if chain.is_cast or isinstance(access, ir.AtomicCASOp):
            raise refusal(
                access, "cannot differentiate this access to one of several arrays: branch around it"
            )
        types = [result.type for result in access.results]
        other = access.other if isinstance(access, ir.LoadOp) else None
        found = [builder.constant(0, each) for each in types] if other is None else [other]
        written = list(access.operands)[1:2] if access.writes else []
        for test, start in self._choices[chain.root]:
            pointer = chain.follow(builder, start, lambda at, offset: builder.op(ir.AddPtrOp, at, offset))
            mask = chain.follow(builder, test, lambda at, offset: at)
            mask = mask if access.mask is None else builder.op(ir.AndIOp, mask, access.mask)
            if isinstance(access, ir.LoadOp):
                found = builder.rebuild(access, [pointer, mask, *found], types).results
            else:
                results = builder.rebuild(access, [pointer, *written, mask], types).results
                found = [builder.select(mask, new, old) for new, old in zip(results, found, strict=True)]
        ir.replace(access, *found)
