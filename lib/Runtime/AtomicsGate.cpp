#include "AtomicsGate.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace tegula::runtime {

bool isPrivateMemory(uint64_t address) {
  // From Linux's "Examining Process Page Tables". Older headers lack MADV_POPULATE_READ.
  constexpr uint64_t presentOrSwapped = 3ull << 62, fileOrShared = 1ull << 61;
  constexpr int populateRead = 22;
  static const uint64_t pageBytes = sysconf(_SC_PAGESIZE);
  uint64_t page = address / pageBytes, entry = 0;
  // Opened each time, since a kept descriptor may be closed, or inherited by a child.
  int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (table < 0)
    return false;
  auto isMapped = [&] {
    return pread(table, &entry, sizeof entry, page * sizeof entry) > 0 && entry & presentOrSwapped;
  };
  bool isKnown =
      isMapped() ||
      (!madvise(reinterpret_cast<void *>(page * pageBytes), 1, populateRead) && isMapped());
  close(table);
  return isKnown && !(entry & fileOrShared);
}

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
