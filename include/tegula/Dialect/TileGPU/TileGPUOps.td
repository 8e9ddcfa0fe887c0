#ifndef TEGULA_DIALECT_TILEGPU_TILEGPUOPS_TD
#define TEGULA_DIALECT_TILEGPU_TILEGPUOPS_TD

include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "tegula/Dialect/Tile/TileBase.td"

def TileGPU_Dialect : Dialect {
  let name = "tilegpu";
  let cppNamespace = "::tegula::tilegpu";
  let summary = "Tiles spread over the threads and shared memory of a GPU's block";
  let description = [{
    It adds to the tile dialect, whose ops stay. Layouts are linear maps over GF(2) onto a
    tile's padded shape, whose sizes are powers of two: each input bit has a basis, which is one
    coordinate per axis, and an input maps to the XOR of its set bits' bases.

    The module says what it is compiled for: `tilegpu.target`, `tilegpu.num_warps`, `tilegpu.num_stages`,
    and `tilegpu.num_ctas`, the blocks of a program's cluster.
    It gathers missed fast paths in `tilegpu.remarks`, and what a launch must check in
    `tilegpu.preconditions`, unless it is marked `tilegpu.unconditional`. The marks that passes leave on
    ops are listed in `backends/gpu/marks.py`, and those on NVIDIA's dots in `backends/nvidia/chip.py`.
  }];
  let dependentDialects = ["::tegula::tile::TileDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def TileGPU_LinearAttr : AttrDef<TileGPU_Dialect, "Linear"> {
  let mnemonic = "linear";
  let summary = "which element each register of each thread holds; a zero basis repeats elements";
  let parameters = (ins "::mlir::ArrayAttr":$registers, "::mlir::ArrayAttr":$lanes, "::mlir::ArrayAttr":$warps);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def TileGPU_SharedAttr : AttrDef<TileGPU_Dialect, "Shared"> {
  let mnemonic = "shared";
  let summary = "which element lies at each offset of a buffer; a zero basis leaves gaps";
  let parameters = (ins "::mlir::ArrayAttr":$offsets);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def TileGPU_BufferType : TypeDef<TileGPU_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "a tile in shared memory, filled with zeros to its padded shape";
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
  let genVerifyDecl = 1;
}

def TileGPU_TMemType : TypeDef<TileGPU_Dialect, "TMem"> {
  let mnemonic = "tmem";
  let summary = "a matrix in tensor memory, which only the tensor cores, `tmem_load` and `tmem_store` reach";
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
  let genVerifyDecl = 1;
}

def TileGPU_AnyBuffer : AnyTypeOf<[TileGPU_BufferType, TileGPU_TMemType]>;

def TileGPU_ScratchType : TypeDef<TileGPU_Dialect, "Scratch"> {
  let mnemonic = "scratch";
  let summary = "bytes of shared memory, which each access lays out in its own way";
}

class TileGPU_Op<string mnemonic, list<Trait> traits = []> : Op<TileGPU_Dialect, mnemonic, traits>;

def TileGPU_Reads : MemoryEffects<[MemRead]>;
def TileGPU_Ordered : MemoryEffects<[MemRead, MemWrite]>;
def TileGPU_Count : ConfinedAttr<I64Attr, [IntNonNegative]>;
def TileGPU_Reach : Tile_Keyword<["shared", "all"]>;
def TileGPU_Numbers : Tile_TileOf<[Tile_Number]>;

//===-- Layouts and shared memory ---------------------------------------------------------------===//

def TileGPU_ConvertOp : TileGPU_Op<"convert", [Pure]> {
  let summary = "the same tile in another layout; after `expand-exchanges`, no element leaves its warp";
  let arguments = (ins Tile_Tile:$source);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def TileGPU_FlipOp : TileGPU_Op<"flip", [Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "each element takes the one whose position differs in `bits`, which lie in unpadded axes";
  let arguments = (ins Tile_Tile:$source, TileGPU_Count:$bits);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source `,` $bits attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def TileGPU_AllocOp : TileGPU_Op<"alloc"> {
  let summary = "a ring of `slots` buffers, which lives until its last use";
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$slots);
  let results = (outs Res<TileGPU_AnyBuffer, "", [MemAlloc]>:$result);
  let assemblyFormat = "$slots attr-dict `:` qualified(type($result))";
}

def TileGPU_SlotOp : TileGPU_Op<"slot", [Pure, AllTypesMatch<["ring", "result"]>]> {
  let summary = "one buffer of a ring";
  let arguments = (ins TileGPU_AnyBuffer:$ring, I32:$index);
  let results = (outs TileGPU_AnyBuffer:$result);
  let assemblyFormat = "$ring `[` $index `]` attr-dict `:` qualified(type($result))";
}

def TileGPU_TransposeOp : TileGPU_Op<"transpose", [Pure]> {
  let summary = "the same memory, with the last two axes swapped";
  let arguments = (ins TileGPU_BufferType:$source);
  let results = (outs TileGPU_BufferType:$result);
  let assemblyFormat = "$source attr-dict `:` qualified(type($source)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def TileGPU_SqueezeOp : TileGPU_Op<"squeeze", [Pure]> {
  let summary = "the same memory, with axes of size 1 dropped or added";
  let arguments = (ins TileGPU_BufferType:$source);
  let results = (outs TileGPU_BufferType:$result);
  let assemblyFormat = "$source attr-dict `:` qualified(type($source)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def TileGPU_RearrangeOp : TileGPU_Op<"rearrange", [Pure]> {
  let summary = "the same memory, as the tile that some reshapes and permutations make of it";
  let arguments = (ins TileGPU_BufferType:$source);
  let results = (outs TileGPU_BufferType:$result);
  let assemblyFormat = "$source attr-dict `:` qualified(type($source)) `->` qualified(type($result))";
  let hasVerifier = 1;
}

def TileGPU_WriteOp : TileGPU_Op<"write", [TileGPU_Ordered]> {
  let summary = "fills a buffer from registers";
  let arguments = (ins TileGPU_BufferType:$buffer, TileGPU_Numbers:$value);
  let assemblyFormat = "$buffer `,` $value attr-dict `:` qualified(type($buffer)) `,` type($value)";
  let hasVerifier = 1;
}

def TileGPU_ReadOp : TileGPU_Op<"read", [TileGPU_Reads]> {
  let summary = "the part of a buffer that starts at `origin`, a multiple of the result's padded shape";
  let arguments = (ins TileGPU_BufferType:$buffer, DenseI64ArrayAttr:$origin);
  let results = (outs TileGPU_Numbers:$result);
  let assemblyFormat = "$buffer $origin attr-dict `:` qualified(type($buffer)) `->` type($result)";
  let hasVerifier = 1;
}

def TileGPU_ReadLineOp : TileGPU_Op<"read_line", [TileGPU_Reads]> {
  let summary = "the elements of a buffer that lie at `index` along its last axis, which keeps a size of 1";
  let arguments = (ins TileGPU_BufferType:$buffer, I32:$index);
  let results = (outs TileGPU_Numbers:$result);
  let assemblyFormat = "$buffer `[` $index `]` attr-dict `:` qualified(type($buffer)) `->` type($result)";
  let hasVerifier = 1;
}

def TileGPU_AnyOutsideOp : TileGPU_Op<"any_outside", [TileGPU_Reads]> {
  let summary = "whether a byte of a buffer is below `low` or above `high`; each warp looks at all of them";
  let arguments = (ins TileGPU_BufferType:$buffer, ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<128>]>:$low,
                       ConfinedAttr<I64Attr, [IntMinValue<127>, IntMaxValue<255>]>:$high);
  let results = (outs I1:$result);
  let assemblyFormat = "$buffer `,` $low `,` $high attr-dict `:` qualified(type($buffer))";
}

//===-- Who runs an op --------------------------------------------------------------------------===//

def TileGPU_PartitionOp : TileGPU_Op<"partition", [SingleBlock]> {
  let summary = "the next `num_warps` warps run the region, with `registers` for each thread, and then end";
  let description = [{
    A kernel's partitions are its last ops, and run at the same time. The block has as many warps as they
    have together. All of those run what comes before, which may make scalars and buffers but no tile.
    Only mbarriers order one partition's accesses with another's.
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$num_warps,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$registers);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$num_warps attr-dict-with-keyword $region";
  let hasRegionVerifier = 1;
}

def TileGPU_YieldOp : TileGPU_Op<"yield", [Pure, Terminator,
                                           ParentOneOf<["PartitionOp", "FoldOp", "ScanAcrossOp"]>]> {
  let summary = "the end of a partition, or the result of a combiner";
  let arguments = (ins Variadic<Tile_Number>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def TileGPU_SyncOp : TileGPU_Op<"sync", [TileGPU_Ordered]> {
  let summary = "a barrier of the warps that run it; `fence` first shows earlier writes to wgmma and TMA";
  let description = [{
    With `cluster`, they also meet the same warps of the program's other blocks. That orders each block's
    accesses to its own shared memory, or all accesses.
  }];
  let arguments = (ins OptionalAttr<TileGPU_Reach>:$fence, OptionalAttr<TileGPU_Reach>:$cluster);
  let assemblyFormat = "attr-dict";
}

def TileGPU_ProxyFenceOp : TileGPU_Op<"proxy_fence", [TileGPU_Ordered]> {
  let summary = "orders the accesses to shared memory that a thread knows of before those of TMA and the tensor cores";
  let assemblyFormat = "attr-dict";
}

def TileGPU_TakeTurnOp : TileGPU_Op<"take_turn", [TileGPU_Ordered]> {
  let summary = "each half of the warps, or only `half`, waits until the other has passed it the turn";
  let arguments = (ins OptionalAttr<TileGPU_Count>:$half);
  let assemblyFormat = "attr-dict";
}

def TileGPU_PassTurnOp : TileGPU_Op<"pass_turn", [TileGPU_Ordered]> {
  let summary = "each half of the warps, or only `half`, lets the other pass its next `take_turn`";
  let arguments = (ins OptionalAttr<TileGPU_Count>:$half);
  let assemblyFormat = "attr-dict";
}

//===-- Clusters --------------------------------------------------------------------------------===//

def TileGPU_BlockIdOp : TileGPU_Op<"block_id", [Pure]> {
  let summary = "which of its program's `count` blocks this is";
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$count);
  let results = (outs I32:$result);
  let assemblyFormat = "$count attr-dict";
}

def TileGPU_CollectOp : TileGPU_Op<"collect", [TileGPU_Reads]> {
  let summary = "the sources as block 0 holds them, then as block 1 does, and so on as far as the results go";
  let description = "Every block of the program runs it.";
  let arguments = (ins Variadic<Tile_Value>:$sources);
  let results = (outs Variadic<Tile_Value>:$collected);
  let assemblyFormat = "$sources attr-dict `:` type($sources) `->` type($collected)";
  let hasVerifier = 1;
}

//===-- Exchanges between warps -----------------------------------------------------------------===//

def TileGPU_ScratchOp : TileGPU_Op<"scratch"> {
  let summary = "shared memory that lives until its last use";
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$bytes);
  let results = (outs Res<TileGPU_ScratchType, "", [MemAlloc]>:$result);
  let assemblyFormat = "$bytes attr-dict";
}

def TileGPU_PutOp : TileGPU_Op<"put", [TileGPU_Ordered]> {
  let summary = "writes the elements whose position has the bits of `round` under the mask `rounds`";
  let description = [{
    A position is a row-major index in the padded shape. Its element goes to the XOR of `offsets[i]` over
    its set bits i. Of the threads that hold copies, the first writes.
  }];
  let arguments = (ins TileGPU_ScratchType:$scratch, Tile_Value:$value, DenseI64ArrayAttr:$offsets,
                       TileGPU_Count:$rounds, TileGPU_Count:$round);
  let assemblyFormat = "$value `to` $scratch attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def TileGPU_GetOp : TileGPU_Op<"get", [TileGPU_Reads, OptionalTypesMatchWith<
    "earlier has the result's type", "result", "earlier", "$_self">]> {
  let summary = "reads what a `put` with the same attributes wrote; the other rounds come from `earlier`";
  let description = [{
    With `flip`, each element comes from the position that differs in those bits. With `peer`, it comes
    from the shared memory of that block of the cluster.
  }];
  let arguments = (ins TileGPU_ScratchType:$scratch, Optional<Tile_Value>:$earlier, DenseI64ArrayAttr:$offsets,
                       TileGPU_Count:$rounds, TileGPU_Count:$round, OptionalAttr<TileGPU_Count>:$flip,
                       OptionalAttr<TileGPU_Count>:$peer);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$scratch (`after` $earlier^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def TileGPU_SpillOp : TileGPU_Op<"spill", [TileGPU_Ordered]> {
  let summary = "writes each element to `start` plus its coordinates times `strides`";
  let arguments = (ins TileGPU_ScratchType:$scratch, Tile_Tile:$value, DenseI64ArrayAttr:$strides, I64Attr:$start);
  let assemblyFormat = "$value `to` $scratch attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def TileGPU_FetchOp : TileGPU_Op<"fetch", [TileGPU_Reads]> {
  let summary = "the reverse of `spill`; along `axis`, `indices` clamped to `last` stand in for the coordinate";
  let arguments = (ins TileGPU_ScratchType:$scratch, Optional<Tile_TileOf<[I32]>>:$indices,
                       DenseI64ArrayAttr:$strides, I64Attr:$start, OptionalAttr<I64Attr>:$axis,
                       OptionalAttr<I64Attr>:$last);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$scratch (`[` $indices^ `:` type($indices) `]`)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def TileGPU_CountOp : TileGPU_Op<"count", [TileGPU_Ordered]> {
  let summary = "for each element i below `bins`, adds one to the i32 at i";
  let arguments = (ins TileGPU_ScratchType:$scratch, Tile_TileOf<[I32]>:$value, TileGPU_Count:$bins);
  let assemblyFormat = "$value `to` $scratch attr-dict `:` type($value)";
}

class TileGPU_CombiningOp<string mnemonic, dag attributes = (ins)>
    : TileGPU_Op<mnemonic, [RecursiveMemoryEffects, SingleBlock]> {
  let arguments = !con((ins Variadic<TileGPU_Numbers>:$sources, I64Attr:$axis, BoolAttr:$reverse), attributes);
  let results = (outs Variadic<TileGPU_Numbers>:$combined);
  let regions = (region SizedRegion<1>:$combiner);
  let assemblyFormat = "$sources attr-dict `:` type($sources) `->` type($combined) $combiner";
  let hasRegionVerifier = 1;
}

def TileGPU_FoldOp : TileGPU_CombiningOp<"fold", (ins DenseI64ArrayAttr:$bits)> {
  let summary = "combines the elements whose positions differ only in `bits`, taken in order, within each warp";
}

def TileGPU_ScanAcrossOp : TileGPU_CombiningOp<"scan_across"> {
  let summary = "a `tile.scan` across warps; the second half of `sources` has every warp's totals, from a `fold`";
}

//===-- Asynchronous copies ---------------------------------------------------------------------===//

def TileGPU_CopyOp : TileGPU_Op<"copy", [TileGPU_Ordered,
    TypesMatchWith<"mask has the shape of pointer", "pointer", "mask", "::tegula::tile::maskFor($_self)">]> {
  let summary = "starts to fill a buffer from global memory, with zeros where the mask is false";
  let arguments = (ins Tile_TileOf<[Tile_PointerType]>:$pointer, Tile_TileOf<[I1]>:$mask,
                       TileGPU_BufferType:$buffer);
  let assemblyFormat = "$pointer `if` $mask `to` $buffer attr-dict `:` type($pointer) `,` qualified(type($buffer))";
  let hasVerifier = 1;
}

def TileGPU_CommitOp : TileGPU_Op<"commit", [TileGPU_Ordered]> {
  let summary = "closes a group of copies";
  let assemblyFormat = "attr-dict";
}

def TileGPU_WaitCopiesOp : TileGPU_Op<"wait_copies", [TileGPU_Ordered]> {
  let summary = "waits until at most `pending` groups of copies into `buffers` are unfinished";
  let arguments = (ins TileGPU_Count:$pending, Variadic<TileGPU_BufferType>:$buffers);
  let assemblyFormat = "$pending `,` $buffers attr-dict `:` type($buffers)";
}

//===-- The tensor memory accelerator -----------------------------------------------------------===//

def TileGPU_TensorMapOp : TileGPU_Op<"tensor_map", [TileGPU_Ordered]> {
  let summary = "the address of a view's tensor map, for boxes whose rows have `width` bytes";
  let description = "With `draft`, the kernel builds the map there and publishes it. Otherwise a launch passes it.";
  let arguments = (ins Tile_ViewType:$view, Optional<TileGPU_ScratchType>:$draft, I64Attr:$width,
                       Tile_Keyword<["zero", "nan"]>:$padding);
  let results = (outs I64:$result);
  let assemblyFormat = "$view (`in` $draft^)? attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def TileGPU_TMALoadOp : TileGPU_Op<"tma_load", [TileGPU_Ordered]> {
  let summary = "if `enabled`, starts to fill a buffer, and arrives on `mbarrier` when it is full";
  let arguments = (ins I64:$map, TileGPU_BufferType:$buffer, TileGPU_BufferType:$mbarrier, I1:$enabled,
                       Variadic<Tile_ValueOf<I32>>:$offsets);
  let assemblyFormat = [{
    $map `[` $offsets `` custom<Rows>(ref($offsets), type($offsets)) `]` `if` $enabled
    `to` $buffer `,` $mbarrier attr-dict `:` qualified(type($buffer)) `,` qualified(type($mbarrier))
  }];
  let hasVerifier = 1;
}

class TileGPU_BlockOp<string mnemonic, Trait effects> : TileGPU_Op<mnemonic, [effects]> {
  let arguments = (ins I64:$map, TileGPU_BufferType:$buffer, Variadic<Tile_ValueOf<I32>>:$offsets);
  let assemblyFormat = [{
    $map `[` $offsets `` custom<Rows>(ref($offsets), type($offsets)) `]` `,` $buffer attr-dict `:`
    qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def TileGPU_TMAStoreOp : TileGPU_BlockOp<"tma_store", TileGPU_Ordered> {
  let summary = "starts to write a buffer to global memory; if it fails its `tilegpu.tests`, the threads do";
}

def TileGPU_SuitsTMAOp : TileGPU_BlockOp<"suits_tma", Pure> {
  let summary = "whether a block passes its `tilegpu.tests`";
  let results = (outs I1:$result);
}

def TileGPU_LoadBlockOp : TileGPU_BlockOp<"load_block", TileGPU_Ordered> {
  let summary = "the threads fill a buffer as `tma_load` would, with any block";
}

def TileGPU_WaitStoresOp : TileGPU_Op<"wait_stores", [TileGPU_Ordered]> {
  let summary = "waits until every `tma_store` has read its buffer, and if `written`, has finished";
  let arguments = (ins BoolAttr:$written);
  let assemblyFormat = "attr-dict";
}

def TileGPU_MBarrierInitOp : TileGPU_Op<"mbarrier_init", [TileGPU_Ordered]> {
  let summary = "sets up a ring of mbarriers whose phases each take `arrivals` loads or arrivals";
  let arguments = (ins TileGPU_BufferType:$ring, ConfinedAttr<I64Attr, [IntPositive]>:$arrivals);
  let assemblyFormat = "$ring `,` $arrivals attr-dict `:` qualified(type($ring))";
}

def TileGPU_MBarrierArriveOp : TileGPU_Op<"mbarrier_arrive", [TileGPU_Ordered]> {
  let summary = "arrives if `enabled`, which releases earlier accesses";
  let description = [{
    It arrives once for all the warps that run it, unless `by` says otherwise: `warps`, once for each;
    `copies`, once for each thread when its copies have ended; `dots`, once when every `tc_mma` has.
  }];
  let arguments = (ins TileGPU_BufferType:$mbarrier, Optional<I1>:$enabled,
                       OptionalAttr<Tile_Keyword<["warps", "copies", "dots"]>>:$by);
  let assemblyFormat = "$mbarrier (`if` $enabled^)? attr-dict `:` qualified(type($mbarrier))";
}

def TileGPU_MBarrierWaitOp : TileGPU_Op<"mbarrier_wait", [TileGPU_Ordered]> {
  let summary = "waits until the phase of this parity is complete, and with it every earlier use of `buffers`";
  let arguments = (ins TileGPU_BufferType:$mbarrier, I32:$parity, Variadic<TileGPU_AnyBuffer>:$buffers);
  let assemblyFormat = [{
    $mbarrier `,` $parity attr-dict `:` qualified(type($mbarrier)) (`freeing` $buffers^ `:` type($buffers))?
  }];
}

def TileGPU_MBarrierDropOp : TileGPU_Op<"mbarrier_drop", [TileGPU_Ordered]> {
  let summary = "invalidates a ring of mbarriers, so that its memory may be reused";
  let arguments = (ins TileGPU_BufferType:$ring);
  let assemblyFormat = "$ring attr-dict `:` qualified(type($ring))";
}

//===-- Dots ------------------------------------------------------------------------------------===//

class TileGPU_DotOp<string mnemonic, Trait effects, Type a, Type b, dag attributes = (ins)>
    : TileGPU_Op<mnemonic, [effects, AllTypesMatch<["accumulator", "result"]>]> {
  let arguments = !con((ins a:$a, b:$b, TileGPU_Numbers:$accumulator), attributes);
  let results = (outs TileGPU_Numbers:$result);
  let assemblyFormat = "operands attr-dict `:` qualified(type($a)) `,` qualified(type($b)) `->` type($result)";
  let hasVerifier = 1;
}

def TileGPU_FMAOp : TileGPU_DotOp<"fma", TileGPU_Reads, TileGPU_BufferType, TileGPU_BufferType> {
  let summary = "accumulator + a @ b, without tensor cores";
}

def TileGPU_MMAOp : TileGPU_DotOp<"mma", Pure, TileGPU_Numbers, TileGPU_Numbers,
                                      (ins DenseI64ArrayAttr:$warps)> {
  let summary = "accumulator + a @ b by `mma.sync`, with this many warps along each axis of the result";
}

def TileGPU_FromE2M1Op : TileGPU_Op<"from_e2m1", [Pure, SameOperandsAndResultShape]> {
  let summary = "the number whose e2m1 code is the low half of each byte";
  let arguments = (ins Tile_TileOf<[I8]>:$source);
  let results = (outs Tile_TileOf<[F16, BF16]>:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
}

def TileGPU_ScaledMMAOp : TileGPU_Op<"scaled_mma", [Pure, AllTypesMatch<["accumulator", "result"]>]> {
  let summary = "a `tile.dot_scaled` by `mma.sync`; an operand of i8 is packed along K";
  let arguments = (ins TileGPU_Numbers:$a, TileGPU_Numbers:$b, Tile_TileOf<[F32]>:$accumulator,
                       TileGPU_Numbers:$a_scale, TileGPU_Numbers:$b_scale, DenseI64ArrayAttr:$warps);
  let results = (outs Tile_TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $a `by` $a_scale `,` $b `by` $b_scale `,` $accumulator attr-dict `:`
    type($a) `by` type($a_scale) `,` type($b) `by` type($b_scale) `->` type($result)
  }];
  let hasVerifier = 1;
}

def TileGPU_WGMMAOp : TileGPU_DotOp<"wgmma", TileGPU_Ordered, AnyTypeOf<[TileGPU_Numbers, TileGPU_BufferType]>,
                                        TileGPU_BufferType, (ins DenseI64ArrayAttr:$warps)> {
  let summary = "starts accumulator + a @ b as one group; only `wgmma` and `wait_dots` may take the result";
}

def TileGPU_WaitDotsOp : TileGPU_Op<"wait_dots", [TileGPU_Ordered, AllTypesMatch<["value", "result"]>]> {
  let summary = "`value`, once at most `pending` groups of wgmma, which read `buffers`, are unfinished";
  let arguments = (ins TileGPU_Count:$pending, TileGPU_Numbers:$value, Variadic<TileGPU_BufferType>:$buffers);
  let results = (outs TileGPU_Numbers:$result);
  let assemblyFormat = "$pending `,` $value attr-dict `:` type($value) (`reading` $buffers^ `:` type($buffers))?";
}

//===-- Tensor memory ---------------------------------------------------------------------------===//

def TileGPU_ReserveTMemOp : TileGPU_Op<"reserve_tmem", [TileGPU_Ordered]> {
  let summary = "takes the block's `columns` of tensor memory, and writes their address as a `put` would";
  let arguments = (ins TileGPU_ScratchType:$scratch, TileGPU_Count:$columns);
  let assemblyFormat = "$columns `to` $scratch attr-dict";
}

def TileGPU_UseTMemOp : TileGPU_Op<"use_tmem", [TileGPU_Ordered]> {
  let summary = "reads that address, from which every later `alloc` of tensor memory counts";
  let arguments = (ins TileGPU_ScratchType:$scratch);
  let assemblyFormat = "$scratch attr-dict";
}

def TileGPU_FreeTMemOp : TileGPU_Op<"free_tmem", [TileGPU_Ordered]> {
  let summary = "gives the columns back, as a block must before it ends";
  let arguments = (ins TileGPU_Count:$columns);
  let assemblyFormat = "$columns attr-dict";
}

def TileGPU_TMemStoreOp : TileGPU_Op<"tmem_store", [TileGPU_Ordered]> {
  let summary = "fills a matrix from registers, with zeros in its padding";
  let arguments = (ins TileGPU_TMemType:$buffer, TileGPU_Numbers:$value);
  let assemblyFormat = "$buffer `,` $value attr-dict `:` qualified(type($buffer)) `,` type($value)";
  let hasVerifier = 1;
}

def TileGPU_TMemLoadOp : TileGPU_Op<"tmem_load", [TileGPU_Reads]> {
  let summary = "a matrix in registers";
  let arguments = (ins TileGPU_TMemType:$buffer);
  let results = (outs TileGPU_Numbers:$result);
  let assemblyFormat = "$buffer attr-dict `:` qualified(type($buffer)) `->` type($result)";
  let hasVerifier = 1;
}

def TileGPU_TCMMAOp : TileGPU_Op<"tc_mma", [TileGPU_Ordered]> {
  let summary = "starts to put a @ b in `total` by `tcgen05.mma`, or if `adds`, to add it there";
  let description = "If `paired`, `b` has half of the columns, and the first of two blocks starts it for both.";
  let arguments = (ins TileGPU_AnyBuffer:$a, TileGPU_BufferType:$b, TileGPU_TMemType:$total, I1:$adds,
                       UnitAttr:$paired);
  let assemblyFormat = [{
    operands attr-dict `:` qualified(type($a)) `,` qualified(type($b)) `->` qualified(type($total))
  }];
  let hasVerifier = 1;
}

def TileGPU_TCScaledMMAOp : TileGPU_Op<"tc_scaled_mma", [TileGPU_Ordered]> {
  let summary = "a `tc_mma` with scales, which it first copies to `landing`; an operand of i8 is packed along K";
  let arguments = (ins TileGPU_BufferType:$a, TileGPU_BufferType:$b, TileGPU_TMemType:$total, I1:$adds,
                       TileGPU_BufferType:$a_scale, TileGPU_BufferType:$b_scale, TileGPU_TMemType:$landing,
                       UnitAttr:$paired);
  let assemblyFormat = [{
    $a `by` $a_scale `,` $b `by` $b_scale `,` $total `,` $adds `via` $landing attr-dict `:`
    qualified(type($a)) `by` qualified(type($a_scale)) `,` qualified(type($b)) `by` qualified(type($b_scale))
    `via` qualified(type($landing)) `->` qualified(type($total))
  }];
  let hasVerifier = 1;
}

def TileGPU_WaitMMAsOp : TileGPU_Op<"wait_mmas", [TileGPU_Ordered]> {
  let summary = "closes a group of `tc_mma`s, and waits until at most `pending` groups are unfinished";
  let arguments = (ins ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<1>]>:$pending);
  let assemblyFormat = "$pending attr-dict";
}

#endif
