"""The stages of a compile for an NVIDIA GPU. Importing this loads MLIR."""

from __future__ import annotations

import re
import shlex
from typing import Any

from tegula import ir
from tegula.backends import llvm
from tegula.backends.gpu.configuration import configure
from tegula.backends.gpu.passes.preconditions import UNCONDITIONAL, preconditions_in
from tegula.backends.gpu.remarks import remarks_in
from tegula.backends.interface import Metadata
from tegula.backends.nvidia import toolchain
from tegula.backends.nvidia.architectures import LANES, MAX_THREADS, Architecture
from tegula.backends.nvidia.chip import NvidiaChip
from tegula.backends.nvidia.long_blocks import cut_long_blocks, is_very_long
from tegula.backends.nvidia.lowering import lower
from tegula.backends.nvidia.occupancy import register_steps
from tegula.backends.nvidia.passes import to_tilegpu
from tegula.backends.nvidia.ptxas_bugs import avoid_ptxas_bugs
from tegula.errors import CompilationError, OutOfResources

# The lowering has already merged, hoisted and dropped what it can, and ptxas does the rest.
_CLEAN_UP = "function(instcombine<no-verify-fixpoint>,simplifycfg,adce,shorten-live-ranges<{}>)"
_LINKING = "nvvm-reflect,function(simplifycfg),cgscc(inline,function(sroa)),globaldce,function(early-cse),"
_SKIPPED = (
    *("separate-const-offset-from-gep", "consthoist", "load-store-vectorizer", "nvptx-tag-invariant-loads"),
    *("mergeicmps", "expand-memcmp", "replace-with-veclib", "partially-inline-libcalls", "objc-arc-contract"),
    *("stack-slot-coloring", "stack-frame-layout"),
    *("livedebugvalues", "removeredundantdebugvalues", "machine-sanmd"),
)
"""Passes of the code generator that find nothing to do in our code, and take a sixth of its time."""
_MOST_BOUNDS = 2
"""On registers, that ptxas gets to try. Each costs another run."""
_NEAR_STEP = 12
"""Tensor cores need their long schedule, so their kernels give up only one register in so many."""
_TOO_FEW_REGISTERS = re.compile(r"Insufficient registers \((\d+)\).*?target of (\d+)", re.S)
_FLUSH_DENORMALS = 'llvm.module_flags [#llvm.mlir.module_flag<override, "nvvm-reflect-ftz", 1 : i32>]'


def _machine(architecture: Architecture) -> Any:
    return llvm.load().Machine(
        "nvptx64-nvidia-cuda", architecture.ptx_target, f"+ptx{architecture.ptx_version}"
    )


def _register_steps(architecture: Architecture, metadata: Metadata) -> dict[int, int]:
    warps = metadata.gpu.threads // LANES
    budget = NvidiaChip.of(architecture).register_budget(warps)
    return register_steps(
        architecture, warps, metadata.shared, min(budget, metadata.options.maxnreg or budget)
    )


def make_tilegpu(architecture: Architecture, module: ir.Module, metadata: Metadata) -> ir.Module:
    options = metadata.options
    if (threads := LANES * options.num_warps) > MAX_THREADS:
        raise OutOfResources(threads, MAX_THREADS, "threads", "Reduce num_warps.")
    file, line = ir.source_line(ir.kernel_of(module))
    metadata.backend["source"] = {"file": file, "line": line}
    configure(module, str(metadata.target), options)
    if options.without_preconditions:
        ir.mark(ir.module_op(module), UNCONDITIONAL)
    to_tilegpu(module)
    ir.verify(module)
    return module


