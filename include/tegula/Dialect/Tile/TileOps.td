#ifndef TEGULA_DIALECT_TILE_TILEOPS_TD
#define TEGULA_DIALECT_TILE_TILEOPS_TD

include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "tegula/Dialect/Tile/TileBase.td"

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

class Tile_UnaryOp<string mnemonic, Type from, Type to, list<Trait> traits = [], dag attributes = (ins)>
    : Tile_Op<mnemonic, !listconcat([Pure], traits)> {
  let arguments = !con((ins from:$source), attributes);
  let results = (outs to:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
}

class Tile_ShapeOp<string mnemonic, dag attributes = (ins)>
    : Tile_UnaryOp<mnemonic, Tile_Tile, Tile_Tile, [SameOperandsAndResultElementType], attributes> {
  let hasVerifier = 1;
  let hasFolder = 1;
}

class Tile_Pointee<string pointer, string value> : OptionalTypesMatchWith<
    value # " is what " # pointer # " points to", pointer, value, "::tegula::tile::pointeesOf($_self)">;
def Tile_MaskFitsPointer : OptionalTypesMatchWith<
    "mask has the shape of pointer", "pointer", "mask", "::tegula::tile::maskFor($_self)">;

def Tile_Flag : DefaultValuedOptionalAttr<BoolAttr, "false">;

def Tile_Reads : MemoryEffects<[MemRead]>;
def Tile_Writes : MemoryEffects<[MemWrite]>;
def Tile_ReadsAndWrites : MemoryEffects<[MemRead, MemWrite]>;

//===-- The grid --------------------------------------------------------------------------------===//

class Tile_GridOp<string mnemonic> : Tile_Op<mnemonic, [Pure]> {
  let arguments = (ins Tile_GridAxis:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
}

def Tile_ProgramIdOp : Tile_GridOp<"program_id"> {
  let summary = "this program's position along an axis of the grid";
}

def Tile_NumProgramsOp : Tile_GridOp<"num_programs"> {
  let summary = "the grid's size along an axis";
}

def Tile_AwaitPreviousOp : Tile_Op<"await_previous", [Tile_ReadsAndWrites]> {
  let summary = "waits until the launches before this one in its stream have ended, with all their writes";
  let assemblyFormat = "attr-dict";
}

def Tile_AllowNextOp : Tile_Op<"allow_next", [Tile_ReadsAndWrites]> {
  let summary = "once every program has run this or ended, a dependent launch may start; it orders no memory";
  let assemblyFormat = "attr-dict";
}

//===-- Making and rearranging tiles ------------------------------------------------------------===//

def Tile_ArangeOp : Tile_Op<"arange", [Pure]> {
  let summary = "start, start + 1, and so on, as many as the result holds";
  let arguments = (ins I64Attr:$start);
  let results = (outs Tile_TileOf<[I32]>:$result);
  let assemblyFormat = "$start attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_SplatOp : Tile_UnaryOp<"splat", Tile_Element, Tile_Tile, [SameOperandsAndResultElementType]> {
  let summary = "a tile with one scalar in every element";
  let hasFolder = 1;
}

def Tile_ItemOp : Tile_UnaryOp<"item", Tile_Tile, Tile_Element, [SameOperandsAndResultElementType]> {
  let summary = "the only element of a tile";
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Tile_BroadcastOp : Tile_ShapeOp<"broadcast"> {
  let summary = "repeats a tile along its axes of size 1; the rank stays";
}

def Tile_ExpandDimsOp : Tile_ShapeOp<"expand_dims", (ins I64Attr:$axis)> {
  let summary = "inserts an axis of size 1";
}

def Tile_ReshapeOp : Tile_ShapeOp<"reshape"> {
  let summary = "the same elements in the same row-major order, in another shape";
}

def Tile_PermuteOp : Tile_ShapeOp<"permute", (ins DenseI64ArrayAttr:$order)> {
  let summary = "axis i of the result is axis order[i] of the source";
}

def Tile_SliceOp : Tile_ShapeOp<"slice", (ins DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps)> {
  let summary = "result[i, ...] = source[starts[0] + i * steps[0], ...]; a step may be negative";
}

def Tile_ConcatOp : Tile_Op<"concat", [Pure, SameOperandsAndResultElementType]> {
  let summary = "two tiles, one after the other along an axis";
  let arguments = (ins Tile_Tile:$first, Tile_Tile:$second, I64Attr:$axis);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "operands attr-dict `:` type(operands) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_GatherOp : Tile_Op<"gather", [Pure]> {
  let summary = "picks along an axis: for axis 1, result[i, j] = source[i, indices[i, j]]";
  let description = "An index out of range gives an unspecified element and touches no other memory.";
  let arguments = (ins Tile_Tile:$source, Tile_TileOf<[I32]>:$indices, I64Attr:$axis);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source `[` $indices `]` attr-dict `:` type(operands) `->` type($result)";
  let hasVerifier = 1;
}

//===-- Elementwise ops that arith and math lack ------------------------------------------------===//

def Tile_FloatCastOp : Tile_UnaryOp<"float_cast", Tile_Floats, Tile_Floats, [SameOperandsAndResultShape],
                                    (ins Tile_Keyword<["nearest_even", "toward_zero"]>:$rounding)> {
  let summary = "a float conversion to or from fp8, or one that rounds toward zero";
  let description = [{
    It rounds once. A cast to fp8 saturates, infinities too, and keeps NaN. Other float conversions
    are `arith.extf` and `arith.truncf`; no `arith` or `math` op but a constant, select or bitcast
    takes fp8.
  }];
}

def Tile_FloatToIntOp : Tile_UnaryOp<"float_to_int", Tile_Floats, Tile_Integers,
                                     [SameOperandsAndResultShape], (ins BoolAttr:$is_signed)> {
  let summary = "truncates toward zero and saturates; NaN gives zero";
}

def Tile_MulHiOp : Tile_Op<"mulhi", [Pure, Commutative, SameOperandsAndResultType]> {
  let summary = "the high half of an unsigned product";
  let arguments = (ins Tile_Integers:$lhs, Tile_Integers:$rhs);
  let results = (outs Tile_Integers:$result);
  let assemblyFormat = "operands attr-dict `:` type($result)";
}

def Tile_LibCallOp : Tile_Op<"libcall", [Pure, SameOperandsAndResultShape]> {
  let summary = "a math library function, named by its libdevice symbol such as `__nv_tanhf`";
  let arguments = (ins StrAttr:$symbol, Variadic<Tile_Numbers>:$inputs);
  let results = (outs Tile_Numbers:$result);
  let assemblyFormat = "$symbol `(` $inputs `)` attr-dict `:` functional-type($inputs, $result)";
}

def Tile_InlineAsmOp : Tile_Op<"inline_asm", [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "PTX applied to `pack` elements at a time";
  let arguments = (ins StrAttr:$text, StrAttr:$constraints, BoolAttr:$is_pure,
                       ConfinedAttr<I64Attr, [IntPositive]>:$pack, Variadic<Tile_Value>:$inputs);
  let results = (outs Variadic<Tile_Value>:$outputs);
  let assemblyFormat = "$text `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
}

def Tile_HintOp : Tile_Op<"hint", [Pure, SameOperandsAndResultType]> {
  let summary = "the source, with the user's promise about each axis (one value for a scalar)";
  let arguments = (ins Tile_Keyword<["divisibility", "contiguity", "constancy"]>:$kind,
                       Tile_Value:$source, DenseI64ArrayAttr:$values);
  let results = (outs Tile_Value:$result);
  let assemblyFormat = "$source $kind $values attr-dict `:` type($result)";
  let hasVerifier = 1;
}

//===-- Pointers and memory ---------------------------------------------------------------------===//

def Tile_AddPtrOp : Tile_Op<"addptr", [Pure, SameOperandsAndResultShape,
                                       AllTypesMatch<["pointer", "result"]>]> {
  let summary = "moves pointers by a signed number of elements";
  let arguments = (ins Tile_Pointers:$pointer, Tile_ValueOf<AnyTypeOf<[I32, I64]>>:$offset);
  let results = (outs Tile_Pointers:$result);
  let assemblyFormat = "operands attr-dict `:` type($pointer) `,` type($offset)";
  let hasFolder = 1;
}

def Tile_PtrCastOp : Tile_UnaryOp<"ptr_cast", Tile_Pointers, Tile_Pointers, [SameOperandsAndResultShape]> {
  let summary = "the same addresses, pointing to another type";
}

def Tile_PtrToIntOp
    : Tile_UnaryOp<"ptr_to_int", Tile_Pointers, Tile_ValueOf<I64>, [SameOperandsAndResultShape]> {
  let summary = "addresses as integers";
}

def Tile_IntToPtrOp
    : Tile_UnaryOp<"int_to_ptr", Tile_ValueOf<I64>, Tile_Pointers, [SameOperandsAndResultShape]> {
  let summary = "integers as addresses, which may lie in any array";
}

def Tile_LoadOp : Tile_Op<"load", [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
                                   SameVariadicOperandSize, Tile_Pointee<"pointer", "result">,
                                   Tile_MaskFitsPointer, Tile_Pointee<"pointer", "other">]> {
  let summary = "reads the whole tile before any later store";
  let description = "`mask` and `other` come together. A masked-off lane touches no memory and gives `other`.";
  let arguments = (ins Tile_Pointers:$pointer, Optional<Tile_Mask>:$mask, Optional<Tile_Numbers>:$other,
                       OptionalAttr<Tile_CacheHint>:$cache, OptionalAttr<Tile_EvictionHint>:$eviction,
                       UnitAttr:$is_volatile);
  let results = (outs Tile_Numbers:$result);
  let assemblyFormat = "$pointer (`if` $mask^ `else` $other)? attr-dict `:` qualified(type($pointer))";
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", [Tile_Writes, Tile_Pointee<"pointer", "value">, Tile_MaskFitsPointer]> {
  let summary = "writes a tile; of several lanes with one address, any may win";
  let arguments = (ins Tile_Pointers:$pointer, Tile_Numbers:$value, Optional<Tile_Mask>:$mask,
                       OptionalAttr<Tile_CacheHint>:$cache, OptionalAttr<Tile_EvictionHint>:$eviction);
  let assemblyFormat = "$pointer `,` $value (`if` $mask^)? attr-dict `:` qualified(type($pointer))";
}

def Tile_AtomicRMWOp : Tile_Op<"atomic_rmw", [Tile_ReadsAndWrites, Tile_Pointee<"pointer", "value">,
                                              Tile_Pointee<"pointer", "result">, Tile_MaskFitsPointer]> {
  let summary = "updates each lane's cell atomically and gives its old value, or zero if masked off";
  let description = "`fmax` and `fmin` skip NaN.";
  let arguments = (ins Tile_Keyword<["add", "fadd", "max", "min", "umax", "umin", "fmax", "fmin",
                                     "and", "or", "xor", "xchg"]>:$kind,
                       Tile_Pointers:$pointer, Tile_Numbers:$value, Optional<Tile_Mask>:$mask,
                       Tile_Ordering:$ordering, Tile_Scope:$scope);
  let results = (outs Tile_Numbers:$result);
  let assemblyFormat = "$kind $pointer `,` $value (`if` $mask^)? attr-dict `:` qualified(type($pointer))";
  let hasVerifier = 1;
}

def Tile_AtomicCASOp : Tile_Op<"atomic_cas", [Tile_ReadsAndWrites, Tile_Pointee<"pointer", "expected">,
                                              Tile_Pointee<"pointer", "value">,
                                              Tile_Pointee<"pointer", "result">]> {
  let summary = "stores `value` where the cell has the bits of `expected`, and gives the old value";
  let arguments = (ins Tile_Pointers:$pointer, Tile_Numbers:$expected, Tile_Numbers:$value,
                       Tile_Ordering:$ordering, Tile_Scope:$scope);
  let results = (outs Tile_Numbers:$result);
  let assemblyFormat = "$pointer `,` $expected `,` $value attr-dict `:` qualified(type($pointer))";
}

def Tile_AtomicLoadOp : Tile_Op<"atomic_load", [Tile_ReadsAndWrites, Tile_Pointee<"pointer", "result">,
                                                Tile_MaskFitsPointer]> {
  let summary = "an ordered read, zero if masked off; it counts as a write so that it is never moved or merged";
  let arguments = (ins Tile_Pointers:$pointer, Optional<Tile_Mask>:$mask,
                       Tile_Keyword<["relaxed", "acquire"]>:$ordering, Tile_Scope:$scope);
  let results = (outs Tile_Numbers:$result);
  let assemblyFormat = "$pointer (`if` $mask^)? attr-dict `:` qualified(type($pointer))";
}

def Tile_AtomicStoreOp : Tile_Op<"atomic_store", [Tile_ReadsAndWrites, Tile_Pointee<"pointer", "value">,
                                                  Tile_MaskFitsPointer]> {
  let summary = "an ordered write";
  let arguments = (ins Tile_Pointers:$pointer, Tile_Numbers:$value, Optional<Tile_Mask>:$mask,
                       Tile_Keyword<["relaxed", "release"]>:$ordering, Tile_Scope:$scope);
  let assemblyFormat = "$pointer `,` $value (`if` $mask^)? attr-dict `:` qualified(type($pointer))";
}

//===-- Strided views: block pointers and tensor descriptors ------------------------------------===//

def Tile_MakeViewOp : Tile_Op<"make_view", [Pure, SameVariadicOperandSize]> {
  let summary = "an array given by a base, and sizes and strides in elements";
  let description = [{
    `aligned` holds a tensor descriptor's promise: the last stride is 1, and the base and the other
    strides are multiples of 16 bytes.
  }];
  let arguments = (ins Tile_PointerType:$base, Variadic<I64>:$sizes, Variadic<I64>:$strides,
                       UnitAttr:$aligned);
  let results = (outs Tile_ViewType:$result);
  let assemblyFormat = [{
    $base `sizes` `[` $sizes `]` `strides` `[` $strides `]` attr-dict `:`
    qualified(type($base)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Tile_ViewLoadOp : Tile_Op<"view_load", [Tile_Reads]> {
  let summary = "reads the block at `offsets`; along the `checked` axes, lanes outside the view give `padding`";
  let description = "The first offset of a matrix may be a tile, which names each row. So it may in a store.";
  let arguments = (ins Tile_ViewType:$view, Variadic<Tile_ValueOf<I32>>:$offsets, DenseI64ArrayAttr:$checked,
                       Tile_Keyword<["zero", "nan"]>:$padding);
  let results = (outs Tile_TileOf<[Tile_Number]>:$result);
  let assemblyFormat = [{
    $view `[` $offsets `` custom<Rows>(ref($offsets), type($offsets)) `]` attr-dict `:`
    qualified(type($view)) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_ViewStoreOp : Tile_Op<"view_store", [Tile_Writes]> {
  let summary = "writes the block at `offsets`; along the `checked` axes, lanes outside the view are dropped";
  let arguments = (ins Tile_ViewType:$view, Tile_TileOf<[Tile_Number]>:$value, Variadic<Tile_ValueOf<I32>>:$offsets,
                       DenseI64ArrayAttr:$checked);
  let assemblyFormat = [{
    $view `[` $offsets `` custom<Rows>(ref($offsets), type($offsets)) `]` `,` $value attr-dict `:`
    qualified(type($view)) `,` type($value)
  }];
  let hasVerifier = 1;
}

//===-- Ops across elements ---------------------------------------------------------------------===//

def Tile_DotOp : Tile_Op<"dot", [Pure, AllTypesMatch<["accumulator", "result"]>]> {
  let summary = "accumulator + a @ b, over the last two axes of tiles of rank 2 or 3";
  let description = [{
    Integers are signed unless `a_unsigned` or `b_unsigned` says otherwise. The terms along K are summed
    in any order, in at least the accumulator's precision. `precision` is how far a GPU may round fp32
    operands; other targets and types ignore it.

    Some tensor cores sum fp8 terms in fewer bits than the accumulator has. With `narrow_sum`, at most
    that many terms (or one MMA's) are summed so, and never the accumulator.
  }];
  let arguments = (ins Tile_TileOf<[Tile_Number]>:$a, Tile_TileOf<[Tile_Number]>:$b,
                       Tile_TileOf<[Tile_Number]>:$accumulator,
                       Tile_Keyword<["ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"]>:$precision,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$narrow_sum,
                       Tile_Flag:$a_unsigned, Tile_Flag:$b_unsigned);
  let results = (outs Tile_TileOf<[Tile_Number]>:$result);
  let assemblyFormat = "operands $precision attr-dict `:` type($a) `,` type($b) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_ScaledMatrix : Tile_TileOf<[I8, F8E4M3FN, F8E5M2, BF16, F16]>;
def Tile_Scales : Tile_TileOf<[I8, AnyFloat]>;

def Tile_DotScaledOp : Tile_Op<"dot_scaled", [Pure, AllTypesMatch<["accumulator", "result"]>]> {
  let summary = "a dot in which each group of neighbours along K is first multiplied by its scale";
  let description = [{
    `a` is [M, K] and `b` is [K, N], perhaps after a batch axis. An operand of i8 holds two e2m1 numbers
    in each byte, the low half first. They are neighbours along its packed axis, which is half as long.

    The scales are [M, groups] and [N, groups], and each count of groups divides K. A scale of i8 is
    e8m0: 2^(byte - 127), and NaN for 255. An operand with no scales has the constant 127.

    Where both operands are e2m1, an e4m3 scale has no sign: its top bit is ignored.

    A value times its scale may lie outside the range of fp32. Each term is about as exact as fp32 is.
  }];
  let arguments = (ins Tile_ScaledMatrix:$a, Tile_ScaledMatrix:$b, Tile_TileOf<[F32]>:$accumulator,
                       Tile_Scales:$a_scale, Tile_Scales:$b_scale,
                       OptionalAttr<I64Attr>:$a_packed_axis, OptionalAttr<I64Attr>:$b_packed_axis);
  let results = (outs Tile_TileOf<[F32]>:$result);
  let assemblyFormat = [{
    $a `by` $a_scale `,` $b `by` $b_scale `,` $accumulator attr-dict `:`
    type($a) `by` type($a_scale) `,` type($b) `by` type($b_scale) `->` type($result)
  }];
  let hasVerifier = 1;
}

class Tile_SortingOp<string mnemonic>
    : Tile_UnaryOp<mnemonic, Tile_TileOf<[Tile_Number]>, Tile_TileOf<[Tile_Number]>,
                   [SameOperandsAndResultElementType],
                   (ins I64Attr:$axis, Tile_Flag:$descending, Tile_Flag:$is_unsigned)> {
  let hasVerifier = 1;
}

def Tile_SortOp : Tile_SortingOp<"sort"> {
  let summary = "the elements in order along an axis";
  let description = "-0 is below +0. Every NaN is above all numbers, and may come out as another NaN.";
}

def Tile_TopKOp : Tile_SortingOp<"topk"> {
  let summary = "the first elements of what `sort` gives, as many as the result holds";
}

def Tile_BitonicMergeOp : Tile_SortingOp<"bitonic_merge"> {
  let summary = "the last merge of a bitonic sort, along an axis whose size is a power of two";
  let description = [{
    For d = size / 2, size / 4 and so on down to 1, the elements at i and i ^ d are put in the order of
    `sort`. That sorts a sequence that rises and then falls, or a rotation of one.
  }];
}

class Tile_CombiningOp<string mnemonic, dag attributes = (ins)>
    : Tile_Op<mnemonic, [RecursiveMemoryEffects, RecursivelySpeculatable, SingleBlock]> {
  let arguments = !con((ins Variadic<Tile_TileOf<[Tile_Number]>>:$sources, I64Attr:$axis), attributes);
  let results = (outs Variadic<Tile_Numbers>:$combined);
  let regions = (region SizedRegion<1>:$combiner);
  let assemblyFormat = "$sources attr-dict `:` type($sources) `->` type($combined) $combiner";
  let hasRegionVerifier = 1;
}

def Tile_ReduceOp : Tile_CombiningOp<"reduce"> {
  let summary = "combines along an axis, in any order; tiles of rank 1 give scalars";
  let description = "The region takes one scalar of each source for the left side, then one of each for the right.";
}

def Tile_ScanOp : Tile_CombiningOp<"scan", (ins BoolAttr:$reverse)> {
  let summary = "inclusive prefixes along an axis; the region is associative and its left side comes first";
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, ReturnLike, ParentOneOf<["ReduceOp", "ScanOp"]>]> {
  let summary = "the result of a combiner";
  let arguments = (ins Variadic<Tile_Number>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

def Tile_HistogramOp : Tile_Op<"histogram", [Pure]> {
  let summary = "result[i] counts the elements equal to i; the others are dropped";
  let arguments = (ins Tile_TileOf<[I32]>:$source);
  let results = (outs Tile_TileOf<[I32]>:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

//===-- Debugging -------------------------------------------------------------------------------===//

def Tile_PrintOp : Tile_Op<"print", [Tile_Writes]> {
  let summary = "prints a line per element: `pid (0, 0, 0) idx (3) <prefix><values, with commas>`";
  let description = "The values have one shape. `is_signed` has a 0 or 1 for each. The prefix is plain text.";
  let arguments = (ins StrAttr:$prefix, Variadic<Tile_Value>:$values, DenseI64ArrayAttr:$is_signed,
                       BoolAttr:$hex);
  let assemblyFormat = "$prefix attr-dict (`,` $values^ `:` type($values))?";
  let hasVerifier = 1;
}

def Tile_AssertOp : Tile_Op<"assert", [Tile_Writes]> {
  let summary = "fails the launch where a lane is false, reporting that lane's `detail` if there is one";
  let arguments = (ins Tile_Mask:$condition, Optional<Tile_ValueOf<I64>>:$detail, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict `:` type($condition) (`detail` $detail^ `:` type($detail))?";
  let hasVerifier = 1;
}

def Tile_BarrierOp : Tile_Op<"barrier", [Tile_ReadsAndWrites]> {
  let summary = "this program's earlier accesses take effect before its later ones, through any pointer";
  let assemblyFormat = "attr-dict";
}

def Tile_ClockOp : Tile_Op<"clock", [Tile_ReadsAndWrites]> {
  let summary = "nanoseconds since an unspecified moment";
  let results = (outs I64:$result);
  let assemblyFormat = "attr-dict";
}

#endif
