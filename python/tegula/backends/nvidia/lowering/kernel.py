"""The state of one kernel's lowering, which every rule receives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tegula import ir
from tegula.backends.gpu.configuration import Partition, blocks_of, is_dependent, partition_of, partitions_in
from tegula.backends.gpu.layouts.algebra import log2
from tegula.backends.gpu.layouts.encoding import LayoutReader
from tegula.backends.gpu.layouts.linear import RegisterLayout
from tegula.backends.gpu.marks import OFFSET, SHARED
from tegula.backends.gpu.remarks import user_line
from tegula.backends.interface import Metadata
from tegula.backends.launches import GpuLaunch
from tegula.backends.nvidia.architectures import LANES
from tegula.backends.nvidia.chip import architecture_of
from tegula.backends.nvidia.lowering.emitter import Attributes, Reg, call_attributes, quoted
from tegula.backends.nvidia.lowering.scalars import Scalars, register_type, width_of
from tegula.backends.nvidia.lowering.tensor_maps import TensorMaps
from tegula.errors import CompilationError

Tile = dict[int, Reg]
"""One thread's part of a value, by register. A scalar, or a buffer's address, is register 0."""
Rule = Callable[..., Tile | list[Tile] | None]
"""Takes the `GpuKernel` and the operation, and returns the tiles of its results."""
Rules = dict[type[ir.Operation], Rule]

_SHARED_SYMBOL = "tegula$shared"
_TENSOR_MAP = "!llvm.ptr {llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"


def type_of(value: ir.Value) -> str:
    return register_type(ir.element_of(value))


class GpuKernel:
    tensor_memory: Reg
    """The address of the block's first column there, once it has reserved some."""

    def __init__(self, module: ir.Module, metadata: Metadata, rules: Rules) -> None:
        self.metadata = metadata
        self._source, self._rules = ir.kernel_of(module), rules
        self.architecture = architecture_of(self._source)
        self.uses_tensor_memory = any(
            isinstance(op, ir.UseTMemOp) for op in ir.operations_of(self._source.body)
        )
        fuses = metadata.options.enable_fp_fusion
        self.contraction: Attributes = (("fastmathFlags", "#llvm.fastmath<contract>"),) if fuses else ()
        self.tiles: dict[ir.Value, Tile] = {}
        self.unemitted: list[ir.Value] = []
        """The results of the present block since its last loop or branch, perhaps not yet emitted."""
        self.called: dict[str, str] = {}
        """The declaration of each function that the kernel calls."""
        self._declared: dict[str, str] = {}
        self._locations: dict[Any, Any] = {}
        self.tensor_maps, self.blocks = TensorMaps(self._source), blocks_of(self._source)
        self.is_paired = any(op.paired for op in ir.find(self._source, ir.TCMMAOp))
        metadata.launch = launch = GpuLaunch(
            threads=partition_of(self._source).num_threads,
            shared_bytes=ir.attribute_of(ir.module_op(module), SHARED),
            tensor_maps=tuple(self.tensor_maps.passed),
            scratch_bytes=self.tensor_maps.scratch_bytes * self.blocks,
            has_fault_record=metadata.options.debug and bool(ir.find(self._source, ir.AssertOp)),
            cooperative=metadata.options.launch_cooperative_grid,
            cluster=(self.blocks, 1, 1),
            dependent=is_dependent(self._source),
        )

        self._arguments = list(self._source.body.arguments)
        passed = [f"i{max(8, width_of(type_of(argument)))}" for argument in self._arguments]
        passed += [_TENSOR_MAP] * len(launch.tensor_maps)
        passed += ["i64"] * (bool(launch.scratch_bytes) + launch.has_fault_record)
        self._module, entry = self._skeleton(passed)
        self.code = Scalars(entry, self._location(self._source))
        self.enter(partition_of(self._source))
        self.parameters = [
            self.code.argument(v, t.split()[0]) for v, t in zip(entry.arguments, passed, strict=True)
        ]
        self.hidden_parameters = self.parameters[len(self._arguments) :]

    def _skeleton(self, parameters: list[str]) -> tuple[ir.Module, ir.Block]:
        limit = self.metadata.options.maxnreg
        if any(each.registers for each in partitions_in(self._source)):
            limit = starting_registers(self._source)
        attributes = f"nvvm.kernel, nvvm.reqntid = array<i32: {self.metadata.gpu.threads}>"
        attributes += f", nvvm.maxnreg = {limit} : i32" if limit else ""
        attributes += f", nvvm.cluster_dim = array<i32: {self.blocks}, 1, 1>" if self.blocks > 1 else ""
        signature = ", ".join(f"%p{i}: {each}" for i, each in enumerate(parameters))
        module = ir.parse_module(f"""
            llvm.func @{self.metadata.name}({signature}) attributes {{{attributes}}} {{ llvm.return }}
            llvm.mlir.global external @{_SHARED_SYMBOL}() {{addr_space = 3 : i32, alignment = 1024 : i64}}
                : !llvm.array<0 x i8>
        """)
        function = ir.operations_of(module.body)[0]
        ir.module_op(module).raw.location = function.raw.location = self._location(self._source)
        ir.operations_of(function.blocks[0])[-1].erase()
        return module, function.blocks[0]

    def lower(self) -> ir.Module:
        code = self.code
        for argument, passed in zip(self._arguments, self.parameters, strict=False):
            type = type_of(argument)
            self.tiles[argument] = {
                0: code.compare("ne", passed, 0) if type == "i1" else code.bitcast(passed, type)
            }
        self.lower_block(self._source.body)
        code.effect("llvm.return", None)
        declarations = ir.parse_module("\n".join(self._declared.values()))
        for declaration in ir.operations_of(declarations.body):
            declaration.raw.location = ir.mlir.Location.unknown()
            ir.Builder(self._module.body).clone(declaration)
        return self._module

    def lower_block(self, block: ir.Block) -> list[Tile]:
        """Returns what its terminator hands on."""
        *ops, _ = ir.operations_of(block)
        outer, self.unemitted = self.unemitted, []
        for op in ops:
            if (rule := self._rules.get(type(op))) is None:
                file, line = ir.source_line(op)
                raise CompilationError(f"{file}:{line}: the NVIDIA back end cannot compile {op.NAME}")
            self.code.location = self._location(op)
            made, results = rule(self, op), op.results
            self.tiles.update(zip(results, [made] if isinstance(made, dict) else made or (), strict=False))
            self.unemitted += results
        self.unemitted = outer
        return self.tiles_of(ir.terminator_of(block).values)

    def tiles_of(self, values: Iterable[ir.Value]) -> list[Tile]:
        return [self.tiles[value] for value in values]

    def scalar(self, value: ir.Value) -> Reg:
        """The register of a scalar, or of a buffer's address."""
        return self.tiles[value][0]

    def _location(self, op: ir.Operation) -> Any:
        location = op.location
        if location not in self._locations:
            file, line = user_line(op)
            # ptxas takes neither escapes nor anything but ASCII in a file's name.
            self._locations[location] = ir.mlir.Location.file(re.sub(r'[^ -~]|["\\]', "_", file), line, 0)
        return self._locations[location]

    # Declarations.

    def call(self, symbol: str, type: str, *operands: Reg, is_pure: bool = True) -> Reg:
        """`type` is empty for a function that returns nothing."""
        name = "@" + quoted(symbol)
        declaration = f"llvm.func {name}({', '.join(each.type for each in operands)}) -> ({type})"
        self._declared[symbol] = declaration
        if self.called.setdefault(symbol, declaration) != declaration:
            raise CompilationError(f"the function {symbol} is called with two different signatures")
        emit = self.code.pure if is_pure else self.code.effect
        return emit(
            "llvm.call", type, *operands, attributes=(("callee", name), *call_attributes(len(operands)))
        )

    def text(self, content: str) -> Reg:
        """The generic address of a C string."""
        name = f"tegula$text{len(self._declared)}"
        self._declared[name] = (
            f"llvm.mlir.global internal constant @{name}({quoted(content + chr(0))}) {{addr_space = 1 : i32}}"
        )
        address = self.code.pure(
            "llvm.mlir.addressof", "!llvm.ptr<1>", attributes=(("global_name", f"@{name}"),)
        )
        return self.code.pure("llvm.addrspacecast", "!llvm.ptr", address)

    # Where this thread is.

    def special(self, name: str) -> Reg:
        return self.code.pure(f"nvvm.read.ptx.sreg.{name}", "i32")

    def program_id(self, axis: int) -> Reg:
        return self.special(f"{'clusterid' if self.blocks > 1 else 'ctaid'}.{'xyz'[axis]}")

    def num_programs(self, axis: int) -> Reg:
        return self.special(f"{'nclusterid' if self.blocks > 1 else 'nctaid'}.{'xyz'[axis]}")

    def block_id(self) -> Reg:
        return self.special("cluster.ctarank")

    def in_block(self, block: Reg | int, address: Reg) -> Reg:
        """The same place in the shared memory of a block of the cluster."""
        block = self.code.constant(block) if isinstance(block, int) else block
        mapped = self.code.instruction("mapa.shared::cluster.u32", "i32", address.base or address, block)
        return self.code.add(mapped, address.addend)

    def enter(self, partition: Partition) -> None:
        """From here on, only these warps run the code, and `thread` counts from their first."""
        self.partition, self.layout_of = partition, LayoutReader(partition)
        self.thread = self.code.add(self.special("tid.x"), -LANES * partition.first_warp)

    def uniform_warp(self) -> Reg:
        """The warp's number, by way of a shuffle, which lets ptxas keep it in a uniform register."""
        return self.code.shuffle(
            "idx", self.code.bitwise("lshr", self.thread, log2(LANES)), self.code.constant(0)
        )

    def thread_bit(self, layout: RegisterLayout, basis: int) -> Reg:
        """Whether this thread's elements have a bit of the position set."""
        return self.code.compare(
            "ne", self.code.bitwise("and", self.thread, 1 << layout.threads.index(basis)), 0
        )

    def coordinate(self, layout: RegisterLayout, register: int, axis: int) -> Reg:
        return self.code.add(
            self._thread_coordinate(layout, axis), layout.positions.coordinate(register, axis)
        )

    def _thread_coordinate(self, layout: RegisterLayout, axis: int) -> Reg:
        return self.code.linear(
            self.thread, [layout.positions.coordinate(basis, axis) for basis in layout.threads]
        )

    def flat_index(self, layout: RegisterLayout, register: int, strides: Sequence[int]) -> Reg:
        total = self.code.constant(0)
        for axis, stride in enumerate(strides):
            total = self.code.add(total, self.code.mul(self.coordinate(layout, register, axis), stride))
        return total

    def is_inside(self, layout: RegisterLayout, register: int, axes: Sequence[int] | None = None) -> Reg:
        """Whether an element is real, and not padding."""
        code, where = self.code, layout.positions
        inside = code.constant(1, "i1")
        for axis in where.padded_axes if axes is None else axes:
            room = layout.shape[axis] - where.coordinate(register, axis)
            if room <= 0:
                return code.constant(0, "i1")
            if where.coordinate(layout.thread_mask, axis) >= room:
                inside = code.both(inside, code.compare("ult", self._thread_coordinate(layout, axis), room))
        return inside

    def is_owner(self, layout: RegisterLayout) -> Reg:
        """True in just one of the threads that hold the same elements."""
        if not layout.copy_mask:
            return self.code.constant(1, "i1")
        return self.code.compare("eq", self.code.bitwise("and", self.thread, layout.copy_mask), 0)

    def shared_address(self, op: ir.SharedAllocation) -> Reg:
        """Of an allocation."""
        symbol = self.code.pure(
            "llvm.mlir.addressof", "!llvm.ptr<3>", attributes=(("global_name", f"@{_SHARED_SYMBOL}"),)
        )
        return self.code.add(self.code.pure("llvm.ptrtoint", "i32", symbol), ir.attribute_of(op, OFFSET)[0])

    def guarded(
        self, condition: Reg, text: str, outputs: Sequence[str], *inputs: Reg, otherwise: Sequence[Reg] = ()
    ) -> list[Reg]:
        """One instruction that runs only where `condition` holds."""
        if condition.number == 1:
            return self.code.assembly(text, outputs, *inputs)
        return self.code.assembly(
            f"@${len(outputs) + len(inputs)} {text}", outputs, *inputs, condition, tied=otherwise
        )


def starting_registers(kernel: ir.FuncOp) -> int:
    """Of each thread, in a kernel whose partitions pass registers on. They come in eights."""
    return partition_of(kernel).registers // 8 * 8


def split_address(address: Reg, operand: int) -> tuple[Reg, str]:
    """The register of an address, and the address as an instruction spells it."""
    if address.base is None or not 0 < abs(address.addend) < 1 << 23:
        return address, f"[${operand}]"
    return address.base, f"[${operand}+{address.addend}]"
