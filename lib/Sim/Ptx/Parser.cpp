// The top level of a module: directives, variables and function headers.

#include "Parser.h"

#include <cstring>

namespace tegula::sim {
namespace {

constexpr uint64_t kMostVariableBytes = 1 << 28, kMostLocalBytes = 512 << 10;
constexpr uint64_t kMostStaticSharedBytes = 48 << 10, kMostParameterBytes = 32764;
constexpr unsigned kDeepestCall = 200;

std::vector<Declaration> parseParameters(Cursor &cursor) {
  std::vector<Declaration> parameters;
  if (!cursor.accept("(") || cursor.accept(")"))
    return parameters;
  do {
    cursor.expect(".param");
    parameters.push_back(parseDeclaration(cursor));
  } while (cursor.accept(","));
  cursor.expect(")");
  return parameters;
}

std::array<uint32_t, 3> parseExtents(Cursor &cursor) {
  std::array<uint32_t, 3> extents{1, 1, 1};
  unsigned axis = 0;
  do
    extents[axis++] = cursor.integer(1024);
  while (axis < 3 && cursor.accept(","));
  return extents;
}

void parseAttributes(Cursor &cursor, KernelInfo &info) {
  while (cursor.peek().kind == Token::Directive) {
    std::string_view name = cursor.next().text;
    if (name == ".reqntid" || name == ".maxntid") {
      auto extents = parseExtents(cursor);
      info.maxThreads = extents[0] * extents[1] * extents[2];
      if (name == ".reqntid")
        info.exactBlock = extents;
    } else if (name == ".maxnreg") {
      info.maxRegisters = cursor.integer(1024);
    } else if (name == ".minnctapersm" || name == ".maxnctapersm") {
      cursor.integer(1024);
    } else if (name == ".maxclusterrank") {
      info.maxClusterSize = cursor.integer(1024);
    } else if (name == ".reqnctapercluster") {
      info.exactCluster = parseExtents(cursor);
    } else if (name == ".explicitcluster") {
      info.needsCluster = true;
    } else if (name == ".pragma") {
      cursor.string();
      cursor.expect(";");
    } else if (name != ".noreturn") {
      cursor.fail("the simulator lacks the directive " + quoted(name));
    }
  }
}

/// Steps over a body, noting what it calls.
void skipBody(Cursor &cursor, Function &function) {
  for (unsigned depth = 1; depth;) {
    const Token &token = cursor.next();
    if (token.kind == Token::Punctuation) {
      depth += (token.text[0] == '{') - (token.text[0] == '}');
    } else if (token.text == "call" || token.text == "call.uni") {
      if (cursor.accept("(")) {
        while (!cursor.accept(")"))
          cursor.next();
        cursor.expect(",");
      }
      function.callees.push_back(cursor.word());
    }
  }
}

class ModuleParser {
public:
  ModuleParser(Linker &linker, uint32_t index)
      : linker(linker), index(index), source(linker.sources[index]), cursor(source.tokens.data()) {}

  void run() {
    parseHeader();
    while (cursor.peek().kind != Token::End)
      parseItem();
  }

private:
  void parseHeader() {
    cursor.expect(".version");
    if (cursor.literal().kind != Literal::Double)
      cursor.fail("expected a version such as 8.0");
    cursor.expect(".target");
    std::string_view name = cursor.word(), digits = name;
    if (digits.ends_with('a') || digits.ends_with('f')) {
      source.suffix = digits.back();
      digits.remove_suffix(1);
    }
    if (!digits.starts_with("sm_") || digits.size() < 5 || digits.size() > 6 ||
        digits.find_first_not_of("0123456789", 3) != digits.npos)
      cursor.fail("unknown target " + quoted(name));
    source.target = std::stoi(std::string(digits.substr(3)));
    int sm = linker.code.sm;
    if (!runsOn(source.target, source.suffix, sm))
      cursor.fail(formatted("PTX for %s cannot run on sm_%d", std::string(name).c_str(), sm));
    while (cursor.accept(","))
      cursor.word();
    cursor.expect(".address_size");
    if (cursor.integer(64) != 64)
      cursor.fail("the simulator needs .address_size 64");
  }

