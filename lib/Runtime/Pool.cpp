#include "tegula/Runtime/Pool.h"

#include "OpenMP.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>

namespace tegula::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Handing work to another core costs about this much, so shorter launches stay on the caller.
constexpr auto kWorthSharing = 6us;
/// Long enough to bridge the Python between two launches, short enough to leave PyTorch its cores.
constexpr auto kSpinTime = 150us;
/// Batches of programs grow up to this, which bounds the wait for Ctrl-C.
constexpr auto kLongestBatch = 2ms;
constexpr auto kInterruptPeriod = 50ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <typename Condition> bool spinUntil(Condition holds) {
  for (auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;)
    for (int i = 0; i < 16; ++i) {
      if (holds())
        return true;
      relax();
    }
  return false;
}

/// The calling thread's scratch memory, kept between launches.
class Scratch {
public:
  ~Scratch() { std::free(memory); }

  void *prepare(size_t bytes) {
    bytes = std::max<size_t>(bytes, TEGULA_SCRATCH_HEADER);
    if (bytes > capacity) {
      // On one huge page, packed panels spread evenly over a physically indexed L2 cache.
      size_t alignment = bytes >= (size_t{128} << 10) ? size_t{2} << 20 : 4096;
      std::free(memory);
      capacity = (bytes + alignment - 1) / alignment * alignment;
      if (!(memory = std::aligned_alloc(alignment, capacity))) {
        capacity = 0;
        return nullptr;
      }
#ifdef MADV_HUGEPAGE
      if (alignment > 4096)
        madvise(memory, capacity, MADV_HUGEPAGE);
#endif
    }
    return std::memset(memory, 0, TEGULA_SCRATCH_HEADER);
  }

private:
  void *memory = nullptr;
  size_t capacity = 0;
};

thread_local Scratch scratch;

struct Job {
  const CpuKernel &kernel;
  const uint64_t *arguments;
  const int32_t *grid;
  int64_t programs;
  int threads;
  TegulaFault *fault;
  alignas(64) std::atomic<int64_t> next = 0;
  std::atomic<Outcome> outcome = Outcome::Done;

  bool stop(Outcome reason) {
    Outcome expected = Outcome::Done;
    return outcome.compare_exchange_strong(expected, reason);
  }

  /// Claims and runs the next programs, `most` at most, and returns how many. Claims are made in
  /// order, so every program before a running one has a thread too.
  int64_t runBatch(int64_t most, void *memory, bool shared) {
    int64_t first = next.load(std::memory_order_relaxed), count;
    do {
      if (first >= programs || outcome.load(std::memory_order_relaxed) != Outcome::Done)
        return 0;
      // Shared batches shrink towards the end, so that the threads finish together.
      int64_t left = programs - first;
      count = std::clamp<int64_t>(shared ? left / (4 * threads) : left, 1, most);
    } while (!next.compare_exchange_weak(first, first + count, std::memory_order_relaxed));
    TegulaFault record{};
    if (kernel.entry(arguments, grid, first, first + count, memory, &record) &&
        stop(Outcome::Fault))
      *fault = record;
    return count;
  }
};

int64_t nextBatchLimit(int64_t ran, Clock::duration took) {
  return std::clamp<int64_t>(ran * (kLongestBatch / std::max<Clock::duration>(took, 1ns)), 1,
                             ran * 8);
}

void help(Job &job) {
  void *memory = scratch.prepare(job.kernel.scratchBytes);
  if (!memory)
    return;
  auto before = Clock::now();
  for (int64_t limit = 1, ran; (ran = job.runBatch(limit, memory, true));) {
    auto now = Clock::now();
    limit = nextBatchLimit(ran, now - before);
    before = now;
  }
}

class Pool {
public:
  /// The pool of this process. A forked child has none of its parent's threads, so it gets a new
  /// one.
  static Pool &get() {
    static Pool *instance =
        (pthread_atfork(nullptr, nullptr, [] { instance = new Pool; }), new Pool);
    return *instance;
  }

  /// Invites the workers to `job`. False if another launch has them.
  bool tryShare(Job &job) {
    if (taken.exchange(true, std::memory_order_acquire))
      return false;
    int wanted = static_cast<int>(std::min<int64_t>(job.threads, job.programs)) - 1;
    grow(wanted);
    invited.store(wanted);
    current.store(&job);
    generation.fetch_add(1);
    if (sleepers.load() > 0) {
      std::lock_guard lock(mutex);
      wakeWorkers.notify_all();
    }
    return true;
  }

