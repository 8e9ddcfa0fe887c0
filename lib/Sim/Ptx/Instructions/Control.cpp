// Branches, calls, and the two functions that the driver provides: vprintf and __assertfail.

#include "Lanewise.h"

namespace tegula::sim {
namespace {

using I = const Instruction &;
using U = uint64_t;

/// A real device drops what does not fit its buffer too.
constexpr size_t kMostPrintedBytes = 64 << 20;

std::byte *localAt(Warp &warp, unsigned lane, uint32_t address) {
  return warp.local.data() + lane * size_t(warp.grid->info.localBytes) + address;
}

/// For the built-in functions, `table` holds the result's address and then each argument's.
template <typename T> T argumentOf(Warp &warp, unsigned lane, unsigned index) {
  T value;
  std::memcpy(&value, localAt(warp, lane, warp.current->table[1 + index]), sizeof(T));
  return value;
}

std::string readString(Warp &warp, unsigned lane, U address) {
  if (!address)
    return "(null)";
  std::string text;
  while (char c = char(*warp.locate(lane, Space::Generic, address++, 1, 1).bytes))
    text += c;
  return text;
}

class Printer {
public:
  Printer(Warp &warp, unsigned lane) : warp(warp), lane(lane), next(argumentOf<U>(warp, lane, 1)) {}

  std::string print(const std::string &format) {
    std::string text;
    for (size_t at = 0; at < format.size();) {
      size_t end = format[at] == '%' ? format.find_first_not_of("-+ #0123456789.*hlzjt", at + 1)
                                     : format.npos;
      if (end == format.npos) {
        text += format[at++];
      } else {
        text += convert(format.substr(at, end - at), format[end]);
        at = end + 1;
      }
    }
    return text;
  }

  int taken = 0;

private:
  U take(unsigned bytes) {
    U value = 0;
    next = alignUp(next, bytes);
    std::memcpy(&value, warp.locate(lane, Space::Generic, next, bytes, bytes).bytes, bytes);
    next += bytes;
    ++taken;
    return value;
  }

  std::string convert(const std::string &written, char conversion) {
    auto among = [&](std::string_view set) { return set.find(conversion) != set.npos; };
    if (conversion == '%')
      return "%";
    std::string flags;
    unsigned bytes = 4, digits = 0;
    for (char c : written) {
      if (c == 'h' || c == 'l' || c == 'z' || c == 'j' || c == 't')
        bytes = c == 'h' ? std::max(bytes / 2, 1u) : 8;
      else
        flags += c == '*' ? std::to_string(int32_t(take(4)) % 10000) : std::string(1, c);
      digits = c >= '0' && c <= '9' ? digits + 1 : 0;
      if (digits > 4)
        return written + conversion;
    }
    if (among("diuoxX")) {
      unsigned spare = 64 - 8 * bytes;
      U value = take(std::max(bytes, 4u)) << spare;
      value = among("di") ? U(int64_t(value) >> spare) : value >> spare;
      return formatted((flags + "ll" + conversion).c_str(), static_cast<long long>(value));
    }
    flags += conversion;
    if (among("fFeEgGaA"))
      return formatted(flags.c_str(), asDouble(take(8)));
    if (conversion == 'c')
      return formatted(flags.c_str(), int(take(4)));
    if (conversion == 'p')
      return formatted(flags.c_str(), reinterpret_cast<void *>(take(8)));
    if (conversion == 's')
      return formatted(flags.c_str(), readString(warp, lane, take(8)).c_str());
    return written + conversion;
  }

