"""Chooses each product's instruction, and routes its operands through shared memory."""

from __future__ import annotations

import math

from tegula import ir
from tegula.backends.nvidia.configuration import (
    PAIRED,
    RUN,
    Configuration,
    configuration_of,
    remark,
    set_attribute,
)
from tegula.backends.nvidia.layouts.anchors import MMA_K_BYTES, split_warps
from tegula.backends.nvidia.layouts.encoding import buffer_type, contents_of, is_buffer, size_of
from tegula.backends.nvidia.layouts.linear import SharedLayout, cover
from tegula.backends.nvidia.layouts.swizzles import swizzled
from tegula.backends.nvidia.passes.rewriting import (
    PRODUCTS,
    builder_after,
    is_lanewise,
    ops_named,
    replace,
    root_of,
    users_of,
)

_TENSOR_TYPES = {
    ("i8", "i32"),
    *((element, "f32") for element in ("f16", "bf16", "f32", "f8E4M3FN", "f8E5M2")),
}
_RESIDENT_BYTES = 256
"""Of a thread's registers, how much an operand that no loop changes may keep."""


def _group_warps(shape: tuple[int, ...], num_warps: int) -> list[int]:
    rows = min(num_warps, cover(shape[0]) // 16)
    return [rows, num_warps // max(rows, 1)]


def choose_instruction(dot: ir.Operation, configuration: Configuration) -> str:
    a, shape = dot.operands[0], ir.shape_of(dot.result)
    element = ir.element_of(a)
    exact = element == "f32" and ir.attribute_of(dot, "precision") != "tf32"
    shallow = cover(ir.shape_of(a)[-1]) * size_of(element) < MMA_K_BYTES
    if exact or shallow or (element, ir.element_of(dot.result)) not in _TENSOR_TYPES:
        return "fma"
    if configuration.architecture.has_wgmma and len(shape) == 2:
        rows, columns = _group_warps(shape, configuration.num_warps)
        if rows >= 4 and cover(shape[1]) >= (16 if columns == 1 else 64 * columns):
            return "wgmma"
    return "fma" if element.startswith("f8") and not configuration.architecture.has_fp8_mma else "mma"


def _origins(value: ir.Value) -> list[ir.Operation]:
    """The nearest producers that are not elementwise."""
    found, pending, seen = [], [value], set()
    while pending:
        value = pending.pop()
        if value not in seen and ir.shape_of(value) and (op := ir.producer_of(value)) is not None:
            seen.add(value)
            if is_lanewise(op):
                pending += op.operands
            else:
                found.append(op)
    return found


def _is_chained(operand: ir.Value) -> bool:
    return any(op.name in PRODUCTS or op.name == "tilegpu.wait_products" for op in _origins(operand))


class _Stager:
    def __init__(self, configuration: Configuration, by_rows: bool) -> None:
        self._configuration = configuration
        self._by_rows = by_rows
        self._buffers: dict[tuple[ir.Value, int], ir.Value] = {}

    def rewrite(self, dot: ir.Operation) -> None:
        a, b, start = dot.operands
        builder, shape, num_warps = ir.Builder(dot), ir.shape_of(start), self._configuration.num_warps
        instruction = choose_instruction(dot, self._configuration)
        if instruction == "fma":
            result = builder.op(
                "tilegpu.fma", self._stage(dot, a), self._stage(dot, b), start, type=start.type
            )
            if ir.element_of(a) in ("f16", "bf16", "i8") or ir.attribute_of(dot, "precision") == "tf32":
                remark(dot, "no tensor cores", f"they need at least {MMA_K_BYTES} bytes along K")
        elif instruction == "mma":
            warps = split_warps(shape, num_warps, self._by_rows)
            left = a if _is_chained(a) else self._fragments(dot, a, math.prod(warps[:-1]))
            result = builder.op(
                "tilegpu.mma", left, self._fragments(dot, b), start, type=start.type, warps=warps
            )
            if left == a and ir.element_of(a) == "f32":
                # The order of a sum is free, so both operands take K in the order in which results hold it.
                set_attribute(result.owner, PAIRED, True)
        else:
            # Only 16-bit operands may have an axis other than K innermost.
            a_axis, b_axis = (None, None) if size_of(ir.element_of(a)) == 2 else (1, 0)
            operands = a if _is_chained(a) else self._stage(dot, a, a_axis), self._stage(dot, b, b_axis)
            warps = _group_warps(shape, num_warps)
            started = builder.op("tilegpu.wgmma", *operands, start, type=start.type, warps=warps)
            result = builder.op(
                "tilegpu.wait_products", started, *map(root_of, filter(is_buffer, operands)), pending=0
            )
        replace(dot, result)

    def _fragments(self, dot: ir.Operation, value: ir.Value, sharing_warps: int = 0) -> ir.Value:
        buffer, shape = self._stage(dot, value), ir.shape_of(value)
        builder = ir.Builder(dot)
        resident = math.prod(shape) * size_of(ir.element_of(value)) <= _RESIDENT_BYTES * 32 * sharing_warps
        if resident and (written := self._last_step(buffer)).parent != dot.parent:
            builder = builder_after(written, dot)
        return builder.op("tilegpu.read", buffer, type=value.type, origin=[0] * len(shape))

    @staticmethod
    def _last_step(buffer: ir.Value) -> ir.Operation:
        if buffer != root_of(buffer):
            return buffer.owner.operation
        return next(user for user in users_of(buffer) if user.name == "tilegpu.write")

    def _stage(self, dot: ir.Operation, value: ir.Value, axis: int | None = None) -> ir.Value:
        """A buffer that holds `value`, filled where `value` is made, with `axis` (if any) innermost."""
        producer, rank = ir.producer_of(value), len(ir.shape_of(value))
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if (
            producer is not None
            and producer.name == "tile.permute"
            and ir.attribute_of(producer, "order") == swap
        ):
            buffer = self._stage(dot, producer.operands[0], None if axis is None else swap[axis])
            element, layout = contents_of(buffer)
            builder = builder_after(self._last_step(buffer), dot)
            return builder.op("tilegpu.transpose", buffer, type=buffer_type(element, layout.transposed()))

        if producer is not None and producer.name == "tile.reshape" and min(shape := ir.shape_of(value)) > 1:
            # As when a descriptor has batch axes, and its block is one matrix.
            kept = [i for i, size in enumerate(ir.shape_of(producer.operands[0])) if size > 1]
            if tuple(ir.shape_of(producer.operands[0])[i] for i in kept) == shape:
                buffer = self._stage(dot, producer.operands[0], None if axis is None else kept[axis])
                element, layout = contents_of(buffer)
                type_ = buffer_type(element, SharedLayout(shape, layout.offsets))
                return builder_after(self._last_step(buffer), dot).op("tilegpu.squeeze", buffer, type=type_)

        runs = [ir.attribute_of(op, RUN) for op in _origins(value) if RUN in op.attributes]
        matrix = [i for i, size in enumerate(ir.shape_of(value)) if size > 1][-2:] or [rank - 1]
        natural = runs[0][0] if runs and runs[0][0] in matrix else matrix[-1]
        key = value, natural if axis is None else axis
        if key not in self._buffers:
            element, builder = ir.element_of(value), builder_after(value, dot)
            layout = swizzled(ir.shape_of(value), size_of(element), key[1])
            self._buffers[key] = builder.op("tilegpu.alloc", type=buffer_type(element, layout), slots=1)
            builder.create("tilegpu.write", [self._buffers[key], value])
            if key[1] != natural:
                remark(dot, "transposed operand", f"wgmma needs {element} operands to be contiguous along K")
        return self._buffers[key]


def stage_operands(module: ir.Module) -> None:
    dots = ops_named(ir.kernel_of(module), "tile.dot")
    # A product feeds the next one from registers only if each warp holds whole rows.
    stager = _Stager(configuration_of(module), by_rows=any(_is_chained(dot.operands[0]) for dot in dots))
    for dot in dots:
        stager.rewrite(dot)