  /// Waits for the workers that joined. One that wakes later finds nothing to do.
  void finish() {
    current.store(nullptr);
    auto idle = [&] { return working.load() == 0; };
    if (!spinUntil(idle)) {
      std::unique_lock lock(mutex);
      callerSleeps.store(true);
      wakeCaller.wait(lock, idle);
      callerSleeps.store(false);
    }
    taken.store(false, std::memory_order_release);
  }

private:
  void grow(int wanted) {
    if (workers >= wanted)
      return;
    // Asynchronous signals must reach Python's threads. New threads inherit this mask.
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (int synchronous : {SIGSEGV, SIGBUS, SIGILL, SIGFPE})
      sigdelset(&blocked, synchronous);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    try {
      for (; workers < wanted; ++workers)
        std::thread([this, rank = workers, seen = generation.load()] {
          serve(rank, seen);
        }).detach();
    } catch (const std::system_error &) {
      // At the system's limit on threads, those that exist share the work.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void serve(int rank, uint64_t seen) {
    while (true) {
      auto called = [&] { return generation.load() != seen && rank < invited.load(); };
      if (!spinUntil(called)) {
        std::unique_lock lock(mutex);
        sleepers.fetch_add(1);
        wakeWorkers.wait(lock, called);
        sleepers.fetch_sub(1);
      }
      seen = generation.load();
      working.fetch_add(1);
      if (Job *job = current.load(); job && rank < invited.load())
        help(*job);
      if (working.fetch_sub(1) == 1 && callerSleeps.load()) {
        std::lock_guard lock(mutex);
        wakeCaller.notify_one();
      }
    }
  }

  std::atomic<bool> taken = false, callerSleeps = false;
  std::atomic<Job *> current = nullptr;
  std::atomic<uint64_t> generation = 0;
  std::atomic<int> invited = 0, working = 0, sleepers = 0;
  int workers = 0;
  std::mutex mutex;
  std::condition_variable wakeWorkers, wakeCaller;
};

/// Nanoseconds that a program of this kernel last took, or 0. Kernels may share a slot: it is a
/// hint.
std::atomic<int64_t> &lastProgramTime(TegulaKernel entry) {
  static std::atomic<int64_t> slots[256];
  return slots[reinterpret_cast<uintptr_t>(entry) * 0x9E3779B97F4A7C15 >> 56];
}

/// The launching thread's part of a job. It decides when to share, and watches for Ctrl-C.
class Leader {
public:
  Leader(Job &job, bool (*interrupted)(), void *memory)
      : job(job), interrupted(interrupted), memory(memory) {}

  void run() {
    bool pooled = false;
    do {
      int64_t left = job.programs - job.next.load();
      bool isShort = perProgram > 0 && left <= kWorthSharing / 1ns / perProgram;
      if (!shared && !isShort && job.threads > 1 && left > 1) {
        shared = true;
        if (!runOnOpenMPTeam(joinTeam, this, job.threads))
          shared = pooled = Pool::get().tryShare(job);
      }
    } while (runBatch());
    lastProgramTime(job.kernel.entry).store(perProgram, std::memory_order_relaxed);
    if (pooled)
      Pool::get().finish();
  }

private:
  static void joinTeam(void *data) {
    auto &leader = *static_cast<Leader *>(data);
    if (std::this_thread::get_id() != leader.thread)
      return help(leader.job);
    while (leader.runBatch())
      ;
  }

  bool runBatch() {
    int64_t ran = job.runBatch(limit, memory, shared);
    if (!ran)
      return false;
    auto now = Clock::now();
    limit = nextBatchLimit(ran, now - before);
    perProgram = std::max<int64_t>(1, (now - start) / 1ns / (done += ran));
    before = now;
    if (interrupted && now - asked > kInterruptPeriod) {
      asked = now;
      if (interrupted())
        job.stop(Outcome::Interrupted);
      // A signal handler may have launched a kernel, and moved this thread's scratch.
      if (!(memory = scratch.prepare(job.kernel.scratchBytes)))
        job.stop(Outcome::OutOfMemory);
    }
    return true;
  }

  Job &job;
  bool (*interrupted)();
  void *memory;
  std::thread::id thread = std::this_thread::get_id();
  bool shared = false;
  int64_t perProgram = lastProgramTime(job.kernel.entry).load(std::memory_order_relaxed);
  int64_t limit = 1, done = 0;
  Clock::time_point start = Clock::now(), before = start, asked = start;
};

} // namespace

Outcome runGrid(const CpuKernel &kernel, const uint64_t *arguments, const int32_t *grid,
                int threads, TegulaFault *fault, bool (*interrupted)()) {
  int64_t programs;
  if (__builtin_mul_overflow(int64_t{grid[0]} * grid[1], grid[2], &programs))
    programs = INT64_MAX;
  void *memory = scratch.prepare(kernel.scratchBytes);
  if (!memory)
    return Outcome::OutOfMemory;
  if (programs <= 1)
    return kernel.entry(arguments, grid, 0, programs, memory, fault) ? Outcome::Fault
                                                                     : Outcome::Done;

  Job job{kernel, arguments, grid, programs, std::max(threads, 1), fault};
  Leader(job, interrupted, memory).run();
  return job.outcome.load();
}

} // namespace tegula::runtime
