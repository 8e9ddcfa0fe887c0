#include "AtomicsGate.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace tegula::runtime {

AtomicsGate &AtomicsGate::get() {
  static AtomicsGate *instance =
      (pthread_atfork(nullptr, nullptr, [] { instance = new AtomicsGate; }), new AtomicsGate);
  return *instance;
}

AtomicsGate::Pass AtomicsGate::enter(const void *launch, bool wantsLocks,
                                     const std::function<bool()> &givesUp) {
  std::unique_lock lock(mutex);
  while (owner && owner != launch) {
    released.wait_for(lock, std::chrono::milliseconds(10));
    lock.unlock();
    if (givesUp())
      return Pass::None;
    lock.lock();
  }
  if (!wantsLocks || withInstructions) {
    ++withInstructions;
    return Pass::Instructions;
  }
  owner = launch;
  ++withLocks;
  return Pass::Locks;
}

void AtomicsGate::leave(Pass pass, bool wasInterrupted) {
  std::lock_guard lock(mutex);
  if (pass == Pass::Instructions) {
    --withInstructions;
    return;
  }
  needsClearing |= wasInterrupted;
  if (--withLocks)
    return;
  if (std::exchange(needsClearing, false))
    std::ranges::fill(table, Lock());
  owner = nullptr;
  released.notify_all();
}

} // namespace tegula::runtime
