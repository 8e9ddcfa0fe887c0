#pragma once

// Turns one parsed statement into an Instruction. Each opcode has a function that takes the
// modifiers and operands that it understands; anything left over is an error that names it.

#include "Parser.h"

#include <initializer_list>
#include <span>

namespace tegula::sim {

/// An operand as it is written.
struct Argument {
  enum Kind : uint8_t { Register, Number, Symbol, Name, Sink, List, Address, Pair };
  Kind kind = Name;
  Operand operand;
  Literal literal; ///< A number, or the offset from a symbol or in an address.
  Variable variable;
  std::string_view name;
  std::vector<Argument> items;
};

class Decoder {
public:
  using Choices = std::initializer_list<std::string_view>;

  Decoder(Linker &linker, Function &function) : linker(linker), function(function) {}

  /// Fills in `instruction`, whose opcode is set, from `arguments`.
  void decode(Instruction &instruction);

  Instruction *operator->() { return current; }
  [[noreturn]] void fail(const std::string &reason) const;
  void check(bool condition, const char *reason) const;
  void require(int sm) const;
  /// Asks for an `a` or `f` target of one of these families, such as 100 for sm_103a.
  void requireFamily(std::initializer_list<int> families) const;
  const Source &origin() const { return linker.sources[function.source]; }

  bool take(std::string_view modifier);
  void expect(std::string_view modifier);
  /// Takes one of the modifiers and gives its index, or -1.
  int choose(Choices modifiers);
  unsigned chooseOne(Choices modifiers);
  std::string_view takePrefixed(std::string_view prefix);
  Type peekType() const;
  Type takeType();
  Type takeType(std::initializer_list<Type> allowed);
  Space takeSpace();
  void takeOrder(Order otherwise);
  bool takeRounding();
  /// Takes cache hints, and says if a cache policy operand follows.
  bool takeCacheHints();

  // These consume the next argument and append operands.
  bool more() const { return position < arguments.size(); }
  const Argument &peek() const;
  const Argument &next();
  void result(Type type) { addResult(next(), type); }
  void source(Type type) { addSource(next(), type); }
  /// `d` or `d|p`: always two operands.
  void resultAndPredicate(Type type);
  void results(Type type, unsigned count, bool mayBeWider = false);
  void sources(Type type, unsigned count, bool mayBeWider = false);
  /// Two operands: a base and a 64-bit offset. Gives the space that the address lies in.
  Space address(Space space) { return addAddress(next(), space); }
  uint64_t immediate();
  /// One result and `count` sources of the same type.
  void uniform(Type type, unsigned count);

  void addResult(const Argument &argument, Type type, bool mayBeWider = false);
  void addSource(const Argument &argument, Type type, bool mayBeWider = false);
  /// Adds an operand for an address, and gives the constant that must be added to it.
  uint64_t addBase(const Argument &argument, Type type);
  Space addAddress(const Argument &argument, Space space);
  void addConstant(uint64_t value, Type type);
  void addSink();

  Linker &linker;
  Function &function;
  std::string_view name; ///< The opcode without its modifiers.
  std::vector<Argument> arguments;
  std::string_view label;              ///< The label that the instruction needs resolved, if any.
  std::optional<Instruction> follower; ///< A second instruction for the same statement.

private:
  const Argument *listOf(const Argument &argument, unsigned count) const;
  void checkWidth(const Argument &argument, Type type, bool mayBeWider) const;

  Instruction *current = nullptr;
  std::vector<std::string_view> modifiers;
  size_t position = 0;
};

using Opcodes = std::unordered_map<std::string_view, void (*)(Decoder &)>;
void addAccessOpcodes(Opcodes &opcodes);
void addClusterOpcodes(Opcodes &opcodes);
void addCollectiveOpcodes(Opcodes &opcodes);
void addControlOpcodes(Opcodes &opcodes);
void addConvertOpcodes(Opcodes &opcodes);
void addCopyOpcodes(Opcodes &opcodes);
void addFenceOpcodes(Opcodes &opcodes);
void addFloatOpcodes(Opcodes &opcodes);
void addIntegerOpcodes(Opcodes &opcodes);
void addMatrixOpcodes(Opcodes &opcodes);
void addMbarrierOpcodes(Opcodes &opcodes);
void addMoveOpcodes(Opcodes &opcodes);
void addTensorMapOpcodes(Opcodes &opcodes);
void addTensorMemoryOpcodes(Opcodes &opcodes);
void addWgmmaOpcodes(Opcodes &opcodes);

/// For the opcodes that integers and floats share, such as add.
void decodeFloatArithmetic(Decoder &decoder);

/// st.async and red.async, once .async is taken.
void decodeAsyncStore(Decoder &decoder);
/// barrier.cluster, once .cluster is taken.
void decodeClusterBarrier(Decoder &decoder);

/// Fuses products into sums, in a decoded function that starts at the instruction `entry`.
void contract(std::span<Instruction> function, uint32_t entry);
/// Makes an fma of `sum`, whose operand `side` is the result of `product`.
void fuseIntoSum(Instruction &sum, unsigned side, const Instruction &product);

} // namespace tegula::sim
