// Gets a thread out of a program that may never end, with a signal. Polling would cost every loop.
//
// Generated code owns nothing that outlives its launch, so a signal handler that interrupts it may
// do anything, and need not return to it. Code that is not like that runs inside a `hold`.
#pragma once

#include <functional>

namespace tegula::runtime {

class Preemptible {
public:
  /// False if `run` was abandoned. With `ticks`, `mustLeave` is asked every 50 ms of this thread's
  /// CPU time. Otherwise it is asked only after `preempt(group)`.
  bool runPreemptibly(const void *group, bool ticks);
  virtual bool mustLeave() = 0;

protected:
  ~Preemptible() = default;
  virtual void run() = 0;

  /// From inside `run`, around calls that may lock or allocate.
  static void hold();
  static void release();
  /// From inside `run`: leaves it at once.
  [[noreturn]] static void abandon();
};

/// Asks the threads that run for `group`. One that is held misses it, so repeat until all have
/// left.
void preempt(const void *group);

/// A detached thread that leaves the process's signals to Python's threads. False if there is no
/// room for one.
bool startThread(std::function<void()> work);

} // namespace tegula::runtime
