// What the simulator offers beyond the driver API. `tegula.sim` calls these.

#include "Machine.h"

using namespace tegula::sim::driver;

extern "C" {

/// Contexts, memory and modules outlive a change. `memoryBytes` of zero means the chip's own.
Result tegulaSimConfigure(int sm, int devices, uint64_t memoryBytes, int checkGlobalRaces,
                          const char *order) {
  auto configure = [&] {
    require(Chip::find(sm),
            "the architecture must be sm_80, sm_89, sm_90, sm_100, sm_103 or sm_120");
    std::optional<tegula::sim::Schedule> schedule = parseSchedule(&deref(order));
    require(schedule.has_value(), "the order must be forward, reverse, random or random:SEED");
    if (devices < 0 || devices > Machine::kMaxDevices)
      fail(INVALID_VALUE, "the simulator has at most %d devices", Machine::kMaxDevices);
    Machine &state = machine();
    state.chip = Chip::find(sm);
    state.deviceCount = devices;
    state.memoryLimit = memoryBytes;
    state.checkGlobalRaces = checkGlobalRaces;
    state.schedule = *schedule;
    state.badSetting.clear();
    state.printReports = false;
  };
  return call(configure, false);
}

/// Why this thread's last failed call failed. The text lives until its next failed call.
const char *tegulaSimReport() { return thisThread().report.c_str(); }

/// Clears the sticky errors, and drops the work that was queued behind them.
Result tegulaSimRecover() {
  auto recover = [] {
    for (auto &[handle, context] : machine().contexts.all)
      if (context->sticky) {
        drain(*context);
        context->sticky.reset();
      }
  };
  return call(recover, false);
}

/// For the end of the process: runs the work that nothing waited for, and prints its faults.
Result tegulaSimFinish() {
  return call([] {
    machine().printReports = true;
    drainAll();
  });
}

/// Finishes all queued work, and hands over the launches recorded so far, as lines of JSON that
/// live until this thread's next such call. `keepRecording` says whether later ones are recorded.
Result tegulaSimTakeLaunches(const char **records, int keepRecording) {
  auto take = [&] {
    thread_local std::string taken;
    drainAll();
    taken = std::exchange(machine().launchRecords, {});
    deref(records) = taken.c_str();
    machine().recording = keepRecording;
  };
  return call(take, false);
}
}
