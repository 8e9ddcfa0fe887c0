// Plain adds under a lock are many times faster than an atomic instruction for each element, but
// are not atomic beside those. So a launch gets locks only while no other launch runs atomics.
#pragma once

#include "tegula/Runtime/abi.h"

#include <condition_variable>
#include <functional>
#include <mutex>

namespace tegula::runtime {

/// Whether the operating system shows that no other process, with locks of its own, maps this page.
bool isPrivateMemory(uint64_t address);

class AtomicsGate {
public:
  enum class Pass { None, Instructions, Locks };

  /// A forked child gets a new one.
  static AtomicsGate &get();

  /// For one worker of `launch`. While another launch has the locks, it waits, or gives up.
  Pass enter(const void *launch, bool wantsLocks, const std::function<bool()> &givesUp);
  /// A worker that was interrupted may have left a lock taken.
  void leave(Pass pass, bool wasInterrupted);
  int32_t *locks() { return &table[0].word; }

private:
  struct alignas(64) Lock {
    int32_t word = 0;
  };

  std::mutex mutex;
  std::condition_variable released;
  const void *owner = nullptr;
  int withLocks = 0, withInstructions = 0;
  bool needsClearing = false;
  Lock table[TEGULA_ROW_LOCKS];
};

} // namespace tegula::runtime
