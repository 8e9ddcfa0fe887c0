"""The slow path beside TMA, and the tests that choose it.

Each thread copies one element at a time, in a rolled loop that takes few instructions and registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from tegula import ir
from tegula.backends.gpu.layouts.encoding import contents_of
from tegula.backends.gpu.layouts.linear import positions
from tegula.backends.nvidia.architectures import MOST_ELEMENTS, PIECE_BYTES, STRIDE_LIMIT
from tegula.backends.nvidia.lowering.emitter import Reg
from tegula.backends.nvidia.lowering.kernel import GpuKernel
from tegula.backends.nvidia.passes.use_tma import Need, tests_on


class MappedView:
    """What a `tilegpu.tensor_map` describes."""

    def __init__(self, kernel: GpuKernel, tensor_map: ir.TensorMapOp) -> None:
        self._kernel, self._code = kernel, kernel.code
        view = tensor_map.maker
        self._base, self._sizes = kernel.scalar(view.base), [kernel.scalar(each) for each in view.sizes]
        self._strides = [kernel.scalar(each) for each in view.strides[:-1]]
        self._size = ir.size_of(ir.pointee_of(ir.element_of(view.base)))
        self._pads_with_nan = tensor_map.padding == "nan"

    def _all(self, conditions: Iterable[Reg]) -> Reg:
        return functools.reduce(self._code.both, conditions, self._code.constant(1, "i1"))

    def fits_map(self) -> Reg:
        code = self._code
        sizes = [code.compare("ult", code.add(each, -1), MOST_ELEMENTS) for each in self._sizes]
        return self._all(sizes + [code.compare("ult", x, STRIDE_LIMIT // self._size) for x in self._strides])


class ViewBlock(MappedView):
    """One block of it."""

    def __init__(self, kernel: GpuKernel, op: ir.MappedBlock) -> None:
        super().__init__(kernel, op.tensor_map)
        self._tests, self._offsets = tests_on(op), [kernel.scalar(each) for each in op.offsets]
        self._buffer, self._memory = kernel.scalar(op.buffer), contents_of(op.buffer)[1]
        self._bits = 8 * self._size
        self._word = f"i{max(16, self._bits)}"

    def suits_tma(self) -> Reg:
        code, column, width = self._code, self._offsets[-1], self._sizes[-1]

        def is_aligned(elements: Reg) -> Reg:
            return code.compare("eq", code.bitwise("and", elements, PIECE_BYTES // self._size - 1), 0)

        end = code.add(code.resize(column, "i64", signed=True), self._memory.shape[-1])
        conditions = {
            Need.VIEW: self.fits_map(),
            Need.ALIGNED: is_aligned(column),
            Need.FORWARD: self._all(code.compare("sge", each, 0) for each in self._offsets),
            Need.WHOLE_PIECES: code.bitwise("or", is_aligned(width), code.compare("sle", end, width)),
        }
        return self._all(condition for need, condition in conditions.items() if need in self._tests)

    def load(self) -> None:
        # Every float type reads all ones as NaN.
        padding = self._code.constant(-1 if self._pads_with_nan else 0, self._word)

        def move(is_own: Reg, is_inside: Reg, shared: Reg, address: Reg) -> None:
            text = f"ld.global.b{self._bits} $0, [$1];"
            (value,) = self._kernel.guarded(is_inside, text, [self._word], address, otherwise=[padding])
            self._kernel.guarded(is_own, f"st.shared.b{self._bits} [$0], $1;", [], shared, value)

        self._each_element(move)

    def store(self) -> None:
        def move(is_own: Reg, is_inside: Reg, shared: Reg, address: Reg) -> None:
            text, zero = f"ld.shared.b{self._bits} $0, [$1];", self._code.constant(0, self._word)
            (value,) = self._kernel.guarded(is_own, text, [self._word], shared, otherwise=[zero])
            self._kernel.guarded(is_inside, f"st.global.b{self._bits} [$0], $1;", [], address, value)

        self._each_element(move)

    def _each_element(self, move: Callable[[Reg, Reg, Reg, Reg], None]) -> None:
        code, where, threads = self._code, positions(self._memory.shape), self._kernel.partition.num_threads

        strides: list[Reg | int] = [*self._strides, 1]

        def step(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            code.assembly('.pragma "nounroll";', [])
            position = code.add(state[0], self._kernel.thread)
            is_own = (
                code.constant(1, "i1")
                if where.count >= threads
                else code.compare("ult", position, where.count)
            )
            is_inside, elements = is_own, code.constant(0, "i64")
            for axis, (offset, size) in enumerate(zip(self._offsets, self._sizes, strict=True)):
                within = code.bitwise(
                    "lshr", code.bitwise("and", position, where.masks[axis]), where.shifts[axis]
                )
                index = code.resize(code.add(offset, within), "i64", signed=True)
                is_inside = self._all(
                    [is_inside, code.compare("sge", index, 0), code.compare("slt", index, size)]
                )
                elements = code.add(elements, code.mul(index, strides[axis]))
            shared = code.add(
                self._buffer, code.linear(position, [x * self._size for x in self._memory.offsets])
            )
            move(is_own, is_inside, shared, code.add(self._base, code.mul(elements, self._size)))
            return code.compare("slt", state[0], where.count - threads), [code.add(state[0], threads)]

        code.repeat([code.constant(0)], step)
        # The barriers around this copy were placed for one that goes through the async proxy.
        code.assembly("fence.proxy.async;", [])
