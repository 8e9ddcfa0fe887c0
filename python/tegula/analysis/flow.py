"""Where the values of structured control flow come from."""

from __future__ import annotations

from collections.abc import Iterator

from tegula import ir


def forwarded_values(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each (source, destination) along which an `scf` operation hands a value on unchanged."""
    if not op.name.startswith("scf.") or not len(op.regions):
        return
    blocks = [region.blocks[0] for region in op.regions if len(region.blocks)]
    ends = [list(ir.terminator_of(block).operands) for block in blocks]
    results = list(op.results)
    if op.name == "scf.if":
        edges = [(end, results) for end in ends]
    elif op.name == "scf.for":
        carried = list(blocks[0].arguments)[1:]
        edges = [(start, to) for start in (list(op.operands)[3:], ends[0]) for to in (carried, results)]
    else:
        tested, carried = (list(block.arguments) for block in blocks)
        edges = [
            (list(op.operands), tested),
            (ends[1], tested),
            (ends[0][1:], carried),
            (ends[0][1:], results),
        ]
    for sources, destinations in edges:
        yield from zip(sources, destinations, strict=True)
