// Sums each instruction's tally by source line, as JSON. tegula.sim.counters reads it.

#include "Machine.h"

namespace tegula::sim {
namespace {

// clang-format off
constexpr const char *kClassNames[] = {
  "integer", "float", "special", "convert", "move", "control", "shuffle", "barrier", "fence",
  "global_load", "global_store", "shared_load", "shared_store", "local", "parameter", "generic",
  "atomic", "ldmatrix", "stmatrix", "mma", "wgmma", "cp_async", "tma", "mbarrier", "wait",
  "tcgen05", "tensor_memory"};
// clang-format on
static_assert(std::size(kClassNames) == size_t(Class::Count));

struct LineCounts {
  uint64_t executed[size_t(Class::Count)] = {};
  uint64_t sectors = 0, conflicts = 0;
  uint32_t copyGroups = 0, tmaCopies = 0, wgmmaGroups = 0;

  void add(const Instruction &instruction, const Tally &tally) {
    executed[size_t(instruction.kind)] += tally.executed;
    sectors += tally.sectors;
    conflicts += tally.conflicts;
    uint32_t &most = instruction.kind == Class::Tma            ? tmaCopies
                     : instruction.opcode.starts_with("wgmma") ? wgmmaGroups
                                                               : copyGroups;
    most = std::max(most, tally.inFlight);
  }
};

void appendString(std::string &json, const std::string &text) {
  json += '"';
  for (char c : text) {
    if (c == '"' || c == '\\' || uint8_t(c) < ' ')
      json += formatted("\\u%04x", c);
    else
      json += c;
  }
  json += '"';
}

void appendCount(std::string &json, const char *name, uint64_t count) {
  if (count)
    json.append(json.back() == '{' ? "\"" : ",\"").append(name).append("\":") +=
        std::to_string(count);
}

} // namespace

std::string Grid::counters() const {
  std::map<uint32_t, LineCounts> lines;
  for (auto [begin, end] : {std::pair(0u, code.functionsEnd), std::pair(kernel.entry, kernel.end)})
    for (uint32_t pc = begin; pc < end; ++pc)
      if (tallies[pc].executed)
        lines[code.instructions[pc].location].add(code.instructions[pc], tallies[pc]);
  std::string json = "{\"version\":1,\"kernel\":";
  appendString(json, info.name);
  json += ",\"lines\":[";
  for (const auto &[location, counts] : lines) {
    json += json.back() == '[' ? "{\"stack\":[" : ",{\"stack\":[";
    for (uint32_t at = location; at; at = code.locations[at].caller) {
      json += at == location ? "[" : ",[";
      appendString(json, code.fileOf(code.locations[at]));
      json += "," + std::to_string(code.locations[at].line) + "]";
    }
    json += "],\"instructions\":{";
    for (size_t kind = 0; kind < size_t(Class::Count); ++kind)
      appendCount(json, kClassNames[kind], counts.executed[kind]);
    json += '}';
    appendCount(json, "global_sectors", counts.sectors);
    appendCount(json, "bank_conflicts", counts.conflicts);
    appendCount(json, "copy_groups_in_flight", counts.copyGroups);
    appendCount(json, "tma_copies_in_flight", counts.tmaCopies);
    appendCount(json, "wgmma_groups_in_flight", counts.wgmmaGroups);
    json += '}';
  }
  return json + "]}";
}

} // namespace tegula::sim
