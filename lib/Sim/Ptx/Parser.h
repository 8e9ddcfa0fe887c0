#pragma once

// What the module parser (Parser.cpp) and the function parser (Functions.cpp) share.
//
// Nothing recurses, so every function has its own fixed registers and local memory in a thread.

#include "Code.h"
#include "Lexer.h"

#include <deque>
#include <unordered_map>

namespace tegula::sim {

/// A variable or parameter as it is declared.
struct Declaration {
  std::string_view name;
  Type type = Type::B8;
  uint64_t alignment = 1, size = 0;
  bool unsized = false;
};
Declaration parseDeclaration(Cursor &cursor);

struct Variable {
  Space space = Space::Global;
  uint64_t address = 0, size = 0, alignment = 1;
  bool dynamic = false; ///< Extern shared memory, whose address depends on the kernel.
  bool placed = true;   ///< Shared variables of the module get an address at their first use.
};

struct Function {
  enum State : uint8_t { Declared, Defined, Decoding, Decoded };
  std::string_view name;
  uint32_t source = 0;
  State state = Declared;
  bool isKernel = false;
  KernelInfo info;
  std::vector<Declaration> parameters, results;
  std::vector<Variable> slots; ///< Where its results, then its parameters, are.
  std::vector<std::string_view> callees;
  Cursor body;
  uint32_t entry = 0;
  Operand returnAddress;
  std::optional<bool> byPair; ///< The cta_group of its tcgen05 instructions.
};

struct Names {
  std::unordered_map<std::string_view, Variable *> variables;
  std::unordered_map<std::string_view, Function *> functions;
};

struct Source {
  std::vector<Token> tokens;
  int target = 0;
  char suffix = 0; ///< The "a" of sm_90a, or the "f" of sm_100f.
  Names names;     ///< Those that other sources do not see.
};

/// How much of each kind of storage is taken.
struct Footprint {
  uint32_t rows = 0;
  uint64_t local = 0, shared = kSharedBase, dynamicAlignment = 16;
};

struct Linker {
  Code &code;
  DeviceMemory &memory;
  std::vector<Source> sources;
  Names visible;
  std::deque<Variable> variables;
  std::deque<Function> functions;
  Footprint used;
  uint64_t constantBytes = 0;
  std::unordered_map<uint64_t, uint32_t> constantRows[2]; ///< Of 32 and of 64 bits.

  Variable *findVariable(uint32_t source, std::string_view name);
  Function *findFunction(uint32_t source, std::string_view name);
  Operand constant(uint64_t value, unsigned bytes);
  Operand newRegister(unsigned bytes);
  /// Gives a local or shared variable its address.
  void place(Variable &variable, const Cursor &where);
  /// Parses a global or constant variable's initial value, if any, and gives it memory.
  Variable defineData(Cursor &cursor, uint32_t source, Declaration declared, Space space);
};

uint64_t literalAs(Literal literal, Type type);

void decodeFunction(Linker &linker, Function &function);

} // namespace tegula::sim
