#ifndef TEGULA_DIALECT_TILE_TILEBASE_TD
#define TEGULA_DIALECT_TILE_TILEBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::tegula::tile";
  let summary = "Block-level kernels: one program works on whole tiles";
  let description = [{
    A kernel is one `func.func` with every call inlined. Values are scalars, or ranked tensors
    (tiles) of any positive sizes. `arith`, `math` and `scf` serve where they can. Unlike upstream,
    integer division by zero, `INT_MIN / -1` and an oversized shift give an unspecified value and
    never trap.

    Argument attributes say what the kernel was specialised on:
      - `tile.name`: the parameter's name, for messages.
      - `tile.divisibility`: a power of two that divides the integer, or the address in bytes.
      - `tile.alias_group`: pointers of different groups share no memory that the kernel writes.
        A pointer without one may overlap any other.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let hasConstantMaterializer = 1;
  let useDefaultTypePrinterParser = 1;
}

def Tile_PointerType : TypeDef<Tile_Dialect, "Pointer"> {
  let mnemonic = "ptr";
  let summary = "a pointer to numbers in global memory";
  let parameters = (ins "::mlir::Type":$pointee);
  let assemblyFormat = "`<` $pointee `>`";
  let genVerifyDecl = 1;
}

def Tile_ViewType : TypeDef<Tile_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "a strided array that is read and written one block at a time";
  let parameters = (ins "::mlir::RankedTensorType":$block);
  let assemblyFormat = "`<` $block `>`";
}

def Tile_Number : AnyTypeOf<[AnySignlessInteger, AnyFloat]>;
def Tile_Element : AnyTypeOf<[AnySignlessInteger, AnyFloat, Tile_PointerType]>;
class Tile_TileOf<list<Type> elements> : StaticShapeTensorOf<elements>;
class Tile_ValueOf<Type element> : AnyTypeOf<[element, Tile_TileOf<[element]>]>;

def Tile_Tile : Tile_TileOf<[Tile_Element]>;
def Tile_Value : Tile_ValueOf<Tile_Element>;
def Tile_Numbers : Tile_ValueOf<Tile_Number>;
def Tile_Integers : Tile_ValueOf<AnySignlessInteger>;
def Tile_Floats : Tile_ValueOf<AnyFloat>;
def Tile_Mask : Tile_ValueOf<I1>;
def Tile_Pointers : Tile_ValueOf<Tile_PointerType>;

// A string from a fixed set. Python reads these as they are, with no table of numbers to keep in step.
class Tile_Keyword<list<string> words> : StringBasedAttr<
    And<[CPred<"::llvm::isa<::mlir::StringAttr>($_self)">,
         Or<!foreach(word, words,
              CPred<"::llvm::cast<::mlir::StringAttr>($_self).getValue() == \"" # word # "\"">)>]>,
    "one of " # !interleave(words, ", ")>;

def Tile_Ordering : Tile_Keyword<["relaxed", "acquire", "release", "acq_rel"]>;
def Tile_Scope : Tile_Keyword<["cta", "gpu", "sys"]>;
def Tile_CacheHint : Tile_Keyword<["ca", "cg", "cv", "wb", "cs", "wt"]>;
def Tile_EvictionHint : Tile_Keyword<["evict_first", "evict_last"]>;
def Tile_GridAxis : ConfinedAttr<I64Attr, [IntMinValue<0>, IntMaxValue<2>]>;

#endif
