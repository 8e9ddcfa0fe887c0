#include "tegula/Runtime/Pool.h"

#include "Job.h"
#include "OpenMP.h"

#include <pthread.h>

#include <algorithm>
#include <optional>

namespace tegula::runtime {
namespace {

using namespace std::chrono_literals;

/// Handing work to another core costs about this much, so shorter launches stay on the caller.
constexpr auto kWorthSharing = 6us;

void help(Job &job, int rank) { Worker(job, Worker::Role::Helper, rank).help(); }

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
    // At the system's limit on threads, those that exist share the work.
    while (workers < wanted &&
           startThread([this, rank = workers, seen = generation.load()] { serve(rank, seen); }))
      ++workers;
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
        help(*job, rank + 1);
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
  Leader(Job &job, std::optional<Worker> &worker) : job(job), worker(worker) {}

  void run() {
    bool pooled = false;
    do {
      int64_t left = job.unclaimed();
      bool isShort = perProgram > 0 && left <= kWorthSharing / 1ns / perProgram;
      if (!shared && !isShort && job.threads > 1 && left > 1) {
        shared = true;
        job.divide(perProgram * 1ns);
        if (runOnOpenMPTeam(joinTeam, this, job.threads))
          return;
        shared = pooled = Pool::get().tryShare(job);
      }
    } while (runBatch());
    finish();
    if (pooled)
      Pool::get().finish();
  }

private:
  static void joinTeam(void *data) {
    auto &leader = *static_cast<Leader *>(data);
    if (int rank = rankInOpenMPTeam())
      return help(leader.job, rank);
    while (leader.runBatch())
      ;
    leader.finish(); // The team's own barrier would not watch for Ctrl-C.
  }

  bool runBatch() {
    int64_t ran = worker->runBatch(limit, shared);
    if (!ran)
      return false;
    auto now = Clock::now();
    limit = Worker::nextBatchLimit(ran, now - before);
    perProgram = std::max<int64_t>(1, (now - start) / 1ns / (done += ran));
    before = now;
    job.watch(now);
    return true;
  }

  void finish() {
    lastProgramTime(job.kernel.entry).store(perProgram, std::memory_order_relaxed);
    worker.reset();
    job.waitForWorkers();
  }

  Job &job;
  std::optional<Worker> &worker;
  bool shared = false;
  int64_t perProgram = lastProgramTime(job.kernel.entry).load(std::memory_order_relaxed);
  int64_t limit = 1, done = 0;
  Clock::time_point start = Clock::now(), before = start;
};

} // namespace

Outcome runGrid(const CpuKernel &kernel, const uint64_t *arguments, const int32_t *grid,
                int threads, TegulaFault *fault, bool (*interrupted)()) {
  int64_t programs;
  if (__builtin_mul_overflow(int64_t{grid[0]} * grid[1], grid[2], &programs))
    programs = INT64_MAX;
  Job job(kernel, arguments, grid, programs, std::max(threads, 1), fault, interrupted);
  std::optional<Worker> worker(std::in_place, job, Worker::Role::Leader);
  if (!worker->hasScratch())
    return Outcome::OutOfMemory;
  if (programs <= 1)
    worker->runBatch(1, false);
  else
    Leader(job, worker).run();
  return job.outcome();
}

} // namespace tegula::runtime
