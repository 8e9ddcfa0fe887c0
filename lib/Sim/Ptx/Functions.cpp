// Function bodies: scopes, declarations, labels, line information and operands.

#include "Decoder.h"

#include <charconv>

namespace tegula::sim {
namespace {

constexpr unsigned kDeepestScope = 100;

struct NameScope {
  /// `%r<9>` or a single register. Rows are given out at first use, since most are never used.
  struct Registers {
    uint8_t bytes;
    uint32_t count;
    std::unordered_map<uint32_t, Operand> used;
  };
  struct Jump {
    std::string_view label;
    uint32_t instruction, slot;
  };
  std::unordered_map<std::string_view, Registers> singles, ranges;
  std::unordered_map<std::string_view, Variable> variables;
  std::unordered_map<std::string_view, uint32_t> labels;
  std::vector<Jump> jumps;
};

std::optional<uint32_t> specialRow(std::string_view name) {
  static const std::unordered_map<std::string_view, uint32_t> scalars = {
      {"%laneid", kLaneId},
      {"%warpid", kWarpId},
      {"%lanemask_eq", kLaneMaskEq},
      {"%lanemask_lt", kLaneMaskLt},
      {"%lanemask_le", kLaneMaskLe},
      {"%lanemask_gt", kLaneMaskGt},
      {"%lanemask_ge", kLaneMaskGe},
      {"%envreg1", kWorkspaceHigh},
      {"%envreg2", kWorkspaceLow},
      {"%cluster_ctarank", kRank},
      {"%cluster_nctarank", kRanks},
      {"%is_explicit_cluster", kExplicitCluster},
      {"%smid", kSmId},
      {"%nsmid", kSmCount},
      {"%dynamic_smem_size", kDynamicSharedSize},
      {"%total_smem_size", kTotalSharedSize}};
  static const std::unordered_map<std::string_view, uint32_t> vectors = {
      {"%tid.", kTid},
      {"%ntid.", kNtid},
      {"%ctaid.", kCtaid},
      {"%nctaid.", kNctaid},
      {"%clusterid.", kClusterId},
      {"%nclusterid.", kClusterCount},
      {"%cluster_ctaid.", kIdInCluster},
      {"%cluster_nctaid.", kClusterShape}};
  if (auto found = scalars.find(name); found != scalars.end())
    return found->second;
  auto found = vectors.find(name.substr(0, name.size() - 1));
  if (found != vectors.end() && name.back() >= 'x' && name.back() <= 'z')
    return found->second + (name.back() - 'x');
  return std::nullopt;
}

std::optional<uint32_t> specialConstant(std::string_view name) {
  if (name == "%nwarpid")
    return 64;
  if (name == "WARP_SZ")
    return kLanes;
  return std::nullopt;
}

class FunctionParser {
public:
  FunctionParser(Linker &linker, Function &function)
      : linker(linker), function(function), code(linker.code), cursor(function.body),
        decoder(linker, function) {}

  void run() {
    function.entry = code.instructions.size();
    scopes.emplace_back();
    size_t slot = 0;
    for (auto *list : {&function.results, &function.parameters})
      for (const Declaration &declared : *list)
        scopes.back().variables[declared.name] = function.slots[slot++];
    while (!scopes.empty())
      parseStatement();
    decoder.arguments.clear();
    decoder.decode(append("ret"));
    contract(std::span(code.instructions).subspan(function.entry), function.entry);
  }

private:
  void parseStatement() {
    if (cursor.peek().kind == Token::Directive)
      return parseDirective();
    if (cursor.accept("{")) {
      if (scopes.size() > kDeepestScope)
        cursor.fail("scopes are nested too deeply");
      scopes.emplace_back();
    } else if (cursor.accept("}")) {
      closeScope();
    } else if (!cursor.accept(";")) {
      parseInstruction();
    }
  }

  void closeScope() {
    NameScope scope = std::move(scopes.back());
    scopes.pop_back();
    for (const NameScope::Jump &jump : scope.jumps) {
      Instruction &from = code.instructions[jump.instruction];
      if (auto found = scope.labels.find(jump.label); found != scope.labels.end())
        (from.table.empty() ? from.target : from.table[jump.slot]) = found->second;
      else if (scopes.empty())
        failAt(from.ptxLine, "there is no label " + quoted(jump.label));
      else
        scopes.back().jumps.push_back(jump);
    }
  }