  void parseItem() {
    if (cursor.accept(".file"))
      return parseFile();
    if (cursor.accept(".pragma")) {
      cursor.string();
      return cursor.expect(";");
    }
    bool external = cursor.accept(".extern");
    bool weak = cursor.accept(".weak") || cursor.accept(".common");
    Names &names = weak || cursor.accept(".visible") ? linker.visible : source.names;
    if (cursor.accept(".entry"))
      parseFunction(names, true, weak);
    else if (cursor.accept(".func"))
      parseFunction(names, false, weak);
    else if (cursor.accept(".global"))
      parseVariable(names, Space::Global, external, weak);
    else if (cursor.accept(".const"))
      parseVariable(names, Space::Const, external, weak);
    else if (cursor.accept(".shared"))
      parseVariable(names, Space::Shared, external, weak);
    else
      cursor.unexpected("a function or a variable");
  }

  void parseFile() {
    uint32_t number = cursor.integer(UINT32_MAX);
    std::string path = cursor.string();
    if (cursor.peek().kind == Token::String)
      path += "/" + cursor.string();
    linker.code.files[{index, number}] = path;
    while (cursor.accept(","))
      cursor.integer(UINT64_MAX);
  }

  void parseVariable(Names &names, Space space, bool external, bool weak) {
    Declaration declared = parseDeclaration(cursor);
    if (external && space != Space::Shared)
      return cursor.expect(";");
    Variable variable{space, 0, declared.size, declared.alignment, external, false};
    if (space != Space::Shared)
      variable = linker.defineData(cursor, index, declared, space);
    cursor.expect(";");
    if (!names.variables.emplace(declared.name, &linker.variables.emplace_back(variable)).second &&
        !weak)
      cursor.fail(quoted(declared.name) + " is defined twice");
  }

  void parseFunction(Names &names, bool isKernel, bool weak) {
    Function function;
    function.source = index;
    function.isKernel = isKernel;
    if (!isKernel)
      function.results = parseParameters(cursor);
    function.name = cursor.word();
    function.parameters = parseParameters(cursor);
    parseAttributes(cursor, function.info);
    if (cursor.accept(";"))
      return;
    cursor.expect("{");
    function.body = cursor;
    function.state = Function::Defined;
    skipBody(cursor, function);
    if (!names.functions.contains(function.name))
      names.functions[function.name] = &linker.functions.emplace_back(function);
    else if (!weak)
      cursor.fail(quoted(function.name) + " is defined twice");
  }