def make_llvm(architecture: Architecture, module: ir.Module, metadata: Metadata) -> str:
    metadata.backend["remarks"] = remarks_in(module)
    metadata.preconditions = preconditions_in(module)
    lowered, called = lower(module, metadata)
    ir.run_pipeline(lowered, "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}")
    libraries = []
    if external := [name for name in called if name not in ("vprintf", "__assertfail")]:
        libraries = [path for _, path in metadata.options.extern_libs] + [toolchain.libdevice()]
    if metadata.options.enable_reflect_ftz:
        flags = ir.parse_module(_FLUSH_DENORMALS)
        ir.Builder(lowered.body).clone(ir.operations_of(flags.body)[0])
    text = ir.to_llvm_ir(lowered, is_verified=True)
    steps = ";".join(map(str, _register_steps(architecture, metadata)))
    pipeline = _LINKING * bool(libraries) + _CLEAN_UP.format(steps)
    try:
        text = llvm.load().optimize(text, _machine(architecture), pipeline, libraries)
    except RuntimeError as error:
        if not metadata.options.extern_libs:
            raise
        raise CompilationError(f"extern_libs cannot be linked: {error}") from None
    if missing := [
        name for name in external if re.search(rf'^declare .*@"?{re.escape(name)}"?\(', text, re.M)
    ]:
        raise CompilationError(f"neither libdevice nor extern_libs has the function {missing[0]}")
    if libraries and not metadata.options.extern_libs:
        # ptxas would write out the rare path of each sine and cosine, for huge arguments.
        text = re.sub(r'(!"llvm.loop.unroll.count", i32) \d+', r"\1 1", text)
    metadata.backend["needed_registers"] = max(map(int, re.findall(r'"tegula.registers"="(\d+)"', text)))
    return text


def make_ptx(architecture: Architecture, text: str, metadata: Metadata) -> str:
    ptx = llvm.load().emit(text, _machine(architecture), True, 1, skipped=_SKIPPED).decode()
    return cut_long_blocks(avoid_ptxas_bugs(ptx))


def _assemble(architecture: Architecture, ptx: str, metadata: Metadata) -> toolchain.Assembled:
    options = metadata.options
    flags = ([] if options.enable_fp_fusion else ["--fmad=false"]) + shlex.split(options.ptx_options or "")
    if is_very_long(ptx) and not options.maxnreg:  # It is all but sure to spill, and two tries are slow.
        return toolchain.assemble(ptx, architecture.processor, ["--minnctapersm=1", *flags])
    assembled = toolchain.assemble(ptx, architecture.processor, flags)
    limit = NvidiaChip.of(architecture).register_budget(metadata.gpu.threads // LANES)
    if assembled.usage["spill_bytes"] and assembled.usage["registers"] < limit and not options.maxnreg:
        # ptxas spills for the sake of occupancy, and once it must spill at all it may drop to 32 registers.
        return toolchain.assemble(ptx, architecture.processor, ["--minnctapersm=1", *flags])
    if ".maxnreg" in ptx or assembled.usage["spill_bytes"]:
        return assembled
    # ptxas also spends registers on a longer schedule, though more resident warps would hide that latency.
    used, steps = assembled.usage["registers"], _register_steps(architecture, metadata).items()
    needed = used - used // _NEAR_STEP if "mma" in ptx else metadata.backend.get("needed_registers", limit)
    for blocks in [blocks for step, blocks in steps if needed <= step < used][:_MOST_BOUNDS]:
        try:
            tighter = toolchain.assemble(ptx, architecture.processor, [f"--minnctapersm={blocks}", *flags])
        except CompilationError as error:
            if not _TOO_FEW_REGISTERS.search(str(error)):
                raise
            continue  # One wgmma needs more.
        if not tighter.usage["spill_bytes"] and tighter.warnings == assembled.warnings:
            return tighter
    return assembled


def make_cubin(architecture: Architecture, ptx: str, metadata: Metadata) -> bytes:
    try:
        assembled = _assemble(architecture, ptx, metadata)
    except CompilationError as error:
        if short := _TOO_FEW_REGISTERS.search(str(error)):
            advice = "Raise maxnreg, or reduce the block sizes or num_warps."
            raise OutOfResources(int(short[2]), int(short[1]), "registers", advice) from None
        raise
    metadata.backend |= assembled.usage
    found = [("serialised wgmma", warning) for warning in assembled.warnings]
    if spilled := assembled.usage["spill_bytes"]:
        found.append(("spill", f"each thread spills {spilled} bytes; use smaller tiles or more warps"))
    source = metadata.backend.get("source", {"file": "", "line": 0})
    remarks = metadata.backend.setdefault("remarks", [])
    remarks += ({**source, "kind": kind, "reason": reason} for kind, reason in found)
    return assembled.cubin