  void parseDirective() {
    std::string_view name = cursor.next().text;
    if (name == ".loc")
      return parseLocation();
    if (name == ".reg") {
      parseRegisters();
    } else if (name == ".pragma") {
      do
        cursor.string();
      while (cursor.accept(","));
    } else if (name == ".local" || name == ".param" || name == ".shared") {
      Declaration declared = parseDeclaration(cursor);
      Variable variable{name == ".shared" ? Space::Shared : Space::Local, 0, declared.size,
                        declared.alignment};
      linker.place(variable, cursor);
      scopes.back().variables[declared.name] = variable;
    } else if (name == ".global" || name == ".const") {
      Declaration declared = parseDeclaration(cursor);
      scopes.back().variables[declared.name] = linker.defineData(
          cursor, function.source, declared, name == ".const" ? Space::Const : Space::Global);
    } else {
      cursor.fail("the simulator lacks the directive " + quoted(name));
    }
    cursor.expect(";");
  }

  void parseRegisters() {
    const Token &token = cursor.next();
    auto type = typeNamed(token.text.substr(1));
    if (token.kind != Token::Directive || !type)
      cursor.fail("the simulator lacks registers of type " + quoted(token.text));
    do {
      std::string_view name = cursor.word();
      NameScope::Registers registers{uint8_t(bytesOf(*type)), 1};
      bool range = cursor.accept("<");
      if (range) {
        registers.count = cursor.integer(UINT32_MAX);
        cursor.expect(">");
      }
      if (!(range ? scopes.back().ranges : scopes.back().singles).emplace(name, registers).second)
        cursor.fail(quoted(name) + " is declared twice");
    } while (cursor.accept(","));
  }

  std::array<uint32_t, 3> parsePlace() {
    std::array<uint32_t, 3> place;
    for (uint32_t &part : place)
      part = cursor.integer(UINT32_MAX);
    return place;
  }

  uint32_t intern(const std::array<uint32_t, 3> &place, uint32_t caller) {
    auto [found, fresh] = interned.try_emplace({place[0], place[1], caller}, code.locations.size());
    if (fresh)
      code.locations.push_back({function.source, place[0], place[1], caller});
    return found->second;
  }

  void parseLocation() {
    auto place = parsePlace();
    uint32_t caller = 0;
    while (cursor.accept(",")) {
      if (cursor.accept("inlined_at")) {
        auto site = parsePlace();
        caller = latest.contains(site) ? latest[site] : intern(site, 0);
      } else {
        cursor.expect("function_name");
        cursor.word();
        if (cursor.accept("+"))
          cursor.literal();
      }
    }
    // Line 0 marks code that the compiler merged or made up: it stays with the line before.
    if (place[1])
      location = latest[place] = intern(place, caller);
  }

  Instruction &append(std::string_view opcode) {
    if (code.instructions.size() >= Code::kMostInstructions)
      cursor.fail("the module has too many instructions");
    Instruction &instruction = code.instructions.emplace_back();
    instruction.opcode = opcode;
    instruction.location = location;
    instruction.ptxLine = cursor.peek().line;
    return instruction;
  }

  void parseLabel(std::string_view name) {
    if (cursor.accept(".branchtargets")) {
      do
        tables[name].push_back(cursor.word());
      while (cursor.accept(","));
    } else if (!scopes.back().labels.emplace(name, code.instructions.size()).second) {
      cursor.fail("the label " + quoted(name) + " is defined twice");
    }
  }

  void parseInstruction() {
    std::optional<Operand> guard;
    if (cursor.accept("@")) {
      Argument argument = parseSimple();
      if (argument.kind != Argument::Register || argument.operand.bytes)
        cursor.fail("a guard must be a predicate register");
      guard = argument.operand;
    }
    std::string_view opcode = cursor.word();
    if (!guard && cursor.accept(":"))
      return parseLabel(opcode);
    Instruction &instruction = append(opcode);
    instruction.guarded = guard.has_value();
    instruction.guard = guard.value_or(Operand());
    decoder.arguments.clear();
    if (!cursor.accept(";")) {
      do
        decoder.arguments.push_back(parseArgument());
      while (cursor.accept(","));
      cursor.expect(";");
    }
    decoder.decode(instruction);
    if (!decoder.label.empty())
      noteJumps(instruction);
    if (decoder.follower)
      append(opcode) = *decoder.follower;
  }