  Linker &linker;
  uint32_t index;
  Source &source;
  Cursor cursor;
};

/// Callees come first, so that lanes inside a call run before those that wait after it.
void decodeCallees(Linker &linker, Function &caller, unsigned depth) {
  if (depth > kDeepestCall)
    caller.body.fail("calls are nested too deeply");
  for (std::string_view name : caller.callees) {
    Function *callee = linker.findFunction(caller.source, name);
    if (!callee || callee->isKernel || callee->state == Function::Decoded)
      continue;
    if (callee->state == Function::Decoding)
      caller.body.fail("the simulator lacks recursion, which " + quoted(name) + " needs");
    callee->state = Function::Decoding;
    decodeCallees(linker, *callee, depth + 1);
    for (auto *list : {&callee->results, &callee->parameters})
      for (const Declaration &declared : *list)
        linker.place(callee->slots.emplace_back(Space::Local, 0, declared.size, declared.alignment),
                     callee->body);
    callee->returnAddress = linker.newRegister(4);
    decodeFunction(linker, *callee);
    callee->state = Function::Decoded;
  }
}

void decodeKernel(Linker &linker, Function &kernel) {
  KernelInfo &info = kernel.info;
  uint64_t end = 0;
  for (const Declaration &declared : kernel.parameters) {
    uint64_t offset = alignUp(end, declared.alignment);
    end = offset + declared.size;
    if (end > kMostParameterBytes)
      kernel.body.fail("the parameters of " + quoted(kernel.name) + " take too much space");
    info.parameters.push_back({uint32_t(offset), uint32_t(declared.size)});
    kernel.slots.push_back({Space::Param, offset, declared.size, declared.alignment});
  }
  decodeFunction(linker, kernel);
  const Footprint &used = linker.used;
  info.name = kernel.name;
  info.staticSharedBytes = used.shared - kSharedBase;
  info.localBytes = used.local;
  info.constantBytes = linker.constantBytes;
  linker.code.infos.push_back(info);
  linker.code.kernels.push_back({kernel.entry, uint32_t(linker.code.instructions.size()), used.rows,
                                 uint32_t(alignUp(used.shared, used.dynamicAlignment))});
}

uint64_t parseInitialValue(Cursor &cursor, Linker &linker, uint32_t source, Type type) {
  auto address = [&] {
    bool generic = cursor.accept("generic") && cursor.accept("(");
    std::string_view name = cursor.word();
    Variable *variable = linker.findVariable(source, name);
    if (!variable || variable->space == Space::Shared)
      cursor.fail("the simulator cannot take the address of " + quoted(name));
    if (generic)
      cursor.expect(")");
    return variable->address + (cursor.accept("+") ? cursor.integer(UINT64_MAX) : 0);
  };
  if (cursor.peek().kind == Token::Word)
    return address();
  Literal literal = cursor.literal();
  if (!cursor.accept("("))
    return literalAs(literal, type);
  // 0xFF00(name) stands for one byte of an address.
  uint64_t value = (address() & literal.bits) >> (std::countr_zero(literal.bits) & 63);
  cursor.expect(")");
  return value;
}

} // namespace

uint64_t literalAs(Literal literal, Type type) {
  if (type == Type::Pred)
    return literal.bits != 0;
  if (literal.kind == Literal::Single && type == Type::F64)
    return encodeFloat(asFloat(literal.bits), type);
  if (literal.kind == Literal::Double && bytesOf(type) < 8)
    return encodeFloat(asDouble(literal.bits), isFloat(type) ? type : Type::F32);
  return literal.bits;
}

Declaration parseDeclaration(Cursor &cursor) {
  Declaration declared;
  uint64_t elements = 1, alignment = 0;
  bool typed = false, pointer = false;
  while (cursor.peek().kind == Token::Directive) {
    std::string_view name = cursor.next().text;
    if (name == ".align") {
      uint64_t value = cursor.integer(1 << 16);
      if (!std::has_single_bit(value))
        cursor.fail("an alignment must be a power of two");
      // After .ptr it speaks of what is pointed at.
      alignment = pointer ? alignment : value;
    } else if (name == ".v2" || name == ".v4") {
      elements = name[2] - '0';
    } else if (name == ".ptr") {
      pointer = true;
    } else if (name == ".attribute") {
      for (const char *part : {"(", ".managed", ")"})
        cursor.expect(part);
    } else if (auto type = typeNamed(name.substr(1)); type && *type != Type::Pred) {
      declared.type = *type;
      typed = true;
    } else if (!pointer ||
               (name != ".global" && name != ".shared" && name != ".const" && name != ".local")) {
      cursor.fail("the simulator lacks " + quoted(name) + " in a declaration");
    }
  }
  if (!typed)
    cursor.unexpected("a type");
  declared.name = cursor.word();
  declared.size = elements * bytesOf(declared.type);
  declared.alignment = std::max(alignment, declared.size);
  while (cursor.accept("[")) {
    if (cursor.peek().text == "]")
      declared.unsized = true;
    else
      declared.size *= cursor.integer(kMostVariableBytes);
    if (declared.size > kMostVariableBytes)
      cursor.fail(quoted(declared.name) + " is too large");
    cursor.expect("]");
  }
  return declared;
}

Variable *Linker::findVariable(uint32_t source, std::string_view name) {
  for (Names *names : {&sources[source].names, &visible})
    if (auto found = names->variables.find(name); found != names->variables.end())
      return found->second;
  return nullptr;
}

Function *Linker::findFunction(uint32_t source, std::string_view name) {
  for (Names *names : {&sources[source].names, &visible})
    if (auto found = names->functions.find(name); found != names->functions.end())
      return found->second;
  return nullptr;
}

Operand Linker::constant(uint64_t value, unsigned bytes) {
  bool wide = bytes == 8;
  value = wide ? value : uint32_t(value);
  auto [found, fresh] = constantRows[wide].try_emplace(value, code.constants.size());
  if (fresh) {
    code.constants.resize(code.constants.size() + 1 + wide);
    void *row = &code.constants[found->second];
    if (wide)
      std::fill_n(static_cast<uint64_t *>(row), kLanes, value);
    else
      std::fill_n(static_cast<uint32_t *>(row), kLanes, value);
  }
  return {found->second, Bank::Constants, uint8_t(bytes)};
}

Operand Linker::newRegister(unsigned bytes) {
  Operand operand{used.rows, Bank::Registers, uint8_t(bytes)};
  used.rows += bytes == 8 ? 2 : 1;
  return operand;
}

void Linker::place(Variable &variable, const Cursor &where) {
  bool shared = variable.space == Space::Shared;
  uint64_t &end = shared ? used.shared : used.local;
  variable.address = alignUp(end, variable.alignment);
  variable.placed = true;
  end = variable.address + variable.size;
  if (end > (shared ? kSharedBase + kMostStaticSharedBytes : kMostLocalBytes))
    where.fail(shared ? "static shared memory is limited to 48 KiB"
                      : "local memory is limited to 512 KiB");
}

Variable Linker::defineData(Cursor &cursor, uint32_t source, Declaration declared, Space space) {
  std::string bytes;
  if (cursor.accept("=")) {
    size_t depth = 0;
    do {
      while (cursor.accept("{"))
        ++depth;
      uint64_t value = parseInitialValue(cursor, *this, source, declared.type);
      bytes.append(reinterpret_cast<char *>(&value), bytesOf(declared.type));
      while (depth && cursor.accept("}"))
        --depth;
    } while (depth && cursor.accept(","));
    if (depth)
      cursor.unexpected("'}'");
  }
  uint64_t size = declared.unsized ? bytes.size() : declared.size;
  if (bytes.size() > size)
    cursor.fail(quoted(declared.name) + " has too many initial values");
  Allocation allocation = memory.allocate(std::max<uint64_t>(size, 1));
  std::memset(allocation.host, 0, size);
  std::memcpy(allocation.host, bytes.data(), bytes.size());
  code.variables.emplace(declared.name, allocation);
  constantBytes += space == Space::Const ? size : 0;
  return {space, allocation.address, size, declared.alignment};
}

void parse(Code &code, DeviceMemory &memory) {
  Linker linker{code, memory};
  size_t tokens = 0;
  for (const std::string &text : code.sources)
    tokens += linker.sources.emplace_back(tokenize(text)).tokens.size();
  code.instructions.reserve(tokens / 8);
  for (uint32_t index = 0; index < linker.sources.size(); ++index)
    ModuleParser(linker, index).run();
  for (Function &function : linker.functions)
    if (function.isKernel)
      decodeCallees(linker, function, 0);
  code.functionsEnd = code.instructions.size();
  const Footprint functions = linker.used;
  for (Function &function : linker.functions) {
    if (!function.isKernel)
      continue;
    linker.used = functions;
    for (Variable &variable : linker.variables)
      if (variable.space == Space::Shared && variable.address >= functions.shared)
        variable.placed = false;
    decodeKernel(linker, function);
  }
}

} // namespace tegula::sim
