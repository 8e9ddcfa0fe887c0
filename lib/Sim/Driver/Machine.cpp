#include "Machine.h"
#include "Interrupts.h"

#include <charconv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <string_view>

namespace tegula::sim::driver {
namespace {

constexpr Chip kChips[] = {
    {"Tegula simulated A100", 80, 108, 2048, 32, 164 << 10, 40 << 20, 1410000, 1215000, 5120, 2,
     40ull << 30},
    {"Tegula simulated L4", 89, 58, 1536, 24, 100 << 10, 48 << 20, 2040000, 6251000, 192, 64,
     24ull << 30},
    {"Tegula simulated H100", 90, 132, 2048, 32, 228 << 10, 50 << 20, 1980000, 2619000, 5120, 2,
     80ull << 30},
    {"Tegula simulated B200", 100, 148, 2048, 32, 228 << 10, 126 << 20, 1965000, 3996000, 7680, 2,
     180ull << 30},
    {"Tegula simulated B300", 103, 148, 2048, 32, 228 << 10, 126 << 20, 2032000, 3996000, 7680, 64,
     268ull << 30},
    {"Tegula simulated RTX 5090", 120, 170, 1536, 24, 100 << 10, 96 << 20, 2407000, 14001000, 512,
     64, 32ull << 30},
};

std::string_view setting(const char *name) {
  const char *text = getenv(name);
  return text ? text : "";
}

} // namespace

void fail(Result code, const char *format, ...) {
  char reason[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  throw Failure{code, reason};
}

const Chip *Chip::find(int sm) {
  for (const Chip &chip : kChips)
    if (chip.sm == sm)
      return &chip;
  return nullptr;
}

std::optional<Schedule> parseSchedule(std::string_view text) {
  if (text == "forward" || text == "reverse")
    return Schedule{text == "forward" ? Schedule::Forward : Schedule::Reverse};
  Schedule random{Schedule::Random};
  constexpr std::string_view kSeeded = "random:";
  if (!text.starts_with(kSeeded))
    return text == "random" ? std::optional(random) : std::nullopt;
  const char *end = text.data() + text.size();
  auto [stop, error] = std::from_chars(text.data() + kSeeded.size(), end, random.seed);
  return stop == end && error == std::errc() ? std::optional(random) : std::nullopt;
}

Machine::Machine() : chip(Chip::find(90)) {
  for (int ordinal = 0; ordinal < kMaxDevices; ++ordinal)
    devices[ordinal].ordinal = ordinal;

  std::string_view target = setting("TEGULA_TARGET");
  for (const Chip &each : kChips)
    if (target == "sim:sm_" + std::to_string(each.sm))
      chip = &each;
  if (target.starts_with("sim") && target != "sim:sm_" + std::to_string(chip->sm))
    badSetting = "TEGULA_TARGET must be sim:sm_80, sim:sm_89, sim:sm_90, sim:sm_100, sim:sm_103 or "
                 "sim:sm_120";
  if (std::string_view order = setting("TEGULA_SIM_ORDER"); auto parsed = parseSchedule(order))
    schedule = *parsed;
  else if (!order.empty())
    badSetting = "TEGULA_SIM_ORDER must be forward, reverse, random or random:SEED";
  if (std::string_view count = setting("TEGULA_SIM_DEVICES"); !count.empty()) {
    deviceCount = atoi(count.data());
    if (deviceCount < 1 || deviceCount > kMaxDevices)
      badSetting = "TEGULA_SIM_DEVICES must be from 1 to " + std::to_string(kMaxDevices);
  }
  for (const char *word : {"1", "true", "yes", "on"})
    checkGlobalRaces |= !strcasecmp(setting("TEGULA_SIM_GLOBAL_RACES").data(), word);

  pthread_atfork(nullptr, nullptr, [] {
    new (&machine().lock) std::mutex; // The thread that held it is not in the child.
    machine().forked = machine().initialized;
  });
}

Device &Machine::device(int ordinal) {
  if (ordinal < 0 || ordinal >= deviceCount)
    fail(INVALID_DEVICE, "there is no device %d among %d", ordinal, deviceCount);
  return devices[ordinal];
}

Machine &machine() {
  static Machine *instance = new Machine; // Never destroyed: callers free things as they exit.
  return *instance;
}

ThreadState &thisThread() {
  thread_local ThreadState state;
  return state;
}

Handle newHandle() {
  static Handle last = 0x5100000;
  return last += 16;
}

void Context::checkUsable() const {
  require(active, "the context was released or reset", CONTEXT_IS_DESTROYED);
  if (sticky)
    throw *sticky;
}

void Context::raise(Failure failure) {
  if (machine().printReports)
    fprintf(stderr, "tegula simulator: %s\n", failure.reason.c_str());
  sticky = std::move(failure);
}

Context &currentContext() {
  auto &stack = thisThread().contexts;
  require(!stack.empty(), "this thread has no current context", INVALID_CONTEXT);
  Context &context = *machine().contexts.get(stack.back());
  context.checkUsable();
  return context;
}

ContextMemory::~ContextMemory() {
  for (Address address : variables)
    if (Region *region = machine().memory.findLive(address))
      machine().memory.release(*region);
}

std::optional<Allocation> ContextMemory::find(uint64_t address) const {
  const Region *region = machine().memory.find(address);
  if (!region || (region->host && !region->hostCanAddress() && region->owner != &context &&
                  !context.peers.contains(region->owner->handle)))
    return std::nullopt;
  return Allocation{region->address, region->size, region->host};
}

Allocation ContextMemory::allocate(uint64_t size) {
  Region &region =
      machine().memory.allocate(Region::Kind::Variable, std::max<uint64_t>(size, 1), context);
  memset(region.host, 0, region.size);
  variables.push_back(region.address);
  return {region.address, region.size, region.host};
}

Result runCall(bool needsInit, void (*body)(void *), void *closure) noexcept {
  Failure failure;
  try {
    std::lock_guard guard(machine().lock);
    require(!machine().forked, "CUDA was initialised before this process was forked",
            NOT_INITIALIZED);
    require(machine().initialized || !needsInit, "cuInit has not succeeded", NOT_INITIALIZED);
    require(!thisThread().inCallback, "a stream callback must not call CUDA", NOT_PERMITTED);
    InterruptWatch watch;
    body(closure);
    watch.check();
    return SUCCESS;
  } catch (Failure &thrown) {
    failure = std::move(thrown);
  } catch (const std::bad_alloc &) {
    failure = {OUT_OF_MEMORY, "the host has no memory left for the simulator"};
  } catch (const std::exception &error) {
    failure = {UNKNOWN, std::string("the simulator failed: ") + error.what()};
  }
  thisThread().report = std::move(failure.reason);
  return failure.code;
}

} // namespace tegula::sim::driver