  void noteJumps(Instruction &instruction) {
    uint32_t index = code.instructions.size() - 1;
    if (instruction.flow == Flow::Branch)
      return scopes.back().jumps.push_back({decoder.label, index, 0});
    if (!tables.contains(decoder.label))
      cursor.fail("there are no branch targets " + quoted(decoder.label));
    for (std::string_view label : tables[decoder.label]) {
      scopes.back().jumps.push_back({label, index, uint32_t(instruction.table.size())});
      instruction.table.push_back(0);
    }
  }

  Argument parseArgument() {
    if (cursor.accept("{"))
      return parseList("}");
    if (cursor.accept("("))
      return parseList(")");
    if (cursor.accept("["))
      return parseAddress();
    Argument argument = parseSimple();
    if (argument.kind == Argument::Symbol)
      argument.literal.bits = parseOffset();
    if (!cursor.accept("|"))
      return argument;
    Argument pair{Argument::Pair};
    pair.items = {argument, parseSimple()};
    return pair;
  }

  Argument parseList(std::string_view closer) {
    Argument list{Argument::List};
    if (cursor.accept(closer))
      return list;
    do
      list.items.push_back(parseSimple());
    while (cursor.accept(","));
    cursor.expect(closer);
    return list;
  }

  uint64_t parseOffset() {
    uint64_t offset = 0;
    while (cursor.accept("+") || cursor.peek().text == "-")
      offset += cursor.integer(UINT64_MAX);
    return offset;
  }

  Argument parseAddress() {
    Argument address{Argument::Address};
    address.items.push_back(parseSimple());
    address.literal.bits = parseOffset();
    if (cursor.accept(",")) {
      cursor.expect("{");
      address.items.push_back(parseList("}"));
    }
    cursor.expect("]");
    return address;
  }

  Argument parseSimple() {
    Argument argument;
    bool negated = cursor.accept("!");
    if (!negated && cursor.peek().kind != Token::Word) {
      argument.kind = Argument::Number;
      argument.literal = cursor.literal();
      return argument;
    }
    argument.name = cursor.word();
    resolve(argument);
    if (negated && (argument.kind != Argument::Register || argument.operand.bytes))
      cursor.fail("only a predicate can be negated");
    argument.operand.negated = negated;
    return argument;
  }

  bool resolveRegister(Argument &argument, NameScope &scope) {
    std::string_view name = argument.name;
    auto use = [&](auto &declared, std::string_view key, uint32_t index) {
      auto found = declared.find(key);
      if (found == declared.end() || index >= found->second.count)
        return false;
      auto [slot, fresh] = found->second.used.try_emplace(index);
      if (fresh)
        slot->second = linker.newRegister(found->second.bytes);
      argument.kind = Argument::Register;
      argument.operand = slot->second;
      return true;
    };
    size_t digits = name.find_last_not_of("0123456789") + 1;
    uint32_t index = UINT32_MAX;
    std::from_chars(name.data() + digits, name.data() + name.size(), index);
    return use(scope.singles, name, 0) || use(scope.ranges, name.substr(0, digits), index);
  }

  void resolve(Argument &argument) {
    std::string_view name = argument.name;
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (resolveRegister(argument, *scope))
        return;
      if (auto found = scope->variables.find(name); found != scope->variables.end()) {
        argument.kind = Argument::Symbol;
        argument.variable = found->second;
        return;
      }
    }
    if (Variable *variable = linker.findVariable(function.source, name)) {
      if (variable->dynamic)
        linker.used.dynamicAlignment = std::max(linker.used.dynamicAlignment, variable->alignment);
      else if (!variable->placed)
        linker.place(*variable, cursor);
      argument.kind = Argument::Symbol;
      argument.variable = *variable;
    } else if (auto row = specialRow(name)) {
      argument.kind = Argument::Register;
      argument.operand = {*row, Bank::Special, uint8_t(*row == kExplicitCluster ? 0 : 4)};
      if (name.starts_with("%envreg") && !code.workspace.host)
        code.workspace = linker.memory.allocate(8);
    } else if (auto value = specialConstant(name)) {
      argument.kind = Argument::Number;
      argument.literal.bits = *value;
    } else if (name == "_") {
      argument.kind = Argument::Sink;
    }
  }

  Linker &linker;
  Function &function;
  Code &code;
  Cursor cursor;
  Decoder decoder;
  std::vector<NameScope> scopes;
  std::unordered_map<std::string_view, std::vector<std::string_view>> tables;
  std::map<std::array<uint32_t, 3>, uint32_t> interned, latest;
  uint32_t location = 0;
};

} // namespace

void decodeFunction(Linker &linker, Function &function) { FunctionParser(linker, function).run(); }

} // namespace tegula::sim
