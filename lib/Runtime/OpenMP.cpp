#include "OpenMP.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <sstream>
#include <string>

namespace tegula::runtime {
namespace {

using Clock = std::chrono::steady_clock;

/// Whether this process was forked and has run no program since, even before we were loaded.
bool isForkedChild() {
  constexpr unsigned long kForkedWithoutExec =
      0x40; // PF_FORKNOEXEC, in field 9 of proc_pid_stat(5)
  std::string status, skipped;
  if (!std::getline(std::ifstream("/proc/self/stat"), status))
    return true;
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  for (int field = 3; field < 9; ++field)
    fields >> skipped;
  unsigned long flags;
  return !(fields >> flags) || (flags & kForkedWithoutExec);
}

int (*threadNumber)();

} // namespace

int rankInOpenMPTeam() { return threadNumber(); }

bool runOnOpenMPTeam(void (*work)(void *), void *data, int threads) {
  // GNU OpenMP hangs in a forked child, and would start another team for each other thread.
  static bool forked = (pthread_atfork(nullptr, nullptr, [] { forked = true; }), isForkedChild());
  thread_local bool isMainThread = syscall(SYS_gettid) == getpid();
  if (forked || !isMainThread)
    return false;

  static void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
  static int (*teamSize)(), (*inParallel)();
  static Clock::time_point nextLook;
  if (!parallel) {
    // A framework may be imported at any time, but a failed look-up is too slow for every launch.
    if (Clock::now() < nextLook)
      return false;
    nextLook = Clock::now() + std::chrono::milliseconds(100);
    teamSize = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
    inParallel = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_in_parallel"));
    threadNumber = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
    if (!teamSize || !inParallel || !threadNumber ||
        !(parallel = reinterpret_cast<decltype(parallel)>(dlsym(RTLD_DEFAULT, "GOMP_parallel"))))
      return false;
  }
  // Another size would make the runtime end and start threads at each switch.
  if (teamSize() != threads || inParallel())
    return false;
  parallel(work, data, threads, 0);
  return true;
}

} // namespace tegula::runtime
