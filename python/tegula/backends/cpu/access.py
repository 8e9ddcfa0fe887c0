"""Loads and stores of one vector, by the cheapest means that its addresses allow."""

from __future__ import annotations

from typing import Any

from tegula import ir
from tegula.backends.cpu.code import CpuBuilder, vector_type, width_of
from tegula.backends.cpu.lanes import (
    Index,
    LaneValues,
    Linear,
    Patterned,
    Scattered,
    Uniform,
    Varying,
    dense,
    steps,
)

_PAGE_BYTES = 4096
TABLE_SIZE = 16


def active_lanes(code: CpuBuilder, index: Index, mask: LaneValues | None = None) -> ir.Value | None:
    """`mask` as a vector, less the lanes past the tile's end. None if all lanes are active."""
    parts = [] if mask is None else [dense(code, mask, index.width)]
    if index.valid < index.width:
        parts.append(code.numbers([lane < index.valid for lane in range(index.width)], "i1"))
    if index.inside is not None:
        parts.append(index.inside)
    return code.all_of(parts) if parts else None


def _reversed(code: CpuBuilder, vector: Any) -> Any:
    return vector and code.shuffle(vector, vector, range(width_of(vector) - 1, -1, -1))


def _spread_out(code: CpuBuilder, vector: Any, width: int, spread: int) -> ir.Value:
    """Each lane followed by `spread - 1` zeros. None stands for a mask that is all true."""
    vector = vector or code.constant(1, vector_type("i1", width))
    picks = [width if lane % spread else lane // spread for lane in range(spread * width)]
    return code.shuffle(vector, code.constant(0, vector.type), picks)


def _has_masked_moves(code: CpuBuilder, size: int) -> bool:
    return code.machine.vector_bytes == 64 or (code.machine.vector_bytes == 32 and size >= 4)


def _is_constant(mask: ir.Value) -> bool:
    return isinstance(ir.producer_of(mask), ir.ConstantOp)


def _splat_source(vector: ir.Value) -> ir.Value | None:
    op = ir.producer_of(vector)
    return next(iter(op.operands)) if op is not None and op.raw.name == "vector.broadcast" else None


def _is_zero(vector: ir.Value) -> bool:
    """In every bit, which -0.0 is not."""
    return (scalar := _splat_source(vector)) is not None and repr(ir.constant_of(scalar)) in ("0", "0.0")


def _load_with_avx2(code: CpuBuilder, pointer: ir.Value, size: int, mask: ir.Value) -> ir.Value:
    """Integers, with zeros where `mask` is false. Its ands are made on lanes as wide as those.

    LLVM would narrow their operands to 16 bits and widen each result, but cannot see through a fence.
    """
    width = width_of(mask)
    integers, floats = (vector_type(f"{kind}{8 * size}", width) for kind in "if")
    uniform: list[ir.Value] = []
    varying: list[ir.Value] = []
    pending = [mask]
    while pending:
        if isinstance(op := ir.producer_of(part := pending.pop()), ir.AndIOp):
            pending += op.operands
        elif scalar := _splat_source(part):
            uniform.append(scalar)
        else:
            varying.append(code.op(ir.ExtSIOp, part, type=integers))
    # Last, so that neighbouring rows share the rest.
    if uniform:
        varying.append(code.splat(code.resize(code.all_of(uniform), f"i{8 * size}"), width))
    fenced = (code.intrinsic("llvm.arithmetic.fence", [code.bitcast(x, floats)], floats) for x in varying)
    name = f"llvm.x86.avx2.maskload.{'d' if size == 4 else 'q'}{'.256' if size * width == 32 else ''}"
    return code.intrinsic(name, [pointer, code.all_of([code.bitcast(x, integers) for x in fenced])], integers)


def _load_row(
    code: CpuBuilder, pointer: ir.Value, element: str, width: int, mask: Any, other: Any
) -> ir.Value:
    size = ir.size_of(element)
    if mask is None or code.machine.vector_bytes == 64 or _is_constant(mask):
        return code.load(pointer, element, width, mask, other)
    if _has_masked_moves(code, size):
        if size * width not in (16, 32):
            return code.load(pointer, element, width, mask, other)
        vector = code.bitcast(_load_with_avx2(code, pointer, size, mask), vector_type(element, width))
        return vector if other is None or _is_zero(other) else code.select(mask, vector, other)

    def whole() -> list[ir.Value]:
        vector = code.load(pointer, element, width)
        return [code.select(mask, vector, code.constant(0, vector.type) if other is None else other)]

    # The masked load goes lane by lane. On x86, a page that holds an active lane can be read anywhere.
    if code.machine.is_x86:
        in_one_page = code.test(
            "sle", code.rem(code.address(pointer), _PAGE_BYTES), _PAGE_BYTES - size * width
        )
        is_readable = code.all_of([in_one_page, code.any_lane(mask)])
    else:
        is_readable = code.every_lane(mask)
    return code.if_else(is_readable, whole, lambda: [code.load(pointer, element, width, mask, other)])[0]


def _load_spread(code: CpuBuilder, first: ir.Value, element: str, width: int, spread: int) -> ir.Value:
    """Every `spread`th element. The second half is read from a little earlier, to end with the last lane."""
    half, back = width * spread // 2, spread - 1
    low, high = (
        code.load(code.pointer(code.add(first, at * ir.size_of(element))), element, half)
        for at in (0, half - back)
    )
    return code.shuffle(low, high, [at + back * (at >= half) for at in range(0, 2 * half, spread)])


def _store_row(code: CpuBuilder, pointer: ir.Value, vector: ir.Value, mask: Any) -> None:
    """Before AVX-512, a masked store is slow or goes lane by lane, so full vectors go around it."""
    if mask is None or code.machine.vector_bytes == 64 or _is_constant(mask):
        code.store(pointer, vector, mask)
    else:
        code.if_else(
            code.every_lane(mask),
            lambda: code.store(pointer, vector),
            lambda: code.store(pointer, vector, mask),
        )


def _pointers(code: CpuBuilder, address: LaneValues, width: int, origin: ir.Value | None) -> ir.Value:
    if isinstance(address, Scattered):
        return code.step(code.pointer(address.base, origin), address.offsets, f"i{8 * address.scale}")
    if isinstance(address, Linear):
        wide = not isinstance(address.stride, int) or abs(address.stride) * width >= 2**31
        moves = steps(code, address.stride, "i64" if wide else "i32", width)
        return code.step(code.pointer(address.base, origin), moves, "i8")
    return code.pointer(dense(code, address, width), origin)


def _test_steps(code: CpuBuilder, address: LaneValues, size: int, width: int) -> tuple[ir.Value, Any, Any]:
    """The first address, and whether at run time the others follow it in a row, or equal it."""
    if isinstance(address, Scattered) and address.scale == size:
        numbers, step, head = address.offsets, 1, code.lane(address.offsets, 0)
        first = code.add(address.base, code.mul(code.resize(head, "i64"), size))
    else:
        numbers, step = dense(code, address, width), size
        first = head = code.lane(numbers, 0)
    distances = code.sub(numbers, code.splat(head, width))
    in_a_row = code.compare("eq", distances, steps(code, step, ir.element_of(numbers), width))
    return first, code.every_lane(in_a_row), code.every_lane(code.test("eq", distances, 0))


def as_row(code: CpuBuilder, address: LaneValues, size: int, width: int) -> tuple[ir.Value, Any]:
    """The first address, and whether the others follow it in a row: a Python bool, or an i1."""
    if isinstance(address, Uniform):
        return address.value, False
    if isinstance(address, Linear):
        return address.base, code.test("eq", address.stride, size)
    return _test_steps(code, address, size, width)[:2]


def load(
    code: CpuBuilder,
    address: LaneValues,
    element: str,
    index: Index,
    mask: LaneValues | None = None,
    other: LaneValues | None = None,
    origin: ir.Value | None = None,
) -> LaneValues:
    """With `origin`, addresses are offsets into scratch memory, where reading between lanes is harmless."""
    size, width = ir.size_of(element), index.width
    if isinstance(address, Uniform) and mask is None:
        return Uniform(code.load(code.pointer(address.value, origin), element))
    if isinstance(address, Uniform) and isinstance(mask, Uniform) and isinstance(other, Uniform):
        pointer, masked = code.pointer(address.value, origin), [other.value]
        return Uniform(*code.if_else(mask.value, lambda: [code.load(pointer, element)], lambda: masked))

    active = active_lanes(code, index, mask)
    fill = None if mask is None or other is None else dense(code, other, width)

    def row(first: ir.Value, lanes: Any = active, rest: Any = fill) -> list[ir.Value]:
        return [_load_row(code, code.pointer(first, origin), element, width, lanes, rest)]

    def one(first: ir.Value) -> list[ir.Value]:
        def read() -> ir.Value:
            return code.splat(code.load(code.pointer(first, origin), element), width)

        if active is None or fill is None:
            return [read()]
        return code.if_else(
            code.any_lane(active), lambda: [code.select(active, read(), fill)], lambda: [fill]
        )

    def gather() -> list[ir.Value]:
        return [code.load(_pointers(code, address, width, origin), element, width, active, fill)]

    if isinstance(address, Uniform):
        return Varying(*one(address.value))
    if isinstance(address, Patterned) and active is None:
        lowest = min(address.offsets)
        picks = [(offset - lowest) // size for offset in address.offsets]
        if max(picks) < 2 * width and not any(offset % size for offset in address.offsets):
            span = code.load(code.pointer(code.add(address.base, lowest), origin), element, max(picks) + 1)
            return Varying(code.shuffle(span, span, picks))
    if isinstance(address, Linear):
        stride = address.stride if isinstance(address.stride, int) else None
        if stride == size:
            return Varying(*row(address.base, None if origin else active))
        if stride == -size:
            last = code.sub(address.base, size * (width - 1))
            return Varying(_reversed(code, *row(last, _reversed(code, active), _reversed(code, fill))))
        if origin and stride is not None and stride in range(2 * size, 9 * size, size):
            spread = stride // size
            span = code.load(code.pointer(address.base, origin), element, width * spread)
            return Varying(code.shuffle(span, span, range(0, width * spread, spread)))
        if active is None and stride is not None and stride in range(2 * size, 5 * size, size):
            return Varying(_load_spread(code, address.base, element, width, stride // size))
        if stride in (2 * size, 4 * size) and _has_masked_moves(code, size):
            spread = stride // size
            lanes, rest = (
                _spread_out(code, active, width, spread),
                fill and _spread_out(code, fill, width, spread),
            )
            span = code.load(code.pointer(address.base), element, width * spread, lanes, rest)
            return Varying(code.shuffle(span, span, range(0, width * spread, spread)))
        return Varying(*gather())
    first, in_a_row, equal = _test_steps(code, address, size, width)
    return Varying(
        *code.if_else(in_a_row, lambda: row(first), lambda: code.if_else(equal, lambda: one(first), gather))
    )


def look_up(code: CpuBuilder, address: Scattered, element: str, index: Index) -> LaneValues:
    """A load whose offsets are all below `TABLE_SIZE`. x86 picks those from registers."""
    width, offsets = index.width, address.offsets
    fills_a_register = 4 * width == code.machine.vector_bytes >= 32 and active_lanes(code, index) is None
    if not fills_a_register or address.scale != 4 or ir.size_of(element) != 4:
        return load(code, address, element, index)

    def from_registers() -> list[ir.Value]:
        floats, picks = vector_type("f32", width), code.resize(offsets, "i32")
        name = "llvm.x86.avx2.permps" if width == 8 else "llvm.x86.avx512.permvar.sf.512"
        found, *high = (
            code.intrinsic(
                name, [code.load(code.pointer(code.add(address.base, 4 * at)), "f32", width), picks], floats
            )
            for at in range(0, TABLE_SIZE, width)
        )
        found = code.select(code.test("slt", picks, width), found, *high) if high else found
        return [code.bitcast(found, vector_type(element, width))]

    # The table may be shorter, but its page can be read anywhere.
    in_one_page = code.test("sle", code.rem(address.base, _PAGE_BYTES), _PAGE_BYTES - 4 * TABLE_SIZE)
    return Varying(
        *code.if_else(
            in_one_page,
            from_registers,
            lambda: [code.load(_pointers(code, address, width, None), element, width)],
        )
    )


def store(
    code: CpuBuilder,
    address: LaneValues,
    value: LaneValues,
    index: Index,
    mask: LaneValues | None = None,
    origin: ir.Value | None = None,
) -> None:
    vector, active = dense(code, value, index.width), active_lanes(code, index, mask)
    size, width = ir.size_of(ir.element_of(vector)), index.width
    if not width:
        pointer = code.pointer(dense(code, address, 0), origin)
        code.choose(True if active is None else active, lambda: code.store(pointer, vector))
        return

    def row(first: ir.Value, values: ir.Value = vector, lanes: Any = active) -> None:
        _store_row(code, code.pointer(first, origin), values, lanes)

    def scatter() -> None:
        code.store(_pointers(code, address, width, origin), vector, active)

    stride = address.stride if isinstance(address, Linear) and isinstance(address.stride, int) else None
    if isinstance(address, (Scattered, Varying)):
        first, in_a_row, _ = _test_steps(code, address, size, width)
        code.if_else(in_a_row, lambda: row(first), scatter)
    elif not isinstance(address, Linear) or stride is None:
        scatter()
    elif stride == size:
        row(address.base)
    elif stride == -size:
        row(code.sub(address.base, size * (width - 1)), _reversed(code, vector), _reversed(code, active))
    elif stride in (2 * size, 4 * size) and _has_masked_moves(code, size):
        row(address.base, *(_spread_out(code, x, width, stride // size) for x in (vector, active)))
    else:
        scatter()


def add(
    code: CpuBuilder, address: LaneValues, value: LaneValues, index: Index, mask: LaneValues | None
) -> None:
    """Adds floats of 32 or 64 bits to memory. Lanes may share an address."""
    vector, width = dense(code, value, index.width), index.width
    element = ir.element_of(vector)

    def together(address: LaneValues) -> None:
        old = load(code, address, element, index, mask, Uniform(code.constant(0, element)))
        total = code.op(ir.AddFOp, dense(code, old, width), vector)
        store(code, address, Varying(total) if width else Uniform(total), index, mask)

    def one_by_one() -> None:
        addresses, active = dense(code, address, width), active_lanes(code, index, mask)

        def add_lane(lane: Any, _: object) -> None:
            def update() -> None:
                pointer = code.pointer(code.lane(addresses, lane))
                code.store(pointer, code.op(ir.AddFOp, code.load(pointer, element), code.lane(vector, lane)))

            code.choose(True if active is None else code.lane(active, lane), update)

        code.for_loop(code.integer(0), code.integer(width), code.integer(1), [], add_lane)

    if not width or (isinstance(address, Linear) and isinstance(address.stride, int) and address.stride):
        together(address)
    elif isinstance(address, (Scattered, Varying)):
        size = ir.size_of(element)
        first, in_a_row, _ = _test_steps(code, address, size, width)
        code.if_else(in_a_row, lambda: together(Linear(first, size)), one_by_one)
    else:
        one_by_one()


def stream(
    code: CpuBuilder,
    address: LaneValues,
    value: LaneValues,
    index: Index,
    mask: LaneValues | None,
    wanted: ir.Value,
) -> None:
    """Like `store`, but around the caches if that is `wanted` and the vector is whole and aligned."""
    vector = dense(code, value, index.width)
    size = ir.size_of(ir.element_of(vector))
    whole = size * index.width
    if not isinstance(address, Linear) or address.stride != size or index.valid < index.width or whole < 16:
        store(code, address, value, index, mask)
        return

    def is_aligned(alignment: int) -> ir.Value:
        return code.test("eq", code.rem(address.base, alignment), 0)

    def around_caches() -> None:
        pointer = code.pointer(address.base)
        code.choose(
            whole == 16 or is_aligned(whole),
            lambda: code.stream(pointer, vector, whole),
            lambda: code.stream(pointer, vector, 16),
        )

    conditions = [wanted, is_aligned(16), mask is None or code.every_lane(dense(code, mask, index.width))]
    code.if_else(
        code.all_of(conditions), around_caches, lambda: store(code, address, Varying(vector), index, mask)
    )
