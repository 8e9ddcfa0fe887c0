#include "Decoder.h"

namespace tegula::sim {
namespace {

const Opcodes &opcodes() {
  static const Opcodes table = [] {
    Opcodes all;
    for (auto add : {addAccessOpcodes, addClusterOpcodes, addCollectiveOpcodes, addControlOpcodes,
                     addConvertOpcodes, addCopyOpcodes, addFenceOpcodes, addFloatOpcodes,
                     addIntegerOpcodes, addMatrixOpcodes, addMbarrierOpcodes, addMoveOpcodes,
                     addTensorMapOpcodes, addTensorMemoryOpcodes, addWgmmaOpcodes})
      add(all);
    return all;
  }();
  return table;
}

} // namespace

void Decoder::decode(Instruction &instruction) {
  current = &instruction;
  position = 0;
  label = {};
  follower.reset();
  modifiers.clear();
  std::string_view rest = instruction.opcode;
  size_t dot = rest.find('.');
  name = rest.substr(0, dot);
  while (dot != rest.npos) {
    rest.remove_prefix(dot + 1);
    dot = rest.find('.');
    modifiers.push_back(rest.substr(0, dot));
  }
  auto found = opcodes().find(name);
  if (found == opcodes().end())
    fail("the simulator lacks this instruction");
  instruction.operands.reserve(arguments.size() + 1);
  found->second(*this);
  if (!modifiers.empty())
    fail("the simulator lacks the modifier " + quoted(modifiers.front()) + " here");
  check(!more(), "too many operands");
}

void Decoder::fail(const std::string &reason) const {
  failAt(current->ptxLine, quoted(current->opcode) + ": " + reason);
}

void Decoder::check(bool condition, const char *reason) const {
  if (!condition)
    fail(reason);
}

void Decoder::require(int sm) const {
  if (origin().target < sm)
    fail(formatted("this instruction needs sm_%d, and the target is sm_%d", sm, origin().target));
}

void Decoder::requireFamily(std::initializer_list<int> families) const {
  std::string wanted;
  for (int family : families) {
    if (origin().suffix && origin().target / 10 == family / 10)
      return;
    wanted +=
        formatted("%ssm_%d%c", wanted.empty() ? "" : " or ", family, family == 90 ? 'a' : 'f');
  }
  fail(formatted("this instruction needs %s, and the target is sm_%d%.1s", wanted.c_str(),
                 origin().target, &origin().suffix));
}

bool Decoder::take(std::string_view modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

void Decoder::expect(std::string_view modifier) { chooseOne({modifier}); }

int Decoder::choose(Choices choices) {
  for (auto at = modifiers.begin(); at != modifiers.end(); ++at) {
    if (auto found = std::find(choices.begin(), choices.end(), *at); found != choices.end()) {
      modifiers.erase(at);
      return found - choices.begin();
    }
  }
  return -1;
}

unsigned Decoder::chooseOne(Choices choices) {
  if (int index = choose(choices); index >= 0)
    return index;
  std::string wanted;
  for (std::string_view choice : choices)
    (wanted += wanted.empty() ? "." : " or .") += choice;
  fail("the simulator has this instruction only with " + wanted);
}

std::string_view Decoder::takePrefixed(std::string_view prefix) {
  for (std::string_view modifier : modifiers)
    if (modifier.starts_with(prefix) && take(modifier))
      return modifier;
  return {};
}

Type Decoder::peekType() const {
  for (std::string_view modifier : modifiers)
    if (auto type = typeNamed(modifier))
      return *type;
  fail("a type is missing, or the simulator lacks it");
}

Type Decoder::takeType() {
  Type type = peekType();
  take(kTypes[int(type)].name);
  return type;
}

Type Decoder::takeType(std::initializer_list<Type> allowed) {
  Type type = takeType();
  if (std::find(allowed.begin(), allowed.end(), type) == allowed.end())
    fail("the type " + quoted(kTypes[int(type)].name) + " is not allowed here");
  return type;
}

Space Decoder::takeSpace() {
  using enum Space;
  constexpr Space spaces[] = {Generic, Global, Shared, Shared, Shared,
                              Local,   Param,  Param,  Param,  Const};
  int chosen = choose({"global", "shared", "shared::cta", "shared::cluster", "local", "param",
                       "param::entry", "param::func", "const"});
  if (chosen == 3) {
    require(90);
    current->reachesPeers = true;
  }
  return spaces[1 + chosen];
}

void Decoder::takeOrder(Order otherwise) {
  int order = choose({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  current->order = order < 0 ? otherwise : Order(order);
  int scope = choose({"cluster", "cta", "gpu", "sys"});
  if (scope == 0)
    require(90);
  if (current->order != Order::Weak)
    current->scope = scope == 0 ? Scope::Cluster : scope == 1 ? Scope::Program : Scope::Device;
}

bool Decoder::takeRounding() {
  int rounding = choose({"rn", "rz", "rm", "rp"});
  current->rounding = Rounding(std::max(rounding, 0));
  return rounding >= 0;
}

bool Decoder::takeCacheHints() {
  choose({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
          "L1::no_allocate"});
  if (choose({"L2::evict_normal", "L2::evict_first", "L2::evict_last"}) >= 0)
    require(100);
  choose({"L2::64B", "L2::128B", "L2::256B"});
  return take("L2::cache_hint");
}

const Argument &Decoder::peek() const {
  check(more(), "too few operands");
  return arguments[position];
}

const Argument &Decoder::next() {
  const Argument &argument = peek();
  ++position;
  return argument;
}

void Decoder::resultAndPredicate(Type type) {
  const Argument &argument = next();
  if (argument.kind == Argument::Pair) {
    addResult(argument.items[0], type);
    addResult(argument.items[1], Type::Pred);
  } else {
    addResult(argument, type);
    addSink();
  }
}

const Argument *Decoder::listOf(const Argument &argument, unsigned count) const {
  bool list = argument.kind == Argument::List;
  if ((list ? argument.items.size() : 1) != count)
    fail(formatted("expected a list of %u operands", count));
  return list ? argument.items.data() : &argument;
}

void Decoder::results(Type type, unsigned count, bool mayBeWider) {
  const Argument *items = listOf(next(), count);
  for (unsigned i = 0; i < count; ++i)
    addResult(items[i], type, mayBeWider);
}

void Decoder::sources(Type type, unsigned count, bool mayBeWider) {
  const Argument *items = listOf(next(), count);
  for (unsigned i = 0; i < count; ++i)
    addSource(items[i], type, mayBeWider);
}

uint64_t Decoder::immediate() {
  const Argument &argument = next();
  check(argument.kind == Argument::Number && argument.literal.kind == Literal::Integer,
        "expected an integer constant");
  return argument.literal.bits;
}

void Decoder::uniform(Type type, unsigned count) {
  result(type);
  while (count--)
    source(type);
}

void Decoder::checkWidth(const Argument &argument, Type type, bool mayBeWider) const {
  if (argument.kind == Argument::Name)
    fail(quoted(argument.name) + " is not declared");
  check(argument.kind == Argument::Register, "expected a register");
  unsigned has = argument.operand.bytes, needs = bytesOf(type);
  bool special = argument.operand.bank != Bank::Registers && needs == 2 && has == 4;
  if (has != needs && !special && !(mayBeWider && needs && has > needs))
    fail(quoted(argument.name) + " does not fit the type " + quoted(kTypes[int(type)].name));
}

void Decoder::addResult(const Argument &argument, Type type, bool mayBeWider) {
  if (argument.kind == Argument::Sink)
    return addSink();
  if (argument.kind == Argument::List && argument.items.size() == 1)
    return addResult(argument.items[0], type, mayBeWider);
  checkWidth(argument, type, mayBeWider);
  check(argument.operand.bank == Bank::Registers && !argument.operand.negated,
        "this operand cannot be written");
  current->operands.emplace_back(argument.operand).written = true;
}

void Decoder::addSource(const Argument &argument, Type type, bool mayBeWider) {
  if (argument.kind == Argument::Number)
    return addConstant(literalAs(argument.literal, type), type);
  if (argument.kind == Argument::List && argument.items.size() == 1)
    return addSource(argument.items[0], type, mayBeWider);
  if (argument.kind != Argument::Symbol) {
    checkWidth(argument, type, mayBeWider);
    return current->operands.push_back(argument.operand);
  }
  check(!addBase(argument, type), "the simulator lacks the address of shared memory here");
}

uint64_t Decoder::addBase(const Argument &argument, Type type) {
  if (argument.kind != Argument::Symbol) {
    addSource(argument, type);
    return 0;
  }
  const Variable &variable = argument.variable;
  bool wide = bytesOf(type) == 8;
  check(wide || (bytesOf(type) == 4 && windowOf(variable.space)), "an address does not fit here");
  if (variable.space != Space::Shared) {
    addConstant(variable.address + argument.literal.bits, type);
    return 0;
  }
  uint32_t row = variable.dynamic ? (wide ? kDynamicSharedWide : kDynamicShared)
                                  : (wide ? kOwnSharedWide : kOwnShared);
  current->operands.push_back({row, Bank::Special, uint8_t(bytesOf(type))});
  return (variable.dynamic ? 0 : variable.address) + argument.literal.bits;
}

Space Decoder::addAddress(const Argument &argument, Space space) {
  check(argument.kind == Argument::Address, "expected an address in brackets");
  const Argument &base = argument.items[0];
  uint64_t offset = argument.literal.bits;
  if (base.kind == Argument::Symbol) {
    // The parameters of calls live in local memory.
    Space actual = base.variable.space;
    check(space == actual || space == Space::Generic ||
              (space == Space::Param && actual == Space::Local),
          "the variable is in another state space");
    space = actual;
  } else if (space == Space::Param && !function.isKernel) {
    space = Space::Local;
  }
  bool narrow = base.kind == Argument::Register && base.operand.bytes == 4 && windowOf(space);
  offset += addBase(base, narrow ? Type::U32 : Type::U64);
  addConstant(offset, Type::U64);
  return space;
}

void Decoder::addConstant(uint64_t value, Type type) {
  current->operands.push_back(linker.constant(value, bytesOf(type)));
}

void Decoder::addSink() { current->operands.push_back({kSink, Bank::Special, 8, false, true}); }

} // namespace tegula::sim