  Warp &warp;
  unsigned lane;
  U next;
};

void runPrintf(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    Printer printer(warp, lane);
    std::string text = printer.print(readString(warp, lane, argumentOf<U>(warp, lane, 0)));
    if (warp.grid->printed.size() < kMostPrintedBytes)
      warp.grid->printed += text;
    if (in.count)
      std::memcpy(localAt(warp, lane, in.table[0]), &printer.taken, 4);
  }
}

void runAssertFail(Warp &warp, I, Mask mask) {
  auto text = [&](unsigned lane, unsigned index) {
    return readString(warp, lane, argumentOf<U>(warp, lane, index));
  };
  auto place = [&](unsigned lane) {
    return text(lane, 1) + ":" + std::to_string(argumentOf<uint32_t>(warp, lane, 2));
  };
  auto triple = [&](unsigned row, unsigned lane) {
    const Row *axes = warp.special + row;
    return formatted("[%u,%u,%u]", axes[0].lanes[lane], axes[1].lanes[lane], axes[2].lanes[lane]);
  };
  unsigned first = firstLane(mask);
  Fault fault = warp.describeFault(Fault::Kind::Assert, first,
                                   "assertion failed: " + text(first, 0) + "\n  asserted at " +
                                       place(first) + " in " + text(first, 3));
  for (unsigned lane : Lanes{mask})
    fault.printed += place(lane) + ": " + text(lane, 3) + ": block: " + triple(kCtaid, lane) +
                     ", thread: " + triple(kTid, lane) + " Assertion `" + text(lane, 0) +
                     "` failed.\n";
  throw fault;
}

/// `table` holds a destination, a source and a size for each argument or result.
void copyParameters(Warp &warp, I in, Mask mask) {
  for (size_t i = 0; i < in.table.size(); i += 3)
    for (unsigned lane : Lanes{mask})
      std::memmove(localAt(warp, lane, in.table[i]), localAt(warp, lane, in.table[i + 1]),
                   in.table[i + 2]);
}

void runCall(Warp &warp, I in, Mask mask) {
  copyParameters(warp, in, mask);
  for (unsigned lane : Lanes{mask})
    warp.set(in.operands[0], lane, &in - warp.grid->code.instructions.data() + 1);
}

std::vector<Variable> takeParameters(Decoder &d) {
  std::vector<Variable> variables;
  if (!d.more() || d.peek().kind != Argument::List)
    return variables;
  for (const Argument &item : d.next().items) {
    d.check(item.kind == Argument::Symbol && item.variable.space == Space::Local,
            "the simulator passes arguments only in .param variables");
    variables.push_back(item.variable);
  }
  return variables;
}

void decodeBuiltin(Decoder &d, std::string_view name, const std::vector<Variable> &results,
                   const std::vector<Variable> &arguments) {
  if (name != "vprintf" && name != "__assertfail")
    d.fail("the function " + quoted(name) + " is not defined (indirect calls are not simulated)");
  std::vector<U> sizes;
  d->count = results.size();
  d->table = {results.empty() ? 0 : uint32_t(results[0].address)};
  for (const Variable &argument : arguments) {
    d->table.push_back(argument.address);
    sizes.push_back(argument.size);
  }
  bool prints = name == "vprintf";
  d.check(sizes == (prints ? std::vector<U>{8, 8} : std::vector<U>{8, 8, 4, 8, 8}) &&
              (results.empty() || results[0].size == 4),
          "the arguments do not fit the function");
  d->run = prints ? runPrintf : runAssertFail;
}

void decodeCall(Decoder &d) {
  d->kind = Class::Control;
  d.take("uni");
  std::vector<Variable> results = takeParameters(d);
  std::string_view name = d.next().name;
  std::vector<Variable> arguments = takeParameters(d);
  Function *callee = d.linker.findFunction(d.function.source, name);
  if (!callee || callee->state != Function::Decoded)
    return decodeBuiltin(d, name, results, arguments);
  d.check(results.size() == callee->results.size() && arguments.size() == callee->parameters.size(),
          "the arguments do not fit the function");
  auto copy = [&](std::vector<uint32_t> &table, const Variable &to, const Variable &from) {
    d.check(to.size == from.size, "the arguments do not fit the function");
    table.insert(table.end(), {uint32_t(to.address), uint32_t(from.address), uint32_t(to.size)});
  };
  for (size_t i = 0; i < arguments.size(); ++i)
    copy(d->table, callee->slots[results.size() + i], arguments[i]);
  // Lanes come back to one more instruction, which fetches the results.
  Instruction &fetch = d.follower.emplace(*d.operator->());
  fetch.table.clear();
  fetch.run = copyParameters;
  for (size_t i = 0; i < results.size(); ++i)
    copy(fetch.table, results[i], callee->slots[i]);
  d->operands.push_back(callee->returnAddress);
  d->flow = Flow::Call;
  d->target = callee->entry;
  d->run = runCall;
}

void decodeBranch(Decoder &d) {
  d->kind = Class::Control;
  d->flow = Flow::Branch;
  d.take("uni");
  if (d.name == "brx") {
    d.expect("idx");
    d.source(Type::U32);
    d->flow = Flow::Indirect;
  }
  d.label = d.next().name;
  d.check(!d.label.empty(), "expected a label");
}

void decodeReturn(Decoder &d) {
  d->kind = Class::Control;
  d.take("uni");
  d->flow = d.name == "exit" || d.function.isKernel ? Flow::Exit : Flow::Indirect;
  if (d->flow == Flow::Indirect)
    d->operands.push_back(d.function.returnAddress);
}

void decodeTrap(Decoder &d) {
  d->kind = Class::Control;
  d->run = [](Warp &warp, I, Mask mask) { warp.fault(Fault::Kind::Trap, firstLane(mask), "trap"); };
}

void decodeGridDependency(Decoder &d) {
  d.require(90);
  d->kind = Class::Control;
  if (d.chooseOne({"wait", "launch_dependents"}))
    d->run = [](Warp &warp, I, Mask mask) { warp.launchDependents(firstLane(mask)); };
  else
    d->run = [](Warp &warp, I, Mask mask) {
      warp.pass(mask, kPredecessorEnded);
      warp.program->waitedForPredecessor = true;
    };
}

/// Instructions that only change when things happen.
void decodeHint(Decoder &d) {
  d->kind = Class::Control;
  d->run = doNothing;
  if (d.name == "nanosleep") {
    d.source(d.takeType({Type::U32}));
  } else {
    d.requireFamily({90, 100, 120});
    d.chooseOne({"inc", "dec"});
    d.expect("sync");
    d.expect("aligned");
    d.source(d.takeType({Type::U32}));
  }
}

} // namespace

void addControlOpcodes(Opcodes &opcodes) {
  opcodes.insert({{"bra", decodeBranch},
                  {"brx", decodeBranch},
                  {"call", decodeCall},
                  {"ret", decodeReturn},
                  {"exit", decodeReturn},
                  {"trap", decodeTrap},
                  {"brkpt", decodeTrap},
                  {"nanosleep", decodeHint},
                  {"griddepcontrol", decodeGridDependency},
                  {"setmaxnreg", decodeHint}});
}

} // namespace tegula::sim
